"""From the JSON and arrays of a saved file back to the object. No constructor is run."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from ...core import Agent, Problem
from ...core._pytrees import BareFunction
from ...models import BayesNet, Gaussian
from ...models._labels import Labels, Records, record_type
from ...models._mdp import TabularMDP
from ...models._records import quoted
from .encoding import MOST_DEPTH, STORED_DTYPE, children_of, place_name, skeleton
from .migrations import migrated, with_added_fields
from .names import FUNCTIONS, field_names, find_type, is_ours, type_name

# These are run by JAX, so they follow its precision as their constructors do.
_RUN_BY_JAX = Problem, Agent, BayesNet, Gaussian


def decode(tree: Any, arrays: Sequence[np.ndarray], like: Any) -> Any:
    """The object that `encode` took. `like` supplies the types and functions that are not ours."""
    return _Decoder(arrays, False, {}).node(tree, like, ())


class _Decoder:
    def __init__(self, arrays: Sequence[np.ndarray], narrow: bool, made: dict[Any, Any]) -> None:
        # An array that was stored once is made once, however often the file refers to it.
        self.arrays, self.narrow, self.made = arrays, narrow, made

    def node(self, node: Any, like: Any, place: tuple[str, ...]) -> Any:
        if not isinstance(node, list | dict):
            return node
        if len(place) >= MOST_DEPTH and not (isinstance(node, dict) and "float" in node):
            raise ValueError(f"{place_name(place[:3])} is nested over {MOST_DEPTH} deep.")
        match node:
            case list():
                return self._items(node, like, place)
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"array": int(index)}:
                weak = node.get("weak") is True and self.arrays[index].shape == ()
                if (key := (index, self.narrow, weak)) not in self.made:
                    self.made[key] = self._array(self.arrays[index], weak, place)
                return self.made[key]
            case {"numpy": int(index)}:
                return self.arrays[index]
            case {"scalar": int(index)}:
                return self.arrays[index][()]
            case {"key": int(index), "impl": str(impl)}:
                if (key := (index, impl)) not in self.made:
                    self.made[key] = _key(self.arrays[index], impl, place)
                return self.made[key]
            case {"tuple": list(items)}:
                return tuple(self._items(items, like, place))
            case {"frozenset": list(items)}:
                return frozenset(self._items(items, like, place))
            case {"labels": list(items), "names": list(names)}:
                make, labels = record_type(tuple(names))._make, self._items(items, like, place)
                return Labels(make(each) if isinstance(each, tuple) else each for each in labels)
            case {"labels": list(items)}:
                return Labels(self._items(items, like, place))
            case {"range": [int(start), int(stop), int(step)]} if step:
                return range(start, stop, step)
            case {"type": str(name), "keys": keys, "values": values}:
                if not isinstance(like, dict) or type_name(type(like)) != name:
                    raise _needs_like(place, name)
                (mapping := like.copy()).clear()
                mapping.update(self.node({"keys": keys, "values": values}, like, place))
                return mapping
            case {"keys": list(keys), "values": list(values)} if len(keys) == len(values):
                examples = like if isinstance(like, dict) else {}
                return {
                    key: self.node(item, examples.get(key), (*place, f"[{key!r}]"))
                    for key, item in zip(self._items(keys, examples, place), values, strict=True)
                }
            case {"dtype": str(name)} if STORED_DTYPE.fullmatch(name):
                return np.dtype(name)
            case {"structure": tree}:
                example = skeleton(like) if isinstance(like, PyTreeDef) else None
                return jax.tree.structure(self.node(tree, example, place))
            case {"function": str(name)}:
                return FUNCTIONS[name]
            case {"function": None}:
                if not callable(like):
                    raise _needs_like(place, "function")
                return like
            case {"type": str(name), "fields": dict(fields)}:
                return self._record(name, fields, like, place)
            # Release 0.1 held a bare function in a Partial with no arguments.
            case {"type": "jax.Partial", "children": [{"tuple": []}, {"keys": []}]} if isinstance(
                like, BareFunction
            ):
                return like
            case {"type": str(name), "children": list(items)}:
                examples, structure = children_of(like)
                if type_name(type(like)) != name or len(examples) != len(items):
                    raise _needs_like(place, f"{name} of {len(items)} parts")
                return structure.unflatten(self._items(items, examples, place))
        raise ValueError(f"{place_name(place)} is not in the format.")

    def _items(self, items: list[Any], like: Any, place: tuple[str, ...]) -> list[Any]:
        examples = list(like) if isinstance(like, tuple | list | frozenset | dict) else []
        # One example serves a longer list, such as labels of the user's own type.
        examples += (examples[-1:] or [None]) * (len(items) - len(examples))
        return [
            self.node(item, example, (*place, f"[{index}]"))
            for index, (item, example) in enumerate(zip(items, examples, strict=False))
        ]

    def _record(self, name: str, fields: dict[str, Any], like: Any, place: tuple[str, ...]) -> Any:
        present, fields = migrated(name, fields) if is_ours(name) else (name, fields)
        fields = with_added_fields(fields) if isinstance(like, TabularMDP) else fields
        found = find_type(present)
        known = found if found and _has_fields(found, fields) else None
        kind: Any = known or _type_from_like(name, fields, like, place)
        inner = _Decoder(self.arrays, self.narrow or issubclass(kind, _RUN_BY_JAX), self.made)
        values = {
            field: inner.node(node, getattr(like, field, None), (*place, f".{field}"))
            for field, node in fields.items()
        }
        if known and _has_too_many_states(values.get("states"), values.get("start")):
            raise ValueError(f"{place_name(place)} declares more states than its arrays hold.")
        if kind is Records:
            return Records(**dict(zip(values["_names"], values["_values"], strict=True)))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, (values[field] for field in field_names(kind) or ()))
        record = object.__new__(kind)
        for field, value in values.items():
            object.__setattr__(record, field, value)
        return record

    def _array(self, array: np.ndarray, weak: bool, place: tuple[str, ...]) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype:
            if not self.narrow:
                return array
            limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            if (np.isfinite(array) & ((array < limits.min) | (array > limits.max))).any():
                raise ValueError(
                    f"{place_name(place)} does not fit in {dtype}. Switch on jax_enable_x64."
                )
        if weak and dtype == jnp.result_type(number := array.item()):
            return jax.device_put(number)
        return jax.device_put(array.astype(dtype, copy=False))


def _has_fields(kind: type, fields: Collection[str]) -> bool:
    return (names := field_names(kind)) is not None and set(names) == set(fields)


def _type_from_like(name: str, fields: Collection[str], like: Any, place: tuple[str, ...]) -> type:
    """The type of a record that the file alone does not give."""
    if is_ours(name):
        raise ValueError(
            f"{place_name(place)} is a {quoted(name)} in a form that this admjax does not have, so "
            "a later release wrote it. Upgrade admjax."
        )
    kind, names = type(like), field_names(type(like))
    # A type of the user's may have moved from a notebook to a module.
    if names is None or kind.__name__ != name.rpartition(".")[2]:
        raise _needs_like(place, name)
    if not _has_fields(kind, fields):
        raise ValueError(
            f"{place_name(place)} was saved with the fields {sorted(fields)}, but that of like has "
            f"{sorted(names)}."
        )
    return kind


def _has_too_many_states(states: Any, start: Any) -> bool:
    """Ranges are the one size that takes no room in a file, so `start` must bear them out."""
    is_table = isinstance(start, jax.Array | np.ndarray) and start.ndim > 0
    states = range(len(states)) if isinstance(states, Records) else states
    return is_table and isinstance(states, range) and bool(states[start.size :])


def _key(words: np.ndarray, impl: str, place: tuple[str, ...]) -> jax.Array:
    try:
        return jax.random.wrap_key_data(jax.device_put(words), impl=impl)
    except (TypeError, ValueError):
        message = f"{place_name(place)} is no random key of a kind that JAX has: {quoted(impl)}."
        raise ValueError(message) from None


def _needs_like(place: tuple[str, ...], what: str) -> ValueError:
    return ValueError(
        f"{place_name(place)} is a {what}, which is not part of admjax. Pass like= an object of "
        "the same form as the one that was saved."
    )

"""From an object to JSON and a list of arrays. docs/saving.md gives the format."""

import math
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from ..._numerics.arrays import is_traced
from ...models._labels import Labels, Record, names_of_fields
from .names import FUNCTIONS, field_names, is_internal, type_name

MOST_DEPTH = 100
# The types that safetensors reads back into NumPy.
STORED_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float32|float64")


def children_of(node: Any) -> tuple[list[Any], Any]:
    """One level of a pytree."""
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def skeleton(structure: Any) -> Any:
    """A tree of this structure, with 0 for each leaf."""
    return structure.unflatten([0] * structure.num_leaves)


def encode(value: Any) -> tuple[Any, list[np.ndarray]]:
    """The JSON of `value`, and the arrays to which it refers by index."""
    encoder = _Encoder()
    return encoder.node(value, ()), encoder.arrays


def plain_label(label: Any) -> Any:
    """An equal label of Python's own types where there is one, which needs no `like`.

    The bins, dates and periods of pandas become their text, which a frame's cells still match.
    """
    if type(label) in (str, int, Labels):
        return label
    if isinstance(label, tuple | frozenset):
        return (tuple if isinstance(label, tuple) else frozenset)(map(plain_label, label))
    if is_from_pandas(label):
        return str(label)
    if isinstance(label, np.bool_ | np.integer | np.floating):
        return label.item()
    if isinstance(label, str):
        return str.__str__(label)
    return int(label) if isinstance(label, int) and not isinstance(label, bool) else label


def is_from_pandas(label: Any) -> bool:
    """Told without importing pandas."""
    return type(label).__module__.partition(".")[0] == "pandas"


def place_name(place: Iterable[str]) -> str:
    """A path of fields and indices, for a message."""
    return "".join(place).lstrip(".") or "The object"


def _stored_name(value: Any, place: Iterable[str]) -> str:
    name = type_name(type(value))
    if is_internal(type(value)):
        raise TypeError(
            f"{place_name(place)} is a {name}, which cannot be saved. It is private to admjax, so "
            "a later release might not open the file."
        )
    return name


def _shared_names(labels: Labels) -> dict[str, list[str]]:
    """The fields of labels that are all named tuples, but for any that are text."""
    names, kinds = names_of_fields(labels), set(map(type, labels)) - {str}
    named = names and all(getattr(kind, "_fields", None) == names for kind in kinds)
    return {"names": list(names)} if named and "_" not in {name[0] for name in names} else {}


def _holds_arrays(value: Any) -> bool:
    """Whether an object has arrays as attributes, which storing it as a function would lose."""
    leaves = jax.tree.leaves(list(getattr(value, "__dict__", {}).values()))
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        # A policy often holds the model that lies beside it. The object is kept, so that its id is.
        self.seen: dict[int, tuple[Any, int]] = {}

    def node(self, value: Any, place: tuple[str, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if len(place) >= MOST_DEPTH:
            raise ValueError(f"{place_name(place[:3])} is nested over {MOST_DEPTH} deep.")
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._array(value, place)
        if kind is list:
            return self._items(value, place)
        if kind in (tuple, frozenset):
            return {kind.__name__: self._items(value, place)}
        if isinstance(value, Record):
            return self.node(tuple(value), place)  # pyright: ignore[reportArgumentType]
        if kind is Labels:
            return {"labels": self._items(map(plain_label, value), place)} | _shared_names(value)
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        # As pytrees the last two would keep their values but not their keys.
        if kind in (dict, OrderedDict, defaultdict):
            values = [self.node(item, (*place, f"[{key!r}]")) for key, item in value.items()]
            stored = {"keys": self._items(value, place), "values": values}
            return stored if kind is dict else {"type": type_name(kind)} | stored
        if isinstance(value, np.dtype) and STORED_DTYPE.fullmatch(value.name):
            return {"dtype": value.name}
        if kind is PyTreeDef:
            return {"structure": self.node(skeleton(value), place)}
        return self._object(value, place)

    def _items(self, items: Iterable[Any], place: tuple[str, ...]) -> list[Any]:
        return [self.node(item, (*place, f"[{index}]")) for index, item in enumerate(items)]

    def _object(self, value: Any, place: tuple[str, ...]) -> Any:
        if (fields := field_names(type(value))) is not None:
            name = _stored_name(value, place)
            stored = {f: self.node(getattr(value, f), (*place, f".{f}")) for f in fields}
            return {"type": name, "fields": stored}
        children, structure = children_of(value)
        if structure.node_data() is not None:
            return {"type": _stored_name(value, place), "children": self._items(children, place)}
        if callable(value) and not _holds_arrays(value):
            return {"function": next((n for n, f in FUNCTIONS.items() if f is value), None)}
        raise TypeError(
            f"{place_name(place)} is a {type_name(type(value))}, which cannot be saved. Use "
            "arrays, numbers, text, tuples, lists, dicts, dataclasses or pytrees."
        )

    def _array(self, value: Any, place: tuple[str, ...]) -> dict[str, Any]:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{place_name(place)} is masked. Save its data and its mask apart.")
        if is_traced(value):
            raise ValueError(f"{place_name(place)} is traced. Save outside jit, vmap and grad.")
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            words = self._index(jax.random.key_data(value))
            return {"key": words, "impl": str(jax.random.key_impl(value))}
        if isinstance(value, np.generic) and value.dtype.kind == "U":
            return str(value)  # pyright: ignore[reportReturnType]
        if not STORED_DTYPE.fullmatch(value.dtype.name):
            raise TypeError(f"{place_name(place)} holds {value.dtype}, which cannot be saved.")
        if isinstance(value, jax.Array) and value.weak_type and value.shape == ():
            return {"array": self._index(value), "weak": True}
        tag = "numpy" if isinstance(value, np.ndarray) else "array"
        return {"scalar" if isinstance(value, np.generic) else tag: self._index(value)}

    def _index(self, array: Any) -> int:
        if id(array) not in self.seen:
            self.seen[id(array)] = array, len(self.arrays)
            self.arrays.append(np.asarray(array, array.dtype.newbyteorder("="), order="C"))
        return self.seen[id(array)][1]

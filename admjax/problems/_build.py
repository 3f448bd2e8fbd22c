"""From a constructor's parameters to a model, in NumPy unless a parameter is traced."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from .._numerics.arrays import array_module, float_dtype, is_traced, to_device
from .._numerics.xla.programs import filter_jit
from ..models import DiscreteMDP, SparseMDP, to_dense
from ..models._checks import Table, as_array, refuse, without_guard

# A continuous parameter: a Python number, or a scalar array that may be traced.
Number = Float[ArrayLike, ""]
Tabular = DiscreteMDP | SparseMDP

_MOST_DENSE_STATES = 512


def as_numbers(shapes: Mapping[str, tuple[int, ...]] | None = None, /, **values: Any) -> list[Any]:
    """Finite arrays in the floating type they share. They are scalars unless `shapes` has them.

    `gamma`, and every scalar whose name starts with `p_`, must be in [0, 1].
    """
    dtype = float_dtype(*jax.tree.leaves(list(values.values())))

    def checked(name: str, value: Any) -> Any:
        array, shape = as_array(name, value), (shapes or {}).get(name, ())
        if array.shape != shape:
            wanted = f"have shape {shape}" if shape else "be one number"
            raise ValueError(f"{name} must {wanted}, but its shape is {array.shape}.")
        finite = abs(array) <= np.finfo(dtype).max
        refuse(~finite.all(), lambda: f"{name} must be finite in {dtype}, not {value}.")
        array = array.astype(dtype)
        if not shape and (name == "gamma" or name.startswith("p_")):
            require_range(name, array)
        return array

    return [checked(name, value) for name, value in values.items()]


def store_numbers(
    problem: Any,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    *,
    positive: Collection[str] = (),
    nonnegative: Collection[str] = (),
) -> None:
    """From `__post_init__`: check every field that is not static, and make it an array."""
    fields = (field for field in dataclasses.fields(problem) if not field.metadata.get("static"))
    given = {field.name: getattr(problem, field.name) for field in fields}
    numbers = dict(zip(given, as_numbers(shapes, **given), strict=True))
    require_signs({n: numbers[n] for n in positive}, **{n: numbers[n] for n in nonnegative})
    for name, number in numbers.items():
        setattr(problem, name, to_device(number, number.dtype))


def require_signs(positive: Mapping[str, Any], **nonnegative: Any) -> None:
    """Refuse a concrete number of the wrong sign."""
    for name, value in positive.items():
        refuse(value <= 0, lambda n=name, v=value: f"{n} must be positive, not {v:g}.")
    for name, value in nonnegative.items():
        refuse(value < 0, lambda n=name, v=value: f"{n} must be at least 0, not {v:g}.")


def as_indices(name: str, value: Any, least: int, most: int) -> Any:
    """Whole numbers from `least` to `most`."""
    array = as_array(name, value)
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {array.dtype}.")
    refuse(
        (array < least) | (array > most),
        lambda *at: f"{name} has {array[at]}, outside {least} to {most}.",
    )
    return array


def require_range(name: str, value: Any, most: float = 1, each: str = "") -> None:
    """Refuse a concrete entry outside `[0, most]`. `each` is what a vector has an entry for."""
    value = as_array(name, value)

    def describe(*at: int) -> str:
        place = f" for {each} {at[0]}" if each else ""
        return f"{name} must be in [0, {most:g}], not {value[at]:g}{place}."

    refuse((value < 0) | (value > most), describe)


def vector(*items: Any) -> Any:
    """Scalars as one array, which is traced only if one of them is."""
    return array_module(items).asarray(items)


def where(condition: Bool[np.ndarray, "..."], chosen: Any, otherwise: Any) -> Any:
    """`where`, which is traced only if a choice is."""
    return array_module(chosen, otherwise).where(condition, chosen, otherwise)


def binary(p_true: Any) -> Any:
    """The probabilities of false and of true, along a new last axis."""
    return array_module(p_true).stack([1 - p_true, p_true], -1)


def slips(p_intended: Any, n_slips: int) -> Any:
    """`p_intended`, then an equal share of the rest for each slip."""
    return vector(p_intended, *[(1 - p_intended) / n_slips] * n_slips)


def uniform(among: Bool[np.ndarray, " s"]) -> Float[np.ndarray, " s"]:
    """The uniform distribution over the flagged states."""
    return among / np.count_nonzero(among)


def tabulate(
    successors: Int[np.ndarray, "s a k"], probs: Table, rewards: Table, gamma: Any, **keywords: Any
) -> Tabular:
    """A model in the type of `gamma`, which is dense if it is small.

    `probs` broadcasts to `[s, a, k]`, and `rewards` to `[s, a]` or, with three axes, `[s, a, k]`.
    The keywords are those of `SparseMDP`, with `terminal` as flags.
    """
    if len(successors) > _MOST_DENSE_STATES or not is_traced(probs, rewards):
        return _built(successors, probs, rewards, gamma, keywords)
    # Outside `jit`, `grad` would compile each of the constructors' operations on its own.
    model = _compiled(successors, probs, rewards, gamma, keywords)
    return eqx.tree_at(lambda model: model.gamma, model, to_device(gamma, gamma.dtype))


def _built(successors: Any, probs: Table, rewards: Table, gamma: Any, keywords: Any) -> Tabular:
    def spread(table: Any, shape: tuple[int, ...]) -> Any:
        xp = array_module(table)
        return xp.broadcast_to(xp.asarray(table, gamma.dtype), shape)

    probs = spread(probs, successors.shape)
    paid = spread(rewards, successors.shape[: max(np.ndim(rewards), 2)])
    if (terminal := keywords.get("terminal")) is not None:
        ends = terminal.reshape(-1, *[1] * (paid.ndim - 1))
        paid = array_module(ends, paid).where(ends, 0, paid)
    with without_guard():
        model = SparseMDP(successors, probs, paid, gamma, **keywords)
        return to_dense(model) if model.n_states <= _MOST_DENSE_STATES else model


_compiled = filter_jit(_built)

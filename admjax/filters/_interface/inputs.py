"""Actions and readings as a filter takes them, with nothing of what was given lost in silence."""

import contextlib
from typing import Any

import jax
import numpy as np

from ..._numerics.arrays import float_dtype, is_traced
from ...core import Discrete, Problem
from ...core._interfaces import Space
from ...models import DiscretePOMDP
from ...models._checks import HARMLESS, as_array, refuse, refuse_rounding, rounding
from ...models._continuous import StateSpace
from ...models._labels import GAP, Labels, as_indices, refuse_misread


def as_members(kind: str, given: Any, model: Problem, *, many: bool = False) -> Any:
    """An action or an observation, or `many` along a first axis. Real ones keep their precision.

    A number will do for a vector of one.
    """
    name, space = kind + "s" * many, getattr(model, f"{kind}_space")
    given = _unmasked(name, given, space, may_miss=kind == "observation")
    if isinstance(space, Discrete) and _holds_labels(given):
        return _from_labels(kind, given, model, many)
    if many and not isinstance(space, Discrete):
        given = _with_gaps(given, space.shape)
    array = as_array(name, given)
    if space.shape == (1,) and array.ndim == many:
        array = array[..., None]
    if array.ndim < many or array.shape[many:] != space.shape:
        wanted = ", ".join(["steps"] * many + [str(size) for size in space.shape])
        is_batch = many and array.ndim > 1 and array.shape[2:] == space.shape
        hint = " For several sequences, use jax.vmap." if is_batch else ""
        raise ValueError(f"{name} must have shape [{wanted}], not {list(array.shape)}.{hint}")
    if not isinstance(space, Discrete):
        return array
    if array.dtype.kind not in "biu" and array.size:
        raise ValueError(f"{name} must be given by index, as integers, not {array.dtype}.")
    if not (is_traced(array) or isinstance(given, jax.Array)):
        refuse_misread(name, array, getattr(model, f"{kind}s", None))
    # A huge index must not wrap round into the space.
    if array.itemsize > 4:
        array = array.clip(-(2**31), 2**31 - 1)
    return array.astype(np.int32)


def narrowed(model: Problem, action: Any, observation: Any, *, many: bool = False) -> Any:
    """Both in the model's precision. Readings that this would ruin are refused."""
    dtype = float_dtype(model.gamma)
    if observation is not None and not isinstance(model.observation_space, Discrete):
        readings = observation if many else observation[None]
        refuse_rounding(
            lost_to_rounding(model, readings),
            dtype,
            lambda *at: f"{f'reading {at[0]}' if many else 'the reading'}, {readings[at]}",
        )
    return tuple(
        value if value is None or isinstance(space, Discrete) else value.astype(dtype)
        for value, space in ((action, model.action_space), (observation, model.observation_space))
    )


def lost_to_rounding(model: Problem, readings: Any) -> Any:
    """Which entries of a sequence the model's precision would round by much of their noise."""
    errors = abs(rounding(readings, float_dtype(model.gamma)))
    if not errors.any():
        return False
    if isinstance(model, StateSpace) and (spread := model._reading_spread(errors)) is not None:
        return errors > HARMLESS * spread
    # With the noise unknown, it is at most about the usual change from one reading to the next.
    changes = np.ma.masked_equal(np.ma.masked_invalid(abs(np.diff(readings, axis=0))), 0)
    return len(changes) > 0 and errors > HARMLESS * changes.mean(0, keepdims=True).filled(np.inf)


def sensing_action(model: Any, action: Any) -> Any:
    """The action that a reading follows. A `DiscretePOMDP` has no sensor for the first state."""
    if action is not None or not isinstance(model, DiscretePOMDP):
        return action
    if model.n_actions > 1:
        raise ValueError("The model's observations depend on the action, so correct needs one.")
    return 0


def _holds_labels(given: Any) -> bool:
    """Whether it holds text, `None` or other objects, which cannot be indices."""
    if isinstance(given, jax.Array) or is_traced(given):
        return False
    try:
        return np.asarray(given).dtype.kind in "OUT"
    except ValueError:  # Some of the labels are tuples.
        return True


def _from_labels(kind: str, given: Any, model: Problem, many: bool) -> np.ndarray:
    name, labels = kind + "s" * many, getattr(model, f"{kind}s", None)
    if labels is None or not hasattr(labels, "__len__"):
        labels = range(getattr(model, f"{kind}_space").n)
    if many and (isinstance(given, str) or not hasattr(given, "__len__")):
        raise ValueError(f"{name} must be a sequence, such as a list or an array, not {given!r}.")
    labels = labels if isinstance(labels, range) else Labels(labels)
    found = as_indices(name, labels, np.fromiter(given if many else [given], object))
    advice = " For a step with no reading, call the filter's predict, or use filters.smooth."
    refuse(
        found == GAP,
        lambda at: (
            f"{f'{name}[{at}]' if many else f'The {name}'} is missing, but only a real reading "
            f"can be.{advice * (kind == 'observation')}"
        ),
    )
    return found if many else found.reshape(())


def _with_gaps(given: Any, shape: tuple[int, ...]) -> Any:
    """A sequence of real vectors, with NaN for each `None`."""
    is_objects = isinstance(given, np.ndarray) and given.dtype == object and given.ndim > 0
    if not (is_objects or isinstance(given, list | tuple)) or is_traced(given):
        return given
    with contextlib.suppress(ValueError, TypeError):  # `as_array` says what is wrong.
        gap = np.full(next((np.shape(row) for row in given if row is not None), shape), np.nan)
        return np.array([gap if row is None else row for row in given], float)
    return given


def _unmasked(name: str, given: Any, space: Space, *, may_miss: bool) -> Any:
    """A masked entry of a real reading is missing, as NaN is. No other can be."""
    if isinstance(given, list | tuple) and np.ma.MaskedArray in map(type, given):
        shape = next(row.shape for row in given if isinstance(row, np.ma.MaskedArray))
        given = np.ma.stack([np.ma.masked_all(shape) if row is None else row for row in given])
    if not np.ma.is_masked(given):
        return given.data if isinstance(given, np.ma.MaskedArray) else given
    if isinstance(space, Discrete) or not may_miss:
        raise ValueError(
            f"{name} has masked entries, but only a real reading can be missing. For a step with "
            "no reading, call the filter's predict."
        )
    return np.ma.asarray(given, float).filled(np.nan)

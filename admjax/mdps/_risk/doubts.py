"""A user's radius or intervals as tables. Traced ones are left for the solve to check."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ..._numerics.arrays import array_module, is_traced, to_device
from ...core._errors import ROW_TOLERANCE
from ...models import DiscreteMDP
from ...models._checks import Table, as_array, refuse
from .._backups.worst_case import Listed


def by_next_state(model: Any, *bounds: Any) -> bool:
    """Whether the bounds of a sparse model have the shape of its dense table."""
    shape = model.n_states, model.n_actions, model.n_states
    if isinstance(model, DiscreteMDP) or model.probs.shape == shape:
        return False
    return any(not callable(x) and as_array("lower and upper", x).shape == shape for x in bounds)


def _used(model: Any) -> Any:
    xp = array_module(model.terminal, model._mask)
    offered = (
        np.ones((model.n_states, model.n_actions), bool) if model._mask is None else model._mask
    )
    return xp.asarray(offered) & ~xp.asarray(model.terminal)[:, None]


def checked_radius(model: Any, radius: Table) -> Array:
    """A radius for each state and action."""
    given, shape = as_array("radius", radius), (model.n_states, model.n_actions)
    if given.shape not in ((), shape):
        raise ValueError(
            f"radius must be one number or have the shape {shape} of [state, action], not "
            f"{given.shape}."
        )
    table = array_module(given).broadcast_to(given, shape)

    def describe(*at: int) -> str:
        return f"radius must be at least 0, but it is {table[at]:g} at {model._pair(*at)}."

    refuse(~(table >= 0) & _used(model), describe)
    return to_device(array_module(table).minimum(table, 3), model.gamma.dtype)


def checked_bounds(model: Any, lower: Any, upper: Any) -> tuple[Listed, Listed]:
    """The bounds of each outcome."""
    low, high = _as_bound(model, "lower", lower), _as_bound(model, "upper", upper)
    if not is_traced(low, high, model):
        _refuse_empty_rows(model, low, high)
    return jax.tree.map(lambda x: to_device(x, model.gamma.dtype), (low, high))


def _as_bound(model: Any, name: str, bound: Any) -> Listed:
    more, dense = getattr(model, "overflow", None), isinstance(model, DiscreteMDP)
    probs = Listed(model.T if dense else model.probs, more and more.probs)

    def of(probs: Any) -> Any:
        given = as_array(name, bound(probs) if callable(bound) else bound)
        if given.shape != probs.shape and not (callable(bound) and given.shape == ()):
            raise ValueError(
                f"{name} must have the shape {probs.shape} of the model's "
                f"{'T' if dense else 'probs'}, not {given.shape}."
            )
        xp = array_module(probs, given)
        return xp.where(xp.asarray(probs) > 0, given, 0) if callable(bound) else given

    if more is not None and not callable(bound):
        raise ValueError(
            f"This model has overflow rows, which probs does not hold in full. Give {name} as a "
            "function of the probabilities, such as lambda p: p + 0.1."
        )
    return jax.tree.map(of, probs)


def _refuse_empty_rows(model: Any, low: Listed, high: Listed) -> None:
    def total(function: Callable[..., Any]) -> np.ndarray:
        each = jax.tree.map(function, low, high)
        if each.overflow is None:
            return each.table.sum(-1)
        more = jax.tree.map(np.asarray, model.overflow)
        return each.table.sum(-1) + more.total(each.overflow, each.table.shape[:2])

    used, least, most = _used(model), total(lambda x, _: x.clip(0)), total(lambda _, x: x.clip(0))
    refuse(
        used & (total(lambda x, y: ~(x <= y)) > 0),
        lambda *at: f"At {model._pair(*at)}, lower is above upper, or one of them is NaN.",
    )
    refuse(
        used & ((least > 1 + ROW_TOLERANCE) | (most < 1 - ROW_TOLERANCE)),
        lambda *at: (
            f"No probabilities fit the bounds at {model._pair(*at)}: lower adds up to "
            f"{least[at]:g} and upper to {most[at]:g}, but 1 must lie between."
        ),
    )

"""Checks on the models and options that the solvers take."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import is_traced
from .._numerics.implicit import nan_unless
from .._numerics.xla.programs import jit
from ..core._errors import as_count, is_distribution, raise_if
from ..models import DiscretePOMDP
from ._policies.belief_policies import INVALID_MODEL, as_rows, require_pomdp

_nan_unless = jit(nan_unless)


def check_sweep_count(
    pomdp: DiscretePOMDP, iterations: int | None, throw: bool
) -> tuple[DiscretePOMDP, int | None]:
    """`check_model`, and the sweeps from zero: those asked for, the horizon, or `None` for all."""
    require_pomdp(pomdp)
    count = pomdp.horizon if iterations is None else as_count("iterations", iterations)
    return check_model(pomdp, discounted=count is None, throw=throw), count


def check_endless(pomdp: DiscretePOMDP, throw: bool = True) -> DiscretePOMDP:
    """`check_model`, for a method that needs a discount and takes no horizon."""
    require_pomdp(pomdp)
    if pomdp.horizon is not None:
        raise ValueError(
            f"This method is for an unlimited horizon, but the model's is {pomdp.horizon}. Use "
            "solve, or replace(pomdp, horizon=None)."
        )
    return check_model(pomdp, discounted=True, throw=throw)


def check_model(pomdp: DiscretePOMDP, *, discounted: bool, throw: bool = True) -> DiscretePOMDP:
    """Recheck the model on the device, since its numbers may have been traced.

    Without `throw`, one that fails comes back with a discount of NaN, which every sweep passes on.
    """
    require_pomdp(pomdp)
    valid, undiscounted = _faults(pomdp)
    if not throw:
        gamma = _nan_unless(valid & ~(undiscounted & discounted), pomdp.gamma)
        return eqx.tree_at(lambda model: model.mdp.gamma, pomdp, gamma)
    raise_if(~valid, lambda: INVALID_MODEL)
    if discounted:
        raise_if(undiscounted, lambda: "This method needs gamma < 1. Use solve with horizon=.")
    return pomdp


def as_positive(name: str, value: Any) -> float | None:
    """An entry of a host solver's `Budget`. It keeps all its digits, and may be infinite."""
    if value is None:
        return None
    number = np.asarray(None if is_traced(value) else value)
    if number.shape or number.dtype.kind not in "iuf" or not number > 0:
        raise ValueError(f"{name} must be one number above 0, not {value!r}.")
    return float(number)


def as_beliefs(pomdp: DiscretePOMDP, beliefs: Any) -> Float[Array, "n s"]:
    """Checked beliefs, one in each row."""
    rows = as_rows("beliefs", beliefs, pomdp.n_states)
    rows, valid = _normalised(jnp.asarray(rows, pomdp.gamma.dtype))
    raise_if(~valid.all(), lambda valid: f"Belief {valid.argmin()} is not a distribution.", valid)
    return rows


@jit
def _faults(pomdp: DiscretePOMDP) -> tuple[Array, Array]:
    return pomdp._is_valid(), pomdp.gamma >= 1


@jit
def _normalised(rows: Array) -> tuple[Array, Array]:
    return rows / rows.sum(1, keepdims=True), is_distribution(rows)

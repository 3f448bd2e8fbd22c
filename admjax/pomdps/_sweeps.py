"""The loop that the offline bounds share: a contraction, swept until rounding stops it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.arrays import frozen, is_traced, unit_roundoff
from .._numerics.implicit import nan_unless, root, series_solve, with_derivatives
from .._numerics.programs import jit
from ..core._errors import as_count, is_distribution, raise_if
from ..models import DiscreteMDP, DiscretePOMDP
from ..models import _validation as validation
from ._policies import INVALID_MODEL, require_pomdp

Sweep = Callable[[PyTree, Array], Array]
_MOST_SWEEPS = 10**9


class Swept(NamedTuple):
    """Values, and how the sweeps that gave them ended."""

    values: Array
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]


def with_sweep_count(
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
    valid, undiscounted = _faults(pomdp)
    if not throw:
        gamma = nan_unless(valid & ~(undiscounted & discounted), pomdp.gamma)
        return eqx.tree_at(lambda model: model.mdp.gamma, pomdp, gamma)
    raise_if(~valid, lambda: INVALID_MODEL)
    if discounted:
        raise_if(undiscounted, lambda: "This method needs gamma < 1. Use solve with horizon=.")
    return pomdp


def as_positive(name: str, value: Any) -> float:
    """A host solver's option, which keeps all its digits whatever JAX's precision."""
    number = np.asarray(None if is_traced(value) else value)
    if number.shape or number.dtype.kind not in "iuf" or not number > 0:
        raise ValueError(f"{name} must be one number above 0, not {value!r}.")
    return float(number)


def as_beliefs(pomdp: DiscretePOMDP, beliefs: Any) -> Float[Array, "n s"]:
    """Checked beliefs, one in each row."""
    rows = validation.as_array("beliefs", beliefs)
    if rows.ndim != 2 or rows.shape[1] != pomdp.n_states or not len(rows):
        raise ValueError(
            f"beliefs must have shape (at least 1, {pomdp.n_states}), not {rows.shape}."
        )
    rows, valid = _normalised(jnp.asarray(rows, pomdp.gamma.dtype))
    raise_if(~valid.all(), lambda valid: f"Belief {valid.argmin()} is not a distribution.", valid)
    return rows


def run_sweeps(
    sweep: Sweep, pomdp: DiscretePOMDP, given: PyTree, first: Array, side: int, count: int | None
) -> Swept:
    """`settle` or, with a `count`, exactly that many sweeps, differentiated as they are."""
    if count is None:
        return settle(sweep, pomdp, given, first, side)
    step = jax.checkpoint(lambda _, pair: (sweep((pomdp, given), pair[0]), pair[0]))  # pyright: ignore[reportPrivateImportUsage]
    values, before = lax.fori_loop(0, count, step, (first, first))
    residual = lax.stop_gradient(abs(values - before).max())
    return Swept(values, residual, jnp.int32(count), residual <= noise(values))


def settle(sweep: Sweep, pomdp: DiscretePOMDP, given: PyTree, first: Array, side: int) -> Swept:
    """The fixed point of `sweep((pomdp, given), values)`, with its implicit derivative.

    It is moved by its largest possible error, up if `side` is 1 and down if -1.
    """
    inputs = pomdp, given
    model, _ = constant = frozen(inputs)
    most = sweeps_to_forget(model.gamma)

    def step(old: Swept) -> Swept:
        values = sweep(constant, old.values)
        residual = abs(values - old.values).max()
        done = (residual <= noise(values)) | (old.iterations >= most)
        return Swept(values, residual, old.iterations + 1, done)

    start = Swept(frozen(first), jnp.full((), jnp.inf, first.dtype), jnp.int32(0), jnp.bool_(False))
    found = lax.while_loop(lambda swept: ~swept.converged, step, start)
    rounding = roundings(model) * unit_roundoff(first.dtype) * abs(found.values).max()
    values = found.values + side * (found.residual + rounding) / (1 - model.gamma)
    expression, finite = functools.partial(_fixed_point, sweep), jnp.isfinite(values).all()
    values = with_derivatives(inputs, values, None, finite, expression=expression)
    return found._replace(values=values, converged=finite)


def sweeps_to_forget(gamma: Float[Array, ""]) -> Int[Array, ""]:
    """After this many sweeps, the first values have shrunk below rounding."""
    sweeps = jnp.log(unit_roundoff(gamma.dtype)) / jnp.log(gamma)
    return jnp.where(gamma < 1, jnp.minimum(sweeps + 1, _MOST_SWEEPS), 0).astype(jnp.int32)


def noise(values: Array) -> Float[Array, ""]:
    """A change this small may be rounding alone."""
    return 4 * unit_roundoff(values.dtype) * lax.stop_gradient(abs(values).max())


def roundings(pomdp: DiscretePOMDP) -> Float[Array, ""]:
    """How many there are in one backup. Adding a zero makes none."""
    mdp = pomdp.mdp
    if isinstance(mdp, DiscreteMDP):
        successors = (mdp.T != 0).sum(-1).max()
    else:
        successors = mdp.probs.shape[-1] + (mdp.overflow.width if mdp.overflow else 0)
    return (successors + (pomdp.O != 0).sum(-1).max() + 4).astype(pomdp.gamma.dtype)


def _fixed_point(sweep: Sweep, inputs: PyTree, values: Array, _: None) -> Array:
    def change(flat: Array) -> Array:
        return flat - sweep(inputs, flat.reshape(values.shape)).ravel()

    return root(change, values.ravel(), series_solve).reshape(values.shape)


@jit
def _faults(pomdp: DiscretePOMDP) -> tuple[Array, Array]:
    return pomdp._is_valid(), pomdp.gamma >= 1


@jit
def _normalised(rows: Array) -> tuple[Array, Array]:
    return rows / rows.sum(1, keepdims=True), is_distribution(rows)

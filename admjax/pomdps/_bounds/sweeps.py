"""The loop that the offline bounds share: a contraction, swept until rounding stops it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.arrays import is_traced, stop_gradients, to_device, unit_roundoff
from ..._numerics.implicit import nan_unless, root, series_solve, with_derivatives
from ..._numerics.xla.programs import jit
from ...core import replace
from ...core._errors import as_count, is_distribution, raise_if
from ...models import DiscreteMDP, DiscretePOMDP
from ...models._checks import as_array
from ...models._pomdp import forward
from .._policies.belief_policies import INVALID_MODEL, require_pomdp

Sweep = Callable[[PyTree, Array], Array]
_Result = TypeVar("_Result")

_MOST_SWEEPS = 10**9
# Sweeps are checked, and their rounding is measured anew, once in so many.
_BLOCK = 8
# A change of so many roundings may be rounding alone.
_NOISE = 4
# The shares of a value that rounding may take: past the first float64 is preferred, and past the
# second a bound does not count as converged.
_FINE_SHARE, _COARSE_SHARE = 1e-3, 2e-2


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
    rows = as_array("beliefs", beliefs)
    if rows.ndim != 2 or rows.shape[1] != pomdp.n_states or not len(rows):
        raise ValueError(
            f"beliefs must have shape (at least 1, {pomdp.n_states}), not {rows.shape}."
        )
    rows, valid = _normalised(jnp.asarray(rows, pomdp.gamma.dtype))
    raise_if(~valid.all(), lambda valid: f"Belief {valid.argmin()} is not a distribution.", valid)
    return rows


def bound_of(
    program: Callable[..., _Result],
    side: int,
    pomdp: DiscretePOMDP,
    *arguments: Any,
    count: int | None,
    throw: bool,
) -> _Result:
    """`program(pomdp, *arguments, count)`, an upper bound if `side` is 1 and a lower one if -1.

    With no `count` it must converge, in float64 if float32 is too coarse for the discount.
    """
    if count is not None:
        return program(pomdp, *arguments, count)
    can_widen = pomdp.gamma.dtype == np.float32 and not is_traced(pomdp, arguments)
    if can_widen and not is_traced(share := _rounding_share(pomdp)) and float(share) > _FINE_SHARE:
        with jax.enable_x64(True):
            wide, arguments = _floats(lambda x: to_device(x, np.float64), (pomdp, arguments))
            # The constructor takes float32's rounding out of the rows' sums.
            result: Any = program(replace(wide), *arguments, None)
        result = _floats(lambda x: to_device(rounded(x, np.float32, side), np.float32), result)
        result = eqx.tree_at(lambda bound: bound.policy.pomdp, result, pomdp)
    else:
        result = program(pomdp, *arguments, None)
    if throw:
        raise_if(~result.converged, _describe, _rounding_share(stop_gradients(pomdp)))
    return result


def rounded(values: Any, dtype: Any, side: int) -> np.ndarray:
    """The nearest numbers of `dtype` above `values` if `side` is 1, or below if -1."""
    values = np.asarray(values)
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
    beyond = np.nextafter(near, near.dtype.type(side * np.inf))
    return np.where(near < values if side > 0 else near > values, beyond, near)


def run_sweeps(
    sweep: Sweep, pomdp: DiscretePOMDP, given: PyTree, first: Array, side: int, count: int | None
) -> Swept:
    """`settle` or, with a `count`, exactly that many sweeps, differentiated as they are."""
    if count is None:
        return settle(sweep, pomdp, given, first, side)
    step = jax.checkpoint(lambda _, pair: (sweep((pomdp, given), pair[0]), pair[0]))  # pyright: ignore[reportPrivateImportUsage]
    values, before = lax.fori_loop(0, count, step, (first, first))
    change = lax.stop_gradient(abs(values - before))
    return Swept(values, change.max(), jnp.int32(count), (change <= noise(values)).all())


def settle(sweep: Sweep, pomdp: DiscretePOMDP, given: PyTree, first: Array, side: int) -> Swept:
    """The fixed point of `sweep((pomdp, given), values)`, with its implicit derivative.

    Each sweep moves a value by more than its own rounding and noise, up if `side` is 1 and down if
    -1. Values that then stay put are on that side of the exact ones, and each has taken on only
    the rounding of those that it depends on.
    """
    inputs = pomdp, given
    model, _ = constant = stop_gradients(inputs)
    most = sweeps_to_forget(model.gamma, 3)
    share = side * (roundings(model) + _NOISE) * unit_roundoff(first.dtype)

    def block(carry: tuple[Swept, Array, Array]) -> tuple[Swept, Array, Array]:
        old, size, _ = carry
        start = lax.fori_loop(1, _BLOCK, lambda _, x: sweep(constant, x) + share * size, old.values)
        values, size = with_sizes(sweep, constant, start)
        change = values + share * size - start
        done = (abs(change) <= noise(size)).all()
        # Half a step damps the cycles that rounding leaves in a periodic chain.
        swept = Swept(start + change / 2, abs(change).max(), old.iterations + _BLOCK, done)
        return swept, size, (side * change - noise(size)).max(initial=0)

    zero = jnp.zeros((), first.dtype)
    found, size, excess = lax.while_loop(
        lambda carry: ~carry[0].converged & (carry[0].iterations < most),
        block,
        (
            Swept(stop_gradients(first), zero, jnp.int32(0), jnp.bool_(False)),
            jnp.zeros_like(first),
            zero,
        ),
    )
    values = found.values + side * excess / (1 - model.gamma)
    expression, finite = functools.partial(_fixed_point, sweep), jnp.isfinite(values).all()
    close = (excess <= _FINE_SHARE * (1 - model.gamma) * _typical(size)) & is_fine(model)
    values = with_derivatives(inputs, values, None, finite, expression=expression)
    return found._replace(values=values, converged=finite & close)


def with_sizes(sweep: Sweep, inputs: PyTree, values: Array) -> tuple[Array, Array]:
    """One sweep, and for each new value the total size of the terms that it adds up."""
    new, ahead = jax.linearize(functools.partial(sweep, inputs), values)
    later, sizes = jax.vmap(ahead)(jnp.stack([values, abs(values)]))
    return new, abs(new - later) + sizes


def sweeps_to_forget(gamma: Float[Array, ""], times: int) -> Int[Array, ""]:
    """After this many sweeps, the first values have shrunk below rounding `times` over."""
    sweeps = times * jnp.log(unit_roundoff(gamma.dtype)) / jnp.log(gamma) + 8 * _BLOCK
    return jnp.where(gamma < 1, jnp.minimum(sweeps, _MOST_SWEEPS), 0).astype(jnp.int32)


def noise(values: Array) -> Array:
    """For each value, a change so small that it may be rounding alone."""
    return _NOISE * unit_roundoff(values.dtype) * lax.stop_gradient(abs(values))


def is_fine(pomdp: DiscretePOMDP) -> Bool[Array, ""]:
    """Whether the model's type is precise enough for sweeps at its discount."""
    return _rounding_share(pomdp) <= _COARSE_SHARE


def reachable(pomdp: DiscretePOMDP) -> Bool[Array, " s"]:
    """The states that some actions may lead to from the start."""
    mdp, actions = stop_gradients(pomdp.mdp), jnp.arange(pomdp.n_actions)

    def grow(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = jax.vmap(forward, (None, None, 0))(mdp, carry[0].astype(mdp.gamma.dtype), actions)
        new = (moved > 0).any(0) & ~carry[0]
        return carry[0] | new, new.any()

    return lax.while_loop(lambda carry: carry[1], grow, (mdp.start > 0, jnp.bool_(True)))[0]


def roundings(pomdp: DiscretePOMDP) -> Float[Array, ""]:
    """How many there are in one backup. Adding a zero makes none."""
    mdp = pomdp.mdp
    if isinstance(mdp, DiscreteMDP):
        successors = (mdp.T != 0).sum(-1).max()
    else:
        successors = mdp.probs.shape[-1] + (mdp.overflow.width if mdp.overflow else 0)
    return (successors + (pomdp.O != 0).sum(-1).max() + 4).astype(pomdp.gamma.dtype)


def _typical(sizes: Array) -> Float[Array, ""]:
    """The median of the sizes that are not 0, taking the lower of two."""
    positive = jnp.sort(jnp.where(sizes > 0, sizes, jnp.inf).ravel())
    return positive[((sizes > 0).sum() - 1).clip(0) // 2]


@jit
def _rounding_share(pomdp: DiscretePOMDP) -> Float[Array, ""]:
    """The share of a value that the rounding of all sweeps may add up to."""
    return (roundings(pomdp) + 2 * _NOISE) * unit_roundoff(pomdp.gamma.dtype) / (1 - pomdp.gamma)


def _floats(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if eqx.is_inexact_array(x) else x, tree)


def _describe(share: np.ndarray) -> str:
    if share > _COARSE_SHARE:
        cause = f"at this gamma, rounding in {share.dtype} may move the values by {share:.0%}"
    else:
        cause = f"the sweeps did not settle, or the values are too large for {share.dtype}"
    return f"Not converged: {cause}. Use float64, or pass throw=False and read .converged."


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

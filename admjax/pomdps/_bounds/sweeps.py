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
from ..._numerics.implicit import root, series_solve, with_derivatives
from ...core import replace
from ...core._errors import raise_if
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...models import DiscretePOMDP
from ...models._pomdp import forward
from .._rounding import (
    COARSE_SHARE,
    NOISE,
    is_fine,
    noise,
    rounded,
    rounding_share,
    roundings,
    with_sizes,
)

Sweep = Callable[[PyTree, Array], Array]
_Result = TypeVar("_Result")

_MOST_SWEEPS = 10**9
# Sweeps are checked, and their rounding is measured anew, once in so many.
_BLOCK = 8
# If rounding may take more than this share of a value, float64 is preferred.
_FINE_SHARE = 1e-3


class Swept(NamedTuple):
    """Values, and how the sweeps that gave them ended."""

    values: Array
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]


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
    if can_widen and not is_traced(share := rounding_share(pomdp)) and float(share) > _FINE_SHARE:
        with jax.enable_x64(True):
            wide, arguments = _floats(lambda x: to_device(x, np.float64), (pomdp, arguments))
            # The constructor takes float32's rounding out of the rows' sums.
            result: Any = program(replace(wide), *arguments, None)
        result = _floats(lambda x: to_device(rounded(x, np.float32, side), np.float32), result)
        result = eqx.tree_at(lambda bound: bound.policy.pomdp, result, pomdp)
    else:
        result = program(pomdp, *arguments, None)
    if throw:
        raise_if(~result.converged, _describe, rounding_share(stop_gradients(pomdp)))
    return result


def run_sweeps(
    sweep: Sweep, pomdp: DiscretePOMDP, given: PyTree, first: Array, side: int, count: int | None
) -> Swept:
    """`settle` or, with a `count`, exactly that many sweeps, differentiated as they are."""
    if count is None:
        return settle(sweep, pomdp, given, first, side)
    step = jax.checkpoint(lambda _, pair: (sweep((pomdp, given), pair[0]), pair[0]))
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
    budget = Budget(max_iterations=-(-sweeps_to_forget(model.gamma, 3) // _BLOCK))
    share = side * (roundings(model) + NOISE) * unit_roundoff(first.dtype)

    def block(carry: tuple[Array, ...], status: Status, number: Array) -> tuple[Any, Status]:
        old, size, *_ = carry
        start = lax.fori_loop(1, _BLOCK, lambda _, x: sweep(constant, x) + share * size, old)
        values, size = with_sizes(sweep, constant, start)
        change = values + share * size - start
        excess = (side * change - noise(size)).max(initial=0)
        status = status.unless_decided((abs(change) <= noise(size)).all(), CONVERGED)
        # Half a step damps the cycles that rounding leaves in a periodic chain.
        return (start + change / 2, size, abs(change).max(), excess), status

    zero = jnp.zeros((), first.dtype)
    carry = stop_gradients(first), jnp.zeros_like(first), zero, zero
    (values, size, residual, excess), _, stats = iterate(block, carry, budget)
    # However the sweeps ended, this makes a bound of them, and `close` tells if it is tight.
    values += side * excess / (1 - model.gamma)
    expression, finite = functools.partial(_fixed_point, sweep), jnp.isfinite(values).all()
    close = (excess <= _FINE_SHARE * (1 - model.gamma) * _typical(size)) & is_fine(model)
    values = with_derivatives(inputs, values, None, finite, expression=expression)
    return Swept(values, residual, _BLOCK * stats.iterations, finite & close)


def sweeps_to_forget(gamma: Float[Array, ""], times: int) -> Int[Array, ""]:
    """After this many sweeps, the first values have shrunk below rounding `times` over."""
    sweeps = times * jnp.log(unit_roundoff(gamma.dtype)) / jnp.log(gamma) + 8 * _BLOCK
    return jnp.where(gamma < 1, jnp.minimum(sweeps, _MOST_SWEEPS), 0).astype(jnp.int32)


def reachable(pomdp: DiscretePOMDP) -> Bool[Array, " s"]:
    """The states that some actions may lead to from the start."""
    mdp, actions = stop_gradients(pomdp.mdp), jnp.arange(pomdp.n_actions)

    def grow(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = jax.vmap(forward, (None, None, 0))(mdp, carry[0].astype(mdp.gamma.dtype), actions)
        new = (moved > 0).any(0) & ~carry[0]
        return carry[0] | new, new.any()

    return lax.while_loop(lambda carry: carry[1], grow, (mdp.start > 0, jnp.bool_(True)))[0]


def _typical(sizes: Array) -> Float[Array, ""]:
    """The median of the sizes that are not 0, taking the lower of two."""
    positive = jnp.sort(jnp.where(sizes > 0, sizes, jnp.inf).ravel())
    return positive[((sizes > 0).sum() - 1).clip(0) // 2]


def _floats(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if eqx.is_inexact_array(x) else x, tree)


def _describe(share: np.ndarray) -> str:
    if share > COARSE_SHARE:
        cause = f"at this gamma, rounding in {share.dtype} may move the values by {share:.0%}"
    else:
        cause = f"the sweeps did not settle, or the values are too large for {share.dtype}"
    return f"Not converged: {cause}. Use float64, or pass throw=False and read .converged."


def _fixed_point(sweep: Sweep, inputs: PyTree, values: Array, _: None) -> Array:
    def change(flat: Array) -> Array:
        return flat - sweep(inputs, flat.reshape(values.shape)).ravel()

    return root(change, values.ravel(), series_solve).reshape(values.shape)

"""The sawtooth upper bound, which holds since the optimum is convex (book, section 21.6)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..._numerics.arrays import dot, float_dtype, stop_gradients, to_device
from ..._numerics.summation import accurate_dot
from ..._numerics.xla.programs import filter_jit
from ...core._errors import as_count
from ...models import DiscretePOMDP
from .._checks import as_beliefs, check_endless
from .._policies.belief_policies import LookaheadPolicy, as_belief, highest, lookahead
from .._policies.solution import InterpolatedBound
from .action_vectors import fast_informed_bound
from .sweeps import bound_of, run_sweeps


class Sawtooth(eqx.Module):
    """An upper bound from its values at the corners of the simplex, and at some other beliefs.

    `U(b) = corners b + min(0, min_k ratio_k (values[k] - corners beliefs[k]))`, where `ratio_k` is
    the largest multiple of `beliefs[k]` that fits under `b`.

    Example:
        >>> tooth = Sawtooth([-2, -20], [[0.6, 0.4]], [-10])
        >>> round(float(tooth.utility([0.8, 0.2])), 3)
        -6.0
    """

    corners: Float[Array, " s"]
    beliefs: Float[Array, "n s"]
    values: Float[Array, " n"]

    def __init__(self, corners: Any, beliefs: Any, values: Any) -> None:
        dtype = float_dtype(corners, beliefs, values)
        self.corners, self.beliefs, self.values = (
            to_device(part, dtype) for part in (corners, beliefs, values)
        )
        shapes = self.corners.shape, self.beliefs.shape, self.values.shape
        if len(shapes[1]) != 2 or self.corners.ndim != 1 or shapes[1] != shapes[2] + shapes[0]:
            raise ValueError(
                f"corners, beliefs and values must have shapes [s], [n, s] and [n], not {shapes}."
            )

    def utility(self, belief: Float[ArrayLike, "*batch s"]) -> Float[Array, "*batch"]:
        """The bound at each belief."""
        return jnp.vectorize(self._at, signature="(s)->()")(as_belief(belief, self.beliefs))

    def _at(self, belief: Float[Array, " s"]) -> Float[Array, ""]:
        used = self.beliefs > 0
        ratios = jnp.where(used, belief[None] / jnp.where(used, self.beliefs, 1), 1).min(1)
        depths = self.values - accurate_dot(self.beliefs, self.corners[None])
        return accurate_dot(belief, self.corners) - highest(jnp.append(-ratios * depths, 0), 0)


def sawtooth_iteration(
    pomdp: DiscretePOMDP,
    beliefs: Any,
    *,
    corners: Any = None,
    iterations: int | None = None,
    throw: bool = True,
) -> InterpolatedBound:
    """A `Sawtooth` bound: each sweep sets the value of every belief to its best lookahead.

    The corners keep their values. It works under `jit` and `vmap`.

    Args:
        pomdp: The model.
        beliefs: One belief in each row.
        corners: An upper bound for each known state; by default, the fast informed one.
        iterations: Make this many sweeps from the corners alone, instead of converging.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.
    """
    pomdp = check_endless(pomdp, throw)
    if corners is None:
        corners = fast_informed_bound(pomdp, throw=throw).alphas.max(0)
    corners = pomdp._over_states("corners", corners, 1)
    count = None if iterations is None else as_count("iterations", iterations)
    beliefs = as_beliefs(pomdp, beliefs)
    return bound_of(_sawtooth_iteration, 1, pomdp, beliefs, corners, count=count, throw=throw)


def _sawtooth_sweep(inputs: tuple[DiscretePOMDP, tuple[Array, Array]], values: Array) -> Array:
    pomdp, (corners, beliefs) = inputs
    U = Sawtooth(corners, beliefs, values)
    best = jax.vmap(lambda belief: highest(lookahead(pomdp, U, belief), 0))(beliefs)
    return jnp.where((beliefs > 0).sum(1) == 1, dot(beliefs, corners), best)


@filter_jit
def _sawtooth_iteration(
    pomdp: DiscretePOMDP, beliefs: Array, corners: Array, count: int | None
) -> InterpolatedBound:
    first, given = dot(beliefs, corners), (corners, stop_gradients(beliefs))
    swept = run_sweeps(_sawtooth_sweep, pomdp, given, first, 1, count)
    U = Sawtooth(corners, beliefs, swept.values)
    return InterpolatedBound(U.utility(pomdp.start), LookaheadPolicy(pomdp, U), U.beliefs, *swept)

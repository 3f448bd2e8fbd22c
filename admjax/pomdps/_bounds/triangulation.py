"""An upper bound on a grid of beliefs, by Freudenthal's triangulation (book, section 21.9)."""

import functools
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import dot, float_dtype, to_device
from ..._numerics.xla.programs import filter_jit
from ...core._errors import as_count
from ...core._pytrees import stored_as
from ...models import DiscretePOMDP
from .._checks import check_sweep_count
from .._policies.belief_policies import LookaheadPolicy, as_belief, highest
from .._policies.solution import InterpolatedBound
from .sweeps import bound_of, run_sweeps

# Triangulation stores a weight for each vertex, action, observation and state.
_MOST_WEIGHTS = 10**8


@stored_as("pomdps.Triangulation")
class Triangulation(eqx.Module):
    """Values at the beliefs whose entries are multiples of `1 / m`, linear on each simplex."""

    beliefs: Float[Array, "n s"]
    values: Float[Array, " n"]
    m: int = eqx.field(static=True)

    def utility(self, belief: Float[ArrayLike, "*batch s"]) -> Float[Array, "*batch"]:
        """The interpolated value at each belief."""
        locate = jnp.vectorize(functools.partial(_locate, m=self.m), signature="(s)->(s),(s)")
        indices, weights = locate(as_belief(belief, self.beliefs))
        return (weights * self.values[indices]).sum(-1)


def triangulated_value_iteration(
    pomdp: DiscretePOMDP, *, granularity: int, iterations: int | None = None, throw: bool = True
) -> InterpolatedBound:
    """An upper bound from value iteration on a grid of beliefs, interpolated by `freudenthal`.

    The grid has `C(granularity + s - 1, s - 1)` beliefs, so this suits few states. It works under
    `jit` and `vmap`, and is differentiable in the model.

    Args:
        pomdp: The model.
        granularity: The grid's entries are multiples of `1 / granularity`.
        iterations: Make this many sweeps from zero, instead of converging. They bound the
            problem of that many steps.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.
    """
    pomdp, count = check_sweep_count(pomdp, iterations, throw)
    m = as_count("granularity", granularity)
    each = pomdp.n_actions * pomdp.n_observations * pomdp.n_states
    size = math.lgamma(m + pomdp.n_states) - math.lgamma(m + 1) - math.lgamma(pomdp.n_states)
    if size + math.log(each) > math.log(_MOST_WEIGHTS):
        raise ValueError(
            f"With {pomdp.n_states} states, the weights of a grid this fine are past the limit of "
            f"{_MOST_WEIGHTS:.0e}. Lower granularity, or use solve."
        )
    grid = to_device(_grid(pomdp.n_states, m), pomdp.gamma.dtype)
    return bound_of(_triangulated, 1, pomdp, grid, m, count=count, throw=throw)


def freudenthal(belief: Any, granularity: int) -> tuple[Float[Array, "s s"], Float[Array, " s"]]:
    """The vertices of the grid's simplex that holds `belief`, and weights that give `belief`.

    The grid is the beliefs whose entries are multiples of `1 / granularity`. A vertex of weight 0
    may lie off it.

    Example:
        >>> vertices, weights = freudenthal([0.375, 0.625], 4)
        >>> vertices.tolist(), weights.tolist()
        ([[0.5, 0.5], [0.25, 0.75]], [0.5, 0.5])
    """
    belief, m = to_device(belief, float_dtype(belief)), as_count("granularity", granularity)
    if belief.ndim != 1:
        raise ValueError(f"belief must have one axis, not shape {belief.shape}.")
    tails, weights = _simplex(belief, m)
    return -jnp.diff(tails, append=0).astype(belief.dtype) / m, weights


def _grid_sweep(inputs: tuple[DiscretePOMDP, tuple[Array, Array, Array]], values: Array) -> Array:
    pomdp, (rewards, indices, weights) = inputs
    return highest(rewards + pomdp.gamma * (weights * values[indices]).sum((2, 3)), 1)


@filter_jit
def _triangulated(
    pomdp: DiscretePOMDP, beliefs: Array, m: int, count: int | None
) -> InterpolatedBound:
    def row(belief: Array, action: Array) -> tuple[Array, Array]:
        posteriors, chances = pomdp._lookahead(belief, action)
        indices, weights = jax.vmap(functools.partial(_locate, m=m))(posteriors)
        return indices, chances[:, None] * weights

    rows = jax.vmap(jax.vmap(row, (None, 0)), (0, None))(beliefs, jnp.arange(pomdp.n_actions))
    given, zero = (dot(beliefs, pomdp.R), *rows), jnp.zeros(len(beliefs), beliefs.dtype)
    swept = run_sweeps(_grid_sweep, pomdp, given, zero, 1, count)
    U = Triangulation(beliefs, swept.values, m)
    return InterpolatedBound(U.utility(pomdp.start), LookaheadPolicy(pomdp, U), U.beliefs, *swept)


def _simplex(belief: Float[Array, " s"], m: int) -> tuple[Int[Array, "s s"], Float[Array, " s"]]:
    """Each vertex as its tail sums times `m`, and the weights."""
    # The running minimum keeps the sums falling despite rounding.
    x = lax.cummin((m * lax.cumsum(belief, reverse=True)).at[0].set(m))
    # A state that is ruled out must get no weight from rounding, since its value may be huge.
    x = jnp.where(lax.cumsum(belief) == belief, m, x)
    base = jnp.floor(x)
    fractions = (x - base)[1:]
    order = jnp.argsort(-fractions, stable=True)
    turn = jnp.concatenate([jnp.array([len(x)]), jnp.argsort(order) + 1])
    tails = base.astype(jnp.int32)[None] + (turn[None] <= jnp.arange(len(x))[:, None])
    return tails, -jnp.diff(fractions[order], prepend=1, append=0)


def _locate(belief: Float[Array, " s"], m: int) -> tuple[Int[Array, " s"], Float[Array, " s"]]:
    """The rows of `_grid` that surround `belief`, and their weights."""
    tails, weights = _simplex(belief, m)
    ranks = jnp.asarray(_rank_terms(len(belief), m))
    terms = ranks[jnp.arange(len(belief))[None], lax.cummin(jnp.minimum(tails, m), axis=1)]
    return terms.sum(1), weights


def _rank_terms(n_states: int, m: int) -> Int[np.ndarray, "s x"]:
    """What tail sum `x` at state `s` adds to a vertex's row: the combinatorial number system."""
    terms = np.zeros((n_states, m + 1), np.int32)
    counts = np.arange(m + 1)
    for state in reversed(range(1, n_states)):
        terms[state], counts = counts, counts.cumsum()
    return terms


def _grid(n_states: int, m: int) -> Float[np.ndarray, "n s"]:
    falling = itertools.combinations_with_replacement(range(m, -1, -1), n_states - 1)
    tails = np.array([(m, *rest) for rest in falling])[::-1]
    return -np.diff(tails, append=0) / m

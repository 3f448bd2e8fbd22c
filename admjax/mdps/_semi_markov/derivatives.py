"""The equations of a fixed policy, by which a semi-Markov solution is differentiated.

    discounted:  loss U(s) = R + discount sum_s' T(s') (U(s') - U(s))
    average:     gain duration = R + sum_s' T(s') (U(s') - U(s))

They hold only differences of values. Those come from the host with twice the digits of the
model's type, since a fast rate multiplies their rounding.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import take
from ..._numerics.implicit import nan_unless, root
from ..._numerics.xla.callbacks import ask_host
from ...models import DiscreteMDP, SemiMarkovMDP
from ...models._operators import States, Table, Values
from .ordinary import tangent


class Known(NamedTuple):
    """What the host found, and no derivative changes.

    Attributes:
        weights: The probability of each action.
        stops: Where the policy has nothing left to earn.
        remainders: What rounding took from the values, and from the gains.
        has_bias: Whether the bias is fixed once one state's is.
    """

    weights: Table
    stops: States
    remainders: Float[Array, "2 s"]
    has_bias: Bool[Array, ""]


def discounted(
    model: SemiMarkovMDP, found: tuple[Values, Table], known: Known
) -> tuple[Values, Table]:
    """`U` and `Q` as differentiable functions of the model."""
    rewards, discounts, losses = model._sojourns(
        model._tables.R, model.durations, model.discount_rate
    )

    def advantages(U: Values) -> Table:
        later = discounts * _mean_gaps(model._tables, U, known.remainders[0])
        return jnp.where(_used(model), rewards - losses * U[:, None] + later, 0)

    def imbalance(U: Values) -> Values:
        return jnp.where(known.stops, U, -(known.weights * advantages(U)).sum(1))

    U = root(imbalance, found[0], functools.partial(_solve, model, known, False))
    return U, U[:, None] + advantages(U)


def average(
    model: SemiMarkovMDP, found: tuple[Values, Table, Values], known: Known
) -> tuple[Values, Table, Values]:
    """The bias, its `Q` and the gains, likewise."""
    rewards = model._sojourns(model._tables.R, model.durations, 0).rewards

    def advantages(U: Values, gains: Values) -> Table:
        later = _mean_gaps(model._tables, U, known.remainders[0])
        return jnp.where(_used(model), rewards + later, 0) - model.durations * gains[:, None]

    def imbalance(pair: Array) -> Array:
        U, gains = pair
        drift = jnp.where(_used(model), _mean_gaps(model._tables, gains, known.remainders[1]), 0)
        drift, excess = ((known.weights * x).sum(1) for x in (drift, advantages(U, gains)))
        return -jnp.stack([drift, excess])

    pair = jnp.stack([found[0], found[2]])
    U, gains = root(imbalance, pair, functools.partial(_solve, model, known, True))
    U = nan_unless(known.has_bias, U - U[jnp.argmax(model.terminal)])
    return U, U[:, None] + advantages(U, gains), gains


def _used(model: SemiMarkovMDP) -> Array:
    return model.mask & ~model.terminal[:, None]


def _mean_gaps(tables: Any, U: Values, remainder: Values) -> Table:
    """The expected `U(s') - U(s)` of each action."""

    def gaps(sources: Array, targets: Array) -> Array:
        return sum(take(part, targets) - take(part, sources) for part in (U, remainder))  # pyright: ignore[reportReturnType]

    states = jnp.arange(len(U), dtype=jnp.int32)
    if isinstance(tables, DiscreteMDP):
        return (tables.T * gaps(states[:, None, None], states[None, None])).sum(-1)
    mean = (tables.probs * gaps(states[:, None, None], tables.successors)).sum(-1)
    if (more := tables.overflow) is None:
        return mean
    spilled = more.probs * gaps(more.rows // tables.n_actions, more.successors)
    return mean + more.total(spilled, mean.shape)


def _solve(
    model: SemiMarkovMDP, known: Known, average: bool, _: Any, sides: Array, transposed: bool
) -> Array:
    solve = functools.partial(tangent, average=average, transposed=transposed)
    return ask_host(solve, sides, model, known.weights, known.stops, sides)

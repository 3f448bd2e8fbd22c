"""Both bounds for an unlimited horizon.

The lower one is the value of a controller with a node for each stored belief. The upper one is the
optimum of the MDP whose states are those beliefs, and whose moves are the weights of the mixtures.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import dot, largest, unit_roundoff
from ..._numerics.control import select
from ..._numerics.linear import factorise_dominant
from .._controllers.chains import GraphChain
from .._policies.plans import PolicyGraph
from .._rounding import NOISE
from .mixtures import Mixtures, losses, mixtures, upper_backup
from .tables import Beliefs, Found, Scalar, Tables, Vectors, at_start, best_backups

_SWEEPS, _MOST_SOLVES = 3, 12


class Endless(NamedTuple):
    """What one round leaves to the next. These guide its choices, and no bound rests on them.

    Attributes:
        centre: A typical value, from which the others are measured. Rounding then follows their
            differences, which neither a discount near 1 nor an offset in the rewards makes large.
        guesses: What the bound would be at each successor, if it were stored.
        stuck: Whether the controller of the sweeps earned less than they did. The next round then
            tries the upper bound's policy, which needs no sweeps to find a long detour.
    """

    centre: Scalar
    alphas: Vectors
    bounds: Float[Array, " n"]
    guesses: Float[Array, "n a o"]
    stuck: Bool[Array, ""]

    @classmethod
    def first(cls, tables: Tables, beliefs: Beliefs) -> "Endless":
        zeros, model = jnp.zeros_like(beliefs.rows), tables.model
        shape = len(zeros), model.n_actions, model.n_observations
        return cls(zeros[0, 0], zeros, zeros[:, 0], jnp.zeros(shape, zeros.dtype), jnp.bool_(False))

    def span(self, tables: Tables) -> Scalar:
        """The sum of the discounts of all steps."""
        return 1 / (1 - tables.model.gamma)

    def with_beliefs(self, sources: Int[Array, " n"]) -> "Endless":
        """After `grown` has stored these successors."""
        guesses = self.guesses.ravel()[sources]
        return self._replace(bounds=jnp.where(sources >= 0, guesses, self.bounds))

    def round(
        self, tables: Tables, beliefs: Beliefs, ahead: Array, grain: Scalar, is_first: Array
    ) -> tuple["Endless", Found]:
        """The bounds, worked out to well within `grain`."""
        rows, span, u = beliefs.rows, self.span(tables), unit_roundoff(ahead.dtype)
        tables, negligible = tables.less(self.centre / span), 0.02 * grain / span

        mixed = mixtures(tables, beliefs, ahead, self.bounds, 2 * negligible)
        bounds, (upper_sizes, actions), excess = _settled(
            lambda bounds: upper_backup(tables, beliefs, ahead, mixed, bounds),
            lambda residual, actions: _solver(mixed.under(actions))(residual, False),
            self.bounds,
            tables.share,
            negligible,
        )
        followed, at = mixed.under(actions), (jnp.arange(len(rows)), actions)
        visits = _solver(followed)(jnp.zeros_like(bounds).at[0].set(1), True)

        graph, swept = _swept(tables, beliefs, ahead, self.alphas, is_first)
        heaviest = followed.weights.argmax(-1, keepdims=True)
        hinted = PolicyGraph(actions, jnp.take_along_axis(followed.members, heaviest, -1)[..., 0])
        graph = select(self.stuck, hinted, graph)
        earned, lower_sizes, shortfall = _controller_values(tables, graph, swept, negligible)
        # Closing the loop may lose value, and the sweeps then go on from their own vectors.
        kept = (rows * (swept - earned - tables.share * lower_sizes)).sum(1) > negligible
        kept &= ~is_first
        alphas = jnp.where(kept[:, None], swept, earned)
        lost = losses(beliefs, ahead[at], followed, alphas)

        def whole(values: Array, side: int) -> Array:
            values += self.centre
            return values + side * u * (3 * abs(self.centre) + 2 * abs(values))

        earned -= 2 * span * shortfall
        lower, upper = at_start(tables, earned[0], bounds[0] + 2 * span * excess)
        shift = dot(visits, bounds) / span
        # A poor node, or a centre that is still off, adds rounding that later rounds will not have.
        sizes = upper_sizes + jnp.minimum((rows * lower_sizes).sum(1), 2 * upper_sizes)
        sizes = dot(visits, (sizes - 4 * abs(shift)).clip(0))
        paid = abs(tables.model.R + self.centre / span).T[actions]
        found = Found(
            whole(lower, -1),
            whole(upper, 1),
            graph.actions,
            graph.successors,
            whole(earned, -1),
            rounding=(tables.share + NOISE * u) * sizes + 10 * u * abs(self.centre + shift),
            reward=dot(visits, (rows * paid).sum(1)) / span,
            losses=jnp.zeros_like(self.guesses).at[at].set(visits[:, None] * lost),
        )
        guesses = (followed.mean(bounds) - lost) / ahead[at].sum(-1) - shift
        guesses = jnp.broadcast_to(guesses[:, None], self.guesses.shape)
        stuck = kept[0] & ~self.stuck
        return Endless(self.centre + shift, alphas - shift, bounds - shift, guesses, stuck), found


def _swept(
    tables: Tables, beliefs: Beliefs, ahead: Array, alphas: Vectors, is_first: Array
) -> tuple[PolicyGraph, Vectors]:
    """The last choices and vectors of some point-based sweeps. At first, nodes repeat an action."""

    def sweep(_: Array, carry: tuple[PolicyGraph, Vectors]) -> tuple[PolicyGraph, Vectors]:
        graph = best_backups(tables, beliefs, ahead, carry[1])
        values, sizes = tables.back_up(graph, carry[1])
        # They pay the margin that a controller does, so that the two can be compared.
        return graph, values - (tables.share + NOISE * unit_roundoff(values.dtype)) * sizes

    nodes, model = jnp.arange(len(alphas), dtype=jnp.int32), tables.model
    blind = PolicyGraph(nodes % model.n_actions, nodes[:, None].repeat(model.n_observations, 1))
    return lax.fori_loop(0, jnp.where(is_first, 0, _SWEEPS), sweep, (blind, alphas))


def _controller_values(
    tables: Tables, graph: PolicyGraph, guess: Vectors, negligible: Scalar
) -> tuple[Vectors, Vectors, Scalar]:
    """`_settled`, from below."""

    def backup(costs: Vectors) -> tuple[Vectors, Vectors, None]:
        values, sizes = tables.back_up(graph, -costs)
        return -values, sizes, None

    def solve(residual: Vectors, _: None) -> Vectors:
        return GraphChain(tables.model, [graph]).total(residual[..., None])[..., 0]

    costs, (sizes, _), shortfall = _settled(backup, solve, -guess, tables.share, negligible)
    return -costs, sizes, shortfall


def _settled(
    backup: Callable[[Array], tuple[Array, Array, Any]],
    solve: Callable[[Array, Any], Array],
    values: Array,
    share: Scalar,
    negligible: Scalar,
) -> tuple[Array, tuple[Array, Any], Scalar]:
    """Values that should exceed their exact backup, its details, and the most that any does not.

    `backup` gives new values, the size of their terms and its choices. `solve` gives the discounted
    sum of any rewards under those choices, so this is policy iteration. Each step earns its own
    rounding as a further reward. So a value takes on only the rounding of those that it leads to.
    """

    def checked(values: Array, solves: Array) -> tuple[Any, ...]:
        new, sizes, choices = backup(values)
        noise = NOISE * unit_roundoff(values.dtype) * sizes
        return values, solves, new - values + (share * sizes + noise), noise, (sizes, choices)

    def unsettled(carry: tuple[Any, ...]) -> Array:
        _, solves, residual, noise, _ = carry
        return (abs(residual) > noise + negligible).any() & (solves < _MOST_SOLVES)

    def improved(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        values, solves, residual, _, (_, choices) = carry
        return checked(values + solve(residual, choices), solves + 1)

    first = checked(values, jnp.int32(0))
    values, _, residual, noise, rest = lax.while_loop(unsettled, improved, first)
    return values, rest, largest(residual - noise).clip(0)


def _solver(followed: Mixtures) -> Callable[[Array, bool], Array]:
    """For the chain among the stored beliefs."""
    slots = len(followed.members)
    rows = lax.broadcasted_iota(jnp.int32, followed.members.shape, 0)
    unit = jnp.eye(slots, dtype=followed.weights.dtype)
    return factorise_dominant(unit.at[rows, followed.members].add(-followed.weights))

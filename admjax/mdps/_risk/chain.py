"""The outcomes that a policy may meet, and how many steps of them decide its return."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import is_traced, stop_gradients, take, unit_roundoff
from ...core import TimedPolicy
from ...models import DiscreteMDP, SparseMDP
from ...models._operators import Scalar, States, Values
from .._model.graph import settled
from .._model.model import PolicyTable
from .atoms import Moves

MOST_STEPS = 10**5
# Once episodes go on with no more than this chance, what they have left to earn is its mean.
_NEGLIGIBLE = 1e-10


class Chain(eqx.Module):
    """A stored model under a valid policy.

    Attributes:
        places: The outcomes to follow, among the model's flat table and then its overflow. Those
            that only pad the list are -1.
        final: What each state is worth after the last step.
    """

    model: DiscreteMDP | SparseMDP
    policy: PolicyTable | TimedPolicy
    places: Int[Array, " n"]
    final: Values

    def moves(self, time: Int[Array, ""] | int = 0) -> Moves:
        """The outcomes of this step."""
        model, places = self.model, jnp.maximum(self.places, 0)
        table, more = _table(model), getattr(model, "overflow", None)
        rows, successors = jnp.divmod(places, table.shape[2])

        def listed(padded: Array, rest: Any) -> Array:
            return take(padded.ravel() if more is None else jnp.append(padded, rest), places)

        if isinstance(model, SparseMDP):
            successors = listed(model.successors, more and more.successors)
        if more is not None:
            rows = jnp.where(places < table.size, rows, more.rows[places - table.size])
        if model.rewards.ndim == 3:
            rewards = listed(model.rewards, more and more.rewards)
        else:
            rewards = take(model.rewards.ravel(), rows)
        policy = self.policy.table[time] if isinstance(self.policy, TimedPolicy) else self.policy
        weights = _weights(policy, policy.ndim == 2, model.terminal, model.n_actions, jnp)
        probs = listed(table, more and more.probs) * take(weights.ravel(), rows)
        sources = rows // model.n_actions
        probs = jnp.where(self.places < 0, 0, probs).astype(table.dtype)
        return Moves(sources, successors, probs, jnp.where(model.terminal[sources], 0, rewards))


def places_of(model: Any, policy: PolicyTable | TimedPolicy) -> Int[np.ndarray, " n"]:
    """The outcomes that are not known to be impossible, padded to one of a few lengths."""
    model, policy = stop_gradients((model, policy))
    table, more = _table(model), getattr(model, "overflow", None)
    taken = np.ones(table.shape[:2], bool)
    if not is_traced(policy, model.terminal):
        choices = np.asarray(policy.table if isinstance(policy, TimedPolicy) else policy)
        how = choices.dtype.kind == "f", np.asarray(model.terminal), model.n_actions, np
        steps = choices if isinstance(policy, TimedPolicy) else choices[None]
        taken = np.logical_or.reduce([_weights(step, *how) > 0 for step in steps])
    possible = np.ones(table.shape, bool) if is_traced(table) else np.asarray(table) > 0
    places = np.flatnonzero(possible & taken[..., None])
    if more is not None:
        rest = np.ones(more.rows.shape, bool) if is_traced(more.rows) else taken.ravel()[more.rows]
        places = np.append(places, table.size + np.flatnonzero(rest))
    padding = -len(places) % max(8, 2 ** (len(places).bit_length() - 3))
    return np.pad(places, (0, padding), constant_values=-1).astype(np.int32)


class _Reach(NamedTuple):
    """What is known of each state after so many steps.

    Attributes:
        low, high: The range of its returns.
        tail: How far later steps can move a return.
        going: The chance that later steps pay anything.
    """

    low: Values
    high: Values
    tail: Values
    going: Values
    steps: Int[Array, ""]


def steps_needed(chain: Chain, atoms: int) -> tuple[Int[Array, ""], Scalar]:
    """The steps after which the rest of an episode no longer matters, and the most that it can.

    That is when the discount has shrunk it well below one cell of the grid, or when nearly all
    episodes have ended. The count is past `MOST_STEPS` if neither happens by then.
    """
    moves, gamma, start = chain.moves(), chain.model.gamma, chain.model.start
    size, u = len(start), unit_roundoff(gamma.dtype)

    def ahead(values: Values, rewards: Float[Array, " n"] | int = 0) -> Values:
        return moves.most(rewards + values[moves.successors], size)

    def at_start(values: Values) -> Scalar:
        return jnp.where(start > 0, values, -jnp.inf).max()

    def earning(states: States) -> States:
        return ahead(states.astype(gamma.dtype), abs(moves.rewards)) > 0

    def has_ended(reach: _Reach) -> Bool[Array, ""]:
        return (start * reach.going).sum() <= _NEGLIGIBLE

    def matters(reach: _Reach) -> Bool[Array, ""]:
        low, high = -at_start(-reach.low), at_start(reach.high)
        goal = jnp.maximum((high - low) / (16 * atoms), u * jnp.maximum(-low, high))
        return (at_start(reach.tail) > goal) & ~has_ended(reach) & (reach.steps <= MOST_STEPS)

    def extend(reach: _Reach) -> _Reach:
        going = moves.probs * reach.going[moves.successors]
        return _Reach(
            -ahead(-gamma * reach.low, -moves.rewards),
            ahead(gamma * reach.high, moves.rewards),
            gamma * ahead(reach.tail),
            jax.ops.segment_sum(going, moves.sources, size),
            reach.steps + 1,
        )

    live = settled(earning, jnp.zeros(size, bool))
    largest = moves.most(abs(moves.rewards), size).max()
    tail = jnp.where(live, 1.01 * largest / (1 - gamma) + abs(chain.final), abs(chain.final))
    first = _Reach(chain.final, chain.final, tail, live.astype(gamma.dtype), jnp.int32(0))
    last = lax.while_loop(matters, extend, first)
    return last.steps, jnp.where(has_ended(last), 0, at_start(last.tail))


def _table(model: Any) -> Float[Array, "s a k"]:
    return model.T if isinstance(model, DiscreteMDP) else model.probs


def _weights(policy: Any, draws: bool, terminal: Any, n_actions: int, xp: Any) -> Any:
    """A policy as probabilities. Whatever it says at a terminal state, it takes action 0 there."""
    actions = np.arange(n_actions)[None]
    return xp.where(
        terminal[:, None], actions == 0, policy if draws else policy[:, None] == actions
    )

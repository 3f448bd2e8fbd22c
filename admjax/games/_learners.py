"""Agents that adapt to the other players as a game goes on. Each sees everyone's actions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._numerics.slices import increment, write
from ..core import Spec, Transition, Uniform
from ..core._errors import as_real
from ..core._interfaces import from_key
from ..core._pytrees import stored_as
from ..models import MarkovGame, SimpleGame
from ..pomdps._controllers import projected
from ._nash import stage_equilibrium
from ._self_play import Learner
from ._tables import (
    Game,
    Profile,
    Tables,
    against,
    first_best,
    require_game,
    stage,
    tables_of,
)

# Side by side, runs copy their tables at every step. That pays up to about this many rewards.
_MOST_COPIED = 4096


@stored_as("games.Counts")
class _Counts(NamedTuple):
    counts: Profile
    Q: Float[Array, " s *actions"]
    U: Float[Array, " s"]


class FictitiousPlay(Learner):
    """Best-respond to how often the others took each action (book, sections 24.8 and 25.4).

    Counts start at 1, and ties go to the lowest action. In a Markov game each visit also backs up
    the state's values under those frequencies. Its `policy` is its own frequencies, which approach
    an equilibrium in two-player zero-sum and in common-payoff simple games.
    """

    game: Game

    def __check_init__(self) -> None:
        require_game(self.game, SimpleGame, MarkovGame)

    @property
    def _is_bulky(self) -> bool:
        """Whether `vmap` of `self_play` should take turns. Counts have no derivative to lose."""
        return self.game.R.size > _MOST_COPIED

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> _Counts:
        Q = _fitting(self.game, sizes).R[:, spec.player]
        counts = tuple(jnp.ones((sizes[0], n), jnp.int32) for n in sizes[1:])
        return _Counts(counts, Q, Q.reshape(len(Q), -1).mean(1))

    def _mixture(self, own: _Counts, player: int, state: Array) -> Array:
        shares, Q = _shares(own, state), own.Q[state]
        best = first_best(against(Q, shares, player), against(abs(Q), shares, player))
        return (jnp.arange(Q.shape[player]) == best).astype(Q.dtype)

    def _updated(
        self, key: PRNGKeyArray, own: _Counts, player: int, transition: Transition
    ) -> _Counts:
        state, game = transition.observation, self.game
        counts = (
            increment(n, state, a) for n, a in zip(own.counts, transition.action, strict=True)
        )
        own = own._replace(counts=tuple(counts))
        if isinstance(game, SimpleGame):
            return own
        shares = _shares(own, state)
        U = write(own.U, (state,), against(own.Q[state], shares, None))
        Q = stage(game.R[player, state][None], game.T[state], game.gamma, U[:, None])[0]
        return own._replace(
            Q=write(own.Q, (state,), Q), U=write(U, (state,), against(Q, shares, None))
        )

    def _learned(self, own: _Counts, player: int) -> Array:
        return own.counts[player].astype(own.Q.dtype)


@stored_as("games.Ascent")
class _Ascent(NamedTuple):
    policy: Float[Array, "s a"]
    Q: Float[Array, " s *actions"]
    steps: Int[Array, ""]


class GradientAscent(Learner):
    """Climb one's own reward against the others' last actions (book, sections 24.9 and 25.5).

    Step `t` adds `learning_rate / sqrt(t)` times each action's value to the policy, and projects it
    back onto the simplex. In a simple game the values are the rewards. In a Markov game they are
    Q-learned from experience alone, with a step size and an exploration rate of `1 / sqrt(t)`.
    """

    game: Game
    learning_rate: Float[Array, ""]

    def __init__(self, game: Game, *, learning_rate: ArrayLike = 1.0) -> None:
        require_game(game, SimpleGame, MarkovGame)
        self.game, self.learning_rate = game, as_real("learning_rate", learning_rate, above=0)

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> _Ascent:
        tables = _fitting(self.game, sizes)
        Q = tables.R[:, spec.player] * (tables.T is None)
        return _Ascent(tables.uniform()[spec.player], Q, jnp.int32(1))

    def _mixture(self, own: _Ascent, player: int, state: Array) -> Array:
        exploring = isinstance(self.game, MarkovGame) * _decay(own.steps, own.Q)
        return _explored(own.policy[state], exploring)

    def _updated(
        self, key: PRNGKeyArray, own: _Ascent, player: int, transition: Transition
    ) -> _Ascent:
        state, joint, Q = transition.observation, transition.action, own.Q
        decay = _decay(own.steps, Q)
        if isinstance(self.game, MarkovGame):
            ahead = _alternatives(Q[transition.next_observation], joint, player).max()
            target = transition.reward[player] + self.game.gamma * ahead * ~transition.terminated
            Q = increment(Q, state, *joint, by=decay * (target - Q[state, *joint]))
        values = _alternatives(Q[state], joint, player)
        moved = own.policy[state] + self.learning_rate * decay * (values - values.max())
        return _Ascent(write(own.policy, (state,), projected(moved)), Q, own.steps + 1)

    def _learned(self, own: _Ascent, player: int) -> Array:
        return own.policy


@stored_as("games.Regrets")
class _Regrets(NamedTuple):
    regrets: Float[Array, " a"]
    played: Float[Array, " a"]


class RegretMatching(Learner):
    """Play each action in proportion to the regret of not having always played it.

    Its average regret falls as `1 / sqrt(t)` against any opponents (Hart and Mas-Colell, 2000).
    Its `policy` is its average mixture, which approaches an equilibrium in two-player zero-sum
    games. Elsewhere only the joint play settles, among the coarse correlated equilibria.
    """

    game: SimpleGame

    def __check_init__(self) -> None:
        require_game(self.game, SimpleGame)

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> _Regrets:
        uniform = _fitting(self.game, sizes).uniform()[spec.player][0]
        return _Regrets(jnp.zeros_like(uniform), uniform)

    def _mixture(self, own: _Regrets, player: int, state: Array) -> Array:
        weights = jnp.where(own.regrets.max() > 0, own.regrets.clip(0), 1)
        return weights / weights.sum()

    def _updated(
        self, key: PRNGKeyArray, own: _Regrets, player: int, transition: Transition
    ) -> _Regrets:
        mixture = self._mixture(own, player, transition.observation)
        rewards = _alternatives(self.game.R[player], transition.action, player)
        rewards -= rewards.max()
        # Rounding up or down at random keeps a long total from stalling.
        nudge = (from_key(Uniform(), key, mixture.dtype) - 0.5) * jnp.spacing(own.played)
        played = own.played + jnp.where(mixture > 0, mixture + nudge, 0)
        return _Regrets(own.regrets + rewards - (mixture * rewards).sum(), played)

    def _learned(self, own: _Regrets, player: int) -> Array:
        return own.played[None]


@stored_as("games.Stages")
class _Stages(NamedTuple):
    Q: Float[Array, " s player *actions"]
    counts: Int[Array, " s *actions"]
    policy: Float[Array, "s a"]
    U: Float[Array, "s player"]
    gamma: Float[Array, ""]


class NashQLearning(Learner):
    """Q-learning for all players at once, towards each state's equilibrium (book, section 25.6).

    It needs no model. Values start at 0 and move at the rate `1 / sqrt(visits)`. The equilibrium
    of a state is its first pure one, if it has any, so that players agree on it.

    Args:
        epsilon: The chance of a uniform action. By default, 1 over the state's visits.
    """

    epsilon: Float[Array, ""] | None

    def __init__(self, *, epsilon: ArrayLike | None = None) -> None:
        self.epsilon = None if epsilon is None else as_real("epsilon", epsilon, least=0, most=1)

    def _first(self, sizes: tuple[int, ...], spec: Spec) -> _Stages:
        (n_states, *counts), dtype = sizes, spec.gamma.dtype
        Q = jnp.zeros((n_states, len(counts), *counts), dtype)
        policy = jnp.zeros((n_states, counts[spec.player]), dtype).at[:, 0].set(1)
        return _Stages(
            Q, jnp.ones(sizes, jnp.int32), policy, jnp.zeros(Q.shape[:2], dtype), spec.gamma
        )

    def _mixture(self, own: _Stages, player: int, state: Array) -> Array:
        rarely = 1 / own.counts[state].sum().astype(own.Q.dtype)
        return _explored(own.policy[state], rarely if self.epsilon is None else self.epsilon)

    def _updated(
        self, key: PRNGKeyArray, own: _Stages, player: int, transition: Transition
    ) -> _Stages:
        state, joint = transition.observation, transition.action
        counts = increment(own.counts, state, *joint)
        ahead = own.gamma * own.U[transition.next_observation] * ~transition.terminated
        by_joint = jnp.moveaxis(own.Q[state], 0, -1)
        change = _decay(counts[state, *joint], own.Q) * (
            transition.reward + ahead - by_joint[joint]
        )
        by_joint = increment(by_joint, *joint, by=change)
        profile = stage_equilibrium(Q := jnp.moveaxis(by_joint, -1, 0)).profile
        return own._replace(
            Q=write(own.Q, (state,), Q),
            counts=counts,
            policy=write(own.policy, (state,), profile[player]),
            U=write(own.U, (state,), against(by_joint, profile, None)),
        )

    def _learned(self, own: _Stages, player: int) -> Array:
        return own.policy


def _fitting(game: Game, sizes: tuple[int, ...]) -> Tables:
    """The agent's own model, which must be of the same size as the game that it plays."""
    tables = tables_of(game, horizon=1)
    if (len(tables.R), *tables.n_actions) != sizes:
        raise ValueError(
            f"The agent holds {game!r}, but plays a game of {sizes[0]} states "
            f"and {sizes[1:]} actions."
        )
    return tables


def _shares(own: _Counts, state: Array) -> Profile:
    rows = (counts[state].astype(own.Q.dtype) for counts in own.counts)
    return tuple(row / row.sum() for row in rows)


def _alternatives(table: Array, joint: tuple[Array, ...], player: int) -> Float[Array, " a"]:
    """The entries for each of the player's actions, with the others' held fixed."""
    return table[*joint[:player], :, *joint[player + 1 :]]


def _decay(count: Int[Array, ""], like: Array) -> Float[Array, ""]:
    return jax.lax.rsqrt(count.astype(like.dtype))


def _explored(mixture: Float[Array, " a"], chance: Array) -> Float[Array, " a"]:
    return ((1 - chance) * mixture + chance / len(mixture)).astype(mixture.dtype)

"""Projected gradient ascent on a player's own reward."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._numerics.slices import increment, write
from ...core import Spec, Transition
from ...core._errors import as_real
from ...core._pytrees import stored_as
from ...models import MarkovGame, SimpleGame
from ...pomdps._controllers import projected
from .._common.arguments import require_game
from .._common.tables import Game
from .learner import Learner, deviations, inverse_sqrt, own_tables, with_exploration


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
        tables = own_tables(self.game, sizes)
        Q = tables.R[:, spec.player] * (tables.T is None)
        return _Ascent(tables.uniform()[spec.player], Q, jnp.int32(1))

    def _mixture(self, own: _Ascent, player: int, state: Array) -> Array:
        exploring = isinstance(self.game, MarkovGame) * inverse_sqrt(own.steps, own.Q)
        return with_exploration(own.policy[state], exploring)

    def _updated(
        self, key: PRNGKeyArray, own: _Ascent, player: int, transition: Transition
    ) -> _Ascent:
        state, joint, Q = transition.observation, transition.action, own.Q
        decay = inverse_sqrt(own.steps, Q)
        if isinstance(self.game, MarkovGame):
            ahead = deviations(Q[transition.next_observation], joint, player).max()
            target = transition.reward[player] + self.game.gamma * ahead * ~transition.terminated
            Q = increment(Q, state, *joint, by=decay * (target - Q[state, *joint]))
        values = deviations(Q[state], joint, player)
        moved = own.policy[state] + self.learning_rate * decay * (values - values.max())
        return _Ascent(write(own.policy, (state,), projected(moved)), Q, own.steps + 1)

    def _learned(self, own: _Ascent, player: int) -> Array:
        return own.policy

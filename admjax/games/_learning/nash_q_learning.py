"""Nash Q-learning."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._numerics.slices import increment, write
from ...core import Spec, Transition
from ...core._errors import as_real
from ...core._pytrees import stored_as
from .._common.tables import against
from .._path_following.nash_equilibrium import stage_equilibrium
from .learner import Learner, inverse_sqrt, with_exploration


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
        U = jnp.zeros(Q.shape[:2], dtype)
        return _Stages(Q, jnp.ones(sizes, jnp.int32), policy, U, spec.gamma)

    def _mixture(self, own: _Stages, player: int, state: Array) -> Array:
        rarely = 1 / own.counts[state].sum().astype(own.Q.dtype)
        return with_exploration(own.policy[state], rarely if self.epsilon is None else self.epsilon)

    def _updated(
        self, key: PRNGKeyArray, own: _Stages, player: int, transition: Transition
    ) -> _Stages:
        state, joint = transition.observation, transition.action
        counts = increment(own.counts, state, *joint)
        ahead = own.gamma * own.U[transition.next_observation] * ~transition.terminated
        by_joint = jnp.moveaxis(own.Q[state], 0, -1)
        error = transition.reward + ahead - by_joint[joint]
        change = inverse_sqrt(counts[state, *joint], own.Q) * error
        by_joint = increment(by_joint, *joint, by=change)
        profile, _ = stage_equilibrium(Q := jnp.moveaxis(by_joint, -1, 0))
        return own._replace(
            Q=write(own.Q, (state,), Q),
            counts=counts,
            policy=write(own.policy, (state,), profile[player]),
            U=write(own.U, (state,), against(by_joint, profile, None)),
        )

    def _learned(self, own: _Stages, player: int) -> Array:
        return own.policy

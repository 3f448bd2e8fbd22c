"""Acting on approximate values."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import largest
from ..._numerics.ties import first_best
from ...core import Agent, Spec
from ...core._interfaces import NO_ACTION, Available
from ...core._pytrees import stored_as
from .approximator import Approximator, weighted_sum
from .sampled import Sampled


@stored_as("mdps.GreedyPolicy")
class GreedyPolicy(Agent):
    """The action with the best one-step lookahead on `U`. Ties go to the lowest."""

    model: Sampled
    U: Approximator

    def act(
        self, key: PRNGKeyArray, memory: PyTree, observation: PyTree, available: Available
    ) -> tuple[Array, PyTree]:
        model = self.model
        state = jax.tree.map(jnp.asarray, observation)
        probs, states, rewards, terminated = model.branch(key, state)
        later = weighted_sum(probs * ~terminated, self._values(states, memory))
        Q = (probs * rewards).sum(-1) + model.gamma * later
        Q = jnp.where(model.allowed(available), Q, -jnp.inf)
        # The loop reports either of these as an action that cannot be taken.
        failed = NO_ACTION if model.candidates is None else jnp.nan
        return jnp.where(jnp.isfinite(largest(Q)), model.actions[first_best(Q)], failed), memory

    def _values(self, states: PyTree, memory: PyTree) -> Float[Array, "a k"]:
        return jax.vmap(jax.vmap(self.U))(states)


@stored_as("mdps.TimedGreedyPolicy")
class TimedGreedyPolicy(GreedyPolicy):
    """The same before a horizon. The arrays of `U` have a first axis, for the steps left.

    The memory is the time. Past the horizon it gives no action.
    """

    def init(self, key: PRNGKeyArray, spec: Spec) -> Int[Array, ""]:
        return jnp.int32(0)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> Int[Array, ""]:
        return jnp.int32(0)

    def act(
        self, key: PRNGKeyArray, memory: PyTree, observation: PyTree, available: Available
    ) -> tuple[Array, PyTree]:
        return super().act(key, memory, observation, available)[0], memory + 1

    def _values(self, states: PyTree, memory: PyTree) -> Float[Array, "a k"]:
        left = (self.model.problem.horizon or 0) - 1 - memory
        U = jax.tree.map(lambda part: part[left] if eqx.is_array(part) else part, self.U)
        values = jnp.where(left == 0, self.model.finals(states), jax.vmap(jax.vmap(U))(states))
        return jnp.where(left < 0, jnp.nan, values)

"""Q-learning and double Q-learning (book, section 17.2)."""

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._numerics.slices import read, write
from ...core import Spec, Transition
from ...core._interfaces import from_key
from .._exploration import best_value, computed_once, greedy
from .._schedules import Scalar
from .base import Memory, ModelFree, bootstrap


class QLearning(ModelFree):
    """Moves `Q[s, a]` toward `r + gamma max Q[s', a']` (book, section 17.2).

    It learns the optimal values, whichever way it explores. Every tabular model-free agent takes
    the four arguments below, explores and bootstraps over the available actions only, and
    bootstraps at a step cap but not at a termination. Its estimates are `memory.Q`.

    Args:
        alpha: The learning rate: a number, a `Schedule`, or a function of the step count.
        epsilon: The chance of a uniform action, in the same forms. By default it starts at 1 and
            shrinks by 0.995 with each episode to 0.01, so set it if episodes never end.
        initial: The first `Q`, as a number or a table. A high one drives exploration.
        gamma: The discount in the targets, by default the problem's. Where that is 1 and episodes
            never end, `Q` grows without bound unless this is lower.

    Example:
        >>> import jax, admjax as adm
        >>> cliff, agent = adm.problems.cliff_walking(), adm.rl.QLearning(alpha=0.5, epsilon=0.1)
        >>> result = adm.learn(cliff, agent, key=jax.random.key(0), steps=50_000)
        >>> round(float(result.memory.Q[0, 36].max()), 2)
        -13.0
    """

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        return q_update(self, memory, step)


def q_update(agent: ModelFree, memory: Memory, step: Transition) -> Memory:
    """`Q[s, a] += alpha * (r + gamma max Q[s', a'] - Q[s, a])`."""
    return agent._td_update(memory, (step.observation, step.action), q_target(memory, step))


def q_target(memory: Memory, step: Transition) -> Scalar:
    """`r + gamma max Q[s', a']`."""
    values = read(memory.Q, step.next_observation)
    return bootstrap(memory, step, best_value(values, step.next_available))


def q_error(memory: Memory, step: Transition) -> Scalar:
    """How far `Q[s, a]` is from its target."""
    return abs(q_target(memory, step) - read(memory.Q, step.observation, step.action))


def q_update_with_error(
    agent: ModelFree, memory: Memory, step: Transition, weight: ArrayLike = 1
) -> tuple[Memory, Scalar]:
    """A weighted `q_update`, and the size of the error before it."""
    # Ending the reads before the write spares a copy of the table.
    target, error = computed_once((q_target(memory, step), q_error(memory, step)), step.action)
    return agent._td_update(memory, (step.observation, step.action), target, weight), error


class DoubleQLearning(ModelFree):
    """Two tables, each of which values the other's best action (van Hasselt, 2010).

    A fair coin picks the table to update. That removes the upward bias of a maximum over noisy
    estimates. `memory.Q` is their mean. The arguments are `QLearning`'s.
    """

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        memory = super().init(key, spec)
        updates = None if memory.updates is None else jnp.stack([memory.updates] * 2)
        return memory._replace(updates=updates, own=jnp.stack([memory.Q] * 2))

    def _update_values(self, key: PRNGKeyArray, memory: Memory, step: Transition) -> Memory:
        toss, tie = from_key(self.noise(memory), key, memory.Q.dtype)
        table, pair = (toss < 0.5).astype(jnp.int32), (step.observation, step.action)
        best = greedy(read(memory.own, table, step.next_observation), step.next_available, tie)
        target = bootstrap(memory, step, read(memory.own, 1 - table, step.next_observation, best))
        both = self._td_update(memory._replace(Q=memory.own), (table, *pair), target)
        mean = (read(both.Q, 0, *pair) + read(both.Q, 1, *pair)) / 2
        return both._replace(Q=write(memory.Q, pair, mean), own=both.Q)

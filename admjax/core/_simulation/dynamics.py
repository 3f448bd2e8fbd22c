"""One way to step any problem, whether it takes keys or declares its noise."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.shapes import chex
from .._errors.arguments import is_distribution
from .._interfaces.finite import FiniteProblem, settled_outcomes
from .._interfaces.noise import Key
from .._interfaces.problem import Problem, Step, as_step, horizon_reward, reward_shape
from .._pytrees.carry import as_arrays
from .._pytrees.subclassing import method, overrides
from .outcomes import outcomes_of

# How many steps remain before the horizon, the next one included, if there is a horizon.
StepsLeft = Int[Array, ""] | None


class Successors(NamedTuple):
    """Outcomes along the last axis of `probs`. The reward is NaN if they are not valid."""

    probs: Float[Array, "... k"]
    states: PyTree
    rewards: Float[Array, "... k"]
    terminated: Bool[Array, "... k"]


class Dynamics:
    """A problem's start and steps as functions of noise. It is made once for each trace.

    Attributes:
        is_keyed, resets_by_key: Whether the problem defines `step`, and `reset`, which take keys.
        noise: The declaration of what a step takes: a `Key`, if the problem draws for itself.
        reset_noise: Likewise for `reset`.
        reset: `noise -> state`.
        transition: `(state, action, noise) -> (state, reward, terminated)`, as the problem has it.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.dtype = problem, float_dtype(problem.gamma)
        self.gamma = jnp.asarray(problem.gamma, self.dtype)
        self.is_keyed = overrides(problem, Problem, "step")
        self.resets_by_key = overrides(problem, Problem, "reset")
        self.reset: Callable[[Any], PyTree] = (
            problem.reset if self.resets_by_key else method(problem, "initial")
        )
        self.transition: Callable[[Any, Any, Any], Step] = (
            (lambda state, action, key: problem.step(key, state, action))
            if self.is_keyed
            else method(problem, "transition")
        )

    @property
    def noise(self) -> PyTree:
        return Key() if self.is_keyed else self.problem._transition_noise()

    @property
    def reset_noise(self) -> PyTree:
        return Key() if self.resets_by_key else self.problem._initial_noise()

    def prepared(self, *, resets: bool = True, steps: bool = True) -> Self:
        """The same, with the tables that speed up many draws. Ask for it outside of any loop."""
        new = copy.copy(self)
        if resets and not self.resets_by_key:
            new.reset = self.problem._prepared_initial()
        if steps and not self.is_keyed:
            new.transition = self.problem._prepared_transition()
        return new

    def step(self, state: PyTree, action: Any, noise: PyTree, steps_left: StepsLeft = None) -> Step:
        """Take an action. The last step before the horizon ends, and pays the final reward."""
        return self.settled(self.transition(state, action, noise), steps_left)

    def outcomes(
        self,
        state: PyTree,
        action: Array,
        steps_left: StepsLeft = None,
        *,
        key: Any = None,
        samples: int | None = None,
    ) -> Successors:
        """The outcomes that the problem lists or, given `samples`, so many draws from `key`."""
        if samples is None:
            probs, steps = self._listed(state, action)
        else:
            probs = jnp.full(samples, 1 / samples, self.dtype)
            keys: PRNGKeyArray = jax.random.split(key, samples)
            steps = jax.vmap(lambda key: self.problem.step(key, state, action))(keys)
        found = Successors(probs, *jax.vmap(self.settled, (0, None))(steps, steps_left))
        chex.assert_tree_shape_prefix(found, probs.shape)
        return found

    def settled(self, step: Any, steps_left: StepsLeft) -> Step:
        """What the problem's own step gave, as checked arrays that allow for the horizon."""
        state, reward, terminated = as_step(step)
        state, reward = self.typed(state), jnp.asarray(reward, self.dtype)
        terminated, shape = jnp.asarray(terminated, bool), reward_shape(self.problem)
        if reward.shape != shape or terminated.shape:
            raise ValueError(
                f"step must return one reward{' per player' * len(shape)} and one "
                f"termination flag, but their shapes are {reward.shape} and {terminated.shape}."
            )
        if steps_left is None:
            return Step(state, reward, terminated)
        if self.problem._has_final_reward():
            expired = (steps_left == 1) & ~terminated
            reward += self.gamma * horizon_reward(self.problem, state, expired)
        return Step(state, reward, terminated | (steps_left <= 1))

    def typed(self, state: PyTree) -> PyTree:
        """A state as a loop carries it."""
        return as_arrays(state)

    def _listed(self, state: PyTree, action: Array) -> tuple[Float[Array, " k"], Step]:
        problem = self.problem
        if isinstance(problem, FiniteProblem):
            probs, states, rewards = settled_outcomes(problem, state.astype(jnp.int32), action)
            valid = ((probs == 0) | (states >= 0) & (states < problem.n_states)).all()
        else:
            (probs, states, rewards), valid = outcomes_of(problem, state, action), True
        valid &= is_distribution(probs)
        rewards = jnp.where(valid, jnp.where(probs == 0, 0, rewards), jnp.nan)
        return probs, Step(states, rewards, jax.vmap(problem.is_terminal)(states))


def steps_until(horizon: Any, time: Int[Array, ""]) -> StepsLeft:
    """The steps left at `time`."""
    return None if horizon is None else horizon - time

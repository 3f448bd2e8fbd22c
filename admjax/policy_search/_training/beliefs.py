"""Training a policy on a filter's beliefs, and acting on them afterwards."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ...core import Box, Problem, Spec, Step, Transition
from ...core._interfaces import as_agent
from ...core._simulation import Dynamics, Wrapper
from ...filters import BeliefAgent, Filter, Particles
from ...filters._interface import Belief, Tracker, split


class BeliefPolicy(BeliefAgent):
    """Tracks a belief with a filter, and acts by a policy whose observation is its `features`.

    Training with `filter=` returns one. After an impossible observation it goes on from the
    filter's prediction, as it did in training.

    Args:
        filter: Turns the actions and observations into a belief.
        agent: Any policy on the features.

    Example:
        >>> import admjax as adm
        >>> exact = adm.filters.Discrete(adm.problems.tiger())
        >>> policy = adm.policy_search.BeliefPolicy(exact, adm.RandomPolicy())
        >>> policy.features(exact.init()).tolist()
        [0.5, 0.5]
    """

    def __init__(self, filter: Filter, agent: Any, *, throw: bool = False) -> None:
        super().__init__(filter, as_agent(agent), throw=throw)

    def features(self, belief: Belief) -> Float[Array, " n"]:
        """Each state's probability if they are finite, or else the mean and standard deviations."""
        return _features(self.filter, belief)

    def greedy(self) -> Self:
        """The policy that always takes this one's likeliest action."""
        agent: Any = self.agent
        return type(self)(self.filter, agent.greedy(), throw=self.throw)

    def _shown(self, belief: Belief) -> Float[Array, " n"]:
        return self.features(belief)

    def _shown_space(self) -> Box:
        return _feature_space(self.filter)


class Filtered(Wrapper):
    """A problem as a `BeliefPolicy` sees it. The moves and rewards are those of the true state."""

    problem: Problem
    filter: Filter
    blank: PyTree

    observes_start = True  # pyright: ignore[reportAssignmentType]

    def __init__(self, problem: Problem, filter: Filter, key: PRNGKeyArray) -> None:
        if not isinstance(filter, Filter):
            is_class = isinstance(filter, type)
            found = f"the class {filter.__name__}" if is_class else type(filter).__name__
            raise TypeError(
                f"filter must be a filter, such as filters.Discrete(problem), not {found}."
            )
        spec = Spec(problem.action_space, problem.observation_space, problem.gamma)
        self.problem, self.filter, self.blank = problem, filter, Tracker(filter).init(key, spec)

    @property
    def observation_space(self) -> Box:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _feature_space(self.filter)

    def reset(self, key: PRNGKeyArray) -> PyTree:
        starting, observing, filtering = split(key, 3)
        state = Dynamics(self.problem).typed(self.problem.reset(starting))
        seen = self.problem.observe(observing, state, None)
        return state, Tracker(self.filter).begin(filtering, self.blank, seen)

    def step(self, key: PRNGKeyArray, state: Any, action: Any) -> Step:
        moving, observing, filtering = split(key, 3)
        moved = self.problem.step(moving, state[0], action)
        reached, reward, ended = Dynamics(self.problem).settled(moved, None)
        seen = self.problem.observe(observing, reached, action)
        step = Transition(None, action, reward, seen, None, ended, jnp.bool_(False))
        return Step(
            (reached, Tracker(self.filter).update(filtering, state[1], step)), reward, ended
        )

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> Float[Array, " n"]:
        return _features(self.filter, state[1].belief)

    def _inner(self, state: Any) -> PyTree:
        return state[0]


def _features(filter: Filter, belief: Belief) -> Float[Array, " n"]:
    dtype, count = float_dtype(filter.model.gamma), getattr(filter.model, "n_states", None)
    if count is not None:
        probs = belief.histogram(count) if isinstance(belief, Particles) else belief
        return jnp.asarray(probs, dtype)
    means = [leaf.ravel() for leaf in jax.tree.leaves(belief.mean)]
    return jnp.concatenate([*means, jnp.sqrt(belief.cov.diagonal())], dtype=dtype)


def _feature_space(filter: Filter) -> Box:
    first = jax.eval_shape(lambda: _features(filter, filter._start(jax.random.key(0))))
    bounds = (-np.inf, np.inf) if getattr(filter.model, "n_states", None) is None else (0, 1)
    return Box(*np.array(bounds, first.dtype), shape=first.shape)

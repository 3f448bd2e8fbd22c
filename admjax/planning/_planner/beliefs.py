"""A POMDP as the planners search it: a problem whose states are a filter's beliefs."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ... import filters
from ..._numerics.arrays import dot, float_dtype, to_device
from ...core import Problem, Step
from ...core._interfaces import Space, horizon_reward, require_problem
from ...core._pytrees import overrides, stored_as
from ...core._simulation import View, has_outcomes
from ...filters import Filter
from ...filters._interface import Belief, split, take_states
from ...models import DiscretePOMDP, LinearGaussianPOMDP
from ...models._checks import as_array
from ...pomdps._policies import best_value

# How many states stand for a belief where it must be valued without a key.
_FIXED_DRAWS = 1024
# How many states share in the reward of a step, or in the mask.
_STEP_DRAWS = 32


@stored_as("planning.BeliefMDP")
class BeliefMDP(View):
    """A step draws a state from the belief, moves and observes it, and runs the filter.

    Where the outcomes are not listed, a search keeps only a few, so the reward is the belief's
    mean. Otherwise it is that state's. A terminal state stays in the belief, where it pays 0.
    """

    filter: Filter

    @property
    def problem(self) -> Problem:
        return self.filter.model

    @property
    def observation_space(self) -> Space:
        return self.filter._belief_space()

    def reset(self, key: PRNGKeyArray) -> Belief:
        return self.filter._start(key)

    def step(self, key: PRNGKeyArray, state: Belief, action: Array) -> Step:
        drawing, moving, observing, filtering, paying = split(key, 5)
        hidden = take_states(self.filter._sample(drawing, state, 1, stratified=False), 0)
        reached, reward, ended = self.problem.step(moving, hidden, action)
        observation = jnp.asarray(self.problem.observe(observing, reached, action))
        belief, log_likelihood = self.filter._updater()(filtering, state, action, observation)
        if not has_outcomes(self):
            reward = self._reward(paying, state, action)
        reward = jnp.where(jnp.isnan(log_likelihood), jnp.nan, reward)
        # An end that does not absorb would leave no trace in the belief.
        _, paid, stays = self.problem.step(paying, reached, action)
        ended = jnp.logical_and(ended, jnp.logical_not(stays) | (paid != 0))
        return Step(belief, reward, self.is_terminal(belief) | ended)

    def available(self, state: Belief) -> Bool[Array, " a"] | None:
        if not overrides(self.problem, Problem, "available"):
            return super().available(state)
        # A mask never reveals the state, so any that has not ended will do.
        states = self.filter._sample(jax.random.key(0), state, _STEP_DRAWS, stratified=True)
        first = jnp.argmin(jax.vmap(self.problem.is_terminal)(states))
        return self.problem.available(take_states(states, first))

    def final_reward(self, state: Belief) -> Float[Array, ""]:
        if not overrides(self.problem, Problem, "final_reward"):
            return jnp.zeros((), float_dtype(self.gamma))
        states = self.filter._sample(jax.random.key(0), state, _FIXED_DRAWS, stratified=True)
        going = ~jax.vmap(self.problem.is_terminal)(states)
        return jax.vmap(functools.partial(horizon_reward, self.problem))(states, going).mean()

    def as_values(self, name: str, given: Any) -> Any:
        """Alpha vectors, or anything with a `utility` method, as a function of the belief."""
        model, has_utility = self.problem, hasattr(given, "utility")
        if not has_utility and (callable(given) or as_array(name, given).ndim == 0):
            return given
        if not isinstance(model, DiscretePOMDP):
            raise ValueError(f"{name} must be a number or a function of the belief.")
        alphas = None if has_utility else as_alphas(name, given, model)
        utility = given.utility if has_utility else eqx.Partial(best_value, alphas)
        return eqx.Partial(_on_probabilities, utility, model.n_states)

    def _reward(self, key: PRNGKeyArray, belief: Belief, action: Array) -> Float[Array, ""]:
        drawing, moving = split(key, 2)
        states = self.filter._sample(drawing, belief, _STEP_DRAWS, stratified=True)
        keys = split(moving, _STEP_DRAWS)
        steps = jax.vmap(self.problem.step, (0, 0, None))(keys, states, action)
        return jnp.mean(steps[1], dtype=float_dtype(self.gamma))


@stored_as("planning.ExactBeliefMDP")
class ExactBeliefMDP(BeliefMDP):
    """The beliefs of a `DiscretePOMDP`, which can list an outcome for each observation."""

    filter: filters.Discrete

    def is_terminal(self, state: Float[Array, " s"]) -> Bool[Array, ""]:
        return (self.filter.model.terminal | (state == 0)).all()

    def available(self, state: Belief) -> None:
        return None

    def outcomes(self, state: Float[Array, " s"], action: Int[Array, ""]) -> tuple[Array, ...]:
        """Each observation's probability and belief, and the expected reward."""
        beliefs, probs = self.filter.model._lookahead(state, action)
        return probs, beliefs, dot(state, self.filter.model.R[:, action])


def as_beliefs(model: Any, **options: Any) -> BeliefMDP:
    """The beliefs of a filter, or of the most exact one that takes this problem.

    The `options` are for a filter of particles.
    """
    if isinstance(model, BeliefMDP):
        return model
    if isinstance(model, DiscretePOMDP):
        model = filters.Discrete(model)
    elif isinstance(model, LinearGaussianPOMDP):
        model = filters.Kalman(model)
    elif not isinstance(model, Filter):
        require_problem(model)
        weighs = callable(getattr(model, "observation_log_prob", None))
        model = (filters.Particle if weighs else filters.Rejection)(model, **options)
    kind: Any = ExactBeliefMDP if isinstance(model, filters.Discrete) else BeliefMDP
    return kind(model)


def as_alphas(name: str, given: Any, pomdp: DiscretePOMDP) -> Float[Array, "n s"]:
    """One alpha vector or several, in rows."""
    alphas = as_array(name, given)
    if alphas.ndim not in (1, 2) or alphas.shape[-1] != pomdp.n_states or not alphas.size:
        raise ValueError(
            f"As an array, {name} is one alpha vector of {pomdp.n_states} numbers, or several in "
            f"rows, not of shape {alphas.shape}."
        )
    return to_device(alphas.reshape(-1, pomdp.n_states), pomdp.gamma.dtype)


def _on_probabilities(utility: Any, n_states: int, belief: Belief) -> Float[Array, ""]:
    return utility(belief.histogram(n_states) if isinstance(belief, filters.Particles) else belief)

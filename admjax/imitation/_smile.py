"""Stochastic mixing iterative learning, or SMILe (book, section 18.3)."""

from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._numerics.random import sampling
from ..core import Agent, Problem, Spec, Uniform
from ..core._errors import as_real
from ..core._interfaces import Available, Key, Policy
from ..core._pytrees import stored_as
from ..policy_search import Options, Training
from ..policy_search._training import Method, Optimizer, Outcome, Scalar, State, train
from ._behavioral_cloning import Cloner
from ._expert import ExpertQueries


def smile(
    problem: Problem,
    expert: Policy,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    beta: ArrayLike = 0.2,
    iterations: int = 10,
    episodes: int = 30,
    steps: int | None = None,
    updates: int = 1000,
    batch_size: int = 256,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Hand control from the expert to a mixture of clones, a share at a time (section 18.3).

    Round `k` runs the mixture so far and clones only that round's labels. The clone gets the
    weight `beta (1 - beta)**(k - 1)`, and the rest stays with the expert until the end. The result
    draws a clone at every step, by `policy.weights` from the stack `policy.components`.

    The other arguments are those of `dagger`.
    """
    queries = ExpertQueries(problem, expert, iterations, episodes, steps)
    cloner = Cloner(updates, batch_size, learning_rate, optimizer)
    method = _Smile(queries, cloner, as_real("beta", beta, above=0, most=1))
    return train(method, problem, policy, key, iterations, options)


class _Smile(Method):
    queries: ExpertQueries
    cloner: Cloner
    beta: Scalar

    refuses = ("filter",)

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        copies = eqx.filter_vmap(lambda: policy, axis_size=self.queries.rounds)()
        return State(Mixture(copies, self._weights(1)), None, jnp.int32(0))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        mixture, done, (key, fit_key) = state.policy, state.memory, jax.random.split(key)
        new, score, status = self.queries.gather(problem, mixture, (1 - self.beta) ** done, key)
        clone, _ = self.cloner.fit(mixture.component(jnp.maximum(done - 1, 0)), new, fit_key)
        components = jax.tree.map(
            lambda stack, one: stack.at[done].set(one) if eqx.is_array(stack) else stack,
            mixture.components,
            clone,
        )
        return State(Mixture(components, self._weights(done + 1)), None, done + 1), score, status

    def _weights(self, count: ArrayLike) -> Float[Array, " component"]:
        order = jnp.arange(self.queries.rounds)
        weights = jnp.where(order < count, (1 - self.beta) ** order, 0)
        return weights / weights.sum()


@stored_as("imitation.Mixture")
class Mixture(Agent):
    """At each step, one of a stack of memoryless policies, drawn by `weights`."""

    components: Any
    weights: Float[Array, " component"]

    def component(self, index: ArrayLike) -> Any:
        """One of the policies."""
        return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, self.components)

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        return self.component(0).init(key, spec)

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform(), Key()

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        drawn = self.component(sampling.pick(self.weights, noise[0]))
        return drawn.act(noise[1], memory, observation, available)

    def log_prob(self, observation: Any, action: ArrayLike, available: Available = None) -> Scalar:
        """The log-probability, or log-density, of `action`."""
        each = eqx.filter_vmap(lambda one: one.log_prob(observation, action, available))
        return jax.nn.logsumexp(each(self.components) + jnp.log(self.weights))

"""Steps measured by how much they change the policy: the natural gradient and TRPO."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._numerics.arrays import dot
from ..core import Problem
from ..core._errors import as_count, as_real
from ..core._iteration import Status
from ._terms import baseline_terms, summed_scores
from ._training.experience import Scalar, Score, whole_episodes
from ._training.proximal import Passes, fit_critic
from ._training.surrogate import Batch, Sampler, divergences, ratios
from ._training.training import Episodic, Method, Options, State, Training, episode_sizes, train
from ._training.updates import Optimizer, chosen_optimizer, first_state
from ._training.vectors import Vector, as_vector

_MOST_HALVINGS = 30


def natural_gradient(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 50,
    episodes: int = 64,
    steps: int | None = None,
    epsilon: ArrayLike = 0.2,
    damping: ArrayLike = 1e-2,
    cg_iterations: int = 20,
    **options: Unpack[Options],
) -> Training:
    """Step by `u sqrt(2 epsilon / g.u)`, where `u = F^-1 g` (book, section 12.3).

    `g` is the estimate of `baseline_subtraction`, and `F` the mean outer product of each episode's
    summed scores. It needs more episodes than the policy has parameters, so the default policy is
    linear; for a network use `trpo`. The other arguments are those of `policy_gradient`.

    Args:
        epsilon: About the Kullback-Leibler divergence of each step, over whole episodes.
        damping: Added to the diagonal of `F`.
        cg_iterations: The cap on conjugate-gradient iterations.
    """
    region = Region(epsilon, damping, cg_iterations)
    method = _Natural(*episode_sizes(problem, episodes, steps), region)
    return train(method, problem, policy, key, iterations, options)


def trpo(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 48,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epsilon: ArrayLike = 0.02,
    damping: ArrayLike = 0.1,
    cg_iterations: int = 10,
    critic: Any = True,
    critic_epochs: int = 4,
    critic_minibatches: int = 8,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.95,
    **options: Unpack[Options],
) -> Training:
    """Trust region policy optimisation (book, section 12.4).

    Each iteration takes a natural-gradient step on the mean of `r A`, and halves it until that
    mean improves and the mean divergence `KL(old, new)` is at most `epsilon`. After 30 halvings
    the policy stays. Products with the Fisher matrix come from autodiff and are solved by conjugate
    gradients, so memory is linear in the parameters.

    With `critic=False` it is the book's method: the first step is sized for whole episodes, as in
    `natural_gradient`, and the divergence at step `t` is weighted by `gamma**t`. The other
    arguments are those of `ppo`.

    Args:
        epsilon: The limit on the divergence.
        damping: Added to the diagonal of the Fisher matrix.
        cg_iterations: The cap on conjugate-gradient iterations.
        critic_epochs: The critic's passes over each batch.
        critic_minibatches: Its steps in each pass.
    """
    method = _TrustRegion(
        Sampler(problem, critic, episodes, steps, episode_steps, gamma, lam),
        Region(epsilon, damping, cg_iterations),
        Passes(critic_epochs, critic_minibatches),
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
    )
    return train(method, problem, policy, key, iterations, options)


def fisher_solve(
    product: Callable[[Vector], Vector], gradient: Vector, damping: Scalar, iterations: int
) -> Vector:
    """`(F + damping I)^-1 gradient`, by conjugate gradients on products with `F`."""

    def damped(vector: Vector) -> Vector:
        return (product(vector) + damping * vector).astype(vector.dtype)

    # The scaling keeps the squares inside the solver from overflowing.
    unit = jnp.maximum(abs(lax.stop_gradient(gradient)).max(), jnp.finfo(gradient.dtype).tiny)
    return unit * jax.scipy.sparse.linalg.cg(damped, gradient / unit, maxiter=iterations)[0]


def hessian_product(function: Callable[[Vector], Scalar], at: Vector) -> Callable[[Vector], Vector]:
    """The product with the second derivative of `function`."""
    return jax.linearize(jax.grad(function), at)[1]


class Region(eqx.Module):
    """The steps that keep within a divergence of `epsilon`."""

    epsilon: Scalar
    damping: Scalar
    cg_iterations: int = eqx.field(static=True)

    def __init__(self, epsilon: ArrayLike, damping: ArrayLike, cg_iterations: int) -> None:
        self.epsilon = as_real("epsilon", epsilon, above=0)
        self.damping = as_real("damping", damping, above=0)
        self.cg_iterations = as_count("cg_iterations", cg_iterations)

    def step(self, product: Callable[[Vector], Vector], gradient: Vector) -> Vector:
        """The step to the edge of the region. A gradient of zero gives none."""
        largest = abs(gradient).max()
        gradient = gradient / jnp.where(largest == 0, 1, largest)
        direction = fisher_solve(product, gradient, self.damping, self.cg_iterations)
        slope = jnp.where(largest == 0, 1, dot(gradient, direction))
        return (direction * jnp.sqrt(2 * self.epsilon / slope)).astype(gradient.dtype)


class _Natural(Episodic):
    region: Region

    hidden = ()

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return State(policy)

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        seen, score, status = whole_episodes(problem, state.policy, key, self.episodes, self.steps)
        theta, policy_of = as_vector(state.policy)
        scores = summed_scores(state.policy, seen, seen.taken)
        gradient = baseline_terms(state.policy, seen, problem.gamma).mean(0)
        step = self.region.step(lambda v: dot(dot(scores, v), scores) / self.episodes, gradient)
        return State(policy_of(theta + step)), score, status


class _TrustRegion(Method):
    sampler: Sampler
    region: Region
    passes: Passes
    critic_optimizer: Optimizer

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        critic, streams = self.sampler.start(problem, policy, key)
        moments = None if critic is None else first_state(self.critic_optimizer, critic)
        return State(policy, critic, (moments, streams))

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        (moments, streams), (key, order_key) = state.memory, jax.random.split(key)
        batch, critic, streams, score, status = self.sampler.gather(
            problem, state.policy, state.critic, streams, key
        )
        if critic is not None:
            fit = functools.partial(fit_critic, self.critic_optimizer)
            critic, moments = self.passes.run(fit, (critic, moments), batch, order_key)
        return State(self._improved(state.policy, batch), critic, (moments, streams)), score, status

    def _improved(self, policy: Any, batch: Batch) -> Any:
        theta, policy_of = as_vector(policy)
        sizing = limiting = batch.weight / len(batch.weight)
        if self.sampler.critic is None:
            sizing = (batch.weight > 0) / self.sampler.episodes
            limiting *= self.sampler.gamma**batch.time

        def surrogate(theta: Vector) -> Scalar:
            return (batch.weight * ratios(policy_of(theta), batch) * batch.advantage).mean()

        def divergence(theta: Vector, weights: Float[Array, " sample"]) -> Scalar:
            return (weights * divergences(policy, policy_of(theta), batch)).sum()

        before, gradient = jax.value_and_grad(surrogate)(theta)
        step = self.region.step(hessian_product(lambda x: divergence(x, sizing), theta), gradient)

        def try_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            halvings = carry[1] + 1
            trial = theta + jnp.ldexp(step, -halvings)
            close = divergence(trial, limiting) <= self.region.epsilon
            return close & (surrogate(trial) > before), halvings

        accepted, halvings = lax.while_loop(
            lambda carry: ~carry[0] & (carry[1] < _MOST_HALVINGS) & step.any(),
            try_next,
            (jnp.bool_(False), jnp.int32(-1)),
        )
        # A product, so that a step of NaN is reported and not just refused.
        return policy_of(theta + accepted * jnp.ldexp(step, -halvings) + 0 * step)

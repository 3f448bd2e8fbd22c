"""Exact values and gradients of policies, and ascent on them with no sampling."""

import functools
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ... import mdps
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem, Problem
from ...core._errors import as_count, as_real, raise_if
from ...core._interfaces import require_one_agent, require_problem
from ...mdps._model import as_table
from ...mdps._quadratic import as_linear_quadratic, evaluate_linear
from .._training.experience import Scalar, Score
from .._training.policies import LinearGaussian, TabularSoftmax
from .._training.results import Options, Training
from .._training.training import Method, Outcome, State, train, trainable
from .._training.updates import (
    Optimizer,
    chosen_optimizer,
    first_state,
    follow,
    plain_step,
    value_and_gradient,
)
from .._training.vectors import Vector, as_parameters, as_vector
from .natural_gradient import TrustRegion, fisher_solve, hessian_product

Table = Float[Array, "s a"]

# The mean divergence of a default natural step, over the states that the policy visits.
_DIVERGENCE = 0.1


def exact_gradient(problem: Problem, policy: Any) -> PyTree:
    """The gradient of the exact value, in the structure of the policy.

    It is known for a policy with `log_prob` on a `FiniteProblem`, and for a `LinearGaussian` on a
    linear-quadratic problem or the regulator.

    Example:
        >>> import admjax as adm
        >>> regulator, ps = adm.problems.simple_regulator(), adm.policy_search
        >>> round(float(ps.exact_gradient(regulator, ps.LinearGaussian(-0.5, 0.5)).gain), 2)
        -2.04
    """
    require_one_agent(problem)
    policy = trainable(policy, needs_log_prob=True)
    value, gradient = value_and_gradient(lambda it: _exact_value(problem, it, throw=True), policy)
    endless = "The value is minus infinity, so it has no gradient. Lower gamma, or give a horizon."
    raise_if(~jnp.isfinite(value), lambda: endless)
    return gradient


def exact_policy_gradient(
    problem: Problem,
    policy: Any = None,
    *,
    iterations: int = 300,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Ascend the exact value at the start, with no sampling.

    The default policy is a uniform `TabularSoftmax`, and the other arguments are those of
    `policy_gradient`. It also takes the other problems and policies of `exact_gradient`. On a
    linear-quadratic problem the default is a `LinearGaussian` with no gain and an `sd` of 0.1.
    """
    if policy is None and (model := as_linear_quadratic(problem)) is not None:
        shape = problem.action_space.shape + problem.observation_space.shape
        dtype = model.gamma.dtype
        policy = LinearGaussian(jnp.zeros(shape, dtype), jnp.asarray(0.1, dtype))
    method = _Exact(chosen_optimizer(optimizer, learning_rate))
    return train(method, problem, policy, jax.random.key(0), iterations, options)


def exact_natural_gradient(
    mdp: FiniteProblem,
    policy: Any = None,
    *,
    iterations: int = 100,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    damping: ArrayLike = 1e-4,
    cg_iterations: int = 50,
    **options: Unpack[Options],
) -> Training:
    """Ascend along `F^-1 g`, with the exact gradient and the exact Fisher matrix.

    `F` weights each state by its discounted occupancy. For a `TabularSoftmax` with no horizon the
    direction is the advantage `Q - U`, in every state, and a large `learning_rate` gives policy
    iteration. Otherwise it is found by conjugate gradients, with `damping`.

    By default the steps do not depend on the size of the rewards: in such a table each state's step
    puts its best action in the lead, and any other policy moves by a divergence of about 0.1.
    `learning_rate` gives plain steps along the direction, and `optimizer` those of an optax rule.

    Example:
        >>> import admjax as adm
        >>> trained = adm.policy_search.exact_natural_gradient(adm.problems.delivery_drone())
        >>> round(float(trained.history.value[-1]), 2)
        69.49
    """
    require_problem(mdp, FiniteProblem)
    method = _ExactNatural(
        chosen_optimizer(optimizer, learning_rate, default=plain_step, default_rate=1.0),
        as_real("damping", damping, above=0),
        as_count("cg_iterations", cg_iterations),
        bool(options.get("throw", True)),
        optimizer is None and learning_rate is None,
    )
    return train(method, mdp, policy, jax.random.key(0), iterations, options)


def _exact_value(problem: Problem, policy: Any, throw: bool = False) -> Scalar:
    if isinstance(problem, FiniteProblem):
        return _value_if_found(mdps.policy_evaluation(problem, policy, throw=throw))
    if (model := as_linear_quadratic(problem)) is None:
        raise TypeError(
            f"{type(problem).__name__} has no exact value: it is neither a FiniteProblem nor "
            "linear-quadratic."
        )
    return evaluate_linear(model, policy, throw=throw).value


@filter_jit
def _value_if_found(solution: mdps.Solution) -> Scalar:
    return jnp.where(solution.converged, solution.value, jnp.nan)


class _Exact(Method):
    optimizer: Optimizer

    refuses = ("filter",)

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        return State(policy, memory=first_state(self.optimizer, policy))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        value, direction = self._direction(problem, state.policy)
        # The loop reports a step of NaN, with its iteration.
        uphill = jax.tree.map(lambda it: jnp.where(jnp.isfinite(value), it, jnp.nan), direction)
        worth = functools.partial(_exact_value, problem)
        policy, moments = follow(self.optimizer, state.policy, state.memory, value, uphill, worth)
        return State(policy, memory=moments), Score(value, jnp.zeros_like(value), None), None

    def _direction(self, problem: Any, policy: Any) -> tuple[Scalar, PyTree]:
        return value_and_gradient(functools.partial(_exact_value, problem), policy)


class _ExactNatural(_Exact):
    damping: Scalar
    cg_iterations: int = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    sizes_steps: bool = eqx.field(static=True)

    def _direction(self, problem: Any, policy: Any) -> tuple[Scalar, PyTree]:
        theta, policy_of = as_vector(policy)
        if type(policy) is TabularSoftmax and problem.horizon is None:
            solution = mdps.policy_evaluation(problem, policy, throw=False)
            advantage = jnp.where(-jnp.inf < solution.Q, solution.Q - solution.U[:, None], 0)
            if self.sizes_steps:
                advantage = _overtaking(policy.logits, solution.Q, solution.U)
            direction = as_parameters(policy, advantage.ravel().astype(theta.dtype))
            return _value_if_found(solution), direction

        value, gradient = super()._direction(problem, policy)
        # With `throw=False`, visits that diverge are NaN, and the loop then stops.
        visits = mdps.occupancy(problem, policy, throw=self.throw)

        def surprise(theta: Vector) -> Scalar:
            probs = jnp.asarray(as_table(problem, policy_of(theta)))
            return -(visits * jnp.log(jnp.where(visits > 0, probs, 1))).sum()

        product = hessian_product(surprise, theta)
        gradient, solving = as_vector(gradient)[0], (self.damping, self.cg_iterations)
        if self.sizes_steps:
            direction = TrustRegion(_DIVERGENCE * visits.sum(), *solving).step(product, gradient)
        else:
            direction = fisher_solve(product, gradient, *solving)
        return value, as_parameters(policy, direction)


def _overtaking(logits: Table, Q: Table, U: Float[Array, " s"]) -> Table:
    """The advantages, scaled so that each state's best action overtakes those of average worth.

    No action falls more than twice as far as those, or one huge penalty would bury it for good.
    """
    offered, best = -jnp.inf < Q, Q.max(1, keepdims=True)
    log_probs = jax.nn.log_softmax(jnp.where(offered, logits, -jnp.inf))
    deficit = -jnp.where(offered & (best == Q), log_probs, -jnp.inf).max(1, keepdims=True)
    deficit = jnp.where(jnp.isfinite(deficit), deficit, 0)
    shortfall = jnp.minimum((best - Q) / jnp.maximum(best - U[:, None], 0), 2)
    return jnp.where(offered, deficit - (1 + deficit) * jnp.where(best > Q, shortfall, 0), 0)

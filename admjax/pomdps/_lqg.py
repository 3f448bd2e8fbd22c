"""Linear-quadratic-Gaussian control (book, section 20.6)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .._numerics.arrays import dot, stop_gradients
from .._numerics.xla.batching import in_any_member
from .._numerics.xla.programs import filter_jit
from ..core._errors import raise_if
from ..core._interfaces import Available
from ..core._pytrees import stored_as
from ..filters import BeliefAgent, GaussianBelief, Kalman
from ..mdps import LinearPolicy, QuadraticSolution, lqr
from ..mdps._quadratic import Riccati
from ..models import LinearGaussianPOMDP
from ..models._continuous import Matrix

# With no horizon, the filter's covariance may take this many blocks of this many steps to settle.
_BLOCKS, _BLOCK_STEPS = 2048, 128
_UNSETTLED = (
    "The filter's error does not settle: either no reading holds down a part of the state that the "
    "policy acts on, or a covariance is not valid. Lower gamma, or give a horizon."
)


@stored_as("pomdps.MeanPolicy")
class MeanPolicy(LinearPolicy):
    """The action `L m`, for the mean `m` of a Gaussian belief."""

    def choose(
        self, memory: PyTree, observation: Any, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        return super().choose(memory, observation.mean, available, noise)


def lqg(
    pomdp: LinearGaussianPOMDP,
    *,
    horizon: int | None = None,
    average: bool = False,
    throw: bool = True,
) -> QuadraticSolution:
    """The optimal policy of a `LinearGaussianPOMDP`: the regulator's gain on the Kalman mean.

    `L` and `V` are those of `mdps.lqr`, and `policy` is a `filters.BeliefAgent`. `value` is the
    regulator's, less what it costs to act on a mean with covariance `P` in place of the state:
    `trace(L'(Ra + gamma Ta'V Ta) L P)` at each step. `offset` includes that cost. Its rounding is
    not bounded, so `error_bound` is infinite for a finite value. It works under `jit` and `vmap`,
    and is differentiable in the model.

    Args:
        pomdp: The model.
        horizon: The number of steps; by default the model's own, or unlimited.
        average: Whether `value` is the long-run reward per step, whatever `gamma` is.
        throw: Whether a failure raises a `RuntimeError`. Otherwise `converged` tells.

    Example:
        >>> import admjax as adm
        >>> solution = adm.pomdps.lqg(adm.problems.kayak(), average=True)
        >>> round(float(solution.L[0, 0]), 3), round(float(solution.value), 3)
        (-0.618, -3.18)
    """
    if not isinstance(pomdp, LinearGaussianPOMDP):
        raise TypeError(f"lqg needs a LinearGaussianPOMDP, not {type(pomdp).__name__}.")
    seen = lqr(pomdp.fully_observed(), horizon=horizon, average=average, throw=throw)
    solution, failed = _unseen(pomdp, seen, bool(average))
    if throw:
        raise_if(failed, lambda: _UNSETTLED)
    policy = BeliefAgent(Kalman(pomdp), MeanPolicy(seen.policy.L))
    return dataclasses.replace(solution, policy=policy)


@filter_jit
def _unseen(
    pomdp: LinearGaussianPOMDP, seen: QuadraticSolution, average: bool
) -> tuple[QuadraticSolution, Bool[Array, ""]]:
    """The regulator's solution, with the cost of not seeing the state."""
    kalman, gains = Kalman(pomdp), seen.policy.L
    gamma = jnp.ones_like(pomdp.gamma) if average else pomdp.gamma
    riccati, update = Riccati.of(pomdp.fully_observed(), gamma), kalman._updater()
    # The covariances depend on neither the means nor the readings.
    action, reading = jnp.zeros_like(pomdp.Ra[0]), jnp.zeros_like(pomdp.observation_cov[0])
    first = dataclasses.replace(kalman._start(None), mean=jnp.zeros_like(pomdp.start_mean))
    if pomdp.observes_start:
        first = kalman._updater(moves=False)(None, first, None, reading).belief

    def later(belief: GaussianBelief) -> GaussianBelief:
        return update(None, belief, action, reading).belief

    def price(V: Matrix, L: Matrix) -> Matrix:
        """What a unit of covariance costs in a step that has the value `V` after it."""
        return dot(L.T, dot(riccati.Ra + gamma * dot(riccati.Ta.T, dot(V, riccati.Ta)), L))

    if gains.ndim == 3:
        covs = lax.scan(lambda b, _: (later(b), b.cov), first, length=len(gains))[1]

        def earlier(carry: tuple[Matrix, Array], step: Any) -> tuple[tuple[Matrix, Array], None]:
            (V, cost), (L, cov) = carry, step
            return (riccati.backup(V, L)[0], (price(V, L) * cov).sum() + gamma * cost), None

        last = jnp.zeros_like(seen.V), jnp.zeros_like(gamma)
        cost, settled = lax.scan(earlier, last, (gains, covs), reverse=True)[0][1], True
    else:
        endless = ~jnp.isfinite(seen.value)
        cost, settled = _endless_cost(later, first, price(seen.V, gains), gamma, average, endless)

    converged = seen.converged & settled & ~jnp.isnan(cost)
    solution = dataclasses.replace(
        seen,
        offset=seen.offset + (0 if average else cost),
        value=(seen.value + cost) * jnp.where(converged | ~seen.converged, 1, jnp.nan),
        error_bound=jnp.where(jnp.isfinite(seen.value), jnp.inf, seen.error_bound),
        converged=converged,
    )
    return solution, ~converged


def _endless_cost(
    later: Any, first: GaussianBelief, price: Matrix, gamma: Array, average: bool, skip: Array
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The discounted sum of each step's cost or, with `average`, its limit; and if it settled."""
    tolerance, zero = 16 * jnp.finfo(gamma.dtype).eps, jnp.zeros_like(gamma)

    def cost_of(belief: GaussianBelief) -> Array:
        return (price * belief.cov).sum()

    def step(carry: Any, _: None) -> tuple[Any, None]:
        belief, total, discount = carry
        return (later(belief), total + discount * cost_of(belief), discount * gamma), None

    def estimate(belief: GaussianBelief, total: Array, discount: Array) -> Array:
        """The answer, if the cost stays as it is. With `gamma=1` it must have fallen to 0."""
        if average:
            return cost_of(belief)
        return total + discount * cost_of(belief) / jnp.where(gamma < 1, 1 - gamma, 1)

    # A cost that tends to 0 is measured against its value once readings have replaced the prior.
    informed = lax.scan(lambda belief, _: (later(belief), None), first, length=len(price))[0]
    early = stop_gradients(abs(cost_of(informed)))

    @jax.checkpoint
    def block(carry: Any) -> Any:
        old, _ = carry
        # A block is added up apart, so that a large total does not swallow its steps.
        belief, cost, discount = lax.scan(step, (old[0], zero, old[2]), length=_BLOCK_STEPS)[0]
        new = belief, old[1] + cost, discount
        before, after = stop_gradients((estimate(*old), estimate(*new)))
        return new, ~(abs(after - before) > tolerance * (abs(after) + tolerance * early))

    def block_if_needed(carry: Any, _: None) -> tuple[Any, None]:
        return lax.cond(in_any_member(~carry[1] & ~skip), block, lambda same: same, carry), None

    start = (first, zero, jnp.ones_like(gamma)), jnp.bool_(False)
    (last, settled), _ = lax.scan(block_if_needed, start, length=_BLOCKS)
    cost = estimate(*last)
    return jnp.where(skip, 0, cost), skip | settled & jnp.isfinite(cost)

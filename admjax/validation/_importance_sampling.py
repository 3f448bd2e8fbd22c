"""Estimating rare events from episodes that are steered towards them (book, section 14.2)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype, stop_gradients, to_device
from .._numerics.random import sampling
from .._numerics.summation import accurate_dot, accurate_sum
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, Problem, Step, Uniform, rollout
from ..core._errors import as_count, as_real, is_distribution
from ..core._interfaces import (
    Key,
    Policy,
    as_agent,
    choice_noise,
    require_problem,
    start_distribution,
    state_type,
)
from ..core._pytrees import as_function
from ..core._simulation import Dynamics, Wrapper, lists_outcomes, steps_until
from ..mdps import policy_evaluation
from ._monte_carlo import Estimate, as_confidence, summarise, with_error

Guide = Callable[[Any, Int[Array, ""]], ArrayLike]

_DEFAULT_SAMPLES = 16
# Two estimates this many standard errors apart do not differ by chance.
_CLEAR = 2
# The default floor, as a share of what the guide expects at the start, or if that is 0, as it is.
_FLOOR_SHARE, _BLIND_FLOOR = 1e-3, 1e-6


class _Weighted(NamedTuple):
    """A state, and how much likelier the way to it is unsteered than steered."""

    state: PyTree
    time: Int[Array, ""]
    weight: Float[Array, ""]
    floor: Float[Array, ""]


class _Table(eqx.Module):
    """Exact values with 1, 2, ... steps left, or one row of them for all times."""

    U: Float[Array, "left s"]

    def __call__(self, state: Int[Array, ""], time: Int[Array, ""]) -> Float[Array, ""]:
        return self.U[jnp.maximum(len(self.U) - 1 - time, 0), state]


class _Steered(Wrapper):
    """Draws among a step's successors by what they promise, and weights the rewards to make up.

    Attributes:
        trust: 1 to follow the guide, or 0 to steer by the next reward alone.
        samples: How many successors to draw, or `None` to list them.
    """

    problem: Any
    guide: Guide
    trust: Float[Array, ""]
    floor: Float[Array, ""]
    samples: int | None = eqx.field(static=True)

    noise = Uniform(), Key()

    @property
    def reset_noise(self) -> Any:
        listed = self.samples is None and isinstance(self.problem, FiniteProblem)
        return choice_noise(self.problem.n_states if listed else self.samples or 1), Key()

    def transition(self, state: _Weighted, action: Any, noise: tuple[Array, Array]) -> Step:
        left, time = steps_until(self.horizon, state.time), state.time + 1
        probs, states, rewards, ended = Dynamics(self.problem).outcomes(
            state.state, action, left, key=noise[1], samples=self.samples
        )
        later = jnp.where(ended | (probs == 0), 0, self._promise(states, time))
        tilt = stop_gradients(abs(rewards) + self.gamma * later + state.floor)
        drawn = sampling.pick(probs * tilt, noise[0])
        weight = state.weight * _ratio(probs, tilt, drawn)
        reached = _Weighted(jax.tree.map(lambda x: x[drawn], states), time, weight, state.floor)
        return Step(reached, weight * rewards[drawn], ended[drawn])

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        problem, time = self.problem, jnp.int32(0)
        if self.samples is None and isinstance(problem, FiniteProblem):
            probs = start_distribution(problem)
            tilt, floor = self._first_tilt(jnp.arange(len(probs), dtype=jnp.int32), probs)
            pick = sampling.sampler(probs * tilt)
            weights = _ratio(probs, tilt, ...) * jnp.where(is_distribution(probs), 1, jnp.nan)
            return lambda noise: _Weighted(state := pick(noise[0]), time, weights[state], floor)

        def initial(noise: tuple[Array, Array]) -> _Weighted:
            count = self.samples or _DEFAULT_SAMPLES
            states = jax.vmap(problem.reset)(jax.random.split(noise[1], count))
            states = jax.tree.map(lambda x, kind: x.astype(kind.dtype), states, state_type(problem))
            tilt, floor = self._first_tilt(states, jnp.full(count, 1 / count))
            drawn = sampling.pick(tilt, noise[0])
            state = jax.tree.map(lambda x: x[drawn], states)
            return _Weighted(state, time, tilt.mean() / tilt[drawn], floor)

        return initial

    def _first_tilt(self, states: PyTree, probs: Float[Array, " k"]) -> tuple[Array, Array]:
        """How much each first state is favoured, and the episode's floor."""
        promise = jnp.where(probs == 0, 0, self._promise(states, jnp.int32(0)))
        share = _FLOOR_SHARE * (stop_gradients(probs) * promise).sum().astype(promise.dtype)
        default = jnp.where(share > 0, share, _BLIND_FLOOR)
        floor = jnp.where(jnp.isnan(self.floor), default, self.floor)
        return promise + floor, floor

    def _promise(self, states: PyTree, time: Int[Array, ""]) -> Float[Array, " k"]:
        dtype = float_dtype(self.gamma)
        values = jax.vmap(lambda state: jnp.asarray(self.guide(state, time), dtype))(states)
        if values.ndim != 1:
            raise ValueError(f"guide must return one number, not shape {values.shape[1:]}.")
        return self.trust * abs(stop_gradients(values))

    def _inner(self, state: _Weighted) -> PyTree:
        return state.state


def importance_sampling(
    problem: Problem,
    policy: Policy,
    *,
    key: PRNGKeyArray,
    guide: Guide | FiniteProblem | None = None,
    episodes: int = 1000,
    steps: int | None = None,
    samples: int | None = None,
    floor: ArrayLike | None = None,
    confidence: ArrayLike = 0.95,
    progress: bool = False,
) -> Estimate:
    """Estimate a return that rare episodes make up, by steering towards them (book, section 14.2).

    The first state and each outcome are drawn in proportion to
    `P * (|reward| + gamma |guide(next_state, time)| + floor)`, and rewards are weighted by the
    likelihood ratio. The estimate is unbiased for any guide, and its variance vanishes as the
    guide nears the true values. A `guide` that you give may overlook a way to fail, so as many
    episodes again are run without it. If they find clearly more, `standard_error` covers the
    difference. It is infinite if no episode counts anything, unless the exact value is known.

    Args:
        problem: Any problem; `with_metric` makes one that counts failures.
        policy, key, episodes, steps, progress: As for `rollout`.
        guide: A pure function `(state, time) -> number`, roughly the return still to come after
            `time` steps. Or a `FiniteProblem`, for the policy's exact values there; by default
            the problem itself.
        samples: Where `outcomes` are not listed, each step picks among this many draws; 16 by
            default. The estimate stays unbiased, but no step is favoured more than so many times.
        floor: Keeps every outcome possible. By default it is a thousandth of what the guide
            expects at the start.
        confidence: The level of the normal interval.

    Example:
        >>> import jax, admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> fine = adm.validation.with_metric(drone, final=lambda state: state == 0, horizon=20)
        >>> key = jax.random.key(0)
        >>> found = adm.validation.importance_sampling(fine, [0, 0], key=key)
        >>> f"{found.value:.0e} against {0.6**20:.0e}"
        '4e-05 against 4e-05'
    """
    require_problem(problem)
    if guide is None and not isinstance(problem, FiniteProblem):
        raise ValueError("The problem is not finite, so pass guide=, a rough return still to come.")
    if samples is not None or not lists_outcomes(problem):
        samples = as_count("samples", _DEFAULT_SAMPLES if samples is None else samples, least=2)
    level = as_confidence(confidence)
    dtype = float_dtype(problem.gamma)
    if floor is not None:
        floor = as_real("floor", floor, above=0).astype(dtype)
    steering = _as_guide(problem, problem if guide is None else guide, policy)

    def estimate(trust: float, floor: Array) -> Estimate:
        steered = _Steered(problem, steering, to_device(trust, dtype), floor, samples)  # pyright: ignore[reportCallIssue]
        runs = rollout(steered, policy, key=key, steps=steps, episodes=episodes, progress=progress)
        return summarise(runs, level, "normal")[0]

    # NaN asks for the default floor, so that both runs are one program.
    found = estimate(1, to_device(np.nan, dtype) if floor is None else floor)
    if isinstance(steering, _Table) and guide is None:
        return with_error(found, _error(found, episodes, steering, problem), level)
    size = abs(stop_gradients(found.value))
    blind = estimate(0, jnp.where(size > 0, size, jnp.nan))
    return with_error(found, _checked_error(found, episodes, blind), level)


@filter_jit
def _error(found: Estimate, episodes: int, exact: _Table, problem: Any) -> Float[Array, ""]:
    """The standard error under the exact guide, which knows what an estimate of 0 misses by."""
    value = accurate_dot(start_distribution(problem), exact.U[-1])
    return jnp.where(found.value == 0, abs(value), _spread(found, episodes))


@filter_jit
def _checked_error(found: Estimate, episodes: int, blind: Estimate) -> Float[Array, ""]:
    """The standard error or, if beyond chance, how much more the episodes with no guide found."""
    error, excess = _spread(found, episodes), abs(blind.value) - abs(found.value)
    clear = excess > _CLEAR * jnp.hypot(blind.standard_error, error)
    return jnp.where(found.value == 0, jnp.inf, jnp.where(clear, excess, error))


def _spread(found: Estimate, episodes: int) -> Float[Array, ""]:
    # Steered episodes may nearly agree, only because none happened to miss and count nothing.
    return jnp.maximum(found.standard_error, abs(found.value) / episodes)


def _as_guide(problem: Problem, guide: Any, policy: Policy) -> Guide:
    if isinstance(guide, FiniteProblem):
        if guide.n_states != getattr(problem, "n_states", None):
            raise ValueError("A problem that serves as guide= must have the same states.")
        horizon = problem.horizon or guide.horizon
        exact = policy_evaluation(
            stop_gradients(guide),
            stop_gradients(as_agent(policy)),
            horizon=horizon,
            trace=horizon is not None,
        )
        return _Table(exact.U[None] if exact.trace is None else exact.trace.U)
    if not callable(guide):
        raise TypeError(f"guide must be a function or a FiniteProblem, not {type(guide).__name__}.")
    return as_function("guide", guide)


def _ratio(probs: Array, tilt: Array, drawn: Any) -> Array:
    """An outcome's chance over its tilted chance. The derivative in `probs` is unbiased too."""
    fixed = stop_gradients(probs)
    score = jnp.where(fixed > 0, probs / jnp.where(fixed > 0, fixed, 1), 1)
    return score[drawn] * accurate_dot(fixed, tilt) / accurate_sum(fixed) / tilt[drawn]

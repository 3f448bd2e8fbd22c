"""The linear-quadratic regulator (book, section 7.8)."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import (
    dot,
    float_dtype,
    is_traced,
    stop_gradients,
    to_device,
    unit_roundoff,
)
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import filter_jit
from ...core import Agent, Problem, Spec
from ...core._errors import as_count, raise_if
from ...core._interfaces import Available, require_problem
from ...core._pytrees import overrides, summary
from ...models import LinearQuadratic
from ...models._checks import Table, as_array
from ...models._continuous import Matrix, is_valid
from .riccati import Riccati, Scalar

# A horizon's policy holds a gain for each step.
_MOST_GAINS = 2**27
# The bound is a worst case, so up to this share of each part of `V` the answer is far closer.
_LOOSEST = 0.5
# A subclass that replaces any of these is no longer what its matrices say.
_DYNAMICS = "initial", "reset", "transition", "step", "observe", "is_terminal", "final_reward"


class LinearPolicy(Agent):
    """The action `L s`, or `L[t] s` at step `t` of an episode."""

    L: Float[Array, "*t m n"]

    def __init__(self, L: Table) -> None:
        self.L = to_device(as_array("L", L), float_dtype(L))
        if self.L.ndim not in (2, 3):
            raise ValueError(f"L must be [action, state], or that by step, not {self.L.shape}.")

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        """The memory is the time."""
        return jnp.int32(0)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        return jnp.int32(0)

    def choose(
        self, memory: PyTree, observation: Array, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        state, L = jnp.asarray(observation), self.L
        if L.ndim == 3:
            # Past the last step the action is NaN, which the loop reports.
            L, memory = L.at[memory].get(mode="fill"), memory + 1
        if L.shape[1] != state.size:
            raise ValueError(f"L has {L.shape[1]} columns, but a state has {state.size} numbers.")
        action = dot(L, state.ravel())
        return action[0] if state.shape == () and len(action) == 1 else action, memory


class QuadraticSolution(eqx.Module):
    """The value `s.V s + offset` of each state of a linear-quadratic problem.

    Attributes:
        L: The gain: the first action is `L s`.
        V: The quadratic part of the value.
        offset: What the noise adds. It is minus infinity if noise is paid for with `gamma=1` and
            no horizon; `L` and `V` are still those of the best reward per step.
        policy: A `LinearPolicy`, or the policy that was evaluated.
        value: The value at the start distribution or, with `average`, the reward per step.
        error_bound: A bound on the error in `V` and in a finite `value`, rounding included.
        converged: With `throw=False`, whether there was an answer. If the value is infinite
            whatever the noise, this is false, `value` is minus infinity, and `L` and `V` are NaN.
    """

    L: Float[Array, "m n"]
    V: Float[Array, "n n"]
    offset: Scalar
    policy: Any
    value: Scalar
    error_bound: Scalar
    converged: Bool[Array, ""]

    __repr__ = summary


def lqr(
    problem: Problem, *, horizon: int | None = None, average: bool = False, throw: bool = True
) -> QuadraticSolution:
    """The optimal policy of a linear-quadratic problem, by the Riccati recursion.

    From `V = 0`, each added step gives `L = -(Ra + gamma Ta'V Ta)^-1 gamma Ta'V Ts` and then
    `V = Rs + gamma Ts'V (Ts + Ta L)`. With no horizon, the number of steps is doubled until `V`
    settles. It works under `jit` and `vmap`, and is differentiable in the model. A float32
    model that is not traced is solved in float64.

    Args:
        problem: A `LinearQuadratic`, or a problem with an `as_linear_quadratic` method.
        horizon: The number of steps; by default the problem's own, or unlimited.
        average: Whether `value` is the long-run reward per step, whatever `gamma` is.
        throw: Whether an invalid model, an infinite `V` or one that rounding swamps raises a
            `RuntimeError`.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.mdps.lqr(adm.problems.simple_regulator()).value), 4)
        -0.1551
    """
    require_problem(problem)
    if (model := as_linear_quadratic(problem)) is None:
        raise TypeError(
            "lqr needs a LinearQuadratic problem whose matrices give all its dynamics and "
            f"rewards, not {type(problem).__name__}."
        )
    return _checked(model, None, horizon, average, throw)


def evaluate_linear(
    model: LinearQuadratic,
    policy: Any,
    *,
    horizon: int | None = None,
    average: bool = False,
    throw: bool = True,
) -> QuadraticSolution:
    """The exact value of a gain `L`, a `LinearPolicy` or a `LinearGaussian`."""
    if isinstance(policy, LinearPolicy):
        L, sd = policy.L, 0.0
    elif hasattr(policy, "_gain_and_sd"):
        L, sd = policy._gain_and_sd()
    elif isinstance(policy, Agent) or callable(policy):
        raise TypeError(
            "The exact value is known for a gain matrix, a LinearPolicy or a LinearGaussian, "
            f"not for {type(policy).__name__}. Use rollout."
        )
    else:
        L, sd = to_device(as_array("The gain", policy), model.gamma.dtype), 0.0
    n, m = model.Ta.shape
    if L.ndim < 2 and L.size == m * n:
        L = L.reshape(m, n)
    if L.shape[-2:] != (m, n) or L.ndim > 3:
        raise ValueError(f"The gain must have shape {(m, n)}, not {L.shape}.")
    if L.ndim == 3:
        horizon = (model.horizon or len(L)) if horizon is None else as_count("horizon", horizon)
        if horizon > len(L):
            raise ValueError(f"The policy covers {len(L)} steps, not {horizon}.")
    variance = jnp.broadcast_to(jnp.square(sd), m).astype(model.gamma.dtype)
    solution = _checked(model, (L.astype(variance.dtype), variance), horizon, average, throw)
    return dataclasses.replace(solution, policy=policy) if isinstance(policy, Agent) else solution


def as_linear_quadratic(problem: Any) -> LinearQuadratic | None:
    """The linear-quadratic model that a problem stands for, if there is one."""
    if hasattr(problem, "as_linear_quadratic"):
        return problem.as_linear_quadratic()
    if isinstance(problem, LinearQuadratic) and not overrides(problem, LinearQuadratic, *_DYNAMICS):
        return problem
    return None


def _checked(
    model: LinearQuadratic, given: Any, horizon: int | None, average: bool, throw: bool
) -> QuadraticSolution:
    horizon = model.horizon if horizon is None else as_count("horizon", horizon)
    if horizon is not None and average:
        raise ValueError("average=True is for a problem that goes on for ever, with no horizon.")
    if horizon is not None and horizon * model.Ta.size > _MOST_GAINS:
        raise ValueError(
            f"A gain for each of {horizon} steps is {horizon * model.Ta.size} numbers, and the "
            f"limit is {_MOST_GAINS}. Leave out the horizon."
        )
    narrow = model.gamma.dtype == np.float32 and not is_traced(model, given)
    solve = _solve_in_float64 if narrow else _solve
    solution, (valid, finite) = solve(model, given, horizon, bool(average))
    if throw:
        cause = "the policy does not" if given else "no action can"
        infinite = (
            f"The value is infinite, or too large for {model.gamma.dtype}: {cause} hold down a "
            "part of the state that is paid for. Lower gamma, or give a horizon. If a part grows "
            "at no cost, make it an axis of the state, or rounding will charge for it."
        )
        invalid = (
            "The model is not valid: its numbers must be finite, gamma in [0, 1], Rs and Ra "
            "negative semidefinite, and the covariances positive semidefinite."
        )
        rough = (
            "Rounding swamps the value: the model is too ill-conditioned for its precision. Use "
            "float64, or coordinates that keep its large and small costs apart."
        )

        def describe(valid: bool, finite: bool) -> str:
            return invalid if not valid else rough if finite else infinite

        raise_if(~solution.converged, describe, valid, finite)
    return solution


def _solve_in_float64(
    model: LinearQuadratic, given: Any, horizon: int | None, average: bool
) -> tuple[QuadraticSolution, Any]:
    """`_solve` of concrete float32 numbers, which loses only the rounding of its answer."""
    with eval_context():
        with jax.enable_x64(True):
            wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (model, given))
            found, flags = jax.device_get(_solve(wide[0], wide[1], horizon, average, model))
        size = max(abs(found.V).max(), abs(found.value) if np.isfinite(found.value) else 0)
        if size > np.finfo(np.float32).max:
            return _solve(model, given, horizon, average)
        bound = np.nan_to_num(found.error_bound + 2**-23 * size, nan=np.inf, posinf=np.inf)
        found = dataclasses.replace(found, error_bound=bound * (1 + 2**-23))
        with np.errstate(over="ignore"):
            return jax.tree.map(
                lambda x: to_device(x, x.dtype if x.dtype == bool else np.float32), found
            ), flags


@filter_jit
def _solve(
    model: LinearQuadratic,
    given: tuple[Array, Float[Array, " m"]] | None,
    horizon: int | None,
    average: bool,
    original: LinearQuadratic | None = None,
) -> tuple[QuadraticSolution, tuple[Bool[Array, ""], Bool[Array, ""]]]:
    """Also whether the model, or its narrower `original`, is valid, and whether `V` is finite."""
    L, variance = given or (None, jnp.zeros_like(model.Ra[0]))
    gamma = jnp.ones_like(model.gamma) if average else model.gamma
    riccati = Riccati.of(model, gamma)
    noise = model.noise_cov + dot(model.Ta * variance[None], model.Ta.T)
    action_noise_cost = dot(jnp.diag(model.Ra), variance)

    if horizon is None:
        V, slack, gains, settled = riccati.limit(L)
        paid, error = gamma * _inner(noise, V) + action_noise_cost, gamma * _inner(noise, slack)
        per_step = jnp.stack([paid, error])
        # With gamma=1, noise that costs anything costs without end.
        share = jnp.where((gamma == 1) & (paid == 0), 1, 1 - gamma)
        offset, error = (jnp.zeros_like(paid), error) if average else per_step / share
    else:
        V, slack, gains, (offset, error) = riccati.steps(L, horizon, noise, action_noise_cost)
        paid, settled = offset, jnp.bool_(True)

    second_moment = model.start_cov + jnp.outer(model.start_mean, model.start_mean)
    value = paid if average else _inner(second_moment, V) + offset
    error += 0 if average else _inner(second_moment, slack)
    size = abs(value) + _inner(abs(second_moment) + abs(noise), abs(V))
    error += (V.size + 2 * (horizon or 0) + 8) * unit_roundoff(V.dtype) * size
    bound = jnp.maximum(abs(slack).max(), jnp.where(jnp.isfinite(value), error, 0))

    valid = is_valid(stop_gradients(original or model)) & ~jnp.isnan(variance).any()
    finite = settled & jnp.isfinite(V).all() & ~jnp.isnan(value)
    sizes = abs(jnp.diag(V)) + abs(jnp.diag(model.Rs))
    converged = valid & finite & (jnp.diag(slack) <= _LOOSEST * sizes).all()
    found = gains, V, offset, value
    failed = jnp.nan, jnp.nan, *[jnp.where(valid & ~finite, -jnp.inf, jnp.nan)] * 2
    shown = tuple(
        jnp.where(converged, *pair) for pair in zip(stop_gradients(found), failed, strict=True)
    )
    gains, V, offset, value = with_derivatives(
        found, shown, None, converged, expression=lambda found, *_: found
    )
    bound = stop_gradients(jnp.where(converged & (bound >= 0), bound, jnp.inf))
    first = gains if gains.ndim == 2 else gains[0]
    solution = QuadraticSolution(first, V, offset, LinearPolicy(gains), value, bound, converged)
    return solution, (valid, finite)


def _inner(a: Matrix, b: Matrix) -> Scalar:
    return (a * b).sum()

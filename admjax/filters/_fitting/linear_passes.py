"""The passes of a linear Gaussian model over the steps: Kalman's filter and smoother.

A filtered state is `mean + L z`, where the parts of `z` are independent. The next state and its
reading are linear in `z` and the noises `w` and `v`. Gram-Schmidt turns them into a surprise and
the next `z`, and regresses the old `z`, `w` and `v` on those. So the smoother runs in terms of `z`,
inverts nothing and subtracts no covariances: singular noise and vague starts need no special care.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.arrays import is_traced
from ..._numerics.control import select
from ..._numerics.summation import absorbed
from ..._numerics.xla.one_kernel import as_one_kernel
from ...models import LinearGaussianPOMDP
from .._factors import Factors, of_covariance, semidefinite, triangular
from .._kalman import GaussianBelief
from .sequences import Steps

# The arguments of a `LinearGaussianPOMDP` that the readings depend on, by name.
Matrices = dict[str, Any]
COVARIANCES = "noise_cov", "observation_cov", "start_cov"


class System(NamedTuple):
    """A model with its covariances in factors.

    Attributes:
        start_means: The first state's mean. Any further columns are derivatives of it, which the
            filter carries along with each later mean.
    """

    Ts: Float[Array, "n n"]
    Ta: Float[Array, "n m"]
    Os: Float[Array, "k n"]
    start_means: Float[Array, "n c"]
    noise: Factors
    sensor_noise: Factors
    start: Factors

    @classmethod
    def of(cls, given: Matrices) -> "System":
        factors = (of_covariance(given[name]) for name in COVARIANCES)
        return cls(given["Ts"], given["Ta"], given["Os"], given["start_mean"][:, None], *factors)


class Filtered(NamedTuple):
    """What the forward pass finds at each step.

    Attributes:
        means, factors: The belief before the step.
        last: The factors after the last step.
        surprises: Each entry of the reading less its prediction, given the entries before it.
        variances: Those of the surprises; infinite where the entry is missing.
    """

    means: Float[Array, "step n c"]
    factors: Factors
    last: Factors
    surprises: Float[Array, "step k c"]
    variances: Float[Array, "step k"]

    def log_likelihoods(self, steps: Steps) -> Float[Array, " step"]:
        seen = ~jnp.isnan(steps.observation)
        variances = jnp.where(seen, self.variances, 1)
        terms = self.surprises[..., 0] ** 2 / variances + jnp.log(2 * math.pi * variances)
        return -jnp.where(seen, terms, 0).sum(1) / 2


class Moments(NamedTuple):
    """Sums of `E[y y']` given all the readings, for three vectors `y`.

    Attributes:
        moves: The noise `w`, the state before the move and the action.
        readings: The noise `v` and the state that is read.
        starts: The first state less `start_mean`.
    """

    moves: Float[Array, "2*n+m 2*n+m"]
    readings: Float[Array, "k+n k+n"]
    starts: Float[Array, "n n"]


def matrices_of(model: LinearGaussianPOMDP) -> Matrices:
    given = {name: getattr(model, name) for name in ("Ts", "Ta", "Os", "start_mean", *COVARIANCES)}
    if is_traced(given):
        return given
    return given | {name: semidefinite(given[name]) for name in ("noise_cov", "start_cov")}


def filtered(system: System, steps: Steps) -> Filtered:
    """The forward pass."""

    def run(system: System, steps: Steps) -> Filtered:
        def forward(belief: Any, step: Steps) -> tuple[Any, Any]:
            means, (L, D), reduced = _eliminated(
                system, belief[0], belief[1], step, hindsight=False
            )
            variances = jnp.where(jnp.isnan(step.observation), jnp.inf, D[:k])
            return (means, Factors(L[k:, k:], D[k:])), (belief, reduced[:k, -columns:], variances)

        k, columns = len(system.Os), system.start_means.shape[1]
        first = system.start_means, system.start
        last, ((means, factors), surprises, variances) = lax.scan(forward, first, steps)
        return Filtered(means, factors, last[1], surprises, variances)

    return as_one_kernel(run, system, steps)


def smoothed(system: System, steps: Steps, found: Filtered) -> GaussianBelief:
    """Each state given all the readings."""

    def run(system: System, steps: Steps, found: Filtered) -> GaussianBelief:
        def backward(later: GaussianBelief, inputs: Any) -> tuple[GaussianBelief, GaussianBelief]:
            earlier, parts, _ = _step_back(system, later, *inputs)
            state, n = parts["reached"], len(later.D)
            return earlier, GaussianBelief(state[:, 0], state[:, 1 : n + 1], later.D)

        inputs = steps, found.means, found.factors
        return lax.scan(backward, _last_z(found), inputs, reverse=True)[1]

    return as_one_kernel(run, system, steps, found)


def moments(system: System, steps: Steps, found: Filtered) -> Moments:
    """What expectation-maximisation needs of the backward pass."""

    def run(system: System, steps: Steps, found: Filtered) -> Moments:
        def backward(carry: Any, inputs: Any) -> tuple[Any, None]:
            (later, total, pending), step = carry, inputs[0]
            earlier, parts, weights = _step_back(system, later, *inputs)
            action = jnp.pad(step.action[:, None], [(0, 0), (0, len(weights) - 1)])
            moves = jnp.vstack([parts["w"], parts["left"], action])
            readings = jnp.vstack([parts["v"], parts["reached"]])
            moves, readings = (_times(y * weights[None], y.T) for y in (moves, readings))
            new = Moments(
                jnp.where(step.first, 0, moves),
                jnp.where(jnp.isnan(step.observation).all(), 0, readings),
                jnp.where(step.first & step.real, moves[:n, :n], 0),
            )
            return (earlier, *absorbed(total, jax.tree.map(jnp.add, pending, new))), None

        (n, m), k = system.Ta.shape, len(system.Os)
        zeros = Moments(*(jnp.zeros((i, i), system.Ts.dtype) for i in (2 * n + m, k + n, n)))
        inputs = steps, found.means, found.factors
        return lax.scan(backward, (_last_z(found), zeros, zeros), inputs, reverse=True)[0][1]

    return as_one_kernel(run, system, steps, found)


def _eliminated(
    system: System, means: Array, old: Factors, step: Steps, *, hindsight: bool
) -> tuple[Array, Factors, Array]:
    """The new means, and `triangular` of the rows: reading, next state and, in hindsight, z, w, v.

    The first state of a sequence is a move from nowhere, whose noise is the start's spread.
    """
    (k, n), columns, dtype = system.Os.shape, means.shape[1], means.dtype
    noise, sensor = select(step.first, system.start, system.noise), system.sensor_noise
    is_mean = (jnp.arange(columns) == 0)[None]
    pushed = jnp.where(is_mean, _times(system.Ta, step.action[:, None]), 0)
    means = jnp.where(step.first, system.start_means, _times(system.Ts, means) + pushed)
    moves = jnp.hstack([jnp.where(step.first, 0, _times(system.Ts, old.L)), noise.L])

    # The surprises ride along as columns of no weight, and come out decorrelated.
    seen = ~jnp.isnan(step.observation)[:, None]
    surprises = jnp.where(is_mean & seen, step.observation[:, None], 0) - _times(system.Os, means)
    blocks = [jnp.where(seen, jnp.hstack([_times(system.Os, moves), sensor.L, surprises]), 0)]
    own = [(0, moves)]
    own += [(0, jnp.eye(n, dtype=dtype)), (n, noise.L), (2 * n, sensor.L)] * hindsight
    width = 2 * n + k + columns
    blocks += [jnp.pad(rows, [(0, 0), (at, width - at - rows.shape[1])]) for at, rows in own]
    weights = jnp.hstack([old.D, noise.D, sensor.D, jnp.zeros(columns, dtype)])
    factors, reduced = triangular(Factors(jnp.vstack(blocks), weights), k + n)
    return means + _times(factors.L[k : k + n, :k], reduced[:k, -columns:]), factors, reduced


def _step_back(
    system: System, later: GaussianBelief, step: Steps, mean: Array, old: Factors
) -> tuple[GaussianBelief, dict[str, Array], Array]:
    """From the posterior of one step's `z` to that of the `z` before, and of the parts between.

    A part is a matrix: its mean, then how it depends on independent sources. Their variances come
    last, after a 1 for the mean.
    """
    k, n = system.Os.shape
    new_mean, (L, _), reduced = _eliminated(system, mean, old, step, hindsight=True)
    known = _times(L[k + n :, :k], reduced[:k, -1:])
    sources = reduced[k + n :, :-1]

    def shifted(part: Array, by: Array) -> Array:
        return part + jnp.pad(by, [(0, 0), (0, part.shape[1] - 1)])

    next_z = jnp.hstack([later.mean[:, None], later.L])
    through_z = jnp.pad(_times(L[k:, k:], next_z), [(0, 0), (0, sources.shape[1])])
    hidden = through_z[n:] + jnp.hstack([known, jnp.zeros_like(L[k + n :, k:]), sources])
    z, w, v = jnp.split(hidden, [n, 2 * n])
    parts = {"w": w, "v": v, "left": shifted(_times(old.L, z), mean)}
    parts["reached"] = shifted(through_z[:n], new_mean)
    noise = jnp.where(step.first, system.start.D, system.noise.D)
    weights = jnp.hstack([jnp.ones(1, mean.dtype), later.D, old.D, noise, system.sensor_noise.D])
    return GaussianBelief(z[:, 0], *triangular(Factors(z[:, 1:], weights[1:]))[0]), parts, weights


def _last_z(found: Filtered) -> GaussianBelief:
    D = found.last.D
    return GaussianBelief(jnp.zeros_like(D), jnp.eye(len(D), dtype=D.dtype), D)


def _times(a: Array, b: Array) -> Array:
    """A matrix product that can be part of one kernel."""
    return (a[:, :, None] * b[None]).sum(1)

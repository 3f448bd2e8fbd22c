"""Shumway and Stoffer's algorithm: the matrices come from regressions on the smoothed states.

Each regression explains what the present matrices leave over, and so finds a change to them.
Readings far from the origin then keep their digits, and what the data say nothing of stays put.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import array_module, dot, is_traced
from ..._numerics.summation import accurate_sum, summed_products
from ..._numerics.triangles import cholesky, solve_lower, symmetric
from ...core import replace
from ...core._iteration import Point, is_growing
from ...models import LinearGaussianPOMDP
from .._factors import of_covariance
from .climb import Family
from .faults import Fault, first_fault
from .fixed import free_entries
from .linear_passes import COVARIANCES, Filtered, Matrices, System, filtered, matrices_of, moments
from .linear_units import in_data_units
from .sequences import Steps

# In roundings. It damps a change along regressors that repeat each other, and moves no optimum.
_RIDGE = 256
# A sensor's variance, given those before it, keeps this many roundings of the model's precision.
_DEFINITE = 32


class LinearFamily(Family):
    """The matrices of a `LinearGaussianPOMDP`.

    Attributes:
        uneven: For the dynamics and the sensor, whether rows differ in which entries are free.
        precision: The type in which the fitted model will be kept.
    """

    uneven: tuple[bool, bool] = eqx.field(static=True)
    precision: Any = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: LinearGaussianPOMDP, fixed: Mapping[str, Any], steps: Steps
    ) -> "LinearFamily":
        guess = matrices_of(model)
        free = free_entries(fixed, {name: part.shape for name, part in guess.items()})
        for name in COVARIANCES:
            _require_blocks(name, free[name], getattr(model, name))
        dynamics, sensor = np.hstack([free["Ts"], free["Ta"]]), free["Os"]
        uneven = bool((dynamics != dynamics[:1]).any()), bool((sensor != sensor[:1]).any())
        return cls(guess, free, in_data_units(guess, free, steps), uneven, model.gamma.dtype)

    def model(self, guess: LinearGaussianPOMDP, matrices: Matrices) -> LinearGaussianPOMDP:
        """The guess with these matrices."""
        xp = array_module(guess, matrices)
        kept = {
            name: xp.where(self.free[name], x, getattr(guess, name)) for name, x in matrices.items()
        }
        return replace(guess, **{name: x.astype(self.precision) for name, x in kept.items()})

    def em_step(self, steps: Steps, parameters: Matrices) -> Point:
        old, free, system = parameters, self.free, System.of(parameters)
        n, dtype = len(system.Ts), system.Ts.dtype
        slopes = jnp.hstack([system.start_means, jnp.eye(n, dtype=dtype)])
        found = filtered(system._replace(start_means=slopes), steps)
        shift, sizes = _start_shift(found, free["start_mean"])
        means = (found.means * jnp.append(1, shift)[None, None]).sum(-1, keepdims=True)
        system = system._replace(start_means=system.start_means + shift[:, None])
        sums = moments(system, steps, found._replace(means=means))

        dynamics, uneven = jnp.hstack([free["Ts"], free["Ta"]]), self.uneven
        moved, noise = _regression(sums.moves, dynamics, old["noise_cov"], uneven[0])
        read, errors = _regression(sums.readings, free["Os"], old["observation_cov"], uneven[1])
        new, weights = self._covariances(steps, old, noise, errors, sums.starts)
        new |= {"Ts": old["Ts"] + moved[:, :n], "Ta": old["Ta"] + moved[:, n:]}
        new |= {"Os": old["Os"] + read, "start_mean": system.start_means[:, 0]}

        # A step is measured by how many standard errors it moves each parameter.
        by_move = jnp.outer(_per_deviation(old["noise_cov"]), _deviations(sums.moves)[n:])
        by_state = _deviations(sums.readings)[-n:]
        weights |= {"Ts": by_move[:, :n], "Ta": by_move[:, n:], "start_mean": _reciprocal(sizes)}
        weights["Os"] = jnp.outer(_per_deviation(old["observation_cov"]), by_state)
        weights = jax.tree.map(jnp.multiply, weights, free)

        least = (jnp.finfo(dtype).eps ** 0.8 * abs(jnp.nan_to_num(steps.observation)).max(0)) ** 2
        least += max(1e3 * float(jnp.finfo(self.precision).tiny), 1e-100)
        new["observation_cov"], floor, raised = self._definite(new["observation_cov"], least)
        # An exact sensor does no harm while the state's own noise keeps its readings uncertain.
        collapsed = raised & (found.variances.min(0) < 10 * floor)
        logs = found.log_likelihoods(steps)
        status, total = first_fault(logs, exact=False), accurate_sum(logs)
        status = status.unless_decided(collapsed.any(), Fault.COLLAPSED, place=collapsed.argmax())
        variances = ([jnp.diag(each[name]) for name in COVARIANCES] for each in (old, new))
        return Point(old, new, total, total, is_growing(*variances), weights, status)

    def repaired(self, ahead: Matrices, last: Point) -> Matrices:
        """No variance may fall by more than a factor of 10, since a small one grows back slowly."""
        kept = [of_covariance(ahead[name] - last.following[name] / 10).D for name in COVARIANCES]
        sensor = self._definite(ahead["observation_cov"], 0)[0]
        return ahead | {"observation_cov": sensor + 0 * jnp.concatenate(kept).sum()}

    def scattered(self, guess: Matrices, noise: Matrices, movable: Matrices) -> Matrices:
        centred = jax.tree.map(lambda x: 2 * x - 1, noise)
        states = _deviations(guess["noise_cov"] + guess["start_cov"])
        readings = dot(abs(guess["Os"]), states) + _deviations(guess["observation_cov"])
        new = guess | {name: guess[name] * 10 ** centred[name][0, 0] for name in COVARIANCES}
        for name, rows in ("Ts", states / (2 * len(states) ** 0.5)), ("Os", readings / 2):
            new[name] = guess[name] + centred[name] * jnp.outer(rows, _reciprocal(states))
        movable = movable | {name: self.free[name] for name in COVARIANCES}
        return jax.tree.map(jnp.where, movable, new, guess)

    def is_symmetric(self, parameters: Matrices) -> Bool[Array, ""]:
        """Whether some direction of the state never shows in the readings."""

        def later(seen: Array, _: None) -> tuple[Array, Array]:
            seen *= _reciprocal(abs(seen).max(1))[:, None]
            return dot(seen, parameters["Ts"]), dot(seen.T, seen)

        shown = lax.scan(later, parameters["Os"], length=len(parameters["Ts"]))[1].sum(0)
        return ~(1e-6 * jnp.diag(shown) < of_covariance(shown).D).all()

    def _covariances(
        self, steps: Steps, old: Matrices, noise: Array, errors: Array, starts: Array
    ) -> tuple[Matrices, Matrices]:
        """The new covariances and their weights, from the sums of squares of each kind."""
        seen, firsts = ~jnp.isnan(steps.observation).all(1), steps.first & steps.real
        # With few sequences, a model could predict their first readings exactly, for a likelihood
        # without bound. So it then takes the spread of a first state to be that of a move.
        tied = (seen & firsts).any() & (firsts.sum() <= max(len(noise), len(errors)))
        tied &= self.free["start_cov"].all() & old["start_cov"].any()
        pooled = tied & (old["start_cov"] == old["noise_cov"]).all()
        totals = noise + pooled * starts, errors, starts
        flags = ~steps.first | (pooled & firsts), seen, firsts
        new, weights = {}, {}
        for name, total, flag in zip(COVARIANCES, totals, flags, strict=True):
            count, scales = flag.sum().astype(total.dtype), _per_deviation(old[name])
            new[name] = jnp.where(
                self.free[name] & (count > 0), symmetric(total) / count, old[name]
            )
            weights[name] = jnp.sqrt(count) * jnp.outer(scales, scales)
        return new | {"start_cov": jnp.where(tied, new["noise_cov"], new["start_cov"])}, weights

    def _definite(self, cov: Array, least: Any) -> tuple[Array, Array, Array]:
        """A sensor's covariance that is definite once rounded, its floor, and where that held."""
        floor = least + _DEFINITE * len(cov) * float(jnp.finfo(self.precision).eps) * jnp.diag(cov)
        lack = jnp.maximum(floor - of_covariance(cov).D, 0)
        lack = jnp.where(jnp.diag(self.free["observation_cov"]), lack, 0 * lack)
        return cov + jnp.diag(lack), floor, lack > 0


def _start_shift(found: Filtered, free: Bool[Array, " n"]) -> tuple[Array, Array]:
    """The change to `start_mean` that the likelihood itself asks for, and the states' sizes.

    The usual step moves it in proportion to `start_cov`, and so stalls where that is small. This
    one is damped only along directions that the readings barely show.
    """
    white = lax.collapse(found.surprises * lax.rsqrt(found.variances)[..., None], 0, 2)
    products = summed_products(white, white)
    variances = (found.factors.L**2 * found.factors.D[:, None]).sum(-1)
    sizes = jnp.sqrt((found.means[..., 0] ** 2 + variances).mean(0))
    curvature = products[1:, 1:] + jnp.diag(_reciprocal(sizes) ** 2)
    return -_solved(products[:1, 1:], curvature, free)[0], sizes


def _regression(
    sums: Array, free: Bool[Array, "rows columns"], cov: Array, uneven: bool
) -> tuple[Float[Array, "rows columns"], Float[Array, "rows rows"]]:
    """The change to a matrix that best explains its noise, and the squares that are left.

    `sums` holds the second moments of the noise and the regressors. Rows with different entries
    free are tied by the noise's covariance, and are improved one at a time.
    """
    rows = len(free)
    own, cross, inputs = sums[:rows, :rows], sums[:rows, rows:], sums[rows:, rows:]
    if uneven:
        precision = _solved(jnp.eye(rows, dtype=cov.dtype), cov, jnp.ones(rows, bool))
        precision *= _reciprocal(jnp.diag(precision))[:, None]

        def improve(row: Array, change: Array) -> Array:
            slope = dot(precision[row][None], cross - dot(change, inputs))
            return change.at[row].add(_solved(slope, inputs, free[row])[0])

        change = lax.fori_loop(0, rows, improve, jnp.zeros_like(cross))
    else:
        change = _solved(cross, inputs, free[0])
    explained = dot(change, cross.T)
    left = own - explained - explained.T + dot(dot(change, inputs), change.T)
    # What rounding may have taken from a variance is given back, so that none is negative.
    doubt = dot(abs(change), _deviations(inputs)) ** 2
    return change, left + jnp.diag(4 * rows * jnp.finfo(cov.dtype).eps * doubt)


def _solved(sides: Array, matrix: Array, free: Bool[Array, " p"]) -> Array:
    """`sides @ inverse(matrix)` within the free entries that have any variance, and 0 elsewhere."""
    used = free & (jnp.diag(matrix) > 0)
    ridge = jnp.where(used, _RIDGE * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix), 1)
    root = cholesky(jnp.where(jnp.outer(used, used), matrix, 0) + jnp.diag(ridge))
    whiten = solve_lower(root, jnp.diag(used.astype(matrix.dtype)))
    return dot(dot(sides, whiten.T), whiten)


def _deviations(cov: Array) -> Array:
    return jnp.sqrt(abs(jnp.diag(cov)))


def _per_deviation(cov: Array) -> Array:
    return _reciprocal(_deviations(cov))


def _reciprocal(sizes: Array) -> Array:
    return jnp.where(sizes > 0, 1 / sizes, 0)


def _require_blocks(name: str, free: np.ndarray, guess: Any) -> None:
    """Only independent blocks of a covariance have a best value in closed form."""
    inside = np.diag(free)
    links = (inside[:, None] | inside[None]) & ~free
    is_blocks = np.array_equal(free, free @ free.T)
    if not is_blocks or (not is_traced(guess) and np.asarray(guess)[links].any()):
        raise ValueError(
            f"The entries of {name} that are not fixed must form whole blocks, whose covariances "
            "with the rest are 0 in the guess. For a diagonal matrix, fix all the other entries."
        )

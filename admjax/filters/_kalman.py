"""The Kalman filter, on a linear model or on the tangents of any other."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._numerics.arrays import dot, is_traced, stop_gradients
from .._numerics.xla.programs import jit
from ..core import Normal
from ..core._interfaces import blank, from_key
from ..core._pytrees import summary
from ..models import Gaussian, LinearGaussianPOMDP
from ..models._continuous import StateSpace
from ._factors import Factors, of_covariance, triangular
from ._interface.filter import Corrector, Filter, Update
from ._interface.inputs import lost_to_rounding

# In this many steps, rounding to float32 adds up to little.
_SHORT_RUN = 2**14

# A function's mean; the state's and the function's deviations, in columns; and their weights.
Image = tuple[Float[Array, " k"], Float[Array, "n m"], Float[Array, "k m"], Float[Array, " m"]]


class GaussianBelief(eqx.Module):
    """A Gaussian with `mean` and `cov`. A filter takes an `admjax.models.Gaussian` for one too.

    Attributes:
        mean: The mean.
        L: A unit lower triangular matrix, with `cov = L diag(D) L'`.
        D: The variance of each part of the state, given those before it. It is never negative.
    """

    mean: Float[Array, "*batch n"]
    L: Float[Array, "*batch n n"]
    D: Float[Array, "*batch n"]

    __repr__ = summary

    @property
    def cov(self) -> Float[Array, "*batch n n"]:
        """The covariance."""
        product = dot(self.L * self.D[..., None, :], self.L.mT)
        return (product + product.mT) / 2


# A belief, and what rounding has kept out of its mean.
_Carried = tuple[GaussianBelief, Float[Array, " n"]]


class GaussianFilter(Filter):
    """The prediction and correction of a Gaussian, given its `_image` under a function."""

    model: StateSpace

    # A step must change a variance by this many roundings, for its own not to add up to much.
    _roundings: ClassVar[int] = 4

    def __check_init__(self) -> None:
        if not isinstance(self.model, StateSpace):
            raise TypeError(
                f"{type(self).__name__} needs a LinearGaussianPOMDP or a GaussianPOMDP, not "
                f"{type(self.model).__name__}. Particle takes other models."
            )

    @abc.abstractmethod
    def _image(self, function: Callable[[Array], Array], belief: GaussianBelief) -> Image:
        """The joint spread of the state and a function of it."""

    def _start(self, key: Any) -> GaussianBelief:
        return GaussianBelief(self.model.start_mean, *of_covariance(self.model.start_cov))

    def _as_belief(self, given: Any) -> GaussianBelief:
        if not isinstance(given, Gaussian | GaussianBelief):
            raise TypeError(
                f"A belief of {type(self).__name__} is admjax.models.Gaussian(mean, cov), not "
                f"{type(given).__name__}."
            )
        if given.mean.shape != (shape := self.model.start_mean.shape):
            raise ValueError(f"The belief's mean must have shape {shape}, not {given.mean.shape}.")
        if isinstance(given, Gaussian):
            given = GaussianBelief(given.mean, *_factored(given.cov))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, self.model.gamma.dtype), given)

    def _is_valid_belief(self, belief: GaussianBelief) -> Bool[Array, ""]:
        return (jnp.isfinite(belief.mean) & jnp.isfinite(belief.D)).all()

    def _sample(
        self, key: PRNGKeyArray, belief: GaussianBelief, count: int, stratified: bool
    ) -> Float[Array, "samples n"]:
        noise = from_key(Normal((count, len(belief.D))), key, belief.D.dtype)
        return belief.mean[None] + dot(noise, cholesky_factor(belief).T)

    def _predict(
        self, key: Any, belief: GaussianBelief, action: Array, noise: Factors | None = None
    ) -> GaussianBelief:
        noise = noise or of_covariance(self.model.noise_cov)
        mean, _, moves, weights = self._image(lambda s: self.model._moved(s, action), belief)
        wide = Factors(jnp.hstack([moves, noise.L]), jnp.hstack([weights, noise.D]))
        return GaussianBelief(mean, *triangular(wide)[0])

    def _needs_float64(self, observations: Any) -> bool:
        model = self.model
        if model.gamma.dtype == jnp.float64 or type(model) is LinearGaussianPOMDP:
            return model.gamma.dtype != jnp.float64
        # A user's functions are given the precision that they were written for, if that will do.
        if len(observations) <= _SHORT_RUN and not np.any(lost_to_rounding(model, observations)):
            return False
        with jax.ensure_compile_time_eval():
            state = model._moved(model.start_mean, blank(model.action_space))
            return not is_traced(model._reading(state))

    def _has_stalled(
        self, first: GaussianBelief, last: GaussianBelief, actions: Array
    ) -> Bool[Array, ""] | bool:
        least = self._roundings * jnp.finfo(last.D.dtype).eps
        if len(actions) * least <= 1:
            return False
        first, last = stop_gradients((first, last))
        moved = self._predict(None, last, actions[-1])
        sensor_noise = of_covariance(self.model.observation_cov)
        read = self._correction(moved, self.model._reading(moved.mean), sensor_noise)[1]
        change = abs(moved.D - last.D) + abs(read.D - moved.D)
        return ((change < least * last.D) & (last.D < first.D / 2)).any()

    def _to_carried(self, belief: GaussianBelief) -> _Carried:
        return belief, jnp.zeros_like(belief.mean)

    def _from_carried(self, carried: _Carried) -> GaussianBelief:
        return carried[0]

    def _stepper(self, *, moves: bool) -> Corrector:
        noise = of_covariance(self.model.noise_cov) if moves else None
        sensor_noise = of_covariance(self.model.observation_cov)

        def step(key: Any, carried: _Carried, action: Any, observation: Array) -> Update:
            old, remainder = carried
            belief = self._predict(key, old, action, noise) if moves else old
            shift, factors, log_likelihood = self._correction(belief, observation, sensor_noise)
            # Where the state stands still, corrections too small to move the mean add up.
            shift += jnp.where(belief.mean == old.mean, remainder, 0)
            mean = belief.mean + shift
            remainder = stop_gradients(shift - (mean - belief.mean))
            return Update((GaussianBelief(mean, *factors), remainder), log_likelihood)

        return step

    def _correction(
        self, belief: GaussianBelief, observation: Array, noise: Factors
    ) -> tuple[Array, Factors, Array]:
        """A reading's change to the mean, the new factors and the log-likelihood.

        It factors the joint covariance of reading and state, whose last block is the posterior.
        """
        expected, moves, readings, weights = self._image(self.model._reading, belief)
        k, impossible = len(noise.D), jnp.isinf(observation).any()
        seen = ~jnp.isnan(observation) & ~impossible
        # The surprise rides along as a column of no weight, and comes out decorrelated.
        top = jnp.hstack([readings, noise.L, (observation - expected)[:, None]])
        rows = jnp.vstack([jnp.where(seen[:, None], top, 0), jnp.pad(moves, [(0, 0), (0, k + 1)])])
        (L, D), reduced = triangular(Factors(rows, jnp.hstack([weights, noise.D, 0])))

        surprises, variances = reduced[:k, -1], jnp.where(seen, D[:k], 1)
        terms = surprises**2 / variances + jnp.log(variances) + math.log(2 * math.pi)
        log_likelihood = jnp.where(impossible, -jnp.inf, -terms.sum(where=seen) / 2)
        return dot(L[k:, :k], surprises), Factors(L[k:, k:], D[k:]), log_likelihood


class Extended(GaussianFilter):
    """The Kalman filter on the model's tangents, found by autodiff (book, section 19.4).

    The dynamics are linearised at the old mean, and the sensor at the predicted one. Beliefs and
    missing readings are as in `Kalman`.
    """

    def _image(self, function: Callable[[Array], Array], belief: GaussianBelief) -> Image:
        mean, tangent = jax.linearize(function, belief.mean)
        return mean, belief.L, jax.vmap(tangent, 1, 1)(belief.L), belief.D


class Kalman(Extended):
    """The exact filter of a `LinearGaussianPOMDP` (book, section 19.3).

    A belief is a `GaussianBelief`. Its covariance is kept in factors, so it stays positive definite
    in float32. An entry of an observation that is NaN or masked is missing; the others still count.

    Example:
        >>> import admjax as adm
        >>> kalman = adm.filters.Kalman(adm.problems.kayak())
        >>> track = adm.filters.run(kalman, actions=[2, 2], observations=[3.5, float("nan")])
        >>> [round(variance, 3) for variance in track.beliefs.cov.ravel().tolist()]
        [2.857, 3.857]
    """

    def __check_init__(self) -> None:
        if not isinstance(self.model, LinearGaussianPOMDP):
            raise TypeError(
                f"Kalman needs a LinearGaussianPOMDP, not {type(self.model).__name__}. Use "
                "Extended or Unscented for a GaussianPOMDP, and Particle for other models."
            )


_factored = jit(of_covariance)


def cholesky_factor(belief: GaussianBelief) -> Float[Array, "n n"]:
    """The Cholesky factor, with a finite derivative at a variance of 0."""
    known = belief.D == 0
    return belief.L * jnp.where(known, 0, jnp.sqrt(jnp.where(known, 1, belief.D)))[None]

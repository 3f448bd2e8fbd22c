"""Particle filters that weigh each particle by the observation, with and without injection."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import stop_gradients
from .._numerics.control import select
from .._numerics.random import sampling
from ..core import Discrete, Uniform
from ..core._errors import ROW_TOLERANCE, as_count, as_real, suggestion
from ..core._interfaces import from_key
from ..core._pytrees import as_function, like, stored_as
from ._discrete import sensing_action
from ._interface.filter import Corrector, Update, drawn, evenly, split
from ._interface.particles import Particles, SampledFilter, chosen, equal_weights

_RESAMPLING = "systematic", "multinomial"


class Particle(SampledFilter):
    """Move each particle, weigh it by the observation, and resample (book, section 19.6).

    A belief is `Particles`. The exponential of the log-likelihood is an unbiased estimate. The
    derivative is consistent where the model's steps are differentiable, or it lists its outcomes.

    Args:
        model: Any problem with `observation_log_prob(state, action, observation)`.
        particles: How many states a belief holds.
        resampling: `"multinomial"` draws each particle on its own. `"systematic"` gives each its
            share of the draws, up to rounding, which adds less noise.
    """

    _: dataclasses.KW_ONLY
    resampling: Literal["systematic", "multinomial"] = eqx.field(static=True, default="systematic")

    def __check_init__(self) -> None:
        if not callable(getattr(self.model, "observation_log_prob", None)):
            raise TypeError(
                f"{type(self).__name__} needs observation_log_prob(state, action, observation), "
                f"which {type(self.model).__name__} lacks. Rejection needs only observe."
            )
        if self.resampling not in _RESAMPLING:
            hint = suggestion(str(self.resampling), _RESAMPLING)
            raise ValueError(f"There is no resampling {self.resampling!r}. {hint}")

    def _corrector(self) -> Corrector:
        model: Any = self.model

        def correct(
            key: PRNGKeyArray, belief: Particles, action: Any, observation: Array
        ) -> Update:
            action, dtype = sensing_action(model, action), belief.log_weights.dtype
            fits = jax.vmap(lambda state: model.observation_log_prob(state, action, observation))(
                belief.states
            )
            if fits.ndim != 1:
                raise ValueError(f"observation_log_prob must be one number, not {fits.shape[1:]}.")
            if isinstance(model.observation_space, Discrete):
                # Most likely a probability in place of its logarithm, which would blur the belief.
                fits = jnp.where(fits > ROW_TOLERANCE, jnp.nan, fits)
            logits = belief.log_weights + fits.astype(dtype)
            impossible = (logits == -jnp.inf).all()
            logits = jnp.where(impossible, belief.log_weights, logits)
            log_likelihood = jnp.where(impossible, -jnp.inf, jax.nn.logsumexp(logits))
            weighted = dataclasses.replace(belief, log_weights=logits)
            return Update(self._renewed(key, weighted, log_likelihood, observation), log_likelihood)

        return correct

    def _renewed(
        self, key: PRNGKeyArray, weighted: Particles, log_likelihood: Array, observation: Array
    ) -> Particles:
        """Particles of equal weight."""
        return self._resampled(split(key, 2)[0], weighted, len(weighted.log_weights))

    def _resampled(self, key: PRNGKeyArray, weighted: Particles, used: Any) -> Particles:
        """Draw by weight. Only the first `used` of the draws need be a fair sample."""
        count, dtype = len(weighted.log_weights), weighted.log_weights.dtype
        if self.resampling == "systematic":
            draws = evenly(from_key(Uniform(), key, dtype), count, used)
            parents = jax.vmap(sampling.quantile_function(weighted.weights))(draws)
        else:
            parents = drawn(key, weighted.weights, count, stratified=False)
        log_weights = equal_weights(weighted.log_weights[parents])
        return dataclasses.replace(
            weighted, states=chosen(weighted.states, parents), log_weights=log_weights
        )


class _Injecting(Particle):
    _: dataclasses.KW_ONLY
    source: Callable[[PRNGKeyArray], PyTree] | None = None

    _remedy = " If the model allows it, use more particles or a broader source."

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source = None if self.source is None else as_function("source", self.source)

    def _injected(self, key: PRNGKeyArray, weighted: Particles, injected: Any) -> Particles:
        """Resample, with draws from the source in the last `injected` places."""
        count, (resampling, injecting) = len(weighted.log_weights), split(key, 2)
        kept = self._resampled(resampling, weighted, count - injected)
        fresh = jax.vmap(self.source or self.model.reset)(split(injecting, count))
        if (found := jax.tree.map(jnp.shape, fresh)) != jax.tree.map(jnp.shape, kept.states):
            raise ValueError(f"source must return one state, but {count} have shapes {found}.")
        is_new = jnp.arange(count) >= count - injected
        states = jax.vmap(select)(is_new, like(fresh, kept.states), kept.states)
        log_weights = equal_weights(jnp.where(is_new, 0, kept.log_weights))
        return dataclasses.replace(kept, states=states, log_weights=log_weights)


class Injection(_Injecting):
    """A particle filter that swaps some particles for broad draws (book, section 19.7).

    It recovers where no particle is near the state, at the price of a belief that is too wide.

    Args:
        model: Any problem with `observation_log_prob(state, action, observation)`.
        injected: How many particles to replace after each resampling.
        source: The function `key -> state` that draws them; by default the model's `reset`.
        particles: How many states a belief holds.
        resampling: As in `Particle`.
    """

    _: dataclasses.KW_ONLY
    injected: int = eqx.field(static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.injected = as_count("injected", self.injected, least=0)
        if self.injected > self.particles:
            raise ValueError(f"injected is {self.injected}, but particles only {self.particles}.")

    def _renewed(
        self, key: PRNGKeyArray, weighted: Particles, log_likelihood: Array, observation: Array
    ) -> Particles:
        return self._injected(key, weighted, self.injected)


@stored_as("filters.AdaptiveParticles")
class AdaptiveParticles(Particles):
    """The belief of `AdaptiveInjection`.

    Attributes:
        log_averages: The logarithms of the slow and the fast average of the mean weight.
        readings: How many observations they cover.
        injected: How many of the particles the last correction injected.
    """

    _: dataclasses.KW_ONLY
    log_averages: Float[Array, "*batch 2"]
    readings: Int[Array, "*batch"]
    injected: Int[Array, "*batch"]


class AdaptiveInjection(_Injecting):
    """Inject particles only while the observations fit worse than usual (book, section 19.7).

    The share is `max(0, 1 - nu fast / slow)`, from two moving averages of the mean weight. Each is
    the plain mean until it has seen `1 / alpha` observations, so the weights' scale does not
    matter. An observation with missing entries leaves them as they are. The belief's `injected`
    says how many particles are new.

    Args:
        model: Any problem with `observation_log_prob(state, action, observation)`.
        alpha_slow: The step of the slow average.
        alpha_fast: The step of the fast one.
        nu: How far the fast average must fall below the slow one, as a factor.
        source: The function `key -> state` that draws them; by default the model's `reset`.
        particles: How many states a belief holds.
        resampling: As in `Particle`.
    """

    _: dataclasses.KW_ONLY
    alpha_slow: ArrayLike = 0.001
    alpha_fast: ArrayLike = 0.1
    nu: ArrayLike = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha_slow = as_real("alpha_slow", self.alpha_slow, least=0, most=1)
        self.alpha_fast = as_real("alpha_fast", self.alpha_fast, above=0, most=1)
        self.nu = as_real("nu", self.nu, above=0)

    def _as_belief(self, given: Any) -> Particles:
        belief = super()._as_belief(given)
        if isinstance(belief, AdaptiveParticles):
            return belief
        averages, zero = jnp.zeros(2, belief.log_weights.dtype), jnp.int32(0)
        return AdaptiveParticles(
            belief.states, belief.log_weights, log_averages=averages, readings=zero, injected=zero
        )

    def _renewed(
        self, key: PRNGKeyArray, weighted: Any, log_likelihood: Array, observation: Array
    ) -> Particles:
        whole, old = ~jnp.isnan(observation).any(), weighted.log_averages
        readings = weighted.readings + whole
        rates = jnp.maximum(
            jnp.hstack([self.alpha_slow, self.alpha_fast]), 1 / (weighted.readings + 1)
        )
        rates, nu, latest = stop_gradients((rates, self.nu, log_likelihood))
        new = jnp.logaddexp(jnp.log1p(-rates) + old, jnp.log(rates) + latest)
        slow, fast = averages = jnp.where(whole, new, old).astype(old.dtype)
        # If nothing has fitted yet, every particle is replaced.
        share = jnp.where(slow == -jnp.inf, 1, jnp.maximum(1 - nu * jnp.exp(fast - slow), 0))
        count = jnp.where(whole, jnp.round(share * len(weighted.log_weights)), 0).astype(jnp.int32)
        counted = dataclasses.replace(
            weighted, log_averages=averages, readings=readings, injected=count
        )
        return self._injected(key, counted, count)

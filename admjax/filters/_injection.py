"""Particle filters that swap some particles for broad draws."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import stop_gradients
from .._numerics.control import select
from ..core._errors import as_count, as_real
from ..core._pytrees import as_function, like, stored_as
from ._interface.filter import split
from ._interface.particles import Particles, equal_weights
from ._particle import Particle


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

    def _next_particles(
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

    def _next_particles(
        self, key: PRNGKeyArray, weighted: Any, log_likelihood: Array, observation: Array
    ) -> Particles:
        whole, old = ~jnp.isnan(observation).any(), weighted.log_averages
        readings = weighted.readings + whole
        alphas = jnp.hstack([self.alpha_slow, self.alpha_fast])
        rates = jnp.maximum(alphas, 1 / (weighted.readings + 1))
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

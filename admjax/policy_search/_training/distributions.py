"""The distributions over actions that policies give."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import float_dtype
from ..._numerics.random import sampling
from ...core import Normal, Uniform
from ...core._interfaces import NO_ACTION, Available, choice_noise


class Categorical(eqx.Module):
    """The softmax of `logits` over the available actions. The others have probability 0."""

    log_probs: Float[Array, " a"]

    def __init__(self, logits: Float[ArrayLike, " a"], available: Available = None) -> None:
        logits = jnp.asarray(logits, float_dtype(logits))
        mask = jnp.ones(logits.shape, bool) if available is None else jnp.asarray(available, bool)
        if logits.ndim != 1 or mask.shape != logits.shape:
            raise ValueError(
                f"There must be one logit for each action, but the logits have shape "
                f"{logits.shape} and the actions {mask.shape}."
            )
        # A terminal state may offer no action.
        self.log_probs = jax.nn.log_softmax(jnp.where(mask | ~mask.any(), logits, -jnp.inf))

    @property
    def probs(self) -> Float[Array, " a"]:
        """The probability of each action."""
        return jnp.exp(self.log_probs)

    @property
    def mode(self) -> Int[Array, ""]:
        """The likeliest action; the first, if several tie."""
        return self._or_none(self.log_probs.argmax().astype(jnp.int32))

    def log_prob(self, action: ArrayLike) -> Float[Array, ""]:
        """The log-probability of `action`."""
        chosen = jnp.arange(len(self.log_probs)) == action
        return jnp.where(chosen.any(), jnp.where(chosen, self.log_probs, 0).sum(), -jnp.inf)

    def entropy(self) -> Float[Array, ""]:
        """The entropy, in nats."""
        return -self._mean(self.log_probs)

    def kl(self, other: "Categorical") -> Float[Array, ""]:
        """The Kullback-Leibler divergence of `other` from this distribution."""
        return self._mean(self.log_probs) - self._mean(other.log_probs)

    def _mean(self, values: Float[Array, " a"]) -> Float[Array, ""]:
        probs = self.probs
        return (probs * jnp.where(probs > 0, values, 0)).sum()

    def _noise(self) -> Uniform:
        return choice_noise(len(self.log_probs))

    def _from_noise(self, noise: sampling.Draw) -> Int[Array, ""]:
        return self._or_none(sampling.pick(self.probs, noise))

    def _or_none(self, action: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.where(jnp.isnan(self.log_probs[0]), NO_ACTION, action)


class DiagonalGaussian(eqx.Module):
    """Independent normal numbers. `sd` broadcasts to the shape of `mean`."""

    mean: Float[Array, "*shape"]
    sd: Float[Array, "*shape"]

    def __init__(self, mean: Float[ArrayLike, "*shape"], sd: Float[ArrayLike, "..."]) -> None:
        self.mean = jnp.asarray(mean, float_dtype(mean, sd))
        self.sd = jnp.broadcast_to(jnp.asarray(sd, self.mean.dtype), self.mean.shape)

    @property
    def mode(self) -> Float[Array, "*shape"]:
        """The likeliest action."""
        return self.mean

    def log_prob(self, action: ArrayLike) -> Float[Array, ""]:
        """The log-density of `action`."""
        return jax.scipy.stats.norm.logpdf(action, self.mean, self.sd).sum()

    def entropy(self) -> Float[Array, ""]:
        """The differential entropy, in nats."""
        return (jnp.log(self.sd) + math.log(2 * math.pi * math.e) / 2).sum()

    def kl(self, other: "DiagonalGaussian") -> Float[Array, ""]:
        """The Kullback-Leibler divergence of `other` from this distribution."""
        ratio, shift = self.sd / other.sd, (self.mean - other.mean) / other.sd
        return ((ratio**2 + shift**2 - 1) / 2 - jnp.log(ratio)).sum()

    def _noise(self) -> Normal:
        return Normal(self.mean.shape)

    def _from_noise(self, noise: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return self.mean + self.sd * noise


Distribution = Categorical | DiagonalGaussian

"""Gamma draws that are quick inside a loop, and accurate in float32 for very large shapes."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .threefry import key_words, threefry, to_normal, to_uniform

# Each try succeeds 19 times in 20 or more, unless the shape is not a number.
_MOST_TRIES = 64


def standard_gamma(key: PRNGKeyArray, shape: Float[Array, " n"]) -> Float[Array, " n"]:
    """Draws for shapes of at least 1 (Marsaglia and Tsang, 2000), all tried at once."""
    words, d = key_words(key), shape - 1 / 3
    places = jnp.arange(len(d), dtype=jnp.uint32)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        draws, tries = carry
        x = to_normal(threefry(words, (tries, places)), d.dtype)
        log_u = jnp.log(1 - to_uniform(threefry(words, (tries, len(d) + places)), d.dtype))
        w = x / jnp.sqrt(9 * d)
        # The usual test, `x**2 / 2 + d (1 - v + log v)` with `v = (1 + w)**3`, cancels for large d.
        series = -(x**2) * w**2 / 12 * (1 - 0.8 * w + 2 / 3 * w**2)
        exact = 3 * d * (jnp.log(jnp.maximum(1 + w, 0)) - w + w**2 / 2 - w**3 / 3)
        drawn = jnp.where(log_u < jnp.where(abs(w) < 0.02, series, exact), d * (1 + w) ** 3, 0)
        # Shape 1, the commonest, is exponential and needs no second try.
        drawn = jnp.where(shape == 1, jnp.finfo(d.dtype).eps / 4 - log_u, drawn)
        return jnp.where(draws == 0, drawn, draws), tries + 1

    def unfinished(carry: tuple[Array, Array]) -> Array:
        return (carry[0] == 0).any() & (carry[1] < _MOST_TRIES)

    return lax.while_loop(unfinished, attempt, (jnp.zeros_like(d), jnp.uint32(0)))[0]

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from admjax._numerics import sampling, threefry


def test_the_cipher_is_jaxs_own():
    key, counter = jnp.uint32([123456789, 2**32 - 5]), jnp.arange(200, dtype=jnp.uint32) * 77777
    ours = threefry.threefry(tuple(key), tuple(counter.reshape(2, -1)))
    np.testing.assert_array_equal(jnp.concatenate(ours), threefry_2x32(key, counter))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_and_normal_numbers(key, dtype):
    counter = jnp.uint32(0), jnp.arange(100_000, dtype=jnp.uint32)
    words = threefry.threefry(threefry.key_words(key), counter)
    assert stats.kstest(threefry.to_uniform(words, dtype), "uniform").pvalue > 1e-6
    assert stats.kstest(threefry.to_normal(words, dtype), "norm").pvalue > 1e-6
    extremes = (jnp.uint32([0, 2**32 - 1, 2**32 - 1]), jnp.uint32([0, 0, 2**32 - 1]))
    assert jnp.isfinite(threefry.to_normal(extremes, dtype)).all()
    assert (threefry.to_uniform(extremes, dtype) < 1).all()


@pytest.mark.parametrize("width", [1, 3, 8, 9, 16, 100])
def test_picks_follow_the_weights_and_skip_zeros(width):
    rng = np.random.default_rng(width)
    weights = (rng.random(width) * (rng.random(width) < 0.5)).astype(np.float32)
    weights[width // 2] = 0.5
    grid = np.append(np.arange(2**14) / 2**14, 1 - 2**-24).astype(np.float32)
    picks = jax.jit(jax.vmap(sampling.pick, (None, 0)))(weights, grid)
    shares = np.bincount(picks, minlength=width) / len(grid)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=2**-12)
    assert not shares[weights == 0].any()

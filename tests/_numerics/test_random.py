import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

import admjax as adm
from admjax._numerics.random import sampling, threefry
from admjax.models._mdp.overflow import Overflow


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


def test_small_uniform_numbers_keep_their_digits_and_round_down():
    rng = np.random.default_rng(0)
    bits = np.append(rng.integers(2**48, size=2000) >> rng.integers(48, size=2000), 2**48 - 1)
    words = jnp.uint32(bits >> 24 << 8), jnp.uint32((bits & 2**24 - 1) << 8)
    u = np.asarray(jax.jit(threefry.to_uniform, static_argnums=1)(words, "float32"))
    assert (u <= bits / 2**48).all()
    assert (np.nextafter(u, np.float32(2)) > bits / 2**48).all()

    normal = jax.jit(threefry.to_normal, static_argnums=1)
    exact = stats.norm.isf((bits + 0.5) / 2**49)
    np.testing.assert_allclose(normal(words, "float32"), exact, rtol=2e-6, atol=2e-7)
    np.testing.assert_allclose(normal((words[0] + 1, words[1]), "float32"), -exact, 2e-6, 2e-7)


def exact_chances(draw, count):
    """The measure of the float32 numbers that lead to each index, found by halving intervals."""
    draw, chances = jax.jit(jax.vmap(draw)), np.zeros(count)

    def at(bits):
        padded = np.pad(bits, (0, -len(bits) % 4096)).astype(np.int32).view(np.float32)
        return np.concatenate([draw(part) for part in padded.reshape(-1, 4096)])[: len(bits)]

    # An index comes twice in [0, 1), but never twice within one of these intervals.
    edges = np.append(np.arange(2**14) / 2**24, np.arange(4, 4097) / 4096)
    edges = np.float32(edges).view(np.int32).astype(int)
    low, high = edges[:-1], edges[1:]
    while len(low):
        found = at(low)
        whole = found == at(high - 1)
        ends = np.int32([low[whole], high[whole]]).view(np.float32).astype(float)
        np.add.at(chances, found[whole], ends[1] - ends[0])
        low, high = low[~whole], high[~whole]
        low, high = np.append(low, (low + high) // 2), np.append((low + high) // 2, high)
    return chances


def badly_scaled(rng, width):
    weights = 10 ** rng.uniform(-11, 0, width) * (rng.random(width) < 0.8)
    weights[rng.integers(width)] = 1
    return weights / weights.sum()


@pytest.mark.parametrize("width", [2, 5, 200])
def test_rare_outcomes_have_their_chances_wherever_they_are_listed(float32, width):
    rng = np.random.default_rng(width)
    for way in sampling.pick, lambda weights, u: sampling.sampler(weights)(u):
        for scale in (1e-12, 1e12) if way is sampling.pick else (1,):
            probs = badly_scaled(rng, width)
            found = exact_chances(jax.tree_util.Partial(way, np.float32(scale * probs)), width)
            np.testing.assert_allclose(found, probs, rtol=1e-6, atol=(width + 64) * 2e-14)
            assert not found[probs == 0].any()


def test_a_dense_model_draws_a_rare_outcome_that_is_first_or_last(float32):
    T = np.array([[[1e-8, 0, 1 - 1e-8]], [[0.5, 0.5, 1e-10]], [[0, 0, 1]]])
    model = adm.DiscreteMDP(T, np.zeros((3, 1)), 0.9)
    move = jax.jit(lambda state, u: model._prepared_transition()(state, 0, u).state)
    for state in range(3):
        found = exact_chances(jax.tree_util.Partial(move, state), 3)
        np.testing.assert_allclose(found, T[state, 0], rtol=1e-6, atol=1e-12)


def test_rare_outcomes_in_padded_rows_and_their_overflow(float32):
    probs = badly_scaled(np.random.default_rng(0), 40)
    more = Overflow(np.ones(38, int), np.arange(2, 40), probs[2:], None, 38)
    padded = np.tile([1 - 1e-9, 1e-9], (40, 1, 1))
    padded[1, 0] = probs[:2]
    successors = np.tile([0, 1], (40, 1, 1))
    model = adm.SparseMDP(successors, padded, np.zeros((40, 1)), 0.9, overflow=more)
    move = jax.jit(lambda state, u: model._prepared_transition()(state, 0, u).state)
    for state, expected in (1, probs), (2, np.pad(padded[2, 0], (0, 38))):
        found = exact_chances(jax.tree_util.Partial(move, state), 40)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=2e-12)


def test_a_pair_of_numbers_reaches_every_whole_number():
    rng = np.random.default_rng(0)
    counts = np.append(rng.integers(1, 2**31, 999), 2**31 - 1)
    bits = np.append(rng.integers(2**24, size=(999, 2)), [[2**24 - 1] * 2], 0)
    found = jax.jit(jax.vmap(sampling.below))(counts, np.float32(bits / 2**24))
    exact = [(int(a) << 24 | int(b)) * int(n) >> 48 for (a, b), n in zip(bits, counts, strict=True)]
    assert found.tolist() == exact

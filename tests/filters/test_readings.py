"""Readings that are masked, too fine for float32, very many, or that could be labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import admjax as adm
from admjax import filters
from admjax.models import GaussianPOMDP, LinearGaussianPOMDP

thorough = pytest.mark.thorough


def level(mean=0.0, variance=1.0, sensor=1.0, linear=True):
    """A constant, read with noise."""
    start = {"start_mean": [mean], "start_cov": variance}
    if linear:
        return LinearGaussianPOMDP(1, 0, 1, 0, sensor, **start)
    return GaussianPOMDP(lambda s, a: s, lambda s: s, 0, sensor, **start)


def posterior(readings, mean=0.0, variance=1.0, sensor=1.0):
    """Its mean, its variance and the log-likelihood, in closed form."""
    n, average = len(readings), np.mean(readings)
    spread = 1 / (1 / variance + n / sensor)
    fit = stats.norm.logpdf(readings, average, sensor**0.5).sum()
    fit += stats.norm.logpdf(average, mean, (variance + sensor / n) ** 0.5)
    fit += np.log(2 * np.pi * sensor / n) / 2
    return mean + spread * n / sensor * (average - mean), spread, fit


def summary(track):
    return [track.belief.mean.item(), track.belief.D.item(), track.log_likelihood.item()]


def test_a_masked_reading_is_missing(float32):
    readings, kalman = np.ma.masked_less([[2], [-77], [3], [1]], 0), filters.Kalman(level())
    for given in readings, list(readings):
        track = filters.run(kalman, observations=given)
        np.testing.assert_allclose(summary(track), posterior([2, 3, 1]), rtol=1e-6)
        assert track.belief.mean.dtype == np.float32
    assert kalman.correct(None, track.belief, None, readings[1]).log_likelihood == 0
    with pytest.raises(ValueError, match="actions has masked"):
        filters.run(kalman, observations=readings, actions=readings)
    with pytest.raises(ValueError, match="observations has masked"):
        filters.run(filters.Discrete(adm.problems.tram_loop()), observations=readings.ravel() // 2)


@pytest.mark.parametrize("linear", [True, pytest.param(False, marks=thorough)])
def test_readings_finer_than_float32_are_kept_or_refused(linear, key, float32):
    readings, numbers = 3e7 + np.array([0.41, 0.39, 0.42, 0.4]), (3e7, 4.0, 1e-4)
    model = level(*numbers, linear=linear)
    found, wanted = (
        summary(filters.run(filters.Extended(model), observations=readings)),
        posterior(readings, *numbers),
    )
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match=r"precision for reading 0, 30000000\.41"):
        filters.run(filters.Particle(model), observations=readings, key=key)
    with pytest.raises(ValueError, match="precision for the reading"):
        filters.Extended(model).update(None, adm.models.Gaussian([0], [[1]]), 0, readings[0])
    with pytest.raises(ValueError, match=r"precision for start_mean\[0\]"):
        level(readings[0], 1e-2, linear=linear)


@thorough
def test_an_exact_sensor_takes_ordinary_float64_readings(float32):
    cart = LinearGaussianPOMDP([[1, 1], [0, 1]], 0, [[1, 0]], np.diag([0, 1]), 1e-14)
    kalman = filters.Kalman(cart)
    belief = kalman.update(None, kalman.init(), [0, 0], 100.1).belief
    np.testing.assert_allclose(belief.mean, [100.1, 50.05], rtol=1e-6)


@thorough
@pytest.mark.parametrize("kind", [filters.Kalman, filters.Unscented])
def test_a_long_mean_keeps_its_digits(kind, float32):
    readings = 3000 + np.linspace(0, 1, 100_000) + np.random.default_rng(1).normal(size=100_000)
    filter = kind(level(variance=1e7, linear=kind is filters.Kalman))

    def run(readings):
        return filters.run(filter, observations=readings, record=False)

    wanted = posterior(readings, variance=1e7)
    np.testing.assert_allclose(summary(run(readings)), wanted, rtol=1e-7)
    traced = summary(jax.jit(run)(readings))
    np.testing.assert_array_less(abs(np.divide(traced, wanted) - 1), [1e-6, 0.02, 1e-4])


@thorough
def test_millions_of_readings(float32):
    readings = 7 + np.random.default_rng(2).normal(size=2_500_000)
    track = filters.run(filters.Kalman(level()), observations=readings, record=False)
    np.testing.assert_allclose(summary(track), posterior(readings), rtol=1e-7)
    with pytest.raises(RuntimeError, match="less than float32's precision"):
        jax.jit(lambda seen: filters.run(filters.Kalman(level()), observations=seen).belief)(
            readings
        ).mean.block_until_ready()


@thorough
def test_millions_of_particles_add_up(float32):
    belief = filters.Particles(jnp.arange(3 * 10**6) % 3 // 2)
    np.testing.assert_allclose(belief.histogram(2), [2 / 3, 1 / 3], rtol=1e-4)
    np.testing.assert_allclose([belief.mean, belief.cov[0, 0]], [1 / 3, 2 / 9], rtol=1e-4)


def test_a_reading_that_could_be_a_label_is_refused():
    die = adm.DiscretePOMDP([[[1]]], [[0]], [[[0.5, 0.3, 0.2]]], 0.9, observations=["1", "2", "3"])
    with pytest.raises(ValueError, match="1 could be the label 1 or the index of '2'"):
        filters.run(filters.Discrete(die), observations=[1, 2])
    for indices, chance in (jnp.array([1, 2]), 0.06), ([0, 1], 0.15):
        track = filters.run(filters.Discrete(die), observations=indices)
        np.testing.assert_allclose(track.log_likelihood, np.log(chance))


def test_filters_take_labels_and_name_a_gap():
    tiger = adm.problems.tiger()
    exact, listen, left = filters.Discrete(tiger), tiger.actions[0], tiger.observations[0]
    track = filters.run(exact, actions=[listen] * 2, observations=np.array([left] * 2))
    np.testing.assert_allclose(track.belief[0], 0.85**2 / (0.85**2 + 0.15**2))
    np.testing.assert_allclose(exact.update(None, [0.5, 0.5], listen, left).belief[0], 0.85)
    with pytest.raises(ValueError, match=r"observations\[1\] is missing.*predict"):
        filters.run(exact, actions=[0, 0], observations=[0, None])
    with pytest.raises(ValueError, match="no value 'roar'"):
        filters.run(exact, actions=[0], observations=["roar"])


def test_a_real_reading_that_is_none_is_missing():
    kalman = filters.Kalman(level())
    tracks = (filters.run(kalman, observations=[1, gap, 3]) for gap in (None, np.nan))
    np.testing.assert_array_equal(*(track.beliefs.mean for track in tracks))

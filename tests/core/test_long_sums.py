"""Returns, totals and their errors in float32, over many steps and at any scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax.core._simulation import runs as _runs
from admjax.core._simulation.estimate import estimate

pytestmark = pytest.mark.usefixtures("float32")

TENTH = float(np.float32(0.1))


def treadmill(gamma):
    return adm.DiscreteMDP([[[1.0]]], [[0.1]], gamma)


def lottery(chance, prize):
    """One draw, which pays the prize or nothing."""
    T = np.zeros((3, 1, 3))
    T[0, 0, 1:], T[1, 0, 1], T[2, 0, 2] = (chance, 1 - chance), 1, 1
    R = np.zeros_like(T)
    R[0, 0, 1] = prize
    return adm.DiscreteMDP(T, R, 1.0, start=[1, 0, 0], terminal=[False, True, True])


@pytest.mark.parametrize("gamma", [1.0, pytest.param(1 - 2.0**-22, marks=pytest.mark.thorough)])
def test_a_return_keeps_its_digits_over_ten_million_steps(key, gamma):
    exact = TENTH * (10**7 if gamma == 1 else (1 - gamma**10**7) / (1 - gamma))
    runs = adm.rollout(treadmill(gamma), [0], key=key, steps=10**7)
    assert float(runs.value) == pytest.approx(exact, rel=1e-5)


@pytest.mark.thorough
def test_a_total_keeps_its_digits_over_ten_million_steps(key):
    result = adm.learn(treadmill(0.9), [0], key=key, steps=10**7)
    np.testing.assert_allclose(result.history.total_reward, TENTH * result.history.steps, 1e-5)


def test_the_mean_and_its_error_hold_at_any_scale(key):
    for prize in 1e-25, 0.1, 1e25:
        runs = adm.rollout(lottery(0.9, prize), [0, 0, 0], key=key, steps=1, episodes=500)
        returns = np.asarray(runs.returns, float)
        expected = returns.mean(), returns.std(ddof=1) / 500**0.5
        np.testing.assert_allclose((runs.value, runs.standard_error), expected, 2e-6)


@pytest.mark.thorough
def test_the_mean_and_its_error_hold_over_ten_million_returns():
    returns = np.random.default_rng(0).normal(1000, 0.1, 10**7).astype(np.float32)
    mean, error = estimate(treadmill(0.9), adm.RandomPolicy(), returns)
    assert float(mean) == pytest.approx(returns.mean(dtype=float), rel=1e-7)
    assert float(error) == pytest.approx(returns.std(dtype=float) / 10**3.5, rel=1e-5)


def test_the_error_allows_for_a_prize_that_no_episode_won(key):
    def play(chance):
        return adm.rollout(lottery(chance, 1e9), [0, 0, 0], key=key, steps=1, episodes=500)

    rare, certain = play(1e-7), play(1.0)
    assert rare.value == 0
    assert 1e-7 * 1e9 < rare.standard_error < np.inf
    assert (certain.value, certain.standard_error) == (1e9, 0)


class Fuse(adm.Problem):
    """Pays `wage` at each step, unless a very rare fault costs far more."""

    wage: jax.Array
    gamma = 1.0
    action_space = observation_space = adm.Discrete(1)
    noise = adm.Uniform()

    def initial(self, noise):
        return 0

    def transition(self, state, action, noise):
        return state, jnp.where(noise < 1e-9, -1e6, self.wage), False


@pytest.mark.thorough
def test_with_no_table_the_unseen_is_judged_by_the_mean(key):
    error = jax.jit(lambda wage: adm.rollout(Fuse(wage), [0], key=key, steps=2, episodes=50))
    assert error(5.0).standard_error == pytest.approx(10 / 50)
    assert error(0.0).standard_error == np.inf


@pytest.mark.thorough
def test_a_count_of_steps_never_wraps(key, monkeypatch):
    start = _runs._Runner.start
    late = jnp.int32(2**31 - 20)
    monkeypatch.setattr(_runs._Runner, "start", lambda *given: start(*given)._replace(steps=late))
    with pytest.raises(RuntimeError, match="limit of 2147483647 steps"):
        adm.learn(Fuse(jnp.ones(())), [0], key=key, episodes=10**6, episode_steps=7)

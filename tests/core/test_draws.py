"""Rare outcomes and wide spaces through the public calls, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import admjax as adm
from admjax.core._interfaces.noise import choice_noise, from_key
from admjax.rl._model_free.buffer import Buffer

pytestmark = pytest.mark.usefixtures("float32")
WIDEST = 2**31 - 1


class Echo(adm.Problem):
    gamma, observation_space = 0.0, adm.Discrete(1)
    action_space: adm.Discrete

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, 0.0, False


class Still(adm.FiniteProblem):
    n_states, n_actions, gamma = WIDEST, 1, 0.9

    def outcomes(self, state, action):
        return jnp.ones(1), state[None], jnp.zeros(1)


def assert_even(draws, count):
    """Both the leading digits and the last."""
    draws = np.asarray(draws, np.int64).ravel()
    for cells in draws * 12 // count, draws % 12:
        assert stats.chisquare(np.bincount(cells, minlength=12)).pvalue > 1e-5


def test_every_action_of_a_wide_space_is_as_likely(key):
    space = adm.Discrete(3 * 2**29)
    runs = adm.rollout(
        Echo(space), adm.RandomPolicy(), key=key, steps=1, episodes=6000, record=True
    )
    assert_even(runs.actions, space.n)
    assert_even(jax.jit(jax.vmap(space.sample))(jax.random.split(key, 6000)), space.n)


def test_a_uniform_or_certain_start_needs_no_table(key):
    class Last(Still):
        start = WIDEST - 1

    options = {"key": key, "steps": 1, "episodes": 6000, "record": True}
    assert_even(adm.rollout(Still(), adm.RandomPolicy(), **options).states[:, 0], WIDEST)
    assert Last().reset(key) == WIDEST - 1


@pytest.mark.thorough
def test_a_start_over_millions_of_states_keeps_its_small_chances(key):
    """Every other state has a chance of 5e-9, a twelfth of the step between floats below 1."""
    count, draws = 4_000_000, 400_000

    class Spread(Still):
        n_states = count
        start: jax.Array

    problem = Spread(jnp.tile(jnp.array([0.99, 0.01]) * 2 / count, count // 2))
    runs = adm.rollout(problem, adm.RandomPolicy(), key=key, steps=1, episodes=draws, record=True)
    states = np.asarray(runs.states[:, 0])
    assert stats.binomtest(int((states % 2).sum()), draws, 0.01).pvalue > 1e-5
    assert_even(states // 2, count // 2)


def test_a_large_buffer_is_sampled_evenly(key):
    count = 3 * 2**22
    buffer = Buffer(np.arange(count, dtype=np.int32), count, 0)
    draw = jax.jit(jax.vmap(Buffer.sample, (None, 0)))
    assert_even(draw(buffer, from_key(choice_noise(count, 6000), key)), count)


def test_a_box_as_wide_as_the_floats_is_sampled_evenly(key):
    most = float(np.finfo(np.float32).max)
    draws = np.asarray(adm.Box(-most, most, (2000,)).sample(key), float)
    assert stats.kstest(draws / most, stats.uniform(-1, 2).cdf).pvalue > 1e-5

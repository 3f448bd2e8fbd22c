"""The light-dark corridor against its definition, and the known returns of two policies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import admjax as adm

pytestmark = pytest.mark.usefixtures("float32")
POSITIONS, MOVES, STOP = np.arange(-60, 61), np.array([-10, -1, 0, 1, 10]), 2
REACHED = np.clip(POSITIONS[:, None] + MOVES[None], -60, 60)
REWARDS = np.where(MOVES[None] == 0, np.where(POSITIONS == 0, 100, -100)[:, None], -1)


def test_steps_and_readings_follow_the_definition(key):
    dark, keys = adm.problems.light_dark(), jax.random.split(key, (121, 200))

    @jax.jit
    def tables():
        steps = jax.vmap(jax.vmap(dark.step, (None, None, 0)), (None, 0, None))
        seen = jax.vmap(jax.vmap(dark.observe, (0, None, None)), (0, 0, None))(keys, POSITIONS, 0)
        fits = jax.vmap(dark.observation_log_prob, (0, None, 0))(POSITIONS, 0, seen[:, 0])
        return steps(key, POSITIONS, jnp.arange(5)), seen, fits, jax.vmap(dark.reset)(keys.ravel())

    (states, rewards, ended), seen, fits, starts = jax.device_get(tables())
    np.testing.assert_array_equal(states[:, MOVES != 0], REACHED[:, MOVES != 0])
    np.testing.assert_array_equal(rewards, REWARDS)
    np.testing.assert_array_equal(ended, np.tile(MOVES == 0, (121, 1)))
    std = abs(POSITIONS - 10) + 0.001
    np.testing.assert_allclose(fits, stats.norm.logpdf(seen[:, 0], POSITIONS, std), rtol=1e-4)
    assert stats.kstest(((seen.T - POSITIONS) / std).ravel(), "norm").pvalue > 1e-4
    assert (starts.min(), starts.max(), dark.gamma) == (-30, 30, np.float32(0.95))
    assert stats.chisquare(np.bincount(starts + 30)).pvalue > 1e-4


@pytest.mark.thorough
def test_qmdp_earns_nothing_and_the_walk_to_the_light_earns_62(key):
    dark, Q = adm.problems.light_dark(), np.zeros((121, 5))
    for _ in range(50):
        Q = REWARDS + 0.95 * (MOVES != 0) * Q.max(1)[REACHED + 60]

    def act(walks, key, particles):
        belief = adm.filters.Particles(particles.states + 60).histogram(122)[:121]
        gap = belief.argmax() - 70
        walk = jnp.select([gap > 5, gap >= 0, gap >= -5], [0, 1, 3], 4)
        return jnp.where(walks & (belief.max() < 0.99), walk, (belief @ Q).argmax())

    for walks, known, slack in (False, 0, 7), (True, 62.3, 0.3):
        rule = jax.tree_util.Partial(act, jnp.bool_(walks))
        agent = adm.filters.BeliefAgent(adm.filters.Particle(dark, particles=1000), rule)
        runs = adm.rollout(dark, agent, key=key, steps=30, episodes=80)
        assert abs(runs.value - known) < slack + 3 * runs.standard_error

"""What a history counts, and training on rewards of any size."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import policy_search as ps

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
SCALES = np.float32([1e-12, 1, 1e12])


def gail(problem, **options):
    return adm.imitation.gail(problem, ([0], [0]), **options)


def ladder(scale=1.0, penalty=0.0, horizon=None):
    """Action 0 pays 1 and goes home, and action 1 climbs to where it pays 5."""
    R = scale * jax.numpy.array([[1, 0, penalty], [1, 0, penalty], [0, 5, penalty]])
    T = np.eye(3)[[[0, 1, 0], [0, 2, 0], [0, 2, 0]]]
    return adm.DiscreteMDP(T, R, 0.9, start=0, horizon=horizon)


@pytest.mark.parametrize(
    "method", [ps.ppo, *(pytest.param(m, marks=thorough) for m in (ps.trpo, gail))]
)
def test_a_history_waits_for_an_episode_to_end(method, key):
    """An episode takes 150 steps that pay 2, so the first ends in the third batch of 64.

    Four of the six streams are cut before that, to put them out of step. Those cuts do not count.
    """
    clock = adm.DiscreteMDP(np.ones((1, 2, 1)), [[2, 2]], 1.0, horizon=150)
    history = method(clock, key=key, iterations=6, episodes=6).history
    np.testing.assert_array_equal(history.value, [np.nan] * 2 + [300] * 4)
    np.testing.assert_array_equal(history.length, [np.nan] * 2 + [150] * 4)
    np.testing.assert_array_equal(history.standard_error, [np.nan] * 2 + [0] * 4)


@thorough
def test_sampled_ascent_does_not_depend_on_the_size_of_the_rewards(key):
    for scale in SCALES:
        policy = ps.actor_critic(ladder(scale, horizon=12), key=key).policy
        assert jax.nn.softmax(policy.logits)[:, 1].min() > 0.8


@thorough
@pytest.mark.parametrize(
    ("method", "horizon"),
    [(ps.exact_policy_gradient, 12), *((ps.exact_natural_gradient, n) for n in (None, 12))],
)
def test_exact_ascent_does_not_depend_on_the_size_of_the_rewards(method, horizon):
    best = 5 * (0.9 ** np.arange(2, horizon or 999)).sum()
    for scale in SCALES:
        value = method(ladder(scale, horizon=horizon)).history.value[-1]
        assert float(value / scale) == pytest.approx(best, rel=0.02)


@thorough
def test_the_exact_natural_gradient_recovers_from_a_huge_penalty():
    trained = ps.exact_natural_gradient(ladder(penalty=-1e9))
    assert float(trained.history.value[-1]) == pytest.approx(0.81 * 50, rel=1e-4)


@thorough
@pytest.mark.parametrize("estimator", [ps.finite_difference, ps.regression_gradient])
def test_differences_move_a_large_parameter(estimator, key):
    """One step from 1 costs the square of the gain."""
    line = adm.LinearQuadratic(1, 1, 0, -1, horizon=1, start_mean=1, start_cov=0)
    policy = jax.tree_util.Partial(lambda gain, key, state: gain * state, 1e6)
    (slope,) = jax.tree.leaves(estimator(line, policy, key=key, episodes=2).gradient)
    assert float(slope) == pytest.approx(-2e6, rel=0.01)

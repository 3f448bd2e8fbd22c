"""A standard error allows for the event that no episode met."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import validation

pytestmark = pytest.mark.usefixtures("float32")


def two_ways(first, second, loss=1.0):
    """From state 0, a failure (3) comes at once, or after a detour (1). State 2 is safe."""
    T = np.eye(4)[:, None].copy()
    T[0, 0], T[1, 0] = [0, 0.3, 0.7 - first, first], [0, 0, 1 - second, second]
    rewards = np.zeros((4, 1, 4))
    rewards[:2, 0, 3] = loss
    mdp = adm.DiscreteMDP(T, rewards, 1, start=0, terminal=np.arange(4) > 1, horizon=2)
    return mdp, loss * (first + 0.3 * second)


@pytest.mark.parametrize("loss", [1e-12, 1, -1e12])
def test_monte_carlo_allows_for_one_more_episode(loss, key):
    mdp, exact = two_ways(1e-7, 1e-7, loss)
    found = validation.monte_carlo(mdp, [0] * 4, key=key)
    assert found.value == 0
    np.testing.assert_allclose(found.standard_error, abs(loss) / 1000, rtol=1e-6)
    assert found.interval[0] <= exact <= found.interval[1] < 0.004 * abs(loss)


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [1e-9, -1e9])
def test_a_guide_that_overlooks_a_way_to_fail_is_found_out(loss, key):
    mdp, exact = two_ways(1e-7, 1e-5, loss)
    # This guide sees only the first risk.
    guide = two_ways(1e-7, 0, loss)[0]
    for each in jax.random.split(key, 8):
        found = validation.importance_sampling(mdp, [0] * 4, key=each, guide=guide)
        assert abs(found.value - exact) < 4 * found.standard_error < np.inf


@pytest.mark.thorough
def test_steering_that_reaches_nothing_claims_no_precision(key):
    safe = two_ways(0, 0)[0]
    assert validation.importance_sampling(safe, [0] * 4, key=key).standard_error == 0
    assert (
        validation.importance_sampling(safe, [0] * 4, key=key, guide=safe).standard_error == np.inf
    )

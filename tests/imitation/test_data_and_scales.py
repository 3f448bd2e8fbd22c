"""Demonstrations that could be misread, long ones, and features of any size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import imitation as I

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")


def floors(**options):
    """The one action climbs a floor."""
    return adm.DiscreteMDP(np.eye(3)[[[1], [2], [2]]], np.zeros((3, 1)), 0.5, start=0, **options)


def test_numbers_are_read_as_labels_or_indices_only_where_that_is_plain():
    def counts(states, actions=(0, 0)):
        return I.empirical_occupancy(floors(states=[1, 2, 3]), (states, actions))[:, 0].tolist()

    assert counts([1, 2, 3]) == counts(["1", "2"]) == counts([0, 1]) == [1, 0.5, 0]
    assert counts(jnp.array([1, 2]), jnp.zeros(2, int)) == [0, 1, 0.5]
    with pytest.raises(ValueError, match="observation 1 is ambiguous"):
        counts([1, 2])


def test_masks_and_ends_within_an_episode_are_not_dropped():
    with pytest.raises(ValueError, match="masked"):
        I.empirical_occupancy(floors(), (np.ma.masked_equal([0, 1, 2], 1), [0, 0, 0]))
    with pytest.raises(ValueError, match="step 3 follows a terminal state"):
        I.empirical_occupancy(floors(terminal=np.arange(3) == 2), ([0, 1, 2, 0], [0] * 4))


@thorough
def test_the_counts_of_a_million_steps_keep_their_digits():
    states = np.tile([0, 1, 2], (333_333, 1))
    counts = I.empirical_occupancy(floors(), (states, 0 * states))
    np.testing.assert_allclose(counts[:, 0], [1, 0.5, 0.25], rtol=1e-6)


def arms(sizes):
    """Two arms have a feature each. A state that is never met has both, a billion times over."""
    mdp = adm.DiscreteMDP(np.eye(2)[[[0] * 3, [1] * 3]], np.zeros((2, 3)), 0.5, start=0)
    features = np.stack([np.eye(3)[:, 1:], np.full((3, 2), -1e9)]) * sizes
    return mdp, np.array([[0.2, 0.6, 1.2], [0, 0, 0]]), features


@thorough
@pytest.mark.parametrize("sizes", [(1, 1), (1e-12, 1e12), (1e3, 1e-3)])
def test_inverse_learning_matches_features_of_any_size(sizes):
    mdp, counts, features = arms(np.array(sizes))
    soft = I.maximum_entropy_irl(mdp, counts, features=features)
    np.testing.assert_allclose(soft.reward * np.array(sizes), np.log([3, 6]), rtol=1e-2)
    mixed = I.maximum_margin_irl(mdp, counts, features=features)
    assert mixed.converged
    np.testing.assert_allclose(mixed.policy[0], [0.1, 0.3, 0.6], atol=2e-3)


def test_demonstrations_that_float32_would_merge_are_refused(key):
    observations = np.array([[[0.0, 5e6 + 0.01 * step, 0, 0] for step in range(4)]])
    with pytest.raises(ValueError, match="precision for entry 1 of the demonstrated"):
        I.behavioral_cloning(adm.problems.cart_pole(), (observations, [[0, 1, 0, 1]]), key=key)


def test_a_model_that_a_jitted_function_captures_can_be_fitted():
    arms, pulls = adm.DiscreteMDP([[[1], [1]]], [[0, 0]], 0.5), ([[0]] * 2, [[1], [0]])
    fit = jax.eval_shape(
        lambda: adm.imitation.maximum_entropy_irl(arms, pulls, features=[[[0], [1]]]).reward
    )
    assert fit.shape == (1,)

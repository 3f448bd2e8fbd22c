import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import admjax as adm
from admjax import policy_search as ps

REGULATOR, LINEAR = adm.problems.simple_regulator(), ps.LinearGaussian(-0.5, 0.5)
T = [[[0.5, 0.3, 0.2], [0, 1, 0]], [[0.6, 0, 0.4], [0, 0, 1]], [[0, 0, 1], [0, 0, 1]]]
MASKED = adm.DiscreteMDP(
    T,
    [[1, -1], [2, 50], [0, 0]],
    0.8,
    terminal=[False, False, True],
    mask=[[True, True], [True, False], [True, True]],
)
SOFTMAX = ps.TabularSoftmax([[0.3, -0.2], [0, 1], [0, 0]])
SCORED = ps.likelihood_ratio, ps.reward_to_go, ps.baseline_subtraction


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


@functools.cache
def masked_gradient():
    def value(logits):
        first = np.exp(logits) / np.exp(logits).sum()
        probs = np.array([first, [1, 0], [1, 0]])
        chain, rewards = np.einsum("sa,sat->st", probs, T), (probs * MASKED.R).sum(1)
        return np.linalg.solve(np.eye(3) - 0.8 * chain, rewards) @ np.asarray(MASKED.start)

    row = np.array([0.3, -0.2])
    return np.pad([(value(row + d) - value(row - d)) / 2e-6 for d in 1e-6 * np.eye(2)], (0, 4))


@pytest.mark.parametrize("estimator", [ps.finite_difference, ps.regression_gradient, ps.pathwise])
def test_smooth_estimators_find_the_regulators_gradient(estimator, key):
    options = {"delta": 1e-4} if estimator is not ps.pathwise else {}
    found = estimator(REGULATOR, LINEAR, key=key, episodes=4000, **options)
    error = flat(found.standard_error)
    assert (abs(flat(found.gradient) - [-2.044527, -6.963858]) < 4 * error).all()
    assert (error < 0.12).all()


@pytest.mark.parametrize("estimator", SCORED)
@pytest.mark.thorough
def test_scores_find_the_gradient_with_masks_and_endings(estimator, key):
    found = estimator(MASKED, SOFTMAX, key=key, episodes=20_000, steps=40)
    error = flat(found.standard_error)
    assert (abs(flat(found.gradient) - masked_gradient()) <= 4 * error).all()
    assert error.max() < 0.1 * masked_gradient().max()
    runs = adm.rollout(MASKED, SOFTMAX, key=key, episodes=20_000, steps=40)
    np.testing.assert_allclose(found.value, runs.value)


def test_the_exact_gradient_of_a_table():
    found = jax.jit(ps.exact_gradient)(MASKED, SOFTMAX)
    np.testing.assert_allclose(flat(found), masked_gradient(), atol=1e-8)


def test_bias_and_variance_of_a_known_estimator(key):
    def noisy(problem, policy, *, key, episodes, steps):
        gradient = np.array([-1.044527, -6.963858]) + 2 * jax.random.normal(key, (2,))
        return ps.GradientEstimate(gradient, None, 0.0)

    found = ps.bias_and_variance(REGULATOR, LINEAR, estimator=noisy, key=key, runs=10_000)
    np.testing.assert_allclose(flat(found.exact), [-2.044527, -6.963858], atol=1e-3)
    np.testing.assert_allclose(flat(found.bias), [1, 0], atol=0.08)
    np.testing.assert_allclose(flat(found.variance), 4, rtol=0.06)
    np.testing.assert_allclose(flat(found.standard_error), 0.02, rtol=0.03)
    np.testing.assert_allclose(found.squared_error, 9, rtol=0.05)


def test_shared_noise_sharpens_a_comparison(key):
    thetas = (-0.5, 0.5), (-0.51, 0.5), (0, 1)
    policies = [ps.LinearGaussian(*theta) for theta in thetas]
    found = ps.monte_carlo_evaluation(REGULATOR, policies, key=key)
    exact = np.array([REGULATOR.exact_value(theta) for theta in thetas])
    assert (abs(found.value - exact) < 4 * found.standard_error).all()
    assert (
        abs(found.difference - np.subtract.outer(exact, exact)) <= 4 * found.difference_error
    ).all()
    assert found.difference_error[0, 1] < found.standard_error[0] / 20


@pytest.mark.parametrize(
    ("estimator", "problem", "policy", "error", "message"),
    [
        (ps.pathwise, MASKED, SOFTMAX, ValueError, "discrete action has no derivative"),
        (ps.reward_to_go, REGULATOR, lambda key, s: -s, TypeError, "needs an Agent with log_prob"),
        (ps.pathwise, REGULATOR, lambda key, s: -s, TypeError, "has no parameters"),
        (ps.reward_to_go, MASKED, np.ones((3, 2)) / 2, TypeError, "TabularSoftmax"),
        (ps.reward_to_go, MASKED, ps.TabularSoftmax([[0, 0]]), ValueError, "has 3 observations"),
        (ps.reward_to_go, MASKED, LINEAR, ValueError, "action space is Discrete"),
        (ps.pathwise, REGULATOR, ps.LinearGaussian(1e200), RuntimeError, r"inf .* not finite"),
    ],
)
def test_misuse_is_named(estimator, problem, policy, error, message, key):
    with pytest.raises(error, match=message):
        estimator(problem, policy, key=key, episodes=4000, steps=10)

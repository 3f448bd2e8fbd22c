"""A million states and ten million steps, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm

pytestmark = pytest.mark.usefixtures("float32")
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, 10),
        pytest.param({"horizon": 2}, 1.9, marks=thorough),
        pytest.param({"average": True}, 1, marks=thorough),
    ],
)
def test_the_value_of_a_million_states_is_within_its_bound(options, value):
    n = 10**6
    stay = adm.SparseMDP(np.arange(n).reshape(n, 1, 1), np.ones((n, 1, 1)), np.ones((n, 1)), 0.9)
    solution = adm.solve(stay, **options)
    assert abs(float(solution.value) - value) <= solution.error_bound < 1e-5 * value


@thorough
def test_the_total_of_a_million_states_is_within_its_bound():
    n = 10**6
    ends = np.zeros((n, 1, 1), int), np.ones((n, 1, 1)), np.full((n, 1), 0.1)
    solution = adm.solve(adm.SparseMDP(*ends, 1, terminal=np.arange(n) == 0))
    assert abs(float(solution.value) - 0.1 * (1 - 1 / n)) <= solution.error_bound < 1e-6


T, R = np.array([[[0.7, 0.3]], [[0.4, 0.6]]]), np.array([[0.1], [0.8]])


def total_over(steps, T=T, gamma=1.0):
    step = np.block([[gamma * T[:, 0], R], [np.zeros((1, 2)), np.ones((1, 1))]])
    return np.linalg.matrix_power(step, steps)[:2, 2]


@thorough
def test_ten_million_steps_keep_their_digits():
    solution = adm.evaluate(adm.DiscreteMDP(T, R, 1), [0, 0], horizon=10**7)
    assert abs(solution.U - total_over(10**7)).max() <= solution.error_bound < 20
    np.testing.assert_allclose(solution.Q[:, 0], solution.U, rtol=1e-6)


@thorough
def test_a_long_sum_that_would_stall_is_refused():
    apart = adm.DiscreteMDP(np.eye(2)[:, None], R, 1)
    with pytest.raises(RuntimeError, match="too long to add up in float32"):
        adm.evaluate(apart, [0, 0], horizon=10**7)


@thorough
def test_derivatives_over_a_long_horizon():
    def value(T, gamma, weights):
        return adm.evaluate(adm.DiscreteMDP(T, R, gamma), weights, horizon=2000).value

    slopes = jax.grad(value, (0, 1, 2))(jnp.asarray(T), 0.999, jnp.ones((2, 1)))
    h, entry = 1e-8, np.eye(4)[1].reshape(T.shape)
    by_T = total_over(2000, T + h * entry, 0.999) - total_over(2000, T - h * entry, 0.999)
    by_gamma = total_over(2000, T, 0.999 + h) - total_over(2000, T, 0.999 - h)
    assert slopes[0][0, 0, 1] == pytest.approx(by_T.mean() / (2 * h), rel=1e-3)
    assert slopes[1] == pytest.approx(by_gamma.mean() / (2 * h), rel=1e-3)
    # Scaling the policy's weights scales the rewards and the discount alike.
    expected = total_over(2000, T, 0.999).mean() + 0.999 * by_gamma.mean() / (2 * h)
    assert slopes[2].sum() == pytest.approx(expected, rel=1e-3)

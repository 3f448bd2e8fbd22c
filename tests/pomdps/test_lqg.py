"""Linear-quadratic-Gaussian control, against the moments of the closed loop."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax.models import LinearGaussianPOMDP
from admjax.pomdps import lqg
from tests.figures import assert_figure


def cart(error=0.5, gamma=0.9, **options):
    matrices = [[1, 1], [0, 0.9]], [[0.5], [1]], [[1, 0]], [[0.2, 0.1], [0.1, 0.3]], error
    return LinearGaussianPOMDP(*matrices, Rs=-1, Ra=-2, start_mean=[1, -2], gamma=gamma, **options)


def rewards(model, gains):
    """Each step's expected reward, from the second moment of the mean and the filter's error."""
    model = jax.device_get(model)
    moment, cov, paid = np.outer(model.start_mean, model.start_mean), model.start_cov, []
    for step, L in enumerate(np.asarray(gains)):
        if step or model.observes_start:
            spread = model.Os @ cov @ model.Os.T + model.observation_cov
            learned = cov @ model.Os.T @ np.linalg.solve(spread, model.Os @ cov)
            moment, cov = moment + learned, cov - learned
        paid.append(np.trace(model.Rs @ (moment + cov) + L.T @ model.Ra @ L @ moment))
        closed = model.Ts + model.Ta @ L
        moment, cov = closed @ moment @ closed.T, model.Ts @ cov @ model.Ts.T + model.noise_cov
    return np.array(paid)


def test_kayak_gain():
    solution = lqg(adm.problems.kayak(), average=True)
    assert_figure("kayak.lqg_gain", -solution.L.item())
    np.testing.assert_allclose(solution.value, -(1 + 5**0.5) / 2 - (17**0.5 - 1) / 2)


@pytest.mark.thorough
def test_a_horizon_has_the_value_that_its_agent_earns(key):
    model = cart(horizon=6, observes_start=True)
    solution = lqg(model)
    exact = rewards(model, solution.policy.agent.L) @ 0.9 ** np.arange(6)
    np.testing.assert_allclose(solution.value, exact)
    runs = adm.rollout(model, solution.policy, key=key, episodes=200)
    assert abs(runs.value.item() - exact) < 5 * runs.standard_error.item() < 0.3 * abs(exact)


@pytest.mark.thorough
def test_the_discounted_value_and_its_slope_under_vmap():
    def by_hand(error):
        gain = adm.solve(cart(error).fully_observed()).L
        return rewards(cart(error), [np.asarray(gain)] * 400) @ 0.9 ** np.arange(400)

    errors = np.array([0.5, 1e4])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda e: lqg(cart(e)).value)))(errors)
    np.testing.assert_allclose(values, [by_hand(error) for error in errors])
    rises = [by_hand(error * (1 + 1e-5)) - by_hand(error * (1 - 1e-5)) for error in errors]
    np.testing.assert_allclose(slopes, rises / (2e-5 * errors), rtol=1e-5)


def test_an_error_that_never_settles_is_reported():
    unseen = LinearGaussianPOMDP(1.1, 1, 0, 1, 1, Rs=-1, Ra=-1)
    with pytest.raises(RuntimeError, match="does not settle"):
        lqg(unseen, average=True)
    assert not lqg(unseen, average=True, throw=False).converged
    with pytest.raises(TypeError, match="needs a LinearGaussianPOMDP"):
        lqg(adm.problems.range_only_rover())


@pytest.mark.thorough
def test_endless_noise_costs_without_end_but_has_a_gain(precision):
    solution = lqg(adm.problems.kayak())
    assert solution.converged
    assert solution.value == -np.inf
    np.testing.assert_allclose(solution.L, [[-0.618034]], rtol=1e-5)
    average = lqg(cart(), average=True)
    np.testing.assert_allclose(average.value, rewards(cart(), [average.L] * 200)[-1], rtol=1e-5)

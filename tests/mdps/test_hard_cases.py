"""Models on which an iteration can look settled when it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import mdps

LAST_OF_THREE = np.arange(3) == 2


def climb(n, p):
    """A cheap action that mostly slips back, and a dear one that always advances."""
    states = np.arange(n + 1)
    successors = np.stack([np.minimum(states + 1, n), np.maximum(states - 1, 0)], 1)
    probs = np.tile([[p, 1 - p], [1, 0]], (n + 1, 1, 1))
    R = np.tile([-1.0, -2.0], (n + 1, 1))
    return adm.SparseMDP(
        successors[:, None].repeat(2, 1), probs, R, 1, start=0, terminal=states == n
    )


@pytest.mark.parametrize("form", [adm.models.to_dense, adm.models.to_sparse])
@pytest.mark.thorough
def test_a_policy_that_takes_exponentially_long(float32, form):
    model, cheap = form(climb(20, 0.1)), np.zeros(21, int)
    for solution in (
        adm.solve(model),
        mdps.modified_policy_iteration(model),
        mdps.policy_iteration(model, initial_policy=cheap),
    ):
        assert abs(solution.value + 40) <= solution.error_bound < 1e-2
    for cap in None, 10**6:
        with pytest.raises(RuntimeError, match="last too long"):
            adm.evaluate(model, cheap, max_iterations=cap)


@pytest.mark.parametrize("leak", [1e-2, 1e-3, 1e-4])
def test_a_slow_leak_into_a_class_of_lower_gain(float32, leak):
    T = [[[1 - leak, leak, 0]], [[0, 1, 0]], [[0, 0, 1]]]
    solution = adm.solve(adm.DiscreteMDP(T, [[1], [0], [1]], 1, start=0), average=True)
    np.testing.assert_allclose(solution.gains, [0, 0, 1], atol=2e-6 / leak)


def test_at_gamma_one_a_known_bound_must_meet_tol(precision):
    probs = [[[1 - 1e-4, 1e-4]], [[1, 0]]]
    model = adm.SparseMDP([[[0, 1]], [[1, 1]]], probs, [[1], [0]], 1, terminal=[False, True])
    solution = adm.solve(model, tol=0.1, throw=False)
    assert abs(solution.U[0] - 1e4) <= solution.error_bound < np.inf
    assert solution.converged == (solution.error_bound <= 0.1) == (precision == "float64")


def test_a_huge_value_elsewhere_makes_no_ties():
    model = adm.DiscreteMDP(np.eye(2)[:, None].repeat(2, 1), [[0, 0.5], [-1e12, -1e12]], 0.9)
    solution = adm.solve(model)
    assert solution.policy[0] == mdps.greedy_policy(model, solution.U)[0] == 1


def test_a_huge_value_elsewhere_hides_no_divergence(float32):
    T = np.eye(3)[[[2, 2], [2, 1], [2, 2]]]
    with pytest.raises(RuntimeError, match="from state 1 a cycle"):
        adm.solve(adm.DiscreteMDP(T, [[-1e6, -1e6], [0, 0.1], [0, 0]], 1, terminal=LAST_OF_THREE))


def line(reward):
    """Its last state absorbs, but is not declared terminal."""
    return adm.DiscreteMDP(np.eye(3)[[[1], [2], [2]]], [[1], [reward], [0]], 1, start=0)


@pytest.mark.thorough
def test_a_free_step_on_the_way_to_an_absorbing_state_has_a_derivative():
    slope = jax.grad(lambda reward: adm.solve(line(reward)).value)
    assert slope(0.0) == jax.jit(slope)(0.0) == 1


def test_a_free_loop_with_no_choice_has_no_entropy():
    assert mdps.soft_value_iteration(line(2.0)).U.tolist() == [3, 2, 0]


def test_values_near_underflow_keep_a_true_bound(float32):
    solution = adm.solve(adm.DiscreteMDP([[[1]]], [[1e-34]], 0.9))
    assert 0 < abs(float(solution.U[0]) - 1e-33) <= solution.error_bound


@pytest.mark.thorough
def test_a_horizon_honours_or_refuses_every_option():
    def value(reward, **options):
        return adm.solve(line(reward), horizon=5, **options).value

    with pytest.raises(ValueError, match="do not apply"):
        value(1.0, initial=np.ones(3))
    assert jnp.isnan(jax.grad(value)(1.0, tol=1e-30, throw=False))
    assert jax.value_and_grad(value)(1.0, max_seconds=600) == (2, 1)
    hurried = adm.solve(line(1.0), horizon=10**6, max_seconds=0.01)
    assert (hurried.converged, hurried.error_bound) == (False, np.inf)


def test_the_trace_of_an_evaluation_shows_the_policy():
    drone = adm.problems.delivery_drone()
    assert mdps.iterative_policy_evaluation(drone, [1, 1], trace=True).trace.policy.all()


@pytest.mark.thorough
def test_a_large_problem_with_no_final_reward_compiles_without_an_alarm(capfd):
    sky = adm.problems.collision_avoidance(h_max=2000, horizon=1)
    changes = adm.validation.with_metric(sky, step=sky.changed)
    assert adm.evaluate(changes, jnp.ones(sky.n_states, int)).value == pytest.approx(1)
    assert "Constant folding" not in capfd.readouterr().err

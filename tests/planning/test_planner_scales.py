"""Planners on values of any size, beside dead ends, and over long searches."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import planning as P
from tests.planning.searching import PLANNERS, STATES, backups, model, random_model

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
SCALES = 1e-12, 1, 1e12


def beside_a_pit(mdp, scale):
    """The same with its rewards scaled, and state 24 a far greater cost that nothing reaches."""
    T, R, mask = np.array(mdp.T), scale * np.array(mdp.R, float), np.array(mdp.mask)
    T[..., 23] += T[..., 24]
    T[..., 24], T[24], R[24], mask[24] = 0, np.eye(STATES)[24], -1e9 * scale, True
    return model(T, R, terminal=[22, 23], mask=mask)


def ladder(penalty, scale=1):
    """Action 0 pays 1 and goes home. Two steps of action 1 earn 5. Action 2 falls into state 3."""
    T = np.eye(4)[[[0, 1, 3], [0, 2, 3], [0, 2, 3], [3, 3, 3]]]
    R = np.array([[1, 0, penalty], [1, 0, penalty], [0, 5, penalty], [0, 0, 0]], float)
    return model(T, scale * R)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=thorough) for n in (1, 2, 3))])
def test_labeled_search_is_close_at_any_scale(seed, key):
    for scale in SCALES:
        mdp = beside_a_pit(random_model(seed), scale)
        Q = backups(mdp, 400)
        search = P.LabeledHeuristicSearch(mdp, depth=10, upper_bound=40 * scale)
        for state in range(0, 22, 3):
            plan = search.plan(key, state)
            assert plan.converged
            assert float(plan.value) == pytest.approx(Q[state].max(), abs=5e-3 * scale)
            assert Q[state, plan.action] >= Q[state].max() - 5e-3 * scale


def test_labeled_search_is_not_fooled_by_waiting_for_ever(key):
    """Waiting keeps any value, though only leaving pays."""
    T, options = (
        np.eye(2)[[[0, 1], [1, 1]]],
        {"depth": 10, "upper_bound": 10.0, "max_simulations": 99},
    )
    free, costly = (model(T, [[wait, 1], [0, 0]], 1.0, terminal=[1]) for wait in (0, -0.5))
    with pytest.raises(RuntimeError, match="circles for ever"):
        P.LabeledHeuristicSearch(free, **options).plan(key, 0)
    plan = P.LabeledHeuristicSearch(costly, **options).plan(key, 0)
    assert (plan.action, plan.value, plan.converged) == (1, 1, True)

    # The root itself may end the episode, but it may also lead to the state that waits.
    T = [[[0, 0.5, 0.5]] * 2, [[0, 1, 0], [0, 0, 1]], [[0, 0, 1]] * 2]
    later = model(T, [[0, 0], [0, 1], [0, 0]], 1.0, terminal=[2])
    for seed in range(8):
        with pytest.raises(RuntimeError, match="circles for ever"):
            P.LabeledHeuristicSearch(later, **options).plan(jax.random.key(seed), 0)


@thorough
def test_gap_search_brackets_the_optimum_at_any_scale(key):
    for scale in SCALES:
        mdp = ladder(-1e9, scale)
        best = backups(mdp, 400)[0].max()
        bounds = {"lower_bound": -1e6 * scale, "upper_bound": 90 * scale}
        search = P.GapHeuristicSearch(mdp, depth=20, simulations=30, **bounds)
        plan = search.plan(key, 0)
        assert plan.converged and plan.action == 1 and plan.error_bound < 1e-3 * best
        for found in plan, adm.replace(search, tol=0).plan(key, 0):
            assert float(found.value) <= best <= float(found.value) + float(found.error_bound)


@thorough
def test_a_false_bound_is_seen_at_any_scale(key):
    for scale in SCALES:
        mdp = beside_a_pit(random_model(0), scale)
        U = backups(mdp, 400).max(1)
        plan = PLANNERS["bound"](mdp, U, U).plan(key, 0)
        assert float(plan.value) == pytest.approx(U[0], rel=1e-5, abs=0)
        with pytest.raises(RuntimeError, match="more than upper_bound"):
            PLANNERS["bound"](mdp, U, U - scale).plan(key, 0)


def test_the_optimistic_bound_ignores_a_cycle_out_of_reach():
    for gamma, cycle in (0.999, 1e12), (1, np.inf):
        mdp = model(np.eye(3)[[[1], [1], [2]]], [[2], [0], [1e9]], gamma, terminal=[1])
        np.testing.assert_allclose(P.optimistic_bound(mdp)[:3], [2, 0, cycle], rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exploration": 5.0},
        pytest.param({"rollout_policy": adm.RandomPolicy()}, marks=thorough),
    ],
)
def test_tree_search_steers_round_a_huge_penalty(options, key):
    for penalty in -1e9, -1e30:
        U = backups(ladder(penalty), 400).max(1)
        search = P.MCTS(ladder(penalty), depth=4, simulations=2000, leaf_value=U, **options)
        plan = search.plan(key, 0)
        assert plan.action == 1
        assert float(plan.value) == pytest.approx(U[0], rel=0.05)


@thorough
def test_a_huge_penalty_that_cannot_be_avoided_later_still_counts(key):
    """Action 1 pays more, but half of its paths crash, three steps later, whatever is done."""
    T = np.zeros((STATES, 2, STATES))
    T[0, 0, 24] = T[17:, :, 24] = 1
    T[0, 1, 1:9] = T[1:9, :, 9:17] = T[9:17, :, 17:19] = 1
    R = np.zeros((STATES, 2))
    R[0], R[17] = (1, 2), -1e9
    mdp = model(T / T.sum(-1, keepdims=True), R, terminal=[24])
    options = {"leaf_value": np.zeros(STATES), "rollout_policy": adm.RandomPolicy()}
    search = P.MCTS(mdp, depth=4, simulations=2000, **options)
    assert all(search.plan(each, 0).action == 0 for each in jax.random.split(key, 8))


@thorough
@pytest.mark.parametrize("name", PLANNERS)
def test_dead_ends_are_avoided(name, key):
    """Each of six steps to the goal costs 1, and action 0 falls into a pit that costs for ever."""
    T = np.eye(8)[[*([7, s + 1] for s in range(6)), [6, 6], [7, 7]]]
    mdp, U = model(T, -np.ones((8, 2)), 1.0, terminal=[6]), np.zeros(STATES)
    U[:8] = *range(-6, 1), -np.inf
    planner = PLANNERS[name](mdp, U, U)
    if name == "rollouts":
        planner = adm.replace(planner, rollout_policy=np.ones(STATES, int))
    plan = planner.plan(key, 0)
    assert (plan.action, plan.value) == (1, -6)
    assert plan.Q[0] == -np.inf
    assert plan.standard_error is None or not np.isnan(plan.standard_error).any()
    with pytest.raises(RuntimeError, match="minus infinity"):
        planner.plan(key, 7)


@thorough
def test_a_long_tree_search_keeps_counting_and_averaging(key):
    """The state returns to itself, so its one action is taken more than 2**24 times."""
    loop = adm.SparseMDP([[[0, 0]]], [[[0.9, 0.1]]], [[[1000.0, 1001.0]]], 0.0)
    plan = P.MCTS(loop, depth=100, simulations=170_001, exploration=1.0).plan(key, 0)
    assert plan.visits[0] == 17_000_100
    assert float(plan.value) == pytest.approx(1000.1, abs=1e-3)


@thorough
def test_predictive_control_does_not_depend_on_the_size_of_the_rewards(key):
    for scale in SCALES:
        line = adm.LinearQuadratic(1, 1, -scale, -scale)
        plan = P.MPC(line, depth=2).plan(key, np.ones(1))
        np.testing.assert_allclose([plan.action[0], plan.value / scale], [-0.5, -1.5], rtol=1e-3)


def test_numbers_that_would_be_misread_are_refused(key):
    planner = PLANNERS["forward"](random_model(0), np.zeros(STATES), None)
    with pytest.raises(ValueError, match="not indices"):
        planner.plan(key, 0, available=np.arange(6))
    with pytest.raises(ValueError, match="range of int32"):
        planner.plan(key, 2**32)

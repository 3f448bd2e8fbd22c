import numpy as np
import pytest
from figures import assert_figure
from pomdp_reference import random_pomdp, tree_q, wide_pomdp
from scipy.optimize import linprog

import admjax as adm
from admjax.pomdps import maximal_belief, prune, value_iteration
from admjax.pomdps._exact import incremental_pruning
from admjax.pomdps._exact.model import ScaledModel
from admjax.pomdps._exact.pruning import LEAST_LEAD, largest_lead, minimal

P = adm.problems
SING = 1


def layers(pomdp, count):
    """The minimal sets of horizons 1 to `count`."""
    model, found = ScaledModel(pomdp, count, None), []
    for _ in range(count):
        alphas = found[-1].alphas if found else np.zeros((1, pomdp.n_states))
        found.append(
            incremental_pruning.backup(model, alphas, lambda alphas: minimal(alphas, LEAST_LEAD))
        )
    return found


def best(solution, beliefs):
    return (beliefs @ np.asarray(solution.alphas, float).T).max(-1)


def margin(alpha, others):
    """The same program as `maximal_belief`, stated afresh for SciPy."""
    n = len(alpha)
    rows = np.column_stack([others - alpha, np.ones(len(others))])
    bounds = [(0, 1)] * n + [(None, None)]
    return -linprog([0] * n + [-1], rows, 0 * rows[:, 0], [[1] * n + [0]], [1], bounds).fun


@pytest.mark.parametrize("n_states", [1, 2, 3, 6])
def test_pruning_keeps_just_the_vectors_that_lead_somewhere(n_states):
    alphas = np.random.default_rng(n_states).normal(size=(30, n_states))
    margins = [margin(alpha, np.delete(alphas, i, 0)) for i, alpha in enumerate(alphas)]
    leaders = np.flatnonzero(np.array(margins) > 0)
    for scale, shift in ((1, 0), (1e-5, 0), (1e12, 0), (1, 1e6)):
        np.testing.assert_array_equal(prune(scale * np.tile(alphas, (2, 1)) + shift), leaders)
    for i in range(3):
        others = np.delete(alphas, i, 0)
        belief, found = maximal_belief(alphas[i], others)
        assert found == pytest.approx(margins[i])
        assert found == pytest.approx(alphas[i] @ belief - (others @ belief).max())
    assert largest_lead(alphas[:9], alphas[9:]) == pytest.approx(
        max(margin(alpha, alphas[9:]) for alpha in alphas[:9])
    )
    beaten = (alphas[:, None] < alphas).all(-1).any(1)
    np.testing.assert_array_equal(prune(alphas, pointwise=True), np.flatnonzero(~beaten))


def test_a_vector_that_only_touches_is_dropped_and_a_loose_pruning_knows_its_loss():
    assert prune([[0.5, 0.5], [1, 0], [0, 1], [1, -1]]).tolist() == [1, 2]
    assert prune([[0.5 + 1e-8] * 2, [1, 0], [0, 1]]).tolist() == [0, 1, 2]
    assert prune(np.zeros((3, 2))).tolist() == [0]
    sphere = abs(np.random.default_rng(0).normal(size=(100, 3)))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    kept, loss = minimal(sphere, 0.01)
    assert len(kept) < 50
    assert 0 < largest_lead(sphere, sphere[kept]) <= loss


@pytest.mark.parametrize(
    ("figure", "pomdp", "horizons", "counted"),
    [
        ("crying_baby.horizon", P.crying_baby, (1, 2, 3, 5, 10, 30), 10),
        ("fork.horizon", P.fork, (1, 2, 3, 5, 10), 5),
        ("tiger.undiscounted", lambda: P.tiger(gamma=1), (1, 2, 3, 4, 5), 5),
        ("machine_replacement.horizon", P.machine_replacement, (1, 2, 5, 10, 15, 20), 12),
    ],
)
def test_finite_horizons_match_the_figures(figure, pomdp, horizons, counted):
    solutions = [value_iteration(pomdp(), horizon=horizon) for horizon in horizons]
    assert_figure(f"{figure}_values", [solution.value for solution in solutions])
    assert_figure(f"{figure}_vector_counts", [len(x.alphas) for x in layers(pomdp(), counted)])
    assert max(float(solution.error_bound) for solution in solutions) < 1e-7
    if figure.startswith("machine"):
        uniform = [best(solution, np.full(3, 1 / 3)) for solution in solutions]
        assert_figure(f"{figure}_values_uniform", uniform)


def test_actions_first_appear_at_the_stated_horizons():
    def first(pomdp, action):
        return 1 + [action in layer.actions for layer in layers(pomdp, 8)].index(True)

    firsts = [first(P.machine_replacement(), action) for action in range(4)]
    assert_figure("machine_replacement.first_horizon_per_action", firsts)
    firsts = [first(P.crying_baby(gamma=gamma), SING) for gamma in (0.95, 1)]
    assert_figure("crying_baby.first_singing_horizon", firsts)
    baby, hungry = layers(P.crying_baby(), 250), np.linspace(0, 1, 1001)
    assert_figure("crying_baby.singing_horizons", sum(SING in layer.actions for layer in baby))
    actions = baby[29].actions[(baby[29].alphas @ [1 - hungry, hungry]).argmax(0)]
    assert_figure("crying_baby.threshold_h30", hungry[actions == 0][0])


def test_endless_values_match_the_figures():
    baby = value_iteration(P.crying_baby())
    feed, ignore = np.asarray(baby.alphas)
    assert baby.actions.tolist() == baby.policy.actions.tolist() == [0, 2]
    assert_figure("crying_baby.optimal_value", baby.value)
    assert_figure("crying_baby.optimal_alphas", [ignore, feed])
    assert_figure("crying_baby.threshold", (feed - ignore)[0] / -np.diff(feed - ignore)[0])
    assert_figure("tiger.optimal_value_075", value_iteration(P.tiger(gamma=0.75), tol=5e-7).value)


@pytest.mark.slow
def test_slower_endless_values_match_the_figures():
    tiger = value_iteration(P.tiger())
    assert_figure("tiger.optimal_value", tiger.value)
    assert_figure("tiger.optimal_corner", best(tiger, np.array([1, 0])))
    assert_figure("fork.optimal_value", value_iteration(P.fork()).value)
    machine = P.machine_replacement(gamma=0.95)
    exact = adm.pomdps.controller_policy_iteration(machine).value
    assert value_iteration(machine).value == pytest.approx(float(exact), abs=2e-7)


@pytest.mark.parametrize("seed", range(6))
def test_the_bounds_enclose_a_search_of_every_history(seed, precision):
    pomdp = random_pomdp(seed, (3, 3, 3), gamma=[0.9, 1][seed % 2], scale=10.0 ** (2 * seed - 6))
    beliefs = np.random.default_rng(seed).dirichlet(np.ones(3), 20)
    exact = tree_q(pomdp, beliefs, 4).max(1)
    for tol in (None, 10.0 ** (2 * seed - 6)):
        solution = value_iteration(pomdp, horizon=4, tol=tol)
        shortfall = exact - best(solution, beliefs)
        assert shortfall.min() >= 0
        assert shortfall.max() <= float(solution.error_bound) <= (tol or 1e-5 * abs(exact).max())


def test_a_sparse_model_with_rewards_by_outcome_is_solved():
    pomdp = wide_pomdp()
    assert value_iteration(pomdp, horizon=2).value == pytest.approx(
        tree_q(pomdp, pomdp.start, 2).max()
    )


def test_every_early_stop_still_brackets_the_optimum(precision):
    def assert_brackets(solution, optimum):
        assert not solution.converged
        assert (
            float(solution.value) <= optimum <= float(solution.value) + float(solution.error_bound)
        )

    tiger = P.tiger()
    for count in (1, 2, 5, 20):
        assert_brackets(value_iteration(tiger, max_iterations=count, throw=False), 19.371368)
    assert_brackets(value_iteration(tiger, max_seconds=1e-9), 19.371368)
    hurried = value_iteration(P.tiger(gamma=1), horizon=5, max_seconds=1e-9)
    assert_brackets(hurried, 3.60915)
    assert hurried.policy.depth == 5
    assert value_iteration(P.crying_baby()).value == pytest.approx(-24.674935, abs=1e-4)


def test_failures_name_their_cause(monkeypatch):
    with pytest.raises(RuntimeError, match="Raise max_iterations"):
        value_iteration(P.tiger(), max_iterations=2)
    with pytest.raises(RuntimeError, match="Rounding in float64"):
        value_iteration(P.crying_baby(), tol=1e-18)
    with pytest.raises(RuntimeError, match="needs gamma < 1"):
        value_iteration(P.tiger(gamma=1))
    with pytest.raises(TypeError, match="DiscretePOMDP"):
        value_iteration(P.tiger().mdp)
    with pytest.raises(ValueError, match=r"alphas\[1, 0\] is nan"):
        prune([[0, 1], [np.nan, 0]])
    monkeypatch.setattr(incremental_pruning, "MOST_CANDIDATE_ENTRIES", 20)
    with pytest.raises(RuntimeError, match="past the limit of an exact method"):
        value_iteration(P.tiger(), horizon=5)

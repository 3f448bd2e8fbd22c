"""The searches that list outcomes, against Bellman backups in NumPy."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import planning as P
from tests.planning.searching import (
    PLANNERS,
    STATES,
    Boxed,
    backups,
    hex_world,
    model,
    random_model,
    solved_hex_world,
)

LEAVES = np.random.default_rng(0).uniform(-3, 0, STATES)


def boxed(mdp):
    return Boxed(adm.models.to_sparse(mdp))


def by_index(table):
    return jax.tree_util.Partial(_look_up, table)


def _look_up(table, state):
    return table[Boxed.index(state)]


@pytest.mark.parametrize("seed", range(4))
def test_forward_search_and_branch_and_bound_are_backups(seed, key):
    mdp = random_model(seed)
    Q, bound = backups(mdp, 3, LEAVES), P.optimistic_bound(mdp)
    forward, bounded = (PLANNERS[name](mdp, LEAVES, bound) for name in ("forward", "bound"))
    for state in range(STATES):
        full, pruned = jax.device_get((forward.plan(key, state), bounded.plan(key, state)))
        np.testing.assert_allclose(full.Q, Q[state], atol=1e-12)
        tried = np.isfinite(pruned.Q)
        np.testing.assert_allclose(pruned.Q[tried], Q[state, tried], atol=1e-12)
        assert full.action == pruned.action == Q[state].argmax()


def test_a_tree_over_pytree_states_is_the_same_backups(key):
    """At this depth the top level is taken a child at a time, and the others in blocks."""
    mdp = random_model(0)
    search = P.ForwardSearch(boxed(mdp), depth=4, leaf_value=by_index(LEAVES))
    for state in 0, 7:
        plan = search.plan(key, {"row": state // 5, "rest": [state % 5 / 4, state % 2 / 4]})
        np.testing.assert_allclose(plan.Q, backups(mdp, 4, LEAVES)[state])


@pytest.mark.thorough
def test_a_dense_model_is_searched_deep_and_differentiated(key):
    Q = solved_hex_world()[2]

    def value(p_intended):
        return (
            P.ForwardSearch(adm.problems.hex_world(p_intended=p_intended), depth=200)
            .plan(key, 8)
            .value
        )

    found, slope = jax.jit(jax.value_and_grad(value))(0.7)
    ends = [backups(hex_world(p_intended=0.7 + step), 200)[8].max() for step in (1e-6, -1e-6)]
    np.testing.assert_allclose([found, slope], [Q[8].max(), (ends[0] - ends[1]) / 2e-6], rtol=1e-6)


def test_tighter_bounds_visit_fewer_nodes(key):
    mdp, _, Q, optimistic = solved_hex_world()
    U = Q.max(1)
    bounds = np.full(STATES, np.inf), optimistic, U, Q
    plans = [PLANNERS["bound"](mdp, U, bound).plan(key, 5) for bound in bounds]
    np.testing.assert_allclose([plan.value for plan in plans], U[5])
    counts = [plan.nodes for plan in plans]
    assert counts[0] > counts[1] > counts[2] == counts[3]
    moves = (np.asarray(mdp.T) > 0).sum(1) * ~np.asarray(mdp.terminal)[:, None]
    assert counts[0] == sum(np.linalg.matrix_power(moves, level)[5].sum() for level in range(4))


def test_branch_and_bound_reports_a_false_bound_and_a_long_search(key):
    mdp, _, Q, bound = solved_hex_world()
    search = PLANNERS["bound"](mdp, Q.max(1), bound)
    with pytest.raises(RuntimeError, match="worth more than upper_bound"):
        adm.replace(search, upper_bound=np.zeros(STATES)).plan(key, 8)
    with pytest.raises(RuntimeError, match="max_nodes"):
        adm.replace(search, max_nodes=9).plan(key, 8)


@pytest.mark.parametrize(
    "seed", [None, 0, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 2))]
)
def test_heuristic_searches_stay_above_the_optimum(seed, key):
    mdp = hex_world() if seed is None else random_model(seed)
    U, bound = backups(mdp, 400).max(1), np.asarray(P.optimistic_bound(mdp))
    assert (bound >= U).all()
    plain, labeled = (PLANNERS[name](mdp, None, bound) for name in ("heuristic", "labeled"))
    for state in range(STATES):
        assert U[state] - 1e-12 <= plain.plan(key, state).value <= bound[state] + 1e-12
        plan = labeled.plan(key, state)
        assert (plan.simulations > 0) != bool(mdp.terminal[state])
        assert plan.converged and -1e-12 <= plan.value - U[state] <= 0.1


@pytest.mark.thorough
def test_labeled_search_over_pytree_states_and_its_limits(key):
    mdp = random_model(0)
    search = P.LabeledHeuristicSearch(
        boxed(mdp), depth=5, upper_bound=40, residual_tol=1e-8, max_states=22, throw=False
    )
    start = Boxed.box(np.int32(0))
    plan = search.plan(key, start)
    assert plan.converged
    np.testing.assert_allclose(plan.value, backups(mdp, 400)[0].max(), rtol=0, atol=1e-7)
    assert not adm.replace(search, max_simulations=2).plan(key, start).converged

    tabular = PLANNERS["labeled"](mdp, None, np.full(STATES, 40))
    with pytest.raises(RuntimeError, match="max_simulations"):
        adm.replace(tabular, max_simulations=2).plan(key, 0)
    with pytest.raises(RuntimeError, match="worth more than upper_bound"):
        PLANNERS["labeled"](hex_world(), None, np.zeros(STATES)).plan(key, 23)


@pytest.mark.thorough
def test_labeled_search_reports_a_full_table(key):
    search = P.LabeledHeuristicSearch(boxed(random_model(0)), depth=5, upper_bound=40, max_states=5)
    with pytest.raises(RuntimeError, match="max_states"):
        search.plan(key, Boxed.box(np.int32(0)))


def test_the_optimistic_bound_of_a_cycle_that_pays():
    for gamma, bound in (0.999, 1000), (1, np.inf):
        U = P.optimistic_bound(model([[[1]]], [[1]], gamma))
        np.testing.assert_allclose(U[:2], [bound, 0])

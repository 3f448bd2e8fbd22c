"""The solvers for teams, against brute force."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import games
from admjax.games._teams import multiagent_a_star
from admjax.problems import lost_hiker
from tests.games.teams import dec_tiger, normal_form, random_game, tree_of, tree_values

# Actions, observations and horizon.
SIZES = [
    ((2, 3), (3, 2), 2),
    ((2, 2), (2, 1), 3),
    ((2, 3, 2), (2, 1, 2), 2),
    ((3,), (2,), 2),
    ((3, 2), (2, 2), 1),
]


def earned(team, solution):
    return tree_values(team)(map(tree_of, solution.policy))[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("actions", "observations", "horizon"), SIZES)
def test_every_planner_brackets_the_optimum(actions, observations, horizon, seed, key):
    team = random_game(seed, actions, observations)
    optimum = normal_form(team, horizon)[0].max()
    exact = [
        adm.solve(team, horizon=horizon),
        games.plan_enumeration(team, horizon=horizon),
        games.plan_enumeration(team, horizon=horizon, prune=True),
    ]
    local = [
        games.joint_equilibrium_search(team, key=key, horizon=horizon),
        games.memory_bounded_search(team, key=key, horizon=horizon),
    ]
    for solution in exact + local:
        value = float(solution.value)
        assert value == pytest.approx(earned(team, solution), abs=1e-12)
        assert value - 1e-12 <= optimum <= value + float(solution.error_bound)
    assert all(solution.converged and float(solution.error_bound) < 1e-8 for solution in exact)
    if horizon <= 2:  # It keeps every subplan of one step.
        assert float(local[1].value) == pytest.approx(optimum, abs=1e-9)
    sharings = "delayed", "observations", "state"
    bounds = [games.shared_information_bound(team, horizon=horizon, sharing=s) for s in sharings]
    assert np.diff([optimum, *bounds]).min() > -1e-12


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 40))]
)
@pytest.mark.parametrize("budget", [0, 1e6])
@pytest.mark.sweep
def test_search_agrees_with_enumeration_however_weak_its_bound(seed, budget, monkeypatch):
    for name in ("_FIRST_BUDGET", "_LATER_BUDGET"):
        monkeypatch.setattr(multiagent_a_star, name, budget)
    monkeypatch.setattr(multiagent_a_star, "_BATCH", 3)
    monkeypatch.setattr(multiagent_a_star, "_PATIENCE", 10)
    for sizes in ((2, 3), (2, 2)), ((2, 2, 2), (2, 1, 2)):
        team = random_game(seed, *sizes)
        best, found = (float(f(team, horizon=3).value) for f in (games.plan_enumeration, adm.solve))
        assert found == pytest.approx(best, abs=1e-9)


def test_published_optima_of_dec_tiger(precision):
    for horizon, optimum in (3, 5.190812), (4, 4.802755), (5, 7.026451), (6, 10.381625):
        solution = adm.solve(dec_tiger(), horizon=horizon)
        bound = float(solution.error_bound)
        assert solution.value.dtype == precision
        assert float(solution.value) == pytest.approx(optimum, abs=1e-6 + bound)
        assert bound < (1e-7 if precision == "float64" else 1e-3)


@pytest.mark.parametrize("scale", [1e-12, 0.0, 1e12])
def test_the_scale_of_rewards_does_not_matter(scale):
    team = adm.replace(dec_tiger(), R=scale * np.asarray(dec_tiger().R))
    assert float(adm.solve(team, horizon=4).value) == pytest.approx(scale * 4.802755, 1e-6, 0)


def test_a_search_cut_short_keeps_a_plan_and_a_true_bound(monkeypatch):
    team, gaps = dec_tiger(), []
    for options in {"max_seconds": 0}, *({"max_iterations": n, "throw": False} for n in (1, 99)):
        solution = adm.solve(team, horizon=6, **options)
        value, gap = float(solution.value), float(solution.error_bound)
        assert not solution.converged and value - 1e-6 <= 10.381625 <= value + gap
        assert value == pytest.approx(earned(team, solution))
        gaps.append(gap)
    assert gaps[0] > gaps[1] > gaps[2]
    loose = adm.solve(team, horizon=6, tol=5)
    assert 10.381625 - float(loose.value) <= float(loose.error_bound) <= 5

    with pytest.raises(RuntimeError, match=r"reached max_iterations, with the optimum in \["):
        adm.solve(team, horizon=6, max_iterations=1)
    with pytest.raises(RuntimeError, match="cannot certify tol"):
        adm.solve(team, horizon=2, tol=1e-30)
    monkeypatch.setattr(multiagent_a_star, "_MOST_BYTES", 10**4)
    with pytest.raises(RuntimeError, match="ran out of memory"):
        adm.solve(team, horizon=6)


def test_a_long_plan_shares_its_subplans():
    team = lost_hiker(accuracy=1.0, gamma=1.0)
    solution = adm.solve(team, horizon=200)
    assert float(solution.value) == pytest.approx(100 * (-2 + 20))
    assert solution.policy[0].depth == 200 and solution.policy[0].n_nodes <= 400


@pytest.mark.thorough
def test_rollout_earns_the_value_of_a_solution(key):
    team = random_game(0, (2, 3, 2), (2, 1, 2))
    solution = adm.solve(team, horizon=3)
    runs = adm.rollout(team, solution.policy, key=key, steps=3, episodes=20_000)
    error = np.asarray(runs.value) - float(solution.value)
    assert (abs(error) < 4 * np.asarray(runs.standard_error)).all()


def test_the_optimum_is_differentiable():
    # Two steps earn -2 + gamma (20 p^2 - 10 p (1 - p) - 20 (1 - p)^2).
    slope = jax.grad(lambda p: adm.solve(lost_hiker(p), horizon=2).value)(0.8)
    assert float(slope) == pytest.approx(0.9 * (40 * 0.8 + 10 * 0.6 + 40 * 0.2))


def test_no_player_can_improve_where_the_equilibrium_search_ends(key):
    team = random_game(2, (2, 3, 2), (2, 2, 2))
    joint = list(map(tree_of, games.joint_equilibrium_search(team, key=key, horizon=2).policy))
    table = normal_form(team, 2)[0]
    at = [
        np.ravel_multi_index((a, x, y), (n,) * 3)
        for (a, (x,), (y,)), n in zip(joint, (2, 3, 2), strict=True)
    ]
    for player in range(3):
        assert table[*at[:player], :, *at[player + 1 :]].max() <= table[*at] + 1e-9


def test_the_central_planner_has_the_joint_tables():
    team = random_game(0)
    pomdp = games.centralized(team)
    assert (pomdp.actions[5], pomdp.observations[3]) == ((1, 2), (1, 1))
    T, R, O = map(np.asarray, (pomdp.T, pomdp.R, pomdp.O))
    np.testing.assert_array_equal(T[:, 5], np.asarray(team.T)[:, 1, 2])
    np.testing.assert_array_equal(R[:, 5], np.asarray(team.R)[0, :, 1, 2])
    np.testing.assert_allclose(O[5, :, 3], np.asarray(team.O)[1, 2, :, 1, 1])


@pytest.mark.thorough
def test_optimization_finds_the_best_three_node_controller(key):
    found = games.controller_gradient_ascent(lost_hiker(), key=key, nodes=3, identical=True)
    assert float(found.value) == pytest.approx(7.36 / 0.19, abs=1e-6)
    # Seeing the hiker would earn 20 a step.
    assert 0 < float(found.error_bound) < 200 - float(found.value)


@pytest.mark.thorough
@pytest.mark.parametrize("horizon", [None, 3])
def test_optimization_matches_enumeration_for_unequal_players(horizon, key, precision):
    team, options = random_game(0), {"nodes": (2, 1), "horizon": horizon}
    listed = games.controller_enumeration(team, **options)
    assert listed.iterations == 2**2 * (2**6 - 2**3) * 3  # Node 1 must be reached.
    assert games.controller_gradient_ascent(team, key=key, **options).value >= listed.value - 1e-4
    if horizon:
        assert listed.value <= adm.solve(team, horizon=3).value <= listed.value + listed.error_bound


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, _: adm.solve(t), "pass horizon=.*controller_gradient_ascent"),
        (lambda t, _: adm.solve(t, horizon=10**9), "1,000,000,000 steps is past"),
        (lambda t, _: games.plan_enumeration(t, horizon=4), "14,348,907 x 14,348,907 joint plans"),
        (lambda t, _: games.controller_enumeration(t, nodes=3), "34,012,224 joint controllers"),
        (lambda t, _: games.controller_enumeration(t, nodes=10**8), "too many joint"),
        (
            lambda t, _: games.controller_enumeration(t, nodes=(1, 2), identical=True),
            "equal numbers",
        ),
        (lambda t, k: games.controller_gradient_ascent(t, key=k, nodes=10**4), "Use fewer nodes"),
        (lambda t, _: games.controller_enumeration(dec_tiger(), nodes=1), "With gamma=1"),
        (lambda t, k: games.memory_bounded_search(t, key=k, horizon=3, keep=999), "Keep fewer"),
        (
            lambda t, _: games.shared_information_bound(t, horizon=2, sharing="states"),
            "mean 'state'",
        ),
        (lambda t, _: jax.jit(lambda t: adm.solve(t, horizon=2))(t), "outside jit and vmap"),
    ],
)
def test_refusals(call, message, key):
    with pytest.raises(ValueError, match=message):
        call(lost_hiker(), key)


def test_a_game_is_no_team():
    with pytest.raises(TypeError, match="Expected a DecPOMDP, not POMG"):
        games.multiagent_a_star(adm.problems.multicaregiver(), horizon=2)

"""No unpaid penalty, offset or other player's scale may hide a real gain."""

import itertools

import jax
import numpy as np
import pytest
from sweeps import thorough_but

import admjax as adm
from admjax import games
from admjax.pomdps import Controller
from tests.games.teams import normal_form, random_game, tree_of


def with_a_forbidden_action(game, penalty):
    """Player 0 gains a last action, which moves as its first does and costs everyone `penalty`."""
    T, R, O = map(np.asarray, (game.T, game.R, game.O))
    R = np.concatenate([R, np.full_like(R[:, :, :1], -penalty)], 2)
    T, O = np.concatenate([T, T[:, :1]], 1), np.concatenate([O, O[:1]])
    return type(game)(T, R, O, game.gamma, start=game.start)


@pytest.mark.parametrize("change", ["penalty", "scale", "offset"])
def test_solve_gives_an_equilibrium_whatever_the_scale(change, precision):
    care = adm.problems.multicaregiver()
    R, large = np.asarray(care.R), 2.0 ** (17 if precision == "float32" else 30)
    changed = {
        "penalty": with_a_forbidden_action(care, 1e12),
        "scale": adm.replace(care, R=R * np.array([1, large], R.dtype).reshape(2, 1, 1, 1)),
        "offset": adm.replace(care, R=R + 4 * large),
    }[change]
    solution = adm.solve(changed, horizon=2)
    plans = games.plan_game(care, horizon=2, prune=False)
    trees = [tree_of(plans.plan(0, index)) for index in range(27)]
    row, column = (trees.index(tree_of(plan)) for plan in solution.policy)
    A, B = normal_form(care, 2)
    assert A[row, column] >= A[:, column].max() - 1e-5 and B[row, column] >= B[row].max() - 1e-5


def test_a_penalty_does_not_pass_poor_plans_off_as_an_equilibrium(precision):
    care = with_a_forbidden_action(adm.problems.multicaregiver(), 1e12)
    plans = games.plan_game(care, horizon=1, prune=False)
    assert not plans.solution((np.eye(4)[0], np.eye(3)[0])).converged
    assert plans.solution((np.eye(4)[2], np.eye(3)[2])).converged


@pytest.mark.parametrize("seed", range(3))
def test_a_penalty_changes_no_best_joint_plan(seed, precision):
    team, key = random_game(seed), jax.random.key(0)
    best, team = normal_form(team, 2)[0].max(), with_a_forbidden_action(team, 1e12)
    for solution in (
        adm.solve(team, horizon=2),
        games.plan_enumeration(team, horizon=2),
        games.memory_bounded_search(team, key=key, horizon=2),
        games.joint_equilibrium_search(team, key=key, horizon=2, starts=20),
    ):
        assert float(solution.value) == pytest.approx(best, abs=1e-5)


def test_a_node_that_is_never_reached_adds_no_rounding():
    hiker = with_a_forbidden_action(adm.problems.lost_hiker(), 1e18)
    report = Controller([0, 1, 2], [[1, 2], [0, 0], [0, 0]])
    spare = Controller([0, 1, 2, 3], [[1, 2], [0, 0], [0, 0], [0, 0]])
    assert float(adm.evaluate(hiker, (spare, report)).value) == pytest.approx(38.7368, abs=1e-3)


@pytest.mark.thorough
def test_a_penalty_changes_no_best_controller(precision):
    hiker = adm.problems.lost_hiker()
    plain, penalised = (
        float(games.controller_enumeration(team, nodes=2).value)
        for team in (hiker, with_a_forbidden_action(hiker, 1e15))
    )
    assert penalised == pytest.approx(plain, abs=1e-4)


def pennies_among_forbidden_actions(penalty):
    """Three of each player's five actions cost `penalty`. The rest make matching pennies."""
    A = np.zeros((5, 5))
    A[:2, :2], B = [[0.75, -0.25], [-0.25, 0.25]], np.zeros((5, 5))
    B[:2, :2], A[2:], B[:, 2:] = -A[:2, :2], -penalty, -penalty
    return np.stack([A, B])


def test_lists_hold_only_equilibria_when_most_actions_are_forbidden(precision):
    game = adm.SimpleGame(pennies_among_forbidden_actions(1e18))
    assert not games.pure_equilibria(game) and games.dominant_strategy_equilibrium(game) is None
    (only,) = games.nash_equilibria(game)
    np.testing.assert_allclose(only.policy, [[1 / 3, 2 / 3, 0, 0, 0]] * 2, atol=1e-6)


@pytest.mark.thorough
def test_forbidden_actions_do_not_move_a_markov_games_answers(precision):
    R = pennies_among_forbidden_actions(1e8)
    game, plain = (adm.MarkovGame(np.ones((1, n, n, 1)), R[:, None, :n, :n], 0.5) for n in (5, 2))
    for solver in adm.solve, lambda game: games.quantal_response_equilibrium(game, precision=2.0):
        np.testing.assert_allclose(solver(game).value, solver(plain).value, atol=1e-4)


def with_a_far_state(seed, change, size):
    """A zero-sum game on states 1 to 3, whose first player has a third action, which is poor."""
    rng = np.random.default_rng(seed)
    T, A = np.zeros((4, 3, 2, 4)), np.zeros((4, 3, 2))
    T[0, ..., 0], T[1:, ..., 1:] = 1, rng.dirichlet(np.ones(3), (3, 3, 2))
    A[1:, :2], A[1:, 2] = rng.normal(size=(3, 2, 2)), -100
    if change in ("far", "trap"):
        A[0] = size
    if change == "trap":
        T[:, 2] = np.eye(4)[0]
    if change == "penalty":
        A[1:, 2] = size
    return adm.MarkovGame(T, (size if change == "unit" else 1) * np.stack([A, -A]), 0.9, start=1)


def saddle_value(game, steps):
    """Shapley's sweeps in float64, on the first two actions, where a stage has a closed form."""
    T, A, U = np.asarray(game.T, float)[:, :2], np.asarray(game.R[0], float)[:, :2], np.zeros(4)
    for _ in range(steps):
        for state, M in enumerate(A + float(game.gamma) * T @ U):
            U[state], minimax = M.min(1).max(), M.max(0).min()
            if U[state] < minimax:
                U[state] = np.linalg.det(M) / (2 * np.trace(M) - M.sum())
    return U[1]


MARKOV = {
    "solve": (adm.solve, 200),
    "horizon": (lambda game: adm.solve(game, horizon=4), 4),
    "shapley": (games.shapley_value_iteration, 200),
}
CHANGES = [("far", -1e9), ("far", 1e12), ("trap", -1e9), ("penalty", -1e9), ("unit", 1e-12)]


@pytest.mark.parametrize("name", thorough_but(MARKOV, ["solve"]))
def test_a_markov_games_value_is_accurate_beside_values_of_any_size(name, float32):
    solver, steps = MARKOV[name]
    for seed, (change, size) in itertools.product(range(3), CHANGES):
        game = with_a_far_state(seed, change, size)
        unit = size if change == "unit" else 1
        expected = pytest.approx(saddle_value(game, steps) / unit, abs=1e-3)
        assert float(solver(game).value[0]) / unit == expected, (seed, change)


@pytest.mark.thorough
def test_responses_ignore_a_penalty_that_only_the_old_policy_paid(float32):
    def replies(game):
        best = games.best_response(game, (None, None), player=0)
        return best.value, games.quantal_response_equilibrium(game, precision=3.0).value

    for seed, (change, size) in itertools.product(range(3), CHANGES[:4]):
        plain = replies(with_a_far_state(seed, None, 0))
        np.testing.assert_allclose(replies(with_a_far_state(seed, change, size)), plain, atol=1e-3)


@pytest.mark.thorough
def test_a_far_penalty_passes_no_poor_policy_as_an_equilibrium(float32):
    game = with_a_far_state(0, "far", -1e9)
    rounds = games.iterated_best_response(game, iterations=6, trace=True).trace
    plain = games.iterated_best_response(with_a_far_state(0, None, 0), iterations=6, trace=True)
    assert rounds.converged.tolist() == (plain.trace.regret < 1e-4).tolist()
    assert not rounds.converged.all()


@pytest.mark.parametrize("crash", [1e3, 1e9, 1e15])
def test_a_huge_crash_leaves_the_best_correlated_equilibrium(crash, float32):
    # In this game of chicken, a rare crash holds both players to the polite action.
    A = np.array([[6, 2], [7, -crash]])
    share = 1 / (2 + crash)
    found = games.correlated_equilibrium(adm.SimpleGame((A, A.T)))
    assert float(found.value.sum()) == pytest.approx((12 + 18 * share) / (1 + 2 * share), rel=1e-6)


@pytest.mark.thorough
def test_pivoting_and_supports_pass_over_forbidden_actions(float32):
    game = adm.SimpleGame(pennies_among_forbidden_actions(1e18))
    for found in games.lemke_howson(game), *games.support_enumeration(game):
        np.testing.assert_allclose(found.policy, [[1 / 3, 2 / 3, 0, 0, 0]] * 2, atol=1e-6)


@pytest.mark.thorough
def test_a_forbidden_action_does_not_narrow_the_fit_of_a_precision(float32):
    A = np.array([[1, 1], [0, 0], [-1e9, -1e9]])
    game, seen = adm.SimpleGame((A, np.zeros((3, 2)))), ([0] * 9 + [1], [0, 1])
    precision = games.fit_hierarchical_softmax(game, seen, max_level=1).precision
    assert float(precision) == pytest.approx(np.log(9), rel=1e-2)


def test_a_teams_bound_leaves_out_a_penalty_that_is_not_paid(float32):
    best = adm.solve(with_a_forbidden_action(adm.problems.lost_hiker(), 1e9), horizon=2, tol=1e-3)
    assert float(best.value) == pytest.approx(7.36, abs=1e-3) and best.error_bound <= 1e-3


@pytest.mark.thorough
def test_a_penalty_does_not_stall_a_teams_ascent(float32):
    hiker, key = adm.problems.lost_hiker(), jax.random.key(0)
    values = [
        float(games.controller_gradient_ascent(team, nodes=1, key=key, starts=8).value)
        for team in (with_a_forbidden_action(hiker, 1e3), with_a_forbidden_action(hiker, 1e12))
    ]
    best = float(games.controller_enumeration(hiker, nodes=1).value)
    assert values == pytest.approx([best, best], abs=1e-2)


@pytest.mark.thorough
def test_regret_matching_keeps_counting_after_many_steps(float32):
    game, key = adm.problems.rock_paper_scissors(), jax.random.key(0)
    agents = games.RegretMatching(game), games.RegretMatching(game)
    memory = adm.learn(game, agents, key=key, steps=1).memory
    # As after 1e8 steps, when float32 spaces the totals 4 apart.
    late = jax.tree.map(lambda leaf: leaf + 2.0**25 * (leaf == abs(leaf)).all(), memory)
    after = adm.learn(game, agents, key=key, steps=20_000, memory=late).memory
    added = np.asarray(after[0].own.played, float) - np.asarray(late[0].own.played, float)
    assert added.sum() == pytest.approx(20_000, rel=0.05)


def test_rewards_that_differ_by_rounding_tie_for_the_first_action():
    rewards = np.array([1, 1 + 1e-12])
    R = rewards[:, None] + rewards[None] - 1
    reply = games.best_response(adm.SimpleGame((R, R)), (None, 0), player=0)
    assert reply.policy[0].tolist() == [1, 0]
    team = adm.DecPOMDP(T=np.ones((1, 2, 2, 1)), O=np.ones((2, 2, 1, 1, 1)), R=R[None], gamma=0.9)
    best, key = adm.solve(team, horizon=10), jax.random.key(0)
    assert best.value + best.error_bound >= R.max() * (1 - 0.9**10) / 0.1
    for plan in (
        *best.policy,
        *games.plan_enumeration(team, horizon=2).policy,
        *games.memory_bounded_search(team, key=key, horizon=10).policy,
        *games.plan_equilibrium(team, horizon=10).policy,
        games.plan_response(team, best.policy, player=0).policy,
    ):
        assert not np.asarray(plan.actions).any()


def test_an_offset_makes_no_tie_of_a_best_response():
    R = 1e12 + np.array([[0.0, 0.0], [1.0, 1.0]])
    reply = games.best_response(adm.SimpleGame((R, R)), (None, 0), player=0)
    assert reply.policy[0].tolist() == [0, 1]

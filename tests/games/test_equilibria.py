"""Solvers of simple and Markov games, against regrets worked out in NumPy."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import games, problems

KEY = jax.random.key(0)
LAKE = problems.lake()
SADDLE = np.array([[-2.0, -1, 0], [1, 0, -1], [-2, 1, 1]])
thorough = pytest.mark.thorough


def averaged(table, policy, keep):
    """Average the leading axes, one for each player, over all players but one."""
    for player in reversed(range(len(policy))):
        if player != keep:
            table = np.tensordot(table, policy[player], (player, 0))
    return table


def regret(R, policy):
    policy = [np.asarray(own, float) for own in policy]
    assert all(own.min() >= 0 and abs(own.sum() - 1) < 1e-6 for own in policy)
    earned = [averaged(own, policy, player) for player, own in enumerate(np.asarray(R, float))]
    return max((Q.max() - Q) @ own for Q, own in zip(earned, policy, strict=True))


def markov_values(game, policy, horizon=None):
    """Each player's values, and those of its best response, by plain backups."""
    T, R, gamma = (np.asarray(table, float) for table in (game.T, game.R, game.gamma))
    tables = [np.asarray(getattr(own, "table", own), float) for own in policy]
    U, best = np.zeros((2, *R.shape[:2]))
    for step in reversed(range(horizon or 330)):
        now = [table[step] if horizon else table for table in tables]
        stages, best_stages = (R + gamma * np.moveaxis(T @ V.T, -1, 0) for V in (U, best))
        for i, s in np.ndindex(U.shape):
            rows = [table[s] for table in now]
            U[i, s] = averaged(stages[i, s], rows, None)
            best[i, s] = averaged(best_stages[i, s], rows, i).max()
    return U, best


def samples(shape, count, seed=0):
    """Generic games, and degenerate ones in which the players' interests clash."""
    rng = np.random.default_rng(seed)
    ties = rng.integers(0, 3, (count, *shape)) * 1.0
    return [*rng.normal(size=(count, *shape)), *(len(ties[0]) * ties - ties.sum(1, keepdims=True))]


def random_markov(seed, counts=(2, 2), zero_sum=False):
    rng = np.random.default_rng(seed)
    R = rng.normal(size=(len(counts), 3, *counts))
    T = rng.dirichlet(np.full(3, 0.3), (3, *counts))
    return adm.MarkovGame(T, R - zero_sum * R.mean(0), 0.9)


@pytest.mark.parametrize("scale, offset", [(1, 0), (1e-12, 0), (1e12, 0), (1, -1e6)])
def test_every_zero_sum_solver_finds_the_saddle_point(scale, offset):
    game = adm.SimpleGame((scale * SADDLE + offset, -scale * SADDLE))
    for solution in (
        adm.solve(game),
        games.minimax(game),
        games.nash_program(game, key=KEY),
        *games.nash_equilibria(game),
        *games.support_enumeration(game),
        *(games.lemke_howson(game, label=label) for label in range(6)),
    ):
        np.testing.assert_allclose(solution.policy, [[0, 0.6, 0.4], [0.4, 0, 0.6]], atol=1e-8)
        assert solution.value[1] == pytest.approx(0.2 * scale, rel=1e-7, abs=0)
        assert solution.converged and solution.regret <= 1e-8 * scale


@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 3),
        (3, 2, 2, 2),
        *(
            pytest.param(shape, marks=thorough)
            for shape in [(1, 4), (2, 1, 3), (2, 70, 66), (3, 4, 1, 3), (5, 2, 3, 2, 2, 2)]
        ),
    ],
    ids=str,
)
def test_solve_gives_an_equilibrium_at_any_scale(shape):
    for index, R in enumerate(samples(shape, 20)):
        scales = 1e6 ** ((index + np.arange(len(R))) % 3 - 1)
        solution = adm.solve(adm.SimpleGame((R.T * scales).T))
        assert regret(R, solution.policy) < 1e-7


@thorough
@pytest.mark.parametrize(
    "shape", [(2, 3, 3), pytest.param((2, 70, 70), marks=pytest.mark.slow), (3, 2, 3, 2)], ids=str
)
def test_float32_copes_with_payoffs_of_very_different_sizes(shape, float32):
    for R in np.random.default_rng(0).standard_cauchy((12, *shape)).astype(np.float32) ** 2:
        solution = adm.solve(adm.SimpleGame(R))
        assert regret(R, solution.policy) < 1e-4 * abs(np.asarray(solution.value)).max()


def test_a_huge_penalty_hides_no_gain_under_vmap():
    R = np.array(samples((2, 3, 3), 20))
    R[::2, 0, 2] = R[::2, 1, :, 2] = -1e15
    solutions = jax.jit(jax.vmap(lambda R: adm.solve(adm.SimpleGame(R))))(R)
    for payoffs, *policy in zip(R, *map(np.asarray, solutions.policy), strict=True):
        assert regret(payoffs, policy) < 1e-9


def test_lists_hold_every_end_of_a_path_and_agree_in_generic_games():
    for index, R in enumerate(samples((2, 3, 3), 15)):
        game = adm.SimpleGame(R)
        listed = [np.hstack(each.policy) for each in games.nash_equilibria(game)]
        assert all(regret(R, np.split(row, 2)) < 1e-12 for row in listed)
        by_support = [np.hstack(each.policy) for each in games.support_enumeration(game)]
        ends = [np.hstack(games.lemke_howson(game, label=k).policy) for k in range(6)]
        assert all(abs(row - listed).max(1).min() < 1e-9 for row in by_support + ends)
        if index < 15:
            assert len(listed) == len(by_support) and len(listed) % 2 == 1
        rounded = games.nash_equilibria(adm.SimpleGame(np.pi * R + 0.1))
        np.testing.assert_allclose([np.hstack(each.policy) for each in rounded], listed, atol=1e-9)


def test_dominant_strategies():
    assert games.dominant_strategy_equilibrium(problems.prisoners_dilemma()).regret == 0
    for make in (problems.rock_paper_scissors, problems.travelers_dilemma, problems.intersection):
        assert games.dominant_strategy_equilibrium(make()) is None


def test_no_swap_pays_in_a_correlated_equilibrium_and_each_objective_wins_its_own_measure():
    measures = {"utilitarian": sum, "egalitarian": min, "plutocratic": max}
    for R in samples((3, 2, 3, 2), 2):
        game = adm.SimpleGame(1e-9 * R)
        found = {name: games.correlated_equilibrium(game, objective=name) for name in measures}
        values = [1e9 * np.asarray(each.value) for each in found.values()]
        for value, (name, measure) in zip(values, measures.items(), strict=True):
            assert measure(value) >= max(map(measure, values)) - 1e-9
            for player, own in enumerate(R):
                paid, told = (
                    np.moveaxis(table, player, 0).reshape(own.shape[player], -1)
                    for table in (own, np.asarray(found[name].distribution))
                )
                swapped = told @ paid.T
                assert np.all(swapped.max(1) <= swapped.diagonal() + 1e-9)


def test_equilibria_move_with_the_payoffs():
    def outcome(stake):
        A = jnp.array([[1.0, -1], [-1, 1]])
        solution = adm.solve(adm.SimpleGame((A, -A.at[0, 0].set(stake))))
        return jnp.stack([solution.policy[0][0], solution.value[1]])

    # The first player's chance is 2 / (3 + stake), and the second earns twice that, less 1.
    np.testing.assert_allclose(jax.jit(jax.jacrev(outcome))(2.0), [-2 / 25, -4 / 25])


def test_quantal_responses_are_fixed_points_with_true_derivatives():
    def policy(R, precision):
        solution = games.quantal_response_equilibrium(adm.SimpleGame(R), precision=precision)
        return jnp.stack(solution.policy)

    moved = jax.jit(lambda at, way: jax.jvp(policy, at, way))
    way = np.random.default_rng(1).normal(size=(2, 2, 2))
    for R in [*samples((2, 2, 2), 3), np.asarray(problems.intersection().R)]:
        for precision in (0.0, 0.1, 5.0, 300.0):
            (x, y), slope = jax.device_get(moved((R, precision), (way, 1.0)))
            for own, Q in ((x, R[0] @ y), (y, x @ R[1])):
                odds = np.exp(precision * (Q - Q.max()))
                np.testing.assert_allclose(own, odds / odds.sum(), atol=1e-9)
            if precision == 0.1:
                up, down = (moved((R + h * way, 0.1 + h), (way, 1.0))[0] for h in (1e-6, -1e-6))
                np.testing.assert_allclose(slope, np.subtract(up, down) / 2e-6, atol=1e-6)


@thorough
def test_the_fit_recovers_the_precision_and_level_behind_the_data():
    game = problems.travelers_dilemma()
    truth = games.hierarchical_softmax(game, precision=0.3, level=2)
    shares = np.asarray(truth.policy[0])
    actions = np.repeat(np.arange(99), np.round(1e5 * shares).astype(int))
    fit = games.fit_hierarchical_softmax(game, (actions, actions), max_level=4)
    assert fit.level == 2 and fit.precision == pytest.approx(0.3, abs=2e-3)
    assert fit.log_likelihood == pytest.approx(2 * np.log(np.asarray(fit.policy[0]))[actions].sum())


def test_regret_matching_approaches_the_saddle_point():
    game = adm.SimpleGame((SADDLE, -SADDLE))
    result = games.self_play(game, games.RegretMatching(game), key=KEY, steps=40_000)
    assert result.regret == pytest.approx(regret(game.R, result.policy))
    assert result.regret < 3 * (3 / 40_000) ** 0.5 * 2 and not result.converged


def test_nash_q_learning_learns_a_repeated_games_values():
    game = problems.prisoners_dilemma(gamma=0.5)
    result = adm.learn(game, (games.NashQLearning(epsilon=1),) * 2, key=KEY, steps=4000)
    np.testing.assert_allclose(result.memory[1].own.Q[0, 0], np.asarray(game.R) - 3, atol=1e-6)


@pytest.mark.parametrize("counts", [(2, 2), pytest.param((2, 3, 2), marks=thorough)], ids=str)
def test_markov_equilibria_cannot_be_exploited(counts):
    for seed in range(4):
        game = random_markov(seed, counts, zero_sum=seed % 2)
        for scale, offset in ((1e-9, 0), (1, 1e9)):
            solution = adm.solve(adm.replace(game, R=scale * np.asarray(game.R) + offset))
            U, best = markov_values(game, solution.policy)
            assert (best - U).max() < 1e-5
            np.testing.assert_allclose((np.asarray(solution.U) - 10 * offset) / scale, U, atol=1e-4)


def test_shapley_agrees_with_the_path_and_evaluation_with_plain_backups():
    game = random_markov(1, zero_sum=True)
    np.testing.assert_allclose(games.shapley_value_iteration(game).U, adm.solve(game).U, atol=1e-7)
    rough = games.shapley_value_iteration(game, max_iterations=1, throw=False)
    U, best = markov_values(game, rough.policy)
    assert not rough.converged and rough.regret == pytest.approx((best - U).max())
    np.testing.assert_allclose(np.max(np.asarray(rough.Q), -1), best)


def test_a_horizon_is_solved_backwards():
    game = adm.replace(random_markov(3, zero_sum=True), gamma=1.0, horizon=4)
    solution = adm.solve(game)
    U, best = markov_values(game, solution.policy, 4)
    np.testing.assert_allclose([U, best], [solution.U] * 2, atol=1e-12)
    unfair = (solution.policy[0], adm.TimedPolicy(np.full((4, 3, 2), 0.5)))
    U, best = markov_values(game, unfair, 4)
    assert adm.evaluate(game, unfair).regret == pytest.approx((best - U).max())


@thorough
@pytest.mark.parametrize(
    "solver",
    [
        adm.solve,
        functools.partial(adm.solve, horizon=3),
        games.shapley_value_iteration,
        functools.partial(games.quantal_response_equilibrium, precision=2.0),
    ],
)
def test_markov_derivatives_match_finite_differences(solver):
    game, way = random_markov(1, zero_sum=True), np.asarray(random_markov(2, zero_sum=True).R)

    def outcome(h):
        solution = solver(adm.replace(game, R=game.R + h * way, gamma=0.9 + h))
        return jnp.hstack([solution.value, *map(jnp.ravel, jax.tree.leaves(solution.policy))])

    difference = (outcome(1e-4) - outcome(-1e-4)) / 2e-4
    np.testing.assert_allclose(jax.jacrev(outcome)(0.0), difference, rtol=1e-3, atol=1e-3)


@thorough
def test_a_degenerate_saddle_points_value_has_a_derivative():
    def value(level):
        A = level + np.array([[[1.0, -1], [1, -1]], [[0, 0], [0, 0]], [[1, -1], [-1, 1]]])
        return games.shapley_value_iteration(adm.replace(LAKE, R=jnp.stack([A, -A]))).value[0]

    assert jax.grad(value)(0.0) == pytest.approx(10)


@thorough
def test_predator_prey_has_an_equilibrium(precision):
    solution = adm.solve(problems.predator_prey())
    assert solution.regret < (1e-7 if precision == "float64" else 1e-2)


@thorough
def test_float32_markov_games_are_solved_plain_traced_and_differentiated(float32):
    def value(gamma):
        return adm.solve(problems.lake(gamma=gamma)).value[0]

    assert value(0.9) == pytest.approx(36.102941, rel=1e-5)
    assert jax.jit(lambda: adm.solve(problems.lake()).regret)() < 1e-4
    assert jax.grad(value)(0.9) == pytest.approx(349.675606, rel=1e-4)


def test_falling_short_is_an_error_unless_it_is_allowed():
    with pytest.raises(RuntimeError, match=r"No equilibrium was reached.*regret of"):
        adm.solve(random_markov(1, zero_sum=True), max_iterations=1)
    hands = problems.rock_paper_scissors()
    assert not games.lemke_howson(hands, max_iterations=1, throw=False).converged
    spoilt = eqx.tree_at(lambda game: game.R, hands, np.full((2, 3, 3), np.nan))
    with pytest.raises(RuntimeError, match="not valid"):
        adm.solve(spoilt)
    assert not adm.check(spoilt).ok and adm.check(LAKE).ok


def test_iterations_are_the_fewest_that_the_cap_may_allow():
    hands, markov = problems.rock_paper_scissors(), random_markov(1, zero_sum=True)
    for solver in (
        functools.partial(games.lemke_howson, hands),
        functools.partial(games.nash_equilibrium, markov),
        functools.partial(games.shapley_value_iteration, markov),
    ):
        steps = int(solver().iterations)
        assert solver(max_iterations=steps).iterations == steps > 1
        assert solver(max_iterations=steps - 1, throw=False).iterations == steps - 1
    assert adm.solve(hands).iterations == games.lemke_howson(hands).iterations
    assert adm.solve(problems.intersection()).iterations == 0


def test_responses_report_a_game_that_is_not_valid():
    hands = problems.rock_paper_scissors()
    spoilt = eqx.tree_at(lambda game: game.R, hands, np.full((2, 3, 3), np.nan))
    for respond in (
        functools.partial(games.best_response, spoilt, (None, None), player=0),
        functools.partial(games.hierarchical_softmax, spoilt, precision=1.0, level=1),
        functools.partial(games.iterated_best_response, spoilt, iterations=7, trace=True),
    ):
        assert not respond(throw=False).converged
        with pytest.raises(RuntimeError, match="not valid"):
            respond()


def test_enumerations_that_cannot_fit_are_refused_with_their_size():
    travelers, hunt = problems.travelers_dilemma(), problems.predator_prey()
    for call, size in [
        (lambda: games.nash_equilibria(travelers), r"99 x 99 .* \d\.\d\de\+\d\d vertices"),
        (lambda: games.support_enumeration(travelers), r"2\.28e\+58 pairs"),
        (lambda: games.pure_equilibria(hunt), r"1\.28e\+224 deterministic"),
        (lambda: games.nash_program(hunt, key=KEY), "2,016 variables"),
    ]:
        with pytest.raises(ValueError, match=size):
            call()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: adm.SimpleGame(SADDLE), r"pass \(A, -A\)"),
        (lambda: adm.SimpleGame((SADDLE, SADDLE + np.inf)), r"player 1 at actions \(0, 0\) is inf"),
        (lambda: adm.replace(LAKE, T=2 * np.asarray(LAKE.T)), "'low'.*'light', 'light'.* sum to 2"),
        (lambda: adm.replace(LAKE, R=np.zeros((2, 3, 2))), r"R must have shape \(2, 3, 2, 2\)"),
        (lambda: adm.solve(problems.lake(gamma=1)), "needs a horizon"),
        (lambda: adm.solve(problems.intersection(), horizon=3), "one round"),
        (lambda: adm.evaluate(LAKE, (None, [0, 2, 0])), "Player 1: The action 2 is outside"),
        (lambda: games.best_response(LAKE, (None, None), player=2), "from 0 to 1"),
        (lambda: games.minimax(problems.intersection()), "ranges from -20 to 3"),
        (lambda: games.nash_equilibria(adm.SimpleGame(np.zeros((3, 2, 2, 2)))), "for 2 players"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_quantal_response_is_found_at_the_point_where_its_branch_splits():
    # Going gains 4 - 8 p, so at this precision the response to p = 1/2 has a slope of exactly -1.
    found = games.quantal_response_equilibrium(problems.intersection(crash=-4.0), precision=0.5)
    np.testing.assert_allclose(found.policy, 0.5)

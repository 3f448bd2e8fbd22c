"""Joint plans and controllers in games with a hidden state, against brute force."""

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.optimize

import admjax as adm
from admjax import games
from admjax.games._plans import dynamic_programming, host_game
from admjax.pomdps import ConditionalPlan, Controller
from admjax.pomdps._controllers import chains
from tests.games.teams import normal_form, random_game, tree_of, tree_values, trees

THREE = (2, 3, 2), (2, 1, 2)


def random_controllers(game, nodes):
    rng, sizes = (
        np.random.default_rng(0),
        zip(nodes, game.n_actions, game.n_observations, strict=True),
    )
    return [
        Controller(rng.dirichlet(np.ones(a), x), rng.dirichlet(np.ones(x), (x, a, o)))
        for x, a, o in sizes
    ]


def zero_sum(seed, **sizes):
    game = random_game(seed, team=False, **sizes)
    return adm.replace(game, R=np.asarray(game.R)[:1] * np.array([1, -1]).reshape(2, 1, 1, 1))


@pytest.mark.parametrize("sizes", [((2, 3), (3, 2)), THREE])
def test_the_game_of_plans_is_in_row_major_order(sizes):
    game = random_game(1, *sizes, team=False)
    plans = games.plan_game(game, horizon=2, prune=False)
    np.testing.assert_allclose(plans.game.R, normal_form(game, 2), atol=1e-12)
    assert [tree_of(plans.plan(0, i)) for i in range(8)] == trees(2, sizes[1][0], 2)[:8]


@pytest.mark.parametrize("seed", range(4))
def test_pruning_keeps_every_pure_equilibrium(seed):
    def equilibria(prune):
        plans = games.plan_game(game, horizon=2, prune=prune)
        R = np.asarray(plans.game.R)
        stable = np.all([own >= own.max(i, keepdims=True) - 1e-9 for i, own in enumerate(R)], 0)
        found = {
            tuple(tree_of(plans.plan(*x)) for x in enumerate(at)) for at in np.argwhere(stable)
        }
        return found, R.size

    game = random_game(seed, *THREE, states=2, team=False)
    # An action that costs player 1 a lot gives the pruning something to drop.
    R = np.array(game.R)
    R[1, :, :, 2] -= 8
    game = adm.replace(game, R=R)
    (pruned, few), (full, many) = equilibria(True), equilibria(False)
    assert pruned == full and few < many


@pytest.mark.parametrize("seed", range(3))
def test_pruning_agrees_with_a_program_for_each_plan(seed):
    vectors = np.random.default_rng(seed).integers(-6, 7, (25, 3)).astype(float)

    def margin(vector):
        gaps = np.column_stack([vectors - vector[None], np.ones(25)])
        bounds = [(0, 1)] * 3 + [(None, None)]
        return -scipy.optimize.linprog(
            [0, 0, 0, -1], gaps, np.zeros(25), [[1, 1, 1, 0]], 1, bounds
        ).fun

    expected = [margin(vector) > -1e-9 for vector in vectors]
    assert dynamic_programming._undominated(vectors, 1e-9).tolist() == expected


def test_evaluation_and_responses_for_three_players():
    game = random_game(0, *THREE, team=False)
    plans, table, at = (
        games.plan_game(game, horizon=2, prune=False),
        normal_form(game, 2),
        [3, 5, 2],
    )
    policy = [plans.plan(*each) for each in enumerate(at)]
    result = adm.evaluate(game, policy)
    assert abs(result.value - table[:, *at]).max() <= result.error_bound < 1e-11
    for player in range(3):
        best = games.plan_response(game, policy, player=player)
        options = table[player, *at[:player], :, *at[player + 1 :]]
        assert tree_of(best.policy) == tree_of(plans.plan(player, options.argmax()))
        assert float(best.regret) == pytest.approx(options.max() - options[at[player]])


def test_a_mixture_of_plans_is_a_controller_with_the_same_value_and_regret():
    game, rng = random_game(0, team=False), np.random.default_rng(0)
    x, y = rng.dirichlet(np.ones(16)), rng.dirichlet(np.ones(27))
    (A, B), mixed = (
        normal_form(game, 2),
        games.plan_game(game, horizon=2, prune=False).solution((x, y)),
    )
    gains = (A @ y).max() - x @ A @ y, (x @ B).max() - x @ B @ y
    for value in mixed.value, adm.evaluate(game, mixed.policy, horizon=2).value:
        np.testing.assert_allclose(value, [x @ A @ y, x @ B @ y])
    regrets = [games.plan_response(game, mixed.policy, player=i, horizon=2).regret for i in (0, 1)]
    np.testing.assert_allclose([*regrets, mixed.regret], [*gains, max(gains)])
    assert not mixed.converged


@pytest.mark.parametrize("direct", [256, 0])
def test_controller_values_and_derivatives_solve_the_linear_system(direct, monkeypatch):
    monkeypatch.setattr(chains, "_MOST_DIRECT_JOINT", direct)
    monkeypatch.setattr(chains, "_BATCH_NUMBERS", 2**13 * direct)
    # Each way has its own shapes, so that neither meets the other's compiled program.
    game = random_game(0, team=False, states=3 if direct else 2)
    one, two = policy = random_controllers(game, (2, 3))
    tables = one.actions, two.actions, game.T, game.O, one.successors, two.successors
    P = np.einsum("xa,yb,sabt,abtop,xaou,ybpv->xysuvt", *tables).reshape(6 * game.n_states, -1)
    R = np.einsum("xa,yb,isab->xysi", *tables[:2], game.R).reshape(len(P), 2)
    inverse = np.linalg.inv(np.eye(len(P)) - 0.9 * P)

    def value(gamma):
        result = adm.evaluate(adm.replace(game, gamma=gamma), policy)
        return result.value[1], result

    slope, result = jax.device_get(jax.jit(jax.grad(value, has_aux=True))(0.9))
    assert abs(result.U.reshape(2, -1).T - inverse @ R).max() <= result.error_bound < 1e-10
    expected = np.asarray(game.start) @ (inverse @ P @ inverse @ R)[: game.n_states, 1]
    assert slope == pytest.approx(expected, 1e-6)


def test_none_stands_for_uniform_play():
    care = adm.problems.multicaregiver()
    found = games.policy_evaluation(care, (None, None), horizon=2)
    np.testing.assert_allclose(found.value, normal_form(care, 2).mean((1, 2)))


def test_a_table_acts_on_the_last_observation():
    hiker, table = adm.problems.lost_hiker(), [0, 2]
    tree = 0, (0, (0,), (2,)), (2, (0,), (2,))
    value = adm.evaluate(hiker, (table, table), horizon=3).value
    assert float(value) == pytest.approx(tree_values(hiker)((tree, tree))[0])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("build", [zero_sum, lambda seed: random_game(seed, team=False)])
def test_solve_gives_an_equilibrium_of_the_whole_game(build, seed):
    game = build(seed)
    solution, table = adm.solve(game, horizon=2), normal_form(game, 2)

    def chance(policy, tree, node=0):
        if isinstance(policy, ConditionalPlan):
            return tree_of(policy) == tree
        psi, eta = np.asarray(policy.actions), np.asarray(policy.successors)
        later = [eta[node, tree[0], o] @ psi[:, action] for o, (action,) in enumerate(tree[1:])]
        return psi[node, tree[0]] * np.prod(later)

    sizes = zip(solution.policy, game.n_actions, game.n_observations, strict=True)
    x, y = (np.array([chance(p, tree) for tree in trees(a, o, 2)], float) for p, a, o in sizes)
    np.testing.assert_allclose(solution.value, x @ table @ y, atol=1e-12)
    np.testing.assert_allclose(
        solution.value, [(table[0] @ y).max(), (x @ table[1]).max()], atol=1e-8
    )
    assert solution.converged and float(solution.regret) < 1e-8


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep
def test_deeper_and_wider_equilibria_have_no_regret(seed, precision):
    for game, horizon in (zero_sum(seed), 3), (random_game(seed, *THREE, team=False), 2):
        policy = adm.solve(game, horizon=horizon).policy
        for player in range(game.n_players):
            assert games.plan_response(game, policy, player=player, horizon=horizon).regret < 1e-4


def test_an_answer_that_is_no_equilibrium_says_so():
    care = adm.problems.multicaregiver()
    with pytest.raises(RuntimeError, match="least regret found is"):
        adm.solve(care, horizon=2, max_iterations=1)
    early, table = adm.solve(care, horizon=2, max_seconds=0), normal_form(care, 2)
    assert not early.converged and early.iterations == 1
    assert float(early.regret) == pytest.approx(table[1, 0].max() - table[1, 0, 0])


def test_running_out_of_room_keeps_the_best_answer_so_far(monkeypatch):
    monkeypatch.setattr(host_game, "MOST_NUMBERS", 200)
    with pytest.raises(ValueError, match="past the limit of 200"):
        adm.solve(zero_sum(0), horizon=3)
    early = adm.solve(zero_sum(0), horizon=3, throw=False)
    assert not early.converged and 0 < float(early.regret) < np.inf


def test_policies_that_do_not_fit_are_refused():
    hiker, stay = adm.problems.lost_hiker(), Controller([0], [[0, 0]])
    short = ConditionalPlan([0], [[-1, -1]])
    for policy, options, message in (
        ((stay,), {}, "tuple of 2 policies"),
        ((stay, Controller([3], [[0, 0]])), {}, "Player 1 has 3 actions and 2 observations"),
        ((Controller([0], [[0]]), stay), {}, "Player 0 has 3 actions and 2 observations"),
        ((stay, short), {"horizon": 2}, "covers 1 steps, but the horizon is 2"),
    ):
        with pytest.raises(ValueError, match=message):
            adm.evaluate(hiker, policy, **options)
    with pytest.raises(TypeError, match="FunctionPolicy has no exact value"):
        adm.evaluate(hiker, (stay, lambda key, seen: 0))


def test_faults_that_only_the_device_sees_are_reported():
    hiker = adm.problems.lost_hiker()
    whole, ragged = (ConditionalPlan([0] * 3, [[1, x], [-1, -1], [-1, -1]]) for x in (2, -1))
    broken = eqx.tree_at(lambda team: team.O, hiker, jax.device_put(2 * np.asarray(hiker.O)))
    for team, plan in (hiker, ragged), (broken, whole):
        with pytest.raises(RuntimeError, match="not valid"):
            adm.evaluate(team, (whole, plan))
        result = adm.evaluate(team, (whole, plan), throw=False)
        assert np.isnan(result.value) and not result.converged
    with pytest.raises(RuntimeError, match=r"not valid.*sum to 2"):
        adm.solve(broken, horizon=2)

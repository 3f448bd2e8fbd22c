"""The tour in `tour.txt` runs as written, in both precisions, and gives the right answers."""

import ast
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.stats
from figures import FIGURES, assert_figure
from pytest import approx

import admjax as adm

TOUR = Path(__file__).with_name("tour.txt")


def run_tour():
    """Run each statement, and return a way to find what it gave by the start of its text."""
    text, scope, results = TOUR.read_text(), {}, {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Expr):
            value = eval(compile(ast.Expression(node.value), TOUR, "eval"), scope)
        else:
            exec(compile(ast.Module([node], []), TOUR, "exec"), scope)
            value = scope[node.targets[0].id] if isinstance(node, ast.Assign) else None
        results[ast.get_source_segment(text, node)] = value

    def result(start):
        (found,) = [value for source, value in results.items() if source.startswith(start)]
        return found

    return result


def figure(name):
    return FIGURES[name]["value"]


def tables(mdp):
    return np.asarray(mdp.T, float), np.asarray(mdp.R, float), np.asarray(mdp.start, float)


def sweeps(mdp, count):
    """`Q` with `count` steps left."""
    T, R, _ = tables(mdp)
    Q = 0 * R
    for _ in range(count):
        Q = R + float(mdp.gamma) * T @ Q.max(1)
    return Q


def optimal_value(mdp, steps=400):
    return tables(mdp)[2] @ sweeps(mdp, steps).max(1)


def best_gain(mdp):
    """By the long-run distribution of every policy."""
    T, R, start = tables(mdp)
    T, states = T / T.sum(-1, keepdims=True), np.arange(len(T))
    return max(
        start @ np.linalg.matrix_power(T[states, actions], 2**14) @ R[states, actions]
        for actions in itertools.product(range(mdp.n_actions), repeat=len(T))
    )


def is_near(runs, value, slack=0):
    return (abs(runs.value - value) < 4 * runs.standard_error + slack).all()


def check_mdps(result, rel):
    mdp, sol = result("mdp ="), result("sol = adm.solve(mdp)")
    U = sweeps(mdp, 400).max(1)
    assert sol.converged and abs(sol.U - U).max() <= sol.error_bound < 100 * rel
    assert sol.value == approx(optimal_value(mdp), rel=rel)
    assert result("adm.solve(mdp, horizon=5)") == approx(optimal_value(mdp, 5), rel=rel)
    gain = best_gain(adm.problems.river_swim())
    assert result("adm.solve(adm.problems.river_swim()") == approx(gain, rel=10 * rel)
    assert abs(result("adm.mdps.value_iteration(mdp, tol").U - U).max() <= 1e-3
    assert result("adm.mdps.value_iteration(mdp, residual").residual <= 1e-3
    assert not result("adm.mdps.value_iteration(mdp, max")
    assert np.allclose(result("adm.evaluate(mdp"), U, atol=10 * rel, rtol=0)
    assert np.array_equal(result("own =").T, mdp.T)
    assert result("ring =").T.tolist() == [[[0, 1]], [[1, 0]]]
    assert result("adm.replace(own").gamma == approx(0.95)


def check_rollouts_and_gradients(result, rel):
    mdp, runs = result("mdp ="), result("runs =")
    assert is_near(runs, optimal_value(mdp)) and runs.value == approx(np.mean(runs.returns))
    rewards = result("adm.rollout(mdp, lambda")
    assert rewards.shape == (2, 9) and np.isin(rewards, mdp.R).all()

    # A uniform policy that restarts at the end is a chain.
    (T, R, start), shares, expected = tables(mdp), tables(mdp)[2], 0
    for _ in range(1000):
        expected, shares = expected + shares @ R.mean(1), shares @ T.mean(1)
        shares = np.where(mdp.terminal.tolist(), 0, shares) + shares[-1] * start
    totals = np.asarray(result("adm.learn(mdp"), float)
    assert totals.mean() == approx(expected, abs=4 * scipy.stats.sem(totals))

    def value(p):
        with jax.enable_x64(True):
            return optimal_value(adm.problems.hex_world(p_intended=p))

    for index, p in (0, 0.5), (999, 0.9):
        assert result("adm.batch(value)")[index] == approx(value(p), rel=rel)
        slope = (value(p + 1e-6) - value(p - 1e-6)) / 2e-6
        assert result("jax.vmap(jax.grad")[index] == approx(slope, rel=100 * rel)


def check_control(result, rel):
    def regulator(gain, spread):
        square, total = 0.3**2 + 0.1**2, 0
        for time in range(10):
            total, square = total - 0.9**time * square, (1 + gain) ** 2 * square + spread**2 + 0.01
        return total

    # A complex step differentiates a polynomial exactly.
    slopes = np.imag([regulator(-0.5 + 1e-20j, 0.5), regulator(-0.5, 0.5 + 1e-20j)]) * 1e20
    assert np.allclose(result("jax.grad(adm.problems"), slopes, rtol=rel, atol=0)
    cost = figure("collision_avoidance.optimal_cost")
    assert result("adm.solve(adm.problems.collision") == approx(-cost, rel=10 * rel)
    cost = np.roots([0.9, -0.8, -1]).max()  # The scalar Riccati equation.
    gain = -0.9 * cost / (1 + 0.9 * cost)
    assert result("adm.solve(adm.problems.linear").item() == approx(gain, rel=rel)
    Q = result("adm.planning.ForwardSearch").Q
    assert np.allclose(Q, sweeps(result("mdp ="), 3)[8], rtol=0, atol=10 * rel)
    assert [planner.depth for planner in result("adm.planning.Sparse")] == [2, 10]
    assert result("adm.rollout(pole").lengths.mean() > 400


def check_learning(result, rel):
    regret = np.asarray(result("adm.rl.regret"))
    assert regret.shape == (100, 100)
    assert_figure("river_swim.psrl_regret", np.median(regret[:, -1]))
    pulls = np.asarray(result("adm.learn(adm.problems.headline").memory.pulls)
    assert_figure("headline_bandit.regret_thompson", (pulls @ [0.2, 0.05, 0]).mean())

    (T, R, start), states = tables(result("taxi =")), np.arange(500)
    policies = np.asarray(result("result = adm.learn(taxi").memory.Q).argmax(-1)
    values = [np.linalg.solve(np.eye(500) - 0.99 * T[states, a], R[states, a]) for a in policies]
    assert np.allclose(result("jax.vmap(lambda policy"), values @ start, rtol=10 * rel, atol=0)
    # A plain loop gets about -83 from so few steps. Never delivering is worth -100.
    assert -95 < np.mean(values @ start) < -70


def check_hidden_states(result, rel):
    sol, best = result("sol = adm.solve(baby"), figure("crying_baby.optimal_value")
    assert sol.value - 1e-4 <= best <= sol.value + sol.error_bound + 1e-4
    assert sol.error_bound <= 1e-2 and is_near(result("adm.rollout(baby"), best, slack=1e-2)

    # The three positions are jointly Gaussian, and each reading is 1.
    times = np.arange(1.0, 4)
    cov = 9 + np.minimum.outer(times, times)
    seen = cov + 4 * np.eye(3)
    gain, (mean, var, log_likelihood) = np.linalg.solve(seen, cov[2]), result("track.beliefs")
    assert mean[2, 0] == approx(3 + gain @ (1 - times), rel=rel)
    assert var[2, 0, 0] == approx(cov[2, 2] - gain @ cov[2], rel=rel)
    density = scipy.stats.multivariate_normal(times, seen)
    assert log_likelihood == approx(density.logpdf(np.ones(3)), rel=rel)


def check_games_and_networks(result, rel):
    A, B = np.asarray(result("game =").R, float)
    equilibria = result("adm.games.nash_equilibria")
    for found in result("adm.solve(game"), *equilibria:
        x, y = (np.asarray(own, float) for own in found.policy)
        assert np.allclose(found.value, [(A @ y).max(), (x @ B).max()], atol=10 * rel)
        assert np.allclose(found.value, [x @ A @ y, x @ B @ y], atol=10 * rel)
    assert len({tuple(found.policy[0].tolist()) for found in equilibria}) == 3
    assert is_near(result("adm.rollout(hiker"), figure("lost_hiker.optimum")[2])

    net, copy = result("net ="), result("adm.BayesNet")
    terms = ",".join("".join([*net.parents[name], name]) for name in net.variables)
    joint = np.einsum(f"{terms}->SLA", *(np.asarray(net.cpt[v], float) for v in net.variables))
    posterior, evidence = result("adm.networks.infer"), joint[:, 1, 1]
    assert np.allclose(posterior.probs, evidence / evidence.sum(), rtol=rel, atol=0)
    assert posterior.log_evidence == approx(np.log(evidence.sum()), rel=rel)
    assert all(np.array_equal(copy.cpt[name], net.cpt[name]) for name in net.variables)


@pytest.mark.thorough
def test_the_tour(precision, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result, rel = run_tour(), {"float32": 2e-5, "float64": 1e-7}[precision]
    assert result("sol = adm.solve(mdp)").U.dtype == result("runs =").value.dtype == precision
    assert capsys.readouterr().out.startswith("The model is valid.")
    check_mdps(result, rel)
    check_rollouts_and_gradients(result, rel)
    check_control(result, rel)
    check_learning(result, rel)
    check_hidden_states(result, rel)
    check_games_and_networks(result, rel)
    baby, loaded = result("baby ="), result("adm.load")
    assert jax.tree.all(jax.tree.map(np.array_equal, baby, loaded))

"""Regret and its baselines, against brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import S, random_case
from scipy import stats

import admjax as adm
from admjax import rl
from admjax.core._simulation.runs import Checkpoints
from admjax.rl._analysis.regret import _baseline, baseline

CASE = random_case(4, terminal=1)
MODEL = CASE.sparse(0.9)
UNIFORM = np.asarray(MODEL.mask) / np.asarray(MODEL.mask).sum(1, keepdims=True)
START = np.asarray(MODEL.start)


def totals(tables, steps):
    """The running expected reward of one table for each step of an episode, or one for all."""
    capped = len(tables) > 1
    shares, paid = np.zeros((len(tables), S)), []
    shares[0] = START
    for _ in range(steps):
        paid.append(np.einsum("ts,tsa,sa->", shares, tables, CASE.R))
        reached = np.einsum("ts,tsa,sau->tu", shares, tables, CASE.T) * ~CASE.terminal
        shares = np.vstack([0 * START, reached[:-1]]) if capped else reached
        shares[0] += (1 - shares.sum()) * START
    return np.cumsum(paid)


def test_regret_uses_mean_rewards(key):
    probs = [[[0.75, 0.25], [0.5, 0.5]]]
    arms = adm.SparseMDP(np.zeros((1, 2, 2), int), probs, [[[0, 1], [0, 1]]], 1)
    result = adm.learn(arms, [0], key=key, steps=100, runs=20, checkpoints=2)
    assert result.total_reward.std() > 1
    assert rl.regret(arms, result).tolist() == [[12.5, 25]] * 20


@pytest.mark.thorough
def test_the_baselines_restart_at_a_terminal_state(key):
    result = adm.learn(MODEL, UNIFORM, key=key, steps=300, runs=400, checkpoints=[1, 7])
    marks, uniform = [0, 6, 299], totals(UNIFORM[None], 300)
    np.testing.assert_allclose(baseline(MODEL, result, optimal=False), uniform[marks])
    scores = result.expected_reward
    assert abs(scores.mean() - uniform[-1]) < 5 * scores.std() / 20
    policies = itertools.product(*map(np.flatnonzero, CASE.mask[:-1]))
    curves = [totals(np.eye(3)[None, [*policy, 0]], 300) for policy in policies]
    best = max(curves, key=lambda curve: curve[-1] - curve[150])
    regret = best[marks][None] - result.history.expected_reward
    np.testing.assert_allclose(rl.regret(MODEL, result), regret, rtol=1e-9)


@pytest.mark.thorough
def test_with_a_cap_the_best_policy_depends_on_the_budget(key):
    """Leaving at once pays 2. Waiting pays 0, 0 and 3: more for an episode, less for a step."""
    T = np.eye(4)[[[3, 1], [2, 2], [3, 3], [3, 3]]]
    R, terminal = [[2, 0], [0, 0], [3, 3], [0, 0]], np.arange(4) == 3
    model, wait = adm.DiscreteMDP(T, R, 0.5, start=0, terminal=terminal), [1] * 4
    by_step = adm.learn(model, wait, key=key, steps=6, episode_steps=3, checkpoints=2)
    assert rl.regret(model, by_step).tolist() == [[3, 6]]
    by_episode = adm.learn(model, [0] * 4, key=key, episodes=6, episode_steps=3, checkpoints=2)
    assert rl.regret(model, by_episode).tolist() == [[3, 6]]


@pytest.mark.thorough
def test_the_uniform_baseline_restarts_at_a_cap(key):
    result = adm.learn(MODEL, UNIFORM, key=key, steps=300, episode_steps=4, checkpoints=[1, 7])
    exact = totals(np.stack([UNIFORM] * 4), 300)[[0, 6, 299]]
    np.testing.assert_allclose(baseline(MODEL, result, optimal=False), exact)


@pytest.mark.parametrize("horizon", [None, 5])
def test_the_baseline_of_a_periodic_chain_holds_for_a_billion_steps(key, float32, horizon):
    rng, T, marks = np.random.default_rng(0), np.zeros((6, 1, 6)), [3, 1001, 10**9 + 1]
    T[:3, :, 3:], T[3:, :, :3] = rng.dirichlet(np.ones(3), (2, 3, 1))
    R, start = rng.random((6, 1)), np.r_[rng.dirichlet(np.ones(3)), 0, 0, 0]
    paid = [start @ np.linalg.matrix_power(T[:, 0], t) @ R[:, 0] for t in range(1000)]
    paid = np.array(paid if horizon is None else paid[:5] * 200)
    exact = [
        paid[:3].sum(),
        *(paid.sum() + paid[-10:].mean() * (m - 1001) + paid[-10] for m in marks[1:]),
    ]
    history = Checkpoints(None, None, np.array([marks], np.int32), None)
    model = adm.DiscreteMDP(T, R, 1, start=start, horizon=horizon)
    np.testing.assert_allclose(
        _baseline(model, history, horizon, False, False)[0], exact, rtol=2e-6
    )


class Saver(adm.FiniteProblem):
    """Spending pays 1 on average. Having saved on the last step is worth 10, discounted to 5."""

    n_states, n_actions, gamma, horizon, start = 2, 2, 0.5, 2, 0

    def outcomes(self, state, action):
        return jnp.full(2, 0.5), jnp.full(2, action), (1 - action) * jnp.array([0.0, 2.0])

    def final_reward(self, state):
        return 10.0 * state


def test_a_final_reward_counts_on_both_sides(key):
    result = adm.learn(Saver(), [1, 1], key=key, steps=4)
    assert result.history.expected_reward.tolist() == [[0, 5, 5, 10]]
    assert rl.regret(Saver(), result).tolist() == [[1, 1, 2, 2]]


@pytest.mark.thorough
def test_a_comparison_summarises_each_agents_regret(key):
    river, options = adm.problems.river_swim(), {"key": key, "steps": 2000, "runs": 100}
    comparison = rl.compare(river, [rl.PSRL(), [0] * 6], **options)
    regret = np.asarray(rl.regret(river, adm.learn(river, rl.PSRL(), **options)))
    np.testing.assert_array_equal(comparison.regret[0], regret)
    ends = [comparison.optimal[-1], comparison.uniform[-1]]
    np.testing.assert_allclose(ends, [1807.0506, 71.1182], atol=1e-3)
    assert abs(comparison.mean[1, -1]) < 4 * comparison.standard_error[1, -1]
    interval = stats.ttest_1samp(regret[:, -1], 0).confidence_interval(0.9)
    np.testing.assert_allclose(comparison.interval(0.9)[:, 0, -1], interval)
    np.testing.assert_allclose(comparison.quantiles()[2, 0], np.median(regret, 0))
    rows = [line.split() for line in str(comparison).splitlines()[2:]]
    assert [row[0] for row in rows] == ["PSRL", "TablePolicy", "uniform"]
    assert float(rows[0][1]) == pytest.approx(regret[:, -1].mean(), rel=1e-3)


@pytest.mark.thorough
def test_regret_is_averaged_over_draws_of_a_problem(key):
    def draw(key):
        return adm.problems.random_mdp(key, 4, 2, ergodic=0.1)

    comparison = rl.compare(draw, {"random": adm.RandomPolicy()}, key=key, steps=200, runs=200)
    regret = np.asarray(comparison.regret[0, :, -1])
    assert comparison.checkpoints[-1] == 200
    assert regret.std() > 10
    # The score's own spread is small beside that of the problems.
    assert regret.mean() == pytest.approx(comparison.optimal[-1] - comparison.uniform[-1], abs=1.5)


def test_bad_input(key):
    with pytest.raises(TypeError, match="Expected a FiniteProblem"):
        rl.regret(adm.problems.cart_pole(), None)
    with pytest.raises(TypeError, match="result of learn"):
        rl.regret(MODEL, jax.random.key(0))
    result = adm.learn(MODEL, UNIFORM, key=key, steps=300, episode_steps=10**9, checkpoints=[1, 7])
    with pytest.raises(ValueError, match="lower episode_steps"):
        rl.regret(MODEL, result)
    with pytest.raises(ValueError, match="at least one agent"):
        rl.compare(MODEL, rl.PSRL(), key=key, steps=1)

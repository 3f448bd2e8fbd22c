"""The model-based agents, against brute force and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, S, random_case
from scipy import optimize, stats

import admjax as adm
from admjax import rl
from admjax._numerics.random.gamma import standard_gamma
from admjax.rl._model_based.ucrl2 import best_rows
from tests.rl.by_hand import KEY, fed, spec, step

CASE = random_case(4, terminal=1)
CASE = CASE._replace(rewards=np.random.default_rng(0).random(CASE.rewards.shape))
MODEL = CASE.sparse(0.9)
STEPS = [
    step(0, 0, 1, 1),
    step(1, 1, 0.5, 0),
    step(0, 0, 0, 0),
    step(0, 0, 0.5, 1, terminated=True),
]


def name(agent):
    return type(agent).__name__


def first_run(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], tree)


def test_the_estimates_and_the_posterior_follow_the_counts(key):
    model = fed(rl.PSRL(), STEPS, n_states=2).model
    T, R = model.maximum_likelihood()
    np.testing.assert_allclose(T, [[[1 / 3, 1 / 3], [0, 0]], [[0, 0], [1, 0]]])
    np.testing.assert_allclose(R, [[0.5, 0], [0, 0.5]])
    T, R = model.posterior_mean()
    np.testing.assert_allclose(T, [[[0.4, 0.4], [0.5, 0.5]], [[0.5, 0.5], [2 / 3, 1 / 3]]])
    T, R = map(np.asarray, jax.jit(jax.vmap(model.sample))(jax.random.split(key, 4000)))
    assert stats.kstest(T[:, 0, 0, 1], stats.beta(2, 3).cdf).pvalue > 1e-4
    assert stats.kstest(T[:, 1, 1, 0], stats.beta(2, 1).cdf).pvalue > 1e-4
    assert stats.kstest(R[:, 0, 0], stats.beta(2.5, 2.5).cdf).pvalue > 1e-4


def test_gamma_draws_hold_for_millions_of_visits_in_float32(key, float32):
    for shape in 1.0, 1.5, 300.0, 1e7:
        draws = jax.jit(standard_gamma)(key, np.full(20_000, shape, np.float32))
        assert stats.kstest(np.asarray(draws, float), stats.gamma(shape).cdf).pvalue > 1e-4


@pytest.mark.parametrize("updates", ["full", "randomized", "prioritized"])
def test_each_update_scheme_reaches_the_optimum_of_its_model(key, updates):
    agent = rl.MaximumLikelihood(updates=updates, epsilon=1, planning_steps=30)
    memory = first_run(adm.learn(MODEL, agent, key=key, steps=4000).memory)
    model, U = memory.model, np.zeros(S)
    np.testing.assert_array_equal(model.mask, np.asarray(MODEL.mask))
    T = model.counts / np.maximum(model.visits, 1)[..., None]
    assert abs(T - CASE.T * ~CASE.terminal)[CASE.mask].max() < 0.15
    for _ in range(400):
        Q = np.where(model.mask, model.rewards + 0.9 * T @ U, -np.inf)
        U = Q.max(1)
    np.testing.assert_allclose(memory.Q, Q, atol=1e-4 if updates == "full" else 5e-3)


@pytest.mark.parametrize("lookahead", ["sample", "mean"])
def test_posterior_sampling_acts_on_the_optimum_of_a_drawn_model(key, lookahead):
    agent = rl.PosteriorSampling(lookahead=lookahead)
    memory = agent.update(key, agent.init(key, spec(2)), STEPS[0])
    T, R = map(np.asarray, jax.jit(rl.LearnedModel.sample)(memory.model, key))
    U = np.zeros(2)
    for _ in range(400):
        U = (R + 0.9 * T @ U).max(1)
    if lookahead == "mean":
        T, R = map(np.asarray, memory.model.posterior_mean())
    np.testing.assert_allclose(memory.Q, R + 0.9 * T @ U, rtol=1e-5)


def test_r_max_trusts_a_pair_after_m_visits():
    agent = rl.RMax(m=3, max_reward=2)
    assert fed(agent, STEPS[:3], n_states=2).Q[0, 0] == pytest.approx(20)
    assert fed(agent, STEPS, n_states=2).Q[0, 0] == pytest.approx(0.5 + 0.9 * 2 / 3 * 20)


@pytest.mark.parametrize(
    "agent", [rl.PSRL(), rl.UCRL2(), rl.IMEDRL(), rl.BayesAdaptive(), rl.RMax()], ids=name
)
def test_a_reward_outside_the_assumed_range_is_refused_by_hand(agent):
    with pytest.raises(RuntimeError, match=f"{name(agent)} assumes .* state 1 with action 0"):
        fed(agent, [step(1, 0, 1.5, 0)], n_states=2)


@pytest.mark.thorough
def test_a_reward_outside_the_assumed_range_is_refused_in_a_loop(key):
    river = adm.problems.river_swim(left_reward=-0.1)
    with pytest.raises(RuntimeError, match=r"PSRL assumes rewards in \[0, 1\].* from state 0"):
        adm.learn(river, rl.PSRL(), key=key, steps=2000)


def test_the_best_plausible_row_solves_its_linear_program():
    rng = np.random.default_rng(0)
    T, radius = rng.dirichlet(np.ones(4), (4, 2)), rng.uniform(0, 2.5, (4, 2))
    U, eye = np.array([1.0, 3.0, 0.0, 1.0]), np.eye(4)
    actual = jax.jit(best_rows)(T, radius, U) @ U
    for pair in np.ndindex(4, 2):
        limits = np.block([[eye, -eye], [-eye, -eye], [np.zeros(4), np.ones(4)]])
        bounds, total = np.r_[T[pair], -T[pair], radius[pair]], [np.repeat([1, 0], 4)]
        best = optimize.linprog(-np.r_[U, np.zeros(4)], limits, bounds, total, [1])
        assert actual[pair] == pytest.approx(-best.fun)


@pytest.mark.parametrize(
    "agent",
    [
        rl.UCRL2(scale=0.05),
        pytest.param(rl.PSRL(), marks=pytest.mark.thorough),
        pytest.param(rl.IMEDRL(), marks=pytest.mark.thorough),
    ],
    ids=name,
)
def test_an_end_is_a_restart_to_those_that_seek_the_gain(key, agent):
    """Leaving pays 0.6 a step. Going round pays 1 for two, and the best-paid action is masked."""
    T = np.eye(3)[[[2, 1, 0], [2, 2, 0], [2, 2, 2]]]
    R, mask = [[0.6, 0, 1], [1, 0, 1], [0, 0, 0]], [[True, True, False]] * 3
    model = adm.DiscreteMDP(T, R, 1, start=0, terminal=[False, False, True], mask=mask)
    result = adm.learn(model, agent, key=key, steps=5000, runs=4)
    assert (result.total_reward > 0.58 * 5000).all()
    assert result.policy.Q[:, 0].argmax(-1).tolist() == [0] * 4


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_the_learned_policy_has_the_best_gain_on_a_periodic_chain(first):
    """Staying pays 0.45 a step, and going round 1 for two."""
    agent, visits = rl.PSRL(), np.full((2, 2), 10**7, np.int32)
    counts = visits[..., None] * np.eye(2, dtype=np.int32)[[[0, 1], [0, 0]]]
    memory, R = agent.init(KEY, spec(2)), np.array([[0.45, first], [1 - first] * 2])
    memory = memory._replace(model=rl.LearnedModel(visits, counts, R, visits > 0))
    Q = jax.jit(rl.PSRL.policy)(agent, memory).Q
    assert Q[0, 1] - Q[0, 0] == pytest.approx(0.05, abs=1e-4)


def test_bayes_adaptive_planning_matches_the_full_tree():
    agent = rl.BayesAdaptive(depth=3)
    memory = fed(agent, STEPS, n_states=2)
    known = memory.model

    def values(state, visits, wins, counts, depth):
        Q = np.zeros(2)
        for action, reached, reward in np.ndindex(2, 2, 2):
            pair, taken = (state, action), np.zeros((2, 2, 2))
            taken[*pair, reached], win = 1, (wins[pair] + 1) / (visits[pair] + 2)
            chance = (
                (win if reward else 1 - win) * (counts[*pair, reached] + 1) / (visits[pair] + 2)
            )
            after = visits + taken.sum(-1), wins + reward * taken.sum(-1), counts + taken
            Q[action] += chance * 0.9 * values(reached, *after, depth - 1).max() if depth > 1 else 0
            Q[action] += win / 4
        return Q

    counts = tuple(map(np.asarray, (known.visits, known.visits * known.rewards, known.counts)))
    exact = [values(state, *counts, 3) for state in range(2)]
    np.testing.assert_allclose(agent.policy(memory).Q, exact)


@pytest.mark.parametrize(
    ("pulls", "wins"),
    [(10, 20 / 3 - 0.644881), pytest.param(30, 18.919868, marks=pytest.mark.thorough)],
)
def test_with_one_state_it_is_the_bayes_optimal_bandit_strategy(pulls, wins):
    agent = rl.BayesAdaptive(depth=pulls)
    _, memory = agent.act(KEY, agent.init(KEY, spec(1, 2, 1.0)), 0, None)
    assert memory.Q.max() == pytest.approx(wins, abs=1e-5)


@pytest.mark.thorough
def test_it_earns_its_value_over_a_horizon(key):
    def wins(key):
        draw, run = jax.random.split(key)
        theta = jax.random.uniform(draw, (1, 2))
        probs, rewards = jnp.stack([1 - theta, theta], -1), jnp.array([[[0.0, 1.0]] * 2])
        arms = adm.SparseMDP(jnp.zeros((1, 2, 2), int), probs, rewards, 1, horizon=10)
        return adm.learn(arms, rl.BayesAdaptive(depth=10), key=run, steps=10).expected_reward[0]

    totals = jax.vmap(wins)(jax.random.split(key, 2000))
    assert abs(totals.mean() - (20 / 3 - 0.644881)) < 4 * totals.std() / 2000**0.5


def test_imed_rl_keeps_the_mean_when_it_merges_rewards():
    paid = [0.25, 1, 0.25, 0.75]
    steps = [step(0, 0, reward, 0) for reward in paid]
    values, counts = fed(rl.IMEDRL(reward_levels=2), steps, n_states=2).own
    assert (values[0, 0].tolist(), counts[0, 0].tolist()) == ([0.25, 0.875], [2, 2])


@pytest.mark.parametrize(
    ("agent", "sizes", "message"),
    [
        (rl.RMax, {"gamma": 1.0}, r"discount below 1.*RMax\(gamma=0.95\)"),
        (rl.PSRL, {"n_states": 10**5}, "2e\\+10 entries"),
        (functools.partial(rl.BayesAdaptive, depth=9), {"n_states": 400}, "Use depth=2"),
        (functools.partial(rl.MaximumLikelihood, updates="random"), {}, "'randomized'"),
    ],
)
def test_bad_input(agent, sizes, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        agent().init(KEY, spec(**sizes))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "kind", [rl.RMax, rl.PosteriorSampling, rl.PSRL, rl.UCRL2, rl.IMEDRL, rl.BayesAdaptive]
)
@pytest.mark.sweep
def test_each_keeps_to_the_mask_in_either_precision(key, precision, kind):
    result = adm.learn(CASE.table_free(0.9), kind(), key=key, steps=300, episode_steps=9, runs=2)
    assert result.memory.Q.dtype == precision
    assert result.policy.Q.shape == (2, S, A)
    visits = np.asarray(result.memory.model.visits)
    assert visits.sum() == 600
    assert not visits[:, ~np.asarray(MODEL.mask)].any()

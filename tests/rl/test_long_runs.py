"""Means, counts and inner solves at real sizes, in float32."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import rl
from admjax.rl._analysis.totals import running_totals
from admjax.rl._model_based import solving
from admjax.rl._model_based.ucrl2 import best_rows
from tests.rl.by_hand import KEY, fed, spec, step

pytestmark = pytest.mark.usefixtures("float32")
S, A = 5, 2


def test_the_incremental_mean_keeps_its_digits():
    count = 3_000_000
    samples = np.float32(100 + np.linspace(0, 1, count) + np.random.default_rng(0).random(count))
    exact = samples.cumsum(dtype=float) / np.arange(1, count + 1)
    np.testing.assert_allclose(rl.incremental_mean(samples, initial=1e12), exact, rtol=2e-7)


@pytest.mark.parametrize("kind", ["model", pytest.param("table", marks=pytest.mark.thorough)])
def test_a_learners_mean_reward_does_not_stall(kind):
    """Past some millions of visits, a win moves a mean of 0.9 by less than half a last place."""
    arm = adm.SparseMDP([[[0, 0]]], [[[0.1, 0.9]]], [[[0.0, 1.0]]], 0.0)
    agent = rl.MaximumLikelihood(updates="randomized", planning_steps=0)
    agent = agent if kind == "model" else rl.QLearning(alpha=rl.HarmonicSchedule())
    result = adm.learn(arm, agent, key=KEY, steps=8_000_000)
    assert result.memory.Q.item() == pytest.approx(result.total_reward.item() / 8e6, abs=3e-4)


def test_counts_stop_where_they_would_wrap():
    most, agent = 2**31 - 1, rl.QLearning(alpha=rl.HarmonicSchedule(), epsilon=0.1)
    memory = agent.init(KEY, spec(2))
    clock = memory.clock._replace(steps=jnp.int32(most))
    memory = memory._replace(updates=memory.updates + most, clock=clock)
    memory = fed(agent, [step(0, 0, 1.0, 1)], memory=memory)
    assert memory.clock.steps == memory.updates[0, 0] == most
    assert memory.Q[0, 0] == pytest.approx(1 / most)


def test_a_discount_next_to_one_gives_the_whole_value():
    gamma = np.float32(1 - 1e-6)
    memory = fed(rl.MaximumLikelihood(), [step(0, 0, 1.0, 0)], n_states=2, gamma=gamma)
    assert memory.U[0] == pytest.approx(1 / (1 - float(gamma)), rel=1e-6)


@pytest.mark.parametrize("ask", [rl.LearnedModel.posterior_mean, lambda model: model.sample(KEY)])
def test_the_posterior_refuses_rewards_that_it_cannot_describe(ask):
    model = fed(rl.MaximumLikelihood(), [step(1, 0, 10.0, 0)], n_states=2).model
    with pytest.raises(RuntimeError, match=r"range \[0, 1\].* action 0 in state 1 paid 10"):
        ask(model)


def sticky_rows(rng, least):
    T = 10 ** rng.uniform(least, 0, (S, A, S)) + np.eye(S)[rng.integers(S, size=(S, A))]
    mask = rng.random((S, A)) < 0.8
    return T, mask | ~mask.any(1, keepdims=True)


def chains(mask, *tables):
    for policy in itertools.product(*map(np.flatnonzero, mask)):
        yield [table[np.arange(S), policy] for table in tables]


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.995, 1 - 2.0**-20])
def test_discounted_values_are_accurate_state_by_state(gamma):
    solve, rng = jax.jit(solving.discounted_values), np.random.default_rng(0)
    for trial in range(40):
        T, mask = sticky_rows(rng, -9)
        # No state reaches a later one, whose rewards may be far larger.
        T = T * np.tri(S)[:, None] if trial % 2 else T
        ending = np.where(rng.random((S, A)) < 0.2, 10 ** rng.uniform(-9, 0, (S, A)), 0)
        total = T.sum(-1) + ending
        T, ending = T / total[..., None], ending / total
        scales = np.sort(10 ** rng.uniform(-12, 12, S)) if trial % 2 else np.ones(S)
        R = rng.choice([-1, 1]) * scales[:, None] * rng.choice([1, 1.001, 2], (S, A))
        exact = np.max([total_reward(gamma * P, r) for P, r in chains(mask, T, R)], 0)
        found = solve(T, R, ending, mask, gamma, np.float32(10 ** rng.uniform(-12, 12, S)))
        np.testing.assert_allclose(found, exact, rtol=1e-4)


def total_reward(P, r):
    """A sum of powers, where pivoting would mix the states' scales."""
    for _ in range(32):
        P, r = P @ P, r + P @ r
    return r


def gain(P, r):
    for _ in range(60):
        P = P @ P
        P /= P.sum(1, keepdims=True)
    return P[0] @ r


def test_relative_values_give_the_best_gain_however_slow_the_mixing():
    @jax.jit
    def advantages(T, R, mask):
        return solving.exact_relative_values(lambda _: T, R, mask, jnp.zeros(S))[1]

    rng = np.random.default_rng(0)
    for _ in range(60):
        T, mask = sticky_rows(rng, -9)
        T = np.where(T < 1, T * 10 ** rng.uniform(-6, 0) + 1e-9, T)
        T, R = T / T.sum(-1, keepdims=True), rng.random((S, A)) * 10 ** rng.uniform(-12, 0)
        chosen = np.arange(S), np.argmax(advantages(T, R, mask), 1)
        best = max(gain(*chain) for chain in chains(mask, T, R))
        assert gain(T[chosen], R[chosen]) == pytest.approx(best, rel=1e-4, abs=0)


def test_extended_value_iteration_waits_for_a_distant_prize():
    """Staying pays 0.5. Trying pays nothing, and leads one time in 1e5 to 1 for ever."""
    T = np.float32([[[1, 0], [1 - 1e-5, 1e-5]], [[0, 1], [0, 1]]])
    R, radius = np.float32([[0.5, 0], [1, 1]]), np.full((2, 2), 2e-7, np.float32)

    def rows(U):
        return best_rows(jnp.asarray(T), radius, U)

    U = jax.jit(lambda U: solving.relative_values(rows, R, R > -1, U, 1e-3))(jnp.zeros(2))
    assert U[1] - U[0] == pytest.approx(1 / 1.01e-5, rel=1e-3)


@pytest.mark.parametrize(("states", "chance", "rtol"), [(3, 1e-8, 1e-5), (600, 1e-3, 2e-4)])
def test_the_baseline_follows_a_slow_chain_beside_a_huge_reward(states, chance, rtol):
    """State 0 pays 1 until it gives way to state 1, which pays 2. No other is reached."""
    marks = np.array([1, 1000, 10**7, 10**9])

    def expect(U):
        return U.at[0].set((1 - chance) * U[0] + chance * U[1])

    rewards = jnp.full(states, 1e12).at[:2].set([1, 2])
    found = jax.jit(running_totals, static_argnums=0)(expect, jnp.eye(states)[0], rewards, marks)
    exact = 2.0 * marks + np.expm1(marks * np.log1p(-chance)) / chance
    np.testing.assert_allclose(found, exact, rtol=rtol)


@pytest.mark.thorough
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="The older code generator is gone.")
def test_a_planned_action_is_valid_where_the_compiler_repeats_its_values():
    script = """
import jax, admjax as adm
key = jax.random.key(0)
problem = adm.problems.garnet(key, 8, 3, 3, gamma=0.99)
for agent in adm.rl.BayesAdaptive(), adm.rl.MaximumLikelihood(), adm.rl.IMEDRL():
    result = adm.learn(problem, agent, key=key, steps=200, runs=4)
    assert result.memory.model.visits.sum() == 4 * 200
    if not isinstance(agent, adm.rl.MaximumLikelihood):
        assert result.expected_reward.mean() > 200 * problem.R.mean()
"""
    flags = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"XLA_FLAGS": flags}, check=True
    )


def test_a_decay_that_rounds_away_is_refused():
    with pytest.raises(ValueError, match="rounds to 1 in float32"):
        rl.ExponentialSchedule(1.0, 1 - 1e-8)


def test_a_rate_follows_what_its_function_captures():
    def alpha(count):
        return rate

    for rate in 0.25, 0.5:
        assert fed(rl.QLearning(alpha=alpha), [step(0, 0, 1.0, 1)]).Q[0, 0] == rate

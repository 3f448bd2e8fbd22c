"""A discrete belief keeps every possible state, against the same filter in float64 logarithms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import admjax as adm
from admjax import filters

thorough = pytest.mark.thorough


def coins(sharp=0.9, start=None):
    """Two coins that lean opposite ways. Only the second can land on its edge."""
    O = jnp.array([[[sharp, 1 - sharp, 0], [0.1, 0.8, 0.1]]])
    return adm.DiscretePOMDP(np.eye(2)[:, None], np.zeros((2, 1)), O, 0.9, start=start)


def in_logs(model, readings, start=None):
    """The last belief and the log-likelihood."""
    with np.errstate(divide="ignore"):
        tables = model.T[:, 0], model.O[0], model.start if start is None else start
        T, O, logs = (np.log(np.asarray(table, float)) for table in tables)
        for reading in readings:
            logs = np.logaddexp.reduce(logs[:, None] + T) + O[:, reading]
    return np.exp(logs - logsumexp(logs)), logsumexp(logs)


# The first coin leads by 1e381, and then the two end about level.
THERE_AND_BACK = np.repeat([0, 1], [400, 423])


def test_a_run_comes_back_from_overwhelming_evidence(precision):
    for readings in THERE_AND_BACK, np.repeat([0, 2], [822, 1]):
        track = filters.run(filters.Discrete(coins()), observations=readings)
        belief, log_likelihood = in_logs(coins(), readings)
        np.testing.assert_allclose(track.belief, belief, rtol=1e-4)
        np.testing.assert_allclose(track.log_likelihood, log_likelihood, rtol=1e-6)
    assert np.asarray(track.beliefs)[-2, 1] < 2e-32


@thorough
def test_single_steps_and_resumed_runs_come_back_too(float32):
    model, exact = coins(), filters.Discrete(coins())
    first = second = [0.5, 0.5]
    for reading in THERE_AND_BACK:
        first = exact.update(None, first, 0, reading).belief.tolist()
        second = model.update(second, 0, reading).belief
    halfway = filters.run(exact, observations=np.zeros(823, int)).belief
    resumed = filters.run(exact, observations=np.ones(823, int), belief=halfway)
    np.testing.assert_allclose([first, second], [in_logs(model, THERE_AND_BACK)[0]] * 2, rtol=0.02)
    np.testing.assert_allclose(
        resumed.log_likelihood,
        in_logs(model, [0] * 823 + [1] * 823)[1] - in_logs(model, [0] * 823)[1],
        rtol=1e-6,
    )


@pytest.mark.parametrize("faint", [1e-35, 1e-40, 1e-60, 1e-300])
def test_a_start_too_faint_for_float32_keeps_its_size(faint, float32):
    model, readings = adm.replace(coins(start=[1, faint]), gamma=0.5), np.ones(823, int)
    track = filters.run(filters.Discrete(model), observations=readings)
    assert track.log_likelihood == pytest.approx(in_logs(model, readings, [1, faint])[1], abs=3e-3)


@pytest.mark.parametrize("faint", [1e-35, 1e-300])
def test_a_faint_prior_is_taken_at_its_word(faint, float32):
    readings = np.repeat([1, 0], [500, 323])
    wanted = (
        in_logs(coins(), readings, [faint, 1])[1],
        in_logs(coins(), readings[::-1], [1, faint])[1],
    )
    for prior, seen, right in zip(
        [[faint, 1], [1, faint]], [readings, readings[::-1]], wanted, strict=True
    ):
        track = filters.run(filters.Discrete(coins()), observations=seen, belief=prior)
        np.testing.assert_allclose(track.log_likelihood, right, rtol=1e-6)
    model = coins(start=[1, 1e-35])
    track = filters.run(filters.Discrete(model), observations=readings)
    np.testing.assert_allclose(track.log_likelihood, in_logs(model, readings)[1], rtol=1e-6)


@thorough
@pytest.mark.parametrize("store", [adm.models.to_dense, adm.models.to_sparse])
@pytest.mark.parametrize("n", [6, 24])
def test_badly_scaled_models_match_logarithms(store, n, float32):
    rng = np.random.default_rng(n)
    for _ in range(8):
        # Each state may only move on, so none that is lost could be reached again.
        T = np.eye(n) + np.triu(10.0 ** rng.uniform(-25, 0, (n, n))) * (rng.random((n, n)) < 0.1)
        T[0] = 10.0 ** rng.uniform(-25, 0, n)
        O = 10.0 ** rng.uniform(-20, 0, (1, n, 3))
        T, O = T / T.sum(1, keepdims=True), O / O.sum(2, keepdims=True)
        mdp = store(adm.DiscreteMDP(T[:, None], np.zeros((n, 1)), 0.9))
        model, readings = adm.DiscretePOMDP(mdp=mdp, O=O), rng.integers(3, size=6).repeat(30)
        track = filters.run(filters.Discrete(model), observations=readings)
        belief, log_likelihood = in_logs(model, readings)
        np.testing.assert_allclose(track.belief, belief, rtol=1e-4, atol=2e-32)
        np.testing.assert_allclose(track.log_likelihood, log_likelihood, rtol=1e-5)


@thorough
def test_slopes_pass_through_a_faint_state(float32):
    def whole(sharp):
        return filters.run(
            filters.Discrete(coins(sharp)), observations=THERE_AND_BACK
        ).log_likelihood

    def stepped(sharp):
        exact = filters.Discrete(coins(sharp))

        def step(belief, reading):
            return exact.update(None, belief, 0, reading)

        return jax.lax.scan(step, jnp.array([0.5, 0.5]), THERE_AND_BACK)[1].sum()

    slope = in_logs(coins(), THERE_AND_BACK)[0][0] * (400 / 0.9 - 423 / 0.1)
    np.testing.assert_allclose(jax.grad(whole)(0.9), slope, rtol=1e-3)
    for derivative in jax.grad, jax.jacfwd:
        np.testing.assert_allclose(derivative(stepped)(0.9), slope, rtol=0.02)


@thorough
def test_an_agent_changes_its_mind(key, float32):
    """The world shows heads 100 times and then tails, and pays for naming the second coin."""
    T = np.eye(301)[np.minimum(np.arange(301) + 1, 300)][:, None].repeat(2, 1)
    O = np.eye(3)[(np.arange(301) > 100).astype(int)][None].repeat(2, 0)
    world = adm.DiscretePOMDP(T, np.tile([0, 1], (301, 1)), O, 1, start=0)
    model = adm.DiscretePOMDP(coins().T.repeat(2, 1), np.eye(2), coins().O.repeat(2, 0), 0.9)
    policy = adm.pomdps.AlphaVectorPolicy(model, np.eye(2))
    turn = 100 + np.ceil(100 * np.log(9) / np.log(8))
    for agent in policy, filters.BeliefAgent(filters.Discrete(model), policy):
        assert adm.rollout(world, agent, key=key, steps=300).value == 300 - turn

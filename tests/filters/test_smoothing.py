"""Smoothed beliefs and likeliest paths, against enumeration and a dense joint Gaussian."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import admjax as adm
from admjax.filters import most_likely_path, smooth
from tests.filters.hindsight import (
    conditioned,
    linear_logs,
    linear_model,
    marginal,
    paths,
    random_pomdp,
)

LOG = {"actions": [0, 1, 1, 0, 1], "observations": [2, None, 0, 1, 1]}


def assert_enumerated(model, actions, observations, terminated=False):
    joint = paths(model, actions, observations, terminated)
    joint = joint.sum(0) if len(actions) == len(observations) else joint
    log = {"actions": actions, "observations": observations, "terminated": terminated}
    found = smooth(model, **log)
    assert_allclose(found.beliefs, [marginal(joint, t) for t in range(joint.ndim)], atol=1e-12)
    assert_allclose(found.log_likelihood, np.log(joint.sum()))
    path = most_likely_path(model, **log)
    assert_allclose(joint[tuple(np.asarray(path))], joint.max())


@pytest.mark.parametrize("seed", range(5))
def test_a_finite_model_agrees_with_every_path(seed):
    assert_enumerated(random_pomdp(seed), **LOG)


@pytest.mark.parametrize("terminated", [False, True])
def test_only_the_last_state_of_a_log_that_ended_is_terminal(terminated):
    assert_enumerated(random_pomdp(0, terminal=[False, False, True]), **LOG, terminated=terminated)


def test_the_horizon_ends_a_log_in_any_state():
    model = random_pomdp(0, terminal=[False, False, True], horizon=5)
    joint, found = paths(model, **LOG, terminated=None), smooth(model, **LOG, terminated=True)
    assert_allclose(found.beliefs, [marginal(joint, t + 1) for t in range(5)], atol=1e-12)


@pytest.mark.thorough
def test_padded_logs_may_be_mapped_over():
    model = random_pomdp(0, terminal=[False, False, True])
    lengths, ends = np.array([2, 5, 3]), np.array([True, False, False])
    found = jax.vmap(lambda n, end: smooth(model, **LOG, lengths=n, terminated=end))(lengths, ends)
    for at, (n, end) in enumerate(zip(lengths, ends, strict=True)):
        joint = paths(model, *(each[:n] for each in LOG.values()), end)
        expected = [marginal(joint, min(t + 1, n)) for t in range(5)]
        assert_allclose(found.beliefs[at], expected, atol=1e-12)
        assert_allclose(found.log_likelihood[at], np.log(joint.sum()))
        assert_allclose(
            smooth(model, **LOG, lengths=n, terminated=end).beliefs, expected, atol=1e-12
        )


def test_a_reading_of_the_first_state_is_a_placeholder_as_in_run():
    model = random_pomdp(0)
    found = smooth(model, actions=[0, 1], observations=[0, 2, 1])
    joint = paths(model, [0, 1], [2, 1])
    assert_allclose(found.beliefs, [marginal(joint, t) for t in range(3)])


@pytest.mark.thorough
def test_a_hidden_markov_model_reads_its_first_state(tmp_path):
    base = random_pomdp(1)
    chain = adm.models.HiddenMarkovModel(base.T[:, 0], base.O[0], start=base.start, R=[1, 1, 1])
    assert_enumerated(chain, [0] * 3, [2, 0, None, 1])
    track = adm.filters.run(adm.filters.Discrete(chain), observations=[2, 0])
    assert_allclose(track.log_likelihood, np.log(paths(chain, [0], [2, 0]).sum()))
    assert_allclose(adm.solve(adm.replace(chain, gamma=0.5)).value, 2, atol=1e-2)
    with pytest.raises(ValueError, match="first state"):
        adm.save(tmp_path / "chain.pomdp", chain)


def test_an_impossible_reading_is_named():
    model = adm.replace(random_pomdp(0), O=np.tile([0.5, 0.5, 0], (2, 3, 1)))
    for call in smooth, most_likely_path:
        with pytest.raises(RuntimeError, match="reading 2 is impossible"):
            call(model, actions=[0] * 4, observations=[0, 1, 2, 0])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"observes_start": True},
        {"noise_cov": [[0.25, 0.5], [0.5, 1]], "start_cov": 0},
        {"noise_cov": 0},
        {"Ts": [[0.5, 1], [0, 0]], "noise_cov": [[1, 0], [0, 0]]},
    ],
)
def test_a_linear_model_agrees_with_one_large_gaussian(changes):
    model = linear_model(**changes)
    [actions], [observations] = linear_logs(model, [120]).values()
    observations[5], actions = np.nan, actions[model.observes_start :]
    means, covs, log_likelihood = conditioned(model, actions, observations)
    found = smooth(model, actions=actions, observations=observations)
    assert_allclose(found.beliefs.mean, means, atol=1e-9)
    assert_allclose(found.beliefs.cov, covs, atol=1e-9)
    assert_allclose(found.log_likelihood, log_likelihood)
    assert_allclose(most_likely_path(model, actions=actions, observations=observations), means)


@pytest.mark.thorough
def test_traced_float32_keeps_a_state_that_long_evidence_brings_back(float32):
    coins = adm.models.HiddenMarkovModel(np.eye(2), [[0.75, 0.25], [0.25, 0.75]])
    tosses = np.repeat([0, 1, 0], [5000, 10_001, 5000])
    found = jax.jit(lambda model: smooth(model, observations=tosses))(coins)
    assert_allclose(found.beliefs, np.tile([0.25, 0.75], (len(tosses), 1)), atol=1e-3)
    assert_allclose(found.log_likelihood, 10_000 * np.log(0.75 * 0.25) + np.log(0.5), 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("dt", [0.1, 0.3, 0.7])
def test_singular_noise_survives_rounding_to_float32(dt):
    with jax.enable_x64(False):
        push = np.array([dt**2 / 2, dt])
        model = linear_model(Ts=[[1, dt], [0, 1]], noise_cov=np.outer(push, push))
        log = {name: each for name, [each] in linear_logs(model, [20]).items()}
        expected = conditioned(model, **log)[2]
        for found in smooth(model, **log), adm.filters.run(adm.filters.Kalman(model), **log):
            assert_allclose(found.log_likelihood, expected, 1e-6)

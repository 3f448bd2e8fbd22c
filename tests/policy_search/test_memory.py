"""Policies with a memory: recurrent networks, and networks on a filter's beliefs."""

import equinox as eqx
import jax
import numpy as np
import pytest

import admjax as adm
from admjax import filters
from admjax import policy_search as ps
from admjax import problems as P

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
TIGER_OPTIMUM = 19.3714


def value(problem, policy):
    return adm.rollout(problem, policy, key=jax.random.key(99), steps=120, episodes=8000).value


def test_a_recurrent_policy_acts_on_the_summaries_of_its_equation(key, tmp_path):
    tiger, rng = P.tiger(), np.random.default_rng(1)
    policy = eqx.filter_eval_shape(ps.RecurrentPolicy, tiger, key=key, width=4, hidden=())
    policy = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), policy)
    policy = eqx.tree_at(lambda p: p.head.network.space, policy, adm.Box(-1.0, 1.0, (4,)))
    policy = eqx.tree_at(lambda p: p.head.network.biases[0], policy, np.zeros(3, np.float32))
    adm.save(tmp_path / "policy.adm", jax.device_put(policy).greedy())
    greedy = adm.load(tmp_path / "policy.adm")
    runs = jax.device_get(adm.rollout(tiger, greedy, key=key, steps=30, record=True))
    observations, actions = runs.observations[0, :-1], runs.actions[0]

    h, expected, reader = np.zeros(4), [], policy._of_observation
    for time, seen in enumerate(observations):
        inputs = reader.weights[0][seen] + reader.biases[0] + policy._of_action[actions[time - 1]]
        c, f = np.split(2 * inputs * (time > 0) + h @ policy._of_hidden / 2 + policy._bias, 2)
        gate = 1 / (1 + np.exp(-f))
        expected.append(h := gate * h + (1 - gate) * np.tanh(c))
    replayed = eqx.filter_jit(greedy.summaries)(observations, actions[:-1])
    np.testing.assert_allclose(replayed, expected, atol=1e-5)
    logits = expected @ policy.head.network.weights[0] + policy.head.network.biases[0]
    assert len(set(actions)) > 1 and actions.tolist() == logits.argmax(1).tolist()
    with pytest.raises(ValueError, match="made for 3 actions, but the problem has 4"):
        adm.rollout(P.fork(), greedy, key=key, steps=1)
    with pytest.raises(TypeError, match="cannot train a RecurrentPolicy"):
        ps.natural_gradient(tiger, policy, key=key)


@thorough
@pytest.mark.parametrize("method", [ps.ppo, ps.actor_critic])
def test_the_defaults_come_close_to_the_optimum_of_the_tiger(method, key):
    assert value(P.tiger(), method(P.tiger(), key=key, recurrent=True).policy) > TIGER_OPTIMUM - 5


@thorough
@pytest.mark.parametrize(
    "method",
    [ps.actor_critic, *(pytest.param(each, marks=pytest.mark.slow) for each in (ps.ppo, ps.trpo))],
)
def test_the_defaults_remember_a_sign_for_twenty_steps(method):
    runs = [method(P.t_maze(), key=jax.random.key(seed), recurrent=True) for seed in range(3)]
    values = [value(P.t_maze(), run.policy.greedy()) for run in runs]
    np.testing.assert_allclose(values, 4 * 0.98**21, rtol=1e-4)


@thorough
def test_a_policy_trained_on_beliefs_acts_on_the_original_problem(key):
    trained = ps.ppo(P.tiger(), key=key, filter=filters.Discrete(P.tiger()))
    assert value(P.tiger(), trained.policy) > TIGER_OPTIMUM - 5


def test_the_features_of_each_kind_of_belief():
    def features(filter, belief):
        return ps.BeliefPolicy(filter, adm.RandomPolicy()).features(belief)

    counted = features(filters.Particle(P.tiger()), filters.Particles(np.array([0, 1, 1, 1])))
    np.testing.assert_allclose(counted, [0.25, 0.75])
    cloud = filters.Particles(np.float32([[1], [5]]))
    np.testing.assert_allclose(features(filters.Particle(P.kayak()), cloud), [3, 2])
    normal = filters.GaussianBelief(np.float32([3]), np.float32([[1]]), np.float32([4]))
    np.testing.assert_allclose(features(filters.Kalman(P.kayak()), normal), [3, 2])


def test_slips_are_named(key):
    tiger = P.tiger()
    with pytest.raises(TypeError, match="which TabularSoftmax is not"):
        ps.ppo(tiger, ps.TabularSoftmax(np.zeros((2, 3))), key=key, recurrent=True)
    with pytest.raises(TypeError, match="filter must be a filter"):
        ps.ppo(tiger, key=key, filter=tiger)
    with pytest.raises(TypeError, match="not the class Discrete"):
        ps.ppo(tiger, key=key, filter=filters.Discrete)
    with pytest.raises(TypeError, match="is the class RecurrentPolicy"):
        ps.ppo(tiger, ps.RecurrentPolicy, key=key, recurrent=True)
    with pytest.raises(ValueError, match="has 4 actions, but the problem has 3"):
        ps.ppo(tiger, key=key, filter=filters.Discrete(P.fork()))
    with pytest.raises(TypeError, match="does not take filter="):
        ps.tree_search_actor_critic(tiger, key=key, filter=filters.Discrete(tiger))
    with pytest.raises(ValueError, match="only with recurrent=True"):
        ps.actor_critic(tiger, key=key, window=8)

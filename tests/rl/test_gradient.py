import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import admjax as adm
from admjax.rl import GradientQLearning


def test_one_update_bootstraps_at_a_cut_honours_the_mask_and_is_scaled(key):
    agent = GradientQLearning(lambda x: x, alpha=0.5, max_norm=20.0)
    spec = adm.Spec(adm.Discrete(2), adm.Box(-9.0, 9.0, (2,)), np.float64(0.9))
    weights = np.array([[0.0, 10.0], [0.0, 99.0]])

    @jax.jit
    def change(seen, terminated):
        memory = agent.init(key, spec)._replace(parameters=weights)
        reached, mask = jnp.array([0.0, 1.0]), jnp.array([True, False])
        step = adm.Transition(seen, 1, 1.0, reached, mask, terminated, ~terminated)
        return agent.update(key, memory, step).parameters - weights

    for size, terminated, expected in [(1.0, False, 5.0), (1.0, True, 0.5), (4.0, False, 10.0)]:
        np.testing.assert_allclose(change(np.array([size, 0]), terminated), [[0, 0], [expected, 0]])


@pytest.mark.thorough
def test_a_network_with_replay_and_a_target_learns_the_optimal_q(key):
    # Staying in state 1 pays 1, and state 0 cannot stay.
    T, mask = np.eye(2)[[[0, 1], [0, 1]]], [[False, True], [True, True]]
    mdp = adm.DiscreteMDP(T, [[9, 0], [0, 1]], 0.5, mask=mask)
    network = adm.Network(mdp.observation_space, 2, hidden=(8,), key=key)
    agent = GradientQLearning(
        network=network, epsilon=0.5, capacity=64, target_steps=20, optimizer=optax.adam(0.01)
    )
    Q = eqx.filter_jit(lambda result: jax.vmap(lambda Q: jnp.stack([Q(0), Q(1)]))(result.policy.Q))
    learned = Q(adm.learn(mdp, agent, key=key, steps=1500, episode_steps=5))[0]
    np.testing.assert_allclose(np.asarray(learned)[np.array(mask)], [1, 0.5, 2], atol=0.02)


@pytest.mark.parametrize(("capacity", "published"), [(None, 178), (10_000, 123)])
@pytest.mark.slow
def test_mountain_car_episodes_shorten_as_published(capacity, published, key, float32):
    car = adm.problems.mountain_car(start_spread=0.1)
    features = adm.mdps.FourierFeatures(car.observation_space, 3)
    agent = GradientQLearning(features, alpha=0.3, epsilon=0.0, capacity=capacity)
    result = adm.learn(
        car, agent, key=key, episodes=150, episode_steps=1000, runs=4, checkpoints=[100]
    )
    assert np.diff(result.history.steps).mean() / 50 == pytest.approx(published, rel=0.1)


@pytest.mark.slow
def test_the_default_network_balances_a_pole(key, float32):
    agent = GradientQLearning(
        epsilon=adm.rl.LinearSchedule(1.0, 0.05, 5000),
        capacity=10_000,
        target_steps=100,
        optimizer=optax.adam(1e-3),
        gamma=0.95,
    )
    pole = adm.problems.cart_pole()
    result = adm.learn(pole, agent, key=key, steps=15_000, episode_steps=200, runs=3)
    lengths = jax.vmap(lambda policy: adm.rollout(pole, policy, key=key, steps=200).lengths)
    assert lengths(result.policy).mean() > 100


@pytest.mark.thorough
def test_values_that_are_not_finite_are_an_error(key):
    agent = GradientQLearning(lambda state: jnp.log(state - 1.0))
    with pytest.raises(RuntimeError, match="not finite at step 0"):
        adm.learn(adm.problems.mountain_trail(), agent, key=key, steps=3)


def test_bad_input(key):
    spec = adm.Spec(adm.Discrete(3), adm.Discrete(2), np.float64(0.9))
    network = adm.Network(adm.Discrete(2), 2, hidden=(8,), key=key)
    with pytest.raises(ValueError, match="must give 3 values"):
        GradientQLearning(network=network).init(key, spec)
    with pytest.raises(ValueError, match="not both"):
        GradientQLearning(jnp.sin, network=network)
    with pytest.raises(TypeError, match="floating arrays"):
        GradientQLearning(network=jnp.sin)
    with pytest.raises(ValueError, match="Discrete actions"):
        GradientQLearning().init(key, adm.Spec(adm.Box(0.0, 1.0), adm.Discrete(2), spec.gamma))

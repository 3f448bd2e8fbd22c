"""The tree-search actor-critic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import policy_search as S
from tests.planning.searching import Orchard, solved_hex_world


@pytest.mark.thorough
def test_the_books_setting_finds_most_optimal_actions_on_hex_world(compilations):
    mdp, tiles, Q, _ = solved_hex_world()
    for seed in range(3):
        trained = S.tree_search_actor_critic(
            mdp,
            key=jax.random.key(seed),
            iterations=30,
            steps=20,
            states=tiles,
            simulations=100,
            exploration=5,
            epochs=1,
            optimizer=S.plain_step(1),
            critic=jax.tree_util.Partial(jnp.take, np.zeros(25)),
            critic_optimizer=S.plain_step(0.5),
        )
        assert seed == 0 or not compilations
        compilations.clear()
        logits, (U,) = jax.device_get((trained.policy.logits, trained.critic.args))
        assert (logits.argmax(1) == Q.argmax(1))[tiles].mean() >= 0.8
        assert np.corrcoef(U[tiles], Q.max(1)[tiles])[0, 1] > 0.8


class Counted(Orchard):
    """The policy sees a reading of the state, and not the state."""

    @property
    def observation_space(self):
        return adm.Box(0.0, 1.0, (2,))

    def observe(self, key, state, action=None):
        return jnp.stack([state / 5, 1 - state / 5])


@pytest.mark.thorough
def test_the_defaults_learn_an_own_problem_with_a_horizon(key, float32):
    """The policy sees no clock. At this price it needs none: plant up to four trees, then pick."""
    orchard = Counted(3.5)
    trained = S.tree_search_actor_critic(orchard, key=key, searches=16)
    best = 4 + 4 * 3.5
    assert adm.rollout(orchard, trained.policy.greedy(), key=key).value == best
    start = np.array([0.2, 0.8], np.float32)
    np.testing.assert_allclose(
        jax.jit(lambda critic: critic(start))(trained.critic), best, atol=0.5
    )


@pytest.mark.thorough
def test_the_defaults_balance_the_pole(key, float32):
    pole = adm.problems.cart_pole()
    policy = S.tree_search_actor_critic(pole, key=key).policy.greedy()
    assert adm.rollout(pole, policy, key=key, steps=500, episodes=16).value > 400


def test_bad_arguments_are_named(key):
    mdp = adm.problems.hex_world()
    with pytest.raises(TypeError, match="Discrete actions"):
        S.tree_search_actor_critic(adm.problems.simple_regulator(), key=key)
    with pytest.raises(ValueError, match=r"states\[1\] is outside"):
        S.tree_search_actor_critic(mdp, key=key, states=[0, 25])
    with pytest.raises(ValueError, match="first axis"):
        S.tree_search_actor_critic(mdp, key=key, states=3)

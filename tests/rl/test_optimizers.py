import jax
import optax
import pytest

import admjax as adm


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", [optax.polyak_sgd(0.1), optax.lbfgs()])
def test_an_optimizer_may_want_the_loss(optimizer, key):
    mdp = adm.DiscreteMDP([[[1], [1]]], [[0, 1]], 0.0)
    agent = adm.rl.GradientQLearning(lambda state: 1.0 + state, optimizer=optimizer, epsilon=0.5)
    policy = jax.tree.map(lambda leaf: leaf[0], adm.learn(mdp, agent, key=key, steps=99).policy)
    assert adm.rollout(mdp, policy, key=key, steps=1).value == 1

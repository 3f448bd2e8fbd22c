"""`Dynamics`, `Wrapper` and `collect`, on one walk that is written with keys and with noise."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax.core._interfaces.noise import from_key
from admjax.core._simulation.dynamics import Dynamics
from admjax.core._simulation.episodes import collect
from admjax.core._simulation.interaction import Interaction
from admjax.core._simulation.wrapper import Wrapper


class Walk(adm.Problem):
    """Pays its position and moves up by 1 or 2. The horizon pays 100."""

    gamma, horizon, noise = 0.5, 3, adm.Uniform()
    action_space, observation_space = adm.Discrete(1), adm.Discrete(99)

    def initial(self, noise):
        return 1

    def transition(self, state, action, noise):
        return state + 1 + (noise < 0.5), state, False

    def final_reward(self, state):
        return 100.0


class KeyedWalk(Walk):
    def reset(self, key):
        return 1

    def step(self, key, state, action):
        return state + 2, state, False


class Doubled(Wrapper):
    problem: adm.Problem

    def _move(self, state, action, inner):
        return inner._replace(reward=2 * inner.reward)


@pytest.mark.parametrize("walk", [Walk(), KeyedWalk()])
@pytest.mark.parametrize(
    ("left", "reward", "ended"), [(None, 8, False), (2, 8, False), (1, 58, True)]
)
def test_a_wrapper_takes_its_problems_noise_and_pays_its_final_reward(
    key, walk, left, reward, ended
):
    dynamics = Dynamics(Doubled(walk))
    noise, left = from_key(dynamics.noise, key), left and jnp.int32(left)
    step = dynamics.prepared().step(4, 0, noise, left)
    chex.assert_trees_all_equal(step, dynamics.step(4, 0, noise, left))
    assert step == (Dynamics(walk).step(4, 0, noise).state, reward, ended)


@pytest.mark.parametrize(
    ("resets", "cap", "rewards"),
    [(False, 9, [1, 3, 55, 0]), (False, 2, [1, 3, 0, 0]), (True, 2, [1, 3, 1, 3])],
)
def test_collect_stops_or_restarts_at_the_end_of_an_episode(resets, cap, rewards):
    def fold(total, visit):
        return total + visit.transition.reward, visit.taken * visit.transition.reward

    @jax.jit
    def run(stream):
        loop, times = Interaction(KeyedWalk(), adm.RandomPolicy()), jnp.arange(4)
        start = loop.start(stream, loop.init(stream))
        noise, zero = loop.noise_at(stream, times, start.memory), jnp.zeros(())
        return collect(loop, start, noise, times, cap=cap, total=zero, fold=fold, resets=resets)

    last, total, records = run((np.uint32(0), np.uint32(1)))
    assert records.tolist() == rewards and total == sum(rewards)
    assert last.terminated == (cap == 9) and last.status.running

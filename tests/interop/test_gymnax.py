import collections
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import admjax as adm
from admjax.interop import from_gymnax


class Countdown:
    """gymnax's interface: each action is taken off a number, and every step pays `params`."""

    default_params = 2.0

    def action_space(self, params):
        return types.SimpleNamespace(n=2)

    def observation_space(self, params):
        return types.SimpleNamespace(low=0, high=3, shape=(1,))

    def reset_env(self, key, params):
        return jnp.array([3]), 3

    def step_env(self, key, state, action, params):
        return jnp.array([state - action]), state - action, params, state - action == 0, {}


def test_an_episode_ends_absorbs_and_follows_its_parameters(key):
    def value(pay):
        problem = from_gymnax(Countdown(), pay, gamma=0.5)
        return adm.rollout(problem, lambda key, seen: 1, key=key, steps=9).value

    np.testing.assert_allclose(jax.vmap(value)(np.array([1.0, 2.0])), [1.75, 3.5])
    with pytest.raises(TypeError, match="unpack"):
        from_gymnax((Countdown(), 2.0))


Clock = collections.namedtuple("Clock", "time")
Limit = collections.namedtuple("Limit", "max_steps_in_episode")


class Endless(Countdown):
    """It pays 1 at every step, and leaves its time limit to the caller, as gymnax 1.1 does."""

    def reset_env(self, key, params):
        return jnp.array([3]), Clock(0)

    def step_env(self, key, state, action, params):
        return jnp.array([3]), Clock(state.time + 1), 1.0, False, {}


def test_the_time_limit_ends_an_episode(key, float32):
    def value(limit, **keywords):
        problem = from_gymnax(Endless(), Limit(limit), **keywords)
        return adm.rollout(problem, lambda key, seen: 1, key=key, steps=9).value

    assert value(4) == 4
    assert jax.vmap(value)(np.array([2, 5])).tolist() == [2, 5]
    assert from_gymnax(Endless(), Limit(4), horizon=7).horizon == 7


def test_an_environment_traces_its_functions_once():
    pytest.importorskip("gymnasium")
    traces = []

    class Counted(Countdown):
        def step_env(self, *arguments):
            traces.append(1)
            return super().step_env(*arguments)

    env = adm.interop.to_gymnasium(from_gymnax(Counted()))
    env.reset(seed=0)
    env.step(0)
    first = len(traces)
    assert env.step(1)[0].tolist() == [2] and len(traces) == first


def test_a_saved_problem_takes_its_environment_from_like(tmp_path):
    env, path = Countdown(), tmp_path / "countdown.adm"
    saved = from_gymnax(env, 3.0, gamma=0.5)
    adm.save(path, saved)
    assert eqx.tree_equal(adm.load(path, like=from_gymnax(env)), saved)
    with pytest.raises(ValueError, match="like="):
        adm.load(path)


def test_a_wrapper_that_would_be_skipped_is_refused():
    class Doubling:
        def __getattr__(self, name):
            return getattr(Countdown(), name)

    with pytest.raises(ValueError, match="Countdown itself, and would miss what Doubling"):
        from_gymnax(Doubling())


@pytest.mark.thorough
@pytest.mark.filterwarnings("default")
def test_gymnaxs_own_types_are_saved_and_its_wrappers_refused(tmp_path):
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    adm.save(tmp_path / "pole.adm", from_gymnax(env, params.replace(gravity=1.5)))
    assert adm.load(tmp_path / "pole.adm", like=from_gymnax(env)).params.gravity == 1.5
    with pytest.raises(ValueError, match="StickyActionWrapper"):
        from_gymnax(pytest.importorskip("gymnax.wrappers.purerl").StickyActionWrapper(env, 0.5))


@pytest.mark.thorough
@pytest.mark.filterwarnings("default")
def test_ppo_learns_on_gymnax(key, float32):
    gymnax = pytest.importorskip("gymnax")
    with jax.numpy_rank_promotion("allow"):
        for name in "Pendulum-v1", "Acrobot-v1", "Breakout-MinAtar", "FourRooms-misc":
            problem = from_gymnax(*gymnax.make(name))
            assert np.isfinite(adm.rollout(problem, adm.RandomPolicy(), key=key, steps=9).value)
        pole = from_gymnax(*gymnax.make("CartPole-v1"))
        policy = adm.policy_search.ppo(pole, key=key).policy
        assert adm.rollout(pole, policy, key=key, steps=500, episodes=64).value > 450


@pytest.mark.thorough
@pytest.mark.filterwarnings("default")
def test_pathwise_gradients_pass_through_gymnax_steps(key):
    pendulum = from_gymnax(*pytest.importorskip("gymnax").make("Pendulum-v1"))
    policy = Partial(lambda gain, key, seen: gain * seen[1:2], 0.5)
    sampling = {"key": key, "episodes": 8, "steps": 5}
    found = adm.policy_search.pathwise(pendulum, policy, **sampling)
    expected = adm.policy_search.finite_difference(pendulum, policy, delta=1e-5, **sampling)
    np.testing.assert_allclose(found.gradient.args[0], expected.gradient.args[0], rtol=1e-5)

import functools
import importlib.util

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec
from sweeps import thorough_but

import admjax as adm
from admjax import problems as P
from admjax.interop import from_gymnasium, register_gymnasium, to_gymnasium, to_pettingzoo
from tests.problems.catalogue import REQUIRED, SIZES

thorough = pytest.mark.thorough
# The checker's advice on Boxes that are not scaled to [-1, 1], or have no bounds.
lenient = pytest.mark.filterwarnings("ignore:.*(Box|normalized)")


def coin(**keywords):
    """Action 0 ends the episode half the time, and then pays 2. State 1 does not offer action 1."""
    T = [[[0, 0.5, 0.5], [0, 1, 0]]] * 2 + [[[0, 0, 1]] * 2]
    rewards = np.zeros((3, 2, 3))
    rewards[:2, 0, 2] = 2
    mask, terminal = [[1, 1], [1, 0], [1, 1]], [0, 0, 1]
    return adm.DiscreteMDP(T, rewards, 0.9, start=0, terminal=terminal, mask=mask, **keywords)


def ids():
    register_gymnasium()
    return [name for name in P.__all__ if f"admjax/{name}-v0" in gymnasium.registry]


def test_ids_cover_the_problems_of_one_player():
    assert {"hex_world", "cart_pole", "tiger", "garnet"} <= set(ids())
    assert not {"commute_network", "prisoners_dilemma", "lost_hiker"} & set(ids())
    env = gymnasium.make("admjax/cliff_walking-v0", max_episode_steps=1, render_mode="ansi")
    env.reset()
    assert env.step(0)[:4] == (24, -1, False, True)
    assert "\n@ · · " in env.render()
    again = gymnasium.make(type(env.spec).from_json(env.spec.to_json()))
    assert again.reset()[0] == 36
    with pytest.raises(ValueError, match="seed must be"):
        gymnasium.make("admjax/garnet-v0", seed=2**32, **SIZES["garnet"])


@lenient
@pytest.mark.parametrize("name", thorough_but(ids(), {"hex_world", "cart_pole"}))
@pytest.mark.sweep
def test_the_checker_passes(name):
    arguments = SIZES.get(name, {}) | REQUIRED.get(name, {})
    check_env(gymnasium.make(f"admjax/{name}-v0", unavailable_reward=-1, **arguments).unwrapped)


def test_masks_means_and_refusals():
    env = to_gymnasium(coin())
    with pytest.raises(RuntimeError, match="reset first"):
        env.step(0)
    env.reset(seed=0)
    state, _, _, _, info = env.step(1)
    assert (state, info["mean"], info["action_mask"].tolist()) == (1, 0, [1, 0])
    assert env.action_masks().tolist() == [True, False]
    for action, message in (1, "State 1 does not offer action 1"), (2, "0 to 1"), (0.0, "integer"):
        with pytest.raises(ValueError, match=message):
            env.step(action)
    assert env.step(0)[-1]["mean"] == 1

    with pytest.raises(ValueError, match="unavailable_reward must be finite"):
        to_gymnasium(coin(), unavailable_reward=-np.inf)
    forgiving = to_gymnasium(coin(), unavailable_reward=-5)
    forgiving.reset()
    assert [forgiving.step(1)[:3] for _ in range(2)] == [(1, 0, False), (1, -5, False)]


class Loose(adm.Problem):
    """It starts a real state as a whole number, and words its mask and flags in plain Python."""

    gamma = 0.9
    action_space, observation_space = adm.Discrete(2), adm.Box(0, 9)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state + 0.25, 1, False

    def available(self, state):
        return [1, 0]


def test_a_problem_is_read_as_rollout_reads_it():
    env = to_gymnasium(Loose())
    env.reset()
    for expected in 0.25, 0.5:
        observation, reward, *_, info = env.step(0)
        assert (observation.tolist(), reward) == ([expected], 1)
    assert info["action_mask"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="does not offer"):
        env.step(1)


def test_an_action_that_is_not_finite_is_refused():
    env = to_gymnasium(P.simple_regulator())
    env.reset()
    with pytest.raises(ValueError, match="finite numbers"):
        env.step([np.nan])
    with pytest.raises(TypeError, match="Only Discrete"):
        env.action_masks()


def test_a_vector_restarts_on_the_step_after_an_end():
    envs = to_gymnasium(coin(horizon=2), num_envs=4000)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    step = functools.partial(envs.step, np.zeros(4000, int))
    states, rewards, ended, _, info = step()
    assert abs(ended.mean() - 0.5) < 0.04 and (info["mean"] == 1).all()
    np.testing.assert_array_equal([states, rewards], [1 + ended, 2 * ended])
    states, rewards, expired, truncated, _ = step()
    assert not (states[ended].any() or rewards[ended].any() or truncated.any())
    np.testing.assert_array_equal(expired, ~ended)
    states, _ = envs.unwrapped.reset(options={"reset_mask": np.arange(4000) < 2000})
    assert not states[:2000].any() and states[2000:].any()


def table_values(table, gamma):
    """Value iteration straight on Gymnasium's table."""
    U = np.zeros(len(table))
    for _ in range(60):
        U = [
            max(sum(p * (r + gamma * U[t] * (not end)) for p, t, r, end in row) for row in rows)
            for rows in (table[state].values() for state in table)
        ]
    return U


@pytest.mark.parametrize(
    ("name", "n_states"),
    [("FrozenLake-v1", 16), ("CliffWalking-v1", 49), pytest.param("Taxi-v4", 501, marks=thorough)],
)
def test_a_table_gives_its_exact_values(name, n_states):
    env = gymnasium.make(name)
    mdp, expected = from_gymnasium(env.unwrapped, gamma=0.7), table_values(env.unwrapped.P, 0.7)
    solution = adm.solve(mdp, tol=1e-9)
    assert mdp.n_states == n_states
    np.testing.assert_allclose(np.asarray(solution.U)[: len(expected)], expected, atol=1e-7)
    value = env.unwrapped.initial_state_distrib @ expected
    np.testing.assert_allclose(solution.value, value, atol=1e-7)


def test_the_shortest_time_limit_is_the_horizon(float32):
    cliff = gymnasium.make("CliffWalking-v1", max_episode_steps=9)
    assert from_gymnasium("FrozenLake-v1", gamma=1).horizon == 100
    mdp = from_gymnasium(gymnasium.wrappers.TimeLimit(cliff, 20), gamma=1)
    assert adm.solve(mdp).value == -9  # The goal is 13 steps away.


def test_a_table_that_would_mislead_is_refused():
    lake = gymnasium.make("FrozenLake-v1")
    with pytest.raises(ValueError, match="TransformReward"):
        from_gymnasium(gymnasium.wrappers.TransformReward(lake, abs), gamma=0.9)
    with pytest.raises(ValueError, match="NormalizeReward"):
        from_gymnasium(gymnasium.wrappers.NormalizeReward(lake), gamma=0.9)
    from_gymnasium(gymnasium.wrappers.RecordEpisodeStatistics(lake), gamma=0.9)
    with pytest.raises(ValueError, match="fickle_passenger"):
        from_gymnasium(gymnasium.make("Taxi-v4", fickle_passenger=True), gamma=0.9)
    with pytest.raises(TypeError, match="no transition table"):
        from_gymnasium("CartPole-v1", gamma=0.9)
    for outcomes in [(1.0, -1, 0.0, False)], [(1.0, 1.5, 0.0, False)], (1.0, 1, 0.0, False):
        lake.unwrapped.P[3][1] = outcomes
        with pytest.raises(ValueError, match=r"P\[3\]\[1\] has"):
            from_gymnasium(lake, gamma=0.9)
    lake.unwrapped.action_space = gymnasium.spaces.Discrete(4, start=1)
    with pytest.raises(ValueError, match="start at 0"):
        from_gymnasium(lake, gamma=0.9)


@pytest.mark.parametrize("name", thorough_but(["lost_hiker", "lake", "intersection"], {"lake"}))
def test_games_pass_the_parallel_api_test(name):
    build = functools.partial(to_pettingzoo, getattr(P, name)(), max_episode_steps=5)
    parallel_api_test(build(), num_cycles=9)
    parallel_seed_test(build, num_cycles=9)


def test_each_player_gets_its_own_payoff():
    game = P.prisoners_dilemma()
    env = to_pettingzoo(game)
    env.reset()
    assert [*env.step({"player_1": 1, "player_0": 0})[1].values()] == game.R[:, 0, 1].tolist()
    with pytest.raises(TypeError, match="Use to_pettingzoo"):
        to_gymnasium(game)


@thorough
@lenient
def test_a_game_passes_the_test_of_turns():
    api_test(parallel_to_aec(to_pettingzoo(P.lake(), max_episode_steps=5)), num_cycles=9)


@thorough
def test_a_vector_ends_and_restarts_as_gymnasiums_own():
    build = functools.partial(to_gymnasium, P.cliff_walking(), max_episode_steps=13)
    pair = build(num_envs=2), gymnasium.vector.SyncVectorEnv([build] * 2)
    np.testing.assert_equal(*(envs.reset(seed=0) for envs in pair))
    # The first walks to the goal on the very step of its limit, and the second is truncated.
    for action in [0, *[1] * 11, 2, 0, 0]:
        ours, theirs = (envs.step(np.array([action, 0])) for envs in pair)
        np.testing.assert_equal(ours[:4], theirs[:4])


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'admjax\[gymnasium\]'"):
        to_gymnasium(coin())


@thorough
@pytest.mark.filterwarnings("default")
def test_an_outside_trainer_learns():
    baselines = pytest.importorskip("stable_baselines3")
    mdp = P.hex_world()
    env = to_gymnasium(mdp, max_episode_steps=50)
    trained = baselines.PPO("MlpPolicy", env, gamma=0.9, n_steps=512, seed=0).learn(20_000)
    policy = trained.predict(np.arange(mdp.n_states), deterministic=True)[0]
    assert adm.evaluate(mdp, policy).value > 0.8 * adm.solve(mdp).value

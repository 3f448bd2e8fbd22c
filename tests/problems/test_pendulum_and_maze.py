"""The two problems on which training is judged."""

import gymnasium
import jax
import numpy as np
import pytest

import admjax as adm


def test_the_pendulum_follows_gymnasium_step_by_step(key):
    """Torques past the limit pump the rod through whole turns, up to its greatest speed."""
    pendulum, env = adm.problems.pendulum(), gymnasium.make("Pendulum-v1")
    runs = adm.rollout(pendulum, lambda _, seen: 0.3 + seen[2:], key=key, episodes=4, record=True)
    runs = jax.device_get(runs)
    assert abs(runs.states[..., 1]).max() == 8 and abs(runs.states[..., 0]).max() > 20
    for episode in range(4):
        env.reset()
        env.unwrapped.state, total = runs.states[episode, 0], 0
        for time, action in enumerate(runs.actions[episode]):
            seen, reward, terminated, truncated, _ = env.step(action)
            np.testing.assert_allclose(runs.observations[episode, time + 1], seen, atol=1e-6)
            np.testing.assert_allclose(runs.rewards[episode, time], reward, atol=1e-9)
            assert not terminated and truncated == (time == 199)
            total += reward
        assert runs.lengths[episode] == 200 and runs.returns[episode] == pytest.approx(total)
    for name in "action_space", "observation_space":
        ours, theirs = getattr(pendulum, name), getattr(env, name)
        np.testing.assert_array_equal([ours.low, ours.high], [theirs.low, theirs.high])
    corners = [pendulum.initial(np.full(2, end)) for end in (0.0, 1.0)]
    np.testing.assert_allclose(corners, [[-np.pi, -1], [np.pi, 1]])


@pytest.mark.parametrize("length", [1, 20])
def test_the_maze_shows_its_sign_only_at_the_far_end_from_the_turn(length):
    maze = adm.problems.t_maze(length)
    assert adm.solve(maze.mdp).value == pytest.approx(4 * 0.98 ** (length + 1))
    T, R, O = map(np.asarray, (maze.T, maze.R, maze.O))
    for side, state in enumerate(np.flatnonzero(maze.start)):
        seen = []
        for _ in range(length + 1):
            state = T[state, 0].argmax()
            seen.append(maze.observations[O[0, state].argmax()])
        assert seen == [("sign-left", "sign-right")[side], *["corridor"] * (length - 1), "junction"]
        np.testing.assert_allclose(R[state], [-0.1, 0, *np.roll([4, -0.1], side)])

"""2048, against a line-by-line version on lists."""

import collections
import functools
import itertools

import jax
import numpy as np
import pytest
from figures import assert_figure

import admjax as adm

STUCK = np.indices((4, 4)).sum(0) % 2 + 1


def moved(board, action):
    """The board before its new tile, and the score."""
    lines, score = [], 0
    for line in np.rot90(board, -action).tolist():
        tiles, merged = [tile for tile in line if tile], []
        while tiles:
            merged.append(tiles.pop(0))
            if tiles[:1] == merged[-1:]:
                merged[-1] = tiles.pop(0) + 1
                score += 2 ** merged[-1]
        lines.append(merged + [0] * (4 - len(merged)))
    return np.rot90(lines, action), score


@jax.jit
def listed(game, boards, actions):
    return jax.vmap(game.outcomes)(boards, actions), jax.vmap(game.available)(boards)


@functools.cache
def random_games():
    game, key = adm.problems.game_2048(), jax.random.key(0)
    runs = adm.rollout(game, adm.RandomPolicy(), key=key, steps=500, episodes=2000)
    assert runs.terminated.all()
    return runs


def row_checksum():
    boards = np.zeros((12**4, 4, 4), np.int32)
    boards[:, 0] = list(itertools.product(range(12), repeat=4))
    (_, after, rewards), available = jax.device_get(
        listed(adm.problems.game_2048(), boards, np.zeros(len(boards), int))
    )
    # The last outcome puts its tile in the far corner.
    return [available[:, 0].sum(), rewards[:, 0].sum(), after[:, -1, 0, 0].sum()]


COMPUTE = {
    "game_2048.row_checksum": row_checksum,
    "game_2048.random_score": lambda: random_games().value,
    "game_2048.random_length": lambda: np.mean(random_games().lengths),
}


@pytest.mark.parametrize("name", COMPUTE)
def test_figure(name):
    assert_figure(name, COMPUTE[name]())


def test_moves_masks_and_outcomes():
    rng, count = np.random.default_rng(0), 300
    boards = rng.integers(1, 5, (count, 4, 4)) + 13 * (rng.random((count, 1, 1)) < 0.2)
    boards *= rng.random(boards.shape) < rng.uniform(0.1, 1.5, (count, 1, 1))
    boards[0], actions = STUCK, rng.integers(4, size=count)
    game = adm.problems.game_2048(p_two=0.75, illegal_reward=-1)
    outcomes, masks = jax.device_get(listed(game, boards, actions))
    for board, action, mask, probs, states, rewards in zip(
        boards, actions, masks, *outcomes, strict=True
    ):
        assert mask.tolist() == [(moved(board, a)[0] != board).any() for a in range(4)]
        after, score = moved(board, action)
        assert (rewards == (score if mask[action] else -1 * mask.any())).all()
        found, expected = collections.Counter(), {}
        for p, state in zip(probs[probs > 0], states[probs > 0], strict=True):
            found[tuple(state.ravel())] += p
        free = np.flatnonzero(after == 0)
        for cell, (tile, p) in itertools.product(free, [(1, 0.75), (2, 0.25)]):
            expected[tuple(after.ravel() + tile * (np.arange(16) == cell))] = p / len(free)
        assert dict(found) == pytest.approx(expected if mask[action] else {tuple(board.ravel()): 1})


def test_steps_and_starts_follow_the_outcomes():
    game, board = adm.problems.game_2048(p_two=0.75), np.diag([1, 2, 3, 0]).astype(np.int32)
    grid = (np.indices((13, 4)).reshape(2, -1).T + 0.5) / (13, 4)

    @jax.jit
    def everything(game):
        steps = jax.vmap(game.transition, (None, None, 0))(board, 1, grid)
        return steps.state, game.outcomes(board, 1), jax.vmap(game.initial)(np.stack([grid] * 2, 1))

    drawn, (probs, states, _), starts = jax.device_get(everything(game))
    np.testing.assert_allclose(
        (drawn[None] == states[:, None]).all((2, 3)).mean(1)[probs > 0], probs[probs > 0]
    )
    assert ((starts > 0).sum((1, 2)) == 2).all() and (starts == 2).sum() == 2 * 13


def test_bad_input_is_refused(key):
    with pytest.raises(ValueError, match="p_two must be in"):
        adm.problems.game_2048(p_two=1.5)
    with pytest.raises(ValueError, match="4 x 4"):
        adm.problems.game_2048().available(np.zeros(16, int))


@pytest.mark.slow
def test_planners_beat_random_play(key, float32):
    game, P = adm.problems.game_2048(), adm.planning
    for planner in (
        P.ForwardSearch(game, depth=2),
        P.RolloutLookahead(game, depth=10, samples=8),
        P.MCTS(game, depth=10, simulations=32, rollout_policy=adm.RandomPolicy()),
    ):
        assert adm.rollout(game, planner, key=key, steps=3000, episodes=4).value > 3000


def test_a_board_of_tile_values_is_refused():
    game, board = adm.problems.game_2048(), np.diag([2, 4, 256, 0])
    with pytest.raises(ValueError, match=r"Cell \(2, 2\) holds 256"):
        game.available(board)
    assert np.isnan(jax.jit(game.transition)(board, 0, np.zeros(2)).reward)

import jax
import numpy as np
import pytest

import admjax as adm
from tests.games.teams import random_game


def factored():
    """Two variables, of which the first heeds only player 1, and the dense table they make."""
    rng, dense = np.random.default_rng(0), random_game(0, states=6, team=False)
    x, y = rng.dirichlet(np.ones(2), (6, 1, 3)), rng.dirichlet(np.ones(3), (6, 2, 3))
    T = (x[..., None] * y[..., None, :]).reshape(6, 2, 3, 6)
    return adm.replace(dense, T={"x": x, "y": y}), T


def test_steps_and_observations_follow_the_tables(key):
    (game, T), count = factored(), 40_000
    np.testing.assert_allclose(game.T, T)
    np.testing.assert_allclose(adm.replace(game, gamma=0.5).T, T)

    def draw(key):
        move, look = jax.random.split(key)
        step = game.step(move, 4, (1, 2))
        return step, game.observe(look, step.state, (1, 2))

    step, seen = jax.device_get(
        jax.jit(lambda key: jax.vmap(draw)(jax.random.split(key, count)))(key)
    )
    shares = np.bincount(np.ravel_multi_index((step.state, *seen), (6, 3, 2)), minlength=36) / count
    expected = (T[4, 1, 2, :, None, None] * np.asarray(game.O)[1, 2]).ravel()
    assert (abs(shares - expected) <= 4.5 * np.sqrt(expected / count) + 1 / count).all()
    assert (step.reward == np.asarray(game.R)[None, :, 4, 1, 2]).all()


@pytest.mark.thorough
def test_learn_runs_a_factored_game_at_its_exact_value(key):
    game = adm.replace(factored()[0], gamma=1.0)
    policy = adm.RandomPolicy(), [2, 0]
    totals = np.asarray(adm.learn(game, policy, key=key, steps=4, runs=20_000).total_reward)
    error = totals.mean(0) - np.asarray(adm.evaluate(game, policy, horizon=4).value)
    assert (abs(error) < 4 * totals.std(0) / np.sqrt(20_000)).all()


def test_the_predators_stay_factored():
    team = adm.problems.collaborative_predator_prey()
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(team)) < 10**7


def changed(table, at, value):
    table = np.array(table)
    table[at] = value
    return table


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {"T": changed(t.T, (1, 0, 2, 0), 0.6)},
            r"T at state 1 \('right'\), .* \('listen'\), player 1's action 2 .* 1.1,",
        ),
        (
            lambda t: {"O": changed(t.O, (0, 1, 1, 0, 1), -1)},
            "probability -1 at .*player 1's observation 1",
        ),
        (lambda t: {"R": changed(t.R, (1, 0, 2, 2), 7)}, "player 0 gets -20 and player 1 gets 7"),
        (
            lambda t: {"R": changed(np.asarray(t.R)[0], (1, 1, 0), np.nan)},
            "reward at state 1 .* is nan",
        ),
        (lambda t: {"R": np.zeros((2, 3))}, r"R must have shape .* \(2, 3, 3\)"),
        (lambda t: {"T": np.ones((3, 3, 2, 2)) / 2}, r"T must have shape .* \(2, 3, 3, 2\)"),
        (lambda t: {"T": {"x": np.ones((2, 1, 1, 1))}}, "do not make 2 states"),
        (lambda t: {"T": {"x": np.ones((2, 2, 1, 2)) / 2}}, r"T\['x'\] must have shape"),
        (lambda t: {"O": np.ones((3, 3, 2, 4)) / 4}, "an observation axis for each player"),
        (lambda t: {"observations": ["left", "right"]}, "one list of labels for each"),
        (lambda t: {"start": 2}, "outside 0 to 1"),
        (lambda t: {"start": [0.5, 0.6]}, "start sum to 1.1"),
    ],
)
def test_faults_are_named(change, message):
    team = adm.problems.lost_hiker()
    with pytest.raises(ValueError, match=message):
        adm.replace(team, **change(team))


def test_indices_out_of_range_are_never_clamped(key):
    team = adm.problems.lost_hiker()
    with pytest.raises(ValueError, match="Player 1's action 3 is outside"):
        team.transition(0, (0, 3), np.zeros(1))
    pay = jax.jit(lambda state, action: team.step(key, state, (0, action)).reward)
    assert np.isnan([pay(0, 3), pay(-1, 0)]).all() and pay(0, 1).tolist() == [4, 4]

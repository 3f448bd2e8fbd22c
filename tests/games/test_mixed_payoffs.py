"""Simple games in which a few payoffs dwarf the others, against answers in fractions."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import games
from admjax.games._normal_form import correlated_equilibrium


def samples(count):
    """3 x 3 games with shared crashes, with huge stakes and zero sum, and with any sizes at all."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        R, huge = rng.normal(size=(2, 3, 3)), 10 ** rng.uniform(5, 13)
        yield np.where(rng.random((3, 3)) < 0.3, -huge, R)
        A = R[0] * np.where(rng.random((3, 3)) < 0.6, huge, 1)
        yield np.stack([A, -A])
        yield R * 10 ** rng.uniform(-12, 12, R.shape)


def indifferent(M, rows, columns):
    """The mixture of `columns` that makes just `rows` best, if any, by cross products."""
    steps = M[np.ix_(rows[1:], columns)] - M[rows[0], list(columns)]
    weights = np.zeros(3, object)
    if len(rows) == 3:
        weights[:] = np.cross(*steps)
    else:
        weights[list(columns)] = [steps[0, 1], -steps[0, 0]] if len(steps) else Fraction(1)
    weights /= weights.sum() or 1
    fits = (weights[list(columns)] > 0).all() and (M @ weights).max() == M[rows[0]] @ weights
    return weights if fits else None


def equilibria(game):
    A, B = np.vectorize(Fraction)(np.asarray(game.R, float).astype(object))
    supports = [[*itertools.combinations(range(3), size)] for size in (1, 2, 3)]
    pairs = [
        (indifferent(B.T, columns, rows), indifferent(A, rows, columns))
        for same in supports
        for rows, columns in itertools.product(same, same)
    ]
    return np.array([np.hstack((x, y)) for x, y in pairs if x is not None and y is not None], float)


def test_lists_and_paths_hold_the_true_equilibria(float32):
    for game in map(adm.SimpleGame, samples(8)):
        true = equilibria(game)
        lists = games.nash_equilibria(game), games.support_enumeration(game)
        assert [len(each) for each in lists] == [len(true)] * 2
        assert len(games.pure_equilibria(game)) == ((true > 0).sum(1) == 2).sum()
        ends = [games.lemke_howson(game, label=label) for label in range(6)]
        for found in itertools.chain(ends, *lists):
            assert found.converged and abs(np.hstack(found.policy) - true).max(1).min() < 1e-4


def test_a_small_loss_among_huge_stakes_is_no_tie(float32):
    A = np.array([[0, -0.03, 2e6], [-4e6, -5e6, 3e6], [-7e6, -1e6, -6e6]])
    game = adm.SimpleGame((A, -A))
    for (only,) in games.nash_equilibria(game), games.pure_equilibria(game):
        assert only.value[0] == np.float32(-0.03) and only.regret == 0


def test_what_a_sum_leaves_of_zero_is_a_tie(precision):
    A = np.array([[0.3 - (0.1 + 0.2), 1], [0, 0.5]])
    game = adm.SimpleGame((A, A.T))
    assert games.dominant_strategy_equilibrium(game).converged
    assert len(games.pure_equilibria(game)) == 3


@pytest.mark.thorough
def test_each_game_of_a_batch_follows_its_own_path(float32):
    R, labels = np.array([*samples(8)], np.float32), np.arange(24) % 6

    def end(R, label):
        return games.lemke_howson(adm.SimpleGame(R), label=label).policy

    alone = [np.hstack(end(*each)) for each in zip(R, labels, strict=True)]
    np.testing.assert_allclose(np.hstack(jax.jit(jax.vmap(end))(R, labels)), alone, atol=1e-4)


def test_a_correlated_equilibrium_is_obeyed_and_no_worse_than_any_nash(float32):
    for game in map(adm.SimpleGame, samples(15)):
        R, found = np.asarray(game.R, float), games.correlated_equilibrium(game)
        lottery = np.asarray(found.distribution, float)
        for own, told in (R[0], lottery), (R[1].T, lottery.T):
            gains = (own[None] - own[:, None]) * told[:, None]
            assert (
                gains.sum(-1) <= 1e-5 * abs(gains).sum(-1) + 1e-11 * abs(own * told).sum()
            ).all()
        best = max(row[:3] @ R.sum(0) @ row[3:] for row in equilibria(game))
        assert (R * lottery).sum() >= best - 1e-5 * abs(R * lottery).sum()


def with_dominated_actions(R, count):
    """Each player's added actions pay it less than any of its own three, so none is ever told."""
    rng = np.random.default_rng(0)
    wide = R[:, *np.ix_(*rng.integers(3, size=(2, count)))] * rng.uniform(0.5, 1, (2, count, count))
    wide[:, :3, :3] = R
    wide[0, 3:], wide[1, :, 3:] = (-2 * abs(own).max() for own in R)
    return wide


@pytest.mark.parametrize("brief_work", [pytest.param(10**6, marks=pytest.mark.thorough), 0])
def test_dominated_actions_change_no_correlated_value(brief_work, monkeypatch):
    monkeypatch.setattr(correlated_equilibrium, "_BRIEF_WORK", brief_work)
    for R in samples(10):
        small, large = (
            games.correlated_equilibrium(adm.SimpleGame(each))
            for each in (R, with_dominated_actions(R, 10))
        )
        size = abs(R * np.asarray(small.distribution)[None]).sum()
        assert abs(np.sum(large.value) - np.sum(small.value)) <= 1e-5 * size


@pytest.mark.parametrize("shape", [(2, 4, 5), (3, 2, 3, 3)])
def test_long_decimals_agree_with_floating_point_on_ordinary_payoffs(shape, monkeypatch):
    R = np.random.default_rng(0).normal(size=(4, *shape))

    def least_values():
        each = map(adm.SimpleGame, [*R, *R.round()])
        return [min(games.correlated_equilibrium(g, objective="egalitarian").value) for g in each]

    floating = least_values()
    monkeypatch.setattr(correlated_equilibrium, "_HUGE", 1e-3)
    np.testing.assert_allclose(least_values(), floating, atol=1e-7)


def test_a_correlated_equilibrium_is_proved_the_best_or_reported(monkeypatch):
    small = [games.correlated_equilibrium(adm.SimpleGame(R)) for R in samples(10)]
    for name in "_BRIEF_WORK", "_MOST_WORK":
        monkeypatch.setattr(correlated_equilibrium, name, 0)
    proved = []
    for R, best in zip(samples(10), small, strict=True):
        found = games.correlated_equilibrium(adm.SimpleGame(R), throw=False)
        proved.append(bool(found.converged))
        if found.converged:
            size = abs(R * np.asarray(best.distribution)[None]).sum()
            assert abs(np.sum(found.value) - np.sum(best.value)) <= 1e-5 * size
        else:
            with pytest.raises(RuntimeError, match="short of the best"):
                games.correlated_equilibrium(adm.SimpleGame(R))
    assert any(proved) and not all(proved)

import itertools

import jax
import numpy as np
import pytest
from figures import assert_figure
from pomdp_reference import kernel, tree_q

import admjax as adm

P = adm.problems


def test_tables_and_updates_match_the_figures():
    def updated(pomdp, belief, action, observation):
        weights = np.asarray(belief) @ kernel(pomdp)[action, observation]
        return weights / weights.sum()

    machine, catch = P.machine_replacement(), P.catch()
    assert_figure("crying_baby.update", updated(P.crying_baby(), [0.8, 0.2], 2, 0)[1])
    assert_figure("machine_replacement.reward", machine.mdp.rewards)
    assert_figure("machine_replacement.update", updated(machine, machine.start, 1, 1))
    assert_figure("catch.reward_row", np.asarray(catch.mdp.rewards)[1, [0, 3, 9]])
    assert_figure("catch.update", updated(catch, catch.start, 4, 0))


def test_catch_has_the_stated_optima():
    def q(gamma):
        catch = P.catch(gamma=gamma)
        return np.array([tree_q(catch, catch.start, horizon) for horizon in range(1, 6)])

    assert_figure("catch.horizon_values", q(0.9).max(1))
    assert_figure("catch.horizon_values_undiscounted", q(1).max(1))
    assert_figure("catch.first_actions", q(1).argmax(1))


def test_the_tram_wraps_around():
    tram = P.tram_loop(4, tunnels=[1], p_move=[0.25, 0.75])
    np.testing.assert_array_equal(np.asarray(tram.T)[3, 0], [0.75, 0, 0, 0.25])
    np.testing.assert_allclose(np.asarray(tram.O)[0, :, 1], [0.2, 0.9, 0.2, 0.2])


def test_rock_sample_follows_its_rules_in_every_state():
    rocks = [(1, 2), (2, 0)]
    pomdp = P.rock_sample(3, rocks, half_distance=2, r_bad=-7, r_exit=4)
    successors, R, O = map(np.asarray, (pomdp.mdp.successors, pomdp.mdp.rewards, pomdp.O))
    moves = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0)}
    for x, y, marks in itertools.product(range(3), range(3), ("BB", "BG", "GB", "GG")):
        s = pomdp.states.index(f"x{x}y{y}-{marks}")
        assert pomdp.start.tolist()[s] == 0.25 * ((x, y) == (0, 1))
        for a, action in enumerate(pomdp.actions):
            (dx, dy), left, reward, seen = moves.get(action, (0, 0)), list(marks), 0, [1, 0, 0]
            if action == "sample" and (x, y) in rocks:
                rock = rocks.index((x, y))
                reward, left[rock] = 10 if marks[rock] == "G" else -7, "B"
            if action.startswith("check"):
                right = (1 + 2 ** -(np.hypot(*np.subtract(rocks[a - 5], (x, y))) / 2)) / 2
                seen = [0, right, 1 - right] if marks[a - 5] == "G" else [0, 1 - right, right]
            reached = f"x{max(x + dx, 0)}y{np.clip(y + dy, 0, 2)}-{''.join(left)}"
            expected = ("done", 4) if x + dx == 3 else (reached, reward)
            assert (pomdp.states[successors[s, a, 0]], R[s, a]) == expected
            np.testing.assert_allclose(O[a, s], seen)


@pytest.mark.thorough
def test_rock_sample_stays_sparse_and_has_no_limit_without_tables():
    pomdp = P.rock_sample()
    assert (pomdp.n_states, pomdp.n_actions) == (12545, 13)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pomdp)) < 10**7
    with pytest.raises(ValueError, match="tabular=False"):
        P.rock_sample(40, 40)
    adm.check_contract(P.rock_sample(2, 3, tabular=False))
    one, other = (P.rock_sample(40, 40, seed=seed, tabular=False) for seed in (0, 1))
    assert len(set(one.rocks)) == 40
    assert one.rocks != other.rocks


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("tiger", {"accuracy": 1.2}, "accuracy must be in"),
        ("catch", {"scale": 0}, "scale must be positive"),
        ("catch", {"distances": []}, "distances must have shape"),
        ("tram_loop", {"tunnels": [12]}, "tunnels must be stops from 0 to 11, not 12"),
        ("tram_loop", {"p_move": [0.5, 0.4]}, "p_move sum to 0.9"),
        ("tram_loop", {"n": 10**9}, "past the limit"),
        ("rock_sample", {"n": 2, "rocks": 5}, "rocks must be at most 4"),
        ("rock_sample", {"rocks": [(0, 0), (0, 0)]}, "rocks must be different"),
        ("rock_sample", {"rocks": [(0, 7)]}, "cells from 0 to 6"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(P, name)(**arguments)


def test_catch_is_labelled_by_value_unless_given_arrays():
    assert (P.catch().states[1], P.catch().actions[3]) == ("skill 40", "throw 40")
    assert P.catch(distances=np.arange(3.0)).actions == P.catch(distances=[5] * 3).actions

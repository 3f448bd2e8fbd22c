"""Awkward labels, numbers that are not finite, and arguments that do not belong together."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import admjax as adm
from admjax import plot, problems
from admjax.plot._style import wrapped

LONG = r"$\nope$ " + "word " * 200 + "\tend"
AXES = {"xlabel": "x", "ylabel": "y"}
ROOM, BABY, CAR = adm.models.from_grid("S.G", 0.9), problems.crying_baby(), problems.mountain_car()
CONTROLLER = adm.pomdps.Controller([2, 0], [[1, 0], [0, 0]])


def stacked(tree):
    return jax.tree.map(lambda leaf: np.stack([leaf, leaf]), tree)


def defect():
    return adm.games.dominant_strategy_equilibrium(problems.prisoners_dilemma())


def wordy():
    names = dict.fromkeys(("states", "actions", "observations"), (LONG, "b"))
    even = np.full((2, 2, 2), 0.5)
    return adm.DiscretePOMDP(even, np.eye(2), even, 0.9, **names)


@pytest.mark.parametrize(
    "draw",
    [
        lambda ax: plot.values(wordy().mdp, [1, 2], [0, 1], label=LONG, ax=ax),
        lambda ax: plot.beliefs(wordy(), [0.5, 0.5], truth=LONG, ax=ax),
        lambda ax: plot.controller(wordy(), adm.pomdps.Controller([0, 1], [[0, 1]] * 2), ax=ax),
        lambda ax: plot.curves({LONG: ([0, 1], [0, 1])}, xlabel=LONG, ylabel=LONG, ax=ax),
        lambda ax: plot.pareto([[1, 2], [2, 1]], labels=[LONG, "b"], **AXES, ax=ax),
        lambda ax: plot.simplex({"": [1, 0, 0]}, corners=[LONG] * 3, ax=ax),
    ],
)
def test_a_long_label_keeps_its_ends_and_leaves_room_for_the_picture(draw, shown):
    ax = draw(Figure(figsize=(7, 4.5), dpi=50, layout="compressed").add_subplot())
    texts = shown(ax)
    assert any(text.startswith(r"$\nope$") for text in texts)
    assert any(text.endswith("end") for text in texts)
    assert ax.get_position().width > 0.25


@pytest.mark.parametrize("label", ["", "a", " a  b", "one\ntwo\nthree", "x" * 28])
def test_a_short_label_is_untouched(label):
    assert wrapped(label) == label


def test_values_that_cannot_be_drawn_are_owned_up_to(ax, shown):
    assert "Value (partly not finite)" in shown(plot.values(ROOM, [1, np.nan, -np.inf], ax=ax))
    assert plot.values(BABY.mdp, [np.inf] * 2, ax=ax).get_xlabel() == "Value (not finite)"


def test_close_values_are_told_apart(ax, shown):
    assert {"1000.00", "1000.25"} <= set(shown(plot.values(ROOM, [1000, 1000.25, 1000.5], ax=ax)))


def test_a_curve_runs_from_left_to_right(ax):
    line = plot.curves({"a": ([2, 0, 1], [4, 0, 1])}, **AXES, ax=ax).lines[0]
    assert line.get_xydata().tolist() == [[0, 0], [1, 1], [2, 4]]


def test_a_belief_over_many_states_is_one_artist(ax):
    rocks = problems.rock_sample(4, 4)
    plot.beliefs(rocks, np.full(257, 1 / 257), ax=ax)
    assert not ax.patches and len(ax.collections[0].get_segments()) == 257


def test_a_solution_stands_for_its_policy(ax):
    solution = adm.mdps.Solution(None, None, np.array([1, 1, 0]), *[None] * 6)
    assert plot.values(ROOM, policy=solution, ax=ax).collections[1].U.min() > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.values(stacked(ROOM), [1, 2, 3]), "stack of 2. Of a batch"),
        (lambda: plot.values(ROOM, np.ones((2, 3))), "Of a batch"),
        (lambda: plot.controller(BABY, stacked(CONTROLLER)), "stack of 2. Of a batch"),
        (lambda: plot.values(ROOM, policy=np.ones((3, 4))), "not a distribution at row 0"),
        (lambda: plot.values(ROOM, [1, 2, 3], ax=np.zeros(2)), "one matplotlib Axes"),
        (lambda: plot.solution(ROOM, defect()), "no standard picture of a .*Solution"),
        (lambda: plot.solution(problems.rock_paper_scissors(), defect()), r"for \[2, 2\] actions"),
        (lambda: plot.curves({"a": ([0, np.nan], [1, 2])}, **AXES), r"nan at \[1\]"),
        (lambda: plot.pareto([[1, 2], [np.inf, 0]], **AXES), r"inf at \[1, 0\]"),
        (lambda: plot.beliefs(BABY, [1, 0], truth=0.5), "outside 0 to 1"),
        (lambda: plot.state(CAR, [1, 2, 3], ax=Figure().subplots()), r"shape \(2,\)"),
        (lambda: plot.actions(CAR, lambda key, s: -1, resolution=2), "outside 0 to 2"),
        (lambda: plot.surface(CAR, sum, resolution=10**6), "limit"),
        (lambda: plot.advisories(problems.collision_avoidance(), None, rate=99), "rate must"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

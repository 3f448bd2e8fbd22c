import collections

import numpy as np
import pytest

import admjax as adm
from admjax.models import Records

STATES = Records(age=range(1, 4), site=["$a$", "b"], load=[0.5, 1.5, 2.5, 3.5])
U, POLICY = np.arange(24.0) ** 2, np.arange(24) % 4 // 2


def model(states=STATES, actions=("run", "fix")):
    shape = len(states), len(actions), 1
    tables = np.zeros(shape, int), np.ones(shape), np.zeros(shape[:2]), 0.9
    ends = np.arange(len(states)) == len(states) - 1
    return adm.SparseMDP(*tables, states=states, actions=actions, terminal=ends)


def test_a_random_choice_shows_its_chance(ax):
    policy = np.eye(2)[np.zeros(24, int)]
    policy[0] = 0.3, 0.7
    adm.plot.fields(model(), policy=policy, ax=ax)
    assert [(text.get_text(), text.get_position()) for text in ax.texts] == [("70%", (0, 0))]


def test_any_two_fields_are_drawn_with_the_others_held(ax, shown):
    adm.plot.fields(model(), U, POLICY, x="load", y="age", at={"site": "b"}, ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), U.reshape(3, 2, 4)[:, 1])
    ended, running, fixing = (line.get_xydata().tolist() for line in ax.lines)
    assert ended == [[3, 2]] and len(running) == 6 and {x for x, _ in fixing} == {2, 3}
    assert {"site = b", "load", "age", "3.5", "run", "fix", "(terminal)"} <= set(shown(ax))


def test_a_policy_alone_is_drawn_in_colours(ax, shown):
    adm.plot.fields(model(), policy=np.eye(2)[np.arange(24) // 4 % 2], ax=ax)
    assert ax.images[0].get_array().tolist() == [[0] * 3, [1] * 3]
    assert {"load = 0.5", "$a$", "Likeliest action"} <= set(shown(ax))


@pytest.mark.parametrize("values", [U, None])
def test_many_actions_are_named(ax, shown, values):
    names = [f"n{action}" for action in range(24)]
    adm.plot.fields(model(actions=names), values, np.arange(24), y="load", ax=ax)
    assert {"n0", "n19"} <= set(shown(ax))


def test_combinations_that_are_no_state_leave_gaps(ax):
    Pair = collections.namedtuple("Pair", "a b")
    adm.plot.fields(model([Pair(1, 0), Pair(0, 0), Pair(0, 1), "end"]), U[:4], [0] * 4, ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 0], [4, None]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x": "aeg"}, "Did you mean 'age'"),
        ({"x": "age", "y": "age"}, "two different fields"),
        ({"at": {"load": 7}}, "load has no value 7"),
        ({"U": U[1:]}, "U has 23 values"),
        ({"U": None}, "nothing to draw"),
        ({"problem": model(range(24))}, "two fields or more"),
    ],
)
def test_misuse_is_named(ax, keywords, message):
    with pytest.raises(ValueError, match=message):
        adm.plot.fields(**{"problem": model(), "U": U} | keywords, ax=ax)

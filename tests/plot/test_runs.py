import sys

import jax
import numpy as np
import pytest
from scipy import stats

import admjax as adm
from admjax import plot
from admjax.core._simulation.runs import Checkpoints

AWKWARD = ["$x$", "<b>", "_a", r"\$ $\nope$"]
AXES = {"xlabel": "x", "ylabel": "y"}


def test_a_band_is_students_interval(ax):
    y = np.random.default_rng(0).normal(size=(5, 3))
    assert plot.curves({"a": ([0, 1, 2], y)}, **AXES, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), y.mean(0))
    outline = ax.collections[0].get_paths()[0].vertices
    edges = np.unique(outline[outline[:, 0] == 1, 1])
    np.testing.assert_allclose(edges, stats.ttest_1samp(y[:, 1], 0).confidence_interval())


def test_an_interval_is_students_too(ax):
    plot.intervals({"a": [1, 2, 6], "b": 4}, xlabel="x", ax=ax)
    wide, none = (bar[:, 0] for bar in ax.collections[0].get_segments())
    np.testing.assert_allclose(wide, stats.ttest_1samp([1, 2, 6], 0).confidence_interval())
    assert none.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("x", "scale"),
    [
        ([0.01, 0.1, 1], "log"),
        ([1, 2, 4, 8, 16], "log"),
        (np.geomspace(1, 1e4, 50).round(), "log"),
        (np.arange(1, 1000), "linear"),
        ([0, 10, 100], "linear"),
        ([0.5, 0.9, 0.99], "linear"),
    ],
)
def test_only_geometric_steps_get_a_log_scale(ax, x, scale):
    assert plot.curves({"a": (x, x)}, **AXES, ax=ax).get_xscale() == scale


def test_labels_show_as_typed_and_a_second_call_adds_to_the_first(ax, shown):
    for label in AWKWARD:
        plot.curves({label: ([0, 1], [0, 1])}, xlabel="$p$", ylabel="$q$", ax=ax)
    assert len({line.get_color() for line in ax.lines}) == 4
    assert {*AWKWARD, "$p$", "$q$"} <= set(shown(ax))


def test_ticks_show_as_typed_and_say_what_is_missing(ax, shown):
    plot.intervals(dict.fromkeys(AWKWARD, 1) | {"c": [1, np.inf]}, xlabel="x", ax=ax)
    assert {*AWKWARD, "c (not finite)"} <= set(shown(ax))


def test_learning_shows_the_reward_between_checkpoints(ax):
    steps, totals = np.array([[10, 20, 40]] * 2), np.array([[0, 10, 50], [10, 20, 80.0]])
    history = Checkpoints(totals, None, steps, 0 * steps)
    result = adm.Learning(*[None] * 4, history, None, None, None, False, None)
    plot.learning({"a": result}, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[10, 0.5], [20, 1], [40, 2.5]]
    history = adm.policy_search.History(np.arange(3.0), None, None)
    training = adm.policy_search.Training(None, None, history, 3, False)
    assert plot.learning(training, ax=ax).lines[1].get_ydata().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="iterations and steps"):
        plot.learning({"a": result, "b": training})


def test_regret_has_a_line_for_each_agent(ax):
    regret = np.arange(8.0).reshape(2, 2, 2)
    plot.regret(adm.rl.Comparison(regret, None, None, np.array([5, 10]), ("a", "b")), ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[1, 2], [5, 6]]


def test_only_the_front_is_joined_and_named(ax, shown):
    plot.pareto([[2, 2], [3, 3], [1, 4]], labels=AWKWARD[:3], **AXES, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 4], [2, 2]]
    assert set(AWKWARD) & set(shown(ax)) == {"$x$", "_a"}


def test_a_sure_thing_lies_at_its_own_corner(ax):
    plot.simplex({"path": np.eye(3)}, corners="abc", ax=ax)
    corners = {text.get_text(): text.xy for text in ax.texts}
    np.testing.assert_allclose(ax.lines[-2].get_xydata(), [corners[name] for name in "abc"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.curves({}, **AXES), "must be a dict"),
        (lambda: plot.curves({"a": ([1, 2], [[1], [2]])}, **AXES), r"shape \(runs, 2\)"),
        (lambda: plot.simplex({"a": [[1, 0, 0], [1, 1, 0]]}), "not a distribution at row 1"),
        (lambda: plot.pareto([[1, 2, 3]], **AXES), r"\(designs, 2\)"),
        (lambda: jax.jit(lambda y: plot.intervals({"a": y}, xlabel="x"))(1.0), "outside jit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"admjax\[plot\]"):
        plot.intervals({"a": 1}, xlabel="x")


def test_a_trade_off_is_drawn_through_its_corners_and_its_shade_widens_nothing(ax):
    curve = adm.mdps.trade_off(adm.DiscreteMDP([[[1]] * 3], [[4, 3, 0]], 0.5), [[0, 2, 3]])
    assert plot.trade_off(curve, **AXES, ax=ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[8, 0], [6, 4], [0, 6]]
    assert [text.get_text() for text in ax.texts] == ["0", "1", "2"]
    assert -1 < ax.get_xlim()[0] < 0
    with pytest.raises(TypeError, match=r"use plot\.pareto"):
        plot.trade_off(curve.values, ax=ax)


def test_a_short_log_axis_has_few_plain_labels(ax, shown):
    plot.curves({"": ([0.2, 0.6, 2, 6], [1] * 4)}, xlabel="", ylabel="", ax=ax).set_yticks([])
    assert shown(ax) == ["0.2", "0.5", "1", "2", "5"]

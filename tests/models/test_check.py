"""What check reports, and what it leaves alone."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import admjax as adm
from admjax.models import Report, from_grid, to_dense
from admjax.models import _report as _check
from admjax.models._host import end_components as _cycles
from admjax.models._host import scan as _scan


def found(problem):
    report = adm.check(problem)
    return [(finding.kind, finding.states) for finding in report.errors + report.warnings]


def cycles(problem):
    """The states that gain for ever, and those that lose for ever."""
    findings = [finding for finding in adm.check(problem).warnings if finding.kind == "cycle"]
    return tuple(
        {state for finding in findings if word in finding.message for state in finding.states}
        for word in ("gains", "costly")
    )


def edited(model, name, index, value):
    array = np.array(getattr(model, name))
    array[index] = value
    return eqx.tree_at(lambda model: getattr(model, name), model, jax.device_put(array))


def ring(rewards, **keywords):
    successors = np.roll(np.arange(len(rewards)), -1)[:, None, None]
    return adm.SparseMDP(successors, np.ones(successors.shape), np.c_[rewards], 1, **keywords)


@pytest.fixture(scope="module")
def room():
    return adm.replace(from_grid("S.G", 0.9, p_intended=0.8), mask=np.arange(12).reshape(3, 4) != 3)


def test_a_sound_model_has_an_empty_report(room):
    report = adm.check(room)
    assert report and report.ok and report == Report()
    assert str(report) == "The model is valid."


@pytest.mark.parametrize(
    ("name", "index", "value", "kind", "states", "text"),
    [
        ("probs", (1, 2, 0), 0.5, "sum", (1,), "0.7 at state 1 (0, 1), action 2 ('south')"),
        ("probs", (1, 2), [1.5, -0.5, 0], "probability", (1,), "-0.5 at state 1 (0, 1), action 2"),
        ("probs", (1, 2, 0), np.nan, "probability", (1,), "nan at state 1"),
        ("successors", (0, 0, 1), 3, "successor", (0,), "3 at state 0 (0, 0), action 0"),
        ("successors", (0, 0, 1), -1, "successor", (0,), "-1 at state 0"),
        ("rewards", (1, 3, 0), -np.inf, "reward", (1,), "-inf at state 1 (0, 1), action 3"),
        ("rewards", slice(2), np.nan, "reward", (0, 1), "; and 18 more."),
        ("_mask", 1, False, "no action", (1,), "state 1 (0, 1)"),
        ("start", 0, 0, "start", (), "sum to 0,"),
        ("start", 1, np.nan, "start", (1,), "state 1 (0, 1)"),
        ("gamma", (), 1.5, "gamma", (), "not 1.5"),
        ("gamma", (), np.nan, "gamma", (), "not nan"),
    ],
)
def test_errors_in_an_edited_model(room, name, index, value, kind, states, text):
    report = adm.check(edited(room, name, index, value))
    assert not report and not report.ok
    assert [(error.kind, error.states) for error in report.errors] == [(kind, states)]
    assert text in str(report)


def test_a_gradient_step_breaks_the_row_sums(room):
    dense = to_dense(room)
    slope = eqx.filter_jit(eqx.filter_grad(lambda model: model.R[1, 1]))(dense)
    assert ("sum", (1,)) in found(eqx.apply_updates(dense, slope))


def test_rows_that_are_never_used_are_not_read(room):
    assert found(edited(edited(room, "probs", (0, 3), np.nan), "rewards", 2, np.inf)) == []


def test_arrays_that_do_not_fit_are_reported(room):
    assert found(eqx.tree_at(lambda m: m.rewards, room, np.zeros(3))) == [("shape", ())]
    assert found(eqx.tree_at(lambda m: m.start, room, np.ones(1))) == [("start", ())]


def test_reach():
    assert found(from_grid("S.G.", 0.9)) == [("unreachable", (3,))]
    assert found(from_grid("S.#.G", 0.9)) == [
        ("unreachable", (2,)),
        ("unreachable goal", (3,)),
        ("dead end", (0, 1)),
    ]
    assert found(from_grid("S..", 0.9)) == []


def test_an_unavailable_action_is_no_way_through(room):
    mask = np.tile([False, False, False, True], (3, 1))
    assert ("unreachable goal", (2,)) in found(adm.replace(room, mask=mask))


def test_the_goal_of_the_default_slip_grid_is_unreachable():
    report = adm.check(adm.problems.slip_grid())
    assert report.ok
    assert "Terminal states are unreachable from the start: state 1 (0, 2)." in str(report)


@pytest.mark.parametrize("name", ["cliff_walking", "taxi", "frozen_lake"])
def test_goal_problems_have_no_reward_cycle(name):
    assert cycles(getattr(adm.problems, name)(gamma=1)) == (set(), set())


@pytest.mark.parametrize("length", [2, 500], ids=["by sweeps", "by linear program"])
@pytest.mark.parametrize("excess", [-0.01, 0, 0.01])
def test_a_cycle_is_judged_by_its_mean(length, excess):
    everywhere = set(range(length))
    expected = (everywhere if excess > 0 else set(), everywhere if excess < 0 else set())
    assert cycles(ring([length - 1 + excess] + [-1] * (length - 1))) == expected


def test_only_an_endless_undiscounted_model_can_diverge():
    loop = ring([1, 0])
    assert all(word in str(adm.check(loop)) for word in ("cycle", "average=True", "horizon="))
    assert found(adm.replace(loop, horizon=9)) == found(adm.replace(loop, gamma=0.99)) == []


def test_a_fair_bet_is_a_free_loop(precision):
    assert found(adm.SparseMDP([[[0, 0]]], [[[0.1, 0.9]]], [[[2.7, -0.3]]], 1)) == []


def test_a_reward_however_rare_still_diverges():
    states = np.arange(200)
    successors = np.stack([np.minimum(states + 1, 199), 0 * states], -1)[:, None]
    climb = adm.SparseMDP(successors, np.full((200, 1, 2), 0.5), states[:, None] == 199, 1)
    assert cycles(climb) == (set(states), set())


def test_a_long_corridor_that_always_ends_takes_one_pass():
    states = np.arange(20_000)
    walk = np.stack([np.minimum(states + 1, states[-1]), np.maximum(states - 1, 0)], -1)
    successors = np.stack([walk, np.c_[states, states]], 1)
    rewards = np.broadcast_to([1, 0], (len(states), 2))
    probs = np.full(successors.shape, 0.5)
    assert found(adm.SparseMDP(successors, probs, rewards, 1, terminal=states == 0)) == []


@settings(max_examples=150)
@given(
    successors=arrays(int, (4, 2, 2), elements=st.integers(0, 3), fill=st.nothing()),
    rewards=arrays(int, (4, 2), elements=st.integers(-3, 1), fill=st.nothing()),
    n_terminal=st.integers(0, 2),
)
def test_cycles_match_the_gains_of_all_policies(successors, rewards, n_terminal):
    states = np.arange(4)
    mdp = adm.SparseMDP(
        successors, np.full((4, 2, 2), 0.5), rewards, 1, terminal=states < n_terminal
    )
    T, R = np.asarray(mdp.T), np.asarray(mdp.R)
    policies = np.array(list(itertools.product(range(2), repeat=4)))
    limits = np.linalg.matrix_power((T[states, policies] + np.eye(4)) / 2, 2**14)
    gains = np.einsum("pst,pt->ps", limits, R[states, policies])
    recurrent = limits[:, states, states] > 1e-6

    gaining, losing = cycles(mdp)
    assert bool(gaining) == (recurrent & (gains > 1e-6)).any()
    # A state loses for ever if no policy gives it any chance of a class with a gain of 0 or more.
    hopeful = ((limits > 1e-6) & (gains > -1e-6)[:, None]).any((0, 2))
    assert losing == set(states[~hopeful])


@pytest.mark.parametrize(
    ("module", "limit"), [(_check, "MOST_CYCLE_OUTCOMES"), (_cycles, "MOST_SECONDS")]
)
def test_an_unfinished_search_for_cycles_says_so(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 0)
    assert found(ring([1, 0])) == [("unchecked", ())]


class Line(adm.FiniteProblem):
    """Walks right, but leaks at state 40 and steps off the far end."""

    n_states: int = eqx.field(static=True)
    n_actions, gamma = 2, 0.9

    @property
    def start(self):
        return np.arange(self.n_states) == 1

    def outcomes(self, state, action):
        return jnp.where((state == 40) & (action == 1), 0.5, 1), state + 1, 0


@pytest.mark.parametrize("block", [14, 2**17])
def test_a_problem_with_no_table_is_read_in_blocks(monkeypatch, block):
    monkeypatch.setattr(_scan, "_BLOCK_OUTCOMES", block)
    assert found(Line(50)) == [("sum", (40,)), ("successor", (49,)), ("unreachable", (0,))]
    assert "0.5 at state 40, action 1" in str(adm.check(Line(50)))


def test_malformed_outcomes_are_reported():
    class Swapped(Line):
        def outcomes(self, state, action):
            return state, 1.0, 0.0

    assert "integer states" in str(adm.check(Swapped(3)).errors[0])


def test_what_cannot_be_checked_is_refused(room):
    with pytest.raises(ValueError, match="past the limit"):
        adm.check(Line(10**9))
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(adm.check)(room)
    with pytest.raises(TypeError, match="FiniteProblem"):
        adm.check("hex_world")

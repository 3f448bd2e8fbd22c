"""Models from rules, maps and other libraries' arrays."""

import copy
from fractions import Fraction

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import admjax as adm
from admjax.models import from_grid, from_mdptoolbox, from_quantecon, from_rules, from_scipy

PLACE = r"state 0 \('well'\), action 1 \('party'\)"


def health(party=(("well", 0.7), ("ill", 0.2), ("gone", 0.1)), **changes):
    rows = {
        ("well", "rest"): [("well", Fraction(1, 2)), ("well", 0.5), ("ill", 0)],
        ("well", "party"): party,
        ("ill", "rest"): {"well": 0.5, "ill": np.float32(0.5)},
    }
    arguments = {
        "states": ["well", "ill", "gone"],
        "actions": {"well": ["rest", "party"], "ill": ["rest"]}.__getitem__,
        "transitions": lambda state, action: rows[state, action],
        "reward": lambda state, action, reached: (action == "party") - 5 * (reached == "gone"),
        "gamma": 0.9,
        "is_terminal": lambda state: state == "gone",
    }
    return from_rules(**arguments | changes)


def test_rules_are_tabulated_and_not_called_at_terminal_states():
    mdp = health(start={"ill": 0.25, "well": 0.75}, horizon=3)
    assert (mdp.states, mdp.actions, mdp.horizon) == (("well", "ill", "gone"), ("rest", "party"), 3)
    assert mdp.mask[:2].tolist() == [[True, True], [True, False]]
    assert mdp.start.tolist() == [0.75, 0.25, 0]
    assert mdp.row("well", "rest") == (("well", 1, 0),)
    assert mdp.row("well", "party") == (("well", 0.7, 1), ("ill", 0.2, 1), ("gone", 0.1, -4))
    assert mdp.row("gone", "party") == (("gone", 1, 0),)


def test_rules_take_generators_and_start_is_a_label():
    def swap(state, action):
        yield 1 - state, 1

    mdp = from_rules((s for s in (1, 0)), iter("a"), swap, lambda s, a, t: t, 0.9, start=0)
    assert mdp.start.tolist() == [0, 1]
    assert mdp.R.tolist() == [[0], [1]]


def test_rules_may_return_traced_numbers():
    expected = jax.grad(lambda p: health({"well": 1 - p, "gone": p}).R[0, 1])
    assert_allclose(jax.jit(expected)(0.1), -5)


@pytest.mark.parametrize(
    ("party", "complaint"),
    [
        ([], "no outcomes"),
        (None, "must be {next_state: probability}"),
        (("well", 1.0), "must be {next_state: probability}"),
        ([("well", 1.0, 0.0)], "must be {next_state: probability}"),
        ({"tired": 1.0}, "unknown state 'tired'"),
        ([(["well"], 1.0)], "unknown state ['well']"),
        ([(1.0, "well")], "Pairs are (next_state, probability)"),
        ({"well": "1"}, "must be a number"),
        ({"well": 0.9}, "sum to 0.9"),
        ({"well": np.nan}, "is nan"),
        ([("well", 1), ("ill", 0.5), ("ill", -0.5)], "is -0.5"),
    ],
)
def test_a_bad_row_of_rules_is_named(party, complaint):
    with pytest.raises(ValueError, match=PLACE) as error:
        health(party)
    assert complaint in str(error.value)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"start": "lost"}, "unknown state 'lost' at start"),
        ({"start": {"well": 0.5}}, "start sum to 0.5"),
        ({"states": ["well", "well"]}, "twice"),
        ({"states": []}, "needs a state"),
        ({"actions": lambda s: ["rest"] * (s == "well")}, r"no available action at state 1 \('ill"),
        ({"reward": lambda s, a, t: None if a == "party" else 0}, f"reward at {PLACE}"),
        ({"reward": lambda s, a, t: np.inf if a == "party" else 0}, f"reward at {PLACE}"),
    ],
)
def test_bad_rules(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        health(**changes)


def test_an_exception_in_a_rule_keeps_its_type_and_gains_the_place():
    with pytest.raises(ZeroDivisionError, match=f"rule transitions.state, action. at {PLACE}"):
        health(("well", 1 / n) for n in [0])
    with pytest.raises(KeyError, match=f"rule reward.state, action, next_state. at {PLACE}"):
        health(reward=lambda s, a, t: {"rest": 0}[a])
    with pytest.raises(KeyError, match=r"rule actions.state. at state 2 \('gone'\)"):
        health(is_terminal=None)


def test_one_wide_row_costs_only_its_own_outcomes():
    n = 2000
    hub = dict.fromkeys(range(n), 1 / n)
    T = sp.vstack([np.full((1, n), 1 / n), sp.eye_array(n - 1, n)])
    for mdp in (
        from_rules(range(n), [0], lambda s, a: {s - 1: 1} if s else hub, lambda *_: 0, 0.9),
        from_scipy(T, T, 0.9),
        from_mdptoolbox([T], [T], 0.9),
        from_quantecon(np.zeros(n), T, 0.9, np.arange(n), np.zeros(n, int)),
    ):
        assert sum(leaf.size for leaf in jax.tree.leaves(mdp)) < 15 * n
        assert len(mdp.row(0, 0)) == n


def test_a_map_gives_the_tutorials_grid():
    rewards = {"G": 1, "P": -1}
    grid = from_grid(
        "S#G\n.#.\n..P", 0.95, rewards=rewards, step_reward=-0.04, p_intended=0.8, terminal="GP"
    )
    assert (
        grid.states == grid.grid.cells == ((0, 0), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1), (2, 2))
    )
    assert grid.start.tolist() == [1, 0, 0, 0, 0, 0, 0]
    assert_allclose(grid.T[0, 1], [0.9, 0, 0.1, 0, 0, 0, 0])
    assert_allclose(grid.R[3], [0.792, -0.032, -0.808, -0.032])
    assert np.flatnonzero(grid.terminal).tolist() == [1, 6]


@pytest.mark.parametrize(
    "text",
    [
        "\n    S.G\n    .#.\n  ",
        "S.G\r\n.#.\r\n",
        "S . G\n.\t# .",
        ["S.G\n", ".#.\n"],
        [list("S.G"), list(".#.")],
    ],
)
def test_layouts_of_one_map(text):
    assert eqx.tree_equal(from_grid(text, 0.9), from_grid("S.G\n.#.", 0.9))


def test_moves_and_starts_on_a_map():
    room = from_grid(["...", "...", "..G"], 0.9)
    reached = [room.row((1, 1), action)[0].next_state for action in room.actions]
    assert reached == [(0, 1), (1, 2), (2, 1), (1, 0)]
    assert room.start.tolist() == [1 / 8] * 8 + [0]
    assert from_grid("S.S", 0.9).start.tolist() == [0.5, 0, 0.5]


def test_a_maps_numbers_may_be_traced():
    def reward(p, goal, step, gamma):
        room = from_grid("SG", gamma, p_intended=p, rewards={"G": goal}, step_reward=step)
        return room.gamma * room.R[0, 1]

    gradient = jax.jit(jax.grad(reward, (0, 1, 2, 3)))(0.8, 2.0, -1.0, 0.5)
    assert_allclose(gradient, [1.5, 0.4, 0.1, 1.4])


@pytest.mark.parametrize(
    ("text", "keywords", "complaint"),
    [
        ("S..\n..X", {}, "'X' at row 1, column 2"),
        ("S..\n.G", {}, "ragged at row 1, column 2"),
        ("S.\n\n.G", {}, "ragged at row 1, column 0"),
        (" \n", {}, "empty"),
        ("#G", {}, "no cell to start in"),
        ("SG", {"p_intended": 1.2}, "p_intended must be in"),
        ("SG", {"rewards": {"#": -1}}, "'#' is a wall"),
        ("SG", {"rewards": {(0, 1): 1}}, "single characters"),
    ],
)
def test_bad_maps(text, keywords, complaint):
    with pytest.raises(ValueError, match=complaint):
        from_grid(text, 0.9, **keywords)


# As many actions as states, so that only the values can tell the axes apart.
rng = np.random.default_rng(0)
T = rng.random((3, 3, 3)) * (rng.random((3, 3, 3)) < 0.5) + np.eye(3)
T /= T.sum(-1, keepdims=True)
PAID = rng.normal(size=T.shape) * (rng.random(T.shape) < 0.7)
R = (T * PAID).sum(-1)


def by_action(table, form=np.asarray):
    return [form(matrix) for matrix in table.swapaxes(0, 1)]


def objects(matrices):
    return np.fromiter(matrices, object)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_scipy_formats(name, kind):
    form = getattr(sp, f"{name}_{kind}")
    for mdp in (
        from_scipy(by_action(T, form), by_action(PAID, form), 0.9),
        from_scipy(form(T.reshape(9, 3)), form(PAID.reshape(9, 3)), 0.9),
        from_scipy(form(T.reshape(9, 3)), form(R), 0.9),
    ):
        assert_allclose(mdp.T, T)
        assert_allclose(mdp.R, R)


def test_scipy_repeats_add_and_the_matrix_is_left_alone():
    data = np.array([0.25, 0.5, 0.25, 0, 1], "float32")
    matrix = sp.csr_array((data, [1, 0, 1, 1, 0], [0, 3, 5]))
    before = copy.deepcopy((matrix.data, matrix.indices, matrix.indptr))
    mdp = from_scipy(matrix, [1, 2], 0.9, states="ab")
    assert eqx.tree_equal((matrix.data, matrix.indices, matrix.indptr), before)
    assert mdp.T.tolist() == [[[0.5, 0.5]], [[1, 0]]]
    assert (mdp.probs.shape, mdp.probs.dtype, mdp.states) == ((2, 1, 2), "float32", ("a", "b"))


@pytest.mark.parametrize(
    ("matrices", "rewards", "complaint"),
    [
        (sp.eye_array(5, 3), R, r"the shape is \(5, 3\)"),
        ([sp.eye_array(3), sp.eye_array(2)], R, r"\(2, 2\) at action 1"),
        ([sp.eye_array(3)] * 2, np.zeros((2, 3)), r"\(3,\), \(3, 2\) or \(2, 3, 3\)"),
        ([sp.eye_array(3), sp.eye_array(3, k=1)], R[:, 0], "state 2, action 1 sum to 0"),
        (sp.coo_array((10**9, 10**5)), 0, "past the limit"),
    ],
)
def test_bad_matrices(matrices, rewards, complaint):
    with pytest.raises(ValueError, match=complaint):
        from_scipy(matrices, rewards, 0.9)


TOOLBOX_FORMS = {
    "array": lambda table: table.swapaxes(0, 1),
    "list": by_action,
    "objects": lambda table: objects(by_action(table)),
    "sparse list": lambda table: by_action(table, sp.csr_matrix),
    "sparse objects": lambda table: objects(by_action(table, sp.csr_matrix)),
}


@pytest.mark.parametrize("form", TOOLBOX_FORMS)
def test_mdptoolbox_forms(form):
    cases = [(R, R), (R[:, 0].tolist(), R[:, [0, 0, 0]])]
    for rewards, expected in cases + [(other(PAID), R) for other in TOOLBOX_FORMS.values()]:
        mdp = from_mdptoolbox(TOOLBOX_FORMS[form](T), rewards, 0.9, horizon=2)
        assert isinstance(mdp, adm.SparseMDP if "sparse" in form else adm.DiscreteMDP)
        assert mdp.horizon == 2
        assert_allclose(mdp.T, T)
        assert_allclose(mdp.R, expected)


def test_mdptoolbox_refuses_the_other_layout():
    with pytest.raises(ValueError, match=r"\[action, state, next state\], not \(3, 2, 3\)"):
        from_mdptoolbox(T[:, :2], R[:, :2], 0.9)


# Puterman's two-state example, with the pairs out of order.
PAIRS = {
    "R": [-1, 10, 5],
    "Q": [[0, 1], [0, 1], [0.5, 0.5]],
    "beta": 0.95,
    "s_indices": [1, 0, 0],
    "a_indices": [0, 1, 0],
}
PRODUCT = {
    "R": [[5, 10], [-1, -np.inf]],
    "Q": [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]],
    "beta": 0.95,
}


@pytest.mark.parametrize("arguments", [PRODUCT, PAIRS, PAIRS | {"Q": sp.lil_matrix(PAIRS["Q"])}])
def test_quantecon_forms(arguments):
    mdp = from_quantecon(**arguments)
    mask = np.array([[True, True], [True, False]])
    assert_array_equal(mdp.mask, mask)
    assert np.asarray(mdp.R)[mask].tolist() == [5, 10, -1]
    assert np.asarray(mdp.T)[mask].tolist() == [[0.5, 0.5], [0, 1], [0, 1]]
    narrowed = from_quantecon(**arguments, mask=[[False, True], [True, True]])
    assert narrowed.mask.tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"a_indices": [0, 1, 1]}, "state 0, action 1 is listed twice"),
        ({"a_indices": None}, "both s_indices and a_indices"),
        ({"a_indices": [0, -1, 0]}, r"a_indices\[1\] is -1"),
        ({"s_indices": [2, 0, 0]}, r"s_indices\[0\] is 2"),
        ({"s_indices": [1, 0]}, "each of the 3 pairs"),
        ({"R": [1, 2]}, "must have shapes"),
        ({"R": [-np.inf, 1, 2]}, "no available action at state 1"),
        ({"R": [0, np.nan, 2]}, "reward at state 0, action 1 is nan"),
    ],
)
def test_bad_quantecon_pairs(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        from_quantecon(**PAIRS | changes)


def test_rewards_from_matrices_may_be_traced():
    def total(paid, listed):
        pairs = from_quantecon(**PAIRS | {"R": listed})
        return from_scipy(by_action(T, sp.csr_array), paid, 0.9).R.sum() + pairs.R[0, 1]

    by_outcome, by_pair = jax.jit(jax.grad(total, (0, 1)))(PAID.swapaxes(0, 1), np.ones(3))
    assert_allclose(by_outcome, T.swapaxes(0, 1))
    assert by_pair.tolist() == [0, 1, 0]

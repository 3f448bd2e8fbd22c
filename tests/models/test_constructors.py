"""What DiscreteMDP and SparseMDP accept, repair and refuse."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import admjax as adm

LABELS = {"states": ["low", "mid", "top"], "actions": ["wait", "work"]}
PLACE = r"state 1 \('mid'\), action 0 \('wait'\)"


def tables():
    T = np.array([[[1, 0, 0], [2, 2, 0]], [[1, 2, 1], [0, 1, 3]], [[0, 1, 1], [0, 0, 1]]])
    return T / T.sum(-1, keepdims=True), np.arange(6.0).reshape(3, 2)


def sparse(T, *arguments, **keywords):
    return adm.SparseMDP(np.broadcast_to(np.arange(3), (3, 2, 3)), T, *arguments, **keywords)


@pytest.fixture(params=[adm.DiscreteMDP, sparse], ids=["dense", "sparse"])
def build(request):
    return request.param


def test_defaults(build):
    T, R = tables()
    mdp = build(T, R, 0.9)
    assert (mdp.n_states, mdp.n_actions, mdp.horizon) == (3, 2, None)
    assert (list(mdp.states), list(mdp.actions)) == ([0, 1, 2], [0, 1])
    assert_array_equal(mdp.T, T)
    assert_array_equal(mdp.R, R)
    assert_allclose(mdp.start, 1 / 3)
    assert np.all(mdp.mask) and not np.any(mdp.terminal)
    assert repr(mdp).endswith("MDP(3 states, 2 actions, gamma=0.9)")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ([0.5, 0.4, 0], "sum to 0.9,"),
        ([0, 0, 0], "sum to 0,"),
        ([1.5, -0.5, 0], "probability -0.5"),
        ([np.nan, 1, 0], "probability nan"),
        ([np.inf, -np.inf, 0], "probability inf"),
    ],
)
@pytest.mark.parametrize("mask", [None, [[1, 0], [1, 1], [1, 1]]])
def test_a_bad_row_is_named(build, row, complaint, mask):
    T, R = tables()
    T[1, 0] = row
    with pytest.raises(ValueError, match=PLACE) as error:
        build(T, R, 0.9, mask=mask, **LABELS)
    assert complaint in str(error.value)


@pytest.mark.parametrize("reward", [np.nan, -np.inf])
@pytest.mark.parametrize("shape", [(3, 2), (3, 2, 3)])
def test_a_bad_reward_is_named(build, reward, shape):
    R = np.zeros(shape)
    R[1, 0] = reward
    with pytest.raises(ValueError, match=PLACE + ".*not finite"):
        build(tables()[0], R, 0.9, **LABELS)


def test_a_reward_that_overflows_float32_is_refused(build, float32):
    with pytest.raises(ValueError, match="not finite in float32"):
        build(tables()[0], np.full((3, 2), 1e39), 0.9)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"gamma": 1.1}, r"gamma must be in \[0, 1\]"),
        ({"gamma": np.nan}, r"gamma must be in \[0, 1\]"),
        ({"gamma": [0.9, 0.8]}, "gamma must be one number"),
        ({"rewards": np.zeros((2, 3))}, r"rewards must have shape \(3, 2\)"),
        ({"rewards": [[1, 2], [3], [4, 5]]}, "not a rectangular array"),
        ({"rewards": np.zeros((3, 2), complex)}, "real numbers"),
        ({"rewards": scipy.sparse.eye_array(3, 2)}, "from_scipy"),
        ({"start": [0, 0, 0]}, "start sum to 0"),
        ({"start": [2, -1, 0]}, "probability -1 at state 1"),
        ({"start": -1}, "outside 0 to 2"),
        ({"start": [0.5, 0.5]}, "3 probabilities"),
        ({"terminal": [2]}, r"shape \(3,\)"),
        ({"terminal": [0, 1, 2]}, "not indices"),
        ({"mask": [[1, 1], [0, 0], [1, 1]]}, "no available action at state 1"),
        ({"states": "ab"}, "2 labels"),
        ({"states": "aba"}, "'a' twice"),
        ({"actions": [[0], [1]]}, "hashable"),
        ({"horizon": 0}, "horizon"),
        ({"grid": adm.models.Grid([(0, 0)], "<>")}, "3 cells"),
    ],
)
def test_bad_arguments(build, changes, complaint):
    T, R = tables()
    with pytest.raises(ValueError, match=complaint):
        build(T, **{"rewards": R, "gamma": 0.9} | changes)


def test_bad_tables():
    T, R = tables()
    with pytest.raises(ValueError, match="from_mdptoolbox"):
        adm.DiscreteMDP(T.swapaxes(0, 1), R, 0.9)
    with pytest.raises(ValueError, match="needs a state and an action"):
        adm.DiscreteMDP(np.zeros((3, 0, 3)), np.zeros((3, 0)), 0.9)
    with pytest.raises(ValueError, match="must hold integers"):
        adm.SparseMDP(np.zeros(T.shape), T, R, 0.9)
    for outside in (-1, 3, 2**32):
        successors = np.zeros(T.shape, np.int64)
        successors[1, 0, 2] = outside
        with pytest.raises(ValueError, match=f"{PLACE}, outcome 2 is {outside}"):
            adm.SparseMDP(successors, T, R, 0.9, **LABELS)


def test_rounded_rows_are_repaired(build):
    T, R = tables()
    T[1, 0], T[0, 0] = 0.333333, [0.9, 0.1, 1 - 0.9 - 0.1]
    mdp = build(T, R, 0.9, start=[0.333] * 3)
    assert_allclose([mdp.T[1, 0], mdp.start], 1 / 3, rtol=1e-15)
    assert np.min(mdp.T) == 0


@pytest.mark.parametrize("row", [[0, 1, 0], [1, 0, 0], [0, 0, 0], [np.nan] * 3])
def test_a_terminal_state_absorbs_and_pays_nothing(build, row):
    T, R = tables()
    T[1], R[1] = row, 5
    mdp = build(T, R, 0.9, terminal=[False, True, False])
    assert_array_equal(mdp.T[1], [[0, 1, 0]] * 2)
    assert_array_equal(mdp.R[1], 0)
    assert mdp.row(1, 0) == ((1, 1.0, 0.0),)


def test_a_terminal_self_loop_is_worth_nothing(build, key):
    T, R = np.zeros((3, 2, 3)), np.array([[1, 1], [5, 5], [1, 1]])
    T[..., 1] = 1
    mdp = build(T, R, 0.9, terminal=[0, 1, 0], start=0)
    assert_allclose(adm.solve(mdp).U, [1, 0, 1], atol=1e-7)
    assert adm.rollout(mdp, jnp.zeros(3, int), key=key, steps=4).value == 1


def test_an_unavailable_action_may_be_left_blank(build):
    T, R = tables()
    T[1, 0], R[1, 0] = 0, -np.inf
    mdp = build(T, R, 0.9, mask=np.isfinite(R), **LABELS)
    assert np.isfinite(mdp.R).all() and adm.check(mdp).ok
    with pytest.raises(ValueError, match=PLACE + ".*not available"):
        mdp.row("mid", "wait")


def test_rewards_by_outcome_are_kept_and_averaged(build):
    T, paid = tables()[0], np.arange(18.0).reshape(3, 2, 3)
    mdp = build(T, paid, 0.9)
    assert_array_equal(mdp.rewards, paid)
    assert_allclose(mdp.R, (T * paid).sum(-1))


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray, jnp.asarray])
def test_integer_input_takes_the_default_precision(build, convert, precision):
    T = np.eye(3, dtype=int)[[[0, 1], [1, 2], [2, 0]]]
    mdp = build(convert(T), convert(np.ones((3, 2), int)), 1, start=2)
    for leaf in (mdp.T, mdp.rewards, mdp.gamma, mdp.start):
        assert leaf.dtype == precision and not leaf.weak_type
    assert mdp.start.tolist() == [0, 0, 1]


@pytest.mark.parametrize("reward_type", ["float32", "float64"])
def test_the_tables_set_the_precision(build, reward_type):
    T, R = tables()
    mdp = build(T.astype("float32"), R.astype(reward_type), 0.9)
    assert {leaf.dtype.name for leaf in (mdp.T, mdp.R, mdp.gamma, mdp.start)} == {reward_type}
    assert build(T, R.astype("float32"), 0.9).rewards.dtype == "float64"


@pytest.mark.parametrize("terminal", [[False] * 3, [False, False, True]])
def test_the_callers_arrays_are_neither_changed_nor_shared(build, terminal):
    given = (*tables(), np.full(3, 0.3333), np.array(terminal), np.ones((3, 2), bool))
    before = copy.deepcopy(given)
    mdp = build(*given[:2], 0.9, start=given[2], terminal=given[3], mask=given[4])
    assert eqx.tree_equal(given, before)
    leaves = jax.tree.leaves(mdp)
    assert not any(np.shares_memory(leaf, array) for leaf in leaves for array in given)


def test_traced_construction_matches_concrete(build):
    T, R = tables()
    T[1, 0], T[0, 1] = 0.3333, 0
    arguments = {"rewards": R, "gamma": 0.9, "start": 1, "terminal": np.arange(3) == 2}
    arguments["mask"] = T.any(-1)
    traced = jax.jit(lambda T, arguments: build(T, **arguments))(T, arguments)
    assert eqx.tree_equal(traced, build(T, **arguments), rtol=1e-14)


def test_concrete_input_is_checked_inside_jit(build):
    T, R = tables()
    with pytest.raises(ValueError, match="sum to 2"):
        jax.jit(lambda gamma: build(2 * T, R, gamma))(0.9)


def test_gradients_treat_probabilities_as_free(build):
    T, paid = tables()[0], np.arange(18.0).reshape(3, 2, 3)
    gradients = jax.jit(jax.grad(lambda T, r: build(T, r, 0.9).R.sum(), (0, 1)))(T, paid)
    assert_allclose(gradients, (paid, T))


def test_stacked_models(build):
    T, paid = tables()[0], np.arange(18.0).reshape(3, 2, 3)
    stack = jax.jit(jax.vmap(lambda scale: build(T, scale * paid, 0.9)))(np.array([1.0, 2, 3, 4]))
    assert (stack.n_states, stack.n_actions, stack.mask.shape) == (3, 2, (4, 3, 2))
    assert_allclose(stack.R[3], 4 * (T * paid).sum(-1))
    assert_allclose(stack.T, np.broadcast_to(T, (4, *T.shape)))
    assert "3 states" in repr(stack)
    assert [finding.kind for finding in adm.check(stack).errors] == ["shape"]


def test_replace_keeps_the_rest_and_validates(build, precision):
    T, R = tables()
    T[1, 0] = 0.333
    mdp = build(T, R, 0.9, terminal=[0, 0, 1], mask=R != 1, horizon=4, **LABELS)
    changed = adm.replace(mdp, gamma=0.5)
    assert changed.gamma == 0.5
    assert eqx.tree_equal(adm.replace(changed, gamma=0.9), mdp)
    with pytest.raises(ValueError, match="gamma"):
        adm.replace(mdp, gamma=2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda mdp: pickle.loads(pickle.dumps(mdp))])
def test_copies_are_equal_and_share_a_compilation(build, clone):
    mdp = build(*tables(), 0.9, grid=adm.models.Grid([[0, 0], (0, 1), None], "zw"), **LABELS)
    other = clone(mdp)
    assert eqx.tree_equal(other, mdp)
    assert hash(jax.tree.structure(other)) == hash(jax.tree.structure(mdp))
    assert hash(other.grid) == hash(mdp.grid)
    assert other.states.index("top") == 2


def test_row_takes_labels_before_indices(build):
    mdp = build(*tables(), 0.9, states=jnp.array([2, 1, 0]), actions=["wait", "work"])
    assert mdp.row(2, "work") == mdp.row(2, 1) == ((2, 0.5, 1.0), (1, 0.5, 1.0))
    assert str(mdp.row(0, 1)).splitlines() == [
        "next state  probability  reward",
        "0           1            5",
    ]
    for state, action in ((-1, 0), (3, 0), (0, "rest"), ([0], 0)):
        with pytest.raises(ValueError, match=r"There is no (state|action) .* Give a label"):
            mdp.row(state, action)


def test_row_merges_repeated_successors():
    mdp = adm.SparseMDP([[[0, 0, 0]]], [[[0.25, 0.75, 0]]], [[[4, 8, 100]]], 0.9, states=["only"])
    (outcome,) = mdp.row("only", 0)
    assert (outcome.next_state, outcome.probability, outcome.reward) == ("only", 1, 7)


def test_a_large_ring_is_never_made_dense():
    states = np.arange(200_000)
    successors = np.roll(states, -1)[:, None, None]
    ring = adm.SparseMDP(successors, np.ones(successors.shape), states[:, None] == 0, 0.9, start=0)
    assert adm.check(ring) == adm.models.Report()
    for make_dense in (lambda: ring.T, lambda: adm.models.to_dense(ring)):
        with pytest.raises(ValueError, match="past the limit"):
            make_dense()

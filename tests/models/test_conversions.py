"""Dense, sparse and table-free forms of one MDP agree, also where rows overflow."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import admjax as adm
from admjax.models import from_scipy, to_dense, to_sparse
from admjax.models._mdp import entries as _entries

SHAPE = (4, 2, 3)


class Listed(adm.FiniteProblem):
    """Gives its outcomes unrepaired, and one row at a time."""

    tables: tuple
    terminal: jax.Array
    mask: jax.Array
    n_states, n_actions, gamma, horizon = 4, 2, 0.9, 7

    def outcomes(self, state, action):
        return tuple(table[state, action] for table in self.tables)

    def is_terminal(self, state):
        return self.terminal[state]

    def available(self, state):
        return self.mask[state]


@settings(max_examples=30)
@given(
    weights=arrays(int, SHAPE, elements=st.integers(0, 5)),
    successors=arrays(int, SHAPE, elements=st.integers(0, 3)),
    rewards=arrays(float, SHAPE, elements=st.floats(-10, 10, allow_subnormal=False)),
    terminal=arrays(bool, 4),
    mask=arrays(bool, (4, 2)),
)
def test_every_form_has_the_same_tables(weights, successors, rewards, terminal, mask):
    weights[..., 0] += ~weights.any(-1)
    mask[:, 0] |= ~mask.any(1)
    probs = weights / weights.sum(-1, keepdims=True)
    T = np.einsum("sak,sakt->sat", probs, np.eye(4)[successors])
    T[terminal] = np.eye(4)[terminal, None]
    R = (probs * rewards).sum(-1) * ~terminal[:, None]

    stored = adm.SparseMDP(successors, probs, rewards, 0.9, terminal=terminal, mask=mask, horizon=7)
    listed = jax.device_put(Listed((probs, successors, rewards), terminal, mask))
    dense = to_dense(stored)
    for form in (stored, dense, to_sparse(dense), to_sparse(listed), to_dense(listed)):
        assert_allclose(np.asarray(form.T)[mask], T[mask], atol=1e-14)
        assert_allclose(np.asarray(form.R)[mask], R[mask], atol=1e-13)
        assert_array_equal(form.terminal, terminal)
        assert_array_equal(form.mask, mask)
        assert (form.gamma, form.horizon) == (0.9, 7)
    assert_array_equal(to_dense(to_sparse(dense)).T, dense.T)
    assert adm.check(stored) == adm.check(dense) == adm.check(listed)


def test_conversions_keep_labels_and_exact_rewards():
    room = adm.models.from_grid("S.G", 0.9, step_reward=-0.04, p_intended=0.7)
    back = to_sparse(to_dense(room))
    assert (back.states, back.actions, back.grid) == (room.states, room.actions, room.grid)
    assert_array_equal(back.start, room.start)
    assert set(np.asarray(back.rewards)[np.asarray(back.probs) > 0]) == {-0.04, 1}
    assert to_sparse(room) is room


@pytest.mark.parametrize("p", [0.7, 1.0])
def test_gradients_pass_through_conversions(p):
    def reward(p):
        room = adm.models.from_grid(["SG", "P."], 0.9, rewards={"G": 1, "P": -3}, p_intended=p)
        return to_sparse(to_dense(room)).R[0, 1]

    assert_allclose(jax.jit(jax.grad(reward))(p), 1 + 3 / 2)


def test_an_impossible_outcome_needs_no_reward():
    probs = np.broadcast_to([1.0, 0, 0], SHAPE)
    tables = probs, np.zeros(SHAPE, int), np.where(probs > 0, 2, -np.inf)
    listed = jax.device_put(Listed(tables, np.zeros(4, bool), np.ones((4, 2), bool)))
    assert adm.check(listed).ok
    assert_array_equal(to_sparse(listed).R, 2)


def test_conversions_refuse_what_they_cannot_tabulate():
    class Vast(adm.FiniteProblem):
        n_states, n_actions, gamma = 10**9, 2, 0.9

        def outcomes(self, state, action):
            return 1.0, state, 0.0

    for convert in (to_sparse, to_dense):
        with pytest.raises(ValueError, match="past the limit"):
            convert(Vast())
        with pytest.raises(TypeError, match="FiniteProblem"):
            convert(np.eye(2))


N = 16


@pytest.fixture
def wide(monkeypatch):
    """A ring in which two rows reach many states: `T`, the rewards by outcome, and the model."""
    monkeypatch.setattr(_entries, "_ALWAYS_PAD_SLOTS", 0)
    T = np.roll(np.eye(N), 1, axis=1)
    T[5], T[9] = np.arange(N) / np.arange(N).sum(), np.where(np.arange(N) < 4, 0.25, 0)
    paid = np.add.outer(1000.0 * np.arange(N), np.arange(N))
    model = from_scipy([scipy.sparse.csr_array(T)], paid[None], 0.9, start=5)
    return T[:, None], paid[:, None], model


def test_a_wide_row_does_not_widen_the_others(wide):
    T, paid, model = wide
    assert model.probs.shape == (N, 1, 1)
    assert_allclose(model.T, T)
    assert_allclose(model.R, (T * paid).sum(-1))
    assert adm.check(model) == adm.models.Report()


@pytest.mark.parametrize("state", [0, 5, 7, 9, N - 1])
def test_overflow_rows_are_whole(wide, state):
    T, paid, model = wide
    reached = np.flatnonzero(T[state, 0])
    expected = reached, T[state, 0, reached], paid[state, 0, reached]
    assert_allclose(np.transpose(model.row(state, 0)), expected)


@pytest.mark.parametrize("state", [5, 9])
def test_overflow_rows_are_sampled_in_proportion(wide, state, key):
    T, paid, model = wide
    model, episodes = adm.replace(model, start=state), 20_000
    runs = adm.rollout(model, jnp.zeros(N, int), key=key, steps=1, episodes=episodes, record=True)
    reached = np.asarray(runs.states)[:, 1]
    assert_array_equal(runs.returns, paid[state, 0, reached])
    assert np.all(T[state, 0, reached] > 0)
    # By the Dvoretzky-Kiefer-Wolfowitz bound, this fails for under one key in 1e7.
    gap = np.cumsum(np.bincount(reached, minlength=N) / episodes - T[state, 0])
    assert abs(gap).max() < 3 / np.sqrt(episodes)


def test_overflow_survives_conversion_and_replace(wide):
    T, paid, model = wide
    dense = to_dense(model)
    assert_allclose(dense.rewards * T, paid * T)
    assert eqx.tree_equal(to_sparse(dense), model, rtol=1e-14)
    assert eqx.tree_equal(jax.jit(adm.replace)(model), model, rtol=1e-14)
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    assert_allclose(jax.jit(lambda stack: stack.R)(stack)[1], model.R)
    assert adm.replace(model, terminal=np.arange(N) == 5).row(5, 0) == ((5, 1, 0),)

    flat = adm.replace(model, rewards=np.ones((N, 1)))
    assert {outcome.reward for outcome in flat.row(9, 0)} == {1}
    with pytest.raises(ValueError, match=r"by \[state, action\]"):
        adm.replace(flat, rewards=np.ones((N, 1, 1)))


def test_overflow_entries_are_validated(wide):
    model = wide[2]
    broken = eqx.tree_at(lambda m: m.overflow.probs, model, replace_fn=lambda p: p.at[-1].set(0.5))
    with pytest.raises(ValueError, match=r"state 9, action 0 sum to 1\.25"):
        adm.replace(broken)
    assert [(error.kind, error.states) for error in adm.check(broken).errors] == [("sum", (9,))]


def test_a_final_reward_is_not_dropped():
    problem = adm.problems.collision_avoidance(h_max=200, rate_max=10, horizon=2)
    table, states = adm.models.to_sparse(problem), np.arange(problem.n_states)
    final = jax.vmap(problem.final_reward)(states)
    assert final.any() and np.array_equal(table.final_reward(states), final)

"""The searches that draw their outcomes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import planning as P
from tests.planning.searching import (
    PLANNERS,
    STATES,
    Boxed,
    backups,
    model,
    random_model,
)

LEAVES = np.random.default_rng(0).normal(size=STATES)


def test_rollouts_tend_to_the_policys_exact_values(key):
    mdp = random_model(0)
    mask, U = np.asarray(mdp.mask), LEAVES
    for _ in range(2):
        U = backups(mdp, 1, U).mean(1, where=mask)
    search, exact = PLANNERS["rollouts"](mdp, LEAVES, None), backups(mdp, 1, U)
    plans = jax.device_get([search.plan(jax.random.key(state), state) for state in range(22)])
    found, errors = (
        np.array([getattr(p, name) for p in plans]) for name in ("Q", "standard_error")
    )
    np.testing.assert_array_equal(np.isfinite(found), mask[:22])
    used = mask[:22] & (errors > 1e-9)
    deviations = (found[used] - exact[:22][used]) / errors[used]
    assert abs(deviations).max() < 4.5 and 0.6 < deviations.std() < 1.4


@pytest.mark.thorough
def test_a_rollout_policy_that_ignores_the_mask_is_an_error(key):
    search = P.RolloutLookahead(
        random_model(0), depth=4, samples=9, rollout_policy=np.zeros(STATES, int)
    )
    with pytest.raises(RuntimeError, match="rollout_policy"):
        search.plan(key, 0)


@pytest.mark.thorough
def test_a_timed_rollout_policy_is_told_the_time(key):
    """Action `a` pays `a`, and the policy takes action `t` at time `t`."""
    mdp = adm.DiscreteMDP(np.ones((1, 4, 1)), [range(4)], 1, horizon=4)
    policy = adm.TimedPolicy(np.arange(4)[:, None])
    search = P.RolloutLookahead(mdp, depth=4, samples=1, rollout_policy=policy)
    for left, later in (4, 1 + 2 + 3), (2, 3), (1, 0):
        np.testing.assert_allclose(search.plan(key, 0, steps_left=left).Q, np.arange(4) + later)
    search = P.MCTS(mdp, depth=4, simulations=4, rollout_policy=policy)
    np.testing.assert_allclose(search.plan(key, 0, steps_left=3).Q[0], 2 + 3)


def test_sparse_sampling_tends_to_forward_search(key):
    mdp = random_model(0)
    exact, offered = backups(mdp, 2, LEAVES)[0], np.asarray(mdp.mask)[0]
    few = PLANNERS["sparse"](mdp, LEAVES, None)
    errors = []
    for search in few, adm.replace(few, samples=400):
        found = np.array([search.plan(jax.random.key(seed), 0).Q for seed in range(4)])
        errors.append(abs(found[:, offered] - exact[offered]).mean())
    assert errors[1] < min(errors[0] / 2, 0.05)


def recursive_search(mdp, root, simulations, bonus):
    """The book's recursion, for a model with one outcome for each action."""
    reached, R, mask = np.asarray(mdp.T).argmax(-1), np.asarray(mdp.R), np.asarray(mdp.mask)
    terminal, nodes = np.asarray(mdp.terminal), {}

    def simulate(state, depth):
        if terminal[state]:
            return 0
        if depth == 0 or state not in nodes:
            nodes.update({state: np.zeros((2, 6))} if depth else {})
            return LEAVES[state]
        N, Q = nodes[state]
        action = max(np.flatnonzero(mask[state]), key=lambda a: bonus(state, N, Q, a))
        value = R[state, action] + 0.9 * simulate(reached[state, action], depth - 1)
        N[action] += 1
        Q[action] += (value - Q[action]) / N[action]
        return value

    for _ in range(1 + simulations):
        simulate(root, 10)
    return nodes[root]


def certain_model():
    mdp = random_model(2)
    T = np.eye(STATES)[np.asarray(mdp.T).argmax(-1)]
    return model(T, mdp.R, terminal=[22, 23, 24], mask=mdp.mask)


def assert_same_search(plan, node):
    np.testing.assert_array_equal(plan.visits, node[0])
    np.testing.assert_allclose(plan.Q, np.where(node[0] > 0, node[1], -np.inf))


@pytest.mark.thorough
def test_mcts_is_the_books_recursion_in_a_table_or_hashed(key):
    def bonus(state, N, Q, a):
        return Q[a] + 10 * math.sqrt(math.log(N.sum()) / N[a]) if N[a] else math.inf

    mdp = certain_model()
    node, search = recursive_search(mdp, 0, 2000, bonus), PLANNERS["mcts"](mdp, LEAVES, None)
    assert_same_search(search.plan(key, 0), node)
    leaf = jax.tree_util.Partial(lambda U, state: U[Boxed.index(state)], LEAVES)
    hashed = PLANNERS["mcts"](Boxed(adm.models.to_sparse(mdp)), leaf, None)
    assert_same_search(hashed.plan(key, Boxed.box(np.int32(0))), node)


@pytest.mark.thorough
def test_mcts_follows_a_prior(key):
    mdp = certain_model()
    prior = np.random.default_rng(0).random((STATES, 6))
    shares = prior / prior.sum(1, where=np.asarray(mdp.mask), keepdims=True)

    def bonus(state, N, Q, a):
        total = max(N.sum(), 1)
        return (Q[a] if N[a] else N @ Q / total) + 5 * shares[state, a] * total**0.5 / (1 + N[a])

    search = P.MCTS(mdp, depth=10, simulations=300, exploration=5, prior=prior, leaf_value=LEAVES)
    assert_same_search(search.plan(key, 0), recursive_search(mdp, 0, 300, bonus))


def test_mcts_draws_an_edge_afresh_on_each_visit():
    """A search that kept each edge's first outcome would gamble in three runs of ten."""
    T = np.zeros((4, 2, 4))
    T[0, 0, 1:3], T[0, 1, 3], T[1:, :, 3] = (0.3, 0.7), 1, 1
    mdp = model(T, [[0, 5], [10, 10], [0, 0], [0, 0]], 1, terminal=[3])
    search = PLANNERS["mcts"](mdp, np.zeros(STATES), None)
    plans = [search.plan(jax.random.key(seed), 0) for seed in range(30)]
    assert all(plan.action == 1 for plan in plans)
    assert 2.4 < np.mean([plan.Q[0] for plan in plans]) < 3.2


@pytest.mark.thorough
def test_widening_solves_the_regulator(key):
    """The second step's cost shows only if the tree deepens below a noisy first step."""
    search = P.MCTS(adm.problems.simple_regulator(), depth=2, simulations=4000)
    plans = jax.device_get([search.plan(jax.random.key(seed), 0.8) for seed in range(9)])
    assert np.median([abs(plan.action + 0.8) for plan in plans]) < 0.15
    assert abs(np.median([plan.value for plan in plans]) + 0.64 + 0.9 * 0.01) < 0.03
    for plan in plans:
        assert (plan.visits > 0).sum() == math.ceil(2 * 4000**0.5) and plan.visits.sum() == 4000
        assert plan.action in plan.candidates[plan.visits == plan.visits.max()]


@pytest.mark.thorough
def test_a_proposal_sets_the_scale_of_the_candidates(key):
    def proposal(key, state):
        return -state + 0.1 * jax.random.normal(key)

    search = P.MCTS(adm.problems.simple_regulator(), depth=2, simulations=500, proposal=proposal)
    assert abs(search.plan(key, 100.0).action + 100) < 0.4


@pytest.mark.slow
def test_planners_balance_the_pole(key, float32):
    pole = adm.problems.cart_pole()
    for search in (
        P.MCTS(pole, depth=40, simulations=64, rollout_policy=adm.RandomPolicy()),
        P.RolloutLookahead(pole, depth=40, samples=32),
        # An ended episode is worth 0, so below that the best plan would fall at its last step.
        P.MPC(pole, depth=30, leaf_value=lambda state: 10 - jnp.abs(state).sum()),
    ):
        assert adm.rollout(pole, search, key=key, steps=200, episodes=4).value > 180

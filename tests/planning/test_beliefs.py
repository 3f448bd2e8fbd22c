"""The planners on POMDPs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import filters, planning
from admjax import problems as P
from tests.figures import assert_figure
from tests.filters.examples import Prize

thorough = pytest.mark.thorough

OPTIMAL = np.array([[-16.3054833, -38.25116241], [-19.67493497, -29.67493497]])
FIB = np.array(
    [[-19.46428571, -29.46428571], [-16.233125, -37.01785714], [-16.07142857, -36.51785714]]
)
BLIND = np.array([[-50, -60], [-52.36842105, -105], [-47.36842105, -100]])
RANDOM = adm.RandomPolicy()
GRID = np.stack([np.linspace(1, 0, 51), np.linspace(0, 1, 51)], 1)


def on_grid(planner, key):
    return jax.device_get(jax.jit(jax.vmap(planner.plan, (None, 0)))(key, GRID))


def with_keys(planner, key, belief, runs):
    plans = jax.jit(
        lambda key: jax.vmap(planner.plan, (0, None))(jax.random.split(key, runs), belief)
    )
    return jax.device_get(plans(key))


def test_forward_search_figures(key):
    optimal = (GRID @ OPTIMAL.T).max(1)
    plans = on_grid(planning.ForwardSearch(P.crying_baby(), depth=3, leaf_value=FIB), key)
    assert_figure("crying_baby.forward_q", plans.Q[25])
    assert_figure("crying_baby.forward_error_fib", abs(plans.value - optimal).max())
    plans = on_grid(planning.ForwardSearch(P.crying_baby(), depth=5), key)
    assert_figure("crying_baby.forward_error_zero", abs(plans.value - optimal).max())


def test_fork_figures(key):
    fork = P.fork()

    def plan(depth, leaves):
        return planning.ForwardSearch(fork, depth=depth, leaf_value=leaves).plan(key, fork.start)

    rewards, informed = np.asarray(fork.R).T, 3800 / 39
    qmdp = rewards + 0.95 * 200
    # Waiting or asking is followed by the right way, and that by the informed value.
    fib = rewards + 0.95 * np.array([[10 + 0.95 * informed]] * 2 + [[informed]] * 2)
    assert_figure("fork.qmdp_lookahead_1", plan(1, qmdp).Q)
    assert_figure("fork.qmdp_lookahead_2", plan(2, qmdp).Q)
    assert_figure("fork.fib_lookahead_1", plan(1, fib).Q)
    assert_figure("fork.zero_leaf_actions", [plan(depth, 0 * qmdp).action for depth in (2, 3)])


def test_branch_and_bound_figure(key):
    baby = P.crying_baby()
    lower = adm.pomdps.point_based_value_iteration(
        baby, np.linspace([1, 0], [0, 1], 5), iterations=100
    )
    plans = on_grid(planning.BranchAndBound(baby, depth=5, leaf_value=lower, upper_bound=FIB), key)
    assert_figure("crying_baby.branch_and_bound_share", plans.nodes.mean() / 9331)
    optimal = GRID @ OPTIMAL.T
    np.testing.assert_allclose(plans.value, optimal.max(1), atol=0.003)
    np.testing.assert_array_equal(plans.action, np.array([2, 0])[optimal.argmax(1)])


@pytest.mark.parametrize("samples", [1, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_sparse_sampling_figures(samples, key):
    baby = P.crying_baby()
    planner = planning.SparseSampling(baby, depth=3, samples=samples, leaf_value=FIB)
    values = with_keys(planner, key, baby.start, 200 if samples > 1 else 1000).value
    assert_figure(f"crying_baby.sparse_bias_m{samples}", values.mean() + 24.484854)


@thorough
def test_a_batch_of_large_trees_equals_single_searches(key):
    """On JAX 0.10.2, a batched branch round the subtrees gave wrong leaf values."""
    baby = P.crying_baby()
    planner = planning.SparseSampling(baby, depth=3, samples=16, leaf_value=FIB)
    single = planner.plan(jax.random.split(key, 3)[1], baby.start)
    np.testing.assert_allclose(with_keys(planner, key, baby.start, 3).Q[1], single.Q)


@pytest.mark.thorough
def test_rollouts_of_one_action_tend_to_its_blind_value(key):
    baby = P.crying_baby()
    ignore = adm.pomdps.AlphaVectorPolicy(baby, BLIND[2:], [2])
    planner = planning.RolloutLookahead(
        baby, depth=20, samples=2000, rollout_policy=ignore, leaf_value=BLIND[2]
    )
    plan = jax.device_get(planner.plan(key, baby.start))
    exact = [-10 + 0.9 * BLIND[2, 0], BLIND[2].mean() - 0.5, BLIND[2].mean()]
    np.testing.assert_array_less(abs(plan.Q - exact), 5 * plan.standard_error)
    assert plan.standard_error.max() < 1


@thorough
def test_pomcp_asks_at_the_fork_and_depends_on_its_key_alone(key):
    fork = P.fork()
    planner = planning.POMCP(fork, depth=20, simulations=1000, exploration=50)
    plans = with_keys(planner, key, fork.start, 200)
    assert_figure("fork.mcts_ask_share", (plans.action == 1).mean())
    assert (plans.visits.sum(1) == 1000).all()
    for _ in range(2):
        single = planner.plan(jax.random.split(key, 200)[7], fork.start)
        np.testing.assert_array_equal(single.visits, plans.visits[7])
        np.testing.assert_allclose(single.Q, plans.Q[7], rtol=1e-12)


@thorough
@pytest.mark.parametrize("listed", [True, False])
def test_pomcp_tends_to_the_exact_value_of_a_horizon(listed, key, monkeypatch, precision):
    monkeypatch.setattr("admjax.planning._tree.histories._MOST_LISTED", 2**30 * listed)
    tiger = adm.replace(P.tiger(gamma=1.0), horizon=3)
    planner = planning.POMCP(tiger, depth=9, simulations=400_000 + listed, exploration=110)
    plan = planner.plan(key, tiger.start)
    assert plan.action == 0
    assert abs(plan.value - 2.72) < 0.5


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (planning.POMCP, {"simulations": 1000, "exploration": 30, "rollout_policy": RANDOM}),
        (planning.DeterminizedSparseTreeSearch, {"scenarios": 99}),
        pytest.param(planning.SparseSampling, {"samples": 30}, marks=pytest.mark.slow),
    ],
)
@thorough
def test_an_agent_plays_a_problem_that_only_simulates(kind, options, key):
    """Only a planner that tracks its belief, and honours masks and endings, earns the optimum."""
    planner = kind(filters.Rejection(Prize(), particles=100), depth=2, **options)
    runs = adm.rollout(Prize(), planner.policy(None), key=key, steps=5, episodes=8)
    np.testing.assert_allclose(runs.returns, 8)


class Scripted(adm.Problem):
    """The crying baby, whose scenario `i` has the noise `frac((4 i + j + 1) / golden ratio)`."""

    gamma = 0.9
    action_space, observation_space = adm.Discrete(3), adm.Discrete(2)

    def reset(self, key):
        return jnp.zeros(3, int)

    def step(self, key, state, action):
        baby, (hidden, _, draw) = P.crying_baby(), state
        joint = (baby.T[hidden, action][:, None] * baby.O[action]).ravel().cumsum()
        outcome = (joint < (draw + 1) * (5**0.5 - 1) / 2 % 1).sum()
        return jnp.stack([outcome // 2, outcome % 2, draw + 1]), baby.R[hidden, action], False

    def observe(self, key, state, action=None):
        return state[1]


@pytest.mark.parametrize("copies", [1, pytest.param(400, marks=thorough)])
def test_determinized_figure(copies, key):
    scenarios = filters.Particles(np.array([[i % 2, 0, 4 * i] for i in range(16)]))
    planner = planning.DeterminizedSparseTreeSearch(
        filters.Rejection(Scripted(), particles=16),
        depth=4,
        scenarios=16 * copies,
        leaf_value=lambda state: jnp.asarray(FIB)[:, state[0]],
    )
    assert_figure("crying_baby.determinized_q", planner.plan(key, scenarios).Q)


@thorough
def test_many_scenarios_tend_to_forward_search(key):
    baby = P.crying_baby()
    found, exact = (
        kind(baby, depth=2, leaf_value=FIB, **options).plan(key, baby.start).Q
        for kind, options in [
            (planning.DeterminizedSparseTreeSearch, {"scenarios": 20_000}),
            (planning.ForwardSearch, {}),
        ]
    )
    np.testing.assert_allclose(found, exact, atol=0.25)


@thorough
def test_gap_search_figures_and_bounds(key):
    baby = P.crying_baby()

    def plan(tol, simulations=400, lower=BLIND, belief=baby.start, **options):
        planner = planning.GapHeuristicSearch(
            baby, depth=20, lower_bound=lower, upper_bound=FIB, simulations=simulations, tol=tol
        )
        return jax.device_get(planner.plan(key, belief, **options))

    assert_figure("crying_baby.gap_search_first_gap", plan(0.01, simulations=1).error_bound)
    gaps = plan(1)
    assert gaps.converged
    assert gaps.error_bound <= 1
    for belief in GRID[::10]:
        found = plan(0.01, belief=belief)
        assert (
            found.value - 1e-6 <= (OPTIMAL @ belief).max() <= found.value + found.error_bound + 1e-6
        )
    with pytest.raises(RuntimeError, match="more than upper_bound allows"):
        plan(0.01, lower=BLIND + 45)


@thorough
def test_gap_search_passes_a_gap_of_1_on_time(key):
    def gap(simulations):
        bounds = {"lower_bound": BLIND, "upper_bound": FIB, "simulations": simulations}
        planner = planning.GapHeuristicSearch(P.crying_baby(), depth=20, **bounds)
        return planner.plan(key, [0.5, 0.5]).error_bound

    assert_figure("crying_baby.gap_search_below_1", next(n for n in range(34, 41) if gap(n) < 1))


@thorough
def test_gap_search_on_an_mdp_and_with_fewer_actions(key):
    mdp = P.hex_world()
    planner = planning.GapHeuristicSearch(
        mdp, depth=30, lower_bound=-20, upper_bound=10, simulations=5000
    )
    Q = adm.solve(mdp).Q[8]
    for available in (np.ones(6, bool), np.arange(6) < 2):
        plan = planner.plan(key, 8, available=available)
        assert plan.converged
        assert plan.value - 1e-6 <= Q[available].max() <= plan.value + 0.01


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (planning.ForwardSearch, {}),
        pytest.param(planning.BranchAndBound, {"upper_bound": 30}, marks=thorough),
        pytest.param(planning.MCTS, {"simulations": 20_000}, marks=thorough),
        pytest.param(planning.POMCP, {"simulations": 20_000}, marks=thorough),
        pytest.param(planning.DeterminizedSparseTreeSearch, {"scenarios": 4000}, marks=thorough),
        pytest.param(
            planning.GapHeuristicSearch,
            {"lower_bound": -300, "upper_bound": 30, "simulations": 99},
            marks=thorough,
        ),
    ],
)
@pytest.mark.sweep
def test_an_agent_follows_the_optimal_plan_of_three_steps(kind, options, key):
    """It listens twice, and opens the far door if both agree."""
    tiger = adm.replace(P.tiger(gamma=1.0), horizon=3)
    runs = adm.rollout(tiger, kind(tiger, depth=3, **options), key=key, episodes=30, record=True)
    actions, (_, first, second, _) = np.asarray(runs.actions), np.asarray(runs.observations).T
    assert not actions[:, :2].any()
    np.testing.assert_array_equal(actions[:, 2], np.where(first == second, 2 - first, 0))


@thorough
def test_real_actions_and_readings(key, precision):
    """With one step left to pay for, the kayak should paddle half of the way back."""
    kayak = P.kayak(process_var=0.01, mean0=2.0, var0=0.01)
    planner = planning.MCTS(kayak, depth=2, simulations=5000, exploration=2)
    assert abs(planner.plan(key, filters.Kalman(kayak).init()).action[0] + 1) < 0.6
    assert np.isfinite(adm.rollout(kayak, planner, key=key, steps=2).value)
    leaves = {"leaf_value": lambda state: -state @ state}
    planner = planning.POMCP(kayak, depth=1, simulations=5000, exploration=2, **leaves)
    assert abs(planner.plan(key, filters.Kalman(kayak).init()).action[0] + 1) < 0.6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: planning.ForwardSearch(P.tiger(), depth=1).plan(0, [0.5, 0.6]), "sum to 1"),
        (lambda: planning.ForwardSearch(P.tiger(), depth=1, leaf_value=[1, 2, 3]), "alpha vector"),
        (lambda: planning.ForwardSearch(filters.Particle(P.tiger()), depth=1), "outcomes"),
        (lambda: planning.POMCP(P.tiger, depth=1, simulations=1), "Call it"),
        (lambda: planning.POMCP(P.tiger(), depth=10**4, simulations=10**6), "GiB"),
        (lambda: planning.POMCP(P.tiger(), depth=1, simulations=1, leaf_value=FIB), "leaf_value"),
        (lambda: planning.DeterminizedSparseTreeSearch(P.tiger(), depth=30, scenarios=9), "limit"),
        (lambda: planning.DeterminizedSparseTreeSearch(P.kayak(), depth=1, scenarios=9), "Box"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

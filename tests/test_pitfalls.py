"""Small inputs on which other libraries have gone wrong, through every family that could too.

`mdps/test_pitfalls.py` has the exact solvers, and each package's tests have the rest of its own.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sweeps import thorough_but

import admjax as adm
from admjax import filters, games, mdps, networks, planning, pomdps, rl, validation
from admjax import problems as P

thorough = pytest.mark.thorough
KEY, CORNERS = jax.random.key(0), np.eye(2)


class Listed(adm.FiniteProblem):
    """A model with no table, whose terminal rows are as they were typed."""

    T: jax.Array
    R: jax.Array
    gamma: jax.Array
    ends: jax.Array
    n_states, n_actions = 2, 1

    def is_terminal(self, state):
        return self.ends[state]

    def outcomes(self, state, action):
        return self.T[state], jnp.arange(2), self.R[state]


def as_mdp(T, R, gamma, ends):
    return adm.DiscreteMDP(T[:, None], R[:, None], gamma, terminal=ends)


def as_pomdp(*chain):
    return adm.DiscretePOMDP(mdp=as_mdp(*chain), O=CORNERS[None])


def as_markov_game(T, R, gamma, ends):
    return adm.MarkovGame(T[:, None, None], jnp.stack([R, -R])[..., None, None], gamma)


def as_team(T, R, gamma, ends):
    return adm.DecPOMDP(T[:, None, None], R[:, None, None], np.ones((1, 1, 2, 1, 1)), gamma)


def listed(*chain):
    return Listed(*map(jnp.asarray, chain))


def at_corners(solver, **options):
    return lambda *chain: solver(as_pomdp(*chain), **options).utility(CORNERS)


def searched(*chain):
    starts = (adm.replace(as_pomdp(*chain), start=state) for state in (0, 1))
    return [adm.solve(pomdp, tol=1e-6).value for pomdp in starts]


def labeled(*chain):
    options = {"depth": 9, "upper_bound": 2000, "residual_tol": 1e-10, "max_simulations": 10**6}
    search = planning.LabeledHeuristicSearch(as_mdp(*chain), **options)
    return [search.plan(KEY, state).value for state in (0, 1)]


# Each gives the values of a chain of two states.
VALUES = {
    "table-free": lambda *chain: adm.solve(listed(*chain)).U,
    "evaluate": lambda *chain: adm.evaluate(as_mdp(*chain), [0, 0]).U,
    "iterative": lambda *chain: mdps.iterative_policy_evaluation(as_mdp(*chain), [0, 0]).U,
    "soft": lambda *chain: mdps.soft_value_iteration(as_mdp(*chain)).U,
    "robust": lambda *chain: validation.robust_dynamic_programming([as_mdp(*chain)] * 2).U,
    "labeled": labeled,
    "anytime": searched,
    "exact vectors": at_corners(pomdps.value_iteration),
    "controller iteration": at_corners(pomdps.controller_policy_iteration),
    "controller": at_corners(pomdps.policy_evaluation, policy=adm.RandomPolicy()),
    "qmdp": at_corners(pomdps.qmdp),
    "informed": at_corners(pomdps.fast_informed_bound),
    "blind": at_corners(pomdps.blind_bound),
    "point-based": at_corners(pomdps.point_based_value_iteration, beliefs=CORNERS),
    "triangulated": at_corners(pomdps.triangulated_value_iteration, granularity=2),
    "markov game": lambda *chain: adm.evaluate(as_markov_game(*chain), (None, None)).U[0],
    "nash": lambda *chain: adm.solve(as_markov_game(*chain)).U[0],
    "shapley": lambda *chain: games.shapley_value_iteration(as_markov_game(*chain)).U[0],
    "team": lambda *chain: adm.evaluate(as_team(*chain), (None, None)).U.ravel(),
}
NO_TERMINALS = "markov game", "nash", "shapley", "team"
ON_THE_HOST = "anytime", "exact vectors", "controller iteration"
NO_ENDS = np.zeros(2, bool)
CHAINS = {
    "settled span": ([[0.6, 0.4], [0.4, 0.6]], [1, 3], 0.99, NO_ENDS, [198.753117, 201.246883]),
    "periodic": (CORNERS[::-1], [2, 2], 0.9, NO_ENDS, [20, 20]),
    "no reward": (CORNERS[::-1], [0, 0], 0.9, NO_ENDS, [0, 0]),
    "slow": (CORNERS, [1, 1], 0.999, NO_ENDS, [1000, 1000]),
    "paying terminal": (CORNERS[[1, 1]], [1, 5], 0.9, np.array([False, True]), [1, 0]),
}


def chain(name):
    T, R, gamma, ends, _ = CHAINS[name]
    return np.array(T, float), np.array(R, float), gamma, ends


@pytest.mark.parametrize("name", thorough_but(VALUES, [*ON_THE_HOST, "qmdp", "markov game"]))
def test_small_chains_have_their_values_and_compile_once(name, compilations):
    for index, (case, (*_, ends, U)) in enumerate(CHAINS.items()):
        if not (ends.any() and name in NO_TERMINALS):
            found = np.array(VALUES[name](*chain(case)))
            np.testing.assert_allclose(found, U, rtol=2e-8, atol=2e-6, err_msg=case)
        if index == 0:
            compilations.clear()
    assert not compilations


@thorough
@pytest.mark.parametrize("name", [name for name in VALUES if name not in (*ON_THE_HOST, "labeled")])
def test_derivatives_of_a_steady_reward(name):
    def value(reward, gamma):
        return VALUES[name](CORNERS, jnp.full(2, reward), gamma, NO_ENDS)[0]

    assert jax.jit(jax.grad(value, (0, 1)))(1.0, 0.9) == pytest.approx((10, 100))


@thorough
def test_float32_bounds_hold_where_plain_sweeps_stall(float32):
    pomdp, team = as_pomdp(*chain("slow")), as_team(*chain("slow"))
    exact = 1 / (1 - float(pomdp.gamma))
    for solver in adm.solve, pomdps.value_iteration, pomdps.controller_policy_iteration:
        found = solver(pomdp)
        assert 0 <= exact - float(found.value) <= float(found.error_bound) < 1
    for found in adm.evaluate(pomdp, adm.RandomPolicy()), adm.evaluate(team, (None, None)):
        assert abs(float(found.value) - exact) <= float(found.error_bound) < 10


def test_an_endless_undiscounted_task_is_refused():
    T, R, _, ends = chain("periodic")
    for call in (
        lambda: adm.solve(as_pomdp(T, -R, 1.0, ends)),
        lambda: pomdps.value_iteration(as_pomdp(T, -R, 1.0, ends)),
        lambda: adm.evaluate(as_markov_game(T, -R, 1.0, ends), (None, None)),
        lambda: adm.evaluate(as_team(T, -R, 1.0, ends), (None, None)),
    ):
        with pytest.raises((ValueError, RuntimeError), match="horizon"):
            call()


@thorough
def test_a_policy_that_never_ends_is_not_in_the_way_of_a_search():
    stay, advance = np.eye(3), [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    mdp = adm.DiscreteMDP(np.stack([stay, advance], 1), -np.ones((3, 2)), 1, terminal=[0, 0, 1])
    plan = planning.LabeledHeuristicSearch(mdp, depth=9, upper_bound=0, residual_tol=1e-9)
    robust = validation.robust_dynamic_programming([mdp, mdp])
    np.testing.assert_allclose([plan.plan(KEY, 0).Q, robust.Q[0]], [[-5, -4]] * 2, atol=1e-6)
    with pytest.raises(RuntimeError, match="never ends"):
        mdps.occupancy(mdp, [0, 0, 0])


MASKED = adm.DiscreteMDP([[[1], [1]]], [[0.1, 1]], 0.9, mask=[[True, False]])
LEARNERS = """
    QLearning Sarsa ExpectedSarsa DoubleQLearning NStepSarsa SarsaLambda MonteCarloControl DynaQ
    PrioritizedSweeping ReplayQLearning PrioritizedReplayQLearning GradientQLearning
    MaximumLikelihood RMax PosteriorSampling BayesAdaptive PSRL UCRL2 IMEDRL
"""


@thorough
@pytest.mark.parametrize("name", LEARNERS.split())
@pytest.mark.sweep
def test_no_learner_takes_an_unavailable_action(name):
    options = {"steps": 200, "episode_steps": 10, "checkpoints": 1}
    result = adm.learn(MASKED, getattr(rl, name)(), key=KEY, **options)
    assert result.total_reward[0] == pytest.approx(20)


def test_a_pomdp_does_not_drop_a_mask():
    with pytest.raises(ValueError, match="mask would reveal the state"):
        adm.DiscretePOMDP(mdp=MASKED, O=np.ones((2, 1, 1)))


@thorough
def test_a_terminal_state_pays_nothing_in_any_simulation():
    model = listed(*chain("paying terminal"))
    for problem in model, as_pomdp(*chain("paying terminal")):
        runs = adm.rollout(problem, adm.RandomPolicy(), key=KEY, steps=5, episodes=20, record=True)
        np.testing.assert_array_equal(runs.returns, runs.states[:, 0] == 0)
    pomdp = as_pomdp(*chain("paying terminal"))
    for planner in belief_planners(pomdp).values():
        assert planner.plan(KEY, CORNERS[0]).value == pytest.approx(1)


@thorough
def test_a_long_ring_is_never_made_dense(tmp_path):
    n = 200_000
    successors = ((np.arange(n) + 1) % n).reshape(n, 1, 1)
    ring = adm.SparseMDP(successors, np.ones((n, 1, 1)), np.eye(n, 1), 0.9, start=n - 2)
    adm.save(tmp_path / "ring.adm", ring)
    hidden, only = adm.DiscretePOMDP(mdp=ring, O=np.ones((1, n, 1))), np.zeros(n, int)
    values = [
        mdps.value_iteration(adm.load(tmp_path / "ring.adm")).value,
        mdps.policy_iteration(ring).value,
        adm.evaluate(ring, only).value,
        mdps.occupancy(ring, only)[0, 0],
        adm.rollout(ring, only, key=KEY, steps=5).value,
        planning.ForwardSearch(ring, depth=3).plan(KEY, n - 2).value,
        pomdps.qmdp(hidden).value,
        adm.evaluate(hidden, adm.RandomPolicy()).value,
    ]
    np.testing.assert_allclose(values, 0.81, atol=1e-7)


class Paid(adm.Problem):
    """A step from state 0 to state 1 pays 1, and may end the episode."""

    ends: jax.Array
    gamma, action_space, observation_space = 0.9, adm.Box(-1.0, 1.0), adm.Box(0.0, 1.0)

    def reset(self, key):
        return 0.0

    def step(self, key, state, action):
        return 1.0, 1.0, self.ends


ONE_CRITIC_STEP = {
    "trpo": {"episode_steps": 1, "critic_epochs": 1, "critic_minibatches": 1},
    "deterministic_policy_gradient": {"critic_steps": 1},
}


@thorough
@pytest.mark.parametrize("name", ONE_CRITIC_STEP)
def test_a_critic_bootstraps_at_a_cut_and_not_at_an_end(name):
    def target(ends):
        critic = jax.tree_util.Partial(lambda U, s, *_: U @ jnp.stack([1 - s, s]), np.r_[0.0, 10])
        options = {"critic": critic, "critic_optimizer": adm.policy_search.plain_step(1)}
        options |= {"iterations": 1, "steps": 1} | ONE_CRITIC_STEP[name]
        return getattr(adm.policy_search, name)(Paid(ends), key=KEY, **options).critic(0.0)

    np.testing.assert_allclose(jax.vmap(target)(np.array([False, True])), [10, 1])


def belief_planners(pomdp):
    bounds = {"lower_bound": -2000, "upper_bound": 200}
    return {
        "pomcp": planning.POMCP(pomdp, depth=3, simulations=50),
        "mcts": planning.MCTS(pomdp, depth=3, simulations=50),
        "sparse": planning.SparseSampling(pomdp, depth=2, samples=3),
        "rollouts": planning.RolloutLookahead(pomdp, depth=3, samples=8),
        "scenarios": planning.DeterminizedSparseTreeSearch(pomdp, depth=2, scenarios=8),
        "gap": planning.GapHeuristicSearch(pomdp, depth=3, simulations=5, **bounds),
    }


@pytest.mark.parametrize("name", thorough_but(belief_planners(P.tiger()), ["scenarios"]))
def test_a_plan_on_tiger_depends_on_its_key_alone_and_compiles_once(name, compilations):
    planner, keys, start = belief_planners(P.tiger())[name], jax.random.split(KEY, 8), [0.5, 0.5]
    batch = np.asarray(jax.jit(jax.vmap(lambda key: planner.plan(key, start).Q))(keys))
    for key, Q in zip(keys, batch, strict=True):
        np.testing.assert_array_equal(planner.plan(key, start).Q, planner.plan(key, start).Q)
        np.testing.assert_allclose(planner.plan(key, start).Q, Q, rtol=1e-12)
    compilations.clear()
    belief_planners(P.tiger(r_listen=-2.0, gamma=0.5))[name].plan(KEY, [0.2, 0.8])
    assert not compilations


def regulated(scale):
    return adm.solve(P.linear_quadratic(scale, 1.0, -1.0, -1.0, gamma=0.9))


CALLS = {
    "lqr": regulated,
    "lqg": lambda scale: adm.solve(P.kayak(process_var=scale, gamma=0.9)),
    "simple game": lambda scale: adm.solve(P.intersection(crash=-10 * scale)),
    "quantal": lambda scale: games.quantal_response_equilibrium(P.intersection(), precision=scale),
    "filter": lambda scale: filters.run(
        filters.Kalman(P.kayak(scale)), actions=np.ones((2, 1)), observations=np.ones((2, 1))
    ),
    "learn": lambda scale: adm.learn(P.river_swim(), rl.QLearning(alpha=scale), key=KEY, steps=9),
    "gibbs": lambda scale: networks.gibbs_sampling(P.commute_network(scale), "S", key=KEY),
}


@thorough
@pytest.mark.parametrize("name", CALLS)
def test_new_numbers_compile_nothing(name, compilations):
    CALLS[name](0.5)
    compilations.clear()
    CALLS[name](0.75)
    assert not compilations


SMOOTH = {
    "policy iteration": lambda x: mdps.policy_iteration(P.delivery_drone(0.9 * x)).value,
    "lqr": lambda x: adm.solve(P.linear_quadratic(x * CORNERS, CORNERS, -1.0, -1.0, 0, 0.9)).value,
    "markov game": lambda x: adm.solve(P.lake(gamma=0.9 * x)).value[0],
    "gaussian": lambda x: networks.infer(P.commute_times(rho=x), [], {"morning": 9}).log_evidence,
}


@pytest.mark.parametrize("name", thorough_but(SMOOTH, ["policy iteration"]))
def test_vmap_makes_no_batched_lapack_call(name):
    """On JAX 0.10, two of them at once can wait for each other's threads for ever."""
    text = jax.jit(jax.vmap(jax.value_and_grad(SMOOTH[name]))).lower(np.ones(13)).as_text()
    assert not re.search(r"custom_call @lapack_.*tensor<13x", text)


@thorough
def test_exact_visits_match_demonstrated_ones():
    mdp = adm.DiscreteMDP([[[0, 1]], [[0, 1]]], [[0], [0]], 0.5, start=0)
    logs = np.tile([0, 1, 1], (5, 1)), np.zeros((5, 3), int)
    both = mdps.occupancy(mdp, [0, 0], horizon=3), adm.imitation.empirical_occupancy(mdp, logs)
    np.testing.assert_allclose(both, [[[1], [0.75]]] * 2)


# Each backs up the belief [1, 0] of a model in which it never changes.
BACKUPS = {
    "lookahead": lambda pomdp: pomdps.lookahead(pomdp, pomdps.qmdp(pomdp), CORNERS[0])[0],
    "forward": lambda pomdp: (
        planning.ForwardSearch(pomdp, depth=2, leaf_value=2 * pomdp.R[:, 0])
        .plan(KEY, CORNERS[0])
        .value
    ),
    "point-based": lambda pomdp: pomdps.point_based_value_iteration(pomdp, CORNERS).value,
    "sawtooth": lambda pomdp: pomdps.sawtooth_iteration(pomdp, [[1, 0], [0.5, 0.5]]).value,
    "triangulated": lambda pomdp: pomdps.triangulated_value_iteration(pomdp, granularity=2).value,
}


@pytest.mark.parametrize("name", thorough_but(BACKUPS, ["forward"]))
def test_a_backup_skips_an_impossible_observation(name):
    def value(R, O):
        return BACKUPS[name](adm.DiscretePOMDP(CORNERS[:, None], R[:, None], O, 0.5, start=0))

    found, slopes = jax.jit(jax.value_and_grad(value, (0, 1)))(np.array([1.0, 3]), CORNERS[None])
    np.testing.assert_allclose([found, *slopes[0]], [2, 2, 0], atol=1e-7)
    assert np.isfinite(slopes[1]).all()


def with_row(row):
    """For each type of model, how to build it with this row, and read the row back."""
    T, R = np.tile(row, (3, 1, 1)), np.zeros((3, 1))
    seen, fair = np.ones((1, 1, 3, 1, 1)), np.full((3, 1, 3), 1 / 3)
    return [
        lambda: adm.DiscretePOMDP(fair, R, T.swapaxes(0, 1), 0.9).O,
        lambda: adm.DiscretePOMDP(fair, R, seen[0, ..., 0], 0.9, start=row).start,
        lambda: adm.MarkovGame(T[:, None], np.zeros((2, 3, 1, 1)), 0.9).T,
        lambda: adm.DecPOMDP(T[:, None], R[:, None], seen, 0.9).T,
        lambda: adm.BayesNet({}, {"x": row}).cpt["x"],
        lambda: pomdps.Controller([row], [[0]]).actions,
    ]


def test_every_model_repairs_a_rounded_row_and_refuses_a_wrong_one():
    for build in with_row([0.333333] * 3):
        np.testing.assert_allclose(build(), 1 / 3, rtol=1e-15)
    for row, total in ([0.5, 0.4, 0], r"0\.9"), ([0.0] * 3, "0"):
        for build in with_row(row):
            with pytest.raises(ValueError, match=f"sum to {total}"):
                build()


def test_a_degenerate_game_has_all_its_extreme_equilibria():
    """Winkels (1979) counts 12."""
    A = np.transpose([[1, 1, 3, 3, 2.5, 2.5], [3, 3, 1, 1, 2.5, 2.5]])
    B = np.transpose([[1, 0, -2, 4, -1, 6], [2, -1, 2, -1, 6, -1]])
    found = [
        tuple(map(np.asarray, e.policy)) for e in games.nash_equilibria(adm.SimpleGame((A, B)))
    ]
    assert len({np.hstack(pair).round(9).tobytes() for pair in found}) == 12
    for x, y in found:
        np.testing.assert_allclose([x @ A @ y, x @ B @ y], [(A @ y).max(), (x @ B).max()])


COPY = adm.BayesNet(
    {"B": "A", "C": "B"}, {"A": [0.5, 0.5], "B": np.eye(2), "C": [[0.7, 0.3], [0.2, 0.8]]}
)
BET = adm.DecisionNetwork(
    COPY.parents, COPY.cpt, {"D": 2}, decision="D", utility={("D", "C"): np.eye(2)}
)
QUERIES = {
    "decision": functools.partial(networks.best_decision, BET),
    "information": functools.partial(networks.value_of_information, BET, "C"),
    "propagation": functools.partial(networks.belief_propagation, COPY),
    "rejection": functools.partial(networks.rejection_sampling, COPY, "C", key=KEY),
    "weighting": functools.partial(networks.likelihood_weighting, COPY, "C", key=KEY),
    "gibbs": functools.partial(networks.gibbs_sampling, COPY, "C", key=KEY),
}


@pytest.mark.parametrize("name", thorough_but(QUERIES, ["decision", "information"]))
def test_impossible_evidence_above_the_query_is_reported(name):
    with pytest.raises(RuntimeError, match="impossible"):
        QUERIES[name]({"A": 0, "B": 1})


def test_every_fit_keeps_the_row_of_a_value_that_never_occurs():
    graph, data = {"A": [], "B": ["A"]}, {"A": [0, 0, 0, 1], "B": [0, 1, 1, 0]}
    assert networks.counts(graph, data, labels={"A": 3})["B"].tolist() == [[1, 2], [1, 0], [0, 0]]
    for pseudocount, first_rows in (0, [1 / 3, 1]), (1, [0.4, 2 / 3]):
        fit = networks.expectation_maximization(
            graph, data, labels={"A": 3}, pseudocount=pseudocount
        )
        np.testing.assert_allclose(np.asarray(fit.network.cpt["B"])[:, 0], [*first_rows, 0.5])

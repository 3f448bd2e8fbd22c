import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from figures import assert_figure
from pomdp_reference import controller_alphas, random_pomdp, wide_pomdp

import admjax as adm
from admjax import pomdps
from admjax.pomdps import ConditionalPlan, Controller, policy_evaluation
from admjax.pomdps._controllers.enumeration import _graphs
from admjax.pomdps._controllers.gradient_ascent import projected
from admjax.pomdps._exact import incremental_pruning

P = adm.problems
FEED_ON_CRYING = [0, 2], [[1, 1], [0, 1]]
COUNTER = [1, 1, 1, 3, 2], [[2, 1], [0, 3], [4, 0], [0, 0], [0, 0]]
PSI, ETA = [[0.2, 0.3, 0.5], [0.6, 0.1, 0.3]], np.tile([[0.3, 0.7], [0.8, 0.2]], (2, 3, 1, 1))


def assert_earned(pomdp, solution):
    """The solution's values are those of its controller, and never above them."""
    alphas = controller_alphas(pomdp, solution.policy.actions, solution.policy.successors)
    slack = 1e4 * np.finfo(solution.alphas.dtype).eps * (1 + abs(alphas).max())
    assert 0 <= (alphas - np.asarray(solution.alphas)).min() <= slack
    assert solution.value == pytest.approx(alphas[0] @ np.asarray(pomdp.start), abs=slack)


def assert_rollouts_earn(pomdp, policy, value, key, steps):
    runs = adm.rollout(pomdp, policy, key=key, steps=steps, episodes=250)
    assert abs(float(runs.value) - value) < 4 * float(runs.standard_error)


def test_a_plan_is_worth_its_vector(key):
    plan = ConditionalPlan([2, 0, 2], [[1, 2], [-1, -1], [-1, -1]])
    assert_figure("crying_baby.plan_alpha", policy_evaluation(P.crying_baby(), plan).alphas[0])
    first_step = policy_evaluation(P.crying_baby(), plan, horizon=1)
    assert first_step.alphas.tolist()[0] == [0, -10]
    fork = adm.replace(P.fork(), horizon=10)
    solution = pomdps.value_iteration(fork)
    assert solution.policy.n_nodes < 50
    assert policy_evaluation(fork, solution.policy).value == pytest.approx(float(solution.value))
    assert_rollouts_earn(fork, solution.policy, float(solution.value), key, 10)


def test_optimal_controllers_match_the_figures_and_their_derivatives():
    def baby(parameters):
        names = "p_become_hungry", "r_feed", "p_cry_hungry", "gamma"
        model = P.crying_baby(**dict(zip(names, parameters, strict=True)))
        return policy_evaluation(model, Controller(*FEED_ON_CRYING)).value

    def fork(accuracy):
        result = policy_evaluation(P.fork(accuracy), Controller(*COUNTER))
        return result.value, result.alphas

    assert_figure("crying_baby.value_gradient", jax.jit(jax.grad(baby))((0.1, -5.0, 0.8, 0.9)))
    sweep = jax.jit(jax.vmap(jax.jacfwd(fork, has_aux=True)))
    slopes, alphas = jax.device_get(sweep(np.array([0.85, 0.7])))
    assert_figure("fork.value_gradient", slopes[0])
    assert_figure("fork.counter_alphas", alphas[0])
    np.testing.assert_allclose(alphas[1], controller_alphas(P.fork(0.7), *COUNTER))
    with pytest.raises(Exception, match="The model is not valid"):
        jax.block_until_ready(sweep(np.array([0.85, 1.2])))


def test_other_controllers_match_the_figures():
    naive = policy_evaluation(P.crying_baby(), Controller([2, 0], [[1, 0], [1, 0]]))
    assert_figure("crying_baby.controller_naive", naive.utility([0.5, 0.5]))
    four = Controller([3, 2, 1, 1], [[2, 2], [2, 2], [1, 3], [2, 0]])
    assert_figure("fork.four_node_value", np.mean(policy_evaluation(P.fork(), four).alphas, 1)[2])


def test_a_random_controller_has_the_stated_value_and_gradient(key):
    baby, controller = P.crying_baby(), Controller(PSI, ETA)
    value, slopes = jax.jit(jax.value_and_grad(lambda x: policy_evaluation(baby, x).value))(
        controller
    )
    assert_figure("crying_baby.stochastic_value", value)
    assert_figure("crying_baby.stochastic_grad_psi", slopes.actions)
    assert_figure("crying_baby.stochastic_grad_eta", np.asarray(slopes.successors)[0, 2])
    assert_rollouts_earn(baby, controller, float(value), key, 80)


def random_controller(pomdp, nodes, random_actions, random_successors):
    rng, (a, o) = np.random.default_rng(0), (pomdp.n_actions, pomdp.n_observations)
    psi, eta = rng.dirichlet(np.ones(a), nodes), rng.dirichlet(np.ones(nodes), (nodes, a, o))
    return Controller(
        psi if random_actions else psi.argmax(1), eta if random_successors else eta[:, 0].argmax(-1)
    )


def assert_evaluated(pomdp, controller, horizon):
    exact = controller_alphas(pomdp, controller.actions, controller.successors, horizon)
    result = policy_evaluation(pomdp, controller, horizon=horizon)
    limit = 1e5 * np.finfo(result.alphas.dtype).eps
    assert abs(exact - np.asarray(result.alphas)).max() <= float(result.error_bound) < limit


def test_a_middling_system_is_solved_in_float32(float32):
    pomdp = random_pomdp(0, (5, 3, 2))
    assert_evaluated(pomdp, random_controller(pomdp, 4, False, True), None)


def test_a_large_sparse_system_is_solved_and_differentiated():
    pomdp = wide_pomdp()
    controller = random_controller(pomdp, 3, True, False)

    def value(gamma):
        return policy_evaluation(eqx.tree_at(lambda x: x.mdp.gamma, pomdp, gamma), controller).value

    def exact(gamma):
        model = adm.replace(pomdp, gamma=gamma)
        return controller_alphas(model, controller.actions, controller.successors)[0].mean()

    found, slope = jax.jit(jax.value_and_grad(value))(0.9)
    assert found == pytest.approx(exact(0.9), abs=1e-12)
    assert slope == pytest.approx((exact(0.9 + 1e-6) - exact(0.9 - 1e-6)) / 2e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("kinds", list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(("nodes", "horizon"), [(2, None), (9, None), (105, None), (3, 6)])
@pytest.mark.sweep
def test_every_kind_of_controller_is_evaluated(kinds, nodes, horizon, precision):
    pomdp = random_pomdp(1, (5, 3, 4))
    assert_evaluated(pomdp, random_controller(pomdp, nodes, *kinds), horizon)


def test_an_undiscounted_controller_needs_a_horizon():
    baby, controller = P.crying_baby(gamma=1), Controller(*FEED_ON_CRYING)
    assert_evaluated(baby, controller, 4)
    with pytest.raises(RuntimeError, match="gamma < 1 or a horizon"):
        policy_evaluation(baby, controller)
    result = policy_evaluation(baby, controller, throw=False)
    assert np.isnan(result.value)
    assert not result.converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: Controller([0, 1], [[0, 2], [0, 0]]),
            "node 0, observation 1 is 2, outside 0 to 1",
        ),
        (lambda: Controller([[0.5, 0.4]], [[0, 0]]), "actions at node 0 sum to 0.9"),
        (lambda: Controller(PSI, ETA[:, :2]), "not shapes"),
        (lambda: Controller([0.5], [[0, 0]]), "must be integers"),
        (lambda: ConditionalPlan([0], [[0, -1]]), "must be a later node"),
        (lambda: policy_evaluation(P.tiger(), Controller([3], [[0, 0]])), "node 0 is 3, outside"),
        (lambda: policy_evaluation(P.tiger(), Controller([0], [[0]])), "is for 1 observations"),
        (lambda: policy_evaluation(P.fork(), Controller(PSI, ETA)), "is for 3 actions"),
        (
            lambda: policy_evaluation(P.tiger(), ConditionalPlan([0], [[-1, -1]]), horizon=2),
            "covers 1 steps, but the horizon is 2",
        ),
        (lambda: pomdps.controller_enumeration(P.tiger(), nodes=7), "too many controllers"),
        (lambda: pomdps.controller_enumeration(P.tiger(), nodes=10**9), "too many controllers"),
        (
            lambda: pomdps.controller_gradient_ascent(P.tiger(), nodes=10**5, key=None),
            "past the limit",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("pointwise", [False, True])
@pytest.mark.parametrize(("name", "count"), [("crying_baby", 3), ("fork", 4)])
def test_policy_iteration_passes_through_the_stated_values(name, count, pointwise):
    pomdp, options = getattr(P, name)(), {"pointwise": pointwise, "throw": False}
    steps = [
        pomdps.controller_policy_iteration(pomdp, max_iterations=done, **options)
        for done in range(count)
    ]
    assert_figure(f"{name}.policy_iteration_values", [step.value for step in steps])
    for step in steps:
        assert_earned(pomdp, step)
        assert float(step.value) + float(step.error_bound) >= float(steps[-1].value)


def test_policy_iteration_reaches_the_optimum():
    tiger = pomdps.controller_policy_iteration(P.tiger())
    assert_figure("tiger.optimal_value", tiger.value)
    assert_figure("tiger.optimal_corner", np.asarray(tiger.alphas)[:, 0].max())
    assert tiger.policy.n_nodes < 20
    fork = pomdps.controller_policy_iteration(P.fork(), initial_policy=Controller(*COUNTER))
    assert_figure("fork.optimal_value", fork.value)
    hurried = pomdps.controller_policy_iteration(P.tiger(), max_seconds=1e-9)
    assert not hurried.converged
    assert float(hurried.value) + float(hurried.error_bound) >= 19.38


def test_policy_iteration_keeps_its_last_bound_when_it_runs_out_of_room(monkeypatch):
    monkeypatch.setattr(incremental_pruning, "MOST_CANDIDATE_ENTRIES", 60)
    cut = pomdps.controller_policy_iteration(P.fork(), throw=False)
    assert not cut.converged
    assert 27.114863 <= float(cut.value) + float(cut.error_bound) < 100


@pytest.mark.parametrize("seed", range(3))
def test_policy_iteration_and_value_iteration_agree(seed, precision):
    pomdp = random_pomdp(seed)
    one = pomdps.controller_policy_iteration(pomdp, tol=1e-4)
    assert_earned(pomdp, one)
    assert abs(float(one.value) - float(pomdps.value_iteration(pomdp, tol=1e-4).value)) <= 1e-4


def test_each_graph_is_listed_once():
    # Numbering the two nodes after the first in either order gives each graph twice.
    tables = np.indices([3] * 6).reshape(6, -1).T.reshape(-1, 3, 2)
    connected = sum({0, *t[0], *t[t[0]].ravel()} == {0, 1, 2} for t in tables)
    graphs = _graphs(3, 2, 10**6)
    assert len(graphs) == len(np.unique(graphs, axis=0)) == connected / 2


def test_enumeration_finds_the_best_baby_controllers():
    best = [pomdps.controller_enumeration(P.crying_baby(), nodes=nodes) for nodes in (1, 2)]
    assert_figure("crying_baby.best_deterministic", [each.value for each in best])
    assert float(best[0].value) + float(best[0].error_bound) >= float(best[1].value)
    assert_earned(P.crying_baby(), best[1])


@pytest.mark.thorough
def test_the_fork_needs_four_nodes():
    values = [pomdps.controller_enumeration(P.fork(), nodes=nodes).value for nodes in (1, 2, 3, 4)]
    assert_figure("fork.best_deterministic", values)


def test_the_nonlinear_program_finds_a_random_optimum(key):
    baby = P.crying_baby()
    one = pomdps.controller_nonlinear_program(baby, nodes=1, key=key, starts=4)
    assert_figure("crying_baby.one_node_optimum", [one.value, one.policy.actions.tolist()[0][0]])
    assert_earned(baby, one)
    with pytest.raises(RuntimeError, match="raise max_iterations"):
        pomdps.controller_nonlinear_program(baby, nodes=1, key=key, starts=4, max_iterations=1)


def test_the_projection_is_the_nearest_distribution():
    points = np.vstack([[0.7, 0.5, -0.1], [1, 1, 1], np.random.default_rng(0).normal(size=(50, 3))])
    rows = np.asarray(jax.jit(projected)(points))
    np.testing.assert_allclose(rows[0], [0.6, 0.4, 0])
    np.testing.assert_allclose(rows.sum(1), 1)
    # No corner of the simplex lies on the point's side of the row.
    assert ((points - rows).max(1) <= ((points - rows) * rows).sum(1) + 1e-12).all()


def ascents(pomdp, nodes, key, count):
    def climb(key):
        return pomdps.controller_gradient_ascent(pomdp, nodes=nodes, key=key, learning_rate=0.003)

    return jax.device_get(jax.jit(lambda key: jax.vmap(climb)(jax.random.split(key, count)))(key))


@pytest.mark.thorough
def test_gradient_ascent_succeeds_as_often_as_stated(key):
    found = ascents(P.crying_baby(), 2, key, 100)
    succeeded = found.value > -24.674935 - 0.01
    assert_figure("crying_baby.ascent_success", succeeded.mean())
    assert found.converged[succeeded].all()
    assert (found.value + found.error_bound >= -24.674935).all()


@pytest.mark.thorough
def test_gradient_ascent_waits_at_the_fork(key):
    assert_figure("fork.ascent_median", np.median(ascents(P.fork(), 5, key, 30).value))


@pytest.mark.thorough
def test_the_searches_find_the_baby_optimum_in_either_precision(key, precision):
    for search in (pomdps.controller_nonlinear_program, pomdps.controller_gradient_ascent):
        found = search(P.crying_baby(), nodes=2, key=key, starts=16)
        assert found.converged
        assert found.value == pytest.approx(-24.674935, abs=2e-3)
        assert_earned(P.crying_baby(), found)


def test_a_random_policy_earns_what_it_does_when_the_state_is_seen():
    baby = P.crying_baby()
    T, R = np.asarray(baby.T).mean(1), np.asarray(baby.R).mean(1)
    expected = np.linalg.solve(np.eye(2) - 0.9 * T, R)
    np.testing.assert_allclose(adm.evaluate(baby, adm.RandomPolicy()).alphas[0], expected)


@pytest.mark.parametrize("belief", [[3, 1], [1.5, -0.5], [np.nan, 1], [[1, 0], [0, 0]]])
def test_a_belief_that_is_no_distribution_is_refused(belief):
    baby = P.crying_baby()
    policy = pomdps.AlphaVectorPolicy(baby, np.zeros((3, 2)))
    for call in policy.action, policy.utility, lambda b: pomdps.lookahead(baby, policy, b):
        with pytest.raises(ValueError, match="is not a distribution"):
            call(belief)


@pytest.mark.thorough
def test_a_penalty_changes_no_best_controller(precision):
    baby = P.crying_baby()
    R = np.array(baby.R)
    R[:, 1] = -1e18
    best = pomdps.controller_enumeration(adm.replace(baby, R=R), nodes=2).policy
    assert (best.actions.tolist(), best.successors.tolist()) == FEED_ON_CRYING

"""What holds for every planner."""

import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names

import admjax as adm
from admjax import planning as P
from tests.planning.searching import (
    PLANNERS,
    STATES,
    Orchard,
    backups,
    hex_world,
    model,
    random_model,
    solved_hex_world,
)

every_planner = pytest.mark.parametrize("build", PLANNERS.values(), ids=PLANNERS)
ZEROS = np.zeros(STATES)


def thorough(*cases):
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def depth_values():
    searches = (P.ForwardSearch(hex_world(), depth=d, leaf_value=ZEROS) for d in range(1, 5))
    return [search.plan(jax.random.key(0), 8).value for search in searches]


def mcts_optimal():
    mdp, _, Q, _ = solved_hex_world()
    search = PLANNERS["mcts"](mdp, Q.max(1), None)
    return np.mean([search.plan(jax.random.key(seed), 5).action == 0 for seed in range(40)])


COMPUTE = {
    "hex_world.depth_values": depth_values,
    "hex_world.mcts_optimal": mcts_optimal,
    "hex_world.optimistic_2_7": lambda: solved_hex_world()[3][22],
    "hex_world.optimistic_mean": lambda: solved_hex_world()[3][solved_hex_world()[1]].mean(),
}


def test_every_figure_is_computed():
    from tests.problems.test_game_2048 import COMPUTE as GAME

    assert sorted(COMPUTE | GAME) == names("planning")


@pytest.mark.parametrize("name", COMPUTE)
def test_figure(name):
    assert_figure(name, COMPUTE[name]())


@pytest.mark.parametrize("name", PLANNERS)
def test_score_on_hex_world(name):
    """The mean of `U*(s) - Q*(s, action)` over the tiles."""
    mdp, tiles, Q, bound = solved_hex_world()
    most_loss = {"forward": 0, "bound": 0, "labeled": 0, "heuristic": 0.01}.get(name, 0.1)
    search = PLANNERS[name](mdp, Q.max(1), bound)
    actions = [search.plan(jax.random.key(tile), tile).action for tile in tiles]
    assert (Q[tiles].max(1) - Q[tiles, np.array(actions)]).mean() <= most_loss


def test_a_deep_search_is_the_optimal_policy():
    mdp, _, Q, _ = solved_hex_world()
    search = P.ForwardSearch(mdp, depth=20)
    np.testing.assert_allclose(adm.evaluate(mdp, search).U, Q.max(1), atol=1e-9)


@every_planner
def test_an_unavailable_action_is_not_taken_at_any_depth(build, key):
    mdp = model(np.ones((1, 2, 1)), [[-1, 0]], mask=[[True, False]])
    plan = build(mdp, ZEROS - 10, ZEROS - 10).plan(key, 0)
    assert plan.action == 0
    np.testing.assert_allclose(plan.Q, [-10] + [-np.inf] * 5)


@every_planner
def test_a_terminal_state_pays_nothing_whatever_its_row_and_leaf_hold(build, key):
    mdp = model([[[0, 1]], [[0, 1]]], [[1], [5]], terminal=[1])
    search = build(mdp, ZEROS + 50, ZEROS + 50)
    np.testing.assert_allclose([search.plan(key, state).value for state in (0, 1)], [1, 0])


def near_ties():
    """Rewards whose last two differ by less than the precision in use can vouch for."""
    tiny = 1e-12 if jax.config.jax_enable_x64 else 2**-23
    return [0, 0.3, 0.1 + 0.2], [0, 1, 1 + 1e-12], [0, 1, 1 + tiny]


def gap_search(model, U, top):
    return P.GapHeuristicSearch(model, depth=3, simulations=9, lower_bound=U, upper_bound=top)


EXACT = "forward", "bound", "heuristic", "labeled", "gap"
SLOW_TIES = [("gap", True), *((name, False) for name in EXACT)]


@pytest.mark.parametrize(
    ("name", "x64"),
    [(name, True) for name in PLANNERS]
    + [pytest.param(*case, marks=pytest.mark.thorough) for case in SLOW_TIES],
)
def test_ties_go_to_the_lowest_action(name, x64, key):
    with jax.enable_x64(x64):
        for rewards in near_ties():
            mdp = model([[[0, 1]] * 3] * 2, [rewards] * 2, terminal=[1])
            assert PLANNERS.get(name, gap_search)(mdp, ZEROS, ZEROS + 2).plan(key, 0).action == 1


@pytest.mark.thorough
def test_ties_go_to_the_lowest_action_on_histories_and_approximate_values(key):
    T, line = np.ones((1, 3, 1)), adm.Box(0.0, 1.0)
    for rewards in near_ties():
        pomdp = adm.DiscretePOMDP(T, [rewards], np.ones((3, 1, 1)), 0.5)
        for search in (
            P.POMCP(pomdp, depth=1, simulations=9),
            P.DeterminizedSparseTreeSearch(pomdp, depth=1, scenarios=4),
        ):
            assert search.plan(key, pomdp.start).action == 1
        point = adm.mdps.NearestNeighbors(line, [0.0])
        found = adm.mdps.approximate_value_iteration(pomdp.mdp, point, iterations=1)
        assert found.policy.act(key, None, 0, None)[0] == 1


@every_planner
def test_new_numbers_compile_nothing(build, compilations):
    mdp, keys = random_model(0), list(jax.random.split(jax.random.key(0), 6))
    for seed, key in enumerate(keys):
        changed = adm.replace(mdp, rewards=np.asarray(mdp.rewards) / (1 + seed), gamma=seed / 9)
        build(changed, ZEROS - seed, ZEROS + 50 + seed).plan(key, seed)
        if seed == 0:
            compilations.clear()
    assert not compilations


@pytest.mark.parametrize(
    "name",
    ["mcts", *thorough(*(name for name in PLANNERS if name != "mcts"))],
)
def test_a_batch_entry_is_the_single_call(name, key):
    mdp, _, Q, bound = solved_hex_world()
    search, keys = PLANNERS[name](mdp, Q.max(1) - 1, bound), jax.random.split(key, 8)
    batch = jax.device_get(jax.jit(jax.vmap(search.plan))(keys, np.arange(8)))
    for member, key in enumerate(keys):
        single, again = (jax.device_get(search.plan(key, member)) for _ in range(2))
        chex.assert_trees_all_equal(single, again)
        chex.assert_trees_all_close(single, jax.tree.map(lambda x: x[member], batch), rtol=1e-12)  # noqa: B023


@every_planner
def test_a_broken_model_is_an_error(build, key):
    mdp = hex_world()
    for field, table in ("T", np.asarray(mdp.T) * 0.5), ("rewards", np.full((25, 6), np.nan)):
        broken = jax.tree.map(lambda leaf: table if leaf is getattr(mdp, field) else leaf, mdp)  # noqa: B023
        with pytest.raises(RuntimeError, match="cannot plan from state 8: it met a reward"):
            build(broken, ZEROS, ZEROS + 10).plan(key, 8)


TO_THE_HORIZON = {
    "forward": lambda model: P.ForwardSearch(model, depth=9, leaf_value=99),
    "sparse": lambda model: P.SparseSampling(model, depth=9, samples=1, leaf_value=99),
    "bound": lambda model: P.BranchAndBound(model, depth=9, upper_bound=99, leaf_value=99),
    "mcts": lambda model: P.MCTS(
        model, depth=9, simulations=500, rollout_policy=adm.RandomPolicy()
    ),
    "rollouts": lambda model: P.RolloutLookahead(model, depth=9, samples=256, leaf_value=99),
    "heuristic": lambda model: P.HeuristicSearch(model, depth=9, upper_bound=99, simulations=20),
    "labeled": lambda model: P.LabeledHeuristicSearch(model, depth=9, upper_bound=99),
    "mpc": lambda model: P.MPC(model, depth=9, leaf_value=99),
}


@pytest.mark.parametrize(
    "name",
    ["forward", *thorough(*(name for name in TO_THE_HORIZON if name != "forward"))],
)
def test_an_agent_plans_to_the_horizon_and_its_final_reward(name, key, float32):
    def earned(price, actions):
        trees = 1 + np.cumsum(1 - np.array(actions))
        return trees @ actions + price * trees[-1]

    for price in 0.0, 1.5, 3.5:
        best = max(earned(price, actions) for actions in itertools.product((0, 1), repeat=4))
        orchard = Orchard(price)
        assert adm.rollout(orchard, TO_THE_HORIZON[name](orchard), key=key).value == best


@pytest.mark.thorough
def test_the_problem_may_differ_from_the_model(key):
    """Only the problem has the mask, and the horizon that makes the near reward the better one."""
    T = np.eye(3)[[[2, 1, 2], [2, 2, 2], [2, 2, 2]]]
    free = adm.DiscreteMDP(T, [[1, 0, 9], [5, 5, 5], [0, 0, 0]], 1, start=0, terminal=[0, 0, 1])
    masked = adm.replace(free, mask=[[1, 1, 0]] * 3)
    search = P.ForwardSearch(free, depth=2)
    assert adm.rollout(masked, search, key=key, steps=2).value == 5
    runs = adm.learn(adm.replace(masked, horizon=1), search, key=key, steps=3)
    assert runs.total_reward == 3


@pytest.mark.thorough
def test_the_forms_of_leaf_values_agree(key):
    mdp, U = random_model(1), np.full(STATES, 2.0)
    for leaf in 2, U, jax.tree_util.Partial(jnp.take, U):
        plan = P.ForwardSearch(mdp, depth=1, leaf_value=leaf).plan(key, 0)
        np.testing.assert_allclose(plan.Q, backups(mdp, 1, U)[0])


@pytest.mark.thorough
def test_a_bare_function_does_not_go_stale(key):
    def leaf(state):
        return worth

    for worth in 1.0, 2.0:
        plan = P.ForwardSearch(Orchard(0.0, None), depth=1, leaf_value=leaf).plan(key, 1)
        assert plan.value == 1 + worth


class Felled(Orchard):
    """Only its steps say that picking ends the episode."""

    def transition(self, trees, action, noise):
        return *super().transition(trees, action, noise)[:2], action == 1


def test_bad_arguments_are_named(key):
    mdp, pole, line = hex_world(), adm.problems.cart_pole(), adm.problems.simple_regulator()
    search = P.ForwardSearch(mdp, depth=3, leaf_value=ZEROS)
    mcts, timed = {"depth": 3, "simulations": 9}, adm.TimedPolicy(np.zeros((3, STATES), int))
    for error, message, call in [
        (TypeError, "Call it", lambda: P.MCTS(adm.problems.hex_world, **mcts)),
        (TypeError, "outcomes.*CartPole lacks", lambda: P.ForwardSearch(pole, depth=2)),
        (TypeError, "must define is_terminal", lambda: P.ForwardSearch(Felled(0.0), depth=2)),
        (ValueError, "no mask", lambda: P.MPC(line, depth=2).plan(key, 0.0, available=[True])),
        (ValueError, "that horizon", lambda: P.MCTS(mdp, rollout_policy=timed, **mcts)),
        (TypeError, "Discrete actions", lambda: P.SparseSampling(line, depth=2, samples=2)),
        (ValueError, "depth must be from 1", lambda: P.ForwardSearch(mdp, depth=0)),
        (ValueError, r"table of shape \(25,\)", lambda: adm.replace(search, leaf_value=[1, 2])),
        (ValueError, "NaN at state 0", lambda: adm.replace(search, leaf_value=ZEROS + np.nan)),
        (ValueError, "state 25 is outside", lambda: search.plan(key, 25)),
        (ValueError, r"state, which is int32\[\]", lambda: search.plan(key, 1.5)),
        (ValueError, "made of numbers", lambda: search.plan(key, "end")),
        (ValueError, "steps_left", lambda: search.plan(key, 0, steps_left=0)),
        (TypeError, "key must be", lambda: search.plan(0, 0)),
        (RuntimeError, "no such state", lambda: search.plan(key, jnp.asarray(np.array(-1)))),
        (ValueError, "25 states.*shows it 16", lambda: search.init(key, spec_of(16))),
        (ValueError, "for a Box", lambda: P.MCTS(mdp, action_widening=(1, 1), **mcts)),
        (ValueError, "alpha of state_widening", lambda: P.MCTS(mdp, state_widening=(1, 2), **mcts)),
        (ValueError, "Did you mean 'robust'", lambda: P.MPC(line, depth=2, form="robus")),
        (ValueError, "no gradient", lambda: P.MPC(mdp, depth=2, method="gradient")),
        (ValueError, "scenarios needs", lambda: P.MPC(line, depth=2, scenarios=5)),
    ]:
        with pytest.raises(error, match=message):
            call()


def spec_of(states):
    return adm.Spec(adm.Discrete(6), adm.Discrete(states), jnp.asarray(0.9))


def test_a_search_that_is_too_large_is_refused_with_its_size():
    mdp, game = hex_world(), adm.problems.game_2048()
    for size, call in [
        (r"4\.4e\+12 leaves", lambda: P.ForwardSearch(game, depth=6)),
        (r"6e\+27 leaves", lambda: P.SparseSampling(mdp, depth=10, samples=100)),
        ("GiB", lambda: P.SparseSampling(mdp, depth=1, samples=10**9)),
        ("GiB", lambda: P.MCTS(mdp, depth=100, simulations=10**8)),
        ("GiB", lambda: P.RolloutLookahead(mdp, depth=1000, samples=10**7)),
        ("GiB", lambda: P.HeuristicSearch(game, depth=99, simulations=10**7, upper_bound=0)),
        ("GiB", lambda: P.MPC(mdp, depth=1000, samples=10**7)),
    ]:
        with pytest.raises(ValueError, match=size):
            call()


def test_every_name_is_documented():
    assert all(getattr(P, name).__doc__ for name in P.__all__)
    assert all(field.name in P.Plan.__doc__ for field in dataclasses.fields(P.Plan))

"""The tabular model-free agents and their schedules."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import S, optimal_values, random_case

import admjax as adm
from admjax import rl
from admjax._numerics.xla.backend import ACCELERATOR
from admjax.rl._model_free import trees
from tests.rl.by_hand import KEY, fed, shares, spec, step

# With these, each makes one update for one step. Their sizes are those of the script's figures.
BOOTSTRAPPING = [
    rl.QLearning(alpha=1, epsilon=0.5),
    rl.Sarsa(alpha=1, epsilon=0.5),
    rl.ExpectedSarsa(alpha=1, epsilon=0.5),
    rl.NStepSarsa(alpha=1, epsilon=0.5),
    rl.SarsaLambda(alpha=1, epsilon=0.5),
    rl.PrioritizedSweeping(alpha=1, epsilon=0.5),
    rl.DynaQ(alpha=1, epsilon=0.5),
    rl.ReplayQLearning(alpha=1, epsilon=0.5, warmup=1),
    rl.PrioritizedReplayQLearning(alpha=1, epsilon=0.5, warmup=1),
]
CASE = random_case(4, terminal=1, rewards=None)
CASE = CASE._replace(rewards=np.random.default_rng(0).random(CASE.rewards.shape))
MODEL = CASE.sparse(0.5)


def name(agent):
    return type(agent).__name__


def after_one_step(agent, **ending):
    """`Q[0, 0]` after a reward of 1, reaching a state whose one available action is worth 10."""
    memory = agent.init(KEY, spec())
    memory = memory._replace(Q=memory.Q.at[1].set(jnp.array([10.0, 99.0])))
    transition = step(0, 0, 1, 1, available=[True, False], **ending)
    return fed(agent, [transition], memory=memory).Q[0, 0]


@pytest.mark.parametrize("agent", BOOTSTRAPPING, ids=name)
def test_a_cut_bootstraps_on_the_available_actions_and_an_end_does_not(agent):
    assert after_one_step(agent, truncated=True) == pytest.approx(10)
    assert after_one_step(agent, terminated=True) == pytest.approx(1)


def test_double_q_learning_values_one_table_by_the_other():
    agent = rl.DoubleQLearning(alpha=1)
    memory = agent.init(KEY, spec())
    memory = memory._replace(own=memory.own.at[:, 1].set(jnp.array([[1.0, 2.0], [30.0, 20.0]])))
    update = jax.vmap(agent.update, (0, None, None))
    keys = jax.random.split(KEY, 400)
    for ending, targets in [
        ({"truncated": True}, (1 + 0.9 * 20, 1 + 0.9 * 1)),
        ({"available": [True, False]}, (1 + 0.9 * 30, 1 + 0.9 * 1)),
        ({"terminated": True}, (1, 1)),
    ]:
        after = update(keys, memory, step(0, 0, 1, 1, **ending))
        tables = np.asarray(after.own[:, :, 0, 0])
        np.testing.assert_allclose(tables.max(0), targets)
        np.testing.assert_allclose(after.Q[:, 0, 0], tables.mean(1))
        assert ((tables != 0).sum(1) == 1).all()
        assert (tables[:, 0] != 0).mean() == pytest.approx(0.5, abs=0.1)


def test_monte_carlo_counts_a_cut_episode_as_it_stands_and_forgets_an_abandoned_one():
    agent = rl.MonteCarloControl(epsilon=0.2, initial=7)
    cut = [step(0, 0, 1, 1), step(1, 0, 2, 0), step(0, 0, 4, 1, truncated=True)]
    Q = fed(agent, [step(2, 1, 100, 0)], cut).Q
    np.testing.assert_allclose([Q[0, 0], Q[1, 0], Q[2, 1]], [1 + 1.8 + 3.24, 2 + 3.6, 7])


def test_traces_do_not_outlive_their_episode():
    first, second = [step(0, 0, 0, 1), step(1, 0, 0, 2)], [step(2, 1, 8, 3, terminated=True)]
    Q = fed(rl.SarsaLambda(alpha=0.5, epsilon=0.2), first, second).Q
    assert Q.sum() == Q[2, 1] == 4


def test_exploration_keeps_to_the_mask_and_splits_ties():
    agent = rl.QLearning(epsilon=0.3, initial=[[5, 9, 5, 0]])
    seen = shares(agent, agent.init(KEY, spec(1, 4)), 0, [True, False, True, True])
    np.testing.assert_allclose(seen, [0.45, 0, 0.45, 0.1], atol=0.03)
    assert seen[1] == 0


def test_an_unavailable_action_never_enters_a_value(key):
    model = adm.DiscreteMDP([[[1], [1]]], [[-1, 0]], 0.9, mask=[[True, False]])
    result = adm.learn(model, rl.QLearning(alpha=0.5), key=key, steps=1000)
    assert result.memory.Q[0, 0, 0] == pytest.approx(-10)
    assert result.policy.Q.shape == (1, 1, 2)
    policy = jax.tree.map(lambda leaf: leaf[0], result.policy)
    assert shares(policy, None, 0, [True, False]).tolist() == [1, 0]


def test_an_agents_own_discount_replaces_the_problems():
    assert after_one_step(rl.QLearning(alpha=1, epsilon=0.5, gamma=0.5)) == pytest.approx(6)


@pytest.mark.parametrize("agent", [rl.QLearning(), rl.GradientQLearning(), adm.bandits.Greedy()])
def test_the_policies_of_several_runs_are_not_taken_for_one(agent):
    def initial(key):
        return agent.policy(agent.init(key, spec()))

    stack = eqx.filter_eval_shape(eqx.filter_vmap(initial), jax.random.split(KEY, 2))
    with pytest.raises(ValueError, match=r"stack of policies of shape \(2,\)"):
        stack.init(KEY, spec())


def test_a_learned_policy_takes_the_first_of_actions_that_differ_by_rounding():
    agent = rl.QLearning(initial=np.array([[1, 1 + 1e-12], [1, 1 + 1e-10]]))
    policy = agent.policy(fed(agent, n_states=2))
    assert [policy.choose(None, state, None, None)[0] for state in (0, 1)] == [0, 1]


def test_q_learning_converges_with_rates_by_visit_and_resumes(key, compilations):
    def agent(power):
        return rl.QLearning(alpha=rl.HarmonicSchedule(power=power), epsilon=1)

    options = {"steps": 40_000, "episode_steps": 3, "runs": 3}
    blank = jax.vmap(lambda _: agent(0.8).init(key, spec(S, 3, 0.5)))(jnp.arange(3))
    first = adm.learn(MODEL, agent(0.8), key=key, memory=blank, **options)
    later_key = jax.random.key(1)
    compilations.clear()
    second = adm.learn(MODEL, agent(0.9), key=later_key, memory=first.memory, **options)
    assert not compilations
    assert second.memory.updates.sum((1, 2)).tolist() == [80_000] * 3
    exact = CASE.R + 0.5 * CASE.T @ optimal_values(CASE, 0.5).astype(float)
    assert abs(second.memory.Q - exact[None])[:, CASE.mask].max() < 0.05


@pytest.mark.thorough
def test_rates_can_be_mapped_and_differentiated_and_a_budget_flushes_what_waits(key):
    model = adm.DiscreteMDP([[[1]]], [[1]], 0.5)

    def learned(alpha):
        agent = rl.NStepSarsa(alpha=alpha, n=5)
        return adm.learn(model, agent, key=key, steps=2).memory.Q[0, 0, 0]

    def by_hand(alpha):
        first = alpha * 1.5
        return first + alpha * (1 + 0.5 * first - first)

    alphas = jnp.array([0.25, 0.5])
    actual = jax.vmap(lambda alpha: jax.jvp(learned, (alpha,), (1.0,)))(alphas)
    np.testing.assert_allclose(actual, jax.vmap(jax.value_and_grad(by_hand))(alphas))


@pytest.mark.parametrize(
    ("alpha", "rates"),
    [
        (rl.ExponentialSchedule(0.8, 0.5, floor=0.3), [0.8, 0.4, 0.3]),
        (rl.LinearSchedule(0.8, 0.2, 3), [0.8, 0.4, 0.2]),
        (rl.HarmonicSchedule(0.9), [0.9, 0.45, 0.3]),
        (optax.exponential_decay(0.8, 2, 0.5), [0.8, 0.4, 0.2]),
    ],
)
def test_a_schedule_counts_its_unit(alpha, rates):
    episode = [step(0, 0, 1, 1), step(2, 0, 0, 3, terminated=True)]
    Q = fed(rl.QLearning(alpha=alpha), episode, episode, episode).Q
    assert Q[0, 0] == pytest.approx(1 - np.prod(1 - np.array(rates)))


def test_exploration_by_visit_counts_each_state():
    agent = rl.QLearning(epsilon=rl.HarmonicSchedule(), initial=[[1, 0]] * 4)
    memory = fed(agent, [step(0, 0, 1, 1)] * 3)
    assert memory.visits.tolist() == [3, 0, 0, 0]
    assert shares(agent, memory, 0, [True, True])[1] == pytest.approx(1 / 8, abs=0.025)


def test_the_incremental_mean():
    samples = np.random.default_rng(0).normal(size=(20, 2))
    means = samples.cumsum(0) / np.arange(1, 21)[:, None]
    np.testing.assert_allclose(rl.incremental_mean(samples, initial=5), means)
    assert rl.incremental_mean([4, 4], alpha=0.5).tolist() == [2, 3]


def test_priority_trees_find_the_first_largest_and_draw_in_proportion():
    priorities = jnp.array([1.0, 0, 3, 3, 1])

    def tree(combine):
        def put(index, tree):
            return trees.with_priority(tree, index, priorities[index], combine)

        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(5), put, trees.empty(5, float))

    assert trees.largest(tree(jnp.maximum)) == 2
    grid = (jnp.indices((8, 7)).reshape(2, -1) + 0.5) / jnp.array([[8], [7]])
    drawn = trees.drawn(tree(jnp.add), jnp.append(grid, jnp.ones((2, 1)), 1))
    assert np.bincount(drawn).tolist() == [7, 0, 21, 21, 8]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.QLearning(alpha=2), "alpha must be .* at most 1"),
        (lambda: rl.QLearning(epsilon=rl.LinearSchedule(1, 3, 9)), "end of epsilon"),
        (lambda: rl.QLearning(initial=np.inf), "initial must be finite"),
        (lambda: rl.HarmonicSchedule(per="visits"), "Did you mean 'visit'"),
        (lambda: rl.SarsaLambda(traces="replace"), "Did you mean 'replacing'"),
        (lambda: rl.NStepSarsa(n=0), "n must be from 1"),
        (lambda: rl.ReplayQLearning(capacity=10), "warmup is 100"),
        (lambda: rl.QLearning(initial=[1, 2]).init(KEY, spec()), r"a number or \(4, 2\)"),
        (lambda: rl.QLearning(alpha=lambda step: 3.0).init(KEY, spec()), "from 0 to 1, not 3"),
        (lambda: fed(rl.QLearning(), [step(0, 0, 1, 4)]), "to state 4 .* there are 4 states"),
        (lambda: adm.learn(adm.problems.cart_pole(), rl.Sarsa(), key=KEY, steps=1), "discrete"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "agent", [*BOOTSTRAPPING, rl.DoubleQLearning(), rl.MonteCarloControl()], ids=name
)
@pytest.mark.sweep
def test_runs_in_turn_equal_runs_together(key, precision, agent, monkeypatch):
    # The agents above were made in float64.
    agent = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf), float), agent)
    options = {"key": key, "episodes": 20, "episode_steps": 7, "runs": 3}
    in_turn = adm.learn(CASE.table_free(0.5), agent, **options)
    monkeypatch.setattr("admjax.core._simulation.runs.backend_of", lambda *_: ACCELERATOR)
    together = adm.learn(CASE.table_free(0.5), agent, checkpoints=1, **options)
    assert in_turn.memory.Q.dtype == precision
    np.testing.assert_array_equal(in_turn.steps, together.steps)
    np.testing.assert_allclose(in_turn.memory.Q, together.memory.Q, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "kind",
    [
        rl.QLearning,
        rl.DoubleQLearning,
        rl.NStepSarsa,
        rl.MonteCarloControl,
        rl.DynaQ,
        rl.PrioritizedSweeping,
        rl.ReplayQLearning,
        rl.PrioritizedReplayQLearning,
    ],
)
@pytest.mark.sweep
def test_no_loop_copies_a_table_and_memory_does_not_grow_with_steps(key, kind):
    model = adm.problems.garnet(key, 5000, 6, 3)
    agent = kind(alpha=rl.HarmonicSchedule(), epsilon=rl.HarmonicSchedule())

    def compiled(steps):
        run = jax.jit(lambda *both: adm.learn(*both, key=key, steps=steps).memory.Q)
        return run.lower(model, agent).compile()

    short, long = compiled(10**5), compiled(10**7)
    sizes = [each.memory_analysis().temp_size_in_bytes for each in (short, long)]
    assert sizes[1] < 1.05 * sizes[0]
    loops = [part for part in long.as_text().split("\n\n") if "region" in part.split(" ")[0]]
    copies = [line for loop in loops for line in loop.splitlines() if " copy(" in line]
    assert loops
    assert not [line for line in copies if "5000,6]" in line or "[30000" in line]

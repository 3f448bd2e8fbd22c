"""Methods whose reference figures take long runs, against their rules worked out on a few steps."""

import jax
import numpy as np
import pytest
from figures import assert_figure

import admjax as adm
from admjax import filters, games, rl
from admjax import problems as P

KEY, LAKE = jax.random.key(0), P.lake()
T, R = np.asarray(LAKE.T), np.asarray(LAKE.R)
# Each step's state, both actions and the next state.
SCRIPT = np.random.default_rng(0).integers([3, 2, 2, 3], size=(40, 4))


def scripted(agent):
    """The second player's tables after the script."""
    spec = adm.Spec(adm.Discrete(2), adm.Discrete(3), LAKE.gamma, None, 1, LAKE.action_space)

    def update(memory, row):
        state, first, second, reached = row
        rewards, no = LAKE.R[:, state, first, second], np.False_
        step = adm.Transition(state, (first, second), rewards, reached, None, no, no)
        return agent.update(KEY, memory, step), None

    run = jax.jit(lambda script: jax.lax.scan(update, agent.init(KEY, spec), script)[0])
    return jax.device_get(run(SCRIPT).own)


def test_fictitious_play_in_a_markov_game():
    counts, Q = np.ones((2, 3, 2)), R[1].copy()
    for state, *joint, _ in SCRIPT:
        counts[[0, 1], state, joint] += 1
        x, y = counts / counts.sum(-1, keepdims=True)
        Q[state] = R[1, state] + 0.9 * T[state] @ np.einsum("sa,sb,sab->s", x, y, Q)
    found = scripted(games.FictitiousPlay(LAKE))
    np.testing.assert_array_equal(found.counts, counts)
    np.testing.assert_allclose(found.Q, Q)


def test_gradient_ascent_in_a_markov_game():
    policy, Q = np.full((3, 2), 0.5), np.zeros((3, 2, 2))
    for time, (state, other, own, reached) in enumerate(SCRIPT, 1):
        target = R[1, state, other, own] + 0.9 * Q[reached, other].max()
        Q[state, other, own] += (target - Q[state, other, own]) / time**0.5
        moved = policy[state] + 0.1 * Q[state, other] / time**0.5
        policy[state] = np.clip(moved - moved.mean() + 0.5, 0, 1)
    found = scripted(games.GradientAscent(LAKE, learning_rate=0.1))
    np.testing.assert_allclose(found.Q, Q)
    np.testing.assert_allclose(found.policy, policy, atol=1e-12)


@pytest.mark.parametrize(
    "agent",
    [
        rl.DynaQ(alpha=1, planning_steps=100),
        rl.ReplayQLearning(alpha=1, warmup=1, batch_size=100),
        rl.PrioritizedReplayQLearning(alpha=1, warmup=1, batch_size=100, exponent=0, beta=0),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_replay_carries_a_reward_back_along_one_episode(agent):
    def update(memory, state):
        step = adm.Transition(state, 0, 1.0 * (state == 2), state + 1, None, state == 2, False)
        return agent.update(jax.random.fold_in(KEY, state), memory, step), None

    first = agent.init(KEY, adm.Spec(adm.Discrete(1), adm.Discrete(4), LAKE.gamma))
    np.testing.assert_allclose(
        jax.lax.scan(update, first, np.arange(3))[0].Q.T, [[0.81, 0.9, 1, 0]]
    )


@pytest.mark.thorough
def test_dagger_labels_the_states_that_only_the_learner_reaches():
    """A misleading demonstration sends the learner to state 2, where the expert never goes."""
    fork = adm.DiscreteMDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], np.zeros((3, 2)), 0.9, start=0)
    sizes = {"iterations": 1, "episodes": 2, "steps": 3}
    found = adm.imitation.dagger(fork, [0, 0, 1], key=KEY, demonstrations=([0], [1]), **sizes)
    shares = [[2 / 3, 1 / 3], [0.5, 0.5], [0, 1]]
    np.testing.assert_allclose(jax.nn.softmax(found.policy.logits), shares, atol=1e-12)


def test_the_discrete_filter_gives_the_stated_updates():
    def updated(pomdp, *step):
        return filters.Discrete(pomdp).update(None, *step).belief

    machine, catch = P.machine_replacement(), P.catch()
    assert_figure("crying_baby.update", updated(P.crying_baby(), [0.8, 0.2], 2, 0)[1])
    assert_figure("machine_replacement.update", updated(machine, machine.start, 1, 1))
    assert_figure("catch.update", updated(catch, catch.start, 4, 0))

"""The reference figures of the simple games and the Markov games."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names

import admjax as adm
from admjax import games, problems
from admjax.problems._hex import movement

KEY = jax.random.key(0)
DILEMMA, HANDS = problems.prisoners_dilemma(), problems.rock_paper_scissors()
TRAVELERS, CROSSING = problems.travelers_dilemma(), problems.intersection()
LAKE, HUNT = problems.lake(), problems.predator_prey()
CLAIMS = np.arange(2, 101)
LIGHT, HEAVY, SUSTAINABLE = [0, 0, 0], [1, 1, 1], [0, 0, 1]


def rows(solutions):
    assert all(solution.regret < 1e-12 for solution in solutions)
    return np.array([np.hstack(solution.policy) for solution in solutions])


def both_lists(game):
    listed = rows(games.nash_equilibria(game))
    np.testing.assert_allclose(rows(games.support_enumeration(game)), listed, atol=1e-12)
    return listed


def chosen(probabilities):
    return np.argmax(np.asarray(probabilities), -1)


@functools.cache
def fictitious(game, steps=2000):
    agents = (games.FictitiousPlay(game),) * 2
    return adm.rollout(game, agents, key=KEY, steps=steps, record=True)


@jax.jit
def mean_claims(precision):
    each = (games.hierarchical_softmax(TRAVELERS, precision=precision, level=k) for k in (1, 2, 4))
    return jnp.stack([solution.policy[0] @ CLAIMS for solution in each])


def mean_claim_at_level_2(precision):
    return games.hierarchical_softmax(TRAVELERS, precision=precision, level=2).policy[0] @ CLAIMS


def descending_claims():
    claims = CLAIMS[
        chosen(games.iterated_best_response(TRAVELERS, iterations=99, trace=True).trace.policy[0])
    ]
    return *claims[:2], 1 + np.argmax(claims == 2)


def tied_claims():
    Q = np.asarray(games.best_response(TRAVELERS, (None, None), player=0).Q[0])
    return CLAIMS[Q.max() - 1e-9 <= Q]


def lockstep():
    runs = fictitious(CROSSING)
    return np.mean(np.asarray(runs.actions[0]) == 0), np.mean(np.asarray(runs.rewards))


def many(game, agent, runs, **options):
    play = jax.jit(jax.vmap(lambda key: games.self_play(game, agent, key=key, **options)))
    return jax.device_get(play(jax.random.split(KEY, runs)))


def share_at_a_pure_crossing():
    going = np.array(
        many(CROSSING, games.GradientAscent(CROSSING, learning_rate=0.1), 100, steps=2000).policy
    )
    return np.mean(abs(going[0, :, 0] - going[1, :, 0]) > 0.99)


def on_lake(first, second=None):
    return adm.evaluate(LAKE, (first, second or first))


@functools.cache
def mixed_lake():
    found = (games.nash_program(LAKE, key=jax.random.key(seed)) for seed in range(400))
    return next(each for each in found if all(0 < own[1, 0] < 0.5 for own in each.policy))


def shares_of_lake_play():
    agents = (games.FictitiousPlay(LAKE),) * 2
    runs = jax.device_get(adm.rollout(LAKE, agents, key=KEY, steps=5000, episodes=100, record=True))
    states, actions = runs.states[:, -501:-1], np.array(runs.actions)[..., -500:]
    return [(actions == np.array(pi)[states]).all((0, 2)).mean() for pi in (SUSTAINABLE, HEAVY)]


def nash_q_shares():
    ends = (many(LAKE, games.NashQLearning(epsilon=e), 100, steps=10_000) for e in (0.2, None))
    return [np.mean(end.regret < 1e-6) for end in ends]


@functools.cache
def hunted():
    return games.best_response(HUNT, (None, None), player=0)


@functools.cache
def hunt_rounds():
    return jax.device_get(games.iterated_best_response(HUNT, iterations=12, trace=True).trace)


def hunt_by_fictitious_play():
    agent = games.FictitiousPlay(HUNT)
    budgets = (1000, 5000, 20_000, 50_000)
    return [many(HUNT, agent, 6, steps=n, episode_steps=10).regret.mean() for n in budgets]


FIGURES = {
    "prisoners_dilemma.nash": lambda: both_lists(DILEMMA),
    "prisoners_dilemma.correlated_utilities": lambda: games.correlated_equilibrium(DILEMMA).value,
    "prisoners_dilemma.fictitious_play": lambda: np.vstack(fictitious(DILEMMA).actions).T[:3],
    "rock_paper_scissors.nash": lambda: both_lists(HANDS),
    "rock_paper_scissors.correlated": lambda: np.ravel(
        games.correlated_equilibrium(HANDS).distribution
    ),
    "rock_paper_scissors.softmax_response": lambda: games.softmax_response(
        HANDS, (None, [0.5, 0.3, 0.2]), player=0, precision=2
    ).policy[0],
    "rock_paper_scissors.iterated_best_response": lambda: chosen(
        games.iterated_best_response(HANDS, iterations=7, trace=True).trace.policy[0]
    ),
    "rock_paper_scissors.fictitious_play_counts": lambda: np.bincount(
        np.ravel(fictitious(HANDS).actions[0])
    ),
    "travelers_dilemma.reward": lambda: np.asarray(TRAVELERS.R)[:, 97, 98],
    "travelers_dilemma.pure_nash": lambda: [
        CLAIMS[chosen(each.policy)] for each in games.pure_equilibria(TRAVELERS)
    ],
    "travelers_dilemma.best_claims_against_uniform": tied_claims,
    "travelers_dilemma.iterated_best_response": descending_claims,
    "travelers_dilemma.softmax_means": lambda: mean_claims(0.3),
    "travelers_dilemma.softmax_gradient": lambda: jax.jit(jax.grad(mean_claim_at_level_2))(0.3),
    "intersection.nash": lambda: both_lists(CROSSING)[:, ::2],
    "intersection.mixed_value": lambda: games.nash_equilibria(CROSSING)[2].value,
    "intersection.egalitarian": lambda: np.ravel(
        games.correlated_equilibrium(CROSSING, objective="egalitarian").distribution
    ),
    "intersection.egalitarian_utilities": lambda: (
        games.correlated_equilibrium(CROSSING, objective="egalitarian").value
    ),
    "intersection.utilitarian_total": lambda: sum(games.correlated_equilibrium(CROSSING).value),
    "intersection.dictatorial": lambda: (
        games.correlated_equilibrium(CROSSING, objective="dictatorial").value
    ),
    "intersection.fictitious_play": lockstep,
    "intersection.gradient_play": share_at_a_pure_crossing,
    "lake.pure_equilibria": lambda: [
        chosen(each.policy).ravel() for each in games.pure_equilibria(LAKE)
    ],
    "lake.sustainable_values": lambda: on_lake(SUSTAINABLE).U[0],
    "lake.tragic_values": lambda: on_lake(HEAVY).U[0],
    "lake.light_values": lambda: on_lake(LIGHT).U[1],
    "lake.response_to_light": lambda: games.best_response(LAKE, (None, LIGHT), player=0).U[0],
    "lake.exploitability": lambda: [on_lake(LIGHT, other).regret for other in (LIGHT, HEAVY)],
    "lake.mixed_probability": lambda: mixed_lake().policy[0][1, 0],
    "lake.mixed_value": lambda: mixed_lake().value[0],
    "lake.softmax_response": lambda: [
        games.softmax_response(LAKE, (None, SUSTAINABLE), player=0, precision=each).policy[0][2, 1]
        for each in (0.1, 10.0)
    ],
    "lake.value_gradient": lambda: jax.jit(
        jax.grad(lambda gamma: adm.evaluate(problems.lake(gamma=gamma), [SUSTAINABLE] * 2).value[0])
    )(0.9),
    "lake.fictitious_play_shares": shares_of_lake_play,
    "lake.nash_q_shares": nash_q_shares,
    "lake.gradient_play_median": lambda: np.median(
        many(LAKE, games.GradientAscent(LAKE), 100, steps=20_000).regret
    ),
    "predator_prey.slip_row": lambda: movement("standard", 0.7)[2, 5],
    "predator_prey.random_values": lambda: adm.evaluate(HUNT, (None, None)).value,
    "predator_prey.predator_response": lambda: hunted().value[0],
    "predator_prey.prey_under_response": lambda: hunted().value[1],
    "predator_prey.prey_reply": lambda: games.best_response(HUNT, hunted().policy, player=1).value[
        1
    ],
    "predator_prey.random_exploitability": lambda: adm.evaluate(HUNT, (None, None)).regret,
    "predator_prey.iterated_prey_range": lambda: np.sort(hunt_rounds().value[:, 1])[[0, -1]],
    "predator_prey.iterated_exploitability": lambda: hunt_rounds().regret[-1],
    "predator_prey.fictitious_play": hunt_by_fictitious_play,
    "predator_prey.julia_variant_random_values": lambda: (
        adm.evaluate(
            problems.predator_prey(
                r_catch=11, r_eaten=-99, prey_move_cost=1, predator_rests=True, gamma=0.95
            ),
            (None, None),
        ).value
    ),
}


SLOW = {"predator_prey.fictitious_play": pytest.mark.slow}


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=SLOW.get(it, ())) for it in names("games")]
)
@pytest.mark.thorough
def test_figure(name):
    assert_figure(name, np.asarray(FIGURES[name](), float))


@pytest.mark.slow
def test_a_batch_of_large_runs_of_fictitious_play_equals_single_ones():
    agent, sizes = games.FictitiousPlay(HUNT), {"steps": 300, "episode_steps": 10}
    single = games.self_play(HUNT, agent, key=jax.random.split(KEY, 2)[1], **sizes)
    np.testing.assert_allclose(np.array(many(HUNT, agent, 2, **sizes).policy)[:, 1], single.policy)


@pytest.mark.thorough
def test_ties_go_to_the_lowest_action_where_a_value_is_zero():
    """A prey that can stay out of reach is worth 0 by several actions, up to rounding."""
    for Q, policy in zip(hunt_rounds().Q, hunt_rounds().policy, strict=True):
        tied = Q.max(-1, keepdims=True) - 1e-9 <= Q
        np.testing.assert_array_equal(chosen(policy[1:]), chosen(tied[:-1]))

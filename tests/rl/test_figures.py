"""Every reference figure of the tabular and model-based agents, and of regret."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names
from jax import lax

import admjax as adm
from admjax import problems as P
from admjax import rl
from admjax.rl._model_based.imed_rl import least_divergence
from tests.rl.by_hand import KEY, fed, spec, step

SCRIPT = [step(0, 1, -1, 1), step(1, 0, 0, 0), step(0, 1, -1, 1), step(1, 1, 2, 2)]
SCRIPT += [step(2, 0, 5, 3, terminated=True)]


def scripted(kind, **options):
    Q = fed(kind(epsilon=0.2, **options), SCRIPT, SCRIPT).Q
    return np.asarray(Q)[[0, 1, 1, 2], [1, 0, 1, 0]]


def greedy_values(mdp, Q):
    """The exact start value of each run's greedy policy."""
    T, R, states = np.asarray(mdp.T), np.asarray(mdp.R), np.arange(mdp.n_states)
    actions = np.asarray(Q).argmax(-1)
    chains = np.eye(mdp.n_states) - float(mdp.gamma) * T[states, actions]
    return np.linalg.solve(chains, R[states, actions][..., None])[..., 0] @ np.asarray(mdp.start)


def hex_value(kind, **options):
    mdp = P.hex_world()
    mdp = adm.replace(mdp, rewards=mdp.R)
    result = adm.learn(mdp, kind(epsilon=0.1, **options), key=KEY, steps=30_000, runs=30)
    return greedy_values(mdp, result.memory.Q).mean()


def climbs(initial=0, shaped=False):
    trail, agent = P.mountain_trail(), rl.QLearning(epsilon=0.1, initial=initial)
    problem = rl.Shaped(trail, np.arange(6.0)) if shaped else trail
    Q = adm.learn(problem, agent, key=KEY, steps=5000, runs=400).memory.Q
    return (np.argmax(Q, -1) == 1).all(1).mean()


def trail_totals(agent):
    return adm.learn(P.mountain_trail(), agent, key=KEY, steps=2000, runs=100).total_reward


def episodes_until_optimal(agent):
    """Each run resumes for one episode at a time, until its greedy path takes the 8 best steps."""
    grid, runs = P.grid_world(), 100
    successors = jnp.argmax(grid.T, -1)

    def is_optimal(Q):
        return lax.fori_loop(0, 8, lambda _, s: successors[s, Q[s].argmax()], 0) == 24

    def one_more(carry):
        memory, found, done = carry
        options = {"episodes": 1, "episode_steps": 100, "runs": runs, "memory": memory}
        memory = adm.learn(grid, agent, key=jax.random.fold_in(KEY, done), **options).memory
        found = jnp.where(jax.vmap(is_optimal)(memory.Q), jnp.minimum(found, done + 1), found)
        return memory, found, done + 1

    @jax.jit
    def count():
        memory = jax.vmap(lambda _: agent.init(KEY, spec(25, 4, 0.99)))(jnp.arange(runs))
        first = memory, jnp.full(runs, 300), 0
        return lax.while_loop(lambda carry: carry[2] < carry[1].max(), one_more, first)[1]

    return np.asarray(count())


def late_return(mdp, agent, first, last, cap, runs):
    options = {"episodes": last, "episode_steps": cap, "checkpoints": [first], "runs": runs}
    totals = adm.learn(mdp, agent, key=KEY, **options).history.total_reward
    return np.diff(totals).mean() / (last - first)


def cliff_return(problem, kind):
    return late_return(problem(), kind(alpha=0.5, epsilon=0.1), 400, 500, 500, 40)


def lake_value():
    agent = rl.QLearning(epsilon=rl.ExponentialSchedule(1, 0.999, floor=0.01))
    result = adm.learn(P.frozen_lake(), agent, key=KEY, episodes=2000, episode_steps=100, runs=20)
    return greedy_values(P.frozen_lake(), result.memory.Q).mean()


def median_regret(river, agent, runs=100):
    result = adm.learn(river, agent, key=KEY, steps=2000, runs=runs)
    return np.median(rl.regret(river, result)[:, -1])


ON_THE_GRID = {
    "q_learning": rl.QLearning,
    "sarsa": rl.Sarsa,
    "expected_sarsa": rl.ExpectedSarsa,
    "double_q_learning": rl.DoubleQLearning,
    "n_step_sarsa": rl.NStepSarsa,
    "sarsa_lambda": rl.SarsaLambda,
    "dyna_q": rl.DynaQ,
    "prioritized_sweeping": rl.PrioritizedSweeping,
    "q_learning_replay": rl.ReplayQLearning,
    "q_learning_per": lambda: rl.PrioritizedReplayQLearning(
        beta=rl.LinearSchedule(0.4, 1, 300, per="episode")
    ),
}
SCRIPTED = "q_learning sarsa expected_sarsa n_step_sarsa sarsa_lambda prioritized_sweeping"

COMPUTE = {
    **{
        f"agent_script.{name}": functools.partial(scripted, ON_THE_GRID[name], alpha=0.5)
        for name in SCRIPTED.split()
    },
    "agent_script.monte_carlo": lambda: scripted(rl.MonteCarloControl),
    **{
        f"grid_world.{name}_episodes": lambda kind=kind: episodes_until_optimal(kind()).mean()
        for name, kind in ON_THE_GRID.items()
    },
    "grid_world.monte_carlo_episodes": lambda: np.median(
        episodes_until_optimal(rl.MonteCarloControl())
    ),
    **{
        f"{problem.__name__}.{name}_return": functools.partial(
            cliff_return, problem, ON_THE_GRID[name]
        )
        for problem in (P.cliff_walking, P.towpath)
        for name in ("q_learning", "sarsa", "expected_sarsa")
    },
    "frozen_lake.q_learning_value": lake_value,
    "taxi.q_learning_return": lambda: late_return(P.taxi(), rl.QLearning(), 1800, 2000, 100, 10),
    "hex_world.q_learning_value": lambda: hex_value(rl.QLearning),
    "hex_world.sarsa_value": lambda: hex_value(rl.Sarsa),
    "hex_world.sarsa_lambda_value": lambda: hex_value(rl.SarsaLambda, traces="accumulating"),
    "mountain_trail.climbs_q_learning": climbs,
    "mountain_trail.climbs_optimistic": lambda: climbs(initial=20),
    "mountain_trail.climbs_potential": lambda: climbs(shaped=True),
    "mountain_trail.total_epsilon": lambda: np.median(trail_totals(rl.MaximumLikelihood())),
    "mountain_trail.total_rmax_3": lambda: trail_totals(rl.RMax(m=3)).mean(),
    "mountain_trail.total_rmax_10": lambda: trail_totals(rl.RMax(m=10)).mean(),
    "mountain_trail.total_posterior": lambda: trail_totals(rl.PosteriorSampling()).mean(),
    "mountain_trail.total_posterior_mean": lambda: trail_totals(
        rl.PosteriorSampling(lookahead="mean")
    ).mean(),
    "river_swim.psrl_regret": lambda: median_regret(P.river_swim(), rl.PSRL()),
    "ergodic_river_swim.psrl_regret": lambda: median_regret(P.ergodic_river_swim(), rl.PSRL()),
    "ergodic_river_swim.imed_rl_regret": lambda: median_regret(P.ergodic_river_swim(), rl.IMEDRL()),
    "ergodic_river_swim.imed_rl_log_bound_regret": lambda: median_regret(
        P.ergodic_river_swim(), rl.IMEDRL(log_bound_term=True), 40
    ),
    "ergodic_river_swim.k_inf": lambda: least_divergence(
        jnp.array([0, 0.5, 1.5]), jnp.array([0.5, 0.3, 0.2]), jnp.array(1.0), jnp.array(2.0)
    ),
}


def test_every_figure_is_computed():
    assert sorted(COMPUTE) == names("learning")


@pytest.mark.parametrize("name", COMPUTE)
@pytest.mark.thorough
def test_figure(name):
    assert_figure(name, COMPUTE[name]())


@pytest.mark.thorough
def test_a_plain_loop_gives_the_figure_for_an_optimistic_start():
    rng, runs = np.random.default_rng(0), np.arange(3000)
    Q, states = np.full((len(runs), 6, 2), 20.0), np.zeros_like(runs)
    for _ in range(5000):
        (explore, coin, luck), values = rng.random((3, len(runs))), Q[runs, states]
        random = (explore < 0.1) | (values[:, 0] == values[:, 1])
        actions = np.where(random, coin < 0.5, values.argmax(1))
        moves = np.select([actions == 0, luck < 0.35, luck < 0.4], [-1, 1, -1])
        rewards = 0.05 * (states + actions == 0) + (states + actions == 6)
        pairs, states = (runs, states, actions), np.clip(states + moves, 0, 5)
        Q[pairs] += 0.1 * (rewards + 0.95 * Q[runs, states].max(1) - Q[pairs])
    assert_figure("mountain_trail.climbs_optimistic", (Q.argmax(-1) == 1).all(1).mean())

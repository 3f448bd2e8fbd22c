"""A call from each family, to time on two devices and to compile for a GPU.

Each function builds what the call needs, on the default device, and gives the call. The call gives
a number to check.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import admjax as adm
from admjax import problems

from ._race import ACCURACY, models_folder
from .rollouts import gymnasium_cart_pole

Call = Callable[[], Any]


def key() -> jax.Array:
    return jax.random.key(0)


def solve(model: adm.FiniteProblem, **options: Any) -> Call:
    return lambda: adm.solve(model, **options).value


def solve_closely(model: adm.FiniteProblem) -> Call:
    """To the accuracy of the races with peers."""
    return solve(model, tol=ACCURACY * float(abs(adm.solve(model).U).max()))


def dense_model(states: int) -> adm.DiscreteMDP:
    T = jax.random.uniform(key(), (states, 10, states))
    return adm.DiscreteMDP(T / T.sum(-1, keepdims=True), T[..., 0], 0.99)


def small_solves(count: int) -> Call:
    models = jax.vmap(lambda own: problems.garnet(own, 25, 6, 3, 0.9))(_keys(count))
    values = adm.batch(Partial(lambda model: adm.solve(model, tol=5e-6).value))
    return lambda: values(models).mean()


def hex_gradients(count: int) -> Call:
    slope = jax.grad(lambda p: adm.solve(problems.hex_world(p_intended=p)).value)
    slopes, points = adm.batch(Partial(slope)), jnp.linspace(0.5, 0.9, count)
    return lambda: slopes(points).mean()


def grid_gradient(side: int) -> Call:
    grid = problems.large_grid(key(), side)
    slope = jax.jit(jax.grad(lambda grid, p: adm.solve(adm.replace(grid, probs=p)).U.mean(), 1))
    return lambda: slope(grid, grid.probs).mean()


def rollout(problem: adm.Problem, policy: Any, steps: int, episodes: int) -> Call:
    return lambda: adm.rollout(problem, policy, key=key(), steps=steps, episodes=episodes).value


def learn(problem: adm.Problem, agent: adm.Agent, steps: int, runs: int) -> Call:
    return lambda: adm.learn(problem, agent, key=key(), steps=steps, runs=runs).total_reward.mean()


def q_learning(steps: int, runs: int) -> Call:
    agent = adm.rl.QLearning(alpha=0.1, epsilon=0.1)
    return learn(problems.garnet(key(), 25, 6, 3, 0.9), agent, steps, runs)


def train(method: Callable[..., Any], seeds: int, **options: Any) -> Call:
    pole = gymnasium_cart_pole()

    def score(own: jax.Array) -> jax.Array:
        policy = method(pole, key=own, **options).policy
        return adm.rollout(pole, policy, key=own, steps=500, episodes=8).value

    scores = adm.batch(Partial(score))
    return (lambda: score(key())) if seeds == 1 else lambda: scores(_keys(seeds)).mean()


def inverse_rl() -> Call:
    park = problems.park("A")
    shown = adm.rollout(park, adm.solve(park).policy, key=key(), steps=60, episodes=30, record=True)
    fit = adm.imitation.maximum_entropy_irl
    return lambda: fit(park, shown, features=park.beta, iterations=50).reward.mean()


def tree_searches(count: int) -> Call:
    world = problems.hex_world()
    options = {"exploration": 10.0, "leaf_value": adm.solve(world).U}
    planner = adm.planning.MCTS(world, depth=10, simulations=500, **options)
    values = adm.batch(Partial(lambda own: planner.plan(own, 5).value))
    return (
        (lambda: planner.plan(key(), 5).value)
        if count == 1
        else lambda: values(_keys(count)).mean()
    )


def pomcp() -> Call:
    tiger, options = problems.tiger(), {"exploration": 50.0, "rollout_policy": adm.RandomPolicy()}
    planner = adm.planning.POMCP(tiger, depth=20, simulations=1000, **options)
    return lambda: planner.plan(key(), tiger.start).value


def point_based(count: int) -> Call:
    hallway = adm.load(models_folder() / "pomdp/hallway.pomdp")
    beliefs = jax.random.dirichlet(key(), jnp.full(hallway.n_states, 0.05), (count,))
    return lambda: adm.pomdps.point_based_value_iteration(hallway, beliefs, iterations=50).value


def small_games(count: int) -> Call:
    payoffs = jax.random.uniform(key(), (count, 2, 5, 5))
    values = jax.jit(jax.vmap(lambda R: adm.solve(adm.SimpleGame(R)).value))
    return lambda: values(payoffs).mean()


def inference(rows: int, compiled: bool) -> Call:
    alarm = adm.load(models_folder() / "bif/alarm.bif")
    records = adm.networks.direct_sampling(alarm, key=key(), samples=rows)
    leaves = set(alarm.variables).difference(*alarm.parents.values())

    def chance(evidence: dict[str, jax.Array]) -> jax.Array:
        return adm.networks.infer(alarm, "HYPOVOLEMIA", evidence).probs[:, 0].mean()

    query = jax.jit(chance) if compiled else chance
    return lambda: query({name: records[name] for name in sorted(leaves)})


def track(method: Any, steps: int) -> Call:
    readings = {"actions": jnp.ones((steps, 1)), "observations": jnp.arange(1.0 * steps)[:, None]}
    return lambda: adm.filters.run(method, **readings, key=key(), record=False).log_likelihood


def _keys(count: int) -> jax.Array:
    return jax.random.split(key(), count)

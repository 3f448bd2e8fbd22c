"""Random play against gymnax, in float32, restarting at each episode's end."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

import admjax as adm

from ._race import Row, race

RUNS, STEPS = 4096, 1000


def frozen_lake(runs: int = RUNS, target: float = 10) -> Row:
    return _random_play("Frozen lake", adm.problems.frozen_lake, "FrozenLake-misc", runs, target)


def cart_pole(runs: int = RUNS) -> Row:
    return _random_play("Cart-pole", gymnasium_cart_pole, "CartPole-v1", runs, 3)


def mountain_car(runs: int = RUNS) -> Row:
    def build() -> adm.Problem:
        return adm.problems.mountain_car(start_spread=0.1)

    return _random_play("Mountain car", build, "MountainCar-v0", runs, 3)


def gymnasium_cart_pole() -> adm.Problem:
    """The cart-pole with the step and the limits of `CartPole-v1`."""
    return adm.problems.cart_pole(x_limit=2.4, angle_limit=math.radians(12), textbook=False)


def gymnax_play(name: str, runs: int) -> tuple[Callable[[jax.Array], tuple], int]:
    """From a key to each run's total reward and episodes, and the cap on an episode's steps."""
    import gymnax  # It fixes the types of some tables as it is imported.

    environment, parameters = gymnax.make(name)

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        states, totals, episodes = carry
        action_key, step_key = jax.random.split(key)
        actions = jax.random.randint(action_key, (runs,), 0, environment.num_actions)
        step_all = jax.vmap(environment.step, (0, 0, 0, None))
        _, states, rewards, terminated, truncated, _ = step_all(
            jax.random.split(step_key, runs), states, actions, parameters
        )
        return (states, totals + rewards, episodes + (terminated | truncated)), None

    @jax.jit
    def play(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, states = jax.vmap(environment.reset, (0, None))(jax.random.split(key, runs), parameters)
        first = states, jnp.zeros(runs), jnp.zeros(runs, int)
        return jax.lax.scan(step, first, jax.random.split(key, STEPS))[0][1:]

    return play, parameters.max_steps_in_episode


def _random_play(
    title: str, build: Callable[[], adm.Problem], peer: str, runs: int, target: float
) -> Row:
    with jax.enable_x64(False):
        problem, key, (theirs, cap) = build(), jax.random.key(0), gymnax_play(peer, runs)

        def ours() -> tuple[jax.Array, jax.Array]:
            sizes = {"steps": STEPS, "runs": runs, "episode_steps": cap}
            result = adm.learn(problem, adm.RandomPolicy(), key=key, **sizes)
            return result.total_reward, result.episodes

        timings = race({"admjax": ours, "gymnax": lambda: theirs(key)})
    for pair in zip(*(timing.result for timing in timings.values()), strict=True):
        means = [float(totals.mean()) for totals in pair]
        if abs(means[0] - means[1]) > 5 * (sum(totals.var() for totals in pair) / runs) ** 0.5:
            raise SystemExit(f"The mean rewards or numbers of episodes differ: {means}.")
    note = "{:.1f} and {:.1f} episodes".format(*(t.result[1].mean() for t in timings.values()))
    workload = f"{title}, {runs} x {STEPS} steps"
    return Row(workload, timings["admjax"], "gymnax", timings["gymnax"], target, note)

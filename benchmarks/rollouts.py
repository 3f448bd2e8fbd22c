"""Random play against gymnax, in float32, restarting at each episode's end."""

import jax
import jax.numpy as jnp

import admjax as adm

from ._race import Row, race

RUNS, STEPS = 4096, 1000


def frozen_lake() -> Row:
    with jax.enable_x64(False):
        import gymnax  # It fixes the types of some tables as it is imported.

        lake, key = adm.problems.frozen_lake(), jax.random.key(0)
        environment, parameters = gymnax.make("FrozenLake-misc")

        def ours() -> jax.Array:
            cap = parameters.max_steps_in_episode
            agent = adm.RandomPolicy()
            return adm.learn(
                lake, agent, key=key, steps=STEPS, runs=RUNS, episode_steps=cap
            ).total_reward

        def step(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
            states, totals = carry
            action_key, step_key = jax.random.split(key)
            actions = jax.random.randint(action_key, (RUNS,), 0, environment.num_actions)
            step_all = jax.vmap(environment.step, (0, 0, 0, None))
            _, states, rewards, *_ = step_all(
                jax.random.split(step_key, RUNS), states, actions, parameters
            )
            return (states, totals + rewards), None

        @jax.jit
        def theirs(key: jax.Array) -> jax.Array:
            _, states = jax.vmap(environment.reset, (0, None))(
                jax.random.split(key, RUNS), parameters
            )
            return jax.lax.scan(step, (states, jnp.zeros(RUNS)), jax.random.split(key, STEPS))[0][1]

        timings = race({"admjax": ours, "gymnax": lambda: theirs(key)})
    totals = [timing.result for timing in timings.values()]
    means = [float(total.mean()) for total in totals]
    if abs(means[0] - means[1]) > 5 * (sum(total.var() for total in totals) / RUNS) ** 0.5:
        raise SystemExit(f"The mean rewards differ: {means}.")
    note = f"mean rewards {means[0]:.2f} and {means[1]:.2f}"
    return Row(
        "Frozen lake, 4096 x 1000 steps", timings["admjax"], "gymnax", timings["gymnax"], 10, note
    )

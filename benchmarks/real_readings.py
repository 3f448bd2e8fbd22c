"""The returns of the planners for real readings, beside simple policies and known optima."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax.tree_util import Partial

import admjax as adm

PLANNERS = adm.planning.POMCPOW, adm.planning.ParticleFilterTree
DOCK, SPEED = np.array([5.0, 0.0]), 2.0

# A problem, how many steps and episodes to run, and the policies by name.
Contest = tuple[adm.Problem, int, int, dict[str, Any]]


def light_dark() -> Contest:
    """Sunberg and Kochenderfer report 56.1 for POMCPOW and 57.2 for PFT-DPW, at a second a step."""
    dark, positions, Q = adm.problems.light_dark(), np.arange(-60, 61), np.zeros((121, 5))
    moves = np.array(dark.actions)
    stopping = np.where(positions == 0, 100, -100)[:, None]
    for _ in range(50):
        moved = Q.max(1)[np.clip(positions[:, None] + moves, -60, 60) + 60]
        Q = np.where(moves == 0, stopping, -1 + 0.95 * moved)

    def act(walks: jax.Array, key: jax.Array, particles: Any) -> jax.Array:
        belief = adm.filters.Particles(particles.states + 60).histogram(122)[:121]
        gap = belief.argmax() - 70
        walk = jnp.select([gap > 5, gap >= 0, gap >= -5], [0, 1, 3], 4)
        return jnp.where(walks & (belief.max() < 0.99), walk, (belief @ Q).argmax())

    tracker = adm.filters.Particle(dark, particles=4000)
    rules = {"Walk to the light until sure": True, "QMDP": False}
    policies = {
        name: adm.filters.BeliefAgent(tracker, Partial(act, jnp.bool_(walks)))
        for name, walks in rules.items()
    }
    return dark, 40, 500, policies | dict(_planners(dark, depth=20, simulations=5000))


def kayak() -> Contest:
    """LQG is optimal."""
    river = adm.problems.kayak(gamma=0.9)
    policies = {
        "LQG": adm.pomdps.lqg(river).policy,
        "Undo the last reading": lambda key, reading: -reading,
    }
    return river, 15, 25, policies | dict(_planners(river, depth=10, simulations=1000))


def rover() -> Contest:
    """The range-only rover pays its distance from a dock at each step."""
    docking = adm.replace(
        adm.problems.range_only_rover(gamma=0.9),
        reward=Partial(lambda state, action: -jnp.linalg.norm(state - DOCK)),
        action_space=adm.Box(-SPEED, SPEED, (2,)),
    )

    def steer(key: jax.Array, belief: Any) -> jax.Array:
        return jnp.clip(DOCK - belief.mean, -SPEED, SPEED)

    tracker = adm.filters.Particle(docking, particles=10_000)
    policies = {
        "Steer the belief's mean to the dock": adm.filters.BeliefAgent(tracker, steer),
        "Move at random": adm.RandomPolicy(),
    }
    return docking, 15, 25, policies | dict(_planners(docking, depth=10, simulations=1000))


def _planners(problem: adm.Problem, **options: Any) -> Iterator[tuple[str, adm.Agent]]:
    return ((kind.__name__, kind(problem, **options)) for kind in PLANNERS)


def main(chosen: tuple[str, ...] = (), /, seed: int = 2018) -> None:
    """Run each policy on the same episodes. The time is that of all threads, after compiling.

    Args:
        chosen: Among light_dark, kayak and rover. By default, all.
        seed: That of the episodes.
    """
    print("| Problem | Policy | Episodes | Return | Less the first policy's | CPU time a step |")
    print("|---" * 6 + "|")
    for contest in light_dark, kayak, rover:
        if chosen and contest.__name__ not in chosen:
            continue
        problem, steps, episodes, policies = contest()
        returns = []
        for name, policy in policies.items():
            runs, seconds = _run(problem, policy, jax.random.key(seed), steps, episodes)
            returns.append(np.asarray(runs.returns))
            means = _mean(returns[-1]), _mean(returns[-1] - returns[0])
            pace = f"{1000 * seconds / int(runs.lengths.sum()):.2g} ms"
            cells = contest.__name__, name, str(episodes), *means, pace
            print(f"| {' | '.join(cells)} |", flush=True)


def _run(problem: Any, policy: Any, key: jax.Array, steps: int, episodes: int) -> tuple[Any, float]:
    run = jax.jit(lambda key: adm.rollout(problem, policy, key=key, steps=steps, episodes=episodes))
    compiled = run.lower(key).compile()
    began = time.process_time()
    return jax.block_until_ready(compiled(key)), time.process_time() - began


def _mean(values: np.ndarray) -> str:
    return f"{values.mean():.1f} ± {values.std(ddof=1) / len(values) ** 0.5:.1f}"


if __name__ == "__main__":
    tyro.cli(main)

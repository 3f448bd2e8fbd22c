"""What the default settings of training earn, seed by seed, in float32.

python -m benchmarks.training [METHOD ...]
"""

import sys
import time

import jax
import numpy as np

import admjax as adm
from admjax import policy_search as ps
from admjax import problems

FIRST_SEED = 200


def main(*chosen: str) -> None:
    tiger, maze, memory = problems.tiger(), problems.t_maze(), {"recurrent": True}
    hidden = [("tiger (optimum 19.37)", tiger, memory), ("t_maze (optimum 2.617)", maze, memory)]
    own = [
        ("pendulum", problems.pendulum(), {}),
        ("cart_pole", problems.cart_pole(), {}),
        ("tiger (optimum 19.37)", tiger, {"filter": adm.filters.Discrete(tiger)}),
    ]
    methods = {"ppo": (10, own + hidden), "trpo": (5, hidden), "actor_critic": (5, hidden)}
    print(
        "| Method | Problem | Option | Seconds a run | Return of each seed |\n" + "|---" * 5 + "|"
    )
    for method in chosen or methods:
        seeds, cases = methods[method]
        for name, problem, options in cases:
            # The tiger's returns vary so much that these leave a standard error of 0.3.
            episodes = 10_000 if problem is tiger else 1000
            steps = problem.horizon or (500 if problem.gamma == 1 else 130)
            values, seconds = [], []
            for seed in range(FIRST_SEED, FIRST_SEED + seeds):
                began = time.perf_counter()
                policy = getattr(ps, method)(problem, key=jax.random.key(seed), **options).policy
                seconds.append(time.perf_counter() - began)
                runs = adm.rollout(
                    problem, policy, key=jax.random.key(0), steps=steps, episodes=episodes
                )
                values.append(f"{runs.value:.4g}")
            cells = method, name, ", ".join(options), f"{np.min(seconds):.2g}", ", ".join(values)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

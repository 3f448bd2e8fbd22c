"""Time admjax on a GPU, beside its peers and beside the same machine's CPU.

Several processes build and compile at once, and each has the machine to itself while it times.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import tyro

import admjax as adm
from admjax import problems

from . import _race, _rows, _survey, inventory, policy_search, rollouts
from ._race import Row, race
from ._survey import Call, key

# On its default device, no call should take more than 1.5 times as long as on the CPU.
_NO_SLOWER = 1 / 1.5

_Job = Callable[[], Row]


def _groups(small: bool) -> dict[str, list[_Job]]:
    """The jobs of each process, the most telling first."""

    def size(full: int, least: int = 2) -> int:
        return max(full // 1000, least) if small else full

    def both(title: str, build: Callable[[], Call], target: float = _NO_SLOWER, **how: Any) -> _Job:
        return functools.partial(_against_cpu, title, build, target, **how)

    def solved(title: str, build: Callable[[], adm.FiniteProblem]) -> _Job:
        return both(title, lambda: _survey.solve_closely(build()), wide=True)

    def grid(side: int, **options: Any) -> adm.FiniteProblem:
        return problems.large_grid(key(), 20 if small else side, **options)

    def garnet(states: int) -> adm.FiniteProblem:
        return problems.garnet(key(), size(states), 8)

    def trained(title: str, method: Any, seeds: int) -> _Job:
        brief = {"iterations": 1} if small else {}
        return both(title, lambda: _survey.train(method, seeds, **brief))

    def played(problem: adm.Problem, runs: int) -> Call:
        return _survey.learn(problem, adm.RandomPolicy(), 1000, size(runs))

    def hex_rollout() -> Call:
        world = problems.hex_world()
        return _survey.rollout(world, adm.solve(world).policy, 100, size(4096))

    search, filters, runs = adm.policy_search, adm.filters, (size(4096, 64), size(2**20))
    return {
        "rollouts": [
            *(functools.partial(rollouts.frozen_lake, count, target=3) for count in runs),
            *(functools.partial(rollouts.cart_pole, count) for count in runs),
        ],
        "sparse": [lambda: _against_quantecon(grid(1000)), lambda: _sweeps(garnet(2 * 10**6))],
        "batches": [
            both("65,536 Q-learning runs", lambda: _survey.q_learning(5000, size(65536)), 30),
            both("1e6 small games", lambda: _survey.small_games(size(10**6)), 30, wide=True),
            both("1000 gradients of hex world", lambda: _survey.hex_gradients(size(1000)), 30),
        ],
        "rejax": [functools.partial(policy_search.ppo, size(256))],
        "inventory": [functools.partial(inventory.inventory, 1 if small else 9)],
        "large solves": [
            solved("Garnet, 1e5 states", lambda: garnet(10**5)),
            solved("Garnet, 2e6 states", lambda: garnet(2 * 10**6)),
            solved("Grid, 1e5 states", lambda: grid(316)),
            solved("Grid, 1e6 states", lambda: grid(1000)),
            solved("Dense, 1000 states", lambda: _survey.dense_model(size(1000))),
            solved("Dense, 5000 states", lambda: _survey.dense_model(size(5000))),
            solved("Inventory", lambda: problems.perishable_inventory(max_order=size(9, 1))),
        ],
        "other solves": [
            both("Hex world", lambda: _survey.solve(problems.hex_world())),
            both("Collisions", lambda: _survey.solve(problems.collision_avoidance()), wide=True),
            both("Grid with no discount", lambda: _survey.solve(grid(316, gamma=1.0)), wide=True),
            both(
                "River, average reward",
                lambda: _survey.solve(problems.river_swim(n=200), average=True),
                wide=True,
            ),
            both("1e4 small MDPs", lambda: _survey.small_solves(size(10**4)), wide=True),
            both("5e5 small MDPs", lambda: _survey.small_solves(size(5 * 10**5, 10)), wide=True),
            both("Gradient, 1e5 states", lambda: _survey.grid_gradient(size(316, 20)), wide=True),
        ],
        "simulation": [
            both("Frozen lake, 4096 runs", lambda: played(problems.frozen_lake(), 4096)),
            both("Cart-pole, 4096 runs", lambda: played(rollouts.gymnasium_cart_pole(), 4096)),
            both("Hex world, 4096 episodes", hex_rollout),
            both(
                "Mountain car, 4096 episodes",
                lambda: _survey.rollout(problems.mountain_car(), adm.RandomPolicy(), 1000, runs[0]),
            ),
            both("Q-learning, 1024 runs", lambda: _survey.q_learning(5000, size(1024, 65))),
            both("Q-learning, one run", lambda: _survey.q_learning(size(10**5), 1)),
            both(
                "PSRL, 100 runs",
                lambda: _survey.learn(problems.river_swim(), adm.rl.PSRL(), size(20_000), 100),
            ),
        ],
        "training": [
            trained("PPO, one seed", search.ppo, 1),
            trained("TRPO, one seed", search.trpo, 1),
            both("Maximum-entropy IRL", _survey.inverse_rl),
            trained("PPO, 256 seeds", search.ppo, size(256)),
        ],
        "other families": [
            both("One tree search", lambda: _survey.tree_searches(1)),
            both("4096 tree searches", lambda: _survey.tree_searches(size(4096))),
            both("One POMCP search", _survey.pomcp),
            both("Point-based iteration", lambda: _survey.point_based(size(2000))),
            both("1e4 small games", lambda: _survey.small_games(size(10**4)), wide=True),
            both("Inference on 1e6 rows", lambda: _survey.inference(size(10**6), False)),
            both("The same under jit", lambda: _survey.inference(size(10**6), True)),
            both(
                "1e6 particles",
                lambda: _survey.track(
                    filters.Particle(problems.kayak(), particles=size(10**6)), 100
                ),
            ),
            both(
                "Kalman filter, 1e5 steps",
                lambda: _survey.track(filters.Kalman(problems.kayak()), size(10**5)),
            ),
        ],
        "large inventory": [functools.partial(inventory.inventory, 2 if small else 15)],
    }


def _against_cpu(title: str, build: Callable[[], Call], target: float, wide: bool = False) -> Row:
    """admjax chooses the device on one side, and is held to the CPU on the other."""
    cpu = jax.devices("cpu")[0]
    with jax.enable_x64(wide):
        with jax.default_device(cpu):
            built = build()

        def on_cpu() -> Any:
            with jax.default_device(cpu):
                return built()

        ours, peer = race({"default": build(), "cpu": on_cpu}, rounds=3).values()
    note = f"{float(ours.result):.6g} and {float(peer.result):.6g}"
    return Row(title, ours, "admjax on the CPU", peer, target, note)


def _against_quantecon(model: adm.FiniteProblem) -> Row:
    from .exact import against_quantecon  # It loads Numba.

    return against_quantecon(f"Grid, {model.n_states:,} states", model, sweeps=(50,), target=100)


def _sweeps(model: Any, count: int = 100) -> Row:
    """The peer only reads the model, as often as the sweeps must, so it runs at the bandwidth."""
    tables = model.successors, model.probs, model.rewards

    @jax.jit
    def read(tables: tuple[jax.Array, ...]) -> jax.Array:
        def once(_: jax.Array, total: jax.Array) -> jax.Array:
            return sum(abs(table - total).max() for table in tables)

        return jax.lax.fori_loop(0, count, once, 0.0)

    def sweep() -> jax.Array:
        limits = {"max_iterations": count, "residual_tol": 1e-300, "throw": False}
        return adm.mdps.value_iteration(model, **limits).iterations

    ours, peer = race({"sweep": sweep, "read": lambda: read(tables)}).values()
    rates = count * sum(table.nbytes for table in tables) / np.array([ours[0], peer[0]]) / 1e9
    workload = f"{int(ours.result)} sweeps of {model.n_states:,} states"
    return Row(
        workload, ours, "Reading the model", peer, 0.5, "{:.0f} and {:.0f} GB/s".format(*rates)
    )


def main(
    groups: tuple[str, ...] = (), /, small: bool = False, seconds: float = 460, turns: str = ""
) -> None:
    """Print the manual's table for this machine's GPU.

    Args:
        groups: The groups of rows to run. By default, all.
        small: Use tiny sizes, which show that everything runs, even on a CPU.
        seconds: The limit on the whole run. Rows that it cuts off are named.
        turns: Set only by this command, for the processes that it starts.
    """
    known = _groups(small)
    if unknown := set(groups) - known.keys():
        raise SystemExit(f"There is no {min(unknown)}. Choose from: {', '.join(known)}.")
    if turns:
        return _work(known[groups[0]], turns)
    deadline = time.monotonic() + seconds
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    subprocess.run([sys.executable, "-m", "benchmarks._rows"], env=environment, check=True)
    print(f"\n{_rows.HEADER}", flush=True)

    def run(file: str, group: str) -> str:
        python = os.environ.get("REJAX_PYTHON") if group == "rejax" else None
        command = [python or sys.executable, "-m", "benchmarks.gpu", group, "--turns", file]
        left = max(deadline - time.monotonic(), 0)
        try:
            options = {"env": environment, "stdout": subprocess.PIPE, "timeout": left}
            output = subprocess.run(command + ["--small"] * small, **options).stdout
        except subprocess.TimeoutExpired as late:
            output = late.stdout or b""
        rows = [row for row in output.decode().splitlines(keepends=True) if row.startswith("|")]
        missing = len(known[group]) - len(rows)
        return "".join(rows) + f"| {missing} more of {group}: not finished {'|' * 8}\n" * bool(
            missing
        )

    workers = max((os.cpu_count() or 1) // 4, 1)
    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(workers) as pool:
        for rows in pool.map(functools.partial(run, file.name), groups or known):
            print(rows, end="", flush=True)


def _work(jobs: list[_Job], turns: str) -> None:
    jax.config.update("jax_enable_x64", True)
    _race.share_machine(turns)
    for job in jobs:
        try:
            print(_rows.line(job()), flush=True)
        except (Exception, SystemExit) as error:
            print(f"A row failed: {error!r}", file=sys.stderr)


if __name__ == "__main__":
    tyro.cli(main)

"""How time and memory grow when each workload grows tenfold: `python -m benchmarks.scaling`.

Time leaves out compiling. Memory is the peak of building the model and solving it, beyond what the
process holds once it has compiled. It is read from the accelerator, or on a CPU from Linux.
`ADMJAX_MODELS` names the folder of public files; the workloads that need one are skipped without.
"""

import ctypes
import gc
import math
import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tyro
from threadpoolctl import threadpool_limits

import admjax as adm

from ._race import models_folder, timed

Call = Callable[[], Any]
_MOST_ROUNDS, _ENOUGH_SECONDS = 5, 1.5


class Workload(NamedTuple):
    """`build(size)` gives the call to time, and `work(size, result)` how much that call did."""

    build: Callable[[int], Call]
    size: int
    unit: str
    wide: bool = True
    work: Callable[[int, Any], float] = lambda size, _: size


def _key() -> jax.Array:
    return jax.random.key(0)


def _exact(build: Callable[[int], Any], size: int, unit: str, tol: float) -> Workload:
    """A larger model may need more backups, which count as work."""
    return Workload(
        lambda size: partial(adm.solve, build(size), tol=tol),
        size,
        unit,
        work=lambda size, solution: size * int(solution.iterations),
    )


def _grid(states: int) -> adm.SparseMDP:
    return adm.problems.large_grid(_key(), math.isqrt(states))


def _dense(entries: int) -> adm.DiscreteMDP:
    rng, states = np.random.default_rng(0), math.isqrt(entries // 10)
    T = rng.random((states, 10, states))
    T /= T.sum(-1, keepdims=True)
    return adm.DiscreteMDP(T, rng.random((states, 10)), 0.99)


def _inventory(states: int) -> adm.FiniteProblem:
    return adm.problems.perishable_inventory(lifetime=round(math.log10(states)) - 1)


_garnets = jax.jit(jax.vmap(lambda key: adm.problems.garnet(key, 25, 6, 3, 0.9)))


@adm.batch
@jax.tree_util.Partial  # A bare function would be traced on every call.
def _solve_each(successors: jax.Array, probs: jax.Array, rewards: jax.Array) -> jax.Array:
    return adm.solve(adm.SparseMDP(successors, probs, rewards, 0.9), tol=5e-6).U


def _many_small(count: int) -> Call:
    models = _garnets(jax.random.split(_key(), count))
    return partial(_solve_each, models.successors, models.probs, models.rewards)


@jax.jit
@partial(jax.grad, has_aux=True)
def _gradient(point: dict[str, jax.Array], model: adm.SparseMDP) -> tuple[jax.Array, jax.Array]:
    solution = adm.solve(adm.replace(model, **point))
    return solution.U.mean(), solution.iterations


def _differentiating(states: int) -> Call:
    model = _grid(states)
    point = {name: getattr(model, name) for name in ("probs", "rewards", "gamma")}
    return partial(_gradient, point, model)


def _collision(h_max: int) -> Call:
    return partial(adm.solve, adm.problems.collision_avoidance(h_max=h_max))


def _risk(episodes: int) -> Call:
    aircraft = adm.problems.collision_avoidance()
    metric = adm.validation.with_metric(aircraft, final=aircraft.collided)
    estimate, policy = adm.validation.importance_sampling, adm.solve(aircraft).policy
    return partial(estimate, metric, policy, key=_key(), episodes=episodes)


def _approximation(points: int) -> Call:
    car = adm.problems.mountain_car()
    grid = adm.mdps.MultilinearInterpolation(car.observation_space, math.isqrt(points))
    return partial(adm.mdps.approximate_value_iteration, car, grid, iterations=600)


def _learning(name: str, **sizes: int) -> Call:
    problems, blind = adm.problems, adm.RandomPolicy()
    build, agent, cap = {
        "lake": (problems.frozen_lake, blind, 100),
        "pole": (partial(problems.cart_pole, x_limit=2.4, angle_limit=0.21), blind, 500),
        "car": (partial(problems.mountain_car, start_spread=0.1), blind, 200),
        "q": (partial(problems.garnet, _key(), 25, 6, 3, 0.9), adm.rl.QLearning(epsilon=0.1), None),
        "psrl": (problems.river_swim, adm.rl.PSRL(), None),
    }[name]
    return partial(adm.learn, build(), agent, key=_key(), episode_steps=cap, **sizes)


def _runs(name: str, runs: int, steps: int) -> Workload:
    return Workload(lambda runs: _learning(name, runs=runs, steps=steps), runs, "runs", wide=False)


def _steps(name: str, steps: int) -> Workload:
    return Workload(lambda steps: _learning(name, steps=steps), steps, "steps", wide=False)


def _ppo(iterations: int) -> Call:
    sizes = {"iterations": iterations, "episodes": 64, "steps": 64, "epochs": 8, "minibatches": 16}
    return partial(
        adm.policy_search.ppo, adm.problems.cart_pole(), key=_key(), max_kl=None, **sizes
    )


_plans = jax.jit(jax.vmap(lambda planner, key, at: planner.plan(key, at).value, (None, 0, None)))


def _tree_search(simulations: int) -> Call:
    world = adm.problems.hex_world()
    options = {"depth": 10, "exploration": 10.0, "leaf_value": adm.solve(world).U}
    planner = adm.planning.MCTS(world, simulations=simulations, **options)
    return partial(_plans, planner, jax.random.split(_key(), 40), 5)


def _pomcp(simulations: int) -> Call:
    tiger, keys = adm.problems.tiger(), list(jax.random.split(_key(), 30))
    options = {"depth": 20, "exploration": 50.0, "rollout_policy": adm.RandomPolicy()}
    planner = adm.planning.POMCP(tiger, simulations=simulations, **options)
    return lambda: [float(planner.plan(key, tiger.start).value) for key in keys]


def _game_2048(moves: int) -> Call:
    game = adm.problems.game_2048()
    planner = adm.planning.RolloutLookahead(game, depth=10, samples=24)
    return partial(adm.rollout, game, planner, key=_key(), steps=moves, episodes=16)


def _anytime(name: str, units: int) -> Call:
    """The search has no size, so it runs until its own count of work passes a limit."""
    from admjax.pomdps._search import meter
    from admjax.pomdps._search.anytime import host_tables
    from admjax.pomdps._search.rounds import rounds

    model = adm.load(models_folder() / "pomdp" / f"{name}.pomdp")

    def run() -> float:
        tables = host_tables(model, meter.Meter(), None)
        with threadpool_limits(1, "blas"):
            next(_ for _ in rounds(tables) if tables.meter.work >= units)
        return tables.meter.work

    return run


def _search(name: str) -> Workload:
    return Workload(partial(_anytime, name), 4 * 10**8, "units", work=lambda _, counted: counted)


_equilibria = jax.jit(jax.vmap(lambda R: adm.games.lemke_howson(adm.SimpleGame(R))))


def _games(count: int) -> Call:
    return partial(_equilibria, jax.device_put(np.random.default_rng(0).random((count, 2, 5, 5))))


def _alarm(rows: int) -> tuple[adm.BayesNet, dict[str, np.ndarray]]:
    network = adm.load(models_folder() / "bif" / "alarm.bif")
    return network, jax.device_get(adm.networks.direct_sampling(network, key=_key(), samples=rows))


def _leaves(network: adm.BayesNet) -> list[str]:
    inner = {parent for parents in network.parents.values() for parent in parents}
    return [variable for variable in network.variables if variable not in inner]


def _evidence_rows(rows: int) -> Call:
    network, records = _alarm(rows)
    evidence = {leaf: records[leaf] for leaf in _leaves(network)}
    return partial(adm.networks.infer, network, "HYPOVOLEMIA", evidence)


def _query(variables: int) -> Call:
    """A chain of hidden variables with a reading of each, so that the factors stay as wide."""
    from admjax.networks._exact.plan import plan_for

    times, table = range(variables // 2), np.array([[0.9, 0.1], [0.2, 0.8]])
    parents = {f"x{t}": [f"x{t - 1}"] for t in times[1:]} | {f"y{t}": [f"x{t}"] for t in times}
    network = adm.BayesNet(parents, {"x0": table[0]} | dict.fromkeys(parents, table))
    evidence = {f"y{t}": t % 2 for t in times}
    return lambda: (plan_for.cache_clear(), adm.networks.infer(network, "x0", evidence))


def _local_search(rows: int) -> Call:
    options = {"equivalent_sample_size": 10, "patience": 100}
    return partial(adm.networks.local_search, _alarm(rows)[1], **options)


WORKLOADS = {
    "garnet": _exact(lambda n: adm.problems.garnet(_key(), n, 8), 10**5, "states", 9e-5),
    "grid": _exact(_grid, 10**5, "states", 9e-5),
    "dense": _exact(_dense, 10**7, "entries", 9e-5),
    "many_small": Workload(_many_small, 10**4, "models"),
    "gradient": Workload(_differentiating, 10**4, "states", work=lambda n, out: n * int(out[1])),
    "inventory": _exact(_inventory, 10**5, "states", 1e-3),
    "collision": Workload(_collision, 500, "metres"),
    "risk": Workload(_risk, 10**4, "episodes"),
    "approximation": Workload(_approximation, 201**2, "points"),
    "frozen_lake": _runs("lake", 4096, 1000),
    "cart_pole": _runs("pole", 4096, 1000),
    "mountain_car": _runs("car", 4096, 1000),
    "q_learning": _runs("q", 1024, 5000),
    "q_learning_one_seed": _steps("q", 100_000),
    "psrl": _runs("psrl", 100, 20_000),
    "psrl_one_seed": _steps("psrl", 20_000),
    "ppo": Workload(_ppo, 8, "iterations", wide=False),
    "tree_search": Workload(_tree_search, 2000, "simulations"),
    "pomcp": Workload(_pomcp, 1000, "simulations"),
    "game_2048": Workload(_game_2048, 30, "moves", False, lambda _, games: games.lengths.sum()),
    "hallway": _search("hallway"),
    "tag_avoid": _search("tag_avoid"),
    "small_games": Workload(_games, 10**4, "games"),
    "evidence_rows": Workload(_evidence_rows, 10**4, "rows"),
    "query": Workload(_query, 56, "variables"),
    "local_search": Workload(_local_search, 10**4, "rows"),
}


def _watch_memory() -> Callable[[], float]:
    """A function that gives the most bytes held from now on, beyond those held now."""
    gc.collect()
    if (stats := jax.devices()[0].memory_stats)() is not None:
        held = stats()["bytes_in_use"]
        return lambda: stats()["peak_bytes_in_use"] - held
    if sys.platform != "linux":
        return lambda: math.nan

    def peak() -> int:
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)

    # Give freed pages back, or reusing them would look free. Then start the peak afresh.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    held = peak()
    return lambda: peak() - held


def _measure(workload: Workload, size: int) -> tuple[float, float, float]:
    """The work, the seconds and the bytes."""
    work = float(workload.work(size, jax.block_until_ready(workload.build(size)())))
    peak = _watch_memory()
    call = workload.build(size)
    jax.block_until_ready(jax.live_arrays())  # The model may still be being built.
    seconds, most = [timed(call)[0]], peak()
    while len(seconds) < _MOST_ROUNDS and sum(seconds) < _ENOUGH_SECONDS:
        seconds.append(timed(call)[0])
    return work, min(seconds), most


def _line(name: str) -> str:
    workload = WORKLOADS[name]
    jax.config.update("jax_enable_x64", workload.wide)
    try:
        work, seconds, held = np.transpose([_measure(workload, n * workload.size) for n in (1, 10)])
    except SystemExit as missing:
        return f"| {name} | Skipped. {missing} |" + " |" * 5
    # Below a megabyte, the allocator's noise would pass for growth.
    megabytes = np.maximum(held / 1e6, 1)
    cells = [name, f"{workload.size:,} {workload.unit}"]
    cells += [f"{large / small:.1f}x" for small, large in (work, seconds, megabytes)]
    cells += ["{:.3g} → {:.3g}".format(*seconds), "{:,.0f} → {:,.0f}".format(*megabytes)]
    return f"| {' | '.join(cells)} |"


def main(workloads: tuple[str, ...] = tuple(WORKLOADS), /) -> None:
    """Run each workload at a size and at ten times it, and print how much its costs grow."""
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise SystemExit(f"No workload is called {unknown[0]}. Choose from {', '.join(WORKLOADS)}.")
    print("| Workload | First size | Work | Time | Memory | Seconds | MB |")
    print("|---|---" + "|--:" * 5 + "|")
    for name in workloads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(_line, name).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)

"""Compile the main workloads for an H100, with no GPU, and count their launches and waits.

It needs gymnax and XLA's CUDA plugin, which `requirements-launches.txt` lists. A count is not a
time: it tells only how often a GPU would stand idle, where each kernel has little to do.
"""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tyro

import admjax as adm
from admjax import problems

from . import _survey
from ._h100 import Loop, census, compiled
from .rollouts import RUNS, STEPS, gymnasium_cart_pole, gymnax_play

_PPO_STEPS = 64


class _Workload(NamedTuple):
    """`rate` gives the launches and waits for each step or sweep, from the program's loops."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    rate: Callable[[Loop], tuple[float, float]]
    peer: str | None = None


def _per(steps: int) -> Callable[[Loop], tuple[float, float]]:
    return lambda loop: (loop.total("launches") / steps, loop.total("waits") / steps)


def _of_collection(program: Loop) -> tuple[float, float]:
    """It is the first loop of an iteration."""
    return _per(_PPO_STEPS)(program.inner[0].inner[0])


def _of_policy_sweeps(program: Loop) -> tuple[float, float]:
    """The deepest loop of unknown length takes a block of them, and its test."""
    deepest = max((depth, loop.launches, loop) for depth, loop in program.loops() if not loop.turns)
    return _per(16)(deepest[2])


def _of_rounds(program: Loop) -> tuple[float, float]:
    """A round of the loop that is the longest, which evaluates a policy and improves it."""
    return _per(1)(max(program.inner, key=lambda loop: loop.total("launches")))


def _workloads() -> dict[str, _Workload]:
    key, random = jax.random.key(0), adm.RandomPolicy()

    def learn(agent: adm.Agent, runs: int, problem: adm.Problem, key: jax.Array) -> Any:
        return adm.learn(problem, agent, key=key, steps=STEPS, runs=runs)

    def totals(*arguments: Any) -> jax.Array:
        return learn(*arguments).total_reward

    def rollout(problem: adm.Problem, key: jax.Array) -> jax.Array:
        return adm.rollout(problem, random, key=key, steps=STEPS, episodes=RUNS).value

    def ppo(problem: adm.Problem, key: jax.Array) -> Any:
        return jax.tree.leaves(adm.policy_search.ppo(problem, key=key, steps=_PPO_STEPS).policy)

    def solve(gamma: float, *tables: jax.Array) -> jax.Array:
        return adm.solve(adm.SparseMDP(*tables, gamma)).U

    def tables(*shape: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        kinds = (shape, jnp.int32), (shape, jnp.float32), (shape[:-1], jnp.float32)
        return tuple(jax.ShapeDtypeStruct(*kind) for kind in kinds)

    played = {
        "frozen lake": (problems.frozen_lake(), "FrozenLake-misc"),
        "hex world": (problems.hex_world(), None),
        "cart-pole": (gymnasium_cart_pole(), "CartPole-v1"),
        "mountain car": (problems.mountain_car(), "MountainCar-v0"),
    }
    rows, a_step = {}, _per(STEPS)
    for name, (problem, peer) in played.items():
        play = functools.partial(totals, random, RUNS)
        rows[f"`learn`, {name}, a step"] = _Workload(play, (problem, key), a_step, peer)
        rows[f"`rollout`, {name}, a step"] = _Workload(rollout, (problem, key), a_step, peer)
    slope = jax.grad(lambda p: adm.solve(problems.hex_world(p_intended=p)).value)
    garnet = problems.garnet(key, 25, 6, 3, 0.9)
    return rows | {
        "`learn` with all its history, frozen lake, a step": _Workload(
            functools.partial(learn, random, RUNS), (problems.frozen_lake(), key), a_step
        ),
        "Q-learning, 1024 runs, a step": _Workload(
            functools.partial(totals, adm.rl.QLearning(alpha=0.1), 1024), (garnet, key), a_step
        ),
        "PPO, a collected step": _Workload(ppo, (gymnasium_cart_pole(), key), _of_collection),
        "Sparse solve of 1e5 states, a policy sweep": _Workload(
            functools.partial(solve, 0.99), tables(10**5, 8, 5), _of_policy_sweeps
        ),
        "1000 small sparse solves, a round of 33 sweeps": _Workload(
            jax.vmap(functools.partial(solve, 0.9)), tables(1000, 25, 6, 3), _of_rounds
        ),
        "1000 gradients of hex world, a round": _Workload(
            jax.vmap(slope), (jnp.ones(1000),), _of_rounds
        ),
    }


def _families() -> dict[str, Callable[[], _survey.Call]]:
    """The main call of each family that the workloads leave out."""
    tiger, kayak, beliefs = problems.tiger(), problems.kayak(), jnp.eye(2)
    river, commute, key = problems.river_swim(), problems.commute_network(), jax.random.key(0)
    bandit, lake = problems.headline_bandit(), problems.frozen_lake(gamma=1.0)
    return {
        "total reward": lambda: _survey.solve(lake),
        "average reward": lambda: _survey.solve(river, average=True),
        "a horizon": lambda: _survey.solve(river, horizon=10),
        "table-free solves": lambda: _survey.solve(problems.perishable_inventory(max_order=3)),
        "tree search": lambda: _survey.tree_searches(8),
        "POMCP": _survey.pomcp,
        "PSRL": lambda: _survey.learn(river, adm.rl.PSRL(), 100, 8),
        "bandits": lambda: _survey.learn(bandit, adm.bandits.Thompson(), 100, 8),
        "TRPO": lambda: _survey.train(adm.policy_search.trpo, 1),
        "imitation": _survey.inverse_rl,
        "POMDPs": lambda: (
            lambda: adm.pomdps.point_based_value_iteration(tiger, beliefs, iterations=5).value
        ),
        "Kalman filters": lambda: _survey.track(adm.filters.Kalman(kayak), 100),
        "particle filters": lambda: _survey.track(adm.filters.Particle(kayak, particles=1000), 100),
        "games": lambda: _survey.small_games(1000),
        "networks": lambda: lambda: adm.networks.direct_sampling(commute, key=key, samples=1000),
    }


def _counted(function: Callable[..., Any], *arguments: Any) -> tuple[Loop, float]:
    began = time.perf_counter()
    return census(compiled(function, *arguments)), time.perf_counter() - began


@functools.cache
def _of_gymnax(name: str | None) -> str:
    if name is None:
        return " | "
    program, seconds = _counted(gymnax_play(name, RUNS)[0], jax.random.key(0))
    return f"{_per(STEPS)(program)[0]:.2f} | {seconds:.1f} s"


def main(words: tuple[str, ...] = (), /) -> None:
    """Print the manual's table, and then compile the main call of each other family.

    Args:
        words: Run only the rows whose names hold one of these.
    """
    jax.config.update("jax_platforms", "cpu")
    # The plugin complains that it finds no card.
    logging.getLogger("jax._src.xla_bridge").disabled = True

    def chosen(rows: dict[str, Any]) -> list[Any]:
        return [row for row in rows.items() if any(word in row[0] for word in words or [""])]

    print("| Workload | Launches | Waits | Compile | gymnax's launches | Its compile |")
    print("|---" * 6 + "|")
    for name, (function, arguments, rate, peer) in chosen(_workloads()):
        program, seconds = _counted(function, *arguments)
        cells = "{:.2f} | {:.3g}".format(*rate(program)), f"{seconds:.1f} s", _of_gymnax(peer)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()
    for name, build in chosen(_families()):
        call = build()
        # The argument says which device the program is for.
        program, seconds = _counted(lambda x, call=call: (x + 1, call()), jnp.zeros(()))
        print(f"For CUDA, {name} compiled in {seconds:.1f} s.", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

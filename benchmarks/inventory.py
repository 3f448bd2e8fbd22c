"""A million states with no stored table, against mdpax, in float64. It takes several minutes."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import admjax as adm

from ._race import ACCURACY, Row, Timing, alone, checked_errors, race, timed

_BATCH_SIZES = (256, 1024, 8192)


def inventory(max_order: int = 9) -> Row:
    problem = adm.problems.perishable_inventory(max_order=max_order)
    truth = np.asarray(adm.solve(problem).U)
    tol = ACCURACY * abs(truth).max()
    with alone(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        ours, peak = fresh.submit(_solve_alone, max_order, tol).result()
    setting, peer = _mdpax(problem, tol)
    note = f"{checked_errors(truth, ours.result, peer.result)}; peak {peak / 1e9:.2f} GB"
    workload = f"Inventory, {problem.n_states:,} states"
    return Row(workload, ours, f"mdpax VI, {setting}", peer, 3, note, peak < 2e9)


def _solve_alone(max_order: int, tol: float) -> tuple[Timing, int]:
    """In a process of its own, so that the peak memory is admjax's. Linux reports it."""
    jax.config.update("jax_enable_x64", True)
    problem = adm.problems.perishable_inventory(max_order=max_order)
    timing = race({"admjax": lambda: np.asarray(adm.solve(problem, tol=tol).U)})["admjax"]
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return timing, 1024 * int(kilobytes)


def _mdpax(problem: adm.FiniteProblem, tol: float) -> tuple[str, Timing]:
    """mdpax gets admjax's own arithmetic, which is faster than its built-in form of the model."""
    from mdpax.core.problem import Problem
    from mdpax.solvers.value_iteration import ValueIteration

    demand, gamma = problem.outcomes(jnp.int32(0), jnp.int32(0))[0], float(problem.gamma)

    class Inventory(Problem):
        name = "inventory"

        def _construct_state_space(self) -> jax.Array:
            return jnp.arange(problem.n_states, dtype=jnp.int32)

        def _construct_action_space(self) -> jax.Array:
            return jnp.arange(problem.n_actions, dtype=jnp.int32)

        def _construct_random_event_space(self) -> jax.Array:
            return jnp.arange(len(demand), dtype=jnp.int32)

        def state_to_index(self, state: jax.Array) -> jax.Array:
            return state[0]

        def random_event_probability(
            self, state: jax.Array, action: jax.Array, event: jax.Array
        ) -> jax.Array:
            return demand[event[0]]

        def transition(
            self, state: jax.Array, action: jax.Array, event: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            _, reached, rewards = problem.outcomes(state[0], action[0])
            return reached[event], rewards[event[0]]

    solvers = {
        size: ValueIteration(
            Inventory(), gamma=gamma, epsilon=2 * tol, max_batch_size=size, verbose=0
        )
        for size in _BATCH_SIZES
    }
    sweeps = race({size: solver._iteration_step for size, solver in solvers.items()}, rounds=1)
    size = min(sweeps, key=lambda size: sweeps[size].seconds)
    with alone():
        seconds, U = timed(lambda: solvers[size].solve().values)
    # Its span rule leaves the values off by a constant, which one more sweep, untimed, removes.
    swept, _ = solvers[size]._iteration_step()
    U = swept + gamma / (1 - gamma) * ((swept - U).min() + (swept - U).max()) / 2
    return f"batches of {size}", Timing(seconds, sweeps[size].compile_seconds, U)

"""Run the benchmarks on the backend at hand, and print their tables in Markdown."""

import os
import subprocess
import sys

import tyro

from ._rows import HEADER

_RACES = {
    "Exact MDP solves": {
        "exact": "garnet grid large_grid dense savings savings_as_sparse many_small gradient",
        "inventory": "inventory",
        "collision": "exact_solve",
        "operations": "robust_sparse robust_dense constrained",
    },
    "Hard MDPs": {
        "hard": "consensus_2 consensus_4 csma firewire wlan zeroconf large_wlan large_csma "
        "small_queue queue small_average_queue average_queue chain long_chain gradient first_solve"
    },
    "Simulation, planning and learning": {
        "rollouts": "frozen_lake cart_pole mountain_car",
        "policy_search": "ppo",
        "approximation": "mountain_car",
        "planning": "tree_search game_2048",
        "collision": "risk",
        "learning": "q_learning q_learning_one_seed psrl psrl_one_seed flat_memory",
    },
    "POMDPs": {
        "pomdps": "lower_hallway lower_tag_avoid both_hallway both_tag_avoid others",
        "pomdp_sweeps": "tigers crying_babies",
        "pomcp": "tiger",
        "fitting": "few_states more_states many_states one_long_sequence linear_gaussian",
    },
    "Games": {"games": "small_games small_games_pivoting"},
    "Networks": {
        "networks": "rows_alarm rows_hailfinder query_alarm query_hailfinder local_search"
    },
    "Start-up": {"startup": "import_time command_line"},
}
# These modules print tables of their own.
_TABLES = {
    "Lists of equilibria": "equilibria",
    "Teams": "teams",
    "Planning with real readings": "real_readings",
    "Training at the defaults": "training",
    "Memory on several devices": "devices",
    "This machine": "machine",
    "Ten times the size": "scaling",
}
# The variables that name the Python of a peer with an environment of its own.
_PYTHONS = {"policy_search": "REJAX_PYTHON"}


def main(chosen: tuple[str, ...] = (), /) -> None:
    """Time admjax beside each peer and check both answers. A failure does not stop the rest.

    Args:
        chosen: Modules or workloads, such as exact or exact.garnet. By default, all.
    """
    known = {*_TABLES.values()}
    for module, names in (each for modules in _RACES.values() for each in modules.items()):
        known |= {module, *(f"{module}.{name}" for name in names.split())}
    if unknown := set(chosen) - known:
        raise SystemExit(f"There is no {min(unknown)}. Choose from: {', '.join(sorted(known))}.")
    wanted, failed = set(chosen) or known, []

    _run(sys.executable, "benchmarks._rows")
    for title, modules in _RACES.items():
        jobs = {
            module: [name for name in names.split() if {module, f"{module}.{name}"} & wanted]
            for module, names in modules.items()
        }
        if any(jobs.values()):
            print(f"\n### {title}\n\n{HEADER}", flush=True)
        for module, names in jobs.items():
            python = os.environ.get(_PYTHONS.get(module, ""), sys.executable)
            if names and not _run(python, "benchmarks._rows", module, *names):
                failed.append(module)
    for title, module in _TABLES.items():
        if module in wanted:
            print(f"\n### {title}\n", flush=True)
            if not _run(sys.executable, f"benchmarks.{module}"):
                failed.append(module)
    if failed:
        raise SystemExit(f"These did not finish: {', '.join(failed)}.")


def _run(python: str, *command: str) -> bool:
    """In a fresh process, which leaves a GPU's memory free for any that it starts."""
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    return subprocess.run([python, "-m", *command], env=environment).returncode == 0


if __name__ == "__main__":
    tyro.cli(main)

"""Run one module's workloads and print a row for each. With no module, name the backend."""

import importlib
import os
import sys

import jax

from ._race import Row

HEADER = (
    "| Workload | admjax | Compile | Peer | Its time | Ratio | Target | Check |\n"
    + "|---" * 8
    + "|"
)


def main(module: str | None = None, *workloads: str) -> None:
    jax.config.update("jax_enable_x64", True)
    if module is None:
        print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for name in workloads:
        print(line(getattr(importlib.import_module(f"benchmarks.{module}"), name)()), flush=True)


def line(row: Row) -> str:
    """The row in Markdown."""
    ratio = row.peer.seconds / row.ours.seconds
    missed = "" if ratio >= row.target and row.fits else ", missed"
    # A target of 0 is about something other than a ratio of times, which the note gives.
    shown, target = (f"{ratio:.3g}x", f"{row.target:.3g}x") if row.target else ("", "see Check")
    ours, compiling, peer = map(_duration, (*row.ours[:2], row.peer.seconds))
    cells = row.workload, ours, compiling, row.peer_name, peer, shown, target + missed, row.note
    return f"| {' | '.join(cells)} |"


def _duration(seconds: float) -> str:
    if seconds == 0:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Fresh processes, against one that only imports JAX and equinox."""

import functools
import os
import subprocess
import sys
import tempfile

from ._race import Row, race

_PEER = "import jax, equinox"
_ROUNDS = 7


def import_time() -> Row:
    # A bare import loads nothing, not even JAX, so the figure includes the names first used.
    script = "import admjax; admjax.solve, admjax.rollout, admjax.problems.hex_world"
    return _against_import("Import, with `solve`, `rollout` and a problem", 0.2, "-c", script)


def command_line() -> Row:
    workload = "`admjax solve hex_world`, second run"
    return _against_import(workload, 0.5, "-m", "admjax", "solve", "hex_world")


def _against_import(workload: str, allowed: float, *arguments: str) -> Row:
    """Whole processes, exit included. The first of each writes bytecode and fills the cache."""
    with tempfile.TemporaryDirectory() as cache:
        unset = "JAX_", "PYTHONDONTWRITEBYTECODE"
        kept = {name: text for name, text in os.environ.items() if not name.startswith(unset)}
        if "JAX_PLATFORMS" in os.environ:
            kept["JAX_PLATFORMS"] = os.environ["JAX_PLATFORMS"]
        # This process may hold most of a GPU's memory.
        own = {"XDG_CACHE_HOME": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        run = functools.partial(subprocess.check_output, env=kept | own)
        contenders = {
            "admjax": lambda: run([sys.executable, *arguments]),
            "peer": lambda: run([sys.executable, "-c", _PEER]),
        }
        ours, peer = race(contenders, _ROUNDS).values()
    more = ours.seconds - peer.seconds
    note = f"{more:+.2f} s, of {allowed} s allowed"
    return Row(workload, ours, f"`{_PEER}`", peer, 0, note, more <= allowed)

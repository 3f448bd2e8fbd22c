"""Timing contenders in turn, and the row that reports them."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# Exact solves stop once they are this close to the optimum, as a share of its largest value.
ACCURACY = 1e-6
_SLOW_SECONDS = 5
# Idle BLAS threads spin for a moment after a call, and would slow whoever ran next.
_PAUSE_SECONDS = 0.15

_turns: list[int] = []


class Timing(NamedTuple):
    """The best of the timed calls, what the first call took beyond that, and its result."""

    seconds: float
    compile_seconds: float
    result: Any


class Row(NamedTuple):
    """One line of the report. It meets its target if `peer / ours >= target` and `fits`."""

    workload: str
    ours: Timing
    peer_name: str
    peer: Timing
    target: float
    note: str
    fits: bool = True


def race(contenders: Mapping[Hashable, Callable[[], Any]], rounds: int = 5) -> dict[Any, Timing]:
    """Call each once to compile it, then time them in turn. A slow one is timed once."""
    jax.clear_caches()
    first, results, best = {}, {}, dict.fromkeys(contenders, np.inf)
    for name, call in contenders.items():
        first[name], results[name] = timed(call)
    with alone():
        for _ in range(rounds):
            for name, call in contenders.items():
                if not _SLOW_SECONDS < best[name] < np.inf:
                    best[name] = min(best[name], timed(call)[0])
    return {
        name: Timing(best[name], max(first[name] - best[name], 0), results[name]) for name in best
    }


def share_machine(path: str) -> None:
    """Build and compile beside the other processes that name this file, but time `alone`."""
    _turns.append(os.open(path, os.O_RDONLY))
    fcntl.flock(_turns[0], fcntl.LOCK_SH)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Wait until the processes that share the machine are idle, and keep them so."""
    for turn in _turns:
        fcntl.flock(turn, fcntl.LOCK_EX)
    yield
    for turn in _turns:
        fcntl.flock(turn, fcntl.LOCK_SH)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    time.sleep(_PAUSE_SECONDS)
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def checked_errors(truth: Any, ours: Any, peer: Any) -> str:
    """Both relative errors, as a note. Stops the run if either misses `ACCURACY`."""
    errors = [float(abs(np.asarray(U) - truth).max() / abs(truth).max()) for U in (ours, peer)]
    if not max(errors) <= ACCURACY:
        raise SystemExit(
            f"An answer is wrong: admjax is off by {errors[0]}, the peer by {errors[1]}."
        )
    return f"errors {errors[0]:.0e} and {errors[1]:.0e}"


def models_folder() -> Path:
    """The folder of public model files."""
    if "ADMJAX_MODELS" not in os.environ:
        raise SystemExit("Set ADMJAX_MODELS to the folder of public model files.")
    return Path(os.environ["ADMJAX_MODELS"])

"""The last defence of a long process: clearing JAX's caches, which are the user's too."""

import gc
from collections.abc import Callable
from pathlib import Path

import jax

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# Counting the maps takes a moment, so it waits for this many compilations.
_COMPILATIONS_PER_COUNT = 8
# JAX keeps its traces of `jax.numpy` for every shape: over a kilobyte for each operation dropped.
_MOST_DROPPED = 600_000

_compilations = _dropped = 0


def _count(event: str, duration_secs: float, **details: object) -> None:
    global _compilations
    _compilations += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(_count)


def enforce(dropped: int, drop_more: Callable[[], object]) -> None:
    """Free memory once many operations have been `dropped`, and maps if they run short.

    XLA aborts a process that has no maps left. Besides the package's programs, they are held by
    the user's, and by one for each shape that an operation outside `jit` has met.
    """
    global _compilations, _dropped
    _dropped += dropped
    if _dropped > _MOST_DROPPED:
        _dropped = 0
        jax.clear_caches()
    if _compilations < _COMPILATIONS_PER_COUNT:
        return
    _compilations = 0
    for most, free in (0.6, drop_more), (0.5, jax.clear_caches):
        if _share_of_maps() < most:
            return
        free()
        gc.collect()


def _share_of_maps() -> float:
    try:
        return _MAPS.read_bytes().count(b"\n") / int(_LIMIT.read_text())
    except OSError:  # Only Linux has this limit.
        return 0

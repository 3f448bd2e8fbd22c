"""The last defence of a long process. XLA aborts it if it runs out of memory maps."""

import gc
from collections.abc import Callable
from pathlib import Path

import jax

_MAPS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# Counting the maps takes a moment, so it waits for this many compilations.
_COMPILATIONS_PER_COUNT = 8

_compilations = 0


def _count(event: str, duration: float, **details: object) -> None:
    global _compilations
    _compilations += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(_count)


def ensure(drop_own_programs: Callable[[], None]) -> None:
    """If maps run short, free the package's programs and, only if that fails, all of JAX's.

    Those are the user's, and one for each shape that an operation outside `jit` has met.
    """
    global _compilations
    if _compilations < _COMPILATIONS_PER_COUNT:
        return
    _compilations = 0
    for most, free in (0.6, drop_own_programs), (0.5, jax.clear_caches):
        if _share_of_maps() < most:
            return
        free()
        gc.collect()


def _share_of_maps() -> float:
    try:
        return _MAPS.read_bytes().count(b"\n") / int(_LIMIT.read_text())
    except OSError:  # Only Linux has this limit.
        return 0

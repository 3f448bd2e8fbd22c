"""Compiled programs, kept on disk between runs of the command. The library never does this."""

import contextlib
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

_MOST_BYTES, _MOST_FILES = 100 * 2**20, 1000
# The spellings that JAX takes.
_FALSE = "false", "f", "no", "n", "off", "0"
# JAX carries on after a fault in its cache, with one of these warnings.
_FAULTS = "Error reading persistent compilation cache", "Error writing persistent compilation cache"


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Switch on JAX's persistent cache, except where the environment has its own settings.

    Enter it before JAX is imported, which is when JAX reads them.
    """
    folder = None
    switched_off = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in _FALSE
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and not switched_off:
        folder = _private_folder()
    if folder is not None:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    # By default JAX keeps only what took a second to compile.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # With each program that it loads, XLA logs two tuning hints as features that the processor
    # lacks. The real features are part of an entry's key. A parent that imported JAX passes on a 1.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

    faults, show = [], warnings.showwarning

    def note(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message).startswith(_FAULTS):
            faults.append(str(message))
        else:
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "|".join(_FAULTS))
        warnings.showwarning = note
        try:
            yield
        finally:
            if folder is not None:
                # JAX never replaces a damaged entry, so the cache then starts again.
                damaged = any(fault.startswith(_FAULTS[0]) for fault in faults)
                _trim(folder, 0 if damaged else _MOST_FILES)


def _private_folder() -> Path | None:
    """The user's folder, unless others can write there: they could then run code as the user."""
    try:
        folder = platformdirs.user_cache_path("admjax", appauthor=False)
        if not folder.is_absolute():  # there is no home
            return None
        folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):
        return None
    shared = os.name == "posix" and (
        found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
    return None if shared else folder


def _trim(folder: Path, most_files: int) -> None:
    """Keep the newest entries that fit. JAX's own limit needs a lock file, and a package for it."""
    # Another run may be doing the same.
    with contextlib.suppress(OSError):
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        size = 0
        for rank, (found, path) in enumerate(sorted(entries, key=lambda it: -it[0].st_mtime)):
            size += found.st_size
            if rank >= most_files or size > _MOST_BYTES:
                path.unlink(missing_ok=True)

"""Whether this XLA runs the loops that `one_kernel.py` marks.

The attribute is not public, and XLA aborts on a kernel that it cannot make. So a release that is
newer than any that the test suite has met is first tried in a process of its own.
"""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
from jaxlib.version import __version__, __version_info__

from ..warn import warn

_NEWEST_TESTED = (0, 12, 2)
_MOST_SECONDS = 120
_TRIAL = f"""import sys
sys.path[:] = sys.argv[1:]
from {__package__} import kernel_sample, kernel_trial
kernel_trial._NEWEST_TESTED = kernel_trial.__version_info__
kernel_sample.compare()
"""


@functools.cache
def kernels_work() -> bool:
    """A trial takes a few seconds, so a pass is noted in JAX's persistent cache, if one is on."""
    if __version_info__ <= _NEWEST_TESTED:
        return True
    folder = jax.config.jax_compilation_cache_dir  # pyright: ignore[reportAttributeAccessIssue]
    note = Path(folder, f"admjax-kernels-work-{__version__}") if folder else None
    if note and os.path.exists(note):
        return True
    if fault := _fault():
        warn(
            f"admjax's fast path for small loops on a CPU failed its trial on jaxlib {__version__} "
            f"({fault}), so it is off. The answers are the same, but may take several times as "
            "long. Upgrade admjax."
        )
    elif note:
        with contextlib.suppress(OSError):
            note.touch()
    return not fault


def _fault() -> str | None:
    if not sys.executable or getattr(sys, "frozen", False):
        return "there is no Python to run it"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    try:
        done = subprocess.run(
            [sys.executable, "-c", _TRIAL, *map(str, sys.path)],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MOST_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    return f"exit status {done.returncode}" if done.returncode else None

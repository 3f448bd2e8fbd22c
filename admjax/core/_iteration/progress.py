"""One progress bar, on standard error, for every compiled loop."""

import functools
import threading
import time
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..._numerics.xla.callbacks import on_host
from ..._numerics.xla.interrupts import cleanups

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.5


class _Bar:
    """Appears only once a loop has run for a while, and leaves nothing behind."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.began: float | None = None
        self.display: Progress | None = None

    def update(self, label: str, fraction: ArrayLike) -> None:
        with self.lock:
            self.began = self.began or time.monotonic()
            if self.display is None:
                if time.monotonic() - self.began < _QUIET_SECONDS:
                    return
                self.display = _open_display(label)
            self.display.update(self.display.task_ids[0], completed=float(fraction))  # pyright: ignore[reportArgumentType]

    def close(self) -> None:
        with self.lock:
            if self.display is not None:
                self.display.stop()
            self.began = self.display = None


def _open_display(label: str) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    display.add_task(label, total=1)
    display.start()
    return display


_bar = _Bar()
cleanups.append(_bar.close)


def show_progress(label: str, before: ArrayLike, after: ArrayLike) -> None:
    """Move the bar from one fraction of the work to the next. The host hears once per 0.5%."""
    moved = jnp.floor(jnp.asarray(after) * 200) > jnp.floor(jnp.asarray(before) * 200)
    on_host(moved | (before == 0), functools.partial(_bar.update, label), after)


def close_progress(token: Array) -> None:
    """Remove the bar once `token`, any output of the loop, has been computed."""
    on_host(jnp.bool_(True), lambda _: _bar.close(), token)

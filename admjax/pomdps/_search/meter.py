"""Counting work, sharing it among the cores, and stopping it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from ...core._devices import usable_cores

# Smaller jobs would lose more to handing over Python's lock than another core gains.
_WORTH_SHARING = 1e5


class Stopped(Exception):
    """The time is up, or a stop was asked for."""


class Meter:
    """Work is counted in rough nanoseconds, so that no choice in a search depends on the clock."""

    def __init__(
        self, max_seconds: float | None = None, stop: threading.Event | None = None
    ) -> None:
        self.began, self.work = time.monotonic(), 0.0
        self.max_seconds = math.inf if max_seconds is None else max_seconds
        self.stop = stop or threading.Event()
        self._helpers = usable_cores() - 1
        # A thread starts only once there is a job for it, and is kept: a new one is slow to help.
        self._pool = ThreadPoolExecutor(max(self._helpers, 1))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def spend(self, nanoseconds: float) -> None:
        """Count some work, and raise `Stopped` if there should be no more."""
        self.work += nanoseconds
        if self.stop.is_set() or self.seconds > self.max_seconds:
            raise Stopped

    @contextlib.contextmanager
    def sharing(self) -> Iterator[Callable[..., None]]:
        """Gives `do(work, job, *arguments)`. Every job is done, on some core, when the block ends.

        A job writes only where no other does, and never calls the meter. So the results and the
        count are the same on any number of cores.
        """
        handed: dict[Future[None], Callable[[], None]] = {}

        def do(work: float, job: Callable[..., None], *arguments: Any) -> None:
            self.spend(work)
            for finished in [future for future in handed if future.done()]:
                del handed[finished]
                finished.result()
            # A second job waits for each thread, which would else idle while this one works.
            if work >= _WORTH_SHARING and len(handed) < 2 * self._helpers:
                handed[self._pool.submit(job, *arguments)] = partial(job, *arguments)
            else:
                job(*arguments)

        try:
            yield do
            for future, job in reversed(handed.items()):
                if future.cancel():
                    job()
        finally:
            wait(running := [future for future in handed if not future.cancel()])
        for future in running:
            future.result()

    def close(self) -> None:
        """End the threads."""
        self._pool.shutdown()

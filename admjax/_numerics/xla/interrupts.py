"""Ctrl-C for a compiled program: a flag in memory that the program reads while it runs.

Python handles a signal only between its own instructions, but it writes the signal's number to a
socket at once. A thread that waits there raises the flag. A CPU program shares the memory of its
inputs with the host, so it sees the change with no callback, which would slow each call and keep
the program out of JAX's persistent cache.
"""

import contextlib
import functools
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jaxtyping import Array, UInt8

# A loop reads a different byte on each trip, so that no compiler moves the read out of it.
FLAG_BYTES = 64
# XLA copies an input that is not aligned.
_ALIGNMENT = 64
# JAX logs the traceback of each callback that fails, as one may after Ctrl-C.
_LOGGERS = [logging.getLogger(f"jax._src.{name}") for name in ("callback", "debugging")]

Flag = UInt8[Array | np.ndarray, " byte"]
_Result = TypeVar("_Result")

# What to undo after Ctrl-C, because the program may not have reached its end.
cleanups: list[Callable[[], None]] = []


def can_interrupt() -> bool:
    """Only the main thread hears a signal."""
    return threading.current_thread() is threading.main_thread()


def interruptibly(run: Callable[[Flag], _Result]) -> _Result:
    """`run(flag)`, which must wait for its results. They are dropped if the flag was raised."""
    watcher = _watcher(os.getpid())
    try:
        result = watcher.watching(run)
        if watcher.flag[0]:  # Something has swallowed Python's own exception.
            raise KeyboardInterrupt
        return result
    except Exception as error:
        # A callback fails if the signal reaches it, and may if unfinished results do.
        if not watcher.flag[0] and "KeyboardInterrupt" not in str(error):
            raise
        watcher.retire()
        raise KeyboardInterrupt from None
    except BaseException:
        watcher.retire()
        raise


class _Watcher:
    """Serves until the first interrupt, so that a signal never stops a later call."""

    def __init__(self) -> None:
        room = np.zeros(FLAG_BYTES + _ALIGNMENT, np.uint8)
        self.flag, self.earlier = room[-room.ctypes.data % _ALIGNMENT :][:FLAG_BYTES], -1
        reader, self.writer = socket.socketpair()
        reader.setblocking(True)  # whatever the default timeout
        self.writer.setblocking(False)
        for logger in _LOGGERS:
            logger.addFilter(self._is_worth_logging)
        threading.Thread(target=self._listen, args=[reader], name="Ctrl-C", daemon=True).start()

    def watching(self, run: Callable[[Flag], _Result]) -> _Result:
        # A program's own handler may mean to carry on. If it raises, the flag goes up then.
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return run(self.flag)
        own, earlier = self.writer.fileno(), -1
        try:
            earlier = signal.set_wakeup_fd(own)
            self.earlier = self.earlier if earlier == own else earlier
            return run(self.flag)
        finally:
            signal.set_wakeup_fd(earlier)

    def retire(self) -> None:
        """Stop whatever reads the flag. It stays up, as that may take a moment."""
        self.flag[:] = 1
        _watcher.cache_clear()
        self.writer.close()
        for logger in _LOGGERS:
            logger.removeFilter(self._is_worth_logging)
        for cleanup in cleanups:
            cleanup()

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        return not (self.flag[0] or (record.exc_info or [None])[0] is KeyboardInterrupt)

    def _listen(self, reader: socket.socket) -> None:
        with reader:
            while numbers := reader.recv(64):
                if signal.SIGINT in numbers:
                    self.flag[:] = 1
                if self.earlier != -1:  # An event loop was waiting for these.
                    with contextlib.suppress(OSError):
                        os.write(self.earlier, numbers)


@functools.cache
def _watcher(process: int) -> _Watcher:
    """One for each process, since a fork keeps no threads."""
    return _Watcher()

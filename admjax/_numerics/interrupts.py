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

Flag = UInt8[Array, " byte"]
_Result = TypeVar("_Result")

# What to undo after Ctrl-C, because the program may not have reached its end.
cleanups: list[Callable[[], None]] = []


def can_interrupt() -> bool:
    """Only the main thread hears a signal."""
    return threading.current_thread() is threading.main_thread()


def interruptibly(run: Callable[[Flag], _Result]) -> _Result:
    """`run(flag)`, which must wait for its results. They are dropped if the flag was raised."""
    watcher = _watcher(os.getpid())
    while True:
        flag = watcher.flag
        try:
            result = watcher.watching(run, flag)
        except Exception as error:
            # A callback that the signal reached, or that met the unfinished results, has failed.
            if flag.raised or "KeyboardInterrupt" in str(error):
                watcher.replace_flag()
                raise KeyboardInterrupt from None
            raise
        except BaseException:  # The signal's handler raised while the program ran on.
            watcher.replace_flag()
            raise
        if not flag.raised:
            return result
        # Python raised nothing, so the signal was for an earlier call.
        watcher.replace_flag()


class _SharedFlag:
    def __init__(self) -> None:
        room = np.zeros(FLAG_BYTES + _ALIGNMENT, np.uint8)
        self.bytes = room[-room.ctypes.data % _ALIGNMENT :][:FLAG_BYTES]

    @property
    def raised(self) -> bool:
        return bool(self.bytes[0])


class _Watcher:
    def __init__(self) -> None:
        self.flag, self.earlier = _SharedFlag(), -1
        self.reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        # JAX logs the traceback of each callback that fails, as one may after Ctrl-C.
        for name in "jax._src.callback", "jax._src.debugging":
            logging.getLogger(name).addFilter(self._is_news)
        threading.Thread(target=self._listen, name="admjax Ctrl-C", daemon=True).start()

    def watching(self, run: Callable[[Flag], _Result], flag: _SharedFlag) -> _Result:
        # A program's own handler may mean to carry on. If it raises, the flag goes up then.
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return run(flag.bytes)  # pyright: ignore[reportArgumentType]
        own = self.writer.fileno()
        earlier = signal.set_wakeup_fd(own)
        try:
            self.earlier = self.earlier if earlier == own else earlier
            return run(flag.bytes)  # pyright: ignore[reportArgumentType]
        finally:
            signal.set_wakeup_fd(earlier)

    def replace_flag(self) -> None:
        """Stop whatever reads the present flag. It stays up, as that may take a moment."""
        self.flag.bytes[:] = 1
        self.flag = _SharedFlag()
        for cleanup in cleanups:
            cleanup()

    def _is_news(self, record: logging.LogRecord) -> bool:
        return not (self.flag.raised or (record.exc_info or [None])[0] is KeyboardInterrupt)

    def _listen(self) -> None:
        while numbers := self.reader.recv(64):
            if signal.SIGINT in numbers:
                self.flag.bytes[:] = 1
            if self.earlier != -1:  # An event loop was waiting for these.
                with contextlib.suppress(OSError):
                    os.write(self.earlier, numbers)


@functools.cache
def _watcher(process: int) -> _Watcher:
    """One for each process, since a fork keeps no threads."""
    return _Watcher()

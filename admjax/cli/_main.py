"""The process around a command: its errors, its interruption and its exit status."""

import contextlib
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from ._arguments import Command, Play, Run, UsageError, parse
from ._cache import compilation_cache
from ._interrupt import ask_to_stop
from ._terminal import in_flags, printable

_COLLECT_AFTER = 500_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `admjax` command, in float64. Ctrl-C ends the process.

    Args:
        argv: The arguments after the program's name; by default those of the process. The
            command then has the process to itself, and keeps compiled programs for its next run.

    Returns:
        The exit status: 0, or 1 for a failure, or 2 for a malformed command line.
    """
    if argv is not None:
        return _main(argv, cached=False)
    # Importing and tracing make many objects and little garbage, so collecting it is wasted time,
    # and most of all at exit.
    gc.set_threshold(_COLLECT_AFTER)
    try:
        return _main(sys.argv[1:], cached=True)
    finally:
        gc.freeze()


def _main(argv: Sequence[str], cached: bool) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Help has bullets and tables have ellipses, which not every encoding can write.
        sys.stdout.reconfigure(errors="replace")
    # JAX logs the traceback of an error that is raised on the device, which is reported below.
    logging.getLogger("jax._src.debugging").setLevel(logging.CRITICAL)
    try:
        command = parse(argv)
        # The processes of a cluster must all compile alike, which their own caches would upset.
        cached = cached and not isinstance(command, Run)
        with compilation_cache() if cached else contextlib.nullcontext(), _float64():
            status, output = _run(command)
        print(output, end="", flush=True)
        return status
    except SystemExit:  # help was printed
        return 0
    except BrokenPipeError:
        # The reader has what it wanted. Without this, Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        print(f"admjax: {printable(_one_line(error), sys.stderr.encoding)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _run(command: Command) -> tuple[int, str]:
    """The exit status, and the output that is still to be printed."""
    if isinstance(command, Play):
        from ._play import play

        return play(command), ""
    from ._commands import run

    # A compiled loop never sees a signal, so it runs on a thread while this one waits.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, command)
        while True:
            try:
                # An endless wait is deaf to it on Windows, and once Polars has been imported.
                if wait([running], timeout=0.1).done:
                    return running.result()
            except KeyboardInterrupt:
                if not ask_to_stop():
                    _die_of_interrupt()


def _die_of_interrupt() -> None:
    from rich.console import Console

    Console(stderr=True).show_cursor()  # the progress bar hides it
    # An orderly exit would wait for the loop.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _float64() -> Iterator[None]:
    import jax

    # `with jax.enable_x64()` would reach neither the command's thread nor host callbacks.
    before = jax.enable_x64.value
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def _one_line(error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    # As `message_of`, which cannot be imported if the error came from importing JAX.
    message = " ".join(str(error).rpartition("RuntimeError: ")[2].split())
    if isinstance(error, ValueError | TypeError | RuntimeError):
        return in_flags(message)
    return f"{type(error).__name__}: {message}".removesuffix(": ")

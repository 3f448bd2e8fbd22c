"""The loop that drives every iteration to convergence."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.control import select
from ..._numerics.xla.callbacks import ask_host
from .budget import Budget
from .progress import close_progress, show_progress
from .status import OUT_OF_ITERATIONS, OUT_OF_TIME, Status

_State = TypeVar("_State")

_NO_CAP = 2**31 - 1
_CLOCK_START = time.monotonic()


class Stats(NamedTuple):
    """The steps taken, and a row for each if the budget asked. The last row repeats to the end."""

    iterations: Int[Array, ""]
    trace: PyTree


class _Loop(NamedTuple):
    state: Any
    status: Status
    done: Int[Array, ""]
    trace: PyTree
    in_time: Bool[Array, ""] | None
    farthest: Float[Array, ""] | None


def iterate(
    step: Callable[[_State, Status, Int[Array, ""]], tuple[_State, Status]],
    state: _State,
    budget: Budget,
    *,
    status: Status | None = None,
    done: int = 0,
    check_every: int = 1,
    row: Callable[[_State], PyTree] | None = None,
    distance: Callable[[_State], Float[Array, ""]] | None = None,
) -> tuple[_State, Status, Stats]:
    """Repeat `step(state, status, iteration)` until the status has a code or the budget is spent.

    A spent budget gets a code of its own, so no cap is reached silently. The loop calls the host
    only for a clock or a progress bar, and so can otherwise compile into one kernel.

    Args:
        step: Gives the next state and status. Iterations count from 1.
        status: The first status. If it has a code, no step is taken.
        done: The iterations that `state` already counts as.
        check_every: The steps between tests of the loop. It changes only the speed.
        row: What the trace keeps of a state.
        distance: How many times larger the error is than it should end, for the progress bar.

    Example:
        >>> from .status import CONVERGED
        >>> def halve(x, status, iteration):
        ...     return x / 2, status.unless_decided(x < 1, CONVERGED)
        >>> x, status, stats = iterate(halve, 8.0, Budget(max_iterations=3))
        >>> float(x), bool(status.converged), int(stats.iterations)
        (1.0, False, 3)
    """
    limit = _NO_CAP if budget.max_iterations is None else budget.max_iterations
    first = _Loop(state, status or Status.start(), jnp.int32(done), None, None, None)
    deadline = None
    if budget.max_seconds is not None:
        deadline = clock(first.status.code) + budget.max_seconds
        first = first._replace(in_time=jnp.bool_(True))
    if budget.trace and row:
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (budget.trace, *x.shape)), row(state))
        first = first._replace(trace=rows)
    if budget.progress and distance:
        first = first._replace(farthest=jnp.ones_like(distance(state)))

    def proceed(loop: _Loop) -> Bool[Array, ""]:
        going = loop.status.running & (loop.done < limit)
        return going if loop.in_time is None else going & loop.in_time

    def advance(old: _Loop) -> _Loop:
        state, status = step(old.state, old.status, old.done + 1)
        new = old._replace(state=state, status=status, done=old.done + 1)
        if old.trace is not None and row:
            rows = jax.tree.map(lambda rows, x: rows.at[old.done].set(x), old.trace, row(new.state))
            new = new._replace(trace=rows)
        if deadline is not None:
            new = new._replace(in_time=clock(new.status.code + new.done) < deadline)
        if old.farthest is not None and distance:
            new = new._replace(farthest=_show(distance(old.state), distance(state), old.farthest))
        elif budget.progress:
            show_progress("solve", old.done / limit, new.done / limit)
        return new

    def block(loop: _Loop) -> _Loop:
        return lax.fori_loop(0, check_every, lambda _, x: select(proceed(x), advance(x), x), loop)

    in_blocks = check_every > 1 and deadline is None and not budget.progress
    last = lax.while_loop(proceed, block if in_blocks else advance, first)
    if budget.progress:
        close_progress(last.done)
    trace, status = last.trace, last.status
    if trace is not None:
        kept = jnp.clip(jnp.arange(budget.trace), 0, last.done - 1)
        trace = jax.tree.map(lambda rows: rows[kept], trace)
    if last.in_time is not None:
        status = status.unless_decided(~last.in_time, OUT_OF_TIME)
    return last.state, status.unless_decided(True, OUT_OF_ITERATIONS), Stats(last.done, trace)


def is_checkpoint(iteration: Int[Array, ""]) -> Bool[Array, ""]:
    """True at powers of two: how often a costly test can run without slowing an iteration."""
    return iteration & (iteration - 1) == 0


def clock(after: Array) -> Float[Array, ""]:
    """Seconds on the host's clock, read once `after` has been computed."""
    return ask_host(
        lambda after: np.full(np.shape(after), time.monotonic() - _CLOCK_START),
        np.zeros((), np.float32),
        after,
        vectorized=True,
    )


def _show(old: Array, new: Array, farthest: Array) -> Array:
    """Errors shrink geometrically, so the bar follows the logarithm of the distance."""
    before, after = (jnp.log(jnp.clip(distance, 1, 1e30)) for distance in (old, new))
    farthest = jnp.maximum(farthest, jnp.where(jnp.isfinite(new), after, 0))
    show_progress("solve", *(1 - jnp.minimum(x / farthest, 1) for x in (before, after)))
    return farthest

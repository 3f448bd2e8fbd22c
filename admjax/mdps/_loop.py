"""The loop that drives every iterative solver: its budget, clock, progress bar and trace."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..core._iteration import close_progress, show_progress
from ._kernels import Actions, Scalar, Table, Values
from ._process import States
from ._solution import Trace
from ._verdict import Code, Verdict

_CLOCK_START = time.monotonic()


class Settings(NamedTuple):
    """The options that the iterative solvers share. Numbers are arrays, so none recompiles."""

    tol: Scalar | None = None
    residual_tol: Scalar | None = None
    initial: Values | None = None
    initial_policy: Actions | None = None
    max_iterations: Int[Array, ""] | None = None
    max_seconds: Float[Array, ""] | None = None
    trace_rows: int = 0
    progress: bool = False


class Answer(NamedTuple):
    """What a solver finds. `stopped` marks where the policy has nothing left to earn."""

    U: Values
    Q: Table
    policy: Actions | Table
    stopped: States
    error_bound: Scalar
    residual: Scalar
    iterations: Int[Array, ""]
    verdict: Verdict
    trace: Trace | None


class _Iterate(Protocol):
    @property
    def verdict(self) -> Verdict: ...
    @property
    def row(self) -> Trace | None: ...
    @property
    def residual(self) -> Scalar: ...
    @property
    def distance(self) -> Scalar:
        """How many times larger the error is than it should end."""
        ...


_State = TypeVar("_State", bound=_Iterate)


def iterate(
    step: Callable[[_State, Int[Array, ""]], _State],
    first: _State,
    settings: Settings,
    *,
    counted: bool,
    default_iterations: int,
) -> tuple[_State, Verdict, Int[Array, ""], Trace | None]:
    """Apply `step(state, iteration)` until there is a verdict; `first` may be `counted` as one."""
    limit = default_iterations if settings.max_iterations is None else settings.max_iterations
    done, trace, deadline = jnp.int32(counted), None, None
    if settings.trace_rows:
        trace = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (settings.trace_rows, *x.shape)), first.row
        )
    if settings.max_seconds is not None:
        deadline = clock(first.distance) + settings.max_seconds

    def proceed(carry: Any) -> Array:
        state, done, _, in_time, _ = carry
        return state.verdict.running & (done < limit) & in_time

    def body(carry: Any) -> Any:
        old, done, trace, in_time, farthest = carry
        new = step(old, done + 1)
        if trace is not None:
            trace = jax.tree.map(lambda rows, row: rows.at[done].set(row), trace, new.row)
        if deadline is not None:
            in_time = clock(new.distance) < deadline
        if settings.progress:
            before, after = (jnp.log(jnp.clip(s.distance, 1, 1e30)) for s in (old, new))
            farthest = jnp.maximum(farthest, jnp.where(jnp.isfinite(new.distance), after, 0))
            show_progress("solve", *(1 - jnp.minimum(x / farthest, 1) for x in (before, after)))
        return new, done + 1, trace, in_time, farthest

    carry = first, done, trace, jnp.bool_(True), jnp.ones_like(first.distance)
    last, done, trace, in_time, _ = lax.while_loop(proceed, body, carry)
    if settings.progress:
        close_progress(done)
    if trace is not None:
        rows = jnp.clip(jnp.arange(settings.trace_rows), 0, done - 1)
        trace = jax.tree.map(lambda table: table[rows], trace)
    outcome = last.verdict.unless_decided(~in_time, Code.OUT_OF_TIME)
    outcome = outcome.unless_decided(True, Code.OUT_OF_ITERATIONS, number=last.residual)
    return last, outcome, done, trace


def is_checkpoint(iteration: Int[Array, ""]) -> Array:
    """True at powers of two: how often a costly test can run without slowing the solve."""
    return iteration & (iteration - 1) == 0


def clock(after: Array) -> Float[Array, ""]:
    """Seconds on the host's clock, read once `after` has been computed."""
    return jax.pure_callback(
        lambda after: np.full(np.shape(after), time.monotonic() - _CLOCK_START, np.float32),
        jax.ShapeDtypeStruct((), jnp.float32),
        after,
        vmap_method="expand_dims",
    )

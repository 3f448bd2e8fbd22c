"""Raising failures that only show on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.xla.boundary import note_failure
from ..._numerics.xla.callbacks import check, on_host
from ..._numerics.xla.members import Member
from ..._numerics.xla.mesh import on_each_device

# What is traced under `holding(function)` gives its messages to that function and does not raise.
holding = jax.make_user_context(None)


def raise_if(
    failed: Bool[Array, ""],
    describe: Callable[..., str],
    *details: Any,
    mesh: Mesh | None = None,
    gives_nan: bool = False,
) -> None:
    """Raise `RuntimeError(describe(*details))` if `failed`, also under `jit`, `vmap` and `grad`.

    In a batch of the caller's, the message begins with the index of a member that failed.
    What was computed on a `mesh` raises on all of its devices, so that none waits for another.
    An exported program cannot raise, and gives NaN for the results of the user's call, unless
    the failure `gives_nan` by itself.
    """
    hold = holding.value if is_traced(failed, details) else None

    def fail(member: Member, *details: Any) -> None:
        message = describe(*jax.tree.map(np.asarray, details))
        if index := tuple(map(int, member.indices)):
            message = f"In member {index[0] if len(index) == 1 else index} of the batch: {message}"
        if hold is None:
            raise RuntimeError(message)
        hold(message)

    is_open = is_traced(failed, details) and is_traced(stop_gradients((failed, details)))
    noted = gives_nan or (is_open and note_failure(failed))
    tell = on_host if hold else functools.partial(check, noted=noted)
    if mesh is not None and is_open:
        on_each_device(lambda own: tell(own[0], fail, Member(), *own[1]), mesh, (failed, details))
    else:
        tell(failed, fail, Member(), *details)


def message_of(error: BaseException) -> str:
    """What an error says. One raised on the device comes back wrapped in a traceback."""
    return str(error).rpartition("RuntimeError: ")[2].strip()

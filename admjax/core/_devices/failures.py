"""Errors on a mesh. A device or process that raised alone would leave the rest waiting for it."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree, UInt8

from ..._numerics.xla.callbacks import ask_host
from ..._numerics.xla.mesh import joined, split
from .._errors.raising import holding, message_of, raise_if

_MESSAGE_BYTES = 2048

_held: queue.SimpleQueue[str] = queue.SimpleQueue()


def with_errors_held(
    function: Callable[[Array], PyTree], members: Int[Array, " n"]
) -> tuple[PyTree, UInt8[Array, "1 byte"] | None]:
    """`function(members)` on one device, and the message that it would have raised, if it can."""
    function = jax.jit(function)
    with holding(_held.put):
        traced = function.trace(members)
        if not traced.jaxpr.effects:
            return function(members), None
        nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced.out_info)
        # A branch ends only when its callbacks have, so what depends on it comes after them.
        result, ended = lax.cond(
            members[0] >= 0, lambda: (function(members), True), lambda: (nothing, False)
        )
    return result, ask_host(_take_held, _as_row(""), ended)


def raise_held(messages: UInt8[Array, "device byte"] | None, mesh: Mesh) -> None:
    """Raise, on every device, the first message that `with_errors_held` gave."""
    if messages is not None:
        raise_if(messages.any(), _first, messages, mesh=mesh)


@contextlib.contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[None]:
    """If this block raises in one process, it raises in all."""
    if mesh is None or not mesh.is_multi_process:
        yield
        return
    try:
        yield
    except Exception as error:
        first_message(mesh, message_of(error) or type(error).__name__)
        raise
    if message := first_message(mesh, ""):
        raise RuntimeError(message)


def first_message(mesh: Mesh, own: str) -> str:
    """Every process offers a text, and all get the first that is not empty."""
    shape = mesh.size, _MESSAGE_BYTES
    rows = jax.make_array_from_callback(shape, split(mesh), lambda _: _as_row(own))
    return _first(joined(rows, mesh.size, mesh))


def _take_held(_: Any) -> np.ndarray:
    messages = []
    with contextlib.suppress(queue.Empty):
        while True:
            messages.append(_held.get_nowait())
    return _as_row(messages[0] if messages else "")


def _as_row(text: str) -> np.ndarray:
    padded = text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    return np.frombuffer(padded, np.uint8)[None]


def _first(rows: Any) -> str:
    texts = (bytes(row).rstrip(b"\0") for row in np.asarray(rows))
    return next(filter(None, texts), b"").decode(errors="ignore")

"""A NaN that a model leaves unused still spoils a gradient, so reverse mode reports it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.arrays import is_traced
from ...core._errors import raise_if

_trusted = contextvars.ContextVar("trusted", default=False)


@contextlib.contextmanager
def without_guard() -> Iterator[None]:
    """For rewards known to hide no NaN. The guard adds 50 microseconds to a compiled gradient."""
    token = _trusted.set(True)
    try:
        yield
    finally:
        _trusted.reset(token)


def guarded(rewards: Float[Array, "..."], unused: Any, place: Callable[..., str]) -> Array:
    """`rewards` as they are, but for an error if a gradient passes back through an unused NaN.

    The cotangent there is 0, but the formula that gave the NaN turns it into NaN, beyond our reach.
    Values and forward derivatives are right, since they drop the entry after the formula.
    """
    may_hide = not _trusted.get() and (is_traced(unused) or unused.any())
    if not may_hide or not jnp.issubdtype(rewards.dtype, jnp.floating):
        return rewards
    shape = rewards.shape

    def describe(index: np.ndarray) -> str:
        return (
            f"The reward at {place(*np.unravel_index(index, shape))} is NaN. It is never paid, as "
            "the mask makes the action unavailable or the state is terminal, but it would make the "
            "gradient NaN. Give the formula safe input there, as in "
            "jnp.sqrt(jnp.where(mask, x, 1)), or use jax.jacfwd."
        )

    @jax.custom_jvp
    def identity(rewards: Array, unused: Any) -> Array:
        return rewards

    @identity.defjvp
    def _(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
        hidden = (jnp.isnan(lax.stop_gradient(primals[0])) & primals[1]).ravel()
        if not is_traced(hidden) and not hidden.any():
            return primals[0], tangents[0]
        failed, index = hidden.any(), hidden.argmax()

        def backward(_: Any, cotangent: Array) -> Array:
            raise_if(failed, describe, index, gives_nan=True)
            return cotangent

        # This is the one public linear map whose transpose can be given, under `vmap` too.
        return primals[0], lax.custom_linear_solve(
            lambda x: x, tangents[0], lambda _, x: x, backward
        )

    return identity(rewards, unused)

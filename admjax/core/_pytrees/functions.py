"""Users' functions as parts of a model."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from ..._numerics.arrays import floats_as_arrays
from ..._numerics.xla.captures import holds_bare_function
from .stored import stored_as


@stored_as("core.BareFunction")
class BareFunction(eqx.Module):
    """A bare function as a pytree with no leaves, so that its model passes through `jax.jit`."""

    function: Callable[..., Any] = eqx.field(static=True)

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        return self.function(*positional, **keywords)


def as_function(name: str, given: Any) -> Any:
    """A function as a pytree, whose numbers are arrays."""
    if not callable(given):
        raise TypeError(f"{name} must be a function, not {type(given).__name__}.")
    if isinstance(given, jax.tree_util.Partial | eqx.Partial):
        return floats_as_arrays(given)
    if isinstance(given, eqx.Module):
        return given
    if not holds_bare_function(given):
        return jax.tree_util.Partial(given)
    # With a new identity, the user's own `jit` traces each new model too.
    return BareFunction(functools.partial(given))

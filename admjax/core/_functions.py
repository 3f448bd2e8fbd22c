"""Users' functions as parts of a model."""

import functools
from typing import Any

import equinox as eqx
import jax

from .._numerics.arrays import floats_as_arrays


def as_function(name: str, given: Any) -> Any:
    """A function as a pytree, whose numbers are arrays."""
    if not callable(given):
        raise TypeError(f"{name} must be a function, not {type(given).__name__}.")
    if isinstance(given, jax.tree_util.Partial | eqx.Partial):
        return floats_as_arrays(given)
    # A new identity has each model trace a bare function anew, so that it never goes stale.
    return (
        given if isinstance(given, eqx.Module) else jax.tree_util.Partial(functools.partial(given))
    )

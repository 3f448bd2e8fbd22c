"""How much rounding may change a backup, and rounding to a chosen side."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from .._numerics.arrays import unit_roundoff
from .._numerics.xla.programs import jit
from ..models import DiscreteMDP, DiscretePOMDP

# A change of so many roundings may be rounding alone.
NOISE = 4
# A bound does not count as converged if rounding may take more than this share of a value.
COARSE_SHARE = 2e-2


def rounded(values: Any, dtype: Any, side: int) -> np.ndarray:
    """The nearest numbers of `dtype` above `values` if `side` is 1, or below if -1."""
    values = np.asarray(values)
    with np.errstate(over="ignore"):
        near = values.astype(dtype)
    beyond = np.nextafter(near, near.dtype.type(side * np.inf))
    return np.where(near < values if side > 0 else near > values, beyond, near)


def noise(values: Array) -> Array:
    """For each value, a change so small that it may be rounding alone."""
    return NOISE * unit_roundoff(values.dtype) * lax.stop_gradient(abs(values))


def with_sizes(sweep: Callable[..., Array], inputs: PyTree, values: Array) -> tuple[Array, Array]:
    """One sweep, and for each new value the total size of the terms that it adds up."""
    new, ahead = jax.linearize(functools.partial(sweep, inputs), values)
    later, sizes = jax.vmap(ahead)(jnp.stack([values, abs(values)]))
    return new, abs(new - later) + sizes


def roundings(pomdp: DiscretePOMDP) -> Float[Array, ""]:
    """How many there are in one backup. Adding a zero makes none."""
    mdp = pomdp.mdp
    if isinstance(mdp, DiscreteMDP):
        successors = (mdp.T != 0).sum(-1).max()
    else:
        successors = mdp.probs.shape[-1] + (mdp.overflow.width if mdp.overflow else 0)
    return (successors + (pomdp.O != 0).sum(-1).max() + 4).astype(pomdp.gamma.dtype)


@jit
def rounding_share(pomdp: DiscretePOMDP) -> Float[Array, ""]:
    """The share of a value that the rounding of all sweeps may add up to."""
    return (roundings(pomdp) + 2 * NOISE) * unit_roundoff(pomdp.gamma.dtype) / (1 - pomdp.gamma)


def is_fine(pomdp: DiscretePOMDP) -> Bool[Array, ""]:
    """Whether the model's type is precise enough for sweeps at its discount."""
    return rounding_share(pomdp) <= COARSE_SHARE

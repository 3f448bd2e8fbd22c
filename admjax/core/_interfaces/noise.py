"""Declared noise, and the one way to draw it."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.random.sampling import WIDE
from ..._numerics.random.threefry import Words, key_words, threefry, to_key, to_normal, to_uniform
from .._errors.arguments import as_count
from .._pytrees.module import Module
from .._pytrees.stored import stored_as


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    if any(isinstance(size, float) for size in sizes):
        raise ValueError(f"Noise takes only a shape, not {shape}. Scale it in transition.")
    return tuple(as_count("A size", size, least=0) for size in sizes)


class _Noise(Module):
    shape: tuple[int, ...] = eqx.field(static=True, default=(), converter=_as_shape)


class Uniform(_Noise):
    """Declares independent numbers on [0, 1), in an array of the given shape."""


class Normal(_Noise):
    """Declares independent standard normal numbers, in an array of the given shape."""


@stored_as("core.Key")
class Key(_Noise):
    """Declares a JAX key, for a method that draws for itself."""


def choice_noise(count: int, *shape: int) -> Uniform:
    """What `sampling` needs to choose among `count`, once for each entry of `shape`."""
    return Uniform((*shape, 2) if count > WIDE else shape)


def declared_parts(declaration: PyTree) -> tuple[list[_Noise], Any]:
    leaves, structure = jax.tree.flatten(declaration, lambda node: isinstance(node, _Noise))
    for leaf in leaves:
        if not isinstance(leaf, _Noise):
            raise TypeError(
                f"Noise is declared with Uniform(shape) and Normal(shape), not {leaf!r}."
            )
    return leaves, structure


def noise_size(declaration: PyTree) -> int:
    """How many numbers one draw holds."""
    return sum(math.prod(leaf.shape) for leaf in declared_parts(declaration)[0])


def draw(declaration: PyTree, key: Words, time: Int[ArrayLike, ""], dtype: Any) -> PyTree:
    """Fill a declaration with the numbers at `time` in the stream of `key`.

    Each number is addressed by its time and position, so it does not depend on how draws are
    batched, and the compiler drops whatever is not used.
    """
    leaves, structure = declared_parts(declaration)
    drawn, used = [], 0
    for leaf in leaves:
        count = math.prod(leaf.shape)
        position = jnp.arange(used, used + count, dtype=jnp.uint32).reshape(leaf.shape)
        words = threefry(key, (jnp.asarray(time, jnp.uint32), position))
        if isinstance(leaf, Key):
            drawn.append(to_key(words))
        else:
            drawn.append((to_normal if isinstance(leaf, Normal) else to_uniform)(words, dtype))
        used += count
    return jax.tree.unflatten(structure, drawn)


def from_key(declaration: PyTree, key: PRNGKeyArray, dtype: Any = None) -> PyTree:
    """The declared noise of one call. In a loop it is much quicker than `jax.random`."""
    return draw(declaration, key_words(key), 0, float_dtype() if dtype is None else dtype)

"""A small neural network on a space, and what counts as a module's parameters."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.xla.primitives import layer_product
from .._errors.arguments import as_count
from .spaces import Box, Discrete, Space

_Module = TypeVar("_Module")


class Network(eqx.Module):
    """A perceptron from a member of `space` to a vector of `outputs` numbers.

    A `Discrete` input picks a row of the first weights, as a one-hot vector would. A `Box` is
    flattened, and scaled to [-1, 1] where it has both bounds.

    Args:
        space: Where the input comes from.
        outputs: The length of the result.
        hidden: The width of each hidden layer. With none, the network is linear.
        key: Draws the first weights.
        activation: The function after each hidden layer.
        output_scale: Multiplies the last layer's first weights.

    Example:
        >>> import jax, admjax as adm
        >>> adm.Network(adm.Box(0.0, 9.0, (3,)), 2, key=jax.random.key(0))([1, 2, 3]).shape
        (2,)
    """

    weights: tuple[Float[Array, "before after"], ...]
    biases: tuple[Float[Array, " after"], ...]
    space: Space
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        space: Space,
        outputs: int,
        *,
        hidden: Sequence[int] = (64, 64),
        key: PRNGKeyArray,
        activation: Callable[[Array], Array] = jnp.tanh,
        output_scale: float = 1.0,
    ) -> None:
        if not isinstance(space, Discrete | Box):
            raise TypeError(f"A Network needs a Discrete or Box space, not {type(space).__name__}.")
        if isinstance(hidden, int):
            raise TypeError(f"hidden has a width for each layer, such as ({hidden},).")
        discrete = isinstance(space, Discrete)
        sizes = [space.n if discrete else math.prod(space.shape)]
        sizes += [*(as_count("A hidden width", width) for width in hidden)]
        sizes += [as_count("outputs", outputs)]
        shapes = list(itertools.pairwise(sizes))
        scales = [before**-0.5 for before, _ in shapes]
        scales[0] = 1.0 if discrete else scales[0]
        scales[-1] *= output_scale
        dtype = float_dtype() if discrete else space.low.dtype
        # One draw for all layers compiles several times faster than one for each.
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        draws = jnp.split(jax.random.normal(key, (ends[-1],), dtype), ends[:-1])
        self.weights = tuple(
            scale * draw.reshape(shape)
            for scale, draw, shape in zip(scales, draws, shapes, strict=True)
        )
        self.biases = tuple(jnp.zeros(after, dtype) for _, after in shapes)
        self.space, self.activation = space, activation

    def __call__(self, member: Any) -> Float[Array, " outputs"]:
        first, member = self.weights[0], jnp.asarray(member)
        if member.shape != self.space.shape:
            raise ValueError(f"The input must have shape {self.space.shape}, not {member.shape}.")
        if isinstance(self.space, Discrete):
            layer = first.at[member].get(mode="fill", wrap_negative_indices=False)
        else:
            layer = layer_product(scaled(self.space, member).astype(first.dtype), first)
        layer += self.biases[0]
        for weights, biases in zip(self.weights[1:], self.biases[1:], strict=True):
            layer = layer_product(self.activation(layer), weights) + biases
        return layer


def centre_and_radius(box: Box) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The middle and half the width of a box; 0 and 1 along an axis that lacks a bound."""
    low, high = lax.stop_gradient((box.low, box.high))
    # Some libraries write "no bound" as the largest float.
    bounded = (jnp.maximum(abs(low), abs(high)) < 1e30) & (low < high)
    return jnp.where(bounded, (low + high) / 2, 0), jnp.where(bounded, (high - low) / 2, 1)


def scaled(box: Box, member: Float[Array, "*shape"]) -> Float[Array, " n"]:
    """A member as a vector, in [-1, 1] along each axis that has both bounds."""
    centre, radius = centre_and_radius(box)
    return ((member - centre) / radius).ravel()


def split_parameters(module: _Module) -> tuple[_Module, Callable[[PyTree], _Module]]:
    """A module's floating arrays, but for the bounds of spaces, and the way to put others in."""

    def is_box(node: Any) -> bool:
        return isinstance(node, Box)

    trained = jax.tree.map(
        lambda node: not is_box(node) and eqx.is_inexact_array(node), module, is_leaf=is_box
    )
    parameters, rest = eqx.partition(module, trained)
    return parameters, lambda new: eqx.combine(new, rest)

"""One step of any optax optimiser."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

Loss = Callable[[PyTree], Float[Array, ""]]


def descend(
    optimizer: optax.GradientTransformation,
    parameters: PyTree,
    state: optax.OptState,
    value: Float[Array, ""],
    gradient: PyTree,
    loss: Loss | None,
    direction: PyTree = None,
) -> tuple[PyTree, optax.OptState]:
    """The new parameters and state, in their old types.

    Args:
        value, gradient: Those of `loss` at `parameters`.
        loss: `None` if `gradient` is only a direction, and of no function that can be evaluated.
        direction: What to step against, if not `gradient` itself.
    """

    def unknown(parameters: PyTree) -> Any:
        raise TypeError(
            "This optimizer evaluates the loss itself, as a line search does, but this method has "
            "only a direction to give it. Use one such as optax.adam(1e-2) or "
            "optax.lbfgs(1e-2, linesearch=None)."
        )

    function = unknown if loss is None else loss
    # Line searches, some schedules and second-order rules each want some of these. A line search
    # refuses those that it does not know, unless `value_fn` names them.
    extras = {
        "value": value,
        "grad": gradient,
        "value_fn": lambda parameters, obj_fn=None, grad_fn=None: function(parameters),
        "obj_fn": function,
        "grad_fn": lambda parameters, _: jax.grad(function)(parameters),
    }
    update = optax.with_extra_args_support(optimizer).update
    takes = inspect.signature(update).parameters
    if all(each.kind != each.VAR_KEYWORD for each in takes.values()):  # against optax's own rule
        extras = {name: extras[name] for name in extras.keys() & takes.keys()}
    step, new = update(gradient if direction is None else direction, state, parameters, **extras)
    new = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.asarray(old).dtype), new, state)
    return optax.apply_updates(parameters, step), new

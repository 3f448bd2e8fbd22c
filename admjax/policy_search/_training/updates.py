"""Ways to step along a gradient (book, sections 12.1 and 12.2).

Each is an optax transformation, so like any other it steps against the gradient that it is given.
Its numbers are array leaves: a new one compiles nothing, and `vmap` reaches them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._numerics.control import scan_modules
from ..._numerics.optimizers import descend
from ...core._errors import as_real
from ...core._interfaces import split_parameters
from ...core._iteration import close_progress, show_progress

Optimizer = optax.GradientTransformation
_Module = TypeVar("_Module")
_Objective = Callable[[_Module], Float[Array, ""]]


@jax.tree_util.register_static
class Rates(NamedTuple):
    """Adam's default rates for a network: for its weights, and for a Gaussian's `log_sd`.

    With `settling`, both are divided by `1 + step / settling`.
    """

    weights: float
    spread: float
    settling: int | None = None


# A Gaussian's spread, a table and a linear map have to move much further than a network's weights.
_DEEP_RATES, _SHALLOW_RATE = Rates(2e-3, 1e-2), 3e-2
# Adam's usual 1e-8 would swamp the gradient of small rewards. This is where its squares underflow.
_ADAM_FLOOR = 1e-18


def plain_step(learning_rate: ArrayLike) -> Optimizer:
    """A step of `learning_rate` times the gradient."""
    return traceable(optax.sgd, as_real("learning_rate", learning_rate, least=0))


def scaled_step(learning_rate: ArrayLike, *, max_norm: ArrayLike = 1.0) -> Optimizer:
    """A plain step, with the gradient first scaled down to a norm of at most `max_norm`."""
    rate = as_real("learning_rate", learning_rate, least=0)
    return traceable(_scaled, rate, as_real("max_norm", max_norm, above=0))


def clipped_step(learning_rate: ArrayLike, *, limit: ArrayLike = 1.0) -> Optimizer:
    """A plain step, with each part of the gradient first clipped to `[-limit, limit]`."""
    rate = as_real("learning_rate", learning_rate, least=0)
    return traceable(_clipped, rate, as_real("limit", limit, above=0))


def restricted_step(epsilon: ArrayLike) -> Optimizer:
    """The best step with `|step|**2 / 2 <= epsilon`: one of length `sqrt(2 epsilon)`.

    Example:
        >>> import jax.numpy as jnp, admjax as adm
        >>> rule, loss_gradient = adm.policy_search.restricted_step(0.1), -jnp.array([2.0, 1.0])
        >>> step, _ = rule.update(loss_gradient, rule.init(loss_gradient))
        >>> [round(part, 6) for part in step.tolist()]
        [0.4, 0.2]
    """
    return traceable(_restricted, as_real("epsilon", epsilon, least=0))


def chosen_optimizer(
    optimizer: Optimizer | None,
    learning_rate: ArrayLike | None,
    *,
    prefix: str = "",
    default: Callable[[Any], Optimizer] | None = None,
    default_rate: float | None = None,
    rates: Rates = _DEEP_RATES,
) -> Optimizer:
    """The user's optimiser, or else `default` at their rate. That is Adam unless given."""
    if optimizer is None:
        rate = default_rate if learning_rate is None else learning_rate
        rate = None if rate is None else as_real(f"{prefix}learning_rate", rate, least=0)
        return traceable(adam, rate, rates) if default is None else default(rate)
    if learning_rate is not None:
        raise ValueError(f"Give {prefix}learning_rate or {prefix}optimizer, not both.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"{prefix}optimizer must be an optax optimiser such as optax.adam(1e-3), "
            f"not {optimizer!r}."
        )
    return optimizer


def first_state(optimizer: Optimizer, module: PyTree) -> optax.OptState:
    """The optimiser's state before any step on the module's parameters."""
    return optimizer.init(split_parameters(module)[0])


def ascend(
    optimizer: Optimizer, module: _Module, state: optax.OptState, objective: _Objective[_Module]
) -> tuple[_Module, optax.OptState]:
    """The module and the optimiser's state, after one step up the gradient of `objective`."""
    return follow(optimizer, module, state, *value_and_gradient(objective, module), objective)


def ascend_in_turn(
    optimizer: Optimizer,
    module: _Module,
    state: optax.OptState,
    objective: Callable[[_Module, Array], Float[Array, ""]],
    inputs: Array,
    progress: bool = False,
) -> tuple[_Module, optax.OptState, Float[Array, " update"]]:
    """One step up `objective(module, each)` for each input. Returns its value before each, too."""

    def step(old: tuple[_Module, PyTree], item: tuple[Array, Array]) -> tuple[Any, Array]:
        def own(module: _Module) -> Float[Array, ""]:
            return objective(module, item[0])

        value, gradient = value_and_gradient(own, old[0])
        if progress:
            show_progress("fit", item[1] / len(inputs), (item[1] + 1) / len(inputs))
        return follow(optimizer, *old, value, gradient, own), value

    (module, state), values = scan_modules(step, (module, state), (inputs, jnp.arange(len(inputs))))
    if progress:
        close_progress(values[-1])
    return module, state, values


def value_and_gradient(objective: _Objective[_Module], module: _Module) -> tuple[Array, PyTree]:
    """The gradient is in the module's parameters alone."""
    parameters, rebuild = split_parameters(module)
    return jax.value_and_grad(lambda it: objective(rebuild(it)))(parameters)


def follow(
    optimizer: Optimizer,
    module: _Module,
    state: optax.OptState,
    value: Float[Array, ""],
    gradient: PyTree,
    objective: _Objective[_Module] | None = None,
) -> tuple[_Module, optax.OptState]:
    """`ascend`, where the objective's value and an uphill direction are known."""
    parameters: PyTree
    parameters, rebuild = split_parameters(module)
    downhill = jax.tree.map(jnp.negative, gradient)
    loss = None if objective is None else lambda parameters: -objective(rebuild(parameters))
    parameters, state = descend(optimizer, parameters, state, -value, downhill, loss)
    return rebuild(parameters), state


def traceable(build: Callable[..., Optimizer], *numbers: PyTree) -> Optimizer:
    """The optimiser `build(*numbers)`, as a pytree whose leaves are those numbers."""
    builder = Partial(build, *numbers)
    return Optimizer(Partial(_init, builder), Partial(_update, builder))


def _init(builder: Callable[[], Optimizer], parameters: PyTree) -> optax.OptState:
    return builder().init(parameters)


def _update(
    builder: Callable[[], Optimizer], gradient: PyTree, state: PyTree, params: PyTree = None
) -> tuple[PyTree, optax.OptState]:
    return builder().update(gradient, state, params)


def _scaled(rate: Array, max_norm: Array) -> Optimizer:
    def scale(gradient: PyTree, _: PyTree) -> PyTree:
        return optax.tree.scale(-rate / jnp.maximum(_norm(gradient) / max_norm, 1), gradient)

    return optax.stateless(scale)


def _clipped(rate: Array, limit: Array) -> Optimizer:
    return optax.chain(optax.clip(limit), optax.sgd(rate))


def _restricted(epsilon: Array) -> Optimizer:
    def scale(gradient: PyTree, _: PyTree) -> PyTree:
        norm = _norm(gradient)
        return optax.tree.scale(-jnp.sqrt(2 * epsilon) / jnp.where(norm > 0, norm, 1), gradient)

    return optax.stateless(scale)


def adam(rate: Array | None, deep_rates: Rates = _DEEP_RATES) -> Optimizer:
    """Adam at this rate, or at the default for each parameter."""

    def scale(step: PyTree, _: PyTree) -> PyTree:
        if rate is not None:
            return optax.tree.scale(-rate, step)
        deep = sum(leaf.ndim > 1 for leaf in jax.tree.leaves(step)) > 1

        def by_default(path: tuple[Any, ...], leaf: Array) -> Array:
            spread = bool(path) and getattr(path[-1], "name", None) == "log_sd"
            deep_rate = deep_rates.spread if spread else deep_rates.weights
            return -(deep_rate if deep else _SHALLOW_RATE) * leaf

        return jax.tree.map_with_path(by_default, step)

    # On one flat vector, Adam is three kernels and not three for each array.
    rules = [optax.flatten(optax.scale_by_adam(eps=_ADAM_FLOOR)), optax.stateless(scale)]
    if rate is None and (settling := deep_rates.settling):
        rules.append(optax.scale_by_schedule(lambda step: 1 / (1 + step / settling)))
    return optax.chain(*rules)


def _norm(gradient: PyTree) -> Float[Array, ""]:
    """The Euclidean norm, also of a gradient whose squares would overflow."""
    largest = jax.lax.stop_gradient(optax.tree.norm(gradient, "inf"))
    unit = jnp.where(largest > 0, largest, 1)
    return unit * optax.tree.norm(jax.tree.map(lambda leaf: leaf / unit, gradient))

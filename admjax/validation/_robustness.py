"""What happens when the model is wrong (book, section 14.3)."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from .._numerics.arrays import array_module, floats_as_arrays
from ..core import Agent, FiniteProblem, Problem, batch
from ..core._errors import message_of
from ..core._interfaces import Policy, as_agent, require_problem
from ..core._pytrees import BareFunction
from ..mdps import Options, Solution, policy_evaluation
from ..mdps._backups import ExpectedBackup, RobustBackup
from ..mdps._methods import ValueIteration, unless_horizon
from ..mdps._model import Stack
from ..mdps._solve import checked, horizon_of, run
from ..models._mdp import is_stored
from ..models._time import stacked
from ._metrics import Measured
from ._monte_carlo import Estimate, as_confidence, monte_carlo

# A model of more numbers takes longer to solve than to compile, and is not worth a copy.
_LARGEST_STACKED = 2**22


def evaluate_variants(
    models: Iterable[Problem],
    policy: Policy,
    *,
    key: PRNGKeyArray | None = None,
    episodes: int = 1000,
    steps: int | None = None,
    confidence: ArrayLike = 0.95,
) -> Estimate:
    """One policy's value on each of several models, along a first axis (book, section 14.3).

    Models that differ only in their numbers are evaluated in one batched call, and others in turn.

    Args:
        models: Any problems, such as `with_metric` makes.
        policy: As for `evaluate` or, with a `key`, `rollout`.
        key: Without it the values are exact, and `interval` is their certified range. With it
            they come from `monte_carlo`, and every model meets the same noise.
        episodes, steps, confidence: As for `monte_carlo`.

    Example:
        >>> import admjax as adm
        >>> drones = [adm.problems.delivery_drone(gamma) for gamma in (0.5, 0.9)]
        >>> [round(float(v), 1) for v in adm.validation.evaluate_variants(drones, [0, 1]).value]
        [16.4, 69.5]
    """
    models, agent = _as_models(models, Problem), as_agent(policy)
    if key is None and not all(isinstance(model, FiniteProblem) for model in models):
        raise ValueError("Only a FiniteProblem has exact values. Pass key= to sample episodes.")
    if key is None and steps is not None:
        raise ValueError("steps= caps sampled episodes, so it needs key=.")
    models = [_sharing_metrics(model, models[0]) for model in models]
    shared = agent, key, as_confidence(confidence), (episodes, steps)
    if len({_signature(model) for model in models}) > 1:
        return _stacked([_estimate_of(index, model, shared) for index, model in enumerate(models)])
    return batch(_estimate, (0, None, None, None, None))(_stacked(models), *shared)


def robust_dynamic_programming(
    models: Iterable[FiniteProblem], *, horizon: int | None = None, **options: Unpack[Options]
) -> Solution:
    """The best policy against the worst of several models at every step (book, section 14.3).

    It solves `U = max_a min_i (R_i + gamma T_i U)`, by backward induction or value iteration. On
    each model the policy earns at least `U`. The values are differentiable in the models. At
    `gamma=1` with no horizon, `error_bound` is infinite and `tol` bounds the residual.

    Args:
        models: They share their states, actions, `gamma`, horizon, terminal states and masks.
            `.value` is at the first one's start.
        horizon: The number of steps; by default the models' own, or unlimited.
        options: See `admjax.mdps.Options`.

    Example:
        >>> import admjax as adm
        >>> trails = [adm.problems.mountain_trail(p_up=p) for p in (0.35, 0.03)]
        >>> int(adm.validation.robust_dynamic_programming(trails).policy[0])  # rest, not climb
        0
    """
    first, *others = _as_models(models, FiniteProblem)
    for index, model in enumerate(others, 1):
        sizes = [(m.n_states, m.n_actions, horizon_of(m, horizon)) for m in (first, model)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"Model 0 has the states, actions and horizon {sizes[0]}, but model {index} has "
                f"{sizes[1]}."
            )
    solver = unless_horizon(ValueIteration(), first, horizon)
    backup = RobustBackup() if others else ExpectedBackup()
    others = _in_stacks(others) if options.get("mesh") is None else others
    return run(first, solver, backup, alternative_models=tuple(others), **checked(options))


def _in_stacks(models: list[Any]) -> Iterator[Any]:
    """The models in order, with neighbours of one kind in a `Stack`, which compiles as one does."""

    def kind(model: Any) -> Any:
        if sum(map(np.size, jax.tree.leaves(model))) > _LARGEST_STACKED:
            return object()
        # Tables can be padded to one shape. Other problems must have it already.
        return "tables" if is_stored(model) and not model._has_final_reward() else _signature(model)

    for key, group in itertools.groupby(models, kind):
        if len(alike := list(group)) == 1:
            yield alike[0]
        else:
            yield Stack(stacked(alike, None) if key == "tables" else _stacked(alike))


def _as_models(models: Any, kind: type[Problem]) -> list[Any]:
    if not isinstance(models, Iterable):
        raise TypeError(f"models must be a list of problems, not {type(models).__name__}.")
    models = list(models)
    if not models:
        raise ValueError("models is empty.")
    for model in models:
        require_problem(model, kind)
    return floats_as_arrays(models)


def _estimate(
    model: Any, agent: Agent, key: Array | None, confidence: Array, sizes: tuple[int, int | None]
) -> Estimate:
    if key is not None:
        episodes, steps = sizes
        return monte_carlo(
            model, agent, key=key, episodes=episodes, steps=steps, confidence=confidence
        )
    exact = policy_evaluation(model, agent)
    zero, margin = jnp.zeros_like(exact.value), exact.error_bound
    return Estimate(exact.value, zero, exact.value + jnp.stack([-margin, margin]), zero)


def _estimate_of(index: int, model: Any, shared: tuple[Any, ...]) -> Estimate:
    """As `_estimate`, for a model that could not join a batch. Its error names it all the same."""
    try:
        return _estimate(model, *shared)
    except (RuntimeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else RuntimeError
        raise kind(f"In model {index}: {message_of(error)}") from error


def _sharing_metrics(model: Any, first: Any) -> Any:
    """Each model wraps a bare metric anew, which would keep the two out of one batch."""
    if not (isinstance(model, Measured) and isinstance(first, Measured)):
        return model

    def bare(metric: Any) -> Any:
        return getattr(metric.function, "func", None) if isinstance(metric, BareFunction) else None

    same = {}
    for name in ("step_metric", "final_metric"):
        own, shared = getattr(model, name), getattr(first, name)
        if bare(own) is not None and bare(own) is bare(shared):
            same[name] = shared
    return dataclasses.replace(model, **same)


def _signature(model: Problem) -> Any:
    leaves, structure = jax.tree.flatten(model)
    return structure, tuple((x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves)


def _stacked(trees: list[PyTree]) -> PyTree:
    def stack(*leaves: Any) -> Any:
        if not eqx.is_array(leaves[0]):
            return leaves[0]
        return jax.device_put(array_module(leaves).stack(leaves))

    return jax.tree.map(stack, *trees)

"""The reward under which a noisily rational expert is likeliest (book, section 18.5)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._numerics.arrays import dot, float_dtype, floats_as_arrays, is_traced, to_device
from .._numerics.xla.programs import filter_jit
from .._numerics.xla.tracing import under_jit
from ..core import FiniteProblem
from ..core._errors import as_count, raise_if
from ..core._interfaces import settled_outcomes, split_parameters
from ..mdps import soft_value_iteration
from ..mdps._solve import horizon_of
from ..models._checks import Table, as_array
from ..models._mdp import state_flags
from ..policy_search._training import (
    Optimizer,
    adam,
    ascend_in_turn,
    chosen_optimizer,
    first_state,
    traceable,
)
from ..rl._analysis import Logs
from ._demonstrations import Demonstrations, require_visible
from ._inverse import Counts, Features, as_features, paying, read_expert, stored, within_reach
from ._result import History, Imitation


def maximum_entropy_irl(
    mdp: FiniteProblem | Callable[[PyTree], FiniteProblem],
    demonstrations: Logs | Counts,
    *,
    features: Table | None = None,
    reward: Any = None,
    parameters: PyTree = None,
    horizon: int | None = None,
    iterations: int = 500,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    progress: bool = False,
) -> Imitation:
    """Ascend `sum_t gamma**t log policy(a_t | s_t)`, where the policy is soft-optimal (18.5).

    The gradient is that of `mdps.soft_value_iteration`. For a linear reward its expectation is the
    expert's feature counts less the policy's. In this form it stays unbiased when demonstrations
    are cut short or start anywhere. `.policy` is the soft policy of the fitted reward.

    Args:
        mdp: A finite problem, or a function that builds one from `parameters`.
        demonstrations: As in `behavioral_cloning`, or the expert's `occupancy[s, a]`.
        features: By `[s, a, f]` or `[s, f]`.
        reward: The first weights of the features, by default 0. Or any module, which takes a vector
            of features or, without them, `(state, action)`. With neither this nor `features`, the
            problem's own rewards are used.
        parameters: The first parameters of the model. They are not constrained, so map them into
            range in `mdp`. The likelihood of the demonstrated transitions then counts too.
        horizon: The number of steps that the expert plans for; by default the problem's own.
        iterations: The number of gradient steps.
        learning_rate: Adam's rate: by default 2e-3 for a network, and else 3e-2. The default
            for a feature's weight is divided by that feature's largest size.
        optimizer: Any optax optimiser, in place of Adam.
        progress: Whether to show a progress bar.

    Example:
        >>> import admjax as adm
        >>> arms = adm.DiscreteMDP([[[1], [1]]], [[0, 0]], 0.5)
        >>> pulls = [[0]] * 4, [[1], [1], [1], [0]]
        >>> fit = adm.imitation.maximum_entropy_irl(arms, pulls, features=[[[0], [1]]])
        >>> round(float(fit.reward[0]), 2)  # ln 3
        1.1
    """
    if callable(mdp) == (parameters is None):
        raise ValueError("Give a problem, or a function that builds one together with parameters=.")
    parameters = jax.tree.map(lambda x: to_device(x, float_dtype(x)), parameters)
    first = mdp(parameters) if callable(mdp) else mdp
    require_visible(first)
    horizon, expert = horizon_of(first, horizon), read_expert(first, demonstrations)
    if callable(mdp) and horizon is not None and not isinstance(expert, Demonstrations):
        raise ValueError("With a horizon, fitting a model needs steps, not an occupancy.")
    table = None if features is None else as_features(first, features)
    if table is not None and not callable(reward):
        reward = as_array("reward", np.zeros(table.shape[2]) if reward is None else reward)
        if reward.shape != table.shape[2:]:
            raise ValueError(f"reward must hold {table.shape[2]} weights, not {reward.shape}.")
        reward = to_device(reward, table.dtype)
    elif reward is not None and not callable(reward):
        raise ValueError("Weights as the reward need features=.")
    fitted = floats_as_arrays(reward) if callable(reward) else reward, parameters
    if not jax.tree.leaves(split_parameters(fitted)[0]):
        raise ValueError("There is nothing to fit. Give features=, a reward module or parameters=.")
    source = floats_as_arrays(mdp) if callable(mdp) else mdp
    is_known = not (is_traced(first, fitted, table) or under_jit())
    if horizon is None and is_known and first.gamma == 1:
        _require_finite_values(_model(source, fitted, table))
    rule = chosen_optimizer(optimizer, learning_rate)
    if table is not None and not callable(reward) and optimizer is None and learning_rate is None:
        sizes = _feature_sizes(table, within_reach(stored(first), expert))
        rule = traceable(_adam_in_units, (1 / sizes, None))
    count = as_count("iterations", iterations)
    result = _maximum_entropy(source, expert, table, fitted, rule, horizon, count, bool(progress))
    last = jnp.asarray(result.history.log_likelihood)[-1]
    raise_if(~jnp.isfinite(last), lambda: "The likelihood is not finite. Take smaller steps.")
    return result


@filter_jit
def _maximum_entropy(
    source: Any,
    expert: Demonstrations | Counts,
    features: Features | None,
    fitted: tuple[Any, PyTree],
    optimizer: Optimizer,
    horizon: int | None,
    iterations: int,
    progress: bool,
) -> Imitation:
    counts: Any = None
    if isinstance(expert, Demonstrations) and not callable(source):
        shape = horizon or 1, source.n_states, source.n_actions
        counts = expert.counts(jnp.asarray(source.gamma), horizon, shape)

    def objective(fitted: tuple[Any, PyTree], _: Any) -> Float[Array, ""]:
        mdp = _model(source, fitted, features)
        solution = soft_value_iteration(mdp, horizon=horizon)
        if horizon is None:
            log_policy = jnp.where(state_flags(mdp)[1], solution.Q - solution.U[:, None], 0)[None]
        elif isinstance(expert, Demonstrations):
            log_policy = _log(solution.policy.table)  # pyright: ignore[reportAttributeAccessIssue]
        else:
            return (expert * mdp.R).sum() - solution.value
        if not isinstance(expert, Demonstrations):
            return (expert * log_policy[0]).sum()
        if not callable(source):
            return (counts * log_policy).sum()

        states, actions = expert.examples[:2]
        terms = log_policy[jnp.minimum(expert.time, len(log_policy) - 1), states, actions]
        probs, reached, _ = jax.vmap(settled_outcomes, (None, 0, 0))(mdp, states, actions)
        chances = jnp.where(reached == expert.reached[:, None], probs, 0).sum(1)
        terms += jnp.where(expert.known, _log(chances), 0)
        # The discount weighs the data, so a fitted one must not gain by shrinking them.
        return (expert.weights(lax.stop_gradient(mdp.gamma), horizon) * terms).sum()

    moments, steps = first_state(optimizer, fitted), jnp.arange(iterations)
    fitted, _, scores = ascend_in_turn(optimizer, fitted, moments, objective, steps, progress)
    mdp = _model(source, fitted, features)
    policy = soft_value_iteration(mdp, horizon=horizon).policy
    R = None if fitted[0] is None else mdp.R
    return Imitation(policy, History(log_likelihood=scores), fitted[0], R, fitted[1])


@filter_jit
def _feature_sizes(features: Features, pairs: Bool[Array, "s a"]) -> Float[Array, " feature"]:
    """Each feature's largest size among these pairs, or else 1."""
    sizes = jnp.where(pairs[..., None], abs(lax.stop_gradient(features)), 0).max((0, 1))
    return jnp.where(sizes > 0, sizes, 1)


def _adam_in_units(units: PyTree) -> Optimizer:
    """The default Adam, with its steps times `units`, a prefix of the parameters or `None`."""

    def scaled(unit: Array | None, part: PyTree) -> PyTree:
        return part if unit is None else unit * part

    def scale(step: PyTree, _: PyTree) -> PyTree:
        return jax.tree.map(scaled, units, step, is_leaf=lambda unit: unit is None)

    return optax.chain(optax.stateless(scale), adam(None), optax.stateless(scale))


def _model(source: Any, fitted: tuple[Any, PyTree], features: Features | None) -> Any:
    reward, parameters = fitted
    mdp: Any = source(parameters) if callable(source) else source
    return mdp if reward is None else paying(stored(mdp), _rewards(mdp, reward, features))


def _require_finite_values(mdp: FiniteProblem) -> None:
    if not soft_value_iteration(mdp, throw=False).converged:
        raise ValueError(
            "At gamma=1 the soft values of the first reward are not finite, as wandering earns "
            "entropy for ever. Give horizon=, a discount, or a first reward with a cost per step."
        )


def _rewards(mdp: FiniteProblem, reward: Any, features: Features | None) -> Counts:
    shape = mdp.n_states, mdp.n_actions
    if not callable(reward):
        return dot(features, reward)  # pyright: ignore[reportArgumentType]
    inputs = jnp.indices(shape, jnp.int32) if features is None else [features]
    rewards: Any = jax.vmap(jax.vmap(reward))(*inputs)
    if rewards.size != shape[0] * shape[1]:
        raise ValueError(f"reward must give one number, not shape {rewards.shape[2:]}.")
    return rewards.reshape(shape)


def _log(probs: Array) -> Array:
    """What the model rules out costs a constant, so the rest can still be fitted."""
    return jnp.log(jnp.maximum(probs, jnp.finfo(probs.dtype).tiny))

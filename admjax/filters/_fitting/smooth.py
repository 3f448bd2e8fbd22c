"""The hidden states of a sequence, given all of its readings."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, is_traced, to_device
from ..._numerics.summation import accurate_sum
from ..._numerics.xla.programs import filter_jit
from ...core._errors import raise_if
from ...core._iteration import Status
from ...core._pytrees import summary
from ...models import DiscretePOMDP, LinearGaussianPOMDP
from .._discrete import Discrete
from .._interface.filter import Belief
from .._interface.inputs import lost_to_rounding
from .._kalman import GaussianBelief, Kalman
from . import finite_passes, linear_passes
from .endings import Model
from .faults import describe_fault, first_fault
from .finite_passes import Chain, Successors, Tables
from .linear_passes import Matrices, System
from .precision import computed
from .sequences import Steps, holds_many, read_steps


class Smoothed(eqx.Module):
    """What a whole sequence says about each of its states.

    Attributes:
        beliefs: The distribution of the state at each reading, along a first axis: probabilities,
            or a `GaussianBelief`.
        log_likelihood: The log probability or density of all the readings, given the actions.
    """

    beliefs: Belief
    log_likelihood: Float[Array, ""]

    __repr__ = summary


def smooth(
    model: Model | Discrete | Kalman,
    *,
    observations: Any,
    actions: Any = None,
    lengths: Any = None,
    terminated: Any = None,
) -> Smoothed:
    """`P(s_t | all the readings)` at each reading, where a filter uses only those up to `t`.

    It is exact, works under `jit` and `vmap`, and is differentiable in the model. With nothing
    traced it computes in float64.

    Args:
        model: A `DiscretePOMDP`, a `HiddenMarkovModel` or a `LinearGaussianPOMDP`, or its filter.
        observations: One sequence, timed as in `run`. It may hold labels and gaps, as in `fit`.
        actions: As in `fit`.
        lengths: How many of the actions were taken. After them, the last belief repeats.
        terminated: Whether the last step ended the episode. It is needed if the model has
            terminal states, and the log-likelihood then covers it too.

    Raises:
        RuntimeError: If a reading is impossible. The message names it.

    Example:
        >>> import admjax as adm
        >>> found = adm.filters.smooth(adm.problems.kayak(), actions=[2, 2], observations=[None, 5])
        >>> found.beliefs.mean.shape
        (2, 1)
    """
    return _in_hindsight("smooth", model, observations, actions, lengths, terminated, path=False)


def most_likely_path(
    model: Model | Discrete | Kalman,
    *,
    observations: Any,
    actions: Any = None,
    lengths: Any = None,
    terminated: Any = None,
) -> Array:
    """The states, one for each reading, that maximise `P(s_1, ..., s_n | all the readings)`.

    For a finite model they are indices, found by Viterbi's algorithm. They always form a possible
    path, which the likeliest states of `smooth` need not. For a linear Gaussian model they are the
    smoothed means. The arguments are those of `smooth`.

    Example:
        >>> import admjax as adm
        >>> coins = adm.models.HiddenMarkovModel([[0.9, 0.1], [0, 1]], [[0.5, 0.5], [0, 1]])
        >>> adm.filters.most_likely_path(coins, observations=[1, 0, 1, 1, 1, 1, 1]).tolist()
        [0, 0, 1, 1, 1, 1, 1]
    """
    found = _in_hindsight(
        "most_likely_path", model, observations, actions, lengths, terminated, path=True
    ).beliefs
    return found.mean if isinstance(found, GaussianBelief) else found


def checked_model(caller: str, given: Any) -> Model:
    """A model that has exact passes, or that of its filter."""
    model = given.model if isinstance(given, Discrete | Kalman) else given
    if not isinstance(model, DiscretePOMDP | LinearGaussianPOMDP):
        raise TypeError(
            f"{caller} needs a DiscretePOMDP, a HiddenMarkovModel or a LinearGaussianPOMDP, not "
            f"{type(model).__name__}."
        )
    if isinstance(model, DiscretePOMDP) and is_traced(model):
        raise_if(~model._is_valid(), lambda: "The model is not valid: a row is no distribution.")
    return model


def _in_hindsight(
    caller: str,
    given: Any,
    observations: Any,
    actions: Any,
    lengths: Any,
    terminated: Any,
    path: bool,
) -> Smoothed:
    model = checked_model(caller, given)
    if holds_many(model, observations):
        raise ValueError(f"{caller} takes one sequence. For several, use a loop or jax.vmap.")
    steps, layout = read_steps(model, observations, actions, lengths, terminated, many=False)
    skipped, dtype = int(layout.offsets[0]), model.gamma.dtype
    if isinstance(model, DiscretePOMDP):
        program, rest = (_viterbi, [skipped]) if path else (_finite, [])
        beliefs, total, status = computed(
            program, model, steps, *finite_passes.tables_of(model), *rest
        )
    else:
        beliefs, total, status = computed(_linear, model, steps, linear_passes.matrices_of(model))
    status.raise_if_failed(functools.partial(describe_fault, layout, "model"))
    last = steps.real.sum() - 1
    rows = array_module(last).minimum(skipped + np.arange(len(observations)), last)
    found = Smoothed(jax.tree.map(lambda x: x[rows], beliefs), total)
    if isinstance(model, LinearGaussianPOMDP) and np.any(
        lost_to_rounding(model, steps.observation)
    ):
        return found
    return jax.tree.map(lambda x: to_device(x, dtype if x.dtype.kind == "f" else np.int32), found)


@filter_jit
def _finite(
    steps: Steps, tables: Tables, successors: Successors, terminal: Array
) -> tuple[Any, Array, Status]:
    beliefs, logs, _ = finite_passes.smoothed(Chain.of(tables, successors, terminal), steps)
    return beliefs, accurate_sum(logs), first_fault(logs, exact=True)


@filter_jit
def _viterbi(
    steps: Steps, tables: Tables, successors: Successors, terminal: Array, skipped: int
) -> tuple[Any, Array, Status]:
    states, logs = finite_passes.viterbi(Chain.of(tables, successors, terminal), steps, skipped)
    return states, logs.sum(), first_fault(logs, exact=True)


@filter_jit
def _linear(steps: Steps, matrices: Matrices) -> tuple[Any, Array, Status]:
    system = System.of(matrices)
    found = linear_passes.filtered(system, steps)
    logs = found.log_likelihoods(steps)
    beliefs = linear_passes.smoothed(system, steps, found)
    return beliefs, accurate_sum(logs), first_fault(logs, exact=False)

"""Learning a model with hidden states from logs."""

import dataclasses
from typing import Any, Generic, TypeVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import array_module, is_traced, to_device
from ..._numerics.random.threefry import key_words
from ...core._errors import as_count, as_real, raise_if
from ...core._iteration import OUT_OF_ITERATIONS, Budget, Status, default_gain
from ...core._pytrees import summary
from ...models import DiscretePOMDP, LinearGaussianPOMDP
from ...models._checks import HARMLESS
from .climb import Climb, Family, best_climb
from .faults import Fault, describe_fault
from .finite_family import FiniteFamily
from .fixed import Fixed, as_masks
from .linear_family import LinearFamily
from .linear_passes import matrices_of
from .precision import computed
from .sequences import holds_many, read_steps
from .smooth import checked_model

_Model = TypeVar("_Model", bound=DiscretePOMDP | LinearGaussianPOMDP)

# Up to so many iterations and starts share one compiled program.
_MOST_ITERATIONS, _MOST_STARTS = 5000, 64


class Fit(eqx.Module, Generic[_Model]):
    """What `fit` ends with. All but the last field describe the best start.

    Attributes:
        model: The guess, with what was fitted replaced.
        log_likelihood: The log probability or density of all the readings under it.
        history: The same after 0, 1, ... `max_iterations` iterations. Past the last, it repeats.
        iterations: The number of iterations made.
        converged: Whether the likelihood has stopped rising, by the measure of `tol`.
        by_start: The log-likelihood that each start reached, the guess first; NaN if it failed.
    """

    model: _Model
    log_likelihood: Float[Array, ""]
    history: Float[Array, " max_iterations+1"]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    by_start: Float[Array, " starts"]

    __repr__ = summary


def fit(
    guess: _Model,
    *,
    observations: Any,
    actions: Any = None,
    lengths: Any = None,
    terminated: Any = None,
    fixed: Fixed = (),
    pseudocount: ArrayLike = 0.0,
    starts: int = 1,
    key: PRNGKeyArray | None = None,
    tol: ArrayLike | None = None,
    max_iterations: int = _MOST_ITERATIONS,
    throw: bool = True,
) -> Fit[_Model]:
    """Maximise `sum over sequences of log P(observations | actions)` by expectation-maximisation.

    Each iteration smooths the hidden states and refits the model to them. Once progress is slow,
    every third leaps ahead along the path, unless that loses ground. It climbs to a local optimum.
    A probability or a variance that is 0 in the guess stays 0, and whatever the data say nothing
    of keeps its guess. If it ends with states that the guess could not tell apart either, it adds
    up to three random starts. A linear guess whose scale is far from the data's is climbed from
    twice: as it is, and in the data's units.

    It works under `jit` and `vmap`, and has no derivative. With nothing traced it computes in
    float64.

    Args:
        guess: A `DiscretePOMDP` or `HiddenMarkovModel`, whose `T`, `O` and `start` are fitted. Or a
            `LinearGaussianPOMDP`, for `Ts`, `Ta`, `Os`, `noise_cov`, `observation_cov`,
            `start_mean` and `start_cov`. Its rewards, discount and labels are kept.
        observations: A list of sequences of any lengths, an array with a row for each, or one
            sequence. Each is timed as in `run`. Discrete readings are labels or indices. `None`,
            NaN, a masked entry and the index -1 are missing, as one entry of a vector may be.
        actions: The same for the actions, of which none may be missing. They are needed unless the
            model has one action, or its `Ta` is 0.
        lengths: How many actions of each sequence were taken, as in `Rollouts`. What follows is
            padding. It is needed if sequences of one size hold an episode that ended.
        terminated: Whether each sequence's last step ended its episode, as in `Rollouts`, or one
            flag for all. It is needed if the model has terminal states.
        fixed: The names of the parts to keep, or a dict from names to Boolean arrays that are true
            at the entries to keep.
        pseudocount: What to add to each expected count of a finite model, so that no probability
            falls to 0.
        starts: How many times to climb: from the guess, then from random changes to it.
        key: The source of those changes.
        tol: Stop once three leaps in a row, with the iterations between them, each gain less than
            this for each step of the data. By default it is 1e-7, and less beyond 10,000 steps.
            With 0, all of `max_iterations` are made.
        max_iterations: The most iterations from each start.
        throw: Whether it is an error not to converge, or for `observation_cov` to collapse.

    Raises:
        RuntimeError: If a reading is impossible under the guess, whatever `throw` is. The message
            names the reading and its sequence.

    Example:
        >>> import admjax as adm
        >>> guess = adm.models.HiddenMarkovModel([[0.5, 0.5]] * 2, [[0.6, 0.4], [0.4, 0.6]])
        >>> found = adm.filters.fit(guess, observations=[[0, 1, 0, None, 0], [0, 1, 0]])
        >>> found.model.T[:, 0].round(2).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    model = checked_model("fit", guess)
    many = holds_many(model, observations)
    steps, layout = read_steps(model, observations, actions, lengths, terminated, many)
    if not layout.lengths.sum():
        raise ValueError("There are no observations to fit to.")
    starts, most = as_count("starts", starts), as_count("max_iterations", max_iterations)
    if key is None and starts > 1:
        raise TypeError("fit draws its further starts at random, so it needs a key.")
    words = (np.uint32(0),) * 2 if key is None else key_words(key)
    tol = as_real("tol", default_gain(layout.lengths.sum()) if tol is None else tol, least=0)
    pseudocount = as_real("pseudocount", pseudocount, least=0)

    def climbed(family: Family, tol: Any = tol, limit: int = most, count: int = starts) -> Any:
        budget = Budget(tol, np.int32(limit + 1), trace=max(most, _MOST_ITERATIONS) + 1)
        room = max(starts, _MOST_STARTS)
        return computed(best_climb, model, steps, family, budget, words, np.int32(count), room)

    if isinstance(model, DiscretePOMDP):
        careful = is_traced(model, steps, words, tol, pseudocount)
        family = FiniteFamily.of(model, as_masks(fixed), pseudocount, careful)
    elif is_traced(pseudocount) or np.asarray(pseudocount):
        raise ValueError(
            "pseudocount is for finite models, and a LinearGaussianPOMDP has no counts."
        )
    else:
        family = LinearFamily.of(model, as_masks(fixed), steps)
    best, ends = climbed(family)
    if not is_traced(best) and best.status.code == Fault.UNDERFLOW:
        best, ends = climbed(dataclasses.replace(family, careful=True))

    def describe(status: Status, iterations: Any) -> str:
        if status.code != OUT_OF_ITERATIONS:
            return describe_fault(layout, "fitted model" if iterations else "guess", status)
        return (
            f"The likelihood is still rising after {most} iterations. "
            "Raise max_iterations, or pass throw=False and read .converged."
        )

    unusable = ~array_module(best).isfinite(best.history[0])
    raise_if(best.status.failed & (unusable | throw), describe, best.status, best.iterations)
    fitted: Any = family.model(model, best.parameters)  # pyright: ignore[reportArgumentType]
    log_likelihood, dtype = best.history[-1], model.gamma.dtype
    if isinstance(family, LinearFamily) and log_likelihood.dtype != dtype:
        matrices = matrices_of(fitted)
        rounded = dataclasses.replace(family, guess=matrices, rescaled=matrices)
        log_likelihood = climbed(rounded, np.zeros(()), 0, 1)[0].history[0]
        _refuse_rounded(best, log_likelihood, layout.lengths.sum())
    return Fit(
        fitted,
        to_device(log_likelihood, dtype),
        to_device(best.history[: most + 1], dtype),
        to_device(best.iterations, np.int32),
        to_device(best.status.converged, bool),
        to_device(ends[:starts], dtype),
    )


def _refuse_rounded(best: Climb, log_likelihood: Any, readings: int) -> None:
    """Refuse a fit whose predictions, once it is rounded, move by a good part of their spread."""
    if best.status.converged and not best.history[-1] - log_likelihood < 1 + readings * HARMLESS**2:
        raise ValueError(
            "float32 lacks the precision for the fitted model: the readings are too large beside "
            "their noise. Measure from a nearer origin, or use float64, with JAX_ENABLE_X64=1."
        )

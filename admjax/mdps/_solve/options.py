"""The options of the exact solvers, and their checks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ..._numerics.arrays import array_module, float_dtype
from ...core import FiniteProblem
from ...core._errors import as_count, check_keywords
from ...core._iteration import Budget, Status, positive
from ...models._checks import as_array
from ...models._operators import Actions
from .._criteria.base import Settings
from .._model.failures import Code
from .._model.model import Model
from .._model.policies import checked_table

# A trace, or a finite horizon's policy, holds a number for each state and iteration.
_MOST_KEPT = 10**9
_DEFAULT_TRACE_ROWS, _DEFAULT_TRACE_NUMBERS = 10_000, 10**7


class Options(TypedDict, total=False):
    """The keywords that every iterative solver takes.

    Attributes:
        tol: The bound on `max|U - U*|` to reach. By default the bound comes to about 1e-8 of the
            largest value, or the tightest that the precision can certify, and each state settles
            on its own scale too. Where no bound is known, as may be at `gamma=1`, it bounds the
            residual.
        initial: Values to start from.
        max_iterations: A cap on iterations.
        max_seconds: A cap on running time, compilation apart. With it, falling short of the
            tolerance is no error: read `.converged`.
        trace: Whether to keep every iterate. Unless `max_iterations` is given, this caps the
            iterations at 10,000, and fewer on large models.
        progress: Whether to show a progress bar.
        throw: Whether a failure raises a `RuntimeError`. If not, `.converged` is false and
            derivatives are NaN.
        mesh: Devices to share the states of a sparse or table-free model among.
    """

    tol: ArrayLike | None
    initial: Float[Array | np.ndarray, " s"] | Sequence[float] | None
    max_iterations: int | None
    max_seconds: float | None
    trace: bool
    progress: bool
    throw: bool
    mesh: Mesh | None


def checked(options: Any) -> Options:
    """Refuse a keyword that is not an option, as Python would."""
    check_keywords(options, Options.__annotations__)
    return options


def is_average(average: Any) -> bool:
    """The option `average`, which must be a flag."""
    if not isinstance(average, bool | np.bool_):
        raise TypeError(f"average must be True or False, not {average!r}.")
    return bool(average)


def horizon_of(mdp: FiniteProblem, horizon: int | None) -> int | None:
    """The horizon asked for, or else the problem's own."""
    given = horizon, getattr(mdp, "horizon", None)
    limits = [as_count("horizon", limit) for limit in given if limit is not None]
    return limits[0] if limits else None


def settings_of(
    problem: FiniteProblem,
    horizon: int | None,
    keeps_policy: bool,
    *,
    residual_tol: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    initial_policy: Actions | None = None,
    trace: bool = False,
    **limits: Any,
) -> Settings:
    """The options that are known before tracing, checked. `limits` are those of a `Budget`."""
    budget = Budget.of(**limits)
    if budget.tol is not None and residual_tol is not None:
        raise ValueError("Give tol or residual_tol, not both.")
    if horizon is not None and (initial is not None or budget.max_iterations is not None):
        raise ValueError("initial and max_iterations do not apply to a horizon.")
    values = None if initial is None else as_array("initial", initial).astype(float_dtype())
    if values is not None:
        if values.shape != (problem.n_states,):
            raise ValueError(f"initial must hold one value for each of {problem.n_states} states.")
        # An answer that had dead ends is a fine start.
        values = array_module(values).where(values == -np.inf, 0, values)

    rows = horizon if horizon is not None and (trace or keeps_policy) else 0
    if trace and horizon is None:
        rows = np.clip(_DEFAULT_TRACE_NUMBERS // problem.n_states, 100, _DEFAULT_TRACE_ROWS)
        budget = budget.capped(np.asarray(rows, np.int32))
        rows = as_count("max_iterations", budget.max_iterations)
    if rows * problem.n_states > _MOST_KEPT:
        raise ValueError(
            f"Keeping {rows} steps of {problem.n_states} states is past the limit of "
            f"{_MOST_KEPT:.0e} numbers."
        )
    budget = dataclasses.replace(budget, trace=rows) if trace else budget
    return Settings(budget, positive("residual_tol", residual_tol), values, initial_policy)


def checked_on_device(model: Model, settings: Settings, status: Status) -> tuple[Settings, Status]:
    """The rest of the checks, on numbers that may be traced."""
    for number in jax.tree.leaves((settings.budget.tol, settings.residual_tol)):
        status = status.unless_decided(~(number > 0), Code.BAD_OPTION)
    if settings.initial is not None:
        finite = jnp.isfinite(settings.initial)
        status = status.unless_decided(~finite.all(), Code.BAD_VALUES, state=jnp.argmin(finite))
    if settings.initial_policy is not None:
        actions, status = checked_table(model, settings.initial_policy, status)
        settings = settings._replace(initial_policy=actions)
    return settings, status

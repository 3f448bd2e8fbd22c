"""What a picture is given, checked before anything is drawn."""

from typing import Any

import numpy as np

from .._numerics.arrays import is_traced
from ..core import Agent, Problem
from ..core._errors import ROW_TOLERANCE
from ..core._interfaces import require_problem

ONE_OF_A_BATCH = "Of a batch, pass one member, such as jax.tree.map(lambda x: x[0], batch)."


def require_concrete(value: Any) -> None:
    if is_traced(value):
        raise ValueError("Plot outside jit, vmap and grad.")


def require_one(problem: Any, kind: type[Problem] = Problem) -> None:
    """Refuse anything but a single, concrete problem of this kind."""
    require_problem(problem, kind)
    require_concrete(problem)
    if np.ndim(problem.gamma):
        raise ValueError(f"The problem is a stack of {len(problem.gamma)}. {ONE_OF_A_BATCH}")


def policy_of(policy: Any) -> Any:
    """A solution stands for its policy. An agent's `policy` is a method."""
    require_concrete(policy)
    return policy if isinstance(policy, Agent) else getattr(policy, "policy", policy)


def finite(name: str, value: Any, *ranks: int) -> np.ndarray:
    """`numbers` that place something in the picture, which has no gap to show in their stead."""
    array = numbers(name, value, *ranks)
    entries = np.atleast_1d(array)
    for place in np.argwhere(~np.isfinite(entries))[:1].tolist():
        raise ValueError(f"{name} must be finite, but has {entries[*place]} at {place}.")
    return array


def numbers(name: str, value: Any, *ranks: int) -> np.ndarray:
    """A real array on the host, with one of these numbers of axes. A masked entry is NaN."""
    require_concrete(value)
    try:
        array = np.ma.asarray(value, float).filled(np.nan)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, not {value!r:.60}.") from None
    if array.ndim not in ranks or not array.size:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(
            f"{name} must have {wanted} {'axis' if ranks == (1,) else 'axes'} and not be empty, "
            f"but its shape is {array.shape}." + f" {ONE_OF_A_BATCH}" * (array.ndim > max(ranks))
        )
    return array


def distributions(name: str, rows: np.ndarray, unused: Any = False) -> np.ndarray:
    """The rows, once each that is used is known to hold probabilities."""
    sound = (rows.min(1) >= -ROW_TOLERANCE) & (abs(rows.sum(1) - 1) <= ROW_TOLERANCE)
    sound |= unused
    if not sound.all():
        row = sound.argmin()
        raise ValueError(
            f"{name} is not a distribution at row {row}: its sum is {rows[row].sum():.6g} and its "
            f"least entry {rows[row].min():.6g}."
        )
    return rows


def labelled(name: str, series: Any, form: str) -> dict[Any, Any]:
    """A mapping from labels, with at least one entry."""
    if not hasattr(series, "items") or not len(series):
        raise ValueError(f"{name} must be a dict such as {{label: {form}}}, and not be empty.")
    return dict(series.items())

"""Telling when float64 data has digits that matter and that float32 would drop."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._numerics.arrays import is_traced
from .validation import refuse

# Rounding by less than this share of a standard deviation changes no conclusion.
HARMLESS = 0.05


def rounding(values: Any, dtype: Any) -> np.ndarray:
    """What each finite number gains when it is stored as `dtype`; 0 if it is traced."""
    if is_traced(values):
        return np.zeros(np.shape(values))
    values = np.asarray(values, float)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(np.isfinite(values), values.astype(dtype) - values, 0)


def refuse_rounding(ruined: Any, dtype: Any, place: Callable[..., str]) -> None:
    """Raise for the first true entry of `ruined`, which `place(*index)` names."""
    refuse(
        ruined,
        lambda *at: (
            f"{np.dtype(dtype)} lacks the precision for {place(*at)}: rounding would take a good "
            "part of the spread. Measure from a nearer origin, or use float64, with "
            "JAX_ENABLE_X64=1."
        ),
    )

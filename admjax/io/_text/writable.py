"""What every text format asks of a model that is to be saved."""

from typing import Any

import numpy as np

from ..._numerics.arrays import is_traced
from ...models import BayesNet, check


def require_kind(suffix: str, value: Any, fits: bool, wanted: str, hint: str = "") -> None:
    """Refuse a value of the wrong type, or a traced one."""
    if not fits:
        advice = hint or "An .adm file holds any model."
        raise TypeError(f"A {suffix} file holds {wanted}, not a {type(value).__name__}. {advice}")
    if is_traced(value):
        raise ValueError("The model is traced. Save outside jit, vmap and grad.")


def require_valid(model: Any) -> None:
    """Refuse a model that no reader would take, as may come of a gradient step or of `vmap`."""
    if isinstance(model, BayesNet):
        stacked = model._tables[0].ndim > len(model._structure.family(0))
    else:
        stacked = np.ndim(model.gamma) > 0
    if stacked:
        raise ValueError("This is a stack of models, as vmap makes. Save it as .adm.")
    for error in check(model).errors:
        raise ValueError(error.message)


def require_at_most(limit: int, count: int, what: str) -> None:
    """Refuse a model that `load` would refuse for its size."""
    if count > limit:
        raise ValueError(
            f"The model has {count:,} {what}, past the format's limit of {limit:,}. "
            "Save it as .adm."
        )

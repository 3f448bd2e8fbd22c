"""Writing a model as text, and what every text format asks of one."""

import gzip
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..._numerics.arrays import is_traced
from ...models import BayesNet, check
from ...models._records import is_gzipped, require_size, require_unpacked_size
from .._atomic import draft_of


def write_text(path: Path, lines: Iterable[str]) -> None:
    """Write the lines, unless `read_text` would refuse them."""
    content = "\n".join([*lines, ""]).encode()
    require_size(len(content), " Save the model as .adm.")
    if is_gzipped(path):
        require_unpacked_size(len(content), "Save it without .gz.")
        content = gzip.compress(content, mtime=0)
    with draft_of(path) as draft:
        draft.write_bytes(content)


def decimals(numbers: Any) -> np.ndarray:
    """The shortest texts that read back the same, with a digit on each side of the point."""
    # Adding 0 drops the sign of -0.0, which the grammars refuse in a probability.
    distinct, which = np.unique(np.asarray(numbers) + 0, return_inverse=True)
    texts = [np.format_float_positional(number, trim="0") for number in distinct]
    return np.array(texts, object)[which]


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

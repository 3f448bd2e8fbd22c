"""What constructors check of their input."""

from .hidden_nan import without_guard
from .precision import HARMLESS, refuse_rounding, rounding
from .validation import (
    Table,
    as_array,
    as_flags,
    checked_discount,
    checked_fraction,
    checked_probabilities,
    checked_rows,
    refuse,
    remember_as_checked,
    row_scales,
    row_sums,
    was_checked,
)

__all__ = [
    "HARMLESS",
    "Table",
    "as_array",
    "as_flags",
    "checked_discount",
    "checked_fraction",
    "checked_probabilities",
    "checked_rows",
    "refuse",
    "refuse_rounding",
    "remember_as_checked",
    "rounding",
    "row_scales",
    "row_sums",
    "was_checked",
    "without_guard",
]

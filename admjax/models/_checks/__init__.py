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

"""What constructors check of their input."""

from .hidden_nan import without_guard
from .underflow import decode_underflow
from .validation import (
    CHECKED_MISS,
    HARMLESS,
    Table,
    as_array,
    as_flags,
    checked_discount,
    checked_fraction,
    checked_probabilities,
    checked_rows,
    checked_start,
    refuse,
    refuse_rounding,
    remember_as_checked,
    rounding,
    row_scales,
    row_sums,
    was_checked,
)

"""Errors that name their cause, on the host and on the device."""

from ..._spelling import suggestion
from .arguments import (
    ROW_TOLERANCE,
    as_count,
    as_factor,
    as_real,
    check_keywords,
    counted,
    is_distribution,
    name_of,
    name_of_pair,
    refuse_large,
    require_extra,
)
from .raising import message_of, raise_if

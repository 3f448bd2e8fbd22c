"""Models from rows of data: tables of outcomes and logs of transitions, in files or frames."""

from .log import fit_log
from .outcomes import from_outcomes
from .sheet import read_sheet
from .text import (
    LONGEST_QUOTE,
    is_gzipped,
    line_error,
    quoted,
    read_text,
    require_size,
    require_unpacked_size,
)

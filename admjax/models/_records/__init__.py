"""Models from rows of data: tables of outcomes and logs of transitions, in files or frames."""

from .columns import Columns, listed_columns
from .frames import Column, outcome_columns
from .headings import field_columns
from .labels import tidy
from .log import fit_log
from .naming import finder
from .outcomes import from_outcomes
from .sheet import read_sheet
from .steps import Steps, read_steps
from .text import (
    LONGEST_QUOTE,
    is_gzipped,
    line_error,
    quoted,
    read_text,
    require_size,
    require_unpacked_size,
)

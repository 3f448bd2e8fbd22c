"""How a finite model is stored, and the fastest expectations for each way."""

from .base import (
    Actions,
    Pairs,
    Scalar,
    States,
    Table,
    TransitionOperator,
    Values,
    by_chunks,
    by_state,
    chosen,
    rows_of,
    series_solver,
)
from .build import cancelled_in_mean, operator_of
from .dense import DenseOperator
from .moves import Moves, moves_of
from .sharded import by_states, with_joined_tables, with_split_tables
from .shared import SharedOperator

"""Finite models on the host, for graph algorithms and sparse linear algebra."""

from .contraction import Solve
from .end_components import end_component_labels
from .graph import FEW_STATES, distances, reached_from
from .linear import WIDEST_BAND, ChainSolver
from .long_run import LongRun
from .reachability import (
    avoiding,
    closed_classes,
    repeatable,
    route,
    steps_to,
    surely_ending,
)
from .reading import HostMDP, read_rows
from .rows import ROUNDOFF, ByRow, Choice, RowFlags, Rows, StateFlags, Vector, flagged
from .sweeps import Sweeper
from .tables import HostTables

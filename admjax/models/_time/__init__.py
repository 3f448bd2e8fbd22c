"""Finite MDPs that keep a clock: those that change with the step, and those whose steps last."""

from .stacking import stacked

"""A finite MDP as the outcomes that it offers, for what reads a model row by row."""

from typing import Any

import numpy as np

from ..._numerics.arrays import is_traced
from ...core import FiniteProblem, Problem
from ...core._pytrees import overrides
from .._mdp.convert import require_finite, tabulated, to_sparse
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import Entries, is_stored, to_entries
from .._mdp.sparse import SparseMDP
from .._time.clocked import Clocked


def plain_tables(problem: Any, user: str) -> DiscreteMDP | SparseMDP:
    """The tables of one concrete MDP, unless they would leave out a part of it."""
    if isinstance(problem, Clocked):
        raise TypeError(
            f"{user} has one row for each outcome, with no place for the steps or durations of a "
            f"{type(problem).__name__}. An .adm file holds it whole."
        )
    require_finite(problem)
    require_single(problem)
    if overrides(problem, Problem, "observe"):
        raise TypeError(
            f"{user} has no observations, but {type(problem).__name__} hides its state."
        )
    if isinstance(problem, DiscreteMDP | SparseMDP):
        return problem if is_stored(problem) else tabulated(problem)
    return to_sparse(problem)


def require_single(problem: FiniteProblem | Clocked, *results: Any) -> None:
    """Refuse a model that is traced, or a stack of them."""
    if is_traced(problem, results):
        raise ValueError("This runs on the host, so call it outside jit, vmap and grad.")
    if np.ndim(problem.gamma):
        raise ValueError("This is a stack of models, as vmap makes. Pass one of them.")


def offered_outcomes(mdp: DiscreteMDP | SparseMDP) -> Entries:
    """The possible outcomes of available actions, by state and action, with what each pays."""
    states, actions, reached, probs, paid = to_entries(mdp)
    paid = paid[states, actions] if paid.ndim == 2 else paid
    paid = np.where(np.asarray(mdp.terminal)[states], 0, paid)
    rows = np.lexsort((actions, states))
    if mdp._mask is not None:
        rows = rows[np.asarray(mdp._mask)[states[rows], actions[rows]]]
    return Entries(*(part[rows] for part in (states, actions, reached, probs, paid)))

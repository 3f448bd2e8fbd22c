"""The maximum-likelihood model of a log of transitions."""

import contextlib
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from .._labels.labels import GAP
from .._mdp.entries import Entries
from .columns import Columns, frame_columns
from .episodes import first_rows, truncated_states
from .fitted import FittedMDP
from .moves import Moves, read_moves, to_model
from .naming import with_records
from .prior import NO_PRIOR, Prior, as_prior
from .settings import settings
from .sheet import read_sheet
from .text import read_text


def from_log(
    log: Any,
    gamma: ArrayLike,
    *,
    states: Iterable[Hashable] | None = None,
    actions: Iterable[Hashable] | None = None,
    prior: Any = None,
    prior_weight: float | None = None,
    offer_untried: bool = False,
    start: Any = None,
    terminal: Any = None,
    horizon: int | None = None,
    encoding: str = "utf-8-sig",
) -> FittedMDP:
    """The maximum-likelihood model of logged steps (book, section 16.1). Runs on the host.

        T(s' | s, a) = (N(s, a, s') + M(s, a, s')) / (N(s, a) + M(s, a))

    `N` counts the logged steps, and `M` those that a prior imagines. An outcome pays the mean of
    its rewards. An action that was never tried in a state is unavailable there, and is listed in
    `.untried`. A state that the log never shows being left, and that is not known to end an
    episode, stays where it is and pays the worst reward of any step, or 0 if that is less.

    Args:
        log: A data frame of pandas or Polars, a mapping from headings to columns, or the path of a
            CSV file. It has a row for each step, with `state`, `action`, `reward` and `next_state`
            or the short `s, a, r, sp`. It may have `episode`, `step`, `terminated`, `truncated`,
            `cost`, `count` and `propensity`. Columns such as `state.age` and `next_state.age` are
            the fields of records.
        gamma: The discount, from 0 to 1.
        states, actions: All the labels, in order. By default they are those of the log.
        prior: A finite MDP, which imagines `prior_weight` steps from each pair, and gives the
            labels and the terminal states. Or a number of steps to imagine from each pair to
            every state, which pay the pair's mean reward.
        prior_weight: How many logged steps a prior model is worth at each pair; 1 by default.
        offer_untried: Whether pairs that were never tried are available, as a prior model has them.
        start: A state's label, or `{label: probability}`. By default the episodes' first states
            or, if the log does not show its episodes, a prior model's start, or uniform.
        terminal: The labels of further states that end an episode.
        horizon: The number of steps after which every episode ends.
        encoding: The encoding of a file.

    Raises:
        ValueError: If a cell is missing or not valid. The message names its row or line.

    Example:
        >>> import admjax as adm
        >>> log = {
        ...     "episode": [1, 1, 2, 2],
        ...     "state": ["new", "worn", "new", "new"],
        ...     "action": ["run", "fix", "run", "run"],
        ...     "reward": [4, -3, 5, 2],
        ...     "next_state": ["worn", "new", "new", "worn"],
        ... }
        >>> fitted = adm.models.from_log(log, 0.9)
        >>> fitted.row("new", "run")
        next state  probability  reward
        new         0.333333     5
        worn        0.666667     3
        >>> fitted.untried
        [('new', 'fix'), ('worn', 'run')]
    """
    given = {"gamma": gamma, "start": start, "terminal": terminal, "horizon": horizon}
    keywords = {name: value for name, value in given.items() if value is not None}
    belief = as_prior(prior, prior_weight, offer_untried)
    if belief.model is not None:
        if states is not None or actions is not None:
            raise ValueError("A prior model gives the states and actions, so leave those out.")
        states, actions = belief.model.states, belief.model.actions
    with opened(log, encoding) as columns:
        return fit_log(columns, keywords, (states, actions), belief)


@contextlib.contextmanager
def opened(log: Any, encoding: str) -> Iterator[Columns]:
    """The columns of a frame or a file. An error in the block gains the file's name."""
    if not isinstance(log, str | os.PathLike):
        yield frame_columns(log)
        return
    try:
        yield read_sheet(read_text(Path(log), encoding))
    except ValueError as error:
        raise ValueError(f"{log}: {error}") from None


def fit_log(
    columns: Columns,
    keywords: dict[str, Any],
    known: tuple[Any, Any] = (None, None),
    prior: Prior = NO_PRIOR,
) -> FittedMDP:
    """`from_log`, of columns that have been read."""
    columns = as_log(columns)
    keywords, counts = settings(columns, keywords), _counts(columns)
    if not counts.all():
        columns, counts = columns.where(counts > 0), counts[counts > 0]
    moves = read_moves(columns, keywords.get("terminal"), known)
    tries = np.bincount(moves.pairs, counts, np.prod(moves.shape)).reshape(moves.shape)
    seen = tries.any(1) | np.isin(np.arange(len(tries)), moves.successors)
    if "start" not in keywords:
        if (firsts := first_rows(columns, moves)) is not None:
            visits = np.bincount(moves.origins[firsts], counts[firsts], len(tries))
        else:
            visits = seen if prior.model is None else np.asarray(prior.model.start, float)
        keywords["start"] = visits / visits.sum()
    if prior.model is None:
        unknown = np.union1d(truncated_states(columns, moves), np.flatnonzero(~seen))
    else:
        moves = moves._replace(declared=moves.declared | np.asarray(prior.model.terminal))
        unknown = np.setdiff1d(np.arange(len(tries)), moves.successors[moves.ends])

    moves, counts = prior.added_to(moves, counts, tries)
    entries, ends = _outcomes(moves, counts)
    stuck = np.setdiff1d(unknown, np.append(entries.states, np.flatnonzero(moves.declared)))
    # This reward per step makes no state look better than one that the log knows.
    worst = min(float(moves.rewards.min()), 0.0)
    loops = stuck, 0 * stuck, stuck, np.ones(len(stuck)), np.full(len(stuck), worst)
    entries, ends = Entries(*map(np.append, entries, loops)), np.pad(ends, (0, len(stuck)))
    return to_model(moves, entries, ends, keywords | {"kind": FittedMDP, "counts": tries})


def as_log(columns: Columns) -> Columns:
    """The columns with their records joined, unless they are those of a table of outcomes."""
    if "probability" in columns:
        raise columns.header_error(
            f"The column {columns.name('probability')} belongs to a table of outcomes, which "
            "from_frame and admjax.load read. If it is the chance of the logged action, call it "
            "propensity."
        )
    columns.refuse(
        ~columns.flags("available", default=True),
        lambda _: (
            f"A log holds steps that were taken, but {columns.name('available')} is false here. "
            "Delete the row, or mark the end of an episode in a column called terminated."
        ),
    )
    if "final_reward" in columns:
        raise columns.header_error(
            f"The column {columns.name('final_reward')} is not read from a log. Work it into the "
            "reward, or else delete or rename it."
        )
    return with_records(columns)


def _counts(columns: Columns) -> Float[np.ndarray, " n"]:
    """How many steps each row stands for."""
    if "count" not in columns:
        return np.ones(len(columns.places))
    counts = columns.amounts("count", "a number from 0 up", lambda n: (n >= 0) & (n < np.inf))
    if not counts.any():
        raise columns.header_error(f"The column {columns.name('count')} is 0 in every row.")
    return counts


def _outcomes(moves: Moves, counts: Float[np.ndarray, " n"]) -> tuple[Entries, Bool[Any, " m"]]:
    """One entry for each state, action, next state and whether it ended the episode."""
    keys = 2 * (moves.pairs * (moves.shape[0] + 1) + moves.successors - GAP) + moves.ends
    _, firsts, outcome = np.unique(keys, return_index=True, return_inverse=True)
    _, pair = np.unique(moves.pairs[firsts], return_inverse=True)
    seen = np.bincount(outcome, counts)
    # Averaging the differences returns equal rewards exactly.
    paid = moves.rewards[firsts]
    paid = paid + np.bincount(outcome, counts * (moves.rewards - paid[outcome])) / seen
    indices = moves.origins[firsts], moves.choices[firsts], moves.successors[firsts]
    return Entries(*indices, seen / np.bincount(pair, seen)[pair], paid), moves.ends[firsts]

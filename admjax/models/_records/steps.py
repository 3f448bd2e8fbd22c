"""A log as episodes of steps that follow on from one another, for judging a policy by it."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ...core import FiniteProblem
from .._labels.labels import GAP
from .._mdp.entries import state_flags
from .columns import Columns
from .episodes import episodes_of, truncated_states
from .log import as_log, opened
from .moves import Moves, read_moves
from .settings import settings
from .text import quoted


class Steps(NamedTuple):
    """One item for each step, by episode and then by time.

    Attributes:
        ends: Whether the step ended its episode, as opposed to the log breaking off.
        propensities: The chance of each logged action, if the log has it.
        n_episodes: With those that start in a terminal state, and so have no step.
        horizon: The number of steps to count.
        is_limited: Whether that was asked for, or is the log's time limit.
    """

    states: Sequence[Hashable]
    actions: Sequence[Hashable]
    episodes: Int[np.ndarray, " n"]
    times: Int[np.ndarray, " n"]
    origins: Int[np.ndarray, " n"]
    choices: Int[np.ndarray, " n"]
    successors: Int[np.ndarray, " n"]
    rewards: Float[np.ndarray, " n"]
    ends: Bool[np.ndarray, " n"]
    propensities: Float[np.ndarray, " n"] | None
    n_episodes: int
    horizon: int
    is_limited: bool


def read_steps(log: Any, encoding: str, model: FiniteProblem | None, horizon: int | None) -> Steps:
    """The episodes of a frame or a file. A model gives the labels and the terminal states."""
    with opened(log, encoding) as columns:
        columns = as_log(columns)
        # The caller has the discount, and the start is that of the episodes.
        given = {"gamma": None, "start": None} | ({"horizon": horizon} if horizon else {})
        stated = settings(columns, given)
        if "count" in columns:
            columns.numbers("count", "1, as each step needs a row of its own", lambda n: n == 1)
        known = (None, None) if model is None else (model.states, model.actions)
        moves = read_moves(columns, stated.get("terminal"), known)
        if model is None:
            terminal = np.bincount(moves.origins, minlength=moves.shape[0]) == 0
            terminal[truncated_states(columns, moves)] = False
        else:
            terminal = getattr(model, "terminal", None)
            terminal = np.asarray(state_flags(model)[0] if terminal is None else terminal)
        moves = moves._replace(declared=moves.declared | terminal)
        return _in_episodes(columns, moves, stated.get("horizon"))


def _in_episodes(columns: Columns, moves: Moves, horizon: int | None) -> Steps:
    if (found := episodes_of(columns, moves)) is None or len(found[1]) < 2:
        raise columns.header_error(
            "An interval needs two episodes or more, but the log does not show so many. Number "
            "them in a column called episode, and cut one long run into pieces."
        )
    order, lengths = found
    firsts = lengths.cumsum() - lengths
    episodes = np.arange(len(lengths)).repeat(lengths)
    times, moves = np.arange(len(order)) - firsts[episodes], moves.with_rows(lambda x: x[order])

    def refuse(faults: np.ndarray, describe: Any) -> None:
        """Faults are by episode and time, which need not be the order of the rows."""
        if faults.any():
            back = np.argsort(order)
            columns.refuse(faults[back], lambda row: describe(back[row]))

    ends = moves.ends | (moves.declared[moves.successors] & (moves.successors != GAP))
    over = moves.declared[moves.origins] | (np.roll(ends, 1) & (times > 0))
    passed = over.cumsum()
    live = passed == (passed - over)[firsts][episodes]
    refuse(
        ~live & (moves.rewards != 0),
        lambda _: "This step comes after its episode has ended. Give it an episode of its own.",
    )
    labels, came = moves.states.labels, np.roll(moves.successors, 1)
    refuse(
        live & (times > 0) & (moves.origins != came),
        lambda at: (
            f"The state is {quoted(labels[moves.origins[at]])}, but the step before it led to "
            f"{quoted(labels[came[at]])}. Is a row missing, or out of order?"
        ),
    )
    cut = live & ~ends & (times == lengths[episodes] - 1)
    longest = int(times[live].max(initial=0)) + 1
    if horizon is None:
        refuse(cut, lambda _: "The episode breaks off here. Pass horizon=, the steps to count.")
    elif horizon > longest:
        advice = f"Pass horizon={longest} or less, or mark true endings in a column terminated."
        refuse(cut & (times == longest - 1), lambda _: f"The longest episode stops here. {advice}")
    is_limited, horizon = horizon is not None, horizon or longest
    if not ("terminated" in columns or "truncated" in columns):
        refuse(
            cut & (times < horizon - 1),
            lambda at: (
                f"The episode stops after {times[at] + 1} of {horizon} steps, and the log does not "
                "say why. Add a column terminated, which is true only where an episode has ended."
            ),
        )
    # Where every episode ends on the same step, in states where others go on, that is a time limit.
    if (lengths == longest).all() and moves.ends[firsts + longest - 1].all() and live.all():
        ends = (moves.successors == GAP) | moves.declared[moves.successors]
        is_limited, horizon = True, min(horizon, longest)

    chances = None
    if "propensity" in columns:
        wanted = "a probability above 0"
        chances = columns.numbers("propensity", wanted, lambda p: (p > 0) & (p <= 1 + 1e-6))
        chances = chances[order][live]
    rows = episodes, times, moves.origins, moves.choices, moves.successors, moves.rewards, ends
    kept: Any = (part[live] for part in rows)
    return Steps._make(
        (labels, moves.actions.labels, *kept, chances, len(lengths), horizon, is_limited)
    )

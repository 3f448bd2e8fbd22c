"""What a policy can reach, avoid or stay in, whatever the sizes of the probabilities."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from .graph import distances, grouped, spans, strong_components
from .rows import Choice, RowFlags, Rows, StateFlags, flagged

# A step of a search is quicker in plain Python than in NumPy if it has no more states than this.
_NARROW = 24


def steps_to(rows: Rows, allowed: RowFlags, targets: StateFlags) -> Int[np.ndarray, " s"]:
    """The fewest allowed moves to a target, or the number of states if none lead there."""
    at = np.flatnonzero(allowed[rows.owners])
    return distances(targets, rows.columns[at], rows.sources[at])


def route(rows: Rows, allowed: RowFlags, targets: StateFlags) -> tuple[Choice, StateFlags]:
    """The allowed rows most likely to leak or get nearer to a target, and which states have one."""
    leaking = rows.having(allowed & (rows.leaks > 0))
    steps = steps_to(rows, allowed, targets | leaking)
    steps[targets] = -1
    nearer = rows.total(rows.weights * (steps[rows.columns] < steps[rows.sources]))
    return rows.greedy(np.where(allowed, rows.leaks + nearer, -1)), steps < rows.n_states


def avoiding(rows: Rows, allowed: RowFlags) -> RowFlags:
    """The allowed rows that never lead to a state without one, now or later."""
    left = np.bincount(rows.states[allowed], minlength=rows.n_states)
    allowed, at = allowed.copy(), np.flatnonzero(allowed[rows.owners])
    columns = rows.columns[at]
    newest = np.flatnonzero(flagged(columns, rows.n_states) & (left == 0))
    if not len(newest):
        return allowed
    order, starts = grouped(columns, rows.n_states)
    entering, stamps = rows.owners[at[order]], np.empty(max(len(allowed), len(left)), np.intp)

    def distinct(indices: np.ndarray) -> np.ndarray:
        stamps[indices] = places = np.arange(len(indices))
        return indices[stamps[indices] == places]

    def drop_together(states: np.ndarray) -> np.ndarray:
        states = states[starts[states] < starts[states + 1]]
        dropped = entering[spans(starts[states], starts[states + 1])[0]]
        dropped = distinct(dropped[allowed[dropped]])
        allowed[dropped], owners = False, rows.states[dropped]
        np.subtract.at(left, owners, 1)
        return distinct(owners[left[owners] == 0])

    def drop_in_turn(states: list[int]) -> list[int]:
        is_allowed, count, first, row_at, state_of = views
        while 0 < len(states) <= _NARROW:
            state = states.pop()
            for row in row_at[first[state] : first[state + 1]]:
                if is_allowed[row]:
                    is_allowed[row], owner = False, state_of[row]
                    count[owner] -= 1
                    if not count[owner]:
                        states.append(owner)
        return states

    views = [array.data for array in (allowed, left, starts, entering, rows.states)]
    while len(newest):
        wide = len(newest) > _NARROW
        newest = drop_together(newest) if wide else np.array(drop_in_turn(newest.tolist()), np.intp)
    return allowed


def surely_ending(rows: Rows, allowed: RowFlags) -> tuple[RowFlags, Int[np.ndarray, " s"]]:
    """The allowed rows that leave a way to leak with probability 1, and `steps_to` a leak."""
    while True:
        steps = steps_to(rows, allowed, rows.having(allowed & (rows.leaks > 0)))
        stranded = steps == rows.n_states
        kept = allowed & ~stranded[rows.states]
        kept = avoiding(rows, kept) if stranded.any() else kept
        if np.array_equal(kept, allowed):
            return allowed, steps
        allowed = kept


def repeatable(
    rows: Rows, allowed: RowFlags, each_round: Callable[[], object] = lambda: None
) -> tuple[RowFlags, Int[np.ndarray, " s"]]:
    """The allowed rows that a policy can repeat for ever, and a label for each state.

    An end component is a set of states, with some of their rows, that a policy can stay in for ever
    and visit all of. Two states share a label if they are in the same one.
    """
    each_round()
    allowed, labels = allowed & (rows.leaks == 0), np.arange(rows.n_states)
    kept = np.flatnonzero(allowed & (rows.rates > 0))
    while len(kept):
        each_round()
        # Strong components alone would take a round for each state of a long corridor.
        part = rows.take(kept)
        lasting = np.flatnonzero(avoiding(part, np.ones(len(kept), bool)))
        if len(lasting) < len(kept):
            kept, part = kept[lasting], part.take(lasting)
        if not len(kept):
            break
        found = strong_components(rows.n_states, part.sources, part.columns)
        leaving = part.any(found[part.sources] != found[part.columns])
        if not leaving.any():
            labels = found
            break
        kept = kept[~leaving]
    return flagged(kept, len(allowed)) | (allowed & (rows.rates == 0)), labels


def closed_classes(chain: Rows) -> StateFlags:
    """The states of a chain that come round again and again for ever."""
    labels = chain.components
    leaving = chain.any(labels[chain.sources] != labels[chain.columns]) | (chain.leaks > 0)
    return ~flagged(labels[leaving], chain.n_states)[labels]

"""A finite MDP from plain-Python rules over labelled states."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from ..._numerics.arrays import is_traced
from ...core._errors import ROW_TOLERANCE, name_of
from .._checks import validation
from .._labels.labels import Grid, Labels, as_labels, as_list
from .._labels.records import Records
from .entries import Entries, from_entries, refuse_huge_sparse
from .sparse import SparseMDP

# The probability of each label: a mapping, or pairs in which a label may repeat.
Distribution = Mapping[Any, ArrayLike] | Iterable[tuple[Any, ArrayLike]]
# 1 - 0.9 - 0.1 is a little below 0.
_ROUNDING = 4 * np.finfo(float).eps
_ARGUMENTS = {
    "actions": "state",
    "is_terminal": "state",
    "transitions": "state, action",
    "reward": "state, action, next_state",
}


def from_rules(
    states: Iterable[Hashable],
    actions: Iterable[Hashable] | Callable[[Any], Iterable[Hashable]],
    transitions: Callable[[Any, Any], Distribution],
    reward: Callable[[Any, Any, Any], ArrayLike],
    gamma: ArrayLike,
    *,
    is_terminal: Callable[[Any], bool] | None = None,
    start: Hashable | Mapping[Any, ArrayLike] | None = None,
    horizon: int | None = None,
    grid: Grid | None = None,
) -> SparseMDP:
    """Tabulate rules written in plain Python. They run on the host, and may return traced numbers.

    Only `is_terminal` is called at a terminal state. An exception in a rule keeps its type and
    gains a note that names the state and action.

    Args:
        states: A hashable label for each state. With `Records`, the rules are given named tuples,
            and may return those or plain ones.
        actions: The labels of the actions, or a function that gives those a state offers. They
            are numbered as they first appear.
        transitions: Maps `(state, action)` to `{next_state: probability}`, or to pairs
            `(next_state, probability)`. A next state that is listed twice gets the sum, and one
            of probability 0 need not exist.
        reward: What `(state, action, next_state)` pays.
        gamma: The discount, from 0 to 1.
        is_terminal: Whether a state ends the episode.
        start: The first state's label, or `{label: probability}`. Uniform by default.
        horizon: The number of steps after which every episode ends.
        grid: Where the states lie on a map, for drawing.

    Example:
        >>> import admjax as adm
        >>> gambler = adm.models.from_rules(
        ...     states=range(5),
        ...     actions=lambda cash: range(1, min(cash, 4 - cash) + 1),
        ...     transitions=lambda cash, bet: {cash + bet: 0.4, cash - bet: 0.6},
        ...     reward=lambda cash, bet, then: then == 4,
        ...     gamma=1.0,
        ...     is_terminal=lambda cash: cash in (0, 4),
        ... )
        >>> gambler.row(2, 2)
        next state  probability  reward
        0           0.6          0
        4           0.4          1
    """
    labels: Any = states if isinstance(states, Records) else _distinct("states", states)
    # A product of fields is quick to write, and could take hours to go through.
    refuse_huge_sparse(len(labels), 1)
    terminal, offered = _terminal_and_offered(labels, actions, is_terminal)
    names = Labels(dict.fromkeys(action for choices in offered for action in choices))
    if not labels or not names:
        raise ValueError("A model needs a state and an action, but the rules give none.")
    refuse_huge_sparse(len(labels), len(names))

    mask = np.zeros((len(labels), len(names)), bool)
    indices, probs, rewards = [], [], []
    for s in np.flatnonzero(~terminal).tolist():
        for a in map(names.index, offered[s]):
            mask[s, a], place = True, _Place(labels, s, names, a)
            row = _read_row(place.call("transitions", transitions), labels, place)
            for reached, probability in row.items():
                indices.append((s, a, reached))
                probs.append(probability)
                paid = place.call("reward", reward, labels[reached])
                rewards.append(_number(paid, "reward", place))

    sources, choices, successors = np.array(indices, np.int64).reshape(-1, 3).T
    numbers = validation.as_array("probs", probs), validation.as_array("rewards", rewards)
    return from_entries(
        Entries(sources, choices, successors, *numbers),
        (len(labels), len(names)),
        gamma,
        start=None if start is None else _start_distribution(start, labels),
        terminal=terminal,
        mask=mask if callable(actions) else None,
        states=labels,
        actions=names,
        horizon=horizon,
        grid=grid,
    )


class _Place:
    """A state, and perhaps an action, at which to call rules. Its name is built only for errors."""

    def __init__(self, states: Labels, s: int, actions: Labels | None = None, a: int = 0) -> None:
        self.parts = [("state", states, s)] + ([("action", actions, a)] if actions else [])
        self.labels = [labels[index] for _, labels, index in self.parts]

    def __str__(self) -> str:
        return ", ".join(name_of(*part) for part in self.parts)

    def call(self, name: str, rule: Callable[..., Any], *more: Any) -> Any:
        try:
            result = rule(*self.labels, *more)
            # A generator only runs, and fails, as it is read.
            return list(result) if hasattr(result, "__next__") else result
        except Exception as error:
            error.add_note(f"Raised by the rule {name}({_ARGUMENTS[name]}) at {self}.")
            raise


def _distinct(name: str, labels: Any) -> Labels:
    listed = Labels(as_list(labels))
    as_labels(name, listed, len(listed))
    return listed


def _terminal_and_offered(
    states: Labels, actions: Any, is_terminal: Callable[[Any], bool] | None
) -> tuple[np.ndarray, list[Labels]]:
    """Which states are terminal, and the actions of each."""
    terminal = np.zeros(len(states), bool)
    offered = [Labels() if callable(actions) else _distinct("actions", actions)] * len(states)
    for s in range(len(states)):
        place = _Place(states, s)
        terminal[s] = is_terminal is not None and place.call("is_terminal", is_terminal)
        if callable(actions) and not terminal[s]:
            offered[s] = place.call("actions", lambda state: _distinct("actions", actions(state)))
    return terminal, offered


def _read_row(given: Any, states: Labels, place: _Place | str) -> dict[int, Any]:
    """The probability of each state's index, with repeats added and zeros left out."""
    row: dict[int, Any] = {}
    try:
        pairs = [(a, b) for a, b in (given.items() if isinstance(given, Mapping) else given)]
    except (TypeError, ValueError):
        raise ValueError(
            f"The outcomes at {place} must be {{next_state: probability}} or pairs "
            f"(next_state, probability), not {given!r}."
        ) from None
    if not pairs:
        raise ValueError(f"There are no outcomes at {place}. Only terminal states may have none.")
    for label, value in pairs:
        # A queue's rules may well list the length -1, with probability 0.
        if isinstance(value, int | float) and -_ROUNDING <= value <= 0:
            continue
        if label not in states:
            hint = " Pairs are (next_state, probability)." if value in states else ""
            raise ValueError(f"There is an unknown state {label!r} at {place}.{hint}")
        probability, reached = _number(value, "probability", place), states.index(label)
        if isinstance(probability, float):
            # Adding repeats must not hide a negative term.
            if not -_ROUNDING <= probability <= 1 + ROW_TOLERANCE:
                raise ValueError(f"The probability of {label!r} at {place} is {probability:g}.")
            if probability <= 0:
                continue
        row[reached] = row.get(reached, 0.0) + probability
    if isinstance(total := sum(row.values(), 0.0), float) and abs(total - 1) > ROW_TOLERANCE:
        hint = "" if row else " Pairs are (next_state, probability)."
        if isinstance(given, Mapping):
            hint = " A dict keeps only the last of equal keys, while pairs add up." * (total < 1)
        raise ValueError(f"The probabilities at {place} sum to {total:.6g}, not 1.{hint}")
    return row


def _number(value: Any, name: str, place: _Place | str) -> Any:
    """`value` as a Python float, unless it is traced."""
    if isinstance(value, int | float):
        return float(value)
    if hasattr(value, "__float__") and np.ndim(value) == 0:
        return value if is_traced(value) else float(value)
    raise ValueError(f"The {name} at {place} must be a number, not {value!r}.")


def _start_distribution(start: Any, states: Labels) -> list[Any]:
    row = _read_row(start if isinstance(start, Mapping) else [(start, 1)], states, "start")
    return [row.get(s, 0.0) for s in range(len(states))]

"""The states, actions and outcomes of a `.drn` file, as arrays.

Lines differ mostly in the index that they start with. So one split of a block of text takes the
indices off, and each distinct remainder is parsed only once.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from ...core._errors import ROW_TOLERANCE
from ...models._records import line_error
from .header import Header
from .lines import Lines

_BLOCK_CHARACTERS = 2**20
_LINE_START = re.compile(r"\n[^\S\n]*+(?://.*+)?+(state[ \t]++(?=[0-9])|)([0-9]{0,18}+)")
_BLANK, _STATE, _ACTION, _OUTCOME = range(4)
_STATE_FIELDS = np.dtype([("reward", float), ("observation", np.int32), ("labels", np.int32)])


class Choices(NamedTuple):
    """A row for each action of each state. `P` is a SciPy CSR array of their outcomes."""

    states: Int[np.ndarray, " n"]
    actions: Int[np.ndarray, " n"]
    P: Any
    rewards: Float[np.ndarray, " n"]

    def where(self, keep: Any) -> "Choices":
        return Choices(*(part[keep] for part in self))


class Body(NamedTuple):
    """A file's model. A choice pays its state's reward and its own.

    Attributes:
        label_sets, labels: The distinct sets of labels, and which of them each state has.
    """

    choices: Choices
    observations: Int[np.ndarray, " s"]
    label_sets: list[tuple[str, ...]]
    labels: Int[np.ndarray, " s"]

    def labelled(self, label: str) -> Bool[np.ndarray, " s"]:
        """Which states have this label."""
        return np.array([label in each for each in self.label_sets])[self.labels]


def read_body(text: str, header: Header, column: int | None) -> Body:
    """The checked model, with the rewards of one reward model or with none."""
    lines = Lines(header, column)
    parts = map(np.concatenate, zip(*_blocks(text, header, lines), strict=True))
    kinds, indices, by_state, rewards, successors, probs = parts

    def refuse(kind: int | None, faults: np.ndarray, describe: Callable[[int], str]) -> None:
        """Raise at the first faulty line, among those of a kind or all that are not blank."""
        if faults.any():
            at, among = int(faults.argmax()), kinds != _BLANK if kind is None else kinds == kind
            raise line_error(header.line + 1 + np.flatnonzero(among)[at], describe(at))

    order, n_states = kinds[kinds != _BLANK], header.n_states
    following = np.pad(order[1:], (0, 1), constant_values=_BLANK)
    refuse(None, order[:1] != _STATE, lambda _: "The model must begin with 'state 0'.")
    refuse(None, (order == _STATE) & (following != _ACTION), lambda _: "The state has no action.")
    empty = (order == _ACTION) & (following != _OUTCOME)
    refuse(None, empty, lambda _: "The action has no outcome.")
    misplaced = indices != np.arange(len(indices))
    refuse(_STATE, misplaced, lambda at: f"Expected state {at}, but found state {indices[at]}.")
    for name, declared, count in (
        ("states", n_states, len(indices)),
        ("choices", header.n_choices, len(rewards)),
    ):
        if declared not in (None, count):
            message = f"The file declares {declared:,} {name}, but lists {count:,}."
            raise line_error(header.line, message + " Was it cut short?" * (count < declared))
    refuse(
        _OUTCOME,
        successors >= n_states,
        lambda at: f"There is no state {successors[at]}: they run from 0 to {n_states - 1}.",
    )

    first_choices, first_outcomes = (
        _starts(order, _STATE, _ACTION),
        _starts(order, _ACTION, _OUTCOME),
    )
    states = np.arange(n_states, dtype=np.int32).repeat(np.diff(first_choices))
    actions = np.arange(len(states), dtype=np.int32) - first_choices[states]
    if header.kind == "DTMC":
        refuse(_ACTION, actions > 0, lambda _: "A state of a DTMC has only one action.")
    sums = np.add.reduceat(probs, first_outcomes[:-1])
    refuse(
        _ACTION,
        abs(sums - 1) > ROW_TOLERANCE,
        lambda at: (
            f"The probabilities at state {states[at]}, action {actions[at]} sum to "
            f"{sums[at]:.6g}, not 1."
        ),
    )
    P = csr_array((probs, successors.astype(np.int32), first_outcomes), (len(states), n_states))
    P.eliminate_zeros()
    with np.errstate(over="ignore"):
        choices = Choices(states, actions, P, rewards + by_state["reward"][states])
    return Body(choices, by_state["observation"], list(lines.label_sets), by_state["labels"])


def _starts(order: np.ndarray, outer: int, inner: int) -> Int[np.ndarray, " n"]:
    """How many `inner` lines come before each `outer` one, and how many there are in all."""
    counts = np.cumsum(order == inner, dtype=np.int32)
    return np.append(counts[order == outer], counts[-1])


def _blocks(text: str, header: Header, lines: Lines) -> Iterator[tuple[np.ndarray, ...]]:
    """Each line's kind, then what the states, the actions and the outcomes say. Never empty."""
    begin, line = header.end, header.line + 1
    while True:
        end = text.find("\n", begin + _BLOCK_CHARACTERS)
        yield (block := _block(text[begin : None if end < 0 else end], line, lines))
        if end < 0:
            return
        begin, line = end, line + len(block[0])


def _block(text: str, first_line: int, lines: Lines) -> tuple[np.ndarray, ...]:
    pieces = _LINE_START.split(text)
    words, digits, rests = pieces[1::3], pieces[2::3], pieces[3::3]
    is_state, indexed, filled = (np.fromiter(map(bool, x), bool) for x in (words, digits, rests))
    kinds = np.select([is_state, indexed, filled], [_STATE, _OUTCOME, _ACTION], _BLANK)
    indices = np.fromiter(map(int, filter(None, digits)), np.int64)
    parsers = {_STATE: lines.state, _ACTION: lines.action, _OUTCOME: lines.outcome}

    def parsed(kind: int, dtype: Any) -> np.ndarray:
        own = itertools.compress(rests, (kinds == kind).tolist())
        return np.fromiter(map(functools.cache(parsers[kind]), own), dtype)

    try:
        by_state = parsed(_STATE, _STATE_FIELDS)
        rewards, probs = parsed(_ACTION, float), parsed(_OUTCOME, float)
    except ValueError:
        for at in np.flatnonzero(kinds):
            try:
                parsers[kinds[at]](rests[at])
            except ValueError as error:
                raise line_error(first_line + int(at), str(error)) from None
        raise
    own = is_state[indexed]
    return kinds.astype(np.int8), indices[own], by_state, rewards, indices[~own], probs

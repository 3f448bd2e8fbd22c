"""What a table of outcomes and a log share: rows that each lead from a state to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ..._numerics.arrays import array_module, float_dtype
from .._labels.labels import GAP, Labels
from .._labels.records import compact
from .._mdp.entries import Entries, from_entries, refuse_huge_sparse, with_endings
from .columns import Columns, is_gap
from .labels import Labelled, refuse_lookalikes, spelling_variants
from .naming import as_ordered, as_these
from .settings import ends_by_discount


class Moves(NamedTuple):
    """One item for each row. `declared` flags the states that are named as terminal."""

    states: Labelled
    actions: Labelled
    origins: Int[np.ndarray, " n"]
    choices: Int[np.ndarray, " n"]
    successors: Int[np.ndarray, " n"]
    rewards: Float[np.ndarray, " n"]
    ends: Bool[np.ndarray, " n"]
    declared: Bool[np.ndarray, " s"]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states.labels), len(self.actions.labels)

    @property
    def pairs(self) -> Int[np.ndarray, " n"]:
        """The flat index of each row's state and action."""
        return self.origins.astype(np.int64) * self.shape[1] + self.choices

    def with_rows(self, change: Callable[..., Any], *more: Any) -> "Moves":
        """With `change` applied to each column, and to the matching one of `more`."""
        return Moves._make((*self[:2], *map(change, self[2:-1], *more), self.declared))


def read_moves(columns: Columns, terminal: Any, known: tuple[Any, Any] = (None, None)) -> Moves:
    """The rows as indices and numbers, once every cell has proved sound.

    `known` may give the labels of the states and of the actions, which are otherwise those found.
    """
    columns.refuse_unread()
    ends = columns.flags("terminated") | ends_by_discount(columns)
    if "terminated" in columns and "termina" not in columns.name("terminated").lower():
        ends &= ~columns.flags("truncated")  # `done` covers both ways to stop
    if columns.is_whole:
        states, actions = as_ordered(columns, ends)
    else:
        states, actions = _labels_found(columns, ends, terminal, known)
    (origins, successors), choices = states.indices.T, actions.indices[:, 0]
    columns.refuse_gaps("state", origins == GAP)
    columns.refuse_gaps("action", choices == GAP)
    columns.refuse_gaps("next_state", (successors == GAP) & ~ends)

    shape = len(states.labels), len(actions.labels)
    refuse_huge_sparse(*shape)
    mask = np.zeros(shape, bool)
    mask[origins, choices] = True
    acts, arrived = mask.any(1), np.isin(np.arange(shape[0]), successors)
    declared = states.terminal(() if terminal is None else terminal)
    if not columns.is_whole and known[0] is None:
        refuse_lookalikes(columns, "state", states, meant=(acts & arrived) | declared)
    if not columns.is_whole and known[1] is None:
        refuse_lookalikes(columns, "action", actions, meant=mask.sum(0) == acts.sum())
    return Moves(states, actions, origins, choices, successors, _rewards(columns), ends, declared)


def to_model(
    moves: Moves,
    entries: Entries,
    ends: Bool[np.ndarray, " n"],
    keywords: dict[str, Any],
    by_pair: bool = False,
) -> Any:
    """The model with these outcomes. An action with none is unavailable, and a state terminal.

    With `by_pair`, rewards that do not depend on the outcome are stored by `[s, a]`.
    """
    count, labels = moves.shape[0], moves.states.labels
    start = moves.states.start(keywords.get("start", np.full(count, 1 / count)))
    idle = np.bincount(entries.states, minlength=count) == 0
    entries, terminal = with_endings(entries, ends, moves.declared | idle)
    if len(terminal) > count:
        names = ("end" + "_" * extra for extra in range(count + 1))
        labels = Labels([*labels, next(name for name in names if name not in labels)])
        start = array_module(start).pad(start, (0, 1)) if start.shape == (count,) else start
        for name in keywords.keys() & {"final_reward", "counts"}:
            keywords = keywords | {name: np.insert(keywords[name], count, 0, axis=0)}
    mask = np.zeros((len(terminal), moves.shape[1]), bool)
    mask[entries.states, entries.actions] = True
    if by_pair:
        paid = np.zeros(mask.shape)
        paid[entries.states, entries.actions] = entries.rewards
        if (paid[entries.states, entries.actions] == entries.rewards).all():
            entries = entries._replace(rewards=paid)
    keywords = {"gamma": 1.0} | keywords | {"start": start, "terminal": terminal}
    return from_entries(
        entries,
        mask.shape,
        **keywords,
        mask=None if mask[mask.any(1)].all() else mask,
        states=compact(labels) if isinstance(labels, Labels) else labels,
        actions=moves.actions.labels,
    )


def _labels_found(
    columns: Columns, ends: Bool[np.ndarray, " n"], terminal: Any, known: tuple[Any, Any]
) -> tuple[Labelled, Labelled]:
    """The states and the actions of a table that was typed or logged."""
    reached = columns["next_state"]
    # The last step of an episode need not say where it led.
    if ends.any() and (gaps := set(filter(is_gap, set(reached) - set(columns["state"])))):
        pairs = zip(reached, ends.tolist(), strict=True)
        reached = [None if end and cell in gaps else cell for cell, end in pairs]
    apart = _distinct_states(columns, terminal), _distinct_actions(columns)
    states = as_these(columns, "state", known[0], [columns["state"], reached], apart[0])
    return states, as_these(columns, "action", known[1], [columns["action"]], apart[1])


def _rewards(columns: Columns) -> Float[np.ndarray, " n"]:
    """The reward less the cost. A table may have either, or both."""
    largest = float(np.finfo(float_dtype()).max)
    reward, cost = (
        columns.amounts(role, "a finite number", lambda x: abs(x) <= largest)
        if role in columns
        else np.zeros(1)
        for role in ("reward", "cost")
    )
    return reward - cost


def _distinct_states(columns: Columns, terminal: Any) -> set[str]:
    """States such as 1.1 and 1.10 are two where each is reached, and they have an action alike.

    They are two as well where one of them is named as terminal, but the other has rows.
    """
    if not (groups := spelling_variants(columns["state"], columns["next_state"])):
        return set()
    reached, offered = set(columns["next_state"]), _grouped(columns["state"], columns["action"])
    named = set(map(str, terminal if isinstance(terminal, list | tuple | set) else [terminal]))

    def are_distinct(group: list[str]) -> bool:
        if named.intersection(group) and any(cell in offered for cell in set(group) - named):
            return True
        shared = set.intersection(*(offered.get(cell, set()) for cell in group))
        return reached.issuperset(group) and bool(shared)

    return {cell for group in filter(are_distinct, groups) for cell in group}


def _distinct_actions(columns: Columns) -> set[str]:
    """Such actions are two where every state offers both."""
    if not (groups := spelling_variants(columns["action"])):
        return set()
    acting, offering = set(columns["state"]), _grouped(columns["action"], columns["state"])
    return {cell for group in groups if all(offering[c] == acting for c in group) for cell in group}


def _grouped(keys: list[Any], values: list[Any]) -> dict[Any, set[Any]]:
    found: dict[Any, set[Any]] = {}
    for key, value in set(zip(keys, values, strict=True)):
        found.setdefault(key, set()).add(value)
    return found

"""A table given by statements with wildcards, where a later statement overrides an earlier one.

The table is never laid out in full, so time and memory follow the file and the nonzeros.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# In place of an index, a statement may hold:
ALL = -1  # one number for every index
EACH = -2  # a number for each index in turn
SAME = -3  # on the last axis, only the index of the axis before
RESET = -4  # on the last axis, every index in proportion to the `reset` weights

_BLOCK_ENTRIES = 2**16

Points = Int[np.ndarray, "axes n"]
# Flat indices of entries, in row-major order.
Keys = Int[np.ndarray, " n"]


class _Group(NamedTuple):
    """The rules that hold the same marks on the same axes: the last one for each key, by key."""

    marks: list[int]
    keys: Keys
    rules: Int[np.ndarray, " n"]


class Rules:
    """Call `add` for each statement in the file's order, then read. Each number is one rule."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self.reset = np.zeros(0)
        self._heads: list[int] = []
        self._positions: list[int] = []
        self._numbers: list[float] = []

    def add(self, head: Iterable[int], numbers: Iterable[float], position: int) -> None:
        """An index or a mark for each axis, the numbers, and the first number's token."""
        self._heads += head
        self._numbers += numbers
        self._positions.append(position)

    @functools.cached_property
    def values(self) -> Float[np.ndarray, " rules"]:
        """The number of each rule."""
        return np.array(self._numbers, float)

    def position(self, rule: int) -> int:
        """The token that gave a rule its number."""
        return int(self._expanded[1][rule])

    def last_rule(self, *row: int) -> int | None:
        """The last rule about the entries whose indices begin with `row`."""
        heads = self._expanded[0][: len(row)]
        matches = np.flatnonzero(((heads == np.array(row)[:, None]) | (heads == ALL)).all(0))
        return int(matches[-1]) if len(matches) else None

    def depends_on(self, axis: int) -> bool:
        """Whether any rule tells the indices of this axis apart."""
        return any(group.marks[axis] != ALL for group in self._groups)

    def size(self) -> int:
        """How many entries `nonzeros` has to visit."""
        return sum(
            int(np.count_nonzero(self.values[group.rules])) * math.prod(self._spread(group.marks))
            for group in self._groups
        )

    def nonzeros(self) -> tuple[Keys, Float[np.ndarray, " n"]]:
        """The entries that end up other than 0, in order."""
        keys = np.sort(np.concatenate([np.zeros(0, int), *map(self._covered, self._groups)]))
        keys = keys[np.diff(keys, prepend=-1) != 0]
        values = self.at(keys)
        return keys[values != 0], values[values != 0]

    def at(self, keys: Keys) -> Float[np.ndarray, " n"]:
        """The entries at these keys; 0 where no rule applies."""
        values = np.empty(len(keys))
        for first in range(0, len(keys), _BLOCK_ENTRIES):
            block = slice(first, first + _BLOCK_ENTRIES)
            values[block] = self._at(np.array(np.unravel_index(keys[block], self.shape)))
        return values

    def _at(self, points: Points) -> Float[np.ndarray, " n"]:
        latest, values = np.full(points.shape[1], -1), np.zeros(points.shape[1])
        for marks, keys, rules in self._groups:
            wanted = self._keys(points, marks)
            found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            wins = (keys[found] == wanted) & (rules[found] > latest)
            if marks[-1] == SAME:
                wins &= points[-1] == points[-2]
            latest[wins] = rules[found[wins]]
            values[wins] = self.values[latest[wins]]
            if marks[-1] == RESET:
                values[wins] *= self.reset[points[-1, wins]]
        return values

    @functools.cached_property
    def _expanded(self) -> tuple[Points, Int[np.ndarray, " rules"]]:
        """The head of each rule, with `EACH` counted out, and its token."""
        heads = np.array(self._heads, int).reshape(-1, len(self.shape))
        counts = np.where(heads == EACH, self.shape, 1).prod(1)
        offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        positions = np.repeat(np.array(self._positions, int), counts) + offsets
        heads = np.repeat(heads.T, counts, 1)
        for head, size in zip(heads[::-1], self.shape[::-1], strict=True):
            listed = head == EACH
            offsets[listed], head[listed] = np.divmod(offsets[listed], size)
        return heads, positions

    @functools.cached_property
    def _groups(self) -> list[_Group]:
        heads, groups = self._expanded[0], []
        kinds = np.ravel_multi_index(tuple(-heads.clip(max=0)), [1 - RESET] * len(heads))
        for kind in np.unique(kinds):
            rules = np.flatnonzero(kinds == kind)[::-1]
            marks = heads[:, rules[0]].clip(max=0).tolist()
            keys, last = np.unique(self._keys(heads[:, rules], marks), return_index=True)
            groups.append(_Group(marks, keys, rules[last]))
        return groups

    def _keys(self, points: Points, marks: list[int]) -> Keys:
        """Flat indices, with 0 on the marked axes."""
        return np.where(np.equal(marks, 0), self._strides, 0) @ points

    def _spread(self, marks: list[int]) -> list[int]:
        """How many indices one rule covers on each axis."""
        return [
            size if mark == ALL else int(np.count_nonzero(self.reset)) if mark == RESET else 1
            for mark, size in zip(marks, self.shape, strict=True)
        ]

    def _covered(self, group: _Group) -> Keys:
        """The flat index of every entry to which these rules give a number other than 0."""
        keys = group.keys[self.values[group.rules] != 0]
        for mark, size, stride in zip(group.marks, self.shape, self._strides, strict=True):
            if mark == SAME:
                keys = keys + keys // size % self.shape[-2]
            elif mark != 0 and len(keys):
                indices = np.arange(size) if mark == ALL else np.flatnonzero(self.reset)
                keys = np.add.outer(keys, stride * indices).ravel()
        return keys

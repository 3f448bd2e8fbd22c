"""Recorded rollouts and a user's own logs, as one flat sequence of steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._numerics.arrays import array_module
from ...core import Rollouts

Logs = Rollouts | Sequence[Any]


class Log:
    """Which episode and time each step has, and the way to read any column in that order.

    Args:
        data: Recorded `Rollouts`, a tuple of columns, or a list with such a tuple for each episode.
            A column is one episode's array, an `[episode, step]` array, or a list of episodes.
        names: The columns. The last sets each episode's length; others may have one entry more.
        item_axes: The number of axes in one entry of the last column.

    Attributes:
        taken: Whether a step happened. Rollouts keep their padding, so that shapes stay the same.
    """

    def __init__(self, data: Logs, names: Sequence[str], item_axes: int = 0) -> None:
        self.given = dict(zip(names, _columns(data, names), strict=True))
        self.ruler, ruler = names[-1], self.given[names[-1]]
        if not _is_sequence(ruler) or not len(ruler):
            raise ValueError(f"There are no {self.ruler}.")
        self.single = _depth(ruler) <= 1 + item_axes
        self.widths = _lengths(self.ruler, [ruler] if self.single else ruler)
        if not self.widths.any():
            raise ValueError(f"There are no {self.ruler}.")
        self.episode = np.arange(len(self.widths)).repeat(self.widths)
        self.time = np.arange(len(self.episode)) - _offsets(self.widths)[self.episode]
        lengths = data.lengths if isinstance(data, Rollouts) else self.widths
        self.lengths = array_module(lengths).asarray(lengths)
        self.taken = self.time < self.lengths[self.episode]

    def column(self, name: str, given: Any = None) -> Any:
        """The entry of each step."""
        entries, sizes = self._flat(name, self.given[name] if given is None else given)
        return entries[_offsets(sizes)[self.episode] + self.time]

    def following(self, name: str) -> tuple[Any, np.ndarray]:
        """The entry after each step, and whether there is one."""
        entries, sizes = self._flat(name, self.given[name])
        known = self.time + 1 < sizes[self.episode]
        return entries[_offsets(sizes)[self.episode] + self.time + known], known

    def _flat(self, name: str, given: Any) -> tuple[Any, np.ndarray]:
        episodes: Any = [given] if self.single else given
        sizes = _lengths(name, episodes)
        if len(sizes) != len(self.widths):
            raise ValueError(
                f"There are {len(self.widths)} episodes of {self.ruler} but {len(sizes)} of {name}."
            )
        for at in np.flatnonzero((sizes != self.widths) & (sizes != self.widths + 1))[:1]:
            raise ValueError(
                f"Episode {at} has {self.widths[at]} {self.ruler}, so it needs as many {name} or "
                f"one more, not {sizes[at]}."
            )
        xp = array_module(episodes)
        if _is_block(episodes):
            return xp.asarray(episodes).reshape(-1, *episodes.shape[2:]), sizes
        try:
            return xp.concatenate([xp.asarray(each) for each in episodes if len(each)]), sizes
        except (TypeError, ValueError) as error:
            raise ValueError(f"The entries of {name} must all have one shape: {error}") from None


def _columns(data: Logs, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(data, Rollouts):
        if data.actions is None:
            raise ValueError("These rollouts kept no steps. Pass record=True to rollout.")
        if data.lengths.ndim != 1:
            raise ValueError("These are the results of several calls of rollout; use jax.vmap.")
        return [getattr(data, name) for name in names]
    by_episode = isinstance(data, list) and all(isinstance(each, tuple) for each in data)
    rows = data if by_episode else [data]
    if not all(isinstance(row, tuple | list) and len(row) == len(names) for row in rows):
        raise TypeError(
            f"Expected recorded Rollouts, a tuple ({', '.join(names)}), or a list with such a "
            "tuple for each episode."
        )
    return [[row[at] for row in data] for at in range(len(names))] if by_episode else data


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _is_block(episodes: Any) -> bool:
    return getattr(episodes, "ndim", 0) > 1


def _depth(value: Any) -> int:
    if hasattr(value, "dtype") and value.dtype != object:
        return value.ndim
    if not _is_sequence(value):
        return 0
    filled = (each for each in value if not _is_sequence(each) or len(each))
    return 1 + _depth(next(filled, [])) if len(value) else 1


def _lengths(name: str, episodes: Any) -> np.ndarray:
    if _is_block(episodes):
        return np.full(*episodes.shape[:2])
    if not _is_sequence(episodes) or not all(map(_is_sequence, episodes)):
        raise ValueError(f"{name} must hold a sequence of steps for each episode.")
    return np.array([len(each) for each in episodes], int)


def _offsets(sizes: np.ndarray) -> np.ndarray:
    return sizes.cumsum() - sizes

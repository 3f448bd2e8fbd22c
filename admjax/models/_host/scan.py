"""Reading any concrete finite MDP onto the host, a block of states at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import Entries, is_stored, outcome_shape, outcome_tables, state_flags

# Blocks of this many outcomes stay in the processor's cache.
_BLOCK_OUTCOMES = 2**17

_compiled_tables: Any = filter_jit(outcome_tables)
_compiled_flags = filter_jit(state_flags)


class Scan:
    """The outcomes of a problem whose numbers need not be valid. Nothing is read until asked for.

    Attributes:
        stored: Whether the problem holds its outcomes in tables.
        size: How many outcomes it lists.

    Raises:
        ValueError: If the problem's arrays do not fit together.
    """

    def __init__(self, problem: FiniteProblem) -> None:
        self._problem: Any = problem
        self.stored = is_stored(problem)
        self._tables = _stored_tables(problem) if self.stored else None
        width = (self._tables[0] if self._tables else outcome_shape(problem)).shape[-1]
        self._block_states = max(_BLOCK_OUTCOMES // (problem.n_actions * width), 1)
        self._overflow = jax.device_get(getattr(problem, "overflow", None)) if self.stored else None
        spilled = len(self._overflow.rows) if self._overflow else 0
        self.size = problem.n_states * problem.n_actions * width + spilled

    @functools.cached_property
    def terminal(self) -> Bool[np.ndarray, " s"]:
        """Which states are terminal."""
        return np.asarray(self._flags[0], bool)

    @functools.cached_property
    def used(self) -> Bool[np.ndarray, "s a"]:
        """Which actions can be taken: the available ones at states that are not terminal."""
        return np.asarray(self._flags[1], bool) & ~self.terminal[:, None]

    def __iter__(self) -> Iterator[tuple[range, Entries]]:
        """Each block of states, and the outcomes of its used actions, padding included."""
        for first in range(0, self._problem.n_states, self._block_states):
            block = range(first, min(first + self._block_states, self._problem.n_states))
            at = states, actions = np.nonzero(self.used[block.start : block.stop])
            probs, successors, rewards = (table[at] for table in self._padded(block))
            places = (first + states).repeat(probs.shape[1]), actions.repeat(probs.shape[1])
            entries = Entries(*places, successors.ravel(), probs.ravel(), rewards.ravel())
            yield block, self._with_overflow(block, entries) if self._overflow else entries

    @functools.cached_property
    def _flags(self) -> tuple[Any, Any]:
        problem = self._problem
        return (problem.terminal, problem.mask) if self.stored else _compiled_flags(problem)

    def _padded(self, block: range) -> list[np.ndarray]:
        if self._tables:
            return [table[block.start : block.stop] for table in self._tables]
        # The last block repeats its last state, so that all blocks share one compilation.
        count = min(self._block_states, self._problem.n_states)
        states = np.minimum(block.start + np.arange(count, dtype=np.int32), block.stop - 1)
        return [np.asarray(table) for table in _compiled_tables(self._problem, states)]

    def _with_overflow(self, block: range, entries: Entries) -> Entries:
        more, n_actions = self._overflow, self._problem.n_actions
        assert more is not None
        edges = np.array([block.start, block.stop], more.rows.dtype) * n_actions
        within = np.arange(*np.searchsorted(more.rows, edges))
        within = within[self.used.ravel()[more.rows[within]]]
        at = np.divmod(more.rows[within], n_actions)
        by_pair = more.rewards is None
        rewards = np.asarray(self._problem.rewards)[at] if by_pair else more.rewards[within]
        rest = *at, more.successors[within], more.probs[within], rewards
        return Entries(*map(np.append, entries, rest))


def _stored_tables(model: Any) -> tuple[np.ndarray, ...]:
    """Views of the probabilities, successors and rewards, each by `[state, action, outcome]`."""
    pairs, dense = (model.n_states, model.n_actions), isinstance(model, DiscreteMDP)
    full = (*pairs, model.n_states) if dense else (*pairs, *np.shape(model.probs)[-1:])
    shapes = {name: [full] for name in (["T"] if dense else ["probs", "successors"])}
    shapes |= {"rewards": [pairs, full], "terminal": [pairs[:1]], "mask": [pairs]}
    for name, allowed in shapes.items():
        if (shape := np.shape(getattr(model, name))) not in allowed:
            raise ValueError(f"{name} has shape {shape}, not {' or '.join(map(str, allowed))}.")
    probs, successors = (
        (model.T, np.arange(model.n_states)) if dense else (model.probs, model.successors)
    )
    probs = np.asarray(probs, np.result_type(np.float32, np.asarray(probs)))
    return np.broadcast_arrays(probs, np.asarray(successors), np.atleast_3d(model.rewards))

"""From a concrete finite MDP to its `Rows`, with NumPy alone if it stores its tables."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ..._numerics.arrays import unit_roundoff
from ...core import FiniteProblem
from ...core._errors import ROW_TOLERANCE, is_distribution
from ...core._interfaces import given_start
from .._mdp.convert import to_sparse
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import is_stored
from .graph import runs, spans
from .rows import ByRow, Rows, StateFlags, Vector

# The roundoffs by which a constructor lets a row miss 1, beyond those of its sum.
_MOST_MISSED = 64


class HostMDP(NamedTuple):
    """A model's rows, and what ties them to its tables.

    Attributes:
        pairs: `state * n_actions + action` of each row. Only available actions have one.
        misses: How far each stored row's sum is from 1.
        dtype: The model's own type.
    """

    rows: Rows
    pairs: Int[np.ndarray, " row"]
    misses: ByRow
    n_actions: int
    gamma: float
    start: Vector
    terminal: StateFlags
    dtype: np.dtype

    def table(self, by_row: ByRow, unavailable: float = -np.inf) -> Float[np.ndarray, "s a"]:
        """A number for each row, by state and action."""
        table = np.full(self.rows.n_states * self.n_actions, unavailable, by_row.dtype)
        table[self.pairs] = by_row
        return table.reshape(-1, self.n_actions)

    def shares(self, policy: Any) -> ByRow | None:
        """The chance of each row under `actions[s]` or `probabilities[s, a]`, if that is valid."""
        policy, states, count = np.asarray(policy), self.rows.states, self.rows.n_states
        if policy.shape == (count,):
            shares = 1.0 * (policy[states] == self.pairs - states * self.n_actions)
        elif policy.shape == (count, self.n_actions):
            policy = np.where(self.terminal[:, None], 0, policy)
            shares = policy.ravel()[self.pairs].astype(float)
            if not (shares >= 0).all() or np.count_nonzero(shares) != np.count_nonzero(policy):
                return None
        else:
            return None
        # Any row will do at a terminal state.
        ended = np.flatnonzero(self.terminal[states])
        shares[ended] = np.diff(states[ended], prepend=-1) > 0
        sums = np.bincount(states, shares)
        return shares / sums[states] if (abs(sums - 1) <= ROW_TOLERANCE).all() else None


@np.errstate(all="ignore")
def read_rows(problem: FiniteProblem, *, ends: bool = True) -> HostMDP | None:
    """The problem with its rows normalised, or `None` if it is not valid.

    It is `None` too if a row misses 1 by more than rounding, as only one can that was changed
    behind the constructor's back. The device takes such a row as it stands.

    Args:
        ends: Whether `gamma` and terminal states make leaks. If not, the rows go on for ever, as
            they do for the long-run average.
    """
    _keep_freed_memory()
    model: Any = problem if is_stored(problem) else to_sparse(problem)
    dtype = jax.dtypes.canonicalize_dtype(model.rewards.dtype)
    terminal, start = np.asarray(model.terminal), np.asarray(given_start(model), float)
    gamma, u = float(np.asarray(model.gamma, dtype)), unit_roundoff(dtype)
    shape = model.n_states, model.n_actions
    mask = np.ones(shape, bool) if model._mask is None else np.asarray(model._mask)
    if not (start.shape == terminal.shape == shape[:1] and mask.shape == shape):
        return None
    pairs = np.flatnonzero(mask)
    states = pairs // shape[1]
    if (entries := _entries(model, pairs)) is None:
        return None
    owners, columns, probs, paid = entries
    sums = np.bincount(owners, probs, len(pairs))
    valid = 0 <= gamma <= 1 and is_distribution(start) and probs.min(initial=0) >= 0
    if not (valid and len(runs(states)) == shape[0] + 1 and len(pairs)):
        return None
    miss = (misses := abs(sums - 1)).max()
    if not (miss <= _MOST_MISSED * u or miss <= (_MOST_MISSED + np.bincount(owners).max()) * u):
        return None

    probs, ended = probs / sums[owners] if miss else probs, np.flatnonzero(terminal[states])
    if paid is None:
        rewards = np.asarray(model.rewards).ravel()[pairs].astype(float, copy=False)
        sizes = abs(rewards)
    else:
        rewards, sizes = (np.bincount(owners, probs * x, len(pairs)) for x in (paid, abs(paid)))
    rewards[ended] = sizes[ended] = 0
    at, which = spans(*np.searchsorted(owners, [ended, ended + 1]))
    columns[at] = states[ended[which]]
    # A probability was rounded once, its row's sum too, and then a reward or the discount.
    how = {"sizes": sizes, "terminal": terminal if ends else None, "roundoff": 3.01 * u}
    rows = Rows.of(states, owners, columns, probs, rewards, **how)
    if ends and gamma < 1:
        rows = rows.discounted(gamma, 1 - gamma, u * gamma)
    return HostMDP(rows, pairs, misses, shape[1], gamma, start / start.sum(), terminal, dtype)


@functools.cache
def _keep_freed_memory() -> None:
    """Once glibc has freed so large a block, it reuses smaller ones and does not map each afresh.

    That would take a third of the time of a solve with 1e5 states. The block is never touched.
    """
    np.empty(2**25 - 2**16, np.uint8)


def _entries(model: Any, pairs: Int[np.ndarray, " row"]) -> tuple[Any, ...] | None:
    """The row, successor, probability and any reward of each possible outcome of these pairs."""
    dense, n = isinstance(model, DiscreteMDP), model.n_states
    table, rewards = np.asarray(model.T if dense else model.probs), np.asarray(model.rewards)
    successors, more = (None, None) if dense else (np.asarray(model.successors), model.overflow)
    width, shape = table.shape[-1], (n, model.n_actions)
    if table.shape != ((*shape, n) if successors is None else (*shape, successors.shape[-1])):
        return None
    if rewards.shape not in (shape, table.shape) or not np.isfinite(rewards).all():
        return None
    table = table.reshape(-1, width)
    listed = table if len(pairs) == len(table) else table.take(pairs, 0)
    at = np.flatnonzero(listed != 0)
    owners = at // width
    columns, probs = at - owners * width, listed.ravel()[at].astype(float, copy=False)
    at = pairs[owners] * width + columns
    paid = rewards.ravel()[at] if rewards.ndim == 3 else None
    if successors is None:
        return owners, columns, probs, paid
    if successors.min() < 0 or successors.max() >= n:
        return None
    entries = owners, successors.ravel()[at], probs, paid
    if more is None:
        return entries

    more, rows = jax.tree.map(np.asarray, more), np.full(len(table), -1)
    if more.successors.min(initial=0) < 0 or more.successors.max(initial=0) >= n:
        return None
    if paid is not None and not np.isfinite(more.rewards).all():
        return None
    rows[pairs] = np.arange(len(pairs))
    rest = rows[more.rows], more.successors, more.probs, more.rewards
    at = np.flatnonzero((rest[0] >= 0) & (more.probs != 0))
    order = np.argsort(np.append(owners, rest[0][at]), kind="stable")
    both = zip(entries, rest, strict=True)
    return tuple(None if x is None else np.append(x, y[at])[order] for x, y in both)

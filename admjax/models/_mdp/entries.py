"""A model as a flat list of outcomes, on the host: the form that builders and checks share."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import array_module
from ...core import FiniteProblem
from ...core._interfaces import Outcomes, action_mask, settled_outcomes
from ...core._pytrees import overrides
from .._checks import was_checked
from .dense import DiscreteMDP
from .overflow import Overflow
from .sparse import SparseMDP

# Rows are padded to one width while that takes at most this many slots per outcome.
_MOST_PADDING = 4
_ALWAYS_PAD_SLOTS = 2**16
# Solutions hold a number for each state and action, so their count is limited too.
MOST_PAIRS = 10**8


class Entries(NamedTuple):
    """One item for each outcome. `rewards` is by outcome, or an `[s, a]` table."""

    states: Int[np.ndarray, " n"]
    actions: Int[np.ndarray, " n"]
    successors: Int[np.ndarray, " n"]
    probs: Float[np.ndarray, " n"]
    rewards: Float[np.ndarray, " n"] | Float[np.ndarray, "s a"]


def refuse_huge_sparse(n_states: int, n_actions: int) -> None:
    """Refuse a model whose `[s, a]` tables could not reasonably fit."""
    if n_states * n_actions > MOST_PAIRS:
        raise ValueError(
            f"{n_states} states and {n_actions} actions make {n_states * n_actions:.3g} pairs, "
            f"past the limit of {MOST_PAIRS:.0e}."
        )


def from_entries(
    entries: Entries,
    shape: tuple[int, int],
    gamma: Any,
    kind: type[SparseMDP] = SparseMDP,
    **keywords: Any,
) -> SparseMDP:
    """A validated model whose memory is in proportion to its pairs and outcomes.

    The probabilities and rewards may be traced.
    """
    refuse_huge_sparse(*shape)
    n_rows = shape[0] * shape[1]
    rows = entries.states.astype(np.int64) * shape[1] + entries.actions
    order = np.argsort(rows, kind="stable")
    rows, counts = rows[order], np.bincount(rows, minlength=n_rows)
    slots = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    width = _padded_width(counts)
    padded, by_outcome = slots < width, entries.rewards.ndim == 1

    # Padding reads the zero that `table` appends.
    sources = np.full((n_rows, width), len(rows))
    sources[rows[padded], slots[padded]] = order[padded]

    def table(values: Any) -> Any:
        return array_module(values).pad(values, (0, 1))[sources.reshape(*shape, width)]

    overflow = None
    if not padded.all():
        rest = order[~padded]
        spilled: Any = rows[~padded], entries.successors[rest], entries.probs[rest]
        paid: Any = entries.rewards[rest] if by_outcome else None
        overflow = Overflow(*spilled, paid, int(counts.max()) - width)  # pyright: ignore[reportCallIssue]
    rewards = table(entries.rewards) if by_outcome else entries.rewards
    tables = table(entries.successors), table(entries.probs), rewards
    return kind(*tables, gamma, overflow=overflow, **keywords)


def with_endings(
    entries: Entries, ends: Bool[np.ndarray, " n"], terminal: Bool[np.ndarray, " s"]
) -> tuple[Entries, Bool[np.ndarray, " s_or_more"]]:
    """Outcomes that end an episode, as moves to terminal states. Their successor may be -1.

    The state that such an outcome reaches is terminal if it has nothing more to earn or pay. If it
    has, the outcome leads to an added last state instead.
    """
    states, reached, count = entries.states, entries.successors, len(terminal)
    earning = (entries.rewards != 0) | ~(ends | (reached == states))
    spent = np.bincount(states[earning], minlength=count) == 0
    terminal = terminal | (spent & np.isin(np.arange(count), reached[ends]))
    rerouted = ends & ~np.append(terminal, False)[reached]
    terminal = np.append(terminal, True) if rerouted.any() else terminal
    return entries._replace(successors=np.where(rerouted, count, reached)), terminal


def to_entries(model: DiscreteMDP | SparseMDP) -> Entries:
    """The outcomes of a concrete model whose probability is not exactly 0."""
    rewards = np.asarray(model.rewards)
    probs = np.asarray(model.T if isinstance(model, DiscreteMDP) else model.probs)
    at = states, actions, slots = np.nonzero(probs)
    reached = slots if isinstance(model, DiscreteMDP) else np.asarray(model.successors)[at]
    entries = Entries(
        states, actions, reached, probs[at], rewards[at] if rewards.ndim == 3 else rewards
    )
    if isinstance(model, DiscreteMDP) or model.overflow is None:
        return entries
    possible = np.asarray(model.overflow.probs) != 0
    more = jax.tree.map(lambda leaf: np.asarray(leaf)[possible], model.overflow)
    rest = (*np.divmod(more.rows, model.n_actions), more.successors, more.probs, more.rewards)
    return Entries(
        *(a if b is None else np.append(a, b) for a, b in zip(entries, rest, strict=True))
    )


def is_stored(problem: FiniteProblem) -> bool:
    """Whether the problem's tables are its dynamics: no subclass has redefined them."""
    return any(
        isinstance(problem, kind)
        and not overrides(problem, kind, "outcomes", "is_terminal", "available")
        for kind in (DiscreteMDP, SparseMDP)
    )


def has_checked_rows(problem: FiniteProblem) -> bool:
    """Whether the problem's transitions are the very arrays that a constructor checked."""
    if not is_stored(problem):
        return False
    model: Any = problem
    tables = [model.T] if isinstance(model, DiscreteMDP) else [model.successors, model.probs]
    return all(map(was_checked, tables))


def outcome_tables(problem: FiniteProblem, states: Int[Array, " n"]) -> Outcomes:
    """The settled outcomes of every action in these states, by `[state, action, outcome]`."""
    one = functools.partial(settled_outcomes, problem)
    actions = jnp.arange(problem.n_actions, dtype=jnp.int32)
    probs, successors, rewards = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(states, actions)
    # A formula need not be defined for an outcome that cannot happen.
    return probs, successors, jnp.where((probs == 0) & ~jnp.isfinite(rewards), 0, rewards)


def outcome_shape(problem: FiniteProblem) -> jax.ShapeDtypeStruct:
    """The shape and type of one row of probabilities."""
    index = jax.ShapeDtypeStruct((), np.int32)
    return eqx.filter_eval_shape(settled_outcomes, problem, index, index)[0]


def state_flags(problem: FiniteProblem) -> tuple[Array, Array]:
    """Which states are terminal, and which actions each offers."""
    states = jnp.arange(problem.n_states, dtype=jnp.int32)
    terminal = jax.vmap(lambda state: jnp.asarray(problem.is_terminal(state), bool))(states)
    mask = jax.vmap(functools.partial(action_mask, problem))(states)
    return terminal, mask | (terminal & ~mask.any(1))[:, None]


def _padded_width(counts: np.ndarray) -> int:
    widest, total = max(int(counts.max(initial=0)), 1), int(counts.sum())
    if widest * len(counts) <= max(_MOST_PADDING * max(total, len(counts)), _ALWAYS_PAD_SLOTS):
        return widest
    # The widest column that a quarter of the rows fill; an overflow entry costs about four slots.
    return max(int(np.quantile(counts, 1 - 1 / _MOST_PADDING)), 1)

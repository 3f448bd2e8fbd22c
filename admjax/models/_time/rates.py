"""The finite MDP in continuous time, given by the rates of its jumps."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..._numerics.arrays import array_module, float_dtype, is_traced
from ...core import Uniform, replace
from ...core._errors import ROW_TOLERANCE, check_keywords, name_of, name_of_pair
from ...core._pytrees import default, stored_as
from .._checks import validation
from .._checks.validation import Table
from .._labels.labels import as_labels
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import Entries, from_entries
from .._mdp.matrices import holds_sparse, scipy_entries
from .._mdp.sparse import SparseMDP
from .semi_markov import KEYWORDS, SemiMarkovMDP, Sojourns


def from_rates(
    rates: Any,
    reward_rates: Table,
    discount_rate: Table = 0.0,
    *,
    successors: Table | None = None,
    **keywords: Any,
) -> SemiMarkovMDP:
    """An MDP in continuous time, which jumps from `s` to `s'` at `rates[s, a, s']`.

        discount_rate U(s) = max_a reward_rates(s, a) + sum_s' rates(s, a, s') (U(s') - U(s))

    An action is chosen on entering a state and held until the next jump, which comes after an
    exponential wait. With `average=True`, `solve` maximises the reward per unit of time. The rates
    may differ by many orders of magnitude. The result's `T` says where each jump leads, and its
    `durations` are the mean waits (Puterman, section 11.5).

    Args:
        rates: An array `[s, a, s']`, or SciPy matrices as for `from_scipy`. The rate from a state
            to itself plays no part, so a generator matrix will do. A row may be all 0.
        reward_rates: The reward per unit of time, by `[s]` or `[s, a]`.
        discount_rate: A reward at time `t` is worth `exp(-discount_rate t)`.
        successors: As for `SparseMDP`, with a rate in place of each probability.
        **keywords: `start`, `terminal`, `mask`, `states`, `actions` and `grid`, as for
            `DiscreteMDP`.

    Example:
        >>> import admjax as adm
        >>> # A machine earns 10 an hour. It fails once in 4 hours, and is mended in 1.
        >>> machine = adm.models.from_rates([[[0, 0.25]], [[1, 0]]], [10, 0])
        >>> float(adm.solve(machine, average=True).gain)
        8.0
    """
    return ContinuousTimeMDP(rates, reward_rates, discount_rate, successors=successors, **keywords)


@stored_as("models.ContinuousTimeMDP")
class ContinuousTimeMDP(SemiMarkovMDP):
    """What `from_rates` returns. The rewards of its tables are per unit of time."""

    _from_rates: ClassVar[bool] = True
    noise = default(lambda self: Uniform((2,)))

    def __init__(
        self,
        rates: Any,
        reward_rates: Table,
        discount_rate: Table = 0.0,
        *,
        successors: Table | None = None,
        **keywords: Any,
    ) -> None:
        check_keywords(keywords, KEYWORDS)
        if isinstance(rates, ContinuousTimeMDP):
            rewards = _by_pair(reward_rates, rates.durations.shape)
            self._tables = replace(rates._tables, rewards=rewards, **keywords)
            waits = rates.durations
        else:
            read = _from_matrices if successors is None and holds_sparse(rates) else _from_arrays
            self._tables, waits = read(rates, reward_rates, successors, keywords)
        self._init_times(waits, discount_rate)

    @staticmethod
    def _sojourns(R: Any, durations: Any, rate: Any) -> Sojourns:
        discounts = 1 / (1 + rate * durations)
        return Sojourns(R * (durations * discounts), discounts, rate * durations * discounts)

    def _wait(self, duration: Array, paid: Array, noise: PyTree) -> tuple[Array, Array]:
        wait = -duration * jnp.log1p(-noise[1])
        exponent = self.discount_rate * wait
        is_short = exponent < 1e-6
        long = jnp.where(is_short, 1, exponent)
        return wait, paid * wait * jnp.where(is_short, 1 - exponent / 2, -jnp.expm1(-long) / long)

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        own = {"rates": self, "reward_rates": self._tables.rewards}
        return own | {"discount_rate": self.discount_rate} | self._keywords()


def _from_arrays(
    rates: Any, reward_rates: Any, successors: Any, keywords: dict[str, Any]
) -> tuple[DiscreteMDP | SparseMDP, Any]:
    dtype, rates = float_dtype(rates, reward_rates), validation.as_array("rates", rates)
    if successors is None:
        if rates.ndim != 3 or rates.shape[0] != rates.shape[2]:
            raise ValueError(
                f"rates must have shape [state, action, next state], not {rates.shape}."
            )
        reached = np.broadcast_to(np.arange(len(rates)), rates.shape)
    else:
        reached = validation.as_array("successors", successors)
        if rates.ndim != 3 or reached.shape != rates.shape:
            raise ValueError(
                "successors and rates must share a shape [state, action, outcome], not "
                f"{reached.shape} and {rates.shape}."
            )
    shape, own = rates.shape[:2], np.arange(len(rates))[:, None, None]
    at = [np.broadcast_to(index, rates.shape) for index in (own, np.arange(shape[1])[:, None])]
    entries = Entries(at[0], at[1], reached, rates, _by_pair(reward_rates, shape))
    probs, stays, waits = _jumps(entries, lambda x: x.sum(-1), lambda x: x[..., None], keywords)
    if successors is None:
        T = array_module(probs).where(reached == own, stays[..., None], probs)
        return DiscreteMDP(T.astype(dtype), _typed(entries.rewards, dtype), 1.0, **keywords), waits
    # One more outcome holds the row of a state that is never left.
    reached = array_module(reached).dstack([reached, at[0][..., :1]])
    probs = array_module(probs).dstack([probs, stays]).astype(dtype)
    return SparseMDP(reached, probs, _typed(entries.rewards, dtype), 1.0, **keywords), waits


def _from_matrices(
    rates: Any, reward_rates: Any, _: Any, keywords: dict[str, Any]
) -> tuple[SparseMDP, Any]:
    table, shape, (states, actions, reached) = scipy_entries("rates", rates)
    dtype, rows = float_dtype(table, reward_rates), states.astype(np.int64) * shape[1] + actions
    entries = Entries(states, actions, reached, table.data, _by_pair(reward_rates, shape))

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows, values, shape[0] * shape[1]).reshape(shape)

    if is_traced(keywords.get("terminal"), keywords.get("mask")):
        raise ValueError("Beside SciPy matrices, terminal and mask cannot be traced.")
    probs, stays, waits = _jumps(entries, total, lambda x: x.ravel()[rows], keywords)
    idle, moves = np.nonzero(stays), probs > 0
    columns = zip((states, actions, reached, probs), (*idle, idle[0], stays[idle]), strict=True)
    *places, probs = (np.append(first[moves], second) for first, second in columns)
    entries = Entries(*places, probs.astype(dtype), _typed(entries.rewards, dtype))  # pyright: ignore[reportCallIssue]
    return from_entries(entries, shape, 1.0, **keywords), waits


def _jumps(
    entries: Entries,
    total: Callable[[Any], Any],
    spread: Callable[[Any], Any],
    keywords: dict[str, Any],
) -> tuple[Any, Any, Any]:
    """The probability of each entry, and for each row that of staying and the mean wait.

    Args:
        entries: With rates as their `probs`.
        total, spread: From the entries to the sum of each row, and from the rows to their entries.
        keywords: Their labels are read in place, since they may be iterators.
    """
    shape, terminal, mask = entries.rewards.shape, keywords.get("terminal"), keywords.get("mask")
    for name, count in zip(("states", "actions"), shape, strict=True):
        keywords[name] = as_labels(name, keywords.get(name), count)
    labels, unused = (keywords["states"], keywords["actions"]), np.zeros(shape, bool)
    if terminal is not None:
        unused = unused | validation.as_flags("terminal", terminal, shape[:1])[:, None]
    if mask is not None:
        unused = unused | ~validation.as_flags("mask", mask, shape)

    xp, stays = array_module(entries[:4], unused), entries.successors == entries.states
    rates = entries.probs if xp is jnp else entries.probs.astype(float)
    rates = xp.where(spread(unused) & ~((rates >= 0) & (rates < np.inf)), 0, rates)
    moves = xp.where(stays, 0, rates)
    validation.refuse(
        ~((moves >= 0) & (abs(rates) < np.inf)),
        lambda *at: (
            f"The rate at {name_of_pair(*labels, entries.states[at], entries.actions[at])}, to "
            f"{name_of('state', labels[0], entries.successors[at])} is {rates[at]:g}, but it must "
            "be finite and at least 0."
        ),
    )
    leaving, diagonal = total(moves), total(xp.where(stays, rates, 0))
    validation.refuse(
        (diagonal < 0) & (abs(diagonal + leaving) > ROW_TOLERANCE * leaving),
        lambda *at: (
            f"At {name_of_pair(*labels, *at)}, the rate to the state itself is {diagonal[at]:g}, "
            f"but the others sum to {leaving[at]:g}. In a generator they add up to 0."
        ),
    )
    # A state that is never left jumps to itself, which changes no value, as slowly as any state.
    slowest = xp.where(leaving > 0, leaving, np.inf).min()
    idling = xp.where(leaving == 0, xp.where(slowest < np.inf, slowest, 1), 0)
    leaving += idling
    return moves / spread(leaving), idling / leaving, 1 / leaving


def _by_pair(reward_rates: Any, shape: tuple[int, ...]) -> Any:
    rewards = validation.as_array("reward_rates", reward_rates)
    if rewards.shape not in (shape[:1], shape):
        raise ValueError(
            f"reward_rates must have shape {shape[:1]} or {shape}, not {rewards.shape}."
        )
    return array_module(rewards).broadcast_to(rewards.reshape(shape[0], -1), shape)


def _typed(rewards: Any, dtype: Any) -> Any:
    """A list was read as float64, which would widen a model that was given in float32."""
    narrows = rewards.dtype.kind == "f" and float_dtype(rewards) != dtype
    return rewards.astype(dtype) if narrows else rewards

"""Where undiscounted values diverge, found on the host.

An end component is a set of states, with some of their actions, that a policy can stay in for
ever and visit all of. Values diverge upwards in one whose best mean reward, its gain, is positive.
They diverge downwards in states that reach no terminal state and only negative gains.
"""

import math
import time
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._mdp.entries import Entries
from .graph import StateGraph
from .reachability import repeatable
from .rows import Rows

MOST_SECONDS = 20
_MOST_SWEEPS = 100
# A gain this small beside the component's largest reward is taken as 0, even in float64.
_LEAST_GAIN = 1e-9


class _Choices(NamedTuple):
    """State-action pairs in state order: the successors and expected reward of each."""

    states: Int[np.ndarray, " n"]
    actions: Int[np.ndarray, " n"]
    P: Any
    R: Float[np.ndarray, " n"]

    def where(self, keep: Bool[np.ndarray, " n"]) -> "_Choices":
        return _Choices(*(part[keep] for part in self))


def end_component_labels(states: Int[np.ndarray, " n"], P: Any) -> Int[np.ndarray, " n"]:
    """A label for the maximal end component of each choice, or -1 if it is in none.

    Choice `i` belongs to `states[i]`, which are in order, and has the outcomes in row `i` of the
    CSR array `P`.
    """
    return _labels(states, P, math.inf)


def diverging_states(
    outcomes: Entries, n_actions: int, can_end: Bool[np.ndarray, " s"]
) -> tuple[Bool[np.ndarray, " s"], Bool[np.ndarray, " s"]]:
    """The states on cycles that gain reward for ever, and those that can only lose it for ever.

    Args:
        outcomes: Every possible outcome at the states that are not terminal, with its reward.
        n_actions: The number of actions.
        can_end: Which states can reach a terminal state.

    Raises:
        TimeoutError: After `MOST_SECONDS`.
    """
    deadline = time.monotonic() + MOST_SECONDS
    rounding = 8 * float(np.finfo(outcomes.probs.dtype).eps)
    choices = _as_choices(outcomes, n_actions, len(can_end), rounding)
    gaining, free = np.zeros_like(can_end), np.zeros_like(can_end)

    # Without costs, signs settle the gain however rarely its reward comes round.
    costless = choices.where(choices.R >= 0)
    loops, labels = _end_components(
        costless, (costless.R > 0) | ~can_end[costless.states], deadline
    )
    free[loops.states] = True
    gaining[loops.states] = np.isin(labels, labels[loops.R > 0])

    loops, labels = _end_components(choices, choices.R > 0, deadline)
    mixed = ~np.isin(labels, labels[gaining[loops.states]])
    if mixed.any():
        loops = loops.where(mixed)
        signs = _gain_signs(loops, labels[mixed], max(rounding, _LEAST_GAIN), deadline)
        gaining[loops.states[signs > 0]] = free[loops.states[signs >= 0]] = True

    graph = StateGraph(can_end | free, len(outcomes.states))
    graph.add(range(len(can_end)), outcomes.states, outcomes.successors)
    return gaining, ~graph.reaching_exit()


def _as_choices(outcomes: Entries, n_actions: int, n_states: int, rounding: float) -> _Choices:
    from scipy.sparse import csr_array

    pairs = outcomes.states.astype(np.int64) * n_actions + outcomes.actions
    pairs, rows = np.unique(pairs, return_inverse=True)
    probs = outcomes.probs / np.bincount(rows, outcomes.probs)[rows]
    paid = probs * outcomes.rewards
    R = np.bincount(rows, paid)
    # A fair bet pays 0, whichever way its terms round.
    R = np.where(abs(R) <= rounding * np.bincount(rows, abs(paid)), 0, R)
    P = csr_array((probs, (rows, outcomes.successors)), shape=(len(pairs), n_states))
    return _Choices(pairs // n_actions, pairs % n_actions, P, R)


def _end_components(
    choices: _Choices, wanted: Bool[np.ndarray, " n"], deadline: float
) -> tuple[_Choices, Int[np.ndarray, " m"]]:
    """The choices in maximal end components that hold a `wanted` one, and a label for each."""
    if not wanted.any():
        return choices.where(wanted), np.zeros(0, int)
    labels = _labels(choices.states, choices.P, deadline)
    keep = np.isin(labels, labels[wanted & (labels >= 0)])
    return choices.where(keep), labels[keep]


def _labels(states: Int[np.ndarray, " n"], P: Any, deadline: float) -> Int[np.ndarray, " n"]:
    rows, everything = Rows.of_matrix(P, states=states), np.ones(len(states), bool)
    inside, labels = repeatable(rows, everything, lambda: _seconds_left(deadline))
    return np.where(inside, labels[states], -1)


def _gain_signs(
    loops: _Choices, labels: Int[np.ndarray, " n"], tol: float, deadline: float
) -> Float[np.ndarray, " n"]:
    """The sign of the gain of each choice's end component."""

    def sign(gains: np.ndarray) -> np.ndarray:
        return np.sign(gains) * (abs(gains) > tol)

    labels = np.unique(labels, return_inverse=True)[1]
    loops = loops._replace(R=loops.R / _largest(abs(loops.R), labels)[labels])
    states, firsts = np.unique(loops.states, return_index=True)
    U, signs = np.zeros(loops.P.shape[1]), np.full(len(labels), np.nan)
    for _ in range(_MOST_SWEEPS):
        _seconds_left(deadline)
        # The gain lies between the least and the largest change. Half steps damp periodic chains.
        change = np.maximum.reduceat(loops.R + loops.P @ U, firsts) - U[states]
        U[states] += change / 2
        low, high = -_largest(-change, labels[firsts]), _largest(change, labels[firsts])
        signs = np.where(sign(low) == sign(high), sign(low), np.nan)[labels]
        if not np.isnan(signs).any():
            return signs
    undecided = np.isnan(signs)
    signs[undecided] = sign(_exact_gains(loops.where(undecided), labels[undecided], deadline))
    return signs


def _exact_gains(
    loops: _Choices, labels: Int[np.ndarray, " n"], deadline: float
) -> Float[np.ndarray, " n"]:
    """The gain of each choice's end component, by the linear program over steady flows."""
    from scipy.optimize import linprog
    from scipy.sparse import csr_array, vstack

    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ones, columns = np.ones(len(labels)), np.arange(len(labels))
    balance = csr_array((ones, (loops.states, columns)), shape=loops.P.T.shape) - loops.P.T
    # Flows of mean 1, and not of sum 1, stay clear of the solver's absolute tolerances.
    result = linprog(
        -loops.R,
        A_eq=vstack([balance, csr_array((ones, (labels, columns)))]),
        b_eq=np.append(np.zeros(loops.P.shape[1]), sizes),
        options={"time_limit": _seconds_left(deadline)},
    )
    if not result.success:
        raise TimeoutError(result.message)
    return (np.bincount(labels, result.x * loops.R) / sizes)[labels]


def _largest(values: Float[np.ndarray, " n"], labels: Int[np.ndarray, " n"]) -> np.ndarray:
    largest = np.full(labels.max() + 1, -np.inf)
    np.maximum.at(largest, labels, values)
    return largest


def _seconds_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left

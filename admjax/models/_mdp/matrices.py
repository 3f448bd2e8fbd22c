"""Finite MDPs from SciPy matrices, and from the arrays of pymdptoolbox and QuantEcon."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from ..._numerics.arrays import array_module
from .._checks import validation
from .dense import DiscreteMDP
from .entries import MOST_PAIRS, Entries, from_entries, refuse_huge_sparse
from .sparse import SparseMDP


def from_scipy(matrices: Any, rewards: Any, gamma: ArrayLike, **keywords: Any) -> SparseMDP:
    """A model from SciPy sparse matrices of any format, which are left as they are.

    Args:
        matrices: One `[s, s']` matrix for each action, or a single matrix whose row
            `s * n_actions + a` holds `T[s, a]`. Entries stored twice add.
        rewards: By `[s]` or `[s, a]`; or by outcome, dense or sparse, laid out like `matrices`.
        gamma: The discount, from 0 to 1.
        **keywords: Those of `DiscreteMDP`.

    Example:
        >>> import admjax as adm, scipy.sparse
        >>> stay, swap = scipy.sparse.eye_array(2), scipy.sparse.csr_array([[0, 1], [1, 0]])
        >>> adm.models.from_scipy([stay, swap], [0.0, 1.0], 0.9).successors[..., 0].tolist()
        [[0, 1], [1, 0]]
    """
    table, shape, places = scipy_entries("matrices", matrices)
    paid = _rewards("rewards", rewards, shape, table.shape)
    paid = _by_pair(paid, shape) if paid.shape in (shape[:1], shape) else _at(paid, table.coords)
    return from_entries(Entries(*places, table.data, paid), shape, gamma, **keywords)


def scipy_entries(name: str, matrices: Any) -> tuple[Any, tuple[int, int], tuple[Any, Any, Any]]:
    """Their COO array, the states and actions, and each entry's state, action and next state."""
    table = _coordinates(name, matrices)
    if table.ndim == 3 and table.shape[1] == table.shape[2]:
        shape, (actions, states, successors) = (table.shape[1], table.shape[0]), table.coords
    elif table.ndim == 2 and table.shape[1] and table.shape[0] % table.shape[1] == 0:
        shape, successors = (table.shape[1], table.shape[0] // table.shape[1]), table.col
        states, actions = np.divmod(table.row, shape[1])
    else:
        raise ValueError(
            f"{name} must be one [state, next state] matrix for each action, or a single "
            f"[state * action, next state] matrix, but the shape is {table.shape}."
        )
    refuse_huge_sparse(*shape)
    return table, shape, (states, actions, successors)


def from_mdptoolbox(P: Any, R: Any, gamma: ArrayLike, **keywords: Any) -> DiscreteMDP | SparseMDP:
    """A model from the arguments of pymdptoolbox's solvers. It is sparse if `P` is.

    Args:
        P: An `[a, s, s']` array, or a dense or sparse `[s, s']` matrix for each action.
        R: By `[s]` or `[s, a]`, or by outcome in any form of `P`.
        gamma: The discount, from 0 to 1.
        **keywords: Those of `DiscreteMDP`.

    Example:
        >>> import admjax as adm
        >>> wait, cut = [[0.1, 0.9], [0.1, 0.9]], [[1, 0], [1, 0]]
        >>> adm.models.from_mdptoolbox([wait, cut], [[0, 0], [4, 2]], 0.9).T[0, 1].tolist()
        [1.0, 0.0]
    """
    if holds_sparse(P):
        return from_scipy(P, R, gamma, **keywords)
    T = _dense("P", P)
    if T.ndim != 3 or T.shape[1] != T.shape[2]:
        raise ValueError(f"P must have shape [action, state, next state], not {T.shape}.")
    shape = T.shape[1], T.shape[0]
    paid = _rewards("R", R, shape, T.shape)
    paid = _by_pair(paid, shape) if paid.ndim < 3 else _dense("R", paid).swapaxes(0, 1)
    return DiscreteMDP(T.swapaxes(0, 1), paid, gamma, **keywords)


def from_quantecon(
    R: Any, Q: Any, beta: ArrayLike, s_indices: Any = None, a_indices: Any = None, **keywords: Any
) -> DiscreteMDP | SparseMDP:
    """A model from the arguments of QuantEcon's `DiscreteDP`. It is sparse if they list pairs.

    An action is unavailable where its pair is not listed or its reward is `-inf`.

    Args:
        R: Rewards by `[s, a]`, or one for each listed pair.
        Q: Probabilities by `[s, a, s']`, or a dense or sparse row for each listed pair.
        beta: The discount, from 0 to 1.
        s_indices: The state of each pair, in any order.
        a_indices: The action of each pair.
        **keywords: Those of `DiscreteMDP`. A `mask` removes further actions.

    Example:
        >>> import admjax as adm
        >>> Q = [[0.5, 0.5], [0, 1], [0, 1]]
        >>> adm.models.from_quantecon([5, 10, -1], Q, 0.95, [0, 0, 1], [0, 1, 0]).mask.tolist()
        [[True, True], [True, False]]
    """
    R = validation.as_array("R", R)
    if s_indices is None and a_indices is None and R.ndim == 2 and not holds_sparse(Q):
        return DiscreteMDP(Q, R, beta, **_with_feasible(R, keywords))
    if s_indices is None or a_indices is None:
        raise ValueError(
            "Give R[s, a] and a dense Q[s, a, s'], or list pairs with both s_indices and a_indices."
        )
    table = _coordinates("Q", Q)
    if table.ndim != 2 or R.shape != table.shape[:1]:
        raise ValueError(
            f"R and Q must have shapes [pair] and [pair, next state], not {R.shape} and "
            f"{table.shape}."
        )
    states = _indices("s_indices", s_indices, len(R), table.shape[1])
    actions = _indices("a_indices", a_indices, len(R), MOST_PAIRS)
    shape = table.shape[1], int(actions.max(initial=0)) + 1
    refuse_huge_sparse(*shape)
    listed = np.full(shape, len(R))
    listed[states, actions] = np.arange(len(R))
    validation.refuse(
        listed[states, actions] != np.arange(len(R)),
        lambda pair: f"The pair of state {states[pair]}, action {actions[pair]} is listed twice.",
    )
    xp = array_module(R)
    paid = xp.where(listed < len(R), xp.pad(R, (0, 1))[listed], -np.inf)
    entries = Entries(states[table.row], actions[table.row], table.col, table.data, paid)
    return from_entries(entries, shape, beta, **_with_feasible(paid, keywords))


def _with_feasible(R: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    mask = ~array_module(R).isneginf(R)
    if keywords.get("mask") is not None:
        mask = mask & validation.as_flags("mask", keywords["mask"], R.shape)
    return keywords | {"mask": mask}


def _indices(name: str, given: Any, count: int, limit: int) -> Int[np.ndarray, " pair"]:
    indices = validation.as_array(name, given)
    if indices.shape != (count,) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must hold an integer for each of the {count} pairs, "
            f"but has shape {indices.shape} and type {indices.dtype}."
        )
    validation.refuse(
        (indices < 0) | (indices >= limit),
        lambda pair: f"{name}[{pair}] is {indices[pair]}, outside 0 to {limit - 1}.",
    )
    return indices.astype(np.int64)


def _is_list(value: Any) -> bool:
    """Whether `value` is a list, a tuple, or an object array that stands for one."""
    return isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)


def holds_sparse(value: Any) -> bool:
    """Whether `value` is a SciPy matrix, or a list with one."""
    return any(hasattr(part, "tocoo") for part in (value if _is_list(value) else [value]))


def _dense(name: str, value: Any) -> Any:
    if hasattr(value, "tocoo"):
        value = value.toarray()
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    return validation.as_array(name, value)


def _coordinates(name: str, value: Any) -> Any:
    """A sorted COO copy of an array or a list of matrices, with no repeats and no zeros."""
    from scipy.sparse import coo_array

    if _is_list(value) and holds_sparse(value):
        parts = [_coordinates(name, part) for part in value]
        for action, part in enumerate(parts):
            if part.shape != parts[0].shape:
                raise ValueError(
                    f"{name} has shape {part.shape} at action {action}, "
                    f"but {parts[0].shape} at action 0."
                )
        actions = np.arange(len(parts)).repeat([part.nnz for part in parts])
        coords = actions, *np.hstack([part.coords for part in parts])
        data = np.concatenate([part.data for part in parts])
        return coo_array((data, coords), shape=(len(parts), *parts[0].shape))
    table: Any = coo_array(value if holds_sparse(value) else _dense(name, value), copy=True)
    if table.dtype.kind != "f":
        table.data = table.data.astype(float)  # Repeats would wrap in a narrow type as they add.
    if table.ndim == 2 and table.shape[0] <= table.nnz:
        # The way through CSR sorts and adds in linear time, but stores a number for every row.
        table = table.tocsr().tocoo()
    else:
        table.sum_duplicates()
    table.eliminate_zeros()
    return table


def _rewards(name: str, value: Any, shape: tuple[int, int], by_outcome: tuple[int, ...]) -> Any:
    """Dense or COO rewards of one of the three shapes."""
    rewards = _coordinates(name, value) if holds_sparse(value) else _dense(name, value)
    if rewards.shape not in (shape[:1], shape, by_outcome):
        raise ValueError(
            f"{name} must have shape {shape[:1]}, {shape} or {by_outcome}, not {rewards.shape}."
        )
    return rewards


def _by_pair(rewards: Any, shape: tuple[int, int]) -> Any:
    rewards = _dense("rewards", rewards)
    return array_module(rewards).broadcast_to(rewards.reshape(shape[0], -1), shape)


def _at(table: Any, coords: tuple[np.ndarray, ...]) -> Any:
    """`table[coords]`, where a COO table is not made dense."""
    if not holds_sparse(table):
        return table[coords]
    stored, wanted = (np.ravel_multi_index(at, table.shape) for at in (table.coords, coords))
    found = np.searchsorted(stored, wanted)
    return np.where(np.append(stored, -1)[found] == wanted, np.pad(table.data, (0, 1))[found], 0)

"""Bounds that need no beliefs, from which the searches start."""

import numpy as np
from scipy import sparse

from ...models._host import reached_from
from .linear import Chain, from_above, from_below
from .rows import Numbers, Rows, lengths, row_numbers, rows_of, spread
from .tables import SearchTables

# The fast informed bound is left out past this many products a sweep, and stops at these in all.
_MOST_PRODUCTS, _ALL_PRODUCTS, _MOST_SWEEPS = 5e7, 3e8, 300


def blind(tables: SearchTables) -> Numbers:
    """Lower bounds on the value of repeating each action, by `[action, state]`."""
    T, n_states = tables.T, tables.n_states
    columns = T.indices + row_numbers(T) // n_states * n_states
    apart = rows_of(tables.gamma * T.data, columns, T.indptr, T.shape[0])
    rewards = tables.R.T.ravel()
    values = from_below(_chain(tables, apart), rewards, rewards, tables.small_value)
    return values.reshape(-1, n_states)


def fully_observed(tables: SearchTables) -> Numbers:
    """Upper bounds on the value of each action if states were seen, by `[action, state]`."""
    by_state = np.arange(tables.R.size).reshape(tables.n_actions, -1).T.ravel()
    chain = _chain(tables, tables.gamma * tables.T[by_state])
    values = from_above(chain, tables.R, tables.R.max(1), 0)
    return tables.up(tables.R + chain(values).reshape(tables.R.shape), values, tables.R).T


def informed(tables: SearchTables, Q: Numbers) -> Numbers:
    """`fully_observed`, lowered by sweeps of the fast informed bound. Each sweep leaves a bound."""
    T, n_states = tables.T, tables.n_states
    arrivals = row_numbers(T) // n_states * n_states + T.indices
    products = tables.n_actions * int(lengths(tables.emit)[arrivals].sum())
    if not 0 < products <= _MOST_PRODUCTS:
        return Q
    seen = tables.emit[arrivals]
    events = spread(row_numbers(T) * tables.n_observations, seen) + seen.indices
    events, rows = np.unique(events, return_inverse=True)
    entries = seen.data * spread(T.data, seen), (rows, spread(T.indices, seen))
    kernel: Rows = sparse.csr_array(entries, (len(events), n_states))
    pairs = events // tables.n_observations
    # A few huge penalties must not end the sweeps for all.
    span = min(np.ptp(Q), 100 * (Q.max() - np.median(Q)))
    for _ in range(min(int(_ALL_PRODUCTS / products), _MOST_SWEEPS)):
        tables.meter.spend(2 * products)
        later = kernel @ Q[0]
        for vector in Q[1:]:
            np.maximum(later, kernel @ vector, out=later)
        later = np.bincount(pairs, later, Q.size).reshape(Q.shape)
        new = tables.up(tables.R.T + tables.gamma * later, Q, tables.R, terms=tables.terms)
        Q, before = np.minimum(Q, new), Q
        if (before - Q <= 1e-6 * np.maximum(Q.max() - Q, span)).all():
            break
    return Q


def stays_known(tables: SearchTables, Q: Numbers) -> np.ndarray:
    """The states from which the best actions of `fully_observed` never lose track of the state.

    Its value is exact there.
    """
    actions, n_states = Q.argmax(0), tables.n_states
    moves = tables.T[actions * n_states + np.arange(n_states)]
    arrivals = spread(actions * n_states, moves) + moves.indices
    counts = rows_of(np.ones(moves.nnz), arrivals, moves.indptr, tables.emit.shape[0])
    explanations = counts @ (tables.emit > 0)
    unsure = np.isin(np.arange(n_states), row_numbers(explanations)[explanations.data > 1])
    return ~reached_from(moves.T.tocsr(), unsure)


def _chain(tables: SearchTables, moves: Rows) -> Chain:
    return Chain(moves, sparse.eye_array(moves.shape[1], format="csr"), tables)

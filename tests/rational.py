"""Badly scaled MDPs, and their answers in exact arithmetic."""

from fractions import Fraction

import numpy as np
from reference import A, Case, K, S

# With this discount the best policy is best for the total and for the average too (Blackwell).
ALMOST_ONE = 1 - Fraction(1, 10**80)

exactly = np.vectorize(Fraction, otypes=[object])


def wild_case(seed, *, terminal=None, rare=1e-9, sign=None):
    """Rewards from 1e-12 to 1e12, with rare outcomes, ties, masks and terminal states."""
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.full(K, 2.0), (S, A))
    probs[..., 1:] *= rng.choice([0, 0, rare, 1, 1], (S, A, K - 1))
    probs /= probs.sum(-1, keepdims=True)
    # Most moves stay low, so that the low states seldom reach the high ones.
    reach = np.where(rng.random((S, A, 1)) < 0.8, np.arange(S)[:, None, None] + 1, S)
    successors = (rng.random((S, A, K)) * reach).astype(np.int32)
    powers = rng.integers(-12, 13, (S, rng.choice([1, A]))) * (rng.random((S, 1)) < 0.6)
    signs = rng.choice([-1, -1, 0, 1], (S, A)) if sign is None else sign
    paid = signs * rng.integers(1, 4, (S, A)) * 10.0**powers
    mask = rng.random((S, A)) < 0.8
    mask[np.arange(S), rng.integers(0, A, S)] = True
    ends = np.arange(S) < (rng.integers(0, 2) if terminal is None else terminal)
    return Case(successors, probs, paid[..., None].repeat(K, 2), ends, mask)


def tables(case):
    T = exactly(case.T)
    T = T / np.where(case.terminal[:, None, None], 1, T.sum(-1, keepdims=True))
    return T, exactly(np.where(case.terminal[:, None], 0, case.rewards[..., 0]))


def _solved(matrix, sides):
    rows = np.column_stack([matrix, sides])
    for at in range(len(rows)):
        pivot = rows[at] / rows[at, at]
        rows = rows - rows[:, at, None] * pivot
        rows[at] = pivot
    return rows[:, len(rows) :].T


def policy_values(case, gamma, policy):
    """The policy's values, and the same for the sizes of its rewards."""
    T, R = (table[np.arange(S), np.asarray(policy)] for table in tables(case))
    return _solved(exactly(np.eye(S)) - Fraction(gamma) * T, np.column_stack([R, abs(R)]))


def best_values(case, gamma):
    (T, R), policy = tables(case), case.mask.argmax(1)
    while True:
        U, sizes = policy_values(case, gamma, policy)
        Q = np.where(case.mask, R + Fraction(gamma) * (T @ U), -np.inf)
        if (Q.max(1) == U).all():
            return np.stack([U, sizes])
        policy = Q.argmax(1)

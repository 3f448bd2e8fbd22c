"""Finding out that a sparse model's rows repeat, so that each expectation is taken once."""

import dataclasses
import math
import weakref
from typing import Any

import numpy as np
from jaxtyping import Array, Int

from ..._numerics.arrays import is_traced, to_device
from ...core import FiniteProblem
from .post_decision import PostDecisionMDP
from .sparse import SparseMDP

# With fewer actions, outcomes or copies of a row, sharing saves less than the search costs.
_LEAST_ACTIONS, _LEAST_OUTCOMES, _LEAST_COPIES = 16, 2**17, 8
_BLOCK_OUTCOMES = 2**16
# By the identities of a model's arrays, which never change. An entry goes when any of them does.
_found: dict[tuple[int, ...], dict[str, Array] | None] = {}


def with_shared_rows(problem: FiniteProblem) -> FiniteProblem:
    """The same MDP as a `PostDecisionMDP`, if it is a large `SparseMDP` with few distinct rows.

    Traced probabilities are left alone, since each copy of a row has a derivative of its own.
    """
    if type(problem) is not SparseMDP or problem.overflow is not None or problem._pays_by_outcome:
        return problem
    arrays = [x for x in (problem.successors, problem.probs, problem._mask) if x is not None]
    large = problem.n_actions >= _LEAST_ACTIONS and problem.probs.size >= _LEAST_OUTCOMES
    if not large or problem.probs.ndim != 3 or is_traced(arrays):
        return problem
    if (key := tuple(map(id, arrays))) not in _found:
        _found[key] = _distinct_rows(*map(np.asarray, arrays))
        for array in arrays:
            weakref.finalize(array, _found.pop, key, None)
    if (tables := _found[key]) is None:
        return problem
    # The constructor would only repeat the checks that the problem has been through.
    shared = object.__new__(PostDecisionMDP)
    for name in (field.name for field in dataclasses.fields(shared)):
        object.__setattr__(shared, name, tables[name] if name in tables else getattr(problem, name))
    return shared


def _distinct_rows(
    successors: np.ndarray, probs: np.ndarray, mask: Any = None
) -> dict[str, Array] | None:
    """`post`, and the tables of the distinct rows, if there are few."""
    *pairs, width = probs.shape
    successors, probs = successors.reshape(-1, width), probs.reshape(-1, width)
    used = np.arange(len(probs)) if mask is None else np.flatnonzero(mask)
    rng = np.random.default_rng(0)
    factors = rng.integers(2**64, size=(2, width), dtype=np.uint64) | 1

    def hashes(rows: Int[np.ndarray, " n"]) -> np.ndarray:
        bits = probs.take(rows, 0).astype(float, copy=False).view(np.uint64)
        reached = successors.take(rows, 0).astype(np.uint64)
        return (bits ^ (bits >> 32)) @ factors[0] + reached @ factors[1]

    # Where each row has eight copies, a sample of this size holds about 900 pairs of them.
    sample = rng.choice(used, min(16 * math.isqrt(len(used)), len(used)), replace=False)
    if len(sample) - len(np.unique(hashes(sample))) < 256:
        return None
    blocks = np.array_split(used, -(-len(used) * width // _BLOCK_OUTCOMES))
    keys = np.concatenate([hashes(rows) for rows in blocks])
    distinct = np.unique(keys)
    if _LEAST_COPIES * len(distinct) > len(probs):
        return None
    post, examples = np.zeros(len(probs), np.int32), np.zeros(len(distinct), int)
    post[used] = np.searchsorted(distinct, keys)
    examples[post[used]] = used
    for table in successors, probs:
        kept = table[examples]
        if not all((table.take(rows, 0) == kept.take(post[rows], 0)).all() for rows in blocks):
            return None
    tables = {
        "post": post.reshape(pairs),
        "successors": successors[examples],
        "probs": probs[examples],
    }
    return {name: to_device(table, table.dtype) for name, table in tables.items()}

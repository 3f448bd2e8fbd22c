"""Hill climbing and tabu search over directed graphs (book, section 5.2)."""

import collections
import graphlib
from typing import Any

import numpy as np
from jaxtyping import Bool

from ..._numerics.ties import first_best
from ...core._errors import as_count
from ...models import BayesNet
from ...models._network import Graph, LabelsByVariable, Parents
from .._cases import Data
from .._graphs import graph_of
from .score import Scorer, Search


def local_search(
    data: Data,
    *,
    initial: BayesNet | Parents | None = None,
    patience: int = 0,
    max_parents: int | None = None,
    pseudocount: float | None = None,
    equivalent_sample_size: float | None = None,
    labels: LabelsByVariable | None = None,
) -> Search:
    """Add, remove or reverse the arc that gains most, while the score rises. It runs on the host.

    Args:
        data: Complete records, as for `maximum_likelihood`. Every column is a variable. Those of
            a matrix take the names in `labels`, or else their indices.
        initial: The graph to start from; by default one with no arcs.
        patience: How many moves to make without a new best score. They never undo a recent one
            (tabu search), so they can leave a local optimum. The best graph seen is returned.
        max_parents: The most parents of any variable.
        pseudocount: As for `bayesian_score`.
        equivalent_sample_size: As for `bayesian_score`.
        labels: As for `maximum_likelihood`.

    Example:
        >>> import admjax as adm
        >>> data = {"a": [0, 0, 1, 1] * 9, "b": [0, 0, 1, 1] * 9, "c": [0, 1, 0, 1] * 9}
        >>> adm.networks.local_search(data).parents
        {'a': (), 'b': ('a',), 'c': ()}
    """
    if labels is None and isinstance(initial, BayesNet):
        labels = initial.labels
    scorer = Scorer(None, data, pseudocount, equivalent_sample_size, labels, max_parents)
    n, patience = scorer.count, as_count("patience", patience, least=0)
    named = graph_of({} if initial is None else initial).named_parents()
    parents = [set(each) for each in Graph.of(named, scorer.structure.variables).parents]
    best, best_score = [set(each) for each in parents], scorer.total(parents)
    if best_score == -np.inf:
        raise ValueError("A variable in initial has too many parents.")
    # gains[u, v] is what the score gains by adding or removing the arc from u to v.
    arcs, gains = np.zeros((n, n), bool), np.zeros((n, n))

    def refresh(v: int) -> None:
        now = scorer.family(v, parents[v])
        arcs[:, v] = [u in parents[v] for u in range(n)]
        gains[:, v] = [
            -np.inf if u == v else scorer.family(v, parents[v] ^ {u}) - now for u in range(n)
        ]

    for v in range(n):
        refresh(v)
    recent, idle = collections.deque(maxlen=min(patience, n)), 0
    while True:
        leads, detours = _paths(parents)
        toggles = np.where(arcs | ~leads.T, gains, -np.inf)
        moves: Any = np.stack([toggles, np.where(arcs & ~detours, gains + gains.T, -np.inf)])
        if recent:
            # A pair that has just changed may change again only to reach a new best.
            tabu, (us, vs) = np.zeros((n, n), bool), np.transpose(recent)
            tabu[us, vs] = tabu[vs, us] = True
            moves[tabu[None] & (moves <= best_score - scorer.total(parents) + scorer.tie)] = -np.inf
        top = moves.max()
        improves = scorer.total(parents) + top > best_score + scorer.tie
        if top == -np.inf or (idle >= patience and not improves):
            return scorer.result(best)
        best_move = first_best(moves.ravel(), scorer.tie)
        reverse, u, v = map(int, np.unravel_index(best_move, moves.shape))
        for parent, child in [(u, v), (v, u)][: 1 + reverse]:
            parents[child] ^= {parent}
            refresh(child)
        recent.append((u, v))
        idle = 0 if improves else idle + 1
        if improves:
            best, best_score = [set(each) for each in parents], scorer.total(parents)


def _paths(parents: list[set[int]]) -> tuple[Bool[np.ndarray, "n n"], Bool[np.ndarray, "n n"]]:
    """Whether a path leads from u to v, and whether one of two arcs or more does."""
    above, far = np.zeros((2, len(parents), len(parents)), bool)
    for v in graphlib.TopologicalSorter(dict(enumerate(parents))).static_order():
        if direct := list(parents[v]):
            above[v] = far[v] = above[direct].any(0)
            above[v, direct] = True
    return above.T, far.T

"""K2 search for a graph that respects an order (book, section 5.2)."""

from typing import Any

import numpy as np

from ..._numerics.ties import first_best
from ...models._network import LabelsByVariable, Variables, as_variables, positions
from .._cases import Data
from .score import Scorer, Search


def k2_search(
    data: Data,
    order: Variables,
    *,
    max_parents: int | None = None,
    pseudocount: float | None = None,
    equivalent_sample_size: float | None = None,
    labels: LabelsByVariable | None = None,
) -> Search:
    """Give each variable the earlier ones that raise the score most, until none does.

    It runs on the host. `order` lists every variable; the rest is as for `local_search`.
    """
    scorer = Scorer(None, data, pseudocount, equivalent_sample_size, labels, max_parents)
    names = scorer.structure.variables
    ranked = positions(names, as_variables(order), " in order")
    for v in sorted(set(range(scorer.count)).difference(ranked)):
        raise ValueError(f"order must list {names[v]!r} too.")
    parents: list[list[int]] = [[] for _ in names]
    for rank, v in enumerate(ranked):
        while options := [u for u in ranked[:rank] if u not in parents[v]]:
            scores: Any = np.array([scorer.family(v, [*parents[v], u]) for u in options])
            if scores.max() <= scorer.family(v, parents[v]) + scorer.tie:
                break
            parents[v].append(options[first_best(scores, scorer.tie)])
    return scorer.result(parents)

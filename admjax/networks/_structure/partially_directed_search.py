"""Greedy equivalence search (book, section 5.4)."""

import itertools

from ...models._network import LabelsByVariable, reachable
from .._cases import Data
from .equivalence import Pattern
from .score import Scorer, Search


def partially_directed_search(
    data: Data,
    *,
    max_parents: int | None = None,
    equivalent_sample_size: float = 1.0,
    labels: LabelsByVariable | None = None,
) -> Search:
    """Greedy search over equivalence classes, under the BDeu score. It runs on the host.

    From the empty graph it moves to the best class with one more arc while the score rises, then
    to the best with one fewer, and repeats until neither helps (Chickering, 2002). It returns a
    member of the final class. The arguments are as for `local_search`; `max_parents` limits the
    family that a move changes.
    """
    scorer = Scorer(None, data, None, equivalent_sample_size, labels, max_parents)
    pattern, moved = Pattern.of([()] * scorer.count), True
    while moved:
        moved = False
        for step in _insertion, _deletion:
            while (better := step(pattern, scorer)) is not None:
                pattern, moved = Pattern.of(better.extension()), True
    return scorer.result(pattern.extension())


def _insertion(pattern: Pattern, scorer: Scorer) -> Pattern | None:
    """The best class with one more arc, if it scores higher."""
    onward = list(map(set, pattern.links))
    for v, parents in enumerate(pattern.parents):
        for u in parents:
            onward[u].add(v)
    best, most = None, 0.0
    for u, v in itertools.permutations(range(scorer.count), 2):
        if pattern.adjacent(u, v):
            continue
        shared = {w for w in pattern.links[v] if pattern.adjacent(u, w)}
        for inward in pattern.cliques(shared, pattern.links[v] - shared):
            family = pattern.parents[v] | inward
            if (after := scorer.family(v, family | {u})) == -float("inf"):
                continue
            gain = after - scorer.family(v, family)
            if gain > most + scorer.tie and u not in reachable([w - inward for w in onward], [v]):
                best, most = (v, (u, *inward - shared)), gain
    if best is None:
        return None
    result = pattern.copy()
    for u in best[1]:
        result.direct(u, best[0])
    return result


def _deletion(pattern: Pattern, scorer: Scorer) -> Pattern | None:
    """The best class with one arc fewer, if it scores higher."""
    best, most = None, 0.0
    for v in range(scorer.count):
        for u in sorted(pattern.parents[v] | pattern.links[v]):
            shared = {w for w in pattern.links[v] if pattern.adjacent(u, w)}
            for inward in pattern.cliques(set(), shared):
                family = (pattern.parents[v] | inward) - {u}
                before = scorer.family(v, family | {u})
                gain = scorer.family(v, family) - before
                if before > -float("inf") and gain > most + scorer.tie:
                    best, most = (u, v, shared - inward), gain
    if best is None:
        return None
    (u, v, outward), result = best, pattern.copy()
    result.remove(u, v)
    for w in outward:
        result.direct(v, w)
        if w in result.links[u]:
            result.direct(u, w)
    return result

"""Markov equivalence classes, and search over them (book, sections 5.3 and 5.4), on the host."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..models import BayesNet
from ..models._labels import Labels
from ..models._network import Graph, LabelsByVariable, Parents, reachable
from ._cases import Data
from ._graphs import graph_of
from ._score import Scorer, Search


@dataclasses.dataclass(frozen=True)
class EquivalenceClass:
    """The graphs that share a skeleton and v-structures. Compare two with `==`.

    Attributes:
        variables: The variables.
        directed: The arcs `(parent, child)` that every member has.
        undirected: The pairs whose arc points one way in some members and the other in others.
    """

    variables: frozenset[Any]
    directed: frozenset[tuple[Any, Any]]
    undirected: frozenset[frozenset[Any]]

    def members(self) -> Iterator[dict[Any, tuple[Any, ...]]]:
        """Each graph in the class, as a mapping to parents."""
        names = Labels(sorted(self.variables))
        pattern = _Pattern([set() for _ in names], [set() for _ in names])
        for parent, child in self.directed:
            pattern.parents[names.index(child)].add(names.index(parent))
        for pair in self.undirected:
            for u, v in itertools.permutations(map(names.index, pair)):
                pattern.links[u].add(v)
        pending = [pattern]
        while pending:
            pattern = pending.pop()
            if (u := next((u for u, links in enumerate(pattern.links) if links), None)) is None:
                yield Graph(names, [tuple(sorted(p)) for p in pattern.parents]).named_parents()
                continue
            for arc in itertools.permutations((u, min(pattern.links[u]))):
                pending.append(pattern.copy().direct(*arc).close())


def equivalence_class(graph: BayesNet | Parents) -> EquivalenceClass:
    """The class of graphs that state the same independences as this one.

    Example:
        >>> import admjax as adm
        >>> of = adm.networks.equivalence_class
        >>> of({"b": ["a"]}) == of({"a": ["b"]})
        True
    """
    arcs = graph_of(graph)
    names, pattern = arcs.variables, _Pattern.of(arcs.parents)
    return EquivalenceClass(
        frozenset(names),
        frozenset((names[u], names[v]) for v, each in enumerate(pattern.parents) for u in each),
        frozenset(
            frozenset((names[u], names[v])) for v, each in enumerate(pattern.links) for u in each
        ),
    )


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
    pattern, moved = _Pattern.of([()] * scorer.count), True
    while moved:
        moved = False
        for step in _insertion, _deletion:
            while (better := step(pattern, scorer)) is not None:
                pattern, moved = _Pattern.of(better.extension()), True
    return scorer.result(pattern.extension())


@dataclasses.dataclass
class _Pattern:
    """A partially directed graph: `links` are its undirected edges."""

    parents: list[set[int]]
    links: list[set[int]]

    @classmethod
    def of(cls, parents: Sequence[Iterable[int]]) -> "_Pattern":
        """The class of a directed graph."""
        graph = cls(list(map(set, parents)), [set() for _ in parents])
        pattern = cls([set() for _ in parents], [set() for _ in parents])
        for v, each in enumerate(graph.parents):
            for u in each:
                if all(graph.adjacent(u, w) for w in each - {u}):
                    pattern.links[u].add(v)
                    pattern.links[v].add(u)
                else:
                    pattern.parents[v].add(u)
        return pattern.close()

    def copy(self) -> "_Pattern":
        return _Pattern(list(map(set, self.parents)), list(map(set, self.links)))

    def adjacent(self, u: int, v: int) -> bool:
        return u in self.parents[v] or v in self.parents[u] or u in self.links[v]

    def is_clique(self, nodes: Iterable[int]) -> bool:
        return all(itertools.starmap(self.adjacent, itertools.combinations(nodes, 2)))

    def cliques(self, base: set[int], extras: Iterable[int]) -> Iterator[set[int]]:
        """Every clique that is `base` and some of `extras`."""
        if self.is_clique(base):
            yield base
            extras = sorted(extras)
            for at, extra in enumerate(extras):
                yield from self.cliques(base | {extra}, extras[at + 1 :])

    def remove(self, u: int, v: int) -> None:
        for a, b in (u, v), (v, u):
            self.links[a].discard(b)
            self.parents[a].discard(b)

    def direct(self, u: int, v: int) -> "_Pattern":
        self.remove(u, v)
        self.parents[v].add(u)
        return self

    def close(self) -> "_Pattern":
        """Direct every link whose reverse would bring a cycle or a new v-structure (Meek, 1995)."""
        changed = True
        while changed:
            changed = False
            for u, links in enumerate(self.links):
                for v in sorted(links):
                    if self._is_forced(u, v):
                        self.direct(u, v)
                        changed = True
        return self

    def _is_forced(self, u: int, v: int) -> bool:
        into = self.parents[v]
        return (
            any(not self.adjacent(w, v) for w in self.parents[u])
            or any(u in self.parents[w] for w in into)
            or not self.is_clique(into & self.links[u])
            or any(
                self.adjacent(u, w) and not self.adjacent(x, v)
                for w in into
                for x in self.parents[w] & self.links[u]
            )
        )

    def extension(self) -> list[set[int]]:
        """A directed graph with the same v-structures, built by removing one sink at a time."""
        rest, left = self.copy(), set(range(len(self.parents)))
        while left:
            inner = set().union(*(rest.parents[v] for v in left))
            sink = next(
                v
                for v in sorted(left - inner, reverse=True)
                if all(
                    u == w or self.adjacent(u, w)
                    for u in rest.links[v]
                    for w in rest.links[v] | rest.parents[v]
                )
            )
            for u in list(rest.links[sink]):
                rest.direct(u, sink)
            left.remove(sink)
        return rest.parents


def _insertion(pattern: _Pattern, scorer: Scorer) -> _Pattern | None:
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


def _deletion(pattern: _Pattern, scorer: Scorer) -> _Pattern | None:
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

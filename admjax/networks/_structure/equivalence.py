"""Markov equivalence classes, as partially directed graphs (book, section 5.3), on the host."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...models import BayesNet
from ...models._labels import Labels
from ...models._network import Graph, Parents
from .._graphs import graph_of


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
        pattern = Pattern([set() for _ in names], [set() for _ in names])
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
    names, pattern = arcs.variables, Pattern.of(arcs.parents)
    return EquivalenceClass(
        frozenset(names),
        frozenset((names[u], names[v]) for v, each in enumerate(pattern.parents) for u in each),
        frozenset(
            frozenset((names[u], names[v])) for v, each in enumerate(pattern.links) for u in each
        ),
    )


@dataclasses.dataclass
class Pattern:
    """A partially directed graph: `links` are its undirected edges."""

    parents: list[set[int]]
    links: list[set[int]]

    @classmethod
    def of(cls, parents: Sequence[Iterable[int]]) -> "Pattern":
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

    def copy(self) -> "Pattern":
        return Pattern(list(map(set, self.parents)), list(map(set, self.links)))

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

    def direct(self, u: int, v: int) -> "Pattern":
        self.remove(u, v)
        self.parents[v].add(u)
        return self

    def close(self) -> "Pattern":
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

"""What a graph says by itself. These run on the host."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..models import BayesNet
from ..models._network import Graph, Parents, Variables, as_variables, listed, positions, reachable

_MOST_ENUMERATED = 6


def graph_of(graph: BayesNet | Parents) -> Graph:
    """The graph of a network, or of a mapping in which a variable may appear only as a parent."""
    if isinstance(graph, BayesNet):
        return graph._structure
    if not isinstance(graph, Mapping):
        return Graph.of(graph)
    parents = {name: listed(each, any_order=True) for name, each in graph.items()}
    return Graph.of(parents, dict.fromkeys(itertools.chain(parents, *parents.values())))


def d_separated(
    graph: BayesNet | Parents, first: Variables, second: Variables, given: Variables = ()
) -> bool:
    """Whether the graph makes `first` independent of `second` once `given` is known (section 2.6).

    Each is a variable or a list of them, and no two may share one.

    Example:
        >>> import admjax as adm
        >>> net = adm.problems.commute_network()
        >>> adm.networks.d_separated(net, "S", "R"), adm.networks.d_separated(net, "S", "R", "L")
        (True, False)
    """
    arcs = graph_of(graph)
    groups = [listed(each, any_order=True) for each in (first, second, given)]
    positions(arcs.variables, itertools.chain(*groups))
    starts, ends, known = (set(positions(arcs.variables, each)) for each in groups)
    # Among the ancestors, a path is open if it goes from family to family by unknown variables.
    around: dict[int, set[int]] = {v: set() for v in starts}
    for v in arcs.ancestors(starts | ends | known):
        around[~v] = set(arcs.family(v)) - known
        for member in around[~v]:
            around.setdefault(member, set()).add(~v)
    return not ends & reachable(around, starts)


def markov_blanket(graph: BayesNet | Parents, variable: str | int) -> tuple[Any, ...]:
    """A variable's parents, its children and their other parents, which screen off the rest."""
    arcs = graph_of(graph)
    (v,) = positions(arcs.variables, [variable])
    members = {u for child in (v, *arcs.children[v]) for u in arcs.family(child)}
    return tuple(arcs.variables[u] for u in sorted(members - {v}))


def all_graphs(variables: Variables) -> Iterator[dict[Any, tuple[Any, ...]]]:
    """Every directed acyclic graph on up to six variables, each as a mapping to parents."""
    names = as_variables(listed(variables, any_order=True))
    if len(names) > _MOST_ENUMERATED:
        raise ValueError(f"{len(names)} variables have over a billion graphs; the limit is six.")

    def extend(parents: list[tuple[int, ...]]) -> Iterator[dict[Any, tuple[Any, ...]]]:
        v = len(parents)
        if v == len(names):
            yield Graph(names, parents).named_parents()
            return
        so_far = parents + [()] * (len(names) - v)
        allowed = [u for u in range(len(names)) if v not in reachable(so_far, [u])]
        for chosen in subsets(allowed):
            yield from extend([*parents, chosen])

    return extend([])


def subsets(items: Any, most: int | None = None) -> Iterator[tuple[int, ...]]:
    """Sorted subsets of at most `most` items, the smallest first."""
    sizes = range(min(len(items), len(items) if most is None else most) + 1)
    return itertools.chain.from_iterable(itertools.combinations(sorted(items), k) for k in sizes)

"""The order in which to eliminate variables. It runs on the host."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..models._network import MOST_ENTRIES


class Order(NamedTuple):
    """An order, and the entries of its factors. It stops at the first that is past the limit."""

    total: int
    largest: int
    variables: list[int]


def greedy_order(
    scopes: Iterable[Sequence[int]], sizes: Mapping[int, int], hidden: set[int], *, by_fill: bool
) -> Order:
    """Eliminate next the variable that makes the smallest factor or, `by_fill`, fewest new ties."""
    around: dict[int, set[int]] = {v: set() for v in sizes}
    for scope in scopes:
        for v in scope:
            around[v].update(scope)

    def cost(v: int) -> tuple[float, int, int]:
        clique = around[v]
        entries = math.prod(map(sizes.__getitem__, clique))
        if not by_fill or entries > MOST_ENTRIES:
            return math.inf, entries, v
        missing = (sizes[u] * sizes[w] for u in clique for w in clique - around[u])
        return sum(missing), entries, v

    costs = {v: cost(v) for v in hidden}
    queue, order, total, largest = sorted(costs.values()), [], 0, 1
    while costs and largest <= MOST_ENTRIES:
        _, entries, v = popped = heapq.heappop(queue)
        if costs.get(v) != popped:
            continue
        del costs[v]
        order.append(v)
        total, largest = total + entries, max(largest, entries)
        clique = around.pop(v) - {v}
        changed = set(clique)
        for u in clique:
            around[u].discard(v)
            if not clique <= around[u]:
                around[u] |= clique
                if by_fill:
                    changed |= around[u]
        for u in changed:
            if u in costs and costs[u] != (new := cost(u)):
                costs[u] = new
                heapq.heappush(queue, new)
    return Order(total, largest, order)

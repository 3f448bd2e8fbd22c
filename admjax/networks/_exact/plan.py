"""Variable elimination as a straight-line program of pairwise contractions.

Planning needs only the graph, so it runs on the host and is cached. A scope is a sorted tuple of
variables, in which `ROWS` stands for the axis of cases and comes last.
"""

import collections
import functools
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, NoReturn

from ...models._network import MOST_ENTRIES, Structure, too_large

Scope = tuple[int, ...]
ROWS = 2**31
# The first two slots of every program hold ones.
ONE, ONE_PER_ROW = 0, 1
# Below this many entries, a better order would save less time than finding it takes.
_CHEAP = 10**5
_TYPICAL_ROWS = 64


class TooLarge(ValueError):
    """Exact inference would not fit in memory."""


def _refuse(entries: int) -> NoReturn:
    raise TooLarge(
        too_large("Exact inference will not fit: one of its factors", entries)
        + " Estimate it with likelihood_weighting or gibbs_sampling, or try belief_propagation."
    )


class Plan(NamedTuple):
    """The slots hold the ones, the tables, the indicators, and then each step's result.

    Attributes:
        observed: The variable in each row of the evidence.
        tables: The variables whose tables take part.
        sliced: The observed variables that are indexed away.
        padded: Those of them that may have gaps. They have no children, so a gap is a factor 1.
        indicators: The other observed variables, which stay as axes.
        steps: The two slots that each step multiplies. It sums out what its scope lacks.
        outputs: The slots of the answers. Each sums to the probability of the evidence.
        width: The entries for each case in the largest product.
        volume: Those in all the slots.
        may_underflow: False once the tables are known to be far from it.
    """

    structure: Structure
    observed: Scope
    tables: Scope
    sliced: frozenset[int]
    padded: frozenset[int]
    indicators: Scope
    scopes: tuple[Scope, ...]
    steps: tuple[tuple[int, int], ...]
    outputs: tuple[int, ...]
    width: int
    volume: int
    may_underflow: bool = True


@functools.lru_cache(maxsize=256)
def plan_for(
    structure: Structure,
    want: Literal["joint", "variables", "families", "explanation"],
    query: Scope,
    complete: Scope,
    partial: Scope,
    many: bool,
    order: Scope | None,
) -> Plan:
    """The program for the joint of `query`, for every marginal, or for the likeliest assignment.

    Every case observes the variables in `complete`, and some observe those in `partial`. `many`
    says that there are enough cases to plan for them. It may raise `TooLarge`.
    """
    everything, padded = range(len(structure.sizes)), set()
    # Tables below the query and the evidence sum to 1. Those above the evidence must stay, even if
    # they cannot change the posterior, for they may rule the evidence out.
    tables = sorted(structure.ancestors((*query, *complete, *partial)))
    if want == "joint":
        inner = {parent for v in tables for parent in structure.parents[v]}
        padded = set(partial) - inner - set(query)
    else:
        tables = list(everything)
    sliced = padded | (set(complete) - set(query))
    indicators = [v for v in (*complete, *partial) if v not in sliced]
    inputs = [
        tuple(sorted({ROWS if u in sliced else u for u in structure.family(v)})) for v in tables
    ]
    inputs += [(v, ROWS) for v in indicators]

    program = _Program({v: structure.sizes[v] for v in tables if v not in sliced}, inputs)
    hidden = program.sizes.keys() - {*query, ROWS}
    if order is not None and (missing := hidden - set(order)):
        raise ValueError(f"order must list {structure.variables[min(missing)]!r} too.")
    chosen = _best_order(program, hidden, many) if order is None else order
    root = program.eliminate([v for v in chosen if v in hidden], hidden)
    outputs = [root]
    if want == "variables":
        outputs += program.beliefs(root, {2 + v: (v, ROWS) for v in everything if v not in sliced})
    elif want == "families":
        outputs += program.beliefs(root, {2 + v: (*inputs[v], ROWS) for v in everything})
    return Plan(
        structure,
        tuple(sorted((*complete, *partial))),
        tuple(tables),
        frozenset(sliced),
        frozenset(padded),
        tuple(indicators),
        tuple(program.scopes),
        tuple(program.steps),
        tuple(outputs),
        program.width,
        sum(program.entries(scope) for scope in program.scopes if ROWS in scope),
    )


def _best_order(program: "_Program", hidden: set[int], many: bool) -> list[int]:
    orders = [_greedy_order(program.scopes, program.sizes, hidden, by_fill=False)]
    if many or orders[0].total > _CHEAP:
        orders.append(_greedy_order(program.scopes, program.sizes, hidden, by_fill=True))
    best = min(orders, key=lambda order: (order.largest > MOST_ENTRIES, order.total))
    if best.largest > MOST_ENTRIES:
        _refuse(best.largest)
    if many and best.largest * _TYPICAL_ROWS < MOST_ENTRIES:
        # Factors that no evidence has reached are shared by all the cases, and so are cheap.
        sizes = program.sizes | {ROWS: _TYPICAL_ROWS}
        orders += [
            _greedy_order(program.scopes, sizes, hidden, by_fill=fill) for fill in (False, True)
        ]
        fitting = (order.variables for order in orders if order.largest <= MOST_ENTRIES)
        return min(fitting, key=lambda order: program.work(order, hidden))
    return best.variables


class _Program:
    def __init__(self, sizes: dict[int, int], inputs: Sequence[Scope]) -> None:
        self.sizes = sizes | {ROWS: 1}
        self.scopes: list[Scope] = [(), (ROWS,), *inputs]
        self.steps: list[tuple[int, int]] = []
        self.width, self.traffic = 1, 0

    def entries(self, scope: Iterable[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, scope))

    def step(self, left: int, right: int, keep: Iterable[int]) -> int:
        """Multiply two slots, and sum out all but `keep`."""
        both = {*self.scopes[left], *self.scopes[right]}
        if (entries := self.entries(both)) > MOST_ENTRIES:
            _refuse(entries)
        if ROWS in both:
            self.width = max(self.width, entries)
        scope = tuple(sorted(both.intersection(keep)))
        # A shared table is applied by a matrix product, which costs little beyond its result.
        direct = ROWS in self.scopes[left] and ROWS in self.scopes[right]
        work = self.entries(scope) + entries // (1 if direct else 8)
        self.traffic += work * (_TYPICAL_ROWS if ROWS in both else 1)
        self.steps.append((left, right))
        self.scopes.append(scope)
        return len(self.scopes) - 1

    def work(self, order: Sequence[int], hidden: set[int]) -> int:
        trial = _Program(self.sizes, self.scopes[2:])
        trial.eliminate(order, hidden)
        return trial.traffic

    def eliminate(self, order: Sequence[int], hidden: set[int]) -> int:
        """Sum out the hidden variables in turn. Returns the slot of the product of what is left."""
        live = set(range(ONE_PER_ROW, len(self.scopes)))
        holders = collections.defaultdict(set)
        for slot in live:
            for v in self.scopes[slot]:
                holders[v].add(slot)

        def merge(left: int, right: int) -> int:
            both = {*self.scopes[left], *self.scopes[right]}
            for v in both:
                holders[v].discard(left)
                holders[v].discard(right)
            slot = self.step(left, right, [v for v in both if holders[v] or v not in hidden])
            for v in self.scopes[slot]:
                holders[v].add(slot)
            live.difference_update((left, right))
            live.add(slot)
            return slot

        def in_pairs(slots: Iterable[int]) -> int:
            # XLA fuses a long chain of products into one, whose derivative compiles for minutes.
            queue = collections.deque(slots)
            while len(queue) > 1:
                queue.append(merge(queue.popleft(), queue.popleft()))
            return queue[0]

        def product(slots: set[int]) -> int:
            if len(slots) == 1:
                return merge(min(slots), ONE)
            alike = collections.defaultdict(list)
            for slot in sorted(slots):
                alike[self.scopes[slot]].append(slot)
            ranked = [in_pairs(alike[scope]) for scope in sorted(alike, key=self.entries)]
            shared = [slot for slot in ranked if ROWS not in self.scopes[slot]]
            by_row = [slot for slot in ranked if ROWS in self.scopes[slot]]
            parts = [functools.reduce(merge, part) for part in (shared, by_row) if part]
            return functools.reduce(merge, parts)

        for v in order:
            if holders[v]:
                product(holders[v])
        return product(live)

    def beliefs(self, root: int, wanted: dict[int, Scope]) -> list[int]:
        """Pass back down the program, and sum the whole product onto some of each input's axes."""
        first = len(self.scopes) - len(self.steps)
        needed, forward = set(wanted), list(enumerate(self.steps, first))
        for slot, operands in forward:
            if needed.intersection(operands):
                needed.add(slot)
        outside = {root: ONE}
        for slot, (left, right) in reversed(forward):
            for operand, other in ((left, right), (right, left)):
                if operand in needed:
                    keep = *self.scopes[operand], ROWS
                    outside[operand] = self.step(outside[slot], other, keep)
        return [self.step(slot, outside[slot], scope) for slot, scope in wanted.items()]


class _Order(NamedTuple):
    """An order, and the entries of its factors. It stops at the first that is past the limit."""

    total: int
    largest: int
    variables: list[int]


def _greedy_order(
    scopes: Iterable[Sequence[int]], sizes: Mapping[int, int], hidden: set[int], *, by_fill: bool
) -> _Order:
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
    return _Order(total, largest, order)

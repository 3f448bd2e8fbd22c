"""The static part of a network: its variables, arcs and labels."""

import dataclasses
import decimal
import functools
import graphlib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core._errors import as_count
from ...core._pytrees import stored_as
from .._labels.labels import Labels, as_labels, as_list, offer

Variable = Hashable
# One variable, or several.
Variables = Variable | Iterable[Variable]
Parents = Mapping[Any, Variables]
# For each variable its labels, or only how many values it has.
LabelsByVariable = Mapping[Any, Iterable[Hashable] | int]

# The most entries in any one table, whether it is given, learned or met in passing.
MOST_ENTRIES = 10**8


@stored_as("models.Graph")
@dataclasses.dataclass(frozen=True, repr=False)
class Graph:
    """A directed acyclic graph. `parents` holds tuples of positions in `variables`."""

    variables: Labels
    parents: Sequence[Any]

    @classmethod
    def of(cls, parents: Parents, variables: Iterable[Variable] | None = None) -> "Graph":
        """Check names and acyclicity. One of `variables` with no entry has no parents."""
        if not isinstance(parents, Mapping):
            raise TypeError(
                f"A graph maps each variable to its parents, as in {{'A': [], 'B': ['A']}}; "
                f"this is a {type(parents).__name__}."
            )
        names = as_variables(list(parents if variables is None else variables))
        positions(names, list(parents))
        arcs = (positions(names, parents.get(v, ()), f" among the parents of {v!r}") for v in names)
        graph = cls(names, Labels(arcs))
        _ = graph.order
        return graph

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """Every variable, after its parents."""
        try:
            return tuple(graphlib.TopologicalSorter(dict(enumerate(self.parents))).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(str(self.variables[v]) for v in error.args[1])
            raise ValueError(f"The network has a cycle: {cycle}.") from None

    @functools.cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.parents]
        for child, parents in enumerate(self.parents):
            for parent in parents:
                children[parent].append(child)
        return children

    def family(self, variable: int) -> tuple[int, ...]:
        """The axes of a variable's table."""
        return *self.parents[variable], variable

    def ancestors(self, variables: Iterable[int]) -> set[int]:
        """These variables and all that lead to them."""
        return reachable(self.parents, variables)

    def by_name(self, items: Iterable[Any]) -> dict[Any, Any]:
        """One item for each variable, as a dictionary."""
        return dict(zip(self.variables, items, strict=True))

    def named_parents(self) -> dict[Any, tuple[Any, ...]]:
        return self.by_name(tuple(self.variables[p] for p in each) for each in self.parents)

    def __repr__(self) -> str:
        return repr(self.named_parents())


@stored_as("models.Structure")
@dataclasses.dataclass(frozen=True, repr=False)
class Structure(Graph):
    """A graph whose variables have labelled values."""

    labels: Sequence[Any]

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels))

    def shape(self, variables: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.sizes[v] for v in variables)

    def place(self, variables: Iterable[int], values: Iterable[Any]) -> str:
        """`S='no', R='yes'`."""
        pairs = zip(variables, values, strict=True)
        return ", ".join(f"{self.variables[v]}={self.labels[v][value]!r}" for v, value in pairs)


def reachable(neighbours: Any, starts: Iterable[int]) -> set[int]:
    """`starts`, and every node that `neighbours[node]` leads to from them."""
    pending = list(starts)
    found = set(pending)
    while pending:
        for node in neighbours[pending.pop()]:
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def listed(variables: Variables, *, any_order: bool = False) -> list[Any]:
    """One name, or several, as a list. A set will do only where `any_order` does."""
    if isinstance(variables, Mapping):
        raise TypeError(f"Expected a variable or a list of them, not the mapping {variables}.")
    if isinstance(variables, str) or not isinstance(variables, Iterable):
        return [variables]
    if any_order and isinstance(variables, set | frozenset):
        return sorted(variables, key=str)
    return _in_order("variables", variables)


def _in_order(what: str, items: Iterable[Any]) -> list[Any]:
    # The order of a set changes from run to run, and a table's axes would change with it.
    if isinstance(items, set | frozenset) and len(items) > 1:
        raise TypeError(f"The order of the {what} matters, so give a list, not the set {items}.")
    return as_list(items)


def as_variables(variables: Variables) -> Labels:
    """Distinct names. They are all text or all integers, since JAX sorts a dictionary's keys."""
    names = [name.item() if isinstance(name, np.generic) else name for name in listed(variables)]
    if not any(all(isinstance(name, kind) for name in names) for kind in (str, int)):
        raise ValueError(f"Name the variables all by text or all by integers, not {names[:9]}.")
    return Labels(as_labels("The list of variables", names, len(names)))


def positions(names: Labels, variables: Variables, where: str = "") -> tuple[int, ...]:
    """Where each of some distinct variables stands in `names`."""
    found: dict[int, None] = {}
    for name in listed(variables):
        if name not in names:
            raise ValueError(f"There is no variable {name!r}{where}. {offer(name, names)}")
        if (at := names.index(name)) in found:
            raise ValueError(f"The variable {name!r} appears twice{where}.")
        found[at] = None
    return tuple(found)


def given_labels(names: Labels, labels: LabelsByVariable | None) -> dict[int, Sequence[Hashable]]:
    """The labels that the caller gave, by position."""
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping):
        raise TypeError(f"labels must map variables to labels, not be a {type(labels).__name__}.")

    def checked(name: Variable, values: Any) -> Sequence[Hashable]:
        if not isinstance(values, Iterable):
            return range(as_count(f"The number of values of {name!r}", values))
        if not isinstance(values, range):
            values = _in_order(f"labels of {name!r}", values)
        if not values:
            raise ValueError(f"{name!r} has no labels.")
        return as_labels(repr(name), values, len(values))

    at = positions(names, list(labels), " for labels to name")
    return {v: checked(*item) for v, item in zip(at, labels.items(), strict=True)}


def require_room(what: str, sizes: Iterable[int], remedy: str = "") -> None:
    """Refuse a table with these axes if it has more than `MOST_ENTRIES` entries."""
    if (entries := math.prod(sizes)) > MOST_ENTRIES:
        raise ValueError(f"{too_large(what, entries)} {remedy}".strip())


def too_large(what: str, entries: int) -> str:
    """The sentence that refuses a table."""
    size = f"{entries:,}" if entries < 10**15 else f"{decimal.Decimal(entries):.2e}"
    return f"{what} has {size} entries, past the limit of {MOST_ENTRIES:,}."

"""Discrete Bayesian networks, and decision networks."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, float_dtype, to_device
from ...core._errors import counted
from ...core._pytrees import brief
from .._checks.validation import (
    Table,
    as_array,
    checked_probabilities,
    refuse,
    remember_as_checked,
    row_scales,
    row_sums,
)
from .._labels.labels import Labels
from .structure import (
    Graph,
    LabelsByVariable,
    Parents,
    Structure,
    Variables,
    as_variables,
    given_labels,
    listed,
    positions,
)


class BayesNet(eqx.Module):
    """A joint distribution `P(x) = prod_v cpt[v][parents of v, v]` (book, section 2.5).

    The tables are the leaves of the pytree, and may be traced. A row that sums to within 0.001 of
    1 is renormalised.

    Args:
        parents: The parents of each variable, in order. A variable with none may be left out.
        cpt: Each variable's table. Its axes are the parents in that order, then the variable.
        labels: Names for the values of any of the variables. By default they are the indices.

    Attributes:
        variables: The names, in the order of `parents` if it lists them all, or else of `cpt`.
        n_parameters: The number of free parameters.

    Raises:
        ValueError: For a cycle, an unknown variable, or a table that has the wrong shape or is
            not a distribution.

    Example:
        >>> import admjax as adm
        >>> cpt = {"rain": [0.8, 0.2], "wet": [[0.9, 0.1], [0.1, 0.9]]}
        >>> net = adm.BayesNet({"wet": ["rain"]}, cpt, {"wet": ["dry", "wet"]})
        >>> round(float(adm.networks.infer(net, "rain", {"wet": "wet"}).probs[1]), 3)
        0.692
    """

    _tables: tuple[Float[Array, "..."], ...]
    _structure: Structure = eqx.field(static=True)

    def __init__(
        self, parents: Parents, cpt: Mapping[Any, Table], labels: LabelsByVariable | None = None
    ) -> None:
        self._structure, self._tables = _validated(parents, cpt, labels)

    def __repr__(self) -> str:
        arcs = sum(map(len, self._structure.parents))
        counts = len(self.variables), arcs, self.n_parameters
        sizes = ", ".join(map(counted, counts, ("variable", "arc", "parameter")))
        field = "decision" if self._decisions else "variables"
        return f"{type(self).__name__}({sizes}, {field}={brief(getattr(self, field))})"

    @property
    def variables(self) -> Sequence[Any]:
        return self._structure.variables

    @property
    def parents(self) -> dict[Any, tuple[Any, ...]]:
        return self._structure.named_parents()

    @property
    def cpt(self) -> dict[Any, Float[Array, "..."]]:
        return self._structure.by_name(self._tables)

    @property
    def labels(self) -> dict[Any, Sequence[Hashable]]:
        return self._structure.by_name(self._structure.labels)

    @property
    def n_parameters(self) -> int:
        structure = self._structure
        return sum(
            (size - 1) * math.prod(structure.shape(structure.parents[v]))
            for v, size in enumerate(structure.sizes)
            if v not in self._decisions
        )

    @property
    def _decisions(self) -> tuple[int, ...]:
        """The variables that are set, and never drawn or summed out."""
        return ()


class DecisionNetwork(BayesNet):
    """A Bayesian network in which some variables are chosen, with a utility (book, section 6.5).

    Args:
        parents: As for `BayesNet`. A decision has none: what is known goes in the evidence.
        cpt: As for `BayesNet`. A decision's table is never used, and may be left out.
        labels: As for `BayesNet`. A decision with no table needs them, or their number.
        decision: The variable to choose, or a list of those that are chosen together.
        utility: Terms that add up. Each maps a variable, or a tuple of them, to a table.

    Example:
        >>> import admjax as adm
        >>> network = adm.DecisionNetwork(
        ...     {}, {"rain": [0.7, 0.3]}, {"umbrella": ["leave", "take"]},
        ...     decision="umbrella", utility={("umbrella", "rain"): [[0, -10], [-1, -2]]},
        ... )
        >>> best = adm.networks.best_decision(network)
        >>> int(best.decision), round(float(best.value), 2)
        (1, -1.3)
    """

    _utilities: tuple[Float[Array, "..."], ...]
    _scopes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    decision: Any = eqx.field(static=True)

    def __init__(
        self,
        parents: Parents,
        cpt: Mapping[Any, Table],
        labels: LabelsByVariable | None = None,
        *,
        decision: Variables,
        utility: Mapping[Any, Table],
    ) -> None:
        chosen = as_variables(decision)
        if not chosen or not isinstance(utility, Mapping) or not utility:
            raise ValueError(
                "A decision network needs a decision, and a utility such as {('D', 'X'): table}."
            )
        self.decision = chosen[0] if isinstance(decision, str | int) else tuple(chosen)
        tables = dict(cpt)
        for name in chosen:
            if isinstance(parents, Mapping) and listed(parents.get(name, ())):
                raise ValueError(
                    f"The decision {name!r} has parents. Give what is known as evidence instead."
                )
            if name not in tables:
                if not labels or name not in labels:
                    raise ValueError(f"The decision {name!r} needs labels, or their number.")
                size = len(given_labels(Labels([name]), {name: labels[name]})[0])
                tables[name] = [1 / size] * size
        self._structure, self._tables = _validated(parents, tables, labels)
        names = self._structure.variables
        self._scopes = tuple(positions(names, scope, " in the utility") for scope in utility)
        self._utilities = tuple(map(self._checked_term, self._scopes, utility.values()))

    def _checked_term(self, scope: tuple[int, ...], table: Table) -> Array:
        structure, dtype = self._structure, self._tables[0].dtype
        name = f"The utility of {', '.join(repr(structure.variables[v]) for v in scope)}"
        array = as_array(name, table)
        if array.shape != structure.shape(scope):
            raise ValueError(f"{name} must have shape {structure.shape(scope)}, not {array.shape}.")
        refuse(
            ~(abs(array) <= np.finfo(dtype).max),
            lambda *at: f"{name} is not finite at {structure.place(scope, at)}.",
        )
        return to_device(array, dtype)

    @property
    def utility(self) -> dict[tuple[Any, ...], Float[Array, "..."]]:
        terms: dict[tuple[Any, ...], Array] = {}
        for scope, table in zip(self._scopes, self._utilities, strict=True):
            names = tuple(self.variables[v] for v in scope)
            terms[names] = terms[names] + table if names in terms else table
        return terms

    @property
    def _decisions(self) -> tuple[int, ...]:
        return positions(self._structure.variables, self.decision)


def with_tables(structure: Structure, tables: Sequence[Any], dtype: Any) -> BayesNet:
    """A network from tables that are distributions by construction."""
    net = object.__new__(BayesNet)
    object.__setattr__(net, "_structure", structure)
    object.__setattr__(net, "_tables", tuple(to_device(table, dtype) for table in tables))
    return net


def checked_table(structure: Structure, variable: int, table: Any, dtype: Any) -> Any:
    """One variable's table, with rounded rows renormalised. Traced numbers are not checked."""
    family, name = structure.family(variable), f"the table of {structure.variables[variable]!r}"
    if table.shape != structure.shape(family):
        axes = ", ".join(repr(structure.variables[v]) for v in family)
        raise ValueError(
            f"T{name[1:]} must have shape {structure.shape(family)}, for the axes {axes}, "
            f"not {table.shape}."
        )
    if array_module(table) is not np:
        return table
    table = checked_probabilities(f"T{name[1:]}", table, lambda *at: structure.place(family, at))
    sums = np.asarray(row_sums(table))
    scales = row_scales(name, sums, dtype, lambda *at: structure.place(family[:-1], at))
    return table / scales[..., None]


def _validated(
    parents: Parents, cpt: Mapping[Any, Table], labels: LabelsByVariable | None
) -> tuple[Structure, tuple[Array, ...]]:
    if not isinstance(cpt, Mapping) or not cpt:
        raise ValueError("cpt must map each variable to its table, and there must be at least one.")
    complete = isinstance(parents, Mapping) and cpt.keys() <= parents.keys()
    graph = Graph.of(parents, None if complete else list(cpt))
    for name in graph.variables:
        if name not in cpt:
            raise ValueError(f"cpt has no table for {name!r}.")
    arrays = [as_array(f"The table of {name!r}", cpt[name]) for name in graph.variables]
    named = given_labels(graph.variables, labels)
    for v, (name, array) in enumerate(zip(graph.variables, arrays, strict=True)):
        if array.ndim != len(graph.family(v)) or not array.size:
            axes = ", ".join(repr(graph.variables[u]) for u in graph.family(v))
            raise ValueError(
                f"The table of {name!r} must have an axis for each of {axes}, "
                f"but its shape is {array.shape}."
            )
        if len(named.setdefault(v, range(array.shape[-1]))) != array.shape[-1]:
            raise ValueError(
                f"{name!r} has {len(named[v])} labels, but its table has {array.shape[-1]} values."
            )
    structure = Structure(graph.variables, graph.parents, Labels(map(named.get, sorted(named))))
    dtype = float_dtype(*jax.tree.leaves(list(cpt.values())))
    tables = tuple(
        to_device(checked_table(structure, v, array, dtype), dtype)
        for v, array in enumerate(arrays)
    )
    for table in tables:
        remember_as_checked(table)
    return structure, tables

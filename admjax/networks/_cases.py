"""Evidence and data as one matrix of indices, and the checks that every query shares."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from .._numerics.arrays import array_module, is_traced
from .._numerics.xla.programs import jit
from ..core._errors import ROW_TOLERANCE, raise_if
from ..models import BayesNet, DecisionNetwork
from ..models._checks import remember_as_checked, was_checked
from ..models._labels import GAP, Labels, as_indices, is_series, labels_in, offer
from ..models._network import (
    Graph,
    LabelsByVariable,
    Parents,
    Structure,
    Variables,
    checked_table,
    given_labels,
    positions,
    require_room,
)
from ._graphs import graph_of

# A mapping from variables to values or to columns of them, a data frame, or `[cases, variables]`.
Data = Any


class Cases(NamedTuple):
    """`values[i]` holds the variable `observed[i]` in every case. `shape` is `()` for one case."""

    observed: tuple[int, ...]
    values: Int[Any, "observed cases"]
    shape: tuple[int, ...]

    def split(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The variables known to have no gaps, and the others."""
        traced = is_traced(self.values)
        gaps = [True] * len(self.observed) if traced else (self.values == GAP).any(1).tolist()
        pairs = list(zip(self.observed, gaps, strict=True))
        return tuple(v for v, gap in pairs if not gap), tuple(v for v, gap in pairs if gap)

    def filled(self, count: int) -> Int[Any, "variables cases"]:
        """A row for each of `count` variables, with gaps for those never observed."""
        xp, row = array_module(self.values), np.full(count, len(self.observed))
        row[list(self.observed)] = np.arange(len(self.observed))
        return xp.concatenate([self.values, xp.full((1, self.values.shape[1]), GAP, np.int32)])[row]


def columns_of(data: Data, variables: Iterable[Any] | None) -> dict[Any, Any]:
    """The data by variable. A matrix's columns are `variables` in order, or by number."""
    if data is None:
        return {}
    if hasattr(data, "columns"):
        if len(set(names := list(data.columns))) < len(names):
            raise ValueError("The data has two columns of the same name.")
        return {name: data[name] for name in names}
    if isinstance(data, Mapping) or hasattr(data, "items"):
        return dict(data.items())
    if is_traced(data):
        matrix = jnp.asarray(data)
    else:
        matrix = np.asanyarray(data, None if hasattr(data, "dtype") else object)
    names = list(range(matrix.shape[-1]) if variables is None and matrix.ndim else variables or ())
    if matrix.ndim != 2 or matrix.shape[1] != len(names):
        raise ValueError(
            "Give values by variable, in a mapping or a data frame, or as a matrix with a column "
            f"for each of the {len(names)} variables. This has shape {matrix.shape}."
        )
    if set(names) == set(range(len(names))):
        names.sort()
    return dict(zip(names, matrix.T, strict=True))


def read_cases(structure: Structure, evidence: Data) -> Cases:
    """Check evidence against a network. Traced indices are checked on the device."""
    if is_series(evidence) and not hasattr(evidence, "columns"):  # one row of a data frame
        return read_cases(structure, evidence.to_frame().T)._replace(shape=())
    columns = columns_of(evidence, structure.variables)
    found = zip(positions(structure.variables, list(columns)), columns.items(), strict=True)
    indices = {v: as_indices(name, structure.labels[v], values) for v, (name, values) in found}
    xp, shapes = array_module(indices), {each.shape: v for v, each in indices.items() if each.shape}
    if len(shapes) > 1:
        lengths = " and ".join(f"{structure.variables[v]!r} {shape}" for shape, v in shapes.items())
        raise ValueError(f"The columns must have one shape, but they have these: {lengths}.")
    shape = next(iter(shapes), ())
    observed = tuple(sorted(v for v, each in indices.items() if xp is jnp or (each != GAP).any()))
    if not observed:
        return Cases((), np.zeros((0, int(np.prod(shape))), np.int32), shape)
    rows = [
        each if each.shape == shape else xp.broadcast_to(each, shape)
        for each in map(indices.__getitem__, observed)
    ]
    values = xp.stack(rows).reshape(len(observed), -1)
    if xp is jnp and values.size:
        faults = (values < GAP) | (values >= np.array(structure.shape(observed))[:, None])

        def describe(faults: np.ndarray, values: np.ndarray) -> str:
            name = structure.variables[observed[np.argmax(faults.any(1))]]
            return f"{name!r} has no index {values[faults][0]}."

        raise_if(faults.any(), describe, faults, values)
    return Cases(observed, values, shape)


def read_query(
    network: BayesNet, query: Variables | None, evidence: Data
) -> tuple[tuple[int, ...], Cases]:
    """The query, which by default is every variable, and the evidence."""
    structure = structure_of(network)
    names = structure.variables
    asked = positions(names, names if query is None else query)
    cases = read_cases(structure, evidence)
    if network._decisions:
        for v in structure.ancestors(asked + cases.observed).intersection(network._decisions):
            message = f"The answer depends on the decision {names[v]!r}, so set it in the evidence."
            if v not in cases.observed:
                raise ValueError(message)
            raise_if((cases.values[cases.observed.index(v)] == GAP).any(), message.__str__)
    return asked, cases


def columns_for(graph: Graph, data: Data) -> dict[Any, Any]:
    """The graph's columns. There may be others, unless one could be a misspelling."""
    columns = columns_of(data, graph.variables)
    others = [name for name in columns if name not in graph.variables]
    if others and len(columns) == 1 and re.search(r"[;,\s|]", str(others[0])):
        raise ValueError(
            f"The data has only the column {others[0]!r}. If it came from a file, check "
            "read_csv's sep= and skiprows=."
        )
    for name in graph.variables:
        if others and name not in columns:
            raise ValueError(
                f"The data has no column {name!r}. {offer(name, others)} If it is never observed, "
                "give it an empty column, or drop the columns that are not variables."
            )
    return {name: column for name, column in columns.items() if name in graph.variables}


def read_data(
    graph: BayesNet | Parents, data: Data, labels: LabelsByVariable | None
) -> tuple[Structure, Cases]:
    """The graph with its labels, and the records."""
    if isinstance(graph, DecisionNetwork):
        raise TypeError("Learn a BayesNet: pass the decision network's .parents and .labels.")
    arcs = graph_of(graph)
    if not arcs.variables:
        raise ValueError("There are no variables to learn about.")
    if not (isinstance(graph, BayesNet) or hasattr(data, "items")):
        for name in arcs.variables:
            if name not in graph and isinstance(name, str):
                raise ValueError(
                    f"A matrix's columns follow the order of the graph, so list {name!r} there too."
                )
    columns = columns_for(arcs, data)
    named = dict(enumerate(getattr(arcs, "labels", ()))) | given_labels(arcs.variables, labels)
    for v, name in enumerate(arcs.variables):
        if v not in named:
            named[v] = labels_in(name, columns.get(name, ()))
    structure = Structure(arcs.variables, arcs.parents, Labels(map(named.get, sorted(named))))
    for v, name in enumerate(arcs.variables):
        require_room(f"The table of {name!r}", structure.shape(structure.family(v)))
    cases = read_cases(structure, columns)
    if len(cases.shape) != 1:
        raise ValueError("The data must have a column for each variable, with a row to a record.")
    return structure, cases


def complete_records(structure: Structure, cases: Cases) -> Int[Any, "variables records"]:
    """The records, which must have no gaps."""
    records = cases.filled(len(structure.sizes))

    def describe(gaps: np.ndarray) -> str:
        v, row = np.unravel_index(np.argmax(gaps), gaps.shape)
        return (
            f"{structure.variables[v]!r} is missing in row {row}. "
            "Use expectation_maximization, or impute the gaps first."
        )

    gaps = records == GAP
    require(~gaps.any(), describe, gaps)
    return records


def one_case(network: BayesNet, cases: Cases) -> Int[Any, " variables"]:
    """The value of every variable, for a method that takes its cases one at a time."""
    if cases.shape:
        raise ValueError(
            f"This method takes one case, not columns of shape {cases.shape}. Pass one row, such "
            "as frame.iloc[0], or use jax.vmap."
        )
    return cases.filled(len(network.variables))[:, 0]


def structure_of(network: BayesNet) -> Structure:
    if not isinstance(network, BayesNet):
        raise TypeError(f"This needs a BayesNet, not a {type(network).__name__}.")
    return network._structure


def checked_tables(network: BayesNet) -> list[Any]:
    """The tables, once any that the constructor did not see are checked. A decision's is all 1."""
    structure = network._structure
    tables: list[Any] = list(network._tables)
    unseen = {v: table for v, table in enumerate(tables) if not was_checked(table)}
    for v, table in unseen.items():
        traced = is_traced(table)
        try:
            checked_table(structure, v, table if traced else np.asarray(table), table.dtype)
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        if isinstance(table, jax.Array):
            remember_as_checked(table)
    if traced := {v: table for v, table in unseen.items() if is_traced(table)}:
        faults = _faulty(jax.lax.stop_gradient(list(traced.values())))
        names = [structure.variables[v] for v in traced]
        raise_if(
            faults.any(),
            lambda faults: (
                f"The table of {names[np.argmax(faults)]!r} has a row that is not a distribution."
            ),
            faults,
        )
    for v in network._decisions:
        tables[v] = np.ones(tables[v].shape, tables[v].dtype)
    return tables


@jit
def _faulty(tables: list[jax.Array]) -> Bool[jax.Array, " tables"]:
    """Which tables are not valid. Those of one row length are checked together, to compile fast."""
    faults = jnp.zeros(len(tables), bool)
    for size in {table.shape[-1] for table in tables}:
        group = {i: t.reshape(-1, size) for i, t in enumerate(tables) if t.shape[-1] == size}
        rows = jnp.concatenate(list(group.values()))
        valid = rows.min(1) >= -4 * jnp.finfo(rows.dtype).eps
        valid &= abs(rows.sum(1) - 1) <= ROW_TOLERANCE
        faults = faults.at[np.repeat(list(group), list(map(len, group.values())))].max(~valid)
    return faults


def require(valid: Bool[Any, ""], describe: Callable[..., str], *details: Any) -> None:
    """Raise `ValueError(describe(*details))` unless `valid`. The device checks a traced one."""
    if not is_traced(valid) and not valid:
        raise ValueError(describe(*details))
    raise_if(~valid, describe, *details)


def require_possible(structure: Structure, cases: Cases, possible: Bool[Any, " cases"]) -> None:
    """Raise for the first case of probability 0, also under `jit`."""
    observed, several = cases.observed, bool(cases.shape)

    def describe(possible: np.ndarray, values: np.ndarray) -> str:
        row = np.argmin(possible)
        seen = {v: value for v, value in zip(observed, values[:, row], strict=True) if value != GAP}
        place = structure.place(list(seen)[:10], list(seen.values())[:10])
        place += ", ..." * (len(seen) > 10)
        where = f" in row {row}" if several else ""
        return f"The evidence{where} is impossible: {place} has probability 0."

    raise_if(~possible.all(), describe, possible, cases.values)


@jax.custom_jvp
def without_derivative(tables: Any) -> Any:
    """For a method whose derivative would be wrong: asking for one is an error."""
    return tables


@without_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("This method has no derivative. Differentiate infer or marginals instead.")

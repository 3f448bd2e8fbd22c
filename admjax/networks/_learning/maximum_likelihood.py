"""Reading records, and the tables that make complete ones most likely (book, section 4.1)."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import array_module, float_dtype, to_device
from ...models import BayesNet, DecisionNetwork
from ...models._labels import GAP, Labels, labels_in, offer
from ...models._network import (
    Graph,
    LabelsByVariable,
    Parents,
    Structure,
    given_labels,
    require_room,
    with_tables,
)
from .._cases import (
    Cases,
    Data,
    checked_tables,
    columns_of,
    read_cases,
    read_query,
    require,
    structure_of,
)
from .._exact.arithmetic import long_sum
from .._exact.variable_elimination import joint_posterior
from .._graphs import graph_of


def counts(
    graph: BayesNet | Parents, data: Data, *, labels: LabelsByVariable | None = None
) -> dict[Any, Int[Array, "..."]]:
    """How often each cell of each table occurs. The arguments are as for `maximum_likelihood`."""
    structure, tallies = read_tallies(graph, data, labels)
    return structure.by_name(to_device(each, np.int32) for each in tallies)


def maximum_likelihood(
    graph: BayesNet | Parents, data: Data, *, labels: LabelsByVariable | None = None
) -> BayesNet:
    """The network that makes complete data most likely: each row of counts, normalised.

    A row whose parents' values never occur is uniform.

    Args:
        graph: Each variable's parents, or a network, which also gives the labels.
        data: A data frame of labels, columns by variable, or indices `[records, variables]`.
        labels: The labels, or their number, for any variable whose values the data may not all
            show. By default they are a column's categories or sorted values.

    Example:
        >>> import admjax as adm
        >>> data = {"sky": ["clear", "grey", "grey"], "rain": ["no", "no", "yes"]}
        >>> adm.networks.maximum_likelihood({"rain": ["sky"]}, data).cpt["rain"].tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    structure, tallies = read_tallies(graph, data, labels)
    dtype = dtype_of(graph)
    return with_tables(structure, [normalized(each, dtype) for each in tallies], dtype)


def log_likelihood(network: BayesNet, data: Data) -> Float[Array, ""]:
    """`ln P(data)`, with gaps summed out. It is minus infinity for impossible data."""
    _, cases = read_query(network, (), columns_for(structure_of(network), data))
    logs = joint_posterior(network, checked_tables(network), (), cases, throw=False)[1]
    return to_device(long_sum(logs), dtype_of(network))


def dtype_of(graph: BayesNet | Parents) -> Any:
    return graph._tables[0].dtype if isinstance(graph, BayesNet) else float_dtype()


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


def read_tallies(
    graph: BayesNet | Parents, data: Data, labels: LabelsByVariable | None
) -> tuple[Structure, list[Any]]:
    structure, cases = read_data(graph, data, labels)
    records = complete_records(structure, cases)
    return structure, [tally(structure, records, structure.family(v)) for v in range(len(records))]


def tally(structure: Structure, records: Any, variables: Sequence[int]) -> Int[Any, "..."]:
    """The count of each joint value of some variables."""
    xp, shape = array_module(records), structure.shape(variables)
    cells = xp.ravel_multi_index(tuple(records[v] for v in variables), shape, mode="clip")
    length = {"minlength" if xp is np else "length": math.prod(shape)}
    return xp.bincount(cells, **length).reshape(shape)


def normalized(weights: Any, dtype: Any) -> Any:
    """Each row as a distribution, which is uniform if the row is all 0."""
    xp = array_module(weights)
    weights = xp.asarray(weights, float if xp is np else dtype)
    weights = xp.where(weights.sum(-1, keepdims=True) > 0, weights, 1)
    return weights / weights.sum(-1, keepdims=True)

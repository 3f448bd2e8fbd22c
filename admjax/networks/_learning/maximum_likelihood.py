"""The tables that make complete records most likely (book, section 4.1)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import array_module, float_dtype, to_device
from ...models import BayesNet
from ...models._network import LabelsByVariable, Parents, Structure, with_tables
from .._cases import (
    Data,
    checked_tables,
    columns_for,
    complete_records,
    read_data,
    read_query,
    structure_of,
)
from .._exact.arithmetic import long_sum
from .._exact.variable_elimination import joint_posterior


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

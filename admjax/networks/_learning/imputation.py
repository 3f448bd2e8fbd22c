"""Filling the gaps in data (book, section 4.4.1)."""

from typing import Any

import jax
import numpy as np

from ..._numerics.arrays import array_module, is_traced
from ...models import BayesNet
from ...models._labels import GAP, as_written
from .._cases import Data, columns_of, read_data, structure_of
from .._exact.most_probable_explanation import most_probable_explanation


def impute(data: Data, network: BayesNet | None = None) -> Data:
    """The data with its gaps filled, in the form that it came in (book, section 4.4.1).

    Estimates from filled data are biased, so prefer `expectation_maximization` for tables.

    Args:
        data: As for `expectation_maximization`.
        network: Fill each record with its most probable explanation under this network. By default
            a gap takes the commonest value of its column, or the first of those that tie.
    """
    if network is None and is_traced(data):
        raise ValueError("Modes are found on the host, so call this outside jit and vmap.")
    columns = columns_of(data, None if network is None else structure_of(network).variables)
    structure, cases = read_data(
        dict.fromkeys(columns, ()) if network is None else network, columns, None
    )
    records = cases.filled(len(structure.sizes))
    xp = array_module(records, network)
    if network is None:
        seen = zip(records, structure.sizes, strict=True)
        modes = [np.bincount(row[row != GAP], minlength=size).argmax() for row, size in seen]
        filled = structure.by_name(np.where(records == GAP, np.array(modes)[:, None], records))
    else:
        known = {name: columns[name] for name in columns if name in network.variables}
        filled = most_probable_explanation(network, known).assignment
    labels = structure.by_name(structure.labels)

    def restored(name: Any) -> Any:
        column, indices = columns[name], xp.asarray(filled[name])
        if isinstance(column, np.ndarray | jax.Array) and column.dtype.kind in "iuf":
            return indices
        written = as_written(labels[name], column)
        return [written[index] for index in indices.tolist()]

    result = columns | {name: restored(name) for name in columns if name in filled}
    if hasattr(data, "columns"):
        frame = type(data)(result, index=data.index)
        categorical = {name: each.dtype for name, each in columns.items() if hasattr(each, "cat")}
        fitting = {
            n: kind for n, kind in categorical.items() if frame[n].isin(kind.categories).all()
        }
        return frame.astype(fitting)
    if hasattr(data, "items"):
        return result
    return xp.stack([xp.asarray(column) for column in result.values()], 1)

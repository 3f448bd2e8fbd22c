"""Tables over named discrete variables."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, float_dtype, is_traced, to_device
from ...core._errors import raise_if
from ...core._pytrees import summary
from .._checks.validation import Table, as_array, checked_probabilities
from .._labels.labels import Labels
from .._labels.values import as_indices
from .structure import (
    LabelsByVariable,
    Variables,
    as_variables,
    given_labels,
    listed,
    positions,
    require_room,
)


class Factor(eqx.Module):
    """A non-negative table with an axis for each of some variables (book, sections 2.3 and 3.1).

    `a * b` is the factor product. Every operation returns a new factor, and is differentiable.

    Args:
        variables: The name of each axis.
        table: The entries.
        labels: Names for the values of any of the variables.

    Example:
        >>> import admjax as adm
        >>> rain = adm.models.Factor(["rain"], [0.75, 0.25])
        >>> wet = adm.models.Factor(["rain", "wet"], [[1, 0], [0.5, 0.5]])
        >>> (rain * wet).marginalize("rain").table.tolist()
        [0.875, 0.125]
    """

    variables: Labels = eqx.field(static=True)
    table: Float[Array, "..."]
    _labels: tuple[Sequence[Hashable], ...] = eqx.field(static=True)

    __repr__ = summary

    def __init__(
        self, variables: Variables, table: Table, labels: LabelsByVariable | None = None
    ) -> None:
        self.variables, array = as_variables(variables), as_array("table", table)
        named = given_labels(self.variables, labels)
        self._labels = tuple(named.get(v, range(size)) for v, size in enumerate(array.shape))
        if array.ndim != len(self.variables) or array.shape != tuple(map(len, self._labels)):
            raise ValueError(
                f"A table of shape {array.shape} does not fit the variables {self.variables} "
                "and their labels."
            )
        array = checked_probabilities("table", array, lambda *at: str(tuple(map(int, at))))
        self.table = to_device(array, float_dtype(*jax.tree.leaves(table)))

    @property
    def labels(self) -> dict[Any, Sequence[Hashable]]:
        return dict(zip(self.variables, self._labels, strict=True))

    def __mul__(self, other: "Factor") -> "Factor":
        if not isinstance(other, Factor):
            return NotImplemented
        labels = self.labels
        for name, theirs in other.labels.items():
            ours = labels.setdefault(name, theirs)
            unnamed = isinstance(ours, range) or isinstance(theirs, range)
            if len(ours) != len(theirs) or not (unnamed or ours == theirs):
                raise ValueError(f"{name!r} has the values {ours} and {theirs} in the two factors.")
            labels[name] = theirs if isinstance(ours, range) else ours
        require_room("The product", map(len, labels.values()))
        xp, axis = array_module(self, other), list(labels).index
        operands = [(xp.asarray(f.table), list(map(axis, f.variables))) for f in (self, other)]
        kept = list(range(len(labels)))
        table = xp.einsum(*operands[0], *operands[1], kept)
        # Only beside so small a largest entry do those that have underflowed matter.
        info = np.finfo(table.dtype)
        signs = [part for each, axes in operands for part in (xp.sign(each), axes)]
        raise_if(
            (table.max() < info.tiny / info.eps) & (xp.einsum(*signs, []) > 0),
            lambda: (
                f"The product underflows in {info.dtype}. For much evidence, use networks.infer."
            ),
        )
        return Factor(list(labels), table, labels)

    def marginalize(self, variables: Variables) -> "Factor":
        """The factor with these variables summed out."""
        axes = positions(self.variables, listed(variables, any_order=True))
        return self._without(axes, array_module(self).asarray(self.table).sum(axes))

    def condition(self, evidence: Mapping[Any, Any]) -> "Factor":
        """The slice at some labels or indices. Evidence on other variables has no effect."""
        at = {
            axis: as_indices(name, self._labels[axis], evidence[name])
            for axis, name in enumerate(self.variables)
            if name in evidence
        }
        for axis, index in at.items():
            message = f"{self.variables[axis]!r} must be set to one of its values."
            if index.shape or (not is_traced(index) and index < 0):
                raise ValueError(message)
            outside = (index < 0) | (index >= len(self._labels[axis]))
            raise_if(outside, functools.partial(str, message))
        table = array_module(self, at).asarray(self.table)
        index = tuple(at.get(axis, slice(None)) for axis in range(table.ndim))
        return self._without(tuple(at), table[index])

    def normalize(self) -> "Factor":
        """The factor scaled to sum to 1."""
        table = array_module(self).asarray(self.table)
        raise_if(~(table.sum() > 0), lambda: "The factor sums to 0: the evidence is impossible.")
        return self._without((), table / table.sum())

    def _without(self, axes: tuple[int, ...], table: Any) -> "Factor":
        labels = {name: v for at, (name, v) in enumerate(self.labels.items()) if at not in axes}
        return Factor(list(labels), table, labels)

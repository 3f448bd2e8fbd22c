"""The backup against the worst probabilities of each row, `Q = min_p sum p (r + gamma U')`."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import array_module, stop_gradients, take
from ...core._iteration import Status
from ...models._mdp import Overflow
from ...models._operators import DenseOperator, Table, Values
from .._model.failures import Code
from .._model.model import Model
from .._model.rounding import Rounding
from .base import Backup
from .thresholds import ByOutcome, ByRow, lowest, total
from .uncertainty import Ball, Intervals, UncertaintySet

# Rows that overflow are taken in groups whose widths differ by less than this factor.
_GROUP = 4


class Listed(NamedTuple):
    """A number for each outcome, laid out as a model's probabilities and those of its overflow."""

    table: Float[Array, "s a k"]
    overflow: Float[Array, " n"] | None = None


class WideRows(NamedTuple):
    """Some rows that overflow, and their places in the overflow. Padding is out of range."""

    rows: Int[Array, " row"]
    places: Int[Array, "k row"]


def wide_rows(more: Overflow | None, n_rows: int) -> tuple[WideRows, ...]:
    """The groups of rows that overflow. If those are traced, each is as large as it could be."""
    if more is None:
        return ()
    xp, size, groups, least = array_module(more.rows), len(more.rows), [], 1
    firsts = xp.searchsorted(xp.asarray(more.rows), xp.arange(n_rows + 2))
    counts = xp.diff(firsts)
    while least <= more.width:
        width = min(least * _GROUP - 1, more.width)
        members = (counts >= least) & (counts <= width)
        room = {} if xp is np else {"size": min(size // least, n_rows), "fill_value": n_rows}
        rows, slots = xp.flatnonzero(members, **room), xp.arange(width)[:, None]
        places = xp.where(slots < counts[rows][None], firsts[rows][None] + slots, size)
        groups += [WideRows(rows.astype(np.int32), places.astype(np.int32))] * (len(rows) > 0)
        least *= _GROUP
    return tuple(groups)


class _Group(NamedTuple):
    """Rows of one width. Dense ones have no `successors`, and `rewards` are those by outcome."""

    doubt: UncertaintySet
    successors: Int[Array, "k row"] | None
    rewards: ByOutcome | None

    def values(self, later: Values, paid: bool = True) -> ByOutcome:
        # Values are compared across passes. The maximum keeps a product from being fused into the
        # sum in only some of those, and the minus infinity of a dead end from making NaN.
        later = jnp.maximum(later, jnp.finfo(later.dtype).min / 2)
        values = later[:, None] if self.successors is None else take(later, self.successors)
        return values + self.rewards if paid and self.rewards is not None else values


class WorstCaseBackup(Backup):
    """Each row may be any within `radius` of the model's, or else from `lower` to `upper`.

    Attributes:
        groups: Made by `on`. The first holds every row, and the others redo the `wide` ones.
        paid: The rewards that do not depend on the outcome.
    """

    radius: Table | None
    lower: Listed | None = None
    upper: Listed | None = None
    wide: tuple[WideRows, ...] = ()
    groups: tuple[_Group, ...] = ()
    paid: Table | float = 0.0
    maps_rows: ClassVar[bool] = True

    def lookahead(self, U: Values) -> Table:
        model, later = self.model, self.model.gamma * U
        Q = self.paid + self._by_row(lambda group: group.doubt.least_mean(group.values(later)))
        return jnp.where(_used(model), Q, model.R)

    def least_chance(self, U: Values, flags: Values, tie: float) -> Table:
        """The chance of entering flagged states, under the worst rows that most avoid them.

        Outcomes of positive value that differ by less than the share `tie` are equally bad.
        """

        def chance(group: _Group) -> ByRow:
            enters = group.values(flags, paid=False)
            values = group.values(self.model.gamma * U) * jnp.where(enters > 0, 1 + tie, 1)
            return (group.doubt.worst(values) * enters).sum(0)

        return self._by_row(chance)

    def worst_probabilities(self, U: Values) -> Listed:
        """The probabilities under which the model's own lookahead of `U` is this one's."""
        later = self.model.gamma * U
        return self._by_outcome(lambda group: group.doubt.worst(group.values(later)))

    def on(self, status: Status, model: Model) -> tuple[Self, Status]:
        operator: Any = model.operator
        used, groups = _used(model), self._groups(model)
        paid = jnp.where(used & (operator.rewards.ndim == 2), model.R, 0)
        backup = dataclasses.replace(
            self, model=model, radius=None, lower=None, upper=None, groups=groups, paid=paid
        )
        faults = ~backup._by_row(lambda group: group.doubt.valid) & used
        state, action = jnp.unravel_index(jnp.argmax(faults), faults.shape)
        code = Code.BAD_INTERVALS if self.radius is None else Code.BAD_RADIUS
        status = status.unless_decided(faults.any(), code, state=state, action=action)
        if self.radius is None:
            # At a discount of 1 the criterion asks what can be reached, which the bounds decide.
            operator = _with_probs(operator, stop_gradients(backup)._by_outcome(_widest))
        R = backup.lookahead(jnp.zeros_like(model.start))
        rounding = stop_gradients(backup)._rounding(stop_gradients(R))
        changes = {"operator": operator, "R": R, "rounding": rounding}
        return backup.changed(lambda model: model.changed(**changes)), status

    def _groups(self, model: Model) -> tuple[_Group, ...]:
        operator: Any = model.operator
        probs, more = _probs_of(operator), getattr(operator, "overflow", None)
        paid: Any = operator.rewards
        if self.radius is None:
            assert self.lower is not None and self.upper is not None
            used = _used(model)[..., None]
            bounds = [
                self._split(jnp.where(used, bound.table, probs.table), bound.overflow)
                for bound in (self.lower, self.upper)
            ]
            sets = list(map(Intervals.of, *bounds))
        else:
            radius = self.radius.ravel()
            radii = [radius, *(radius.at[wide.rows].get(mode="clip") for wide in self.wide)]
            sets = list(map(Ball.of, self._split(*probs), radii))
        successors = rewards = [None] * len(sets)
        if not isinstance(operator, DenseOperator):
            successors = self._split(operator.successors, more and more.successors)
        if paid.ndim == 3:
            rewards = self._split(paid, more and more.rewards)
        return tuple(map(_Group, sets, successors, rewards))

    def _rounding(self, R: Table) -> Rounding:
        def spread(group: _Group) -> ByRow:
            if group.rewards is None:
                return jnp.zeros(group.doubt.valid.shape, R.dtype)
            possible = group.doubt.widest()
            return -lowest(-group.rewards, possible) - lowest(group.rewards, possible)

        used = _used(self.model)
        spreads = jnp.where(used, self._by_row(spread), 0)
        terms = self._by_row(lambda group: total(jnp.sign, group.doubt.widest())).max()
        # The mean is a sum in turn. So is the weight that places the threshold, and what that
        # misplaces counts across the row's whole range, which is twice its largest magnitude.
        count = (4 * terms + 12).astype(R.dtype)
        size = jnp.where(used, abs(R), 0).max()
        return Rounding(self.model.rounding.miss, count, count, size, spreads.max(), spreads)

    def _split(self, table: Array, overflow: Array | None) -> list[Array]:
        """A table by `[outcome, row]` for each group."""
        table = table.reshape(-1, table.shape[-1]).T
        parts = [table]
        for rows, places in self.wide:
            assert overflow is not None
            rest = overflow.at[places].get(mode="fill", fill_value=0)
            parts.append(jnp.concatenate([table.at[:, rows].get(mode="clip"), rest]))
        return parts

    def _by_row(self, function: Callable[[_Group], Array]) -> Array:
        flat = function(self.groups[0])
        for group, wide in zip(self.groups[1:], self.wide, strict=True):
            flat = flat.at[wide.rows].set(function(group), mode="drop")
        return flat.reshape(self.model.R.shape)

    def _by_outcome(self, function: Callable[[_Group], ByOutcome]) -> Listed:
        """The reverse of `_split`."""
        table, overflow = function(self.groups[0]), _probs_of(self.model.operator).overflow
        for group, (rows, places) in zip(self.groups[1:], self.wide, strict=True):
            assert overflow is not None
            padded, rest = jnp.split(function(group), [len(table)])
            table = table.at[:, rows].set(padded, mode="drop")
            overflow = overflow.at[places].set(rest, mode="drop")
        return Listed(table.T.reshape(*self.model.R.shape, -1), overflow)


def _used(model: Model) -> Array:
    return model.available & ~model.terminal[:, None]


def _widest(group: _Group) -> ByOutcome:
    return group.doubt.widest()


def _probs_of(operator: Any) -> Listed:
    if isinstance(operator, DenseOperator):
        return Listed(operator.T)
    return Listed(operator.probs, operator.overflow and operator.overflow.probs)


def _with_probs(operator: Any, probs: Listed) -> Any:
    if isinstance(operator, DenseOperator):
        return dataclasses.replace(operator, rows=probs.table.reshape(operator.rows.shape))
    more = operator.overflow and dataclasses.replace(operator.overflow, probs=probs.overflow)
    return dataclasses.replace(operator, probs=probs.table, overflow=more)

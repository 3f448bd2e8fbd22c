"""Search that narrows the gap between a lower and an upper bound."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..._numerics.arrays import unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.ties import first_best
from ..._numerics.xla.batching import in_turn
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real, refuse_large
from ...core._iteration import Status
from .._planner.dynamics import Children, SearchDynamics, after, entry, repeated, with_entry
from .._planner.failures import Failure
from .._planner.planner import Plan, Planner, Root, greedy
from .._planner.state_index import Keys, StateIndex
from .._planner.values import Values, as_values, exceeds, value_of

_LOWER, _UPPER = range(2)
_DEFAULT_SHARE = 1e-3


class GapHeuristicSearch(Planner):
    """Tighten two bounds along the path where they are widest apart (book, section 22.7).

    A simulation takes the upper bound's best action and the outcome with the widest gap, until
    `depth` or a gap within `tol`. It backs up both bounds on its way back. The plan follows the
    lower bound; its `error_bound` is the gap that is left. Each backup rounds both outwards.

    Args:
        model: A `DiscretePOMDP`, or a problem with discrete actions and `outcomes(state, action)`.
        depth: The most steps in a simulation.
        lower_bound: In any form of `leaf_value`, such as `pomdps.blind_bound(model)`.
        upper_bound: Likewise, such as `pomdps.fast_informed_bound(model)`.
        simulations: The most to run.
        tol: The gap at which to stop; by default a thousandth of the size of the value.
    """

    _: dataclasses.KW_ONLY
    lower_bound: Values
    upper_bound: Values
    simulations: int = eqx.field(static=True)
    tol: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_outcomes()
        self.lower_bound = as_values("lower_bound", self.lower_bound, self.model, ())
        self.upper_bound = as_values("upper_bound", self.upper_bound, self.model, ())
        self.simulations = as_count("simulations", self.simulations)
        self.tol = None if self.tol is None else as_real("tol", self.tol, least=0)
        capacity = self.simulations * self._levels
        index = StateIndex(SearchDynamics(self.model), capacity, self.model.horizon is not None)
        size = index.size * (index.row_bytes + 17)
        refuse_large(f"A table of {capacity:,} states", size, "Lower simulations or depth.")

    def _search(self, root: Root) -> tuple[Plan, Status]:
        return in_turn(_Search(self, root).run)


class _Table(NamedTuple):
    keys: Keys
    bounds: Float[Array, "row 2"]
    known: Bool[Array, " row"]
    status: Status


class _Search:
    """One search, while it is traced. Only the states that it has backed up take a row."""

    def __init__(self, planner: GapHeuristicSearch, root: Root) -> None:
        self.planner, self.root, self.dynamics = planner, root, SearchDynamics(planner.model)
        self.levels = planner._levels
        capacity = planner.simulations * self.levels
        self.index = StateIndex(self.dynamics, capacity, root.left is not None)
        # Several loops use this, and `jit` traces it once for all.
        self.look = jit(self._look)

    def run(self) -> tuple[Plan, Status]:
        size, dtype = self.index.size, self.dynamics.dtype
        empty = jnp.zeros((size, 2), dtype), jnp.zeros(size, bool), Status.start()
        level = jnp.int32(0)

        def measured(table: _Table) -> tuple[_Table, Array, Array, Array]:
            Q, children, bounds = self.look(table, self.root.state, level)
            upper = jnp.minimum(Q[_UPPER].max(), self._read(table, self.root.state, level)[_UPPER])
            # However loose the bounds are, each value is at least this far from 0.
            least = jnp.clip(0, bounds[..., _LOWER], bounds[..., _UPPER])
            size = self.dynamics.size(children, least)[Q[_UPPER].argmax()]
            return table, Q[_LOWER], _gap(Q[_LOWER].max(), upper), size

        def goes_on(carry: Any) -> Array:
            (table, _, gap, size), done = carry
            wide = (gap > self._tol(size)) | (done == 0)
            return wide & (done < self.planner.simulations) & table.status.running

        def simulate(carry: Any) -> Any:
            (table, _, _, size), done = carry
            return measured(self._simulate(table, size)), done + 1

        first = measured(_Table(self.index.empty(), *empty)), jnp.int32(0)
        (table, Q, gap, size), done = lax.while_loop(goes_on, simulate, first)
        plan = greedy(Q, error_bound=gap, simulations=done, converged=gap <= self._tol(size))
        return plan, table.status

    def _tol(self, size: Array) -> ArrayLike:
        return _DEFAULT_SHARE * size if self.planner.tol is None else self.planner.tol

    def _simulate(self, table: _Table, size: Array) -> _Table:
        def descend(carry: Any) -> Any:
            path, level, state, _ = carry
            Q, children, bounds = self.look(table, state, level)
            taken, bounds = entry((children, bounds), first_best(Q[_UPPER]))
            gaps = jnp.where((taken.probs > 0) & ~taken.ended, _gap(*bounds.T), -1)
            child = entry(taken.states, gaps.argmax())
            return with_entry(path, level, state), level + 1, child, gaps.max() > self._tol(size)

        root = self.root.state
        first = repeated(root, self.levels), jnp.int32(0), root, jnp.bool_(True)
        path, length, *_ = lax.while_loop(lambda c: c[3] & (c[1] < self.levels), descend, first)

        def ascend(done: Array, table: _Table) -> _Table:
            level = length - 1 - done
            return self._backed_up(table, entry(path, level), level, size)

        return lax.fori_loop(jnp.int32(0), length, ascend, table)

    def _backed_up(self, table: _Table, state: PyTree, level: Array, size: Array) -> _Table:
        new, old = self.look(table, state, level)[0].max(1), self._read(table, state, level)
        lower, upper = jnp.maximum(new[_LOWER], old[_LOWER]), jnp.minimum(new[_UPPER], old[_UPPER])
        left = after(self.root.left, level)
        # With fewer actions than the model offers, the root is not the state that it looks like.
        own = (level > 0) | (self.root.allowed == self.dynamics.available(state)).all()
        status = table.status.unless_decided(exceeds(lower, upper, size) & own, Failure.BAD_BOUND)
        status = status.unless_decided(jnp.isnan(lower) | jnp.isnan(upper), Failure.NOT_FINITE)

        def store(table: _Table) -> _Table:
            row = self.index.find(table.keys, state, left)
            bounds = with_entry(table.bounds, row, jnp.stack([lower, upper]))
            keys = self.index.take(table.keys, row, state, left)
            return _Table(keys, bounds, with_entry(table.known, row, True), table.status)

        # The write depends on all the reads, so XLA need not copy the table.
        return run_if(own & status.running, store, table._replace(status=status))

    def _look(self, table: _Table, state: PyTree, level: Array) -> tuple[Array, Children, Array]:
        """Both bounds on each action's value, `[2, a]`, and the children with theirs."""
        allowed = jnp.where(level == 0, self.root.allowed, self.dynamics.available(state))
        children = self.dynamics.children(state, allowed, after(self.root.left, level))
        read = jax.vmap(jax.vmap(lambda child: self._read(table, child, level + 1)))
        bounds = read(children.states)
        Q = jax.vmap(self.dynamics.backup, (None, 2))(children, bounds)
        sizes = jax.vmap(self.dynamics.size, (None, 2))(children, bounds)
        roundings = (children.probs != 0).sum(1).max().astype(Q.dtype) + 3
        outwards = jnp.stack([-sizes[_LOWER], sizes[_UPPER]])
        return Q + roundings * unit_roundoff(Q.dtype) * outwards, children, bounds

    def _read(self, table: _Table, state: PyTree, level: Array) -> Float[Array, "2"]:
        row = self.index.find(table.keys, state, after(self.root.left, level))
        bounds, known = entry((table.bounds, table.known), row)
        lower = value_of("lower_bound", self.planner.lower_bound, state, bounds.dtype, ())
        upper = value_of("upper_bound", self.planner.upper_bound, state, bounds.dtype, ())
        return jnp.where(known, bounds, jnp.stack([lower, upper]))


def _gap(lower: Array, upper: Array) -> Array:
    """A dead end, where both bounds are minus infinity, has none."""
    return jnp.where(upper <= lower, 0, upper - lower)

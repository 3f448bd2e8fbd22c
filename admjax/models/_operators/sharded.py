"""A model whose states are shared among the devices of a mesh.

Each device holds the rows of a run of states, and reads a whole vector of values to back them up.
The solvers do not know of this: the compiler splits their arithmetic as the rows are split.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from ..._numerics.arrays import is_traced, take
from ..._numerics.xla.mesh import on_each_device, split
from ..._numerics.xla.tracing import under_jit
from ...core import FiniteProblem
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import is_stored
from .._mdp.overflow import Overflow
from .._mdp.sparse import SparseMDP
from .base import Actions, RowFunction, Scalar, Table, TransitionOperator, Values

# An operator, its expected rewards, and how much cancels in them.
Rows = tuple[TransitionOperator, Table, Table | None]


class ShardedOperator(TransitionOperator):
    """One operator on each device.

    Attributes:
        rows: Those operators, with their arrays joined. The last are filled up to the common size.
        problem: What they list their outcomes from, if they do.
    """

    rows: TransitionOperator
    problem: FiniteProblem | None
    n_states: int = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    def expect(self, U: Values) -> Table:
        return self._trimmed(self._each(lambda operator, U: operator.expect(U), U))

    def map_rows(self, function: RowFunction, U: Values) -> Table:
        # What the function captures is on the mesh too, so it is passed in.
        mapped = self._each(lambda operator, shared: operator.map_rows(*shared), (function, U))
        return self._trimmed(mapped)

    def follow(self, actions: Actions) -> TransitionOperator:
        actions = _filled(actions, self.mesh)
        rows = self._each(
            lambda operator, _, own: operator.follow(own).split_problem()[0], None, actions
        )
        return dataclasses.replace(self, rows=rows)

    @property
    def stored_outcomes(self) -> int:
        return self.rows.stored_outcomes

    def audit(self, needed: Scalar, n_states: int, checked: Any) -> tuple[Table, Array | int]:
        def audit(operator: TransitionOperator, needed: Scalar) -> tuple[Table, Array]:
            miss, terms = operator.audit(needed, n_states, False)
            return miss, jnp.full(1, terms)

        miss, terms = self._each(audit, needed)
        return self._trimmed(miss), terms.max()

    def _each(self, function: Callable[..., PyTree], shared: PyTree, *parts: Array) -> PyTree:
        def local(
            shared: tuple[Any, PyTree], operator: TransitionOperator, *parts: Array
        ) -> PyTree:
            return function(operator.with_problem(shared[0]), shared[1], *parts)

        return on_each_device(local, self.mesh, (self.problem, shared), self.rows, *parts)

    def _trimmed(self, table: Table) -> Table:
        return by_states(table[: self.n_states], self.mesh)


def with_split_tables(problem: FiniteProblem, mesh: Mesh) -> FiniteProblem:
    """A sparse model with its tables filled up and sent out, so that no device gets them whole."""
    if not is_stored(problem):
        return problem
    if isinstance(problem, DiscreteMDP):
        raise ValueError(
            "mesh= shares out a sparse or table-free model, but this one is dense. "
            "Convert it with to_sparse, or solve it on one device."
        )

    def sent(table: Array) -> Array:
        if is_traced(table) or under_jit():
            return _filled(table, mesh)
        shape = len(table) + -len(table) % mesh.size, *table.shape[1:]
        if shape == table.shape and table.committed:
            return table if not table.is_fully_addressable else jax.device_put(table, split(mesh))
        host, states = np.asarray(table), np.arange(shape[0])

        def part(at: Any) -> np.ndarray:
            return host.take(states[at[0]], 0, mode="clip")

        return jax.make_array_from_callback(shape, split(mesh), part)

    return eqx.tree_at(_tables, problem, replace_fn=sent)


def with_joined_tables(problem: FiniteProblem) -> FiniteProblem:
    """A model from `with_split_tables` on the host, without the rows that filled it up."""
    if not is_stored(problem):
        return problem
    return eqx.tree_at(_tables, problem, replace_fn=lambda x: np.asarray(x)[: problem.n_states])


def from_split_tables(source: Callable[[SparseMDP], Rows], model: SparseMDP, mesh: Mesh) -> Rows:
    """`source` of each device's part of a model from `with_split_tables`."""

    def rows(model: SparseMDP, states: Int[Array, " n"], *tables: Array) -> Rows:
        own = *tables, take(model.terminal, states), _own_overflow(model, states)
        part = eqx.tree_at(
            lambda m: (*_tables(m), m.terminal, m.overflow), model, own, is_leaf=lambda x: x is None
        )
        return source(part)

    rest = eqx.tree_at(_tables, model, (None, None, None))
    return from_split_states(rows, rest, mesh, *_tables(model))


def from_split_states(
    source: Callable[..., Rows], problem: FiniteProblem, mesh: Mesh, *tables: Array
) -> Rows:
    """`source(problem, states, *tables)` on each device, for its own states."""
    n_states = problem.n_states
    filled = n_states + -n_states % mesh.size
    states = jnp.minimum(jnp.arange(filled, dtype=jnp.int32), n_states - 1)

    def rows(*parts: Any) -> Rows:
        operator, *rest = source(*parts)
        return operator.split_problem()[0], *rest  # pyright: ignore[reportReturnType]

    operator, *rest = on_each_device(rows, mesh, problem, states, *tables)
    listed_from = operator.with_problem(problem).split_problem()[1]
    operator = ShardedOperator(operator, listed_from, n_states, mesh)
    return operator, *jax.tree.map(operator._trimmed, rest)


def by_states(tree: PyTree, mesh: Mesh) -> PyTree:
    """Ask for these arrays to be split along their first axis, evenly or not."""
    return lax.with_sharding_constraint(tree, split(mesh))


def _tables(model: Any) -> tuple[Array, Array, Array]:
    return model.successors, model.probs, model.rewards


def _own_overflow(model: SparseMDP, states: Int[Array, " n"]) -> Overflow | None:
    """All of the overflow, with no weight on the rows of other devices."""
    if (more := model.overflow) is None:
        return None
    rows = more.rows - states[0] * model.n_actions
    own = jnp.clip(rows, 0, len(states) * model.n_actions - 1)
    return dataclasses.replace(more, rows=own, probs=jnp.where(own == rows, more.probs, 0))


def _filled(table: Array, mesh: Mesh) -> Array:
    """With rows of zeros, whose results are dropped, up to a multiple of the devices."""
    return jnp.pad(table, [(0, -len(table) % mesh.size)] + [(0, 0)] * (table.ndim - 1))

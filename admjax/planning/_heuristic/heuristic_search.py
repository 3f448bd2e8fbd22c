"""Heuristic search: lowering an upper bound along the paths of the greedy policy."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ..._numerics.control import run_if
from ..._numerics.random import sampling
from ..._numerics.ties import first_best
from ..._numerics.xla.batching import in_turn
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, refuse_large
from ...core._interfaces import choice_noise, draw
from ...core._iteration import Status
from ...core._simulation import StepsLeft
from .._planner.dynamics import Children, SearchDynamics, after, entry, repeated, with_entry
from .._planner.failures import Failure
from .._planner.planner import Plan, Planner, Root, greedy
from .._planner.state_index import Keys, StateIndex
from .._planner.values import Values, as_values, value_of

# A state's mark is one of these, or the number of the last check that queued it.
UNSEEN, SOLVED, SEEN = -2, -1, 0


class BoundPlanner(Planner):
    """A planner that keeps a table of values, which start at `upper_bound`."""

    _: dataclasses.KW_ONLY
    upper_bound: Values

    def _check_table(self, capacity: int, remedy: str) -> None:
        self._require_outcomes()
        self.upper_bound = as_values("upper_bound", self.upper_bound, self.model, ())
        dynamics = SearchDynamics(self.model)
        index = StateIndex(dynamics, capacity, self.model.horizon is not None)
        states = (index.size + self._levels) * dynamics.state_bytes
        size = index.size * (index.row_bytes + 12) + states
        refuse_large(f"A table of {min(capacity, index.size):,} states", size, remedy)


class HeuristicSearch(BoundPlanner):
    """Greedy simulations that back up an upper bound as they go (book, section 9.7).

    This is real-time dynamic programming. `U` starts as `upper_bound`, and each state visited gets
    `U(s) = max Q(s, .)`. If the bound holds, `U` never falls below `U*`, and it converges to `U*`
    on the states that the optimal policy reaches.

    Args:
        model: A problem with discrete actions and `outcomes(state, action)`.
        depth: The most steps in a simulation.
        upper_bound: A number, a table `U[s]` or a function `state -> value`.
        simulations: How many to run.

    Example:
        >>> import jax, admjax as adm
        >>> mdp = adm.problems.hex_world()
        >>> search = adm.planning.HeuristicSearch(mdp, depth=10, upper_bound=10, simulations=50)
        >>> int(search.plan(jax.random.key(0), 8).action)
        5
    """

    _: dataclasses.KW_ONLY
    simulations: int = eqx.field(static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.simulations = as_count("simulations", self.simulations)
        self._check_table(self.simulations * self._levels, "Lower simulations or depth.")

    def _search(self, root: Root) -> tuple[Plan, Status]:
        search = GreedySearch(self, root, self.simulations * self._levels)

        def run() -> Plan:
            def simulate(number: Array, table: Table) -> Table:
                return search.simulate(table, number)[0]

            return search.plan(lax.fori_loop(0, self.simulations, simulate, search.empty()))

        return in_turn(run), Status.start()


class Node(NamedTuple):
    state: PyTree
    left: StepsLeft


class Table(NamedTuple):
    keys: Keys
    U: Float[Array, " row"]
    marks: Int[Array, " row"]
    held: Int[Array, ""]
    # A failure ends the search, and the table then takes no more writes.
    status: Status


class GreedySearch:
    """One search, while it is traced.

    XLA copies a table unless each read of it comes before the next write. So whatever is read
    passes through a `run_if` that the write depends on.
    """

    def __init__(self, planner: BoundPlanner, root: Root, capacity: int) -> None:
        self.planner, self.root, self.dynamics = planner, root, SearchDynamics(planner.model)
        self.start = Node(root.state, root.left)
        levels = planner.model.horizon if root.left is not None else 1
        if self.dynamics.n_states is not None and levels is not None:
            capacity = min(capacity, self.dynamics.n_states * levels)
        self.capacity = capacity
        self.index = StateIndex(self.dynamics, capacity, root.left is not None)
        # Several loops use these, and `jit` traces them once for all.
        self.look, self.store = jit(self._look), jit(self._store)

    def empty(self) -> Table:
        size = self.index.size
        U, marks = jnp.zeros(size, self.dynamics.dtype), jnp.full(size, UNSEEN, jnp.int32)
        return Table(self.index.empty(), U, marks, jnp.int32(0), Status.start())

    def plan(self, table: Table, **details: Any) -> Plan:
        Q = self.look(table, self.start)[0]
        return greedy(jnp.where(table.status.code == Failure.NOT_FINITE, jnp.nan, Q), **details)

    def read(self, table: Table, node: Node) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """A state's value and mark."""
        U, mark = entry((table.U, table.marks), self.index.find(table.keys, *node))
        return jnp.where(mark == UNSEEN, self.bound(node.state), U), mark

    def bound(self, state: PyTree) -> Float[Array, ""]:
        return value_of("upper_bound", self.planner.upper_bound, state, self.dynamics.dtype, ())

    def simulate(self, table: Table, number: Array) -> tuple[Table, Node, Int[Array, ""]]:
        """The table after one simulation, the states that it visited, and how many."""
        levels = self.planner._levels
        declared = choice_noise(self.dynamics.n_outcomes, levels)
        noise = draw(declared, self.root.stream, number, self.dynamics.dtype)

        def goes_on(carry: Any) -> Array:
            table, _, level, node, ended = carry
            return ~ended & (level < levels) & (self.read(table, node)[1] != SOLVED)

        def step(carry: Any) -> Any:
            table, path, level, node, _ = carry
            Q, taken = self.look(table, node)
            drawn = sampling.pick(taken.probs, entry(noise, level))
            table, path = self.store(table, node, Q.max(), SEEN), with_entry(path, level, node)
            state, ended = entry((taken.states, taken.ended), drawn)
            ended |= table.status.failed
            return table, path, level + 1, Node(state, after(node.left)), ended

        path = repeated(self.start, levels)
        return lax.while_loop(goes_on, step, (table, path, jnp.int32(0), self.start, False))[:3]

    def _look(self, table: Table, node: Node) -> tuple[Float[Array, " a"], Children]:
        """A state's action values, and the outcomes of the best."""
        same = jax.tree.map(lambda a, b: (a == b).all(), node, self.start)
        is_root = jnp.stack(jax.tree.leaves(same)).all()
        allowed = jnp.where(is_root, self.root.allowed, self.dynamics.available(node.state))
        children = self.dynamics.children(node.state, allowed, node.left)

        def value(state: PyTree) -> Array:
            return self.read(table, Node(state, after(node.left)))[0]

        Q = self.dynamics.backup(children, jax.vmap(jax.vmap(value))(children.states))
        return Q, entry(children, first_best(Q))

    def _store(self, table: Table, node: Node, value: Array, mark: ArrayLike) -> Table:
        row = self.index.find(table.keys, *node)

        def counted(table: Table) -> Table:
            status = table.status.unless_decided(table.held >= self.capacity, Failure.MAX_STATES)
            return table._replace(held=table.held + 1, status=status)

        def written(table: Table) -> Table:
            U, marks = with_entry((table.U, table.marks), row, (value, mark))
            return table._replace(keys=self.index.take(table.keys, row, *node), U=U, marks=marks)

        status = table.status.unless_decided(jnp.isnan(value), Failure.NOT_FINITE)
        table = run_if(entry(table.marks, row) == UNSEEN, counted, table._replace(status=status))
        return run_if(table.status.running, written, table)

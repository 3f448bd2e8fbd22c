"""Searches that lower an upper bound along the paths of the greedy policy."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._numerics.arrays import to_device, unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.random import sampling
from ..._numerics.xla.batching import in_turn
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real
from ...core._interfaces import choice_noise, draw
from .._planner.dynamics import (
    Children,
    Dynamics,
    StepsLeft,
    after,
    entry,
    refuse_large,
    repeated,
    with_entry,
)
from .._planner.planner import Fault, Plan, Planner, Root, greedy
from .._planner.state_index import Keys, StateIndex
from .._planner.values import Values, as_values, exceeds, value_of

# A state's mark is one of these, or the number of the last check that queued it.
_UNSEEN, _SOLVED, _SEEN = -2, -1, 0
_DEFAULT_SHARE = 5e-4


class _BoundPlanner(Planner):
    _: dataclasses.KW_ONLY
    upper_bound: Values

    def _settle(self, capacity: int, remedy: str) -> None:
        self._require_outcomes()
        self.upper_bound = as_values("upper_bound", self.upper_bound, self.model, ())
        dynamics = Dynamics(self.model)
        index = StateIndex(dynamics, capacity, self.model.horizon is not None)
        size = (
            index.size * (index.row_bytes + 12) + (index.size + self._levels) * dynamics.state_bytes
        )
        refuse_large(f"A table of {min(capacity, index.size):,} states", size, remedy)


class HeuristicSearch(_BoundPlanner):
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
        self._settle(self.simulations * self._levels, "Lower simulations or depth.")

    def _search(self, root: Root) -> tuple[Plan, Fault]:
        search = _Search(self, root, self.simulations * self._levels)

        def run() -> Plan:
            def simulate(number: Array, table: _Table) -> _Table:
                return search.simulate(table, number)[0]

            return search.plan(lax.fori_loop(0, self.simulations, simulate, search.empty()))

        return in_turn(run), Fault.NONE


class LabeledHeuristicSearch(_BoundPlanner):
    """Heuristic search that runs until the state is solved (book, section 9.8).

    A state is solved once every state that the greedy policy reaches from it has a Bellman
    residual of at most `residual_tol`. If the bound holds, the plan's value then lies in
    `[U*, U* + residual_tol / (1 - gamma)]`. A bound that this shows to be too low is an error.
    So is a policy that, at `gamma=1`, circles for ever and never collects its value.

    Args:
        model: A problem with discrete actions and `outcomes(state, action)`.
        depth: The most steps in a simulation. The check of residuals goes as deep as it must.
        upper_bound: A number, a table `U[s]` or a function `state -> value`.
        residual_tol: The largest residual of a solved state. By default each state has its own,
            which keeps the error near a thousandth of the rewards that the policy meets.
        max_simulations: The most simulations to run.
        max_states: The most states to hold.
        throw: Whether to raise if a limit is reached first. If not, `converged` tells.

    Example:
        >>> import jax, admjax as adm
        >>> mdp = adm.problems.hex_world()
        >>> search = adm.planning.LabeledHeuristicSearch(mdp, depth=10, upper_bound=10)
        >>> round(float(search.plan(jax.random.key(0), 8).value), 1)
        7.0
    """

    _: dataclasses.KW_ONLY
    residual_tol: ArrayLike | None = None
    max_simulations: ArrayLike = 100_000
    max_states: int = eqx.field(static=True, default=2**16)
    throw: bool = eqx.field(static=True, default=True, converter=bool)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.residual_tol is not None:
            self.residual_tol = as_real("residual_tol", self.residual_tol, above=0)
        self.max_simulations = to_device(
            as_count("max_simulations", self.max_simulations), np.int32
        )
        self.max_states = as_count("max_states", self.max_states)
        self._settle(self.max_states, "Lower max_states.")

    def _search(self, root: Root) -> tuple[Plan, Any]:
        return in_turn(_Labeling(self, root).run)


class _Node(NamedTuple):
    state: PyTree
    left: StepsLeft


class _Table(NamedTuple):
    keys: Keys
    U: Float[Array, " row"]
    marks: Int[Array, " row"]
    held: Int[Array, ""]
    # Set once a state finds no room, a backup gives NaN, or the policy is trapped in a cycle. Each
    # ends the search.
    full: Bool[Array, ""]
    broken: Bool[Array, ""]
    trapped: Bool[Array, ""]

    @property
    def stopped(self) -> Bool[Array, ""]:
        return self.full | self.broken | self.trapped


class _Search:
    """One search, while it is traced.

    XLA copies a table unless each read of it comes before the next write. So whatever is read
    passes through a `run_if` that the write depends on.
    """

    def __init__(self, planner: _BoundPlanner, root: Root, capacity: int) -> None:
        self.planner, self.root, self.dynamics = planner, root, Dynamics(planner.model)
        self.start = _Node(root.state, root.left)
        levels = self.planner.model.horizon if root.left is not None else 1
        if self.dynamics.n_states is not None and levels is not None:
            capacity = min(capacity, self.dynamics.n_states * levels)
        self.capacity = capacity
        self.index = StateIndex(self.dynamics, capacity, root.left is not None)
        # Several loops use these, and `jit` traces them once for all.
        self.look, self.store = jit(self._look), jit(self._store)

    def empty(self) -> _Table:
        size, no = self.index.size, jnp.bool_(False)
        U, marks = jnp.zeros(size, self.dynamics.dtype), jnp.full(size, _UNSEEN, jnp.int32)
        return _Table(self.index.empty(), U, marks, jnp.int32(0), no, no, no)

    def plan(self, table: _Table, **details: Any) -> Plan:
        return greedy(jnp.where(table.broken, jnp.nan, self.look(table, self.start)[0]), **details)

    def read(self, table: _Table, node: _Node) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """A state's value and mark."""
        U, mark = entry((table.U, table.marks), self.index.find(table.keys, *node))
        bound = value_of("upper_bound", self.planner.upper_bound, node.state, U.dtype, ())
        return jnp.where(mark == _UNSEEN, bound, U), mark

    def simulate(self, table: _Table, number: Array) -> tuple[_Table, _Node, Int[Array, ""]]:
        """The table after one simulation, the states that it visited, and how many."""
        levels = self.planner._levels
        declared = choice_noise(self.dynamics.n_outcomes, levels)
        noise = draw(declared, self.root.stream, number, self.dynamics.dtype)

        def goes_on(carry: Any) -> Array:
            table, _, level, node, ended = carry
            return ~ended & (level < levels) & (self.read(table, node)[1] != _SOLVED)

        def step(carry: Any) -> Any:
            table, path, level, node, _ = carry
            Q, taken = self.look(table, node)
            drawn = sampling.pick(taken.probs, entry(noise, level))
            table, path = self.store(table, node, Q.max(), _SEEN), with_entry(path, level, node)
            state, ended = entry((taken.states, taken.ended), drawn)
            return table, path, level + 1, _Node(state, after(node.left)), ended | table.stopped

        path = repeated(self.start, levels)
        return lax.while_loop(goes_on, step, (table, path, jnp.int32(0), self.start, False))[:3]

    def _look(self, table: _Table, node: _Node) -> tuple[Float[Array, " a"], Children]:
        """A state's action values, and the outcomes of the best."""
        same = jax.tree.map(lambda a, b: (a == b).all(), node, self.start)
        is_root = jnp.stack(jax.tree.leaves(same)).all()
        allowed = jnp.where(is_root, self.root.allowed, self.dynamics.available(node.state))
        children = self.dynamics.children(node.state, allowed, node.left)

        def value(state: PyTree) -> Array:
            return self.read(table, _Node(state, after(node.left)))[0]

        Q = self.dynamics.backup(children, jax.vmap(jax.vmap(value))(children.states))
        return Q, entry(children, greedy(Q).action)

    def _store(self, table: _Table, node: _Node, value: Array, mark: ArrayLike) -> _Table:
        row = self.index.find(table.keys, *node)

        def counted(table: _Table) -> _Table:
            return table._replace(held=table.held + 1, full=table.held >= self.capacity)

        def written(table: _Table) -> _Table:
            U, marks = with_entry((table.U, table.marks), row, (value, mark))
            return table._replace(keys=self.index.take(table.keys, row, *node), U=U, marks=marks)

        table = run_if(entry(table.marks, row) == _UNSEEN, counted, table)
        table = table._replace(broken=table.broken | jnp.isnan(value))
        return run_if(~table.stopped, written, table)


class _Queue(NamedTuple):
    """The states that one check has reached. Its `number` is their mark."""

    nodes: _Node
    length: Int[Array, ""]
    number: Int[Array, ""]


class _Labeling(_Search):
    """A search that also marks states as solved."""

    def __init__(self, planner: LabeledHeuristicSearch, root: Root) -> None:
        super().__init__(planner, root, planner.max_states)
        self.options = planner

    def run(self) -> tuple[Plan, Any]:
        over = self.dynamics.is_terminal(self.root.state)

        def is_solved(table: _Table) -> Array:
            return over | (self.read(table, self.start)[1] == _SOLVED) & ~table.full

        def goes_on(carry: tuple[_Table, _Queue, Array]) -> Array:
            table, _, number = carry
            stopped = table.stopped | (number >= self.options.max_simulations)
            return ~is_solved(table) & ~stopped

        def simulate_and_label(carry: tuple[_Table, _Queue, Array]) -> Any:
            table, queue, number = carry
            table, path, length = self.simulate(table, number)

            def label(carry: Any) -> Any:
                table, queue, level, _ = carry
                table, queue, solved = self._check(table, queue, entry(path, level))
                return table, queue, level - 1, solved

            table, queue, *_ = lax.while_loop(
                lambda carry: carry[3] & (carry[2] >= 0), label, (table, queue, length - 1, True)
            )
            return table, queue, number + 1

        # The spare place takes what is written for a state that finds no room.
        queue = _Queue(repeated(self.start, self.capacity + 1), jnp.int32(0), jnp.int32(_SEEN))
        first = self.empty(), queue, jnp.int32(0)
        table, _, simulations = lax.while_loop(goes_on, simulate_and_label, first)
        converged = is_solved(table)
        failed = self.options.throw & ~converged & ~table.broken
        limit = jnp.where(table.full, Fault.MAX_STATES, Fault.MAX_SIMULATIONS)
        limit = jnp.where(table.trapped, Fault.ENDLESS, limit)
        plan = self.plan(table, simulations=simulations, converged=converged)
        refuted = converged & self._refutes_bound(table, plan.value)
        return plan, jnp.where(failed, limit, jnp.where(refuted, Fault.BAD_BOUND, Fault.NONE))

    def _tolerance(self, node: _Node, taken: Children, value: Array) -> ArrayLike:
        """The residual that a solved state may have.

        Along a path, the defaults add up to a share of the rewards and of the mean value.
        """
        if self.options.residual_tol is not None:
            return self.options.residual_tol
        u, gamma = unit_roundoff(value.dtype), self.dynamics.gamma
        paid = self.dynamics.size(taken, jnp.zeros_like(taken.probs))
        bound = value_of("upper_bound", self.planner.upper_bound, node.state, value.dtype, ())
        value, bound = (jnp.where(jnp.isfinite(x), abs(x), 0) for x in (value, bound))
        # A value that falls towards 0 is never close on its own scale.
        return _DEFAULT_SHARE * (paid + (1 - gamma) * value + u**2 * bound)

    def _refutes_bound(self, table: _Table, value: Array) -> Bool[Array, ""]:
        """Whether a solved root is worth more than its bound. Its policy earns nearly `value`."""
        steps = 1 / (1 - self.dynamics.gamma)
        steps = steps if self.root.left is None else jnp.minimum(steps, self.root.left)
        bound = value_of("upper_bound", self.planner.upper_bound, self.root.state, value.dtype, ())
        taken = self.look(table, self.start)[1]
        size = self.dynamics.size(taken, jnp.full_like(taken.probs, value))
        return exceeds(value - self._tolerance(self.start, taken, value) * steps, bound, size)

    def _check(self, table: _Table, queue: _Queue, start: _Node) -> tuple[_Table, _Queue, Array]:
        """Mark all that the greedy policy reaches as solved or, if they are not, back them up."""

        def push(table: _Table, queue: _Queue, node: _Node) -> tuple[_Table, _Queue]:
            value, mark = self.read(table, node)

            def queued(held: tuple[_Table, _Queue]) -> tuple[_Table, _Queue]:
                table, queue = self.store(held[0], node, value, held[1].number), held[1]
                nodes = with_entry(queue.nodes, queue.length, node)
                return table, _Queue(nodes, queue.length + ~table.stopped, queue.number)

            return run_if((mark != _SOLVED) & (mark != queue.number), queued, (table, queue))

        def expand(carry: Any) -> Any:
            table, queue, done, solved = carry
            node = entry(queue.nodes, done)
            Q, taken = self.look(table, node)
            value = self.read(table, node)[0]
            tol = self._tolerance(node, taken, value)
            settled = (abs(value - Q.max()) <= tol) | (value == Q.max())

            def push_next(carry: Any) -> Any:
                table, queue, waiting = carry
                child = _Node(entry(taken.states, waiting.argmax()), after(node.left))
                return *push(table, queue, child), jnp.where(waiting.cumsum() > 1, waiting, False)

            def push_all(held: Any) -> Any:
                first = *held[:2], (taken.probs > 0) & ~taken.ended
                table, queue, _ = lax.while_loop(lambda carry: carry[2].any(), push_next, first)
                return table, queue, ~table.stopped

            table, queue, passed = run_if(settled, push_all, (table, queue, jnp.bool_(False)))
            return table, queue, done + 1, solved & passed

        table, queue = push(table, _Queue(queue.nodes, jnp.int32(0), queue.number + 1), start)
        table, queue, _, solved = lax.while_loop(
            lambda carry: carry[2] < carry[1].length, expand, (table, queue, jnp.int32(0), True)
        )

        if start.left is None:
            endless = solved & (self.dynamics.gamma == 1)
            table = run_if(endless, lambda table: self._solved_from_the_end(table, queue), table)

        def close(done: Array, table: _Table) -> _Table:
            node = entry(queue.nodes, queue.length - 1 - done)
            value = jnp.where(solved, self.read(table, node)[0], self.look(table, node)[0].max())
            return self.store(table, node, value, jnp.where(solved, _SOLVED, _SEEN))

        return lax.fori_loop(jnp.int32(0), queue.length, close, table), queue, solved

    def _solved_from_the_end(self, table: _Table, queue: _Queue) -> _Table:
        """Mark the states whose policy leads to an end or to a solved state. Others are trapped.

        With no discount, a cycle that pays nothing has no residual whatever its value is.
        """

        def visit(done: Array, carry: tuple[_Table, Array]) -> tuple[_Table, Array]:
            table, left = carry
            node = entry(queue.nodes, queue.length - 1 - done)
            value, taken = self.read(table, node)[0], self.look(table, node)[1]
            marks = jax.vmap(lambda state: self.read(table, _Node(state, None))[1])(taken.states)
            leaves = ((taken.probs > 0) & (taken.ended | (marks == _SOLVED))).any()
            leaves |= (value == 0) | (value == -jnp.inf)
            return self.store(table, node, value, jnp.where(leaves, _SOLVED, _SEEN)), left - leaves

        def sweep(carry: tuple[_Table, Array, Array]) -> tuple[_Table, Array, Array]:
            table, left = lax.fori_loop(jnp.int32(0), queue.length, visit, (carry[0], queue.length))
            return table, left, carry[1]

        first = table, queue.length, queue.length + 1
        table, left, _ = lax.while_loop(lambda c: (c[1] > 0) & (c[1] < c[2]), sweep, first)
        return table._replace(trapped=table.trapped | (left > 0))

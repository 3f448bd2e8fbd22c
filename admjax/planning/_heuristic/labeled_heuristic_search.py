"""Labeled heuristic search: heuristic search that marks the states it has solved."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from ..._numerics.arrays import to_device, unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.xla.batching import in_turn
from ...core._errors import as_count, as_real
from ...core._iteration import OUT_OF_ITERATIONS, Status
from .._planner.dynamics import Children, after, entry, finite_size, repeated, with_entry
from .._planner.failures import Failure
from .._planner.planner import Plan, Root
from .._planner.values import exceeds
from .heuristic_search import SEEN, SOLVED, BoundPlanner, GreedySearch, Node, Table

_DEFAULT_SHARE = 5e-4


class LabeledHeuristicSearch(BoundPlanner):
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
        most = as_count("max_simulations", self.max_simulations)
        self.max_simulations = to_device(most, np.int32)
        self.max_states = as_count("max_states", self.max_states)
        self._check_table(self.max_states, "Lower max_states.")

    def _search(self, root: Root) -> tuple[Plan, Status]:
        return in_turn(_LabeledSearch(self, root, self.max_states).run)


class _Queue(NamedTuple):
    """The states that one check has reached. Its `number` is their mark."""

    nodes: Node
    length: Int[Array, ""]
    number: Int[Array, ""]


class _LabeledSearch(GreedySearch):
    """A search that also marks states as solved."""

    planner: LabeledHeuristicSearch

    def run(self) -> tuple[Plan, Status]:
        over = self.dynamics.is_terminal(self.root.state)

        def is_solved(table: Table) -> Array:
            return over | (self.read(table, self.start)[1] == SOLVED) & table.status.running

        def goes_on(carry: tuple[Table, _Queue, Array]) -> Array:
            table, _, number = carry
            stopped = table.status.failed | (number >= self.planner.max_simulations)
            return ~is_solved(table) & ~stopped

        def simulate_and_label(carry: tuple[Table, _Queue, Array]) -> Any:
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
        queue = _Queue(repeated(self.start, self.capacity + 1), jnp.int32(0), jnp.int32(SEEN))
        first = self.empty(), queue, jnp.int32(0)
        table, _, simulations = lax.while_loop(goes_on, simulate_and_label, first)
        converged = is_solved(table)
        plan = self.plan(table, simulations=simulations, converged=converged)
        status = table.status if self.planner.throw else Status.start()
        status = status.unless_decided(self.planner.throw & ~converged, OUT_OF_ITERATIONS)
        refuted = converged & self._refutes_bound(table, plan.value)
        return plan, status.unless_decided(refuted, Failure.BAD_BOUND)

    def _tolerance(self, node: Node, taken: Children, value: Array) -> ArrayLike:
        """The residual that a solved state may have.

        Along a path, the defaults add up to a share of the rewards and of the mean value.
        """
        if self.planner.residual_tol is not None:
            return self.planner.residual_tol
        u, gamma = unit_roundoff(value.dtype), self.dynamics.gamma
        paid = self.dynamics.size(taken, jnp.zeros_like(taken.probs))
        value, bound = finite_size(value), finite_size(self.bound(node.state))
        # A value that falls towards 0 is never close on its own scale.
        return _DEFAULT_SHARE * (paid + (1 - gamma) * value + u**2 * bound)

    def _refutes_bound(self, table: Table, value: Array) -> Bool[Array, ""]:
        """Whether a solved root is worth more than its bound. Its policy earns nearly `value`."""
        steps = 1 / (1 - self.dynamics.gamma)
        steps = steps if self.root.left is None else jnp.minimum(steps, self.root.left)
        bound, taken = self.bound(self.root.state), self.look(table, self.start)[1]
        size = self.dynamics.size(taken, jnp.full_like(taken.probs, value))
        return exceeds(value - self._tolerance(self.start, taken, value) * steps, bound, size)

    def _check(self, table: Table, queue: _Queue, start: Node) -> tuple[Table, _Queue, Array]:
        """Mark all that the greedy policy reaches as solved or, if they are not, back them up."""

        def push(table: Table, queue: _Queue, node: Node) -> tuple[Table, _Queue]:
            value, mark = self.read(table, node)

            def queued(held: tuple[Table, _Queue]) -> tuple[Table, _Queue]:
                table, queue = self.store(held[0], node, value, held[1].number), held[1]
                nodes = with_entry(queue.nodes, queue.length, node)
                return table, _Queue(nodes, queue.length + table.status.running, queue.number)

            return run_if((mark != SOLVED) & (mark != queue.number), queued, (table, queue))

        def expand(carry: Any) -> Any:
            table, queue, done, solved = carry
            node = entry(queue.nodes, done)
            Q, taken = self.look(table, node)
            value = self.read(table, node)[0]
            tol = self._tolerance(node, taken, value)
            settled = (abs(value - Q.max()) <= tol) | (value == Q.max())

            def push_next(carry: Any) -> Any:
                table, queue, waiting = carry
                child = Node(entry(taken.states, waiting.argmax()), after(node.left))
                return *push(table, queue, child), jnp.where(waiting.cumsum() > 1, waiting, False)

            def push_all(held: Any) -> Any:
                first = *held[:2], (taken.probs > 0) & ~taken.ended
                table, queue, _ = lax.while_loop(lambda carry: carry[2].any(), push_next, first)
                return table, queue, table.status.running

            table, queue, passed = run_if(settled, push_all, (table, queue, jnp.bool_(False)))
            return table, queue, done + 1, solved & passed

        table, queue = push(table, _Queue(queue.nodes, jnp.int32(0), queue.number + 1), start)
        table, queue, _, solved = lax.while_loop(
            lambda carry: carry[2] < carry[1].length, expand, (table, queue, jnp.int32(0), True)
        )

        if start.left is None:
            endless = solved & (self.dynamics.gamma == 1)
            table = run_if(endless, lambda table: self._solved_from_the_end(table, queue), table)

        def close(done: Array, table: Table) -> Table:
            node = entry(queue.nodes, queue.length - 1 - done)
            value = jnp.where(solved, self.read(table, node)[0], self.look(table, node)[0].max())
            return self.store(table, node, value, jnp.where(solved, SOLVED, SEEN))

        return lax.fori_loop(jnp.int32(0), queue.length, close, table), queue, solved

    def _solved_from_the_end(self, table: Table, queue: _Queue) -> Table:
        """Mark the states whose policy leads to an end or to a solved state. Others are trapped.

        With no discount, a cycle that pays nothing has no residual whatever its value is.
        """

        def visit(done: Array, carry: tuple[Table, Array]) -> tuple[Table, Array]:
            table, left = carry
            node = entry(queue.nodes, queue.length - 1 - done)
            value, taken = self.read(table, node)[0], self.look(table, node)[1]
            marks = jax.vmap(lambda state: self.read(table, Node(state, None))[1])(taken.states)
            leaves = ((taken.probs > 0) & (taken.ended | (marks == SOLVED))).any()
            leaves |= (value == 0) | (value == -jnp.inf)
            return self.store(table, node, value, jnp.where(leaves, SOLVED, SEEN)), left - leaves

        def sweep(carry: tuple[Table, Array, Array]) -> tuple[Table, Array, Array]:
            table, left = lax.fori_loop(jnp.int32(0), queue.length, visit, (carry[0], queue.length))
            return table, left, carry[1]

        first = table, queue.length, queue.length + 1
        table, left, _ = lax.while_loop(lambda c: (c[1] > 0) & (c[1] < c[2]), sweep, first)
        return table._replace(status=table.status.unless_decided(left > 0, Failure.ENDLESS))

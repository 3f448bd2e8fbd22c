"""Running a plan over many cases: in NumPy for concrete input, and compiled for traced."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.xla.batching import in_any_member
from ..._numerics.xla.programs import jit
from ...core._errors import raise_if
from ...core._iteration import CONVERGED, OUT_OF_ITERATIONS, RUNNING, Budget, Stats, Status, iterate
from ...models._labels import GAP
from ...models._network import Structure
from .._cases import Cases
from .arithmetic import Plain, Wide, namespace
from .inputs import Values, inputs
from .plan import ONE, Plan, Scope, TooLarge, plan_for
from .product_list import listing_of, run_listed
from .rolled_loop import is_repetitive, run_rolled

Tree = TypeVar("Tree")

# Entries in the largest product of one batch of cases. NumPy's should stay in the cache. All of a
# batch's slots together may have 16 times as many.
_HOST_BATCH, _DEVICE_BATCH = 2**21, 2**24
_MANY_CASES = 256


def planned(
    structure: Structure, want: Any, query: Scope, cases: Cases, order: Scope | None = None
) -> Plan:
    """The plan for these cases."""
    traced = is_traced(cases.values)
    many = traced or cases.values.shape[1] >= _MANY_CASES
    try:
        return plan_for(structure, want, query, *cases.split(), many, order)
    except TooLarge:
        if not traced:
            raise
    # Traced evidence may have gaps, so its variables stay as axes. Without them the query may fit.
    plan = plan_for(structure, want, query, cases.observed, (), many, order)
    raise_if((cases.values == GAP).any(), lambda: "With gaps, this query needs too large a factor.")
    return plan


def execute(function: Callable[..., Tree], plan: Plan, tables: Sequence[Any], *rest: Any) -> Tree:
    """`function(plan, tables, *rest)`, in float64 NumPy unless something is traced."""
    used = {v: tables[v] for v in plan.tables}
    if is_traced(used, rest):
        return _compiled(function, plan, used, *rest)
    used = {v: np.asarray(table, np.float64) for v, table in used.items()}
    with np.errstate(divide="ignore", under="ignore"):
        return function(plan, used, *jax.tree.map(np.asarray, rest))


def unguarded_if_safe(plan: Plan, cases: Cases, tables: Sequence[Any]) -> Plan:
    """The plan with no guard against underflow if it provably needs none, to compile faster."""
    if not is_traced(cases.values, tables) or is_traced(tables := stop_gradients(tables)):
        return plan
    if not is_traced(cases.values):
        # A derivative outside `jit` leaves the numbers in view, so NumPy can try them first.
        logs = execute(batched_posteriors, plan, tables, cases.values)[1]
        return plan._replace(may_underflow=bool((logs < _floor(tables[0].dtype)).any()))
    # Evidence that is possible is at least as likely as one assignment that agrees with it.
    parts = [np.asarray(tables[v]) for v in plan.observed]
    if not all(each.all() for each in parts):
        parts = [np.asarray(tables[v]) for v in plan.tables]
    least = sum(math.log(each[each > 0].min()) for each in parts)
    return plan._replace(may_underflow=least < _floor(tables[0].dtype))


def _floor(dtype: Any) -> float:
    """The log probability of evidence below which plain arithmetic is not trusted."""
    return 0.7 * math.log(np.finfo(dtype).tiny)


@functools.partial(jit, static_argnums=(0, 1))
def _compiled(function: Callable[..., Tree], *arguments: Any) -> Tree:
    return function(*arguments)


def in_batches(
    function: Callable[..., Tree], plan: Plan, values: Values, weights: Any = None
) -> Tree:
    """`function(values)` on a few cases at a time, with the results joined along their last axis.

    With weights, it is the sum of `function(values, weights)`.
    """
    xp, count = namespace(values), values.shape[1]
    room = _HOST_BATCH if xp is np else _DEVICE_BATCH
    size = max(min(room // plan.width, 16 * room // plan.volume), 1)
    arguments = (values,) if weights is None else (values, weights)
    if count <= size:
        return function(*arguments)
    if xp is np:
        starts = range(0, count, size)
        parts = (function(*(each[..., at : at + size] for each in arguments)) for at in starts)
        if weights is None:
            return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *parts)
        return functools.reduce(functools.partial(jax.tree.map, np.add), parts)

    def batched(array: Array, mode: str) -> Array:
        array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -count % size)], mode)
        return jnp.moveaxis(array.reshape(*array.shape[:-1], -(-count // size), size), -2, 0)

    batches = tuple(map(batched, arguments, ("edge", "constant")))
    parts = lax.map(jax.checkpoint(lambda batch: function(*batch)), batches)
    if weights is not None:
        return jax.tree.map(lambda leaf: leaf.sum(0), parts)
    return jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)[..., :count], parts
    )


def run(plan: Plan, slots: list[Any], contract: Callable[..., Any]) -> list[Any]:
    """The outputs of a plan. Each slot is freed after its last use."""
    last = {operand: at for at, operands in enumerate(plan.steps) for operand in operands}
    last |= dict.fromkeys((ONE, *plan.outputs))
    for at, (left, right) in enumerate(plan.steps):
        scopes = plan.scopes[left], plan.scopes[right], plan.scopes[len(slots)]
        slots.append(contract(slots[left], slots[right], scopes))
        for operand in left, right:
            if last[operand] == at:
                slots[operand] = None
    return [slots[slot] for slot in plan.outputs]


def posteriors(
    plan: Plan, tables: dict[int, Any], values: Values
) -> tuple[list[Float[Any, "... cases"]], Float[Any, " cases"]]:
    """Each output as a distribution, and the log probability of the evidence.

    Every number on the way is a probability, so underflow changes the answer by less than the
    smallest float for each. That matters only if the evidence is about as unlikely, and only then
    does the wide arithmetic run.
    """

    def by(arithmetic: Any, tables: dict[int, Any]) -> tuple[list[Any], Any]:
        compiled = namespace(values) is jnp
        if compiled and is_repetitive(plan):
            return _normalized(arithmetic, [run_rolled(plan, tables, values, arithmetic)])
        if compiled and arithmetic is Wide and values.size and (listing := listing_of(plan)):
            listed = functools.partial(run_listed, listing, plan, tables)
            heavier = plan._replace(width=listing.factors.size, volume=1)
            return in_batches(lambda values: _normalized(Wide, listed(values)), heavier, values)
        slots = list(map(arithmetic.lift, inputs(plan, tables, values)))
        return _normalized(arithmetic, run(plan, slots, arithmetic.contract))

    if not (plan.observed and plan.may_underflow):
        return by(Plain, tables)
    floor = _floor(tables[plan.observed[0]].dtype)
    if -sum(map(math.log, plan.structure.shape(plan.observed))) < 2 * floor:
        return by(Wide, tables)
    plain = by(Plain, tables)
    doubtful = (plain[1] < floor).any()
    if namespace(values) is np:
        return by(Wide, tables) if doubtful else plain
    wide = jax.checkpoint(functools.partial(by, Wide))
    return lax.cond(in_any_member(doubtful), wide, lambda _: plain, tables)


def _normalized(arithmetic: Any, outputs: list[Any]) -> tuple[list[Any], Any]:
    results = list(map(arithmetic.normalized, outputs))
    return [shares for shares, _ in results], results[0][1]


def batched_posteriors(plan: Plan, tables: dict[int, Any], values: Values) -> Any:
    """`posteriors` for any number of cases."""
    return in_batches(functools.partial(posteriors, plan, tables), plan, values)


def iterate_eagerly(
    step: Callable[[Tree], tuple[Tree, Any]],
    state: Tree,
    budget: Budget,
    code: Any = RUNNING,
    row: Callable[[Tree], Any] = lambda _: 0,
) -> tuple[Tree, Status, Stats]:
    """`iterate` until `step` says that it has converged. Concrete input stays in NumPy."""

    def traced_step(state: Tree, status: Status, _: Array) -> tuple[Tree, Status]:
        state, converged = step(state)
        return state, status.unless_decided(converged, CONVERGED)

    if is_traced(state):
        return iterate(traced_step, state, budget, status=Status(jnp.int32(code), {}), row=row)
    rows = [row(state)]
    while code == RUNNING:
        state, converged = step(state)
        spent = len(rows) == budget.max_iterations
        code = CONVERGED if converged else OUT_OF_ITERATIONS if spent else RUNNING
        rows.append(row(state))
    trace = np.take(rows, range(1, budget.trace + 1), mode="clip") if budget.trace else None
    return state, Status(np.int32(code), {}), Stats(np.int32(len(rows) - 1), trace)  # pyright: ignore[reportArgumentType]

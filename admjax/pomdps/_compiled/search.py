"""The method of `admjax.solve` for a `DiscretePOMDP` under `jit` or `vmap`."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from ..._numerics.arrays import is_traced, stop_gradients, unit_roundoff
from ..._numerics.control import select
from ..._numerics.implicit import nan_unless
from ..._numerics.xla.batching import in_turn
from ..._numerics.xla.programs import filter_jit
from ...core._errors import as_count, raise_if
from ...core._iteration import (
    CONVERGED,
    FIRST_FAILURE,
    OUT_OF_ITERATIONS,
    Budget,
    Status,
    iterate,
)
from ...models import DiscretePOMDP
from .._controllers.slopes import with_slopes
from .._policies.belief_policies import INVALID_MODEL, require_pomdp
from .._policies.plans import END, ConditionalPlan, PolicyGraph
from .._policies.solution import Solution
from .._policies.vector_controller import AlphaVectorController
from .endless import Endless
from .goals import Goals
from .growth import grown
from .horizon import Horizon
from .tables import BLOCK, Beliefs, Found, Scalar, Tables

# It is over once so many rounds in a row have stored no belief and closed under 1% of the gap.
_PATIENCE = 4
_MOST_STATES, _MOST_NUMBERS = 64, 2**26

_BAD_MODEL, _BAD_TOL, _UNDISCOUNTED, _FULL, _STALLED = range(FIRST_FAILURE, FIRST_FAILURE + 5)
_NEEDS_DISCOUNT = "A POMDP needs gamma < 1 or horizon=."
_USE_HOST = "solve one model at a time outside jit and vmap, where grad still works"


class _Search(NamedTuple):
    """`best` has the tightest bounds of any round, and the policy that earns its lower one."""

    beliefs: Beliefs
    criterion: Endless | Horizon
    best: Found
    seen: Scalar  # the first upper bound, whose mixtures of corners reveal the state
    grain: Scalar  # differences in value that are well below this do not matter
    idle: Int[Array, ""]


def compiled_search(
    pomdp: DiscretePOMDP,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_beliefs: int | None = None,
    max_iterations: ArrayLike | None = None,
    max_seconds: ArrayLike | None = None,
    progress: bool = False,
    throw: bool = True,
) -> Solution:
    """Bound the optimum of a small model on the device, as `admjax.solve` does when traced.

    It stores up to `max_beliefs` beliefs. The lower bound is the value of a controller with a node
    for each. The upper bound solves `U(b) = max_a [b R[:, a] + gamma sum_o P(o | b, a) U(b')]`,
    where `U(b')` is the least that a mixture of stored beliefs gives. The optimum lies in
    `[value, value + error_bound]`, rounding included.

    The policy is an `AlphaVectorController` or, with a horizon, a `ConditionalPlan`. `value` and
    `alphas` have the derivatives of that policy's exact values.

    Args:
        pomdp: The model, of at most 64 states.
        horizon: The number of steps; by default the model's own, or unlimited.
        tol: The `error_bound` to reach. By default it aims for 1e-4 of the value, and settles for
            1% if the beliefs run out or rounding leaves more. Both are less where choices change
            only a small part of the value.
        max_beliefs: The room for beliefs, which is rounded up to a multiple of 8. By default it is
            64 for two states, 128 for three and 256 for more.
        max_iterations: A cap on rounds.
        max_seconds: A cap on running time. With it, falling short of `tol` is no error.
        progress: Whether to show a bar.
        throw: Whether a model that is not valid, or falling short of `tol`, raises a
            `RuntimeError`. If not, `.converged` tells, and a model that is not valid gives NaN.

    Example:
        >>> import jax, admjax as adm
        >>> value = lambda accuracy: compiled_search(adm.problems.tiger(accuracy)).value
        >>> [round(float(x), 1) for x in jax.jit(jax.value_and_grad(value))(0.82)]
        [12.1, 149.1]
    """
    require_pomdp(pomdp)
    if np.ndim(pomdp.gamma):
        raise ValueError("This takes one POMDP. Solve a stack of them with vmap or batch.")
    horizon = pomdp.horizon if horizon is None else as_count("horizon", horizon)
    if horizon is None and not is_traced(pomdp.gamma) and np.asarray(pomdp.gamma) == 1:
        raise ValueError(_NEEDS_DISCOUNT)
    slots = _slots(pomdp, horizon, max_beliefs)
    caps: dict[str, Any] = {"max_iterations": max_iterations, "max_seconds": max_seconds}
    budget = Budget.of(tol=tol, progress=progress, dtype=pomdp.gamma.dtype, **caps)
    return _solve(pomdp, budget, horizon, slots, bool(throw))


def _slots(pomdp: DiscretePOMDP, horizon: int | None, max_beliefs: int | None) -> int:
    """The room for beliefs, in a model that is not too large."""
    n_states, branches = pomdp.n_states, pomdp.n_actions * pomdp.n_observations
    if n_states > _MOST_STATES:
        raise ValueError(
            f"The compiled search takes at most {_MOST_STATES} states, not {n_states}. For a "
            f"larger POMDP, {_USE_HOST}. Inside them, pomdps.point_based_value_iteration gives a "
            "lower bound."
        )
    slots = 2 ** (4 + min(max(n_states, 2), 4)) if max_beliefs is None else max_beliefs
    if (slots := as_count("max_beliefs", slots)) <= n_states:
        raise ValueError(f"max_beliefs must exceed the {n_states} states, not be {slots}.")
    slots += -slots % BLOCK
    each = 2 * n_states * max(branches, (horizon or 0) * pomdp.n_observations)
    if (numbers := slots * max(each, slots, BLOCK * branches)) > _MOST_NUMBERS:
        steps = f" and {horizon} steps" if horizon else ""
        raise ValueError(
            f"With {slots} beliefs{steps}, the compiled search would need a table of {numbers:.1e} "
            f"numbers, past its limit of {_MOST_NUMBERS:.1e}. Lower max_beliefs, or {_USE_HOST}."
        )
    return slots


@filter_jit
def _solve(
    pomdp: DiscretePOMDP, budget: Budget, horizon: int | None, slots: int, throw: bool
) -> Solution:
    model, budget = stop_gradients((pomdp, budget))
    best, status, rounds = in_turn(lambda: _search(model, budget, horizon, slots))
    found = jnp.isfinite(best.gap)
    if throw:
        excused = found & (budget.max_seconds is not None)
        raise_if(status.failed & ~excused, _describe, status, best.lower, best.upper, best.rounding)

    values = nan_unless(found, (best.lower, best.alphas))
    graph, nodes = PolicyGraph(best.actions, best.successors), jnp.arange(slots)
    value, alphas = with_slopes(pomdp, values, graph, nodes, horizon, found)
    if horizon is None:
        actions = best.actions
        policy = AlphaVectorController(pomdp, alphas, actions, best.successors)
    else:
        actions, policy = best.actions[0], _plan(best.actions, best.successors)
    bound = jnp.where(found, best.gap * (1 + 4 * unit_roundoff(value.dtype)), jnp.inf)
    return Solution(value, bound, policy, alphas, actions, rounds, status.converged)


def _search(
    pomdp: DiscretePOMDP, budget: Budget, horizon: int | None, slots: int
) -> tuple[Found, Status, Int[Array, ""]]:
    """The best bounds, how the search ended, and its number of rounds."""
    tables = Tables.of(pomdp)
    beliefs = Beliefs.first(tables.model.start, slots)
    criterion = Endless.first(tables, beliefs) if horizon is None else Horizon(horizon)
    goals = Goals.of(tables, criterion.span(tables), budget.tol)

    def step(old: _Search, status: Status, number: Array) -> tuple[_Search, Status]:
        ahead = tables.successors(old.beliefs.rows)
        criterion, new = old.criterion.round(tables, old.beliefs, ahead, old.grain, number == 1)
        best = select(new.lower > old.best.lower, new, old.best)
        best = best._replace(
            upper=jnp.fmin(new.upper, old.best.upper), rounding=new.rounding, reward=new.reward
        )
        seen = jnp.where(number == 1, best.upper, old.seen)
        aim, _, grain = goals.gaps(best, seen)
        beliefs, sources = grown(old.beliefs, ahead, new.losses, 0.01 * grain)
        gained = (beliefs.size > old.beliefs.size) | (best.gap < 0.99 * old.best.gap)
        idle = jnp.where(gained, 0, old.idle + 1)
        end = jnp.where(beliefs.size < slots, _STALLED, _FULL)
        status = status.unless_decided(best.gap <= aim, CONVERGED)
        status = status.unless_decided(idle >= _PATIENCE, end)
        return _Search(beliefs, criterion.with_beliefs(sources), best, seen, grain, idle), status

    status = (
        Status.start()
        .unless_decided(~pomdp._is_valid(), _BAD_MODEL)
        .unless_decided((horizon is None) & (pomdp.gamma == 1), _UNDISCOUNTED)
        .unless_decided(budget.tol is not None and ~(budget.tol > 0), _BAD_TOL)
    )
    nothing = _nothing_found(tables, horizon, slots)
    first = _Search(beliefs, criterion, nothing, nothing.upper, nothing.rounding, jnp.int32(0))
    last, status, stats = iterate(step, first, budget.capped(2 * slots + 100), status=status)
    widest = goals.gaps(last.best, last.seen).close
    close = Status.start().unless_decided(last.best.gap <= widest, CONVERGED)
    return last.best, close.or_else(status), stats.iterations


def _nothing_found(tables: Tables, horizon: int | None, slots: int) -> Found:
    model, zero = tables.model, jnp.zeros_like(tables.share)
    nodes = (slots,) if horizon is None else (horizon, slots)
    return Found(
        zero - jnp.inf,
        zero + jnp.inf,
        jnp.zeros(nodes, jnp.int32),
        jnp.zeros((*nodes, model.n_observations), jnp.int32),
        jnp.zeros((slots, model.n_states), zero.dtype),
        zero,
        zero,
        jnp.zeros((slots, model.n_actions, model.n_observations), zero.dtype),
    )


def _plan(actions: Int[Array, "step n"], successors: Int[Array, "step n o"]) -> ConditionalPlan:
    """The nodes of all steps in one list."""
    steps, slots, n_observations = successors.shape
    firsts = slots * jnp.arange(1, steps + 1, dtype=jnp.int32)[:, None, None]
    links = (firsts + successors).at[-1].set(END).reshape(-1, n_observations)
    # The constructor takes only concrete tables, so a line of the same depth lends its form.
    line = ConditionalPlan(np.zeros(steps, int), np.append(np.arange(1, steps), END)[:, None])
    return eqx.tree_at(lambda plan: (plan.actions, plan.successors), line, (actions.ravel(), links))


def _describe(status: Status, lower: np.ndarray, upper: np.ndarray, rounding: np.ndarray) -> str:
    faults = {
        _BAD_MODEL: INVALID_MODEL,
        _BAD_TOL: "tol must be one positive number.",
        _UNDISCOUNTED: _NEEDS_DISCOUNT,
    }
    code, gap = int(status.code), float(upper) - float(lower)
    if code in faults:
        return faults[code]
    if not np.isfinite(gap):
        return f"The values do not fit in {lower.dtype}. Scale the rewards down, or use float64."
    if code == OUT_OF_ITERATIONS:
        remedy = "Raise max_iterations"
    elif gap <= 4 * rounding:
        remedy = f"Rounding in {lower.dtype} leaves that much. Use float64, loosen tol="
    elif code == _FULL:
        remedy = f"The room for beliefs is used up. Raise max_beliefs, loosen tol=, {_USE_HOST}"
    else:
        remedy = f"The compiled search gains no more. Loosen tol=, {_USE_HOST}"
    return (
        f"The optimum is between {lower:.7g} and {upper:.7g}, {gap:.2g} apart. {remedy}, or pass "
        "throw=False and read .converged."
    )

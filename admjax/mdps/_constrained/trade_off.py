"""Every best compromise between two rewards (Aneja and Nair, 1979).

The curve is made of straight pieces. Between two known points, the weights at which they tie
either find a policy beyond the line that joins them, or prove that there is none.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import is_traced, stop_gradients, to_device
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from ...core._errors import as_count, as_real
from ...core._pytrees import summary
from ...models._checks import Table, as_array
from .derivatives import flows_of, visits_and_totals
from .objectives import TOO_LONG, ByObjective, Corner, Objectives, Unsolvable
from .questions import endless_tables, paid_tables

# Totals that differ by at most this share of their sizes are equal.
_TIE = 1e-11


class TradeOff(eqx.Module):
    """The corners of the curve, from the best for the first reward to the best for the second.

    A point between two corners is earned by choosing one of their policies at the start.

    Attributes:
        values: What each corner earns of the two rewards, from the start.
        policies: The actions of each.
        prices: How much of the first reward one more of the second costs, from each to the next.
        error_bound: A true bound on the error of each value, rounding included. No policy beats
            the curve by more than this in both rewards.
    """

    values: Float[Array, "corner 2"]
    policies: Int[Array, "corner s"]
    prices: Float[Array, " corner-1"]
    error_bound: Float[Array, ""]

    __repr__ = summary


def trade_off(
    mdp: FiniteProblem,
    rewards: Table,
    *,
    average: bool = False,
    tol: float | None = None,
    max_corners: int = 1000,
) -> TradeOff:
    """The exact curve of what can be earned of the model's reward and of a second one.

    It runs on the host in float64, with about three solves for each corner. Their number depends
    on the model, so it works under `grad` but not under `jit` or `vmap`. At `gamma=1` every policy
    must end.

    Args:
        rewards: The second reward, by `[s, a]`. For a cost, negate it.
        average: Whether both are per step in the long run.
        tol: Leave out the corners that add no more than this to both rewards.
        max_corners: A curve with more is an error. A large model may have as many as it has
            states and actions, and then needs `tol`.

    Example:
        >>> import admjax as adm
        >>> menu = adm.DiscreteMDP([[[1]] * 4], [[4, 3, 1, 0]], 0.5)
        >>> curve = adm.mdps.trade_off(menu, [[0, 2, 2, 3]])
        >>> curve.values.tolist(), curve.policies[:, 0].tolist()
        ([[8.0, 0.0], [6.0, 4.0], [0.0, 6.0]], [0, 1, 3])
    """
    model, table = endless_tables(mdp, average), as_array("rewards", rewards)
    if table.shape != (shape := (model.n_states, model.n_actions)):
        raise ValueError(
            f"rewards must have the shape {shape} of [state, action], not {table.shape}."
        )
    inputs, dtype = (model, paid_tables(model, "rewards", table[None])), model.gamma.dtype
    if is_traced(known := stop_gradients(inputs), tol):
        raise ValueError(
            "The number of corners depends on the numbers, so trade_off does not work under jit or "
            "vmap. There, solve_constrained gives one point of the curve."
        )
    least = 0.0 if tol is None else float(as_real("tol", tol, above=0))
    try:
        with np.errstate(all="ignore"):
            objectives = Objectives(*known, bool(average), may_compile=True)  # pyright: ignore[reportCallIssue]
            corners, bound = _curve(objectives, least, as_count("max_corners", max_corners))
    except (Unsolvable, FloatingPointError) as error:
        raise RuntimeError(str(error) if isinstance(error, Unsolvable) else TOO_LONG) from None

    totals = np.array([corner.totals for corner in corners])
    actions = to_device([objectives.actions(corner.policy) for corner in corners], np.int32)
    steps = np.diff(totals, axis=0)
    found = to_device(totals, dtype), to_device(-steps[:, 0] / steps[:, 1], dtype)
    if is_traced(inputs):
        flows = to_device([flows_of(objectives, corner.policy) for corner in corners], dtype)
        found = _differentiable(
            inputs, found, (actions, flows, to_device(steps, dtype)), bool(average)
        )
    bound += objectives.rows.roundoff * abs(totals).max()
    return TradeOff(found[0], actions, found[1], to_device(bound, dtype))


def _curve(objectives: Objectives, least: float, most: int) -> tuple[list[Corner], float]:
    """The corners in order, and the bound on their error."""
    ends = np.eye(2)
    done, waiting = ([objectives.improve(weights)] for weights in ends)
    while waiting:
        weights = _tying(done[-1], waiting[-1])
        corner = objectives.improve(weights)
        if all(_is_beyond(corner, end, weights, least) for end in (done[-1], waiting[-1])):
            waiting.append(corner)
        else:
            done.append(waiting.pop())
        if len(done) + len(waiting) > most + 2:
            break
    corners = _without_flats(done)
    if waiting or len(corners) > most:
        raise Unsolvable(f"The curve has more than {most} corners. Give tol, or raise max_corners.")

    def gap(weights: ByObjective) -> float:
        best = objectives.certify(weights)
        return best.value + best.bound - max(float(weights @ corner.totals) for corner in corners)

    gaps = map(gap, [ends[0], *map(_tying, corners, corners[1:]), ends[1]])
    errors = [objectives.certify(weights, x.policy).bound for x in corners for weights in ends]
    return corners, max(0, *gaps) + max(errors)


def _tying(before: Corner, after: Corner) -> ByObjective:
    """The weights at which two points tie. They sum to 1."""
    weights = np.maximum((after.totals - before.totals)[::-1] * (1, -1), 0)
    return weights / weights.sum() if weights.any() else np.full(2, 0.5)


def _is_beyond(corner: Corner, other: Corner, weights: ByObjective, least: float = 0) -> bool:
    noise = _TIE * weights @ np.maximum(corner.sizes, other.sizes)
    return bool(weights @ (corner.totals - other.totals) > least + noise)


def _without_flats(points: list[Corner]) -> list[Corner]:
    """A solve may give any point of a tie: one within a piece, or an end that another beats."""
    first, second = np.eye(2)
    kept: list[Corner] = []
    for point in points:
        if kept and not _is_beyond(point, kept[-1], second) and _is_beyond(kept[-1], point, first):
            continue
        while kept:
            weights = _tying(kept[-2], point) if len(kept) > 1 else first
            if _is_beyond(kept[-1], point, weights):
                break
            kept.pop()
        kept.append(point)
    return kept


@filter_jit
def _differentiable(inputs: Any, found: Any, known: Any, average: bool) -> Any:
    def expression(inputs: Any, _: Any, known: Any) -> Any:
        each = functools.partial(visits_and_totals, *inputs, average=average)
        totals = jax.vmap(each)(*known[:2])[1]
        steps = known[2] + jnp.diff(totals - lax.stop_gradient(totals), axis=0)
        return totals, -steps[:, 0] / steps[:, 1]

    return with_derivatives(inputs, found, known, jnp.bool_(True), expression=expression)

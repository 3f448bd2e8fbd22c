"""The constrained optimum on the host, by column generation. It makes no JAX call unless it may."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from .derivatives import Basis, flows_of
from .master import ByLimit, Master
from .objectives import TOO_LONG, ByObjective, Corner, Objectives, Unsolvable
from .stationary import stationary_policy

# A new policy must gain this share of the size of the value, and the second of that of the costs.
_GAP, _NOISE = 1e-9, 1e-13
_MOST_BYTES = 1024


class Found(NamedTuple):
    """An answer as arrays. `failure` holds the text of its error, and zeros if there is none."""

    policy: Float[Any, "s a"]
    value: Float[Any, ""]
    costs: Float[Any, " c"]
    multipliers: Float[Any, " c"]
    error_bound: Float[Any, ""]
    iterations: Int[Any, ""]
    converged: Bool[Any, ""]
    failure: UInt8[Any, " byte"]
    basis: Basis


def blank(shape: tuple[int, ...], dtype: Any, failure: str = "") -> Any:
    """No answer, for costs of this shape."""
    text = np.frombuffer(failure.encode()[:_MOST_BYTES].ljust(_MOST_BYTES, b"\0"), np.uint8)
    unknown = (np.full(x, np.nan, dtype) for x in (shape[1:], (), shape[:1], shape[:1]))
    outcome = np.asarray(np.inf, dtype), np.int32(0), np.False_, text
    return Found(*unknown, *outcome, Basis.blank(shape[0], shape[1], dtype))  # pyright: ignore[reportCallIssue]


def message_in(failure: Any) -> str:
    """The text that `blank` stored."""
    return np.asarray(failure).tobytes().rstrip(b"\0").decode(errors="ignore")


@np.errstate(all="ignore")
def search(
    problem: Any, costs: Any, limits: Any, tol: Any, most: Any, *, average: bool, may_compile: bool
) -> Found:
    """The answer in the types of `blank`. A `tol` of infinity asks for the default accuracy."""
    costs, limits, tol = np.asarray(costs), np.asarray(limits, float), float(np.asarray(tol))
    try:
        if not (np.isfinite(costs).all() and np.isfinite(limits).all() and tol > 0):
            raise Unsolvable("costs and limits must be finite, and tol must be positive.")
        objectives = Objectives(problem, costs, average, may_compile, limits)
        with objectives.on_one_thread():
            return _answer(objectives, limits, tol, int(np.asarray(most)))
    except Unsolvable as error:
        return blank(costs.shape, costs.dtype, str(error))
    except (FloatingPointError, np.linalg.LinAlgError):
        return blank(costs.shape, costs.dtype, TOO_LONG)


def _answer(objectives: Objectives, limits: ByLimit, tol: float, most: int) -> Found:
    model = objectives.model
    master, weights, solves = _optimise(objectives, limits, tol, most)
    best, prices = objectives.certify(weights), abs(weights[1:])
    choices = [best.policy if member is None else member.policy for member in master.members]
    flows = [
        np.zeros((2, len(choice))) if member is None else flows_of(objectives, choice)
        for member, choice in zip(master.members, choices, strict=True)
    ]
    found, followed = stationary_policy(objectives, master, best, [flow[0] for flow in flows])

    # No policy within the limits earns more than the best at their prices, with those paid back.
    value, spent = found.totals[0], found.totals[1:]
    gap = abs(best.value + prices @ limits - value) + prices @ np.maximum(spent - limits, 0)
    sizes = abs(weights) @ found.sizes + prices @ abs(limits)
    bound = gap + 2 * best.bound + 2 * objectives.rows.roundoff * sizes
    failure = ""
    if tol < bound < np.inf:
        failure = (
            f"Not converged: rounding in {model.dtype} keeps the error from being certified below "
            f"{bound:.3g}. Loosen tol."
        )
    if not abs(found.totals).max() <= np.finfo(model.dtype).max:
        raise Unsolvable(f"The totals are too large for {model.dtype}. Scale them down.")
    basis = Basis(
        np.stack([objectives.actions(choice) for choice in choices]),
        np.stack(flows),
        master.is_policy,
        master.amounts(),
        np.linalg.inv(master.matrix) / np.append(1, master.scales)[None],
        np.stack([0 * spent if x is None else x.totals[1:] - spent for x in master.members]),
        master.binding,
        np.zeros(len(best.policy), bool) if followed is None else followed,
        np.bool_(followed is not None),
    )
    policy = model.table(found.policy, 0)
    like = blank((len(limits), *policy.shape), model.dtype, failure)
    answer = Found(policy, value, spent, prices, bound, solves, not failure, like.failure, basis)
    return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), answer, like)


def _optimise(
    objectives: Objectives, limits: ByLimit, tol: float, most: int
) -> tuple[Master, ByObjective, int]:
    """The best mixture, the weights at which no policy beats it, and the number of solves."""
    weights = np.eye(len(limits) + 1)[0]
    known, solved_for = [objectives.improve(weights)], weights
    master = Master(known[0], limits)

    def gain(corner: Corner) -> float:
        """What it adds to the weighted sum, beyond what is not worth a step."""
        wanted = _GAP * max(corner.sizes[0], now.sizes[0]) if tol == np.inf else tol / 2
        noise = _NOISE * abs(weights) @ np.maximum(corner.sizes, now.sizes)
        return weights @ (corner.totals - now.totals) - weights[0] * wanted - noise

    for _ in range(100 * most):
        weights, now = master.weights(), master.mixture()
        corner = max(known, key=gain)
        if gain(corner) <= 0 and not np.array_equal(weights, solved_for):
            if len(known) >= most:
                break
            corner, solved_for = objectives.improve(weights), weights
            known.append(corner)
        if gain(corner) > 0:
            master.enter(corner, master.column(corner))
        elif master.lacking.any():
            _require_within_rounding(objectives, master)
            master.forgive()
        else:
            return master, weights, len(known)
    raise Unsolvable(f"Not converged after {len(known)} solves. Raise max_iterations, or give tol.")


def _require_within_rounding(objectives: Objectives, master: Master) -> None:
    """A limit that is the least cost may be missed by the rounding of the model's own numbers."""
    limits, nearest = master.limits, master.mixture()
    costs, sizes = nearest.totals[1:], nearest.sizes[1:]
    rows = objectives.rows
    steps = 8 if objectives.average else objectives.visits_of(nearest.policy).sum()
    missed = costs - limits > (min((steps + 4) * rows.roundoff, 1e-2) + 1e-11) * sizes
    if not missed.any():
        return
    for index in np.flatnonzero(missed):
        least = objectives.improve(-np.eye(len(limits) + 1)[1 + index]).totals[1 + index]
        if least > limits[index]:
            name = f"Limit {index}" if len(limits) > 1 else "The limit"
            raise Unsolvable(
                f"{name} cannot be met: it is {limits[index]:.7g}, but the least cost that any "
                f"policy can reach is {least:.7g}."
            )
    index = np.argmax(missed)
    others = "the others are kept" if missed.sum() == 1 else "the others come as near as they can"
    raise Unsolvable(
        f"The limits cannot all be met at once. Limit {index} is {limits[index]:.7g}, but while "
        f"{others}, the least cost that can be reached is {costs[index]:.7g}."
    )

"""Simple decisions (book, chapter 6)."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._numerics.arrays import array_module, float_dtype, is_traced, stop_gradients, to_device
from .._numerics.ties import tie_share
from .._numerics.xla.programs import filter_jit
from ..core._errors import ROW_TOLERANCE, raise_if
from ..core._iteration import Budget
from ..core._pytrees import summary
from ..models import DecisionNetwork
from ..models._checks import Table, as_array
from ..models._network import Variables, listed, positions, reachable
from ._cases import Cases, Data, checked_tables, read_cases, require
from ._exact.arithmetic import long_sum
from ._exact.engine import iterate_eagerly
from ._exact.plan import Scope
from ._exact.variable_elimination import as_result, joint_posterior

# Computed numbers within this many roundings are equal.
_TIE = 16
# The share of its own size to which a certainty equivalent must be settled by the utility.
_RESOLUTION = 1e-2

# `P(x, rest | e, d)` by `[seen x, choice d, rest, case]`, and the utility of the same.
_Term = tuple[Any, Any]


class Decision(eqx.Module):
    """The best decision. With many cases, every field starts with their axis.

    Attributes:
        decision: The index of the best value, the lowest in a tie. If the network has a list of
            decisions, there is one index for each.
        value: Its expected utility.
        expected_utilities: That of every choice, with an axis for each decision.
        log_evidence: `ln P(evidence)`.
    """

    decision: Int[Array, "..."]
    value: Float[Array, "*cases"]
    expected_utilities: Float[Array, "..."]
    log_evidence: Float[Array, "*cases"]

    __repr__ = summary


def best_decision(
    network: DecisionNetwork, evidence: Data = None, *, throw: bool = True
) -> Decision:
    """Maximise `EU(d | e) = sum_x P(x | e, d) U(x, d)`, exactly (book, sections 6.4 and 6.5).

    Args:
        network: The decision network.
        evidence: What is known beforehand, as for `infer`. The decision must not affect it.
        throw: As for `infer`.

    Example:
        >>> import admjax as adm
        >>> network = adm.problems.commute_decision()
        >>> best = adm.networks.best_decision(network, {"A": "yes"})
        >>> network.labels["D"][best.decision], round(float(best.value), 3)
        ('leave early', -2.654)
    """
    cases = _known_beforehand(network, evidence, ())
    terms, log_evidence = _terms(network, (), cases, throw)
    utilities, (gains,), (slack,) = _compared(terms, network._tables[0].dtype)
    xp, shape = array_module(utilities), network._structure.shape(network._decisions)
    best = xp.argmax(gains + slack >= (gains - slack).max(0)[None], 0)
    index = xp.stack(xp.unravel_index(best, shape)) if isinstance(network.decision, tuple) else best
    return Decision(
        as_result(network, cases, index, np.int32),
        as_result(network, cases, xp.take_along_axis(utilities, best[None], 0)[0]),
        as_result(network, cases, utilities.reshape(*shape, utilities.shape[-1])),
        as_result(network, cases, log_evidence),
    )


def value_of_information(
    network: DecisionNetwork, variable: Variables, evidence: Data = None, *, throw: bool = True
) -> Float[Array, "*cases"]:
    """What observing a variable first is worth: `sum_x P(x | e) EU*(e, x) - EU*(e)` (section 6.6).

    It is never negative. A list of variables is observed together. With `throw=False`, impossible
    evidence gives NaN in place of an error.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.networks.value_of_information(adm.problems.commute_decision(), "J")), 3)
        0.508
    """
    names = listed(variable, any_order=True)
    cases = _known_beforehand(network, evidence, names)
    seen = positions(network._structure.variables, names)
    terms, log_evidence = _terms(network, seen, cases, throw)
    gains = _compared(terms, network._tables[0].dtype)[1]
    regrets = gains.max(1, keepdims=True) - gains
    worth = array_module(regrets).where(log_evidence > -np.inf, regrets.sum(0).min(0), np.nan)
    return as_result(network, cases, worth)


def _known_beforehand(network: DecisionNetwork, evidence: Data, others: Variables) -> Cases:
    if not isinstance(network, DecisionNetwork):
        raise TypeError(f"This needs a DecisionNetwork, not a {type(network).__name__}.")
    structure = network._structure
    cases = read_cases(structure, evidence)
    affected = reachable(structure.children, network._decisions)
    for v in sorted(affected.intersection(cases.observed + positions(structure.variables, others))):
        raise ValueError(
            f"{structure.variables[v]!r} {'is' if v in network._decisions else 'depends on'} "
            "the decision, so it cannot be observed before deciding."
        )
    return cases


def _terms(
    network: DecisionNetwork, seen: Scope, cases: Cases, throw: bool
) -> tuple[list[_Term], Float[Any, " cases"]]:
    """Each term of the utility beside its posterior, and the log evidence."""
    structure, decisions, tables = network._structure, network._decisions, checked_tables(network)
    kept, choices = (*seen, *decisions), math.prod(structure.shape(decisions))
    # Under a uniform choice, one posterior holds those of all the choices.
    for v in decisions:
        tables[v] = np.full(tables[v].shape, 1 / len(tables[v]), tables[v].dtype)
    terms, outer = [], (math.prod(structure.shape(seen)), choices)
    for scope, utility in zip(network._scopes, network._utilities, strict=True):
        query = tuple(dict.fromkeys(kept + scope))
        probs, log_evidence = joint_posterior(network, tables, query, cases, throw=throw)
        xp = array_module(probs, utility)
        utility = xp.asarray(utility, probs.dtype if xp is np else None)
        raise_if(~xp.isfinite(utility).all(), lambda: "A utility is not finite.")
        utility = utility.transpose(np.argsort(list(map(query.index, scope))))
        utility = xp.expand_dims(utility, [at for at, v in enumerate(query) if v not in scope])
        utility = xp.broadcast_to(utility, probs.shape[:-1]).reshape(*outer, -1, 1)
        terms.append((choices * probs.reshape(*utility.shape[:-1], probs.shape[-1]), utility))
    return terms, log_evidence  # pyright: ignore[reportPossiblyUnboundVariable]


def _compared(terms: list[_Term], dtype: Any) -> tuple[Any, Any, Any]:
    """Expected utilities `[choices, cases]`; and `[seen, choices, cases]`, gains and their noise.

    A gain is over the choice that looks best. It is summed outcome by outcome, so that what two
    choices share, however large, neither hides their difference nor counts as noise.
    """
    return (_compiled_compare if is_traced(terms) else _compare)(terms, dtype)


def _compare(terms: list[_Term], dtype: Any) -> tuple[Any, Any, Any]:
    xp = array_module(terms)
    utilities: Any = sum((probs * utility).sum((0, 2)) for probs, utility in terms)
    leader, gains, noise = utilities.argmax(0)[None, None, None], 0, 0
    for probs, utility in terms:
        their_probs, theirs = (xp.take_along_axis(x, leader, 1) for x in (probs, utility))
        parts = probs * (utility - theirs), (probs - their_probs) * theirs
        # Chances that differ only by the rounding of their own arithmetic are the same.
        apart = abs(probs - their_probs) > _TIE * np.finfo(probs.dtype).eps * probs
        own = xp.where(apart, probs * utility - their_probs * theirs, parts[0] + _slope(parts[1]))
        sizes = (apart | (utility != theirs)) * (abs(probs * utility) + abs(their_probs * theirs))
        gains, noise = gains + own.sum(2), noise + sizes.sum(2)
    return utilities, gains, tie_share(dtype) * noise / 2


_compiled_compare = filter_jit(_compare)


def _slope(value: Any) -> Any:
    """0, with the derivative of `value`."""
    return value - stop_gradients(value)


def expected_utility(
    probs: Table, outcomes: Table, utility: Callable[[Any], Any] | None = None
) -> Float[Array, ""]:
    """`sum_i probs[i] * utility(outcomes[i])`, the value of a lottery (book, section 6.2).

    With no `utility`, the outcomes are utilities already.
    """
    chances, amounts, values = _lottery(probs, outcomes, utility)
    return to_device(long_sum(chances * values), amounts.dtype)


def certainty_equivalent(
    probs: Table, outcomes: Table, utility: Callable[[Any], Any]
) -> Float[Array, ""]:
    """The sure amount whose utility equals a lottery's (book, section 6.3).

    `utility` must be continuous and monotonic, and act on each entry of an array. The answer is
    differentiable in the lottery, and in whatever `utility` closes over.

    Example:
        >>> import jax.numpy as jnp, admjax as adm
        >>> utility = lambda x: 1 - jnp.exp(-0.01 * x)
        >>> round(float(adm.networks.certainty_equivalent([0.5, 0.5], [0, 100], utility)), 2)
        37.99
    """
    chances, amounts, values = _lottery(probs, outcomes, utility)
    _require_monotonic(*stop_gradients((amounts, values)))
    target = long_sum(chances * values).astype(amounts.dtype)
    xp, low, high = array_module(target), *stop_gradients((amounts.min(), amounts.max()))
    goal, rising = stop_gradients((target, utility(high) >= utility(low)))

    def halve(state: tuple[Any, Any, Any]) -> tuple[tuple[Any, Any, Any], Any]:
        low, high, goal = state
        middle, info = low + (high - low) / 2, np.finfo(amounts.dtype)
        short = (stop_gradients(utility(middle)) < goal) == rising
        low, high = xp.where(short, middle, low), xp.where(short, high, middle)
        wide = high - low > info.eps * (abs(low) + abs(high)) + info.tiny**0.75
        return (low, high, goal), ~wide

    amount = to_device(iterate_eagerly(halve, (low, high, goal), Budget())[0][1], amounts.dtype)
    _require_resolved(utility, *stop_gradients((amount, low, high, target)))
    if not is_traced(target):
        return amount
    # This adds 0, with the derivative that the implicit function theorem gives.
    value, slope = jax.jvp(utility, (amount,), (jnp.ones_like(amount),))
    return amount + _slope(target - value) / jnp.where(slope == 0, jnp.inf, stop_gradients(slope))


def _require_resolved(utility: Any, amount: Any, low: Any, high: Any, target: Any) -> None:
    xp = array_module(amount, low, high)
    amount = xp.asarray(amount)
    step = _RESOLUTION * (abs(amount) + _RESOLUTION * (high - low))
    ends = xp.stack([amount - step, amount + step]).clip(low, high)
    values = stop_gradients(utility(ends))
    flat = abs(values[1] - values[0]) < np.finfo(amount.dtype).eps * abs(target)
    raise_if(
        flat & (ends[1] - ends[0] > step / 2),
        lambda: (
            f"utility is flat to the precision of {amount.dtype} near the answer. Drop its "
            "constant term, or use float64."
        ),
    )


def _require_monotonic(amounts: Any, values: Any) -> None:
    xp = array_module(amounts, values)
    steps = xp.diff(xp.asarray(values)[xp.argsort(amounts)])
    slack = _TIE * np.finfo(amounts.dtype).eps * abs(values).max()
    flat = (steps == 0).all() & (amounts.min() < amounts.max())
    raise_if(
        flat | ((steps > slack).any() & (steps < -slack).any()),
        lambda: (
            "utility must rise or fall over the outcomes. If it is flat only by rounding, drop "
            "its constant term or use float64."
        ),
    )


def _lottery(
    probs: Table, outcomes: Table, utility: Callable[[Any], Any] | None
) -> tuple[Any, Any, Any]:
    """The checked chances, amounts and utilities."""
    dtype = float_dtype(*jax.tree.leaves([probs, outcomes]))
    # Large gains and losses may cancel, so numbers on the host keep every digit.
    chances, exact = (
        array.astype(dtype if is_traced(array) else float)
        for array in (as_array("probs", probs), as_array("outcomes", outcomes))
    )
    amounts = exact.astype(dtype)
    if chances.ndim != 1 or chances.shape != amounts.shape:
        raise ValueError(
            f"probs and outcomes must be vectors of one length, not {chances.shape} and "
            f"{amounts.shape}."
        )
    valid = (chances >= 0).all() & (abs(chances.sum() - 1) <= ROW_TOLERANCE)
    require(valid, lambda: "probs must be at least 0 and sum to 1.")
    values = exact if utility is None else as_array("The utility", utility(amounts))
    if values.shape != amounts.shape:
        raise ValueError(f"utility must give a number for each outcome, not shape {values.shape}.")
    finite = array_module(values).isfinite(values).all()
    raise_if(~finite, lambda: "The utility of an outcome is not finite.")
    return chances / stop_gradients(chances.sum()), amounts, values

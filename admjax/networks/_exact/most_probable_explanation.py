"""The most probable explanation, by variable elimination with maxima in place of sums."""

import functools
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from ...core._pytrees import summary
from ...models import BayesNet
from .._cases import Data, checked_tables, read_query, require_possible
from .arithmetic import aligned, local_axes, namespace
from .engine import execute, in_batches, planned, run
from .inputs import Values, inputs
from .plan import ROWS, Plan, Scope
from .variable_elimination import as_result


class Explanation(eqx.Module):
    """The most probable value of all the variables together.

    Attributes:
        assignment: The index of each variable's value, the observed ones included.
        log_prob: The log of its joint probability.
    """

    assignment: dict[Any, Int[Array, "*cases"]]
    log_prob: Float[Array, "*cases"]

    __repr__ = summary


def most_probable_explanation(
    network: BayesNet, evidence: Data = None, *, throw: bool = True
) -> Explanation:
    """The assignment that maximises `P(x)` among those that agree with the evidence.

    It is variable elimination with maxima in place of sums. The arguments are those of `infer`.
    With `throw=False`, impossible evidence has a `log_prob` of minus infinity.
    """
    _, cases = read_query(network, None, evidence)
    structure = network._structure
    plan = planned(structure, "explanation", (), cases)
    best, log_prob = execute(_explanations, plan, checked_tables(network), cases.values)
    if throw:
        require_possible(structure, cases, log_prob > -np.inf)
    assignment = structure.by_name(as_result(network, cases, each, np.int32) for each in best)
    return Explanation(assignment, as_result(network, cases, log_prob))


def _explanations(plan: Plan, tables: dict[int, Any], values: Values) -> Any:
    return in_batches(functools.partial(_explain, plan, tables), plan, values)


def _explain(plan: Plan, tables: dict[int, Any], values: Values) -> Any:
    xp, choices = namespace(values), []

    def maximize(left: Any, right: Any, scopes: tuple[Scope, Scope, Scope]) -> Any:
        left, right, axes = aligned(left, right, local_axes(*scopes))
        total = left + right
        if not axes:
            return total
        total = xp.moveaxis(total, axes, tuple(range(len(axes))))
        shape = total.shape[: len(axes)]
        total = total.reshape(int(np.prod(shape)), *total.shape[len(axes) :])
        chosen = sorted({*scopes[0], *scopes[1]} - set(scopes[2]))
        choices.append((chosen, shape, scopes[2], total.argmax(0)))
        return total.max(0)

    def log(table: Any) -> Any:
        return xp.where(table > 0, xp.log(xp.where(table > 0, table, 1)), -np.inf)

    (log_prob,) = run(plan, list(map(log, inputs(plan, tables, values))), maximize)
    best = dict(zip(plan.observed, values, strict=True)) | {ROWS: xp.arange(values.shape[1])}
    for chosen, shape, given, winners in reversed(choices):
        winner = xp.broadcast_to(winners[tuple(best[v] for v in given)], log_prob.shape)
        best.update(zip(chosen, xp.unravel_index(winner, shape), strict=True))
    return [best[v] for v in plan.tables], log_prob

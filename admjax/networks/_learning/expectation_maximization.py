"""Expectation-maximisation (book, section 4.4.2), sped up by Varadhan and Roland's SQUAREM."""

import functools
import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import is_traced, to_device
from ..._numerics.bins import sums_by_index
from ...core._errors import as_count, as_real
from ...core._iteration import (
    FIRST_FAILURE,
    OUT_OF_ITERATIONS,
    RUNNING,
    Budget,
    Point,
    Squarem,
    Status,
    default_gain,
    is_growing,
)
from ...core._pytrees import summary
from ...models import BayesNet
from ...models._network import LabelsByVariable, Parents, with_tables
from .._cases import Cases, Data, checked_tables, read_data, require_possible, without_derivative
from .._exact.arithmetic import long_sum, namespace
from .._exact.engine import execute, in_batches, iterate_eagerly, planned, posteriors
from .._exact.inputs import Values, by_evidence
from .._exact.plan import Plan
from .._exact.variable_elimination import joint_posterior
from .dirichlet import Pseudocount, prior_counts, random_tables
from .maximum_likelihood import dtype_of, normalized

_IMPOSSIBLE_START = FIRST_FAILURE

Tables = dict[int, Any]


class Fit(eqx.Module):
    """What expectation-maximisation ends with.

    Attributes:
        network: The fitted network.
        log_likelihood: `ln P(data)` under it.
        history: The same after 0, 1, ... `max_iterations` iterations. Past the last, it repeats.
        iterations: The number of iterations made.
        converged: Whether the likelihood has stopped rising, by the measure of `tol`.
    """

    network: BayesNet
    log_likelihood: Float[Array, ""]
    history: Float[Array, " max_iterations+1"]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


def expectation_maximization(
    graph: BayesNet | Parents,
    data: Data,
    *,
    labels: LabelsByVariable | None = None,
    pseudocount: Pseudocount = 0.0,
    key: PRNGKeyArray | None = None,
    tol: Any = None,
    max_iterations: int = 5000,
    throw: bool = True,
) -> Fit:
    """Fit tables to data with values missing anywhere, at random.

    Each iteration splits the records by their exact posterior and refits. Once progress is slow,
    every third leaps ahead along the path, unless that loses ground. With no pseudocount the
    likelihood never falls. It climbs to a local optimum, so `vmap` over `key` for several starts.

    Args:
        graph: A network to start from, or each variable's parents, to start from uniform tables.
        data: As for `maximum_likelihood`. A gap is `None`, NaN or the index -1, and a variable
            with no column is never observed.
        labels: As for `maximum_likelihood`. A variable that is never observed needs them.
        pseudocount: What to add to each expected count, as for `dirichlet_posterior`.
        key: Start from random tables instead. Uniform ones teach nothing about a hidden variable.
        tol: Stop once three leaps in a row, with the iterations between them, each gain less than
            this for each record, in log likelihood plus log prior. By default it is 1e-7, and
            less for more than 10,000 records.
        max_iterations: The most iterations.
        throw: Whether it is an error not to converge.

    Example:
        >>> import admjax as adm
        >>> data = {"sky": ["clear", "grey", None, "grey"], "rain": ["no", "yes", "yes", None]}
        >>> fit = adm.networks.expectation_maximization({"rain": ["sky"]}, data)
        >>> round(float(fit.network.cpt["sky"][1]), 2)
        0.75
    """
    structure, cases = read_data(graph, data, labels)
    dtype, count = dtype_of(graph), len(structure.sizes)
    tables = [np.ones(structure.shape(structure.family(v)), dtype) for v in range(count)]
    if key is not None:
        tables = random_tables(key, tables)
    elif isinstance(graph, BayesNet) and graph._structure.sizes == structure.sizes:
        tables = checked_tables(graph)
    else:
        for v in sorted(set(range(count)).difference(cases.observed)):
            raise ValueError(
                f"{structure.variables[v]!r} is never observed, so uniform tables cannot improve. "
                "Pass key= for a random start, or a network to start from."
            )
        tables = [normalized(table, dtype).astype(dtype) for table in tables]

    distinct, weights = _distinct(cases)
    plan = planned(structure, "families", (), distinct)
    prior = prior_counts(structure, pseudocount, None, or_zero=True)
    tol = as_real("tol", default_gain(cases.shape[0]) if tol is None else tol, least=0)
    most = as_count("max_iterations", max_iterations)
    rest = distinct.values, weights, prior, Budget(tol, most, trace=most)
    fitted, history, iterations, status = execute(_maximize, plan, tables, *rest)

    def describe(status: Status) -> str:
        if status.code == _IMPOSSIBLE_START:
            return "The start makes a record impossible."
        return (
            f"The likelihood is still rising after {most} iterations. "
            "Raise max_iterations, or pass throw=False and read .converged."
        )

    if not is_traced(status) and status.code == _IMPOSSIBLE_START:
        start = with_tables(structure, tables, dtype)
        require_possible(structure, cases, joint_posterior(start, tables, (), cases)[1] > -np.inf)
    status.raise_if_failed(describe, least=OUT_OF_ITERATIONS if throw else _IMPOSSIBLE_START)
    return Fit(
        with_tables(structure, [fitted[v] for v in range(count)], dtype),
        to_device(history[-1], dtype),
        to_device(history, dtype),
        to_device(iterations, np.int32),
        to_device(status.converged, bool),
    )


def _distinct(cases: Cases) -> tuple[Cases, Float[np.ndarray, " cases"]]:
    """Each different record once, and how often it occurs."""
    if is_traced(cases.values) or not cases.values.size:
        return cases, np.ones(cases.values.shape[1])
    rows = np.ascontiguousarray(cases.values.T)
    _, first, times = np.unique(rows.view(f"V{rows.strides[0]}").ravel(), True, False, True)
    return cases._replace(values=np.ascontiguousarray(rows[first].T)), times.astype(float)


def _maximize(
    plan: Plan, tables: Tables, values: Values, weights: Any, prior: Any, budget: Budget
) -> tuple[Tables, Any, Any, Status]:
    """The last tables, the log likelihood before and after each iteration, and how they ended."""
    xp, dtype = namespace(values), tables[0].dtype
    if xp is not np:
        tables, prior = without_derivative((tables, prior))
    weights = weights.astype(dtype)
    records = xp.maximum(weights.sum(), 1)

    def em_step(tables: Tables) -> Point:
        expect = functools.partial(_expected_counts, plan, tables)
        counts, log_likelihood = in_batches(expect, plan, values, weights)
        objective = log_likelihood + sum(
            (prior[v] * xp.log(xp.where(table > 0, table, 1))).sum().astype(dtype)
            for v, table in tables.items()
        )
        following = {v: normalized(counts[v] + prior[v], dtype) for v in tables}
        growing = is_growing(tables, following)
        return Point(tables, following, objective / records, log_likelihood, growing)

    first = em_step(tables)
    end, status, stats = iterate_eagerly(
        lambda state: state.step(em_step, _repaired, budget.tol),
        Squarem.start(first),
        budget,
        xp.where(first.log_likelihood > -np.inf, RUNNING, _IMPOSSIBLE_START),
        lambda state: state.point.log_likelihood,
    )
    history = xp.append(first.log_likelihood, stats.trace)
    return end.point.parameters, history, stats.iterations, status


def _expected_counts(
    plan: Plan, tables: Tables, values: Values, weights: Any
) -> tuple[Tables, Any]:
    xp, rows = namespace(values), dict(zip(plan.observed, values, strict=True))
    (_, *families), logs = posteriors(plan, tables, values)
    counts = {}
    for v, shares in zip(plan.tables, families, strict=True):
        axes, index = by_evidence(plan, v, rows)
        shape = [tables[v].shape[axis] for axis in axes]
        shares = shares.reshape(math.prod(shares.shape[:-1]), len(weights)) * weights[None]
        if index is None:
            totals = long_sum(shares)
        else:
            firsts = xp.arange(0, tables[v].size, tables[v].size // len(shares))
            cells = index[None] + firsts[:, None]
            add = np.bincount if xp is np else sums_by_index
            totals = add(cells.ravel(), shares.ravel(), tables[v].size)
        counts[v] = totals.reshape(shape).transpose(np.argsort(axes))
    return counts, long_sum(weights * xp.where(weights > 0, logs, 0))


def _repaired(ahead: Tables, last: Point) -> Tables:
    """Extrapolated tables in which no entry falls by more than a factor of 10, so none is lost."""
    xp, third = namespace(last.objective), last.following
    return {v: normalized(xp.maximum(ahead[v], third[v] / 10), third[v].dtype) for v in third}

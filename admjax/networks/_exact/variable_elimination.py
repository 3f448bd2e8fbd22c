"""Exact inference by variable elimination (book, chapter 3)."""

from collections.abc import Sequence
from typing import Any, overload

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, to_device
from ...core._pytrees import summary
from ...models import BayesNet, Factor, Gaussian
from ...models._checks import Table
from ...models._network import Variables, positions, require_room
from .._cases import Cases, Data, checked_tables, read_query, require_possible, structure_of
from .engine import batched_posteriors, execute, planned, unguarded_if_safe
from .gaussian import GaussianPosterior, condition
from .inputs import Values, indicator
from .plan import Plan, Scope


class Posterior(eqx.Module):
    """The answer to a query. With many cases, both fields start with their axis.

    Attributes:
        probs: `P(query | evidence)`, with an axis for each query variable in the order asked.
        log_evidence: `ln P(evidence)`.
    """

    probs: Float[Array, "*cases_and_query"]
    log_evidence: Float[Array, "*cases"]

    __repr__ = summary


class Marginals(eqx.Module):
    """The posterior of each variable on its own.

    Attributes:
        probs: `P(variable | evidence)`, by variable.
        log_evidence: `ln P(evidence)`.
    """

    probs: dict[Any, Float[Array, "*cases values"]]
    log_evidence: Float[Array, "*cases"]

    __repr__ = summary


@overload
def infer(
    model: BayesNet,
    query: Variables,
    evidence: Data = None,
    *,
    order: Variables | None = None,
    throw: bool = True,
) -> Posterior: ...
@overload
def infer(model: Gaussian, query: Variables, evidence: Data = None) -> GaussianPosterior: ...
def infer(
    model: BayesNet | Gaussian,
    query: Variables,
    evidence: Data = None,
    *,
    order: Variables | None = None,
    throw: bool = True,
) -> Posterior | GaussianPosterior:
    """The exact posterior `P(query | evidence)`, by variable elimination (book, section 3.3).

    Concrete input is answered in NumPy, so nothing compiles. The same steps run under `jit`,
    `vmap` and `grad`. Nothing underflows, and derivatives hold at entries that are exactly 0.
    A `Gaussian` is conditioned in closed form (section 3.9).

    Args:
        model: A network or a Gaussian.
        query: A variable, or a list of them for their joint distribution.
        evidence: A label or an index by variable. For many cases give columns of them, or a data
            frame. `None`, NaN and, in an array, -1 mark what a case does not observe.
        order: The order in which to sum out the other variables. By default, a greedy one.
        throw: Whether impossible evidence raises. If not, its `log_evidence` is minus infinity
            and its `probs` are all 0.

    Raises:
        ValueError: For an unknown variable or label, or a factor of more than 1e8 entries.
        RuntimeError: If the evidence is impossible, or a table is not valid.

    Example:
        >>> import admjax as adm
        >>> network = adm.problems.commute_network()
        >>> round(float(adm.networks.infer(network, ["S"], {"L": "yes", "A": 1}).probs[1]), 3)
        0.935
    """
    if isinstance(model, Gaussian):
        return condition(model, query, evidence)
    asked, cases = read_query(model, query, evidence)
    chosen = None if order is None else positions(model._structure.variables, order, " in order")
    probs, log_evidence = joint_posterior(model, checked_tables(model), asked, cases, chosen, throw)
    return Posterior(as_result(model, cases, probs), as_result(model, cases, log_evidence))


def joint_posterior(
    network: BayesNet,
    tables: Sequence[Any],
    query: Scope,
    cases: Cases,
    order: Scope | None = None,
    throw: bool = True,
) -> tuple[Float[Any, "*query cases"], Float[Any, " cases"]]:
    """`infer` on checked arguments, with the cases on the last axis."""
    structure = network._structure
    plan = unguarded_if_safe(planned(structure, "joint", query, cases, order), cases, tables)
    require_room("The answer", cases.shape + structure.shape(query), "Ask about fewer cases.")
    (probs,), log_evidence = execute(batched_posteriors, plan, tables, cases.values)
    if throw:
        require_possible(structure, cases, log_evidence > -np.inf)
    return probs.transpose([*map(sorted(query).index, query), len(query)]), log_evidence


def as_result(network: BayesNet, cases: Cases, array: Any, dtype: Any = None) -> Array:
    """An array whose last axis is the cases, as the caller gets it."""
    array = array.transpose([-1, *range(array.ndim - 1)]).reshape(cases.shape + array.shape[:-1])
    return to_device(array, dtype or network._tables[0].dtype)


def joint(network: BayesNet) -> Factor:
    """The whole joint table by the chain rule, with the axes in the order of `network.variables`.

    Example:
        >>> import admjax as adm
        >>> table = adm.networks.joint(adm.problems.commute_network())
        >>> storm = table.condition({"L": "yes", "A": "yes"}).marginalize(["R", "J"]).normalize()
        >>> round(float(storm.table[1]), 3)
        0.935
    """
    require_room("The joint table", structure_of(network).sizes, "Ask infer for a part of it.")
    return Factor(network.variables, infer(network, network.variables).probs, network.labels)


def marginals(network: BayesNet, evidence: Data = None, *, throw: bool = True) -> Marginals:
    """The exact posterior of every variable, in one pass up an elimination tree and one down.

    The arguments are those of `infer`.

    Example:
        >>> import admjax as adm
        >>> probs = adm.networks.marginals(adm.problems.commute_network()).probs
        >>> round(float(probs["J"][1]), 3)
        0.254
    """
    _, cases = read_query(network, None, evidence)
    structure, tables = network._structure, checked_tables(network)
    plan = unguarded_if_safe(planned(structure, "variables", (), cases), cases, tables)
    probs, log_evidence = execute(_marginals, plan, tables, cases.values)
    if throw:
        require_possible(structure, cases, log_evidence > -np.inf)
    results = structure.by_name(as_result(network, cases, each) for each in probs)
    return Marginals(results, as_result(network, cases, log_evidence))


def _marginals(plan: Plan, tables: dict[int, Any], values: Values) -> Any:
    (possible, *free), log_evidence = batched_posteriors(plan, tables, values)
    rows, free = dict(zip(plan.observed, values, strict=True)), iter(free)
    return [
        indicator(rows[v], size) * possible[None] if v in plan.sliced else next(free)
        for v, size in enumerate(plan.structure.sizes)
    ], log_evidence


def naive_bayes(
    prior: Table, likelihoods: Sequence[Table], observations: Any, *, throw: bool = True
) -> Posterior:
    """`P(c | o)`, in proportion to `prior[c] * prod_i likelihoods[i][c, o_i]` (section 3.2).

    Args:
        prior: The distribution of the class.
        likelihoods: A table `[class, value]` for each feature.
        observations: An index for each feature, or `[cases, features]`. -1 marks a gap.
        throw: As for `infer`.
    """
    features = {f"feature {i}": table for i, table in enumerate(likelihoods)}
    network = BayesNet(dict.fromkeys(features, "class"), {"class": prior, **features})
    seen = array_module(observations).asarray(observations)
    if seen.shape[-1:] != (len(features),):
        raise ValueError(f"observations must end in an axis of {len(features)}, not {seen.shape}.")
    evidence = {name: seen[..., i] for i, name in enumerate(features)}
    return infer(network, "class", evidence, throw=throw)

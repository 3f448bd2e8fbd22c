"""Queries and decisions on networks, for a person or as JSON."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.table import Table

from .. import networks
from .._numerics.arrays import to_device
from ..models import BayesNet, DecisionNetwork, Gaussian
from ..models._labels import GAP, index_by_text
from ..models._network import positions
from ._arguments import Infer, Solve
from ._output import Page, aligned, to_json


def infer(command: Infer, model: Any) -> str:
    """The joint posterior of the variables named or, with none named, each marginal."""
    if isinstance(model, Gaussian):
        return _gaussian(command, model)
    if not isinstance(model, BayesNet):
        raise ValueError(f"{command.model} is not a network. Use admjax solve.")
    evidence, labels, page = _evidence(command, model), model.labels, Page()
    if command.variables:
        result = networks.infer(model, command.variables, evidence)
        asked = {name: labels[name] for name in command.variables}
        tables = [(asked, result.probs)]
    else:
        result, asked = networks.marginals(model, evidence), labels
        tables = [({name: labels[name]}, probs) for name, probs in result.probs.items()]
    if command.json:
        return to_json(vars(result) | {"variables": list(asked), "labels": asked})
    blocks: list[Any] = [_title(page, command, model, evidence)]
    if evidence:
        blocks.append(f"log probability of the evidence {float(result.log_evidence):z.8g}")
    for axes, probs in tables:
        cells = [f"{p:.6g}" for p in np.ravel(probs)]
        blocks += ["", _table(page, axes, {"probability": cells})]
    return page.render(*blocks)


def decide(command: Solve, network: DecisionNetwork) -> tuple[Any, str]:
    """The best decision, and the expected utility of each."""
    command.allow("given")
    evidence = _evidence(command, network)
    best = networks.best_decision(network, evidence)
    axes = {network.variables[v]: network._structure.labels[v] for v in network._decisions}
    chosen = zip(axes.values(), np.ravel(best.decision), strict=True)
    choice = ", ".join(str(labels[index]) for labels, index in chosen)
    if command.json:
        return best, to_json(vars(best) | {"choice": choice, "variables": [*axes], "labels": axes})
    page = Page()
    summary = page.summary({"decision": choice, "value": f"{float(best.value):.8g}"})
    utilities = {"expected utility": aligned(np.ravel(best.expected_utilities), digits=6)}
    title = _title(page, command, network, evidence)
    return best, page.render(title, summary, "", _table(page, axes, utilities))


def _gaussian(command: Infer, model: Gaussian) -> str:
    evidence = {}
    for name, text in command.evidence().items():
        try:
            evidence[name] = float(text)
        except ValueError:
            raise ValueError(f"{name!r} takes a number, not {text!r}.") from None
    asked = command.variables or [name for name in model.variables if name not in evidence]
    result, page = networks.infer(model, asked, evidence), Page()
    if command.json:
        return to_json(vars(result) | {"variables": asked})
    mean, spread = np.asarray(result.mean), np.sqrt(np.diag(result.cov).clip(0))
    columns = {"mean": aligned(mean, 6), "standard deviation": aligned(spread, 6)}
    return page.render(_table(page, {"variable": asked}, columns))


def _evidence(command: Infer | Solve, net: BayesNet) -> dict[Any, Any]:
    """The values of `--given`, as indices."""
    given, labels = command.evidence(), net.labels
    positions(net._structure.variables, list(given))
    indices = {name: index_by_text(name, labels[name], text) for name, text in given.items()}
    return {name: to_device(index, np.int32) for name, index in indices.items() if index != GAP}


def _title(page: Page, command: Infer | Solve, net: BayesNet, evidence: Mapping[Any, Any]) -> Any:
    given = ", ".join(f"{name}={net.labels[name][index]}" for name, index in evidence.items())
    return page.text(f"{command.model}{given and ' given '}{given}", "bold")


def _table(
    page: Page, axes: Mapping[Any, Sequence[Hashable]], columns: Mapping[str, Sequence[str]]
) -> Table:
    """A row for each combination of labels, with the last changing fastest."""
    pairs = zip(itertools.product(*axes.values()), *columns.values(), strict=True)
    rows = ([*labels, *cells] for labels, *cells in pairs)
    return page.table([*axes, *columns], rows, range(len(axes), len(axes) + len(columns)))

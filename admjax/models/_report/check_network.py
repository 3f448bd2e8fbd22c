"""`check` for networks and games, whose constructors leave only the numbers to go wrong."""

import functools

import numpy as np

from ...core import Problem, replace
from .._network.bayes_net import BayesNet, checked_table
from .._network.gaussian import Gaussian
from .report import Finding, Report


def check_network(model: BayesNet | Gaussian | Problem) -> Report:
    """An error for each faulty table or, failing that, for whatever else stops a rebuild."""
    tables = model._tables if isinstance(model, BayesNet) else ()
    checks = [
        functools.partial(checked_table, model._structure, v, np.asarray(table), table.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        for v, table in enumerate(tables)
    ]
    errors: dict[str, Finding] = {}
    for check in [*checks, functools.partial(replace, model)]:
        try:
            check()
        except ValueError as error:
            errors[str(error)] = Finding("probability", str(error))
    return Report(tuple(errors.values()))

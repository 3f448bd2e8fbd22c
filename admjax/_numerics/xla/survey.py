"""What a traced program holds: its size, and how long it may run."""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

# Work is counted in numbers computed. An operation costs about this much besides.
_OVERHEAD = 100
# A loop of fixed length with less work than this is over in a small part of a second.
BRIEF = 3e7
# A guess at the length of a loop that does not say.
_USUAL_TRIPS = 20


class Survey(NamedTuple):
    """What a program holds.

    Attributes:
        size: The number of operations.
        widest: The most numbers in one array.
        work: Infinite if a loop's length is not known.
        usual: The work without that under `run_if`, which is rare.
        scatters: Whether it has a scatter.
        sharded: Whether it spans devices.
        checks: Whether it has a callback that `lifting.py` takes out.
    """

    size: int
    widest: int
    work: float
    usual: float
    scatters: bool
    sharded: bool
    checks: bool

    @property
    def stoppable(self) -> bool:
        """Devices that stopped at different trips would wait for each other for ever."""
        return self.work > BRIEF and not self.sharded


_surveys: weakref.WeakKeyDictionary[Jaxpr, Survey] = weakref.WeakKeyDictionary()


def survey(jaxpr: Jaxpr) -> Survey:
    if jaxpr not in _surveys:
        _surveys[jaxpr] = _together(map(survey_of, jaxpr.eqns))
    return _surveys[jaxpr]


def _together(parts: Iterable[Survey]) -> Survey:
    nothing = Survey(0, 0, 0, 0, False, False, False)
    size, widest, work, usual, *flags = zip(nothing, *parts, strict=True)
    return Survey(sum(size), max(widest), sum(work), sum(usual), *map(any, flags))


def survey_of(equation: JaxprEqn) -> Survey:
    name, inner = equation.primitive.name, _together(map(survey, jaxprs_in_params(equation.params)))
    atoms = *equation.invars, *equation.outvars
    sizes = [math.prod(getattr(atom.aval, "shape", ())) for atom in atoms] or [0]
    work, usual = inner.work, inner.usual
    if name == "while":
        work, usual = (work, 0) if runs_once(equation) else (math.inf, math.inf)
    elif name == "scan":
        length = equation.params["length"]
        work, usual = (length * work, length * usual) if length else (0, 0)
    elif not inner.size:
        # These touch only a part of their first operand, and an update returns it.
        first = name.startswith(("dynamic_", "gather", "scatter", "slice"))
        last = name.startswith(("dynamic_update", "scatter"))
        work = usual = _OVERHEAD + max(sizes[first : len(sizes) - last])
    flags = inner.scatters or "scatter" in name, inner.sharded or "shard" in name
    checks = inner.checks or name in ("check_callback", "optional_callback")
    return Survey(1 + inner.size, max(inner.widest, *sizes), work, usual, *flags, checks)


def runs_once(loop: JaxprEqn) -> bool:
    """Whether the body sets the condition to false, as that of `run_if` does."""
    test, body = (loop.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
    carried = test.invars[loop.params["cond_nconsts"] :]
    if test.eqns or test.outvars[0] not in carried:
        return False
    last = body.outvars[carried.index(test.outvars[0])]
    for equation in body.eqns:
        if last in equation.outvars and equation.primitive.name == "broadcast_in_dim":
            last = equation.invars[0]
    return isinstance(last, Literal) and not last.val


def mean_width(jaxpr: Jaxpr) -> float:
    """How many numbers an operation works on, on average over a run. Inputs count once."""

    @functools.cache
    def totals(jaxpr: Jaxpr) -> np.ndarray:
        return sum(map(of_equation, jaxpr.eqns), np.zeros(2))

    def of_equation(equation: JaxprEqn) -> np.ndarray:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if not inner:
            return np.array([survey_of(equation).work - _OVERHEAD, 1])
        repeats = name == "while" and not runs_once(equation)
        trips = equation.params["length"] if name == "scan" else _USUAL_TRIPS if repeats else 1
        return trips * sum(map(totals, inner), np.zeros(2))

    numbers, count = totals(jaxpr)
    inputs = sum(getattr(each.aval, "size", 0) for each in (*jaxpr.invars, *jaxpr.constvars))
    return float(numbers + inputs) / max(count, 1)


def operations(jaxpr: Jaxpr) -> set[str]:
    """The names of the primitives in a program, at any depth."""
    inner = (each for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*map(operations, inner))

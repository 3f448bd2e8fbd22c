"""Making a program return its failures, which would otherwise be raised by callbacks.

JAX 0.10 keeps a program with a callback out of its persistent cache, and an exported program can
have none.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from jax.tree_util import Partial
from jaxtyping import Array, Bool

from .boundary import if_exported
from .callbacks import CHECK, OPTIONAL
from .equations import CALLS, PLAIN_CALLS, callee, evaluate, redo_scan, redo_while, unchanged
from .survey import BRIEF, survey, survey_of


class HostNeeded(Exception):
    """The program came to an optional callback, so it must be run again with its callbacks."""


class Failure(NamedTuple):
    """Whether one check failed, and the call that raises its error."""

    happened: Bool[Array, ""]
    report: Partial | None


def without_callbacks(program: ClosedJaxpr, *inputs: Any) -> tuple[list[Any], list[Failure]]:
    """The outputs, and the checks in order. The result must not be transformed any further."""
    return _Lifter(removes=True, guards=True).run(program, inputs)


def with_failure_flag(program: ClosedJaxpr, *inputs: Any) -> tuple[list[Any], Bool[Array, ""]]:
    """The outputs, and a flag for the caller to give to `note_failure`. The checks stay."""
    outputs, failures = _Lifter(removes=False, guards=False).run(program, inputs)
    return outputs, _any(failures)


def raise_first(failures: Sequence[Failure]) -> None:
    flags = jax.device_get([failure.happened for failure in failures]) if failures else []
    for happened, (_, report) in zip(flags, failures, strict=True):
        if happened and report is not None:
            report()


def _any(failures: Sequence[Failure]) -> Bool[Array, ""]:
    return functools.reduce(operator.or_, (each.happened for each in failures), jnp.bool_(False))


def _need_host() -> None:
    raise HostNeeded


class _Lifter(NamedTuple):
    """Runs a program and gathers its failures.

    Attributes:
        removes: Whether the callbacks go. A long loop then ends at its first failure.
        guards: Whether long work is skipped after a failure. In a loop that could cost copies.
    """

    removes: bool
    guards: bool

    def run(self, program: ClosedJaxpr, inputs: Sequence[Any]) -> tuple[list[Any], list[Failure]]:
        failures: list[Failure] = []

        def rule(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            work = functools.partial(self._one, equation, operands)
            # The operation after a `one_kernel` marks it, so nothing may come between them.
            is_kernel = equation.params.get("name") == "one_kernel"
            if self.guards and failures and not is_kernel and survey_of(equation).work > BRIEF:
                nothing = _zeros(equation.outvars), self._blanks([equation])
                results, own = lax.cond(_any(failures), lambda: nothing, work)
            else:
                results, own = work()
            failures.extend(own)
            return results

        return evaluate(program, inputs, rule), failures

    def _one(self, equation: JaxprEqn, operands: list[Any]) -> tuple[list[Any], list[Failure]]:
        operation, params = equation.primitive, equation.params
        if not any(self._sites([equation])):
            return unchanged(equation, operands), []
        if operation is OPTIONAL:
            return operands[: params["results"]], [self._failure(equation, True, [])]
        if operation is CHECK:
            failed, *values = operands
            if not self.removes:
                CHECK.bind(*operands, **params | {"noted": True})
                failed = if_exported(failed)
            return [], [self._failure(equation, failed, values)]
        if operation.name == "cond":
            return self._cond(params["branches"], *operands)
        if operation.name in ("while", "scan"):
            return self._loop(equation, operands)
        return self.run(callee(equation), operands)

    def _cond(self, branches: Sequence[ClosedJaxpr], index: Array, *operands: Any) -> Any:
        def branch(taken: int, *operands: Any) -> tuple[list[Any], list[Failure]]:
            failures = [self._blanks(each.jaxpr.eqns) for each in branches]
            results, failures[taken] = self.run(branches[taken], operands)
            return results, [failure for own in failures for failure in own]

        ways = [functools.partial(branch, taken) for taken in range(len(branches))]
        return lax.switch(index, ways, *operands)

    def _loop(self, equation: JaxprEqn, operands: list[Any]) -> tuple[list[Any], list[Failure]]:
        def trip(body: ClosedJaxpr, inputs: list[Any], earlier: list[Failure]) -> Any:
            results, failures = self._replace(guards=False).run(body, inputs)
            return results, jax.tree.map(
                functools.partial(jnp.where, _any(earlier)), earlier, failures
            )

        ends_early = self.removes and survey_of(equation).work > BRIEF
        test = (lambda _, failures: ~_any(failures)) if ends_early else None
        redo = redo_while if equation.primitive.name == "while" else redo_scan
        return redo(equation, operands, trip, self._blanks([equation]), test)

    def _sites(self, equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
        """The callbacks that `run` reaches, in its order."""
        for equation in equations:
            operation, params = equation.primitive, equation.params
            inner: Sequence[Jaxpr] = ()
            if operation is CHECK or (operation is OPTIONAL and self.removes):
                yield equation
            elif operation.name == "while":
                inner = [params["body_jaxpr"].jaxpr]
            elif operation.name in ("scan", "cond", *(CALLS if self.removes else PLAIN_CALLS)):
                inner = list(jaxprs_in_params(params))
            for jaxpr in inner:
                yield from self._sites(jaxpr.eqns) if survey(jaxpr).checks else ()

    def _blanks(self, equations: Sequence[JaxprEqn]) -> list[Failure]:
        return [
            self._failure(site, False, _zeros(site.invars[1:]) if site.primitive is CHECK else [])
            for site in self._sites(equations)
        ]

    def _failure(self, site: JaxprEqn, happened: Any, values: Sequence[Any]) -> Failure:
        function = site.params["function"] if site.primitive is CHECK else _need_host
        report = Partial(function, *map(jnp.asarray, values)) if self.removes else None
        return Failure(jnp.asarray(happened, bool), report)


def _zeros(atoms: Sequence[Any]) -> list[Array]:
    return [lax.full_like(atom.aval, 0) for atom in atoms]

"""Several models as one process, whose backup takes the worst of them for each state and action.

That backup is monotone and passes a constant on as an expectation does, so the bounds for a
discount and for a horizon hold for it as they are.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.arrays import stop_gradients
from .._numerics.control import select
from ._kernels import Actions, Kernel, Table, Values
from ._process import PolicyTable, Process, Rounding, States
from ._verdict import Code, Verdict


class _Blend(Kernel):
    """The mean of kernels, which can reach whatever any of them can."""

    kernels: tuple[Kernel, ...]

    def expect(self, U: Values) -> Table:
        return jnp.stack([kernel.expect(U) for kernel in self.kernels]).mean(0)

    def follow(self, actions: Actions) -> Kernel:
        return _Blend(tuple(kernel.follow(actions) for kernel in self.kernels))


class _Worst(Process):
    """`kernel` answers only which states lead where; the values come from `models`."""

    models: tuple[Process, ...]
    linear: ClassVar[bool] = False

    def lookahead(self, U: Values) -> Table:
        return least(model.lookahead(U) for model in self.models)

    def prepared_lookahead(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        shapes, lookaheads = zip(
            *(model.prepared_lookahead() for model in self.models), strict=True
        )
        if len(set(shapes)) > 1:
            return super().prepared_lookahead()
        return shapes[0], lambda U: least(lookahead(U) for lookahead in lookaheads)

    def under(self, policy: PolicyTable) -> Process:
        return super().under(policy).changed(models=tuple(m.under(policy) for m in self.models))

    def stopping(self, states: States) -> Process:
        models = tuple(model.stopping(states) for model in self.models)
        return super().stopping(states).changed(models=models)

    def without(self, pairs: Array) -> Process:
        return super().without(pairs).changed(models=tuple(m.without(pairs) for m in self.models))


def worst_case(
    compiled: Sequence[tuple[Process, Rounding, Verdict]],
) -> tuple[Process, Rounding, Verdict]:
    """Join what `compile_problem` gave for each model. The start is that of the first."""
    if len(compiled) == 1:
        return compiled[0]
    models, roundings, verdicts = zip(*compiled, strict=True)
    first = models[0]
    outcome = functools.reduce(lambda a, b: select(a.running, b, a), verdicts)
    for index, model in enumerate(models[1:], 1):
        differs = (model.terminal != first.terminal) | (model.available != first.available).any(1)
        unlike = differs.any() | stop_gradients(model.gamma != first.gamma)
        outcome = outcome.unless_decided(unlike, Code.UNLIKE_MODELS, number=index)
    kernel, R = _Blend(tuple(model.kernel for model in models)), least(model.R for model in models)
    process = _Worst(kernel, R, first.gamma, first.terminal, first.start, False, models)
    return process, jax.tree.map(lambda *each: jnp.stack(each).max(0), *roundings), outcome


def least(arrays: Iterable[Array]) -> Array:
    """The elementwise minimum."""
    return functools.reduce(jnp.minimum, arrays)

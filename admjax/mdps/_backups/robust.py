"""The backup against the worst of several models, `U = max_a min_i (R_i + gamma T_i U)`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...core._iteration import Status
from ...models._operators import Actions, Table, TransitionOperator, Values
from .._model.failures import Code
from .._model.model import Model, PolicyTable
from .base import Backup
from .expected import ExpectedBackup


class _MeanOperator(TransitionOperator):
    """The mean of operators, which can reach whatever any of them can."""

    operators: tuple[TransitionOperator, ...]

    def expect(self, U: Values) -> Table:
        return jnp.stack([operator.expect(U) for operator in self.operators]).mean(0)

    def follow(self, actions: Actions) -> TransitionOperator:
        return _MeanOperator(tuple(operator.follow(actions) for operator in self.operators))


class RobustBackup(Backup):
    """Its `model` tells only which states lead where, and has the first one's start."""

    models: tuple[Model, ...] = ()

    def on(self, status: Status, model: Model, *others: Model) -> tuple[Self, Status]:
        for index, other in enumerate(others, 1):
            unlike = (other.terminal != model.terminal).any() | (other.gamma != model.gamma)
            unlike |= (other.available != model.available).any()
            status = status.unless_decided(unlike, Code.UNLIKE_MODELS, number=index)
        models = model, *others
        joint = model.changed(
            operator=_MeanOperator(tuple(each.operator for each in models)),
            R=least(each.R for each in models),
            rounding=jax.tree.map(lambda *x: jnp.stack(x).max(0), *(m.rounding for m in models)),
        )
        return dataclasses.replace(self, model=joint, models=models), status

    def lookahead(self, U: Values) -> Table:
        return least(model.lookahead(U) for model in self.models)

    def by_action(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        each = (ExpectedBackup(model=model).by_action() for model in self.models)
        shapes, lookaheads = zip(*each, strict=True)
        if len(set(shapes)) > 1:
            return super().by_action()
        return shapes[0], lambda U: least(lookahead(U) for lookahead in lookaheads)

    def under(self, policy: PolicyTable) -> Callable[[Values], Values]:
        chains = [model.under(policy) for model in self.models]
        return lambda U: least(chain.sweep(U) for chain in chains)

    def changed(self, change: Callable[[Model], Model]) -> Self:
        return dataclasses.replace(super().changed(change), models=tuple(map(change, self.models)))


def least(arrays: Iterable[Array]) -> Array:
    """The elementwise minimum."""
    return functools.reduce(jnp.minimum, arrays)

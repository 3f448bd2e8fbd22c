"""The backup against the worst of several models, `U = max_a min_i (R_i + gamma T_i U)`."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
from jaxtyping import Array

from ...core._iteration import Status
from ...models._operators import Actions, Table, TransitionOperator, Values
from .._model.failures import Code
from .._model.model import Model, PolicyTable
from .._model.stack import Stack, each, joined, least
from .base import Backup
from .expected import ExpectedBackup


class _MeanOperator(TransitionOperator):
    """The mean of operators, which can reach whatever any of them can."""

    operators: tuple[TransitionOperator | Stack, ...]

    def expect(self, U: Values) -> Table:
        return joined(each(lambda operator: operator.expect(U), self.operators)).mean(0)

    def follow(self, actions: Actions) -> TransitionOperator:
        return _MeanOperator(each(lambda operator: operator.follow(actions), self.operators))


class RobustBackup(Backup):
    """Its `model` tells only which states lead where, and has the first one's start."""

    models: tuple[Model | Stack, ...] = ()

    def on(self, status: Status, model: Model, *others: Model | Stack) -> tuple[Self, Status]:
        def is_unlike(other: Model) -> Array:
            unlike = (other.terminal != model.terminal).any() | (other.gamma != model.gamma)
            return unlike | (other.available != model.available).any()

        models = model, *others
        unlike = joined(each(is_unlike, models))
        status = status.unless_decided(unlike.any(), Code.UNLIKE_MODELS, number=unlike.argmax())
        joint = model.changed(
            operator=_MeanOperator(each(lambda m: m.operator, models)),
            R=least(each(lambda m: m.R, models)),
            rounding=jax.tree.map(lambda x: x.max(0), joined(each(lambda m: m.rounding, models))),
        )
        return dataclasses.replace(self, model=joint, models=models), status

    def lookahead(self, U: Values) -> Table:
        return least(each(lambda model: model.lookahead(U), self.models))

    def by_action(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        def own(model: Model) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
            return ExpectedBackup(model=model).by_action()

        def of_stack(stack: Stack) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
            [shape] = each(lambda model: own(model)[0], [stack])
            return shape.items, lambda U: least(each(lambda model: own(model)[1](U), [stack]))

        ways = (
            of_stack(model) if isinstance(model, Stack) else own(model) for model in self.models
        )
        shapes, lookaheads = zip(*ways, strict=True)
        if len(set(shapes)) > 1:
            return super().by_action()
        return shapes[0], lambda U: least(lookahead(U) for lookahead in lookaheads)

    def under(self, policy: PolicyTable) -> Callable[[Values], Values]:
        chains = each(lambda model: model.under(policy), self.models)
        return lambda U: least(each(lambda chain: chain.sweep(U), chains))

    def changed(self, change: Callable[[Model], Model]) -> Self:
        return dataclasses.replace(super().changed(change), models=each(change, self.models))

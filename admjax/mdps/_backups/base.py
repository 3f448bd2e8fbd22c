"""What a Bellman backup is."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
from jaxtyping import Array, Int

from ..._numerics.implicit import LinearSolver
from ..._numerics.ties import first_best
from ...core._iteration import Status
from ...models._operators import Scalar, Table, Values, rows_of, series_solver
from .._model.model import Model, PolicyTable


class Backup(eqx.Module):
    """The right side of `U = combine(lookahead(U))`. A new backup needs only `lookahead`.

    The bounds hold for any backup that is monotone, and that passes a constant on as an
    expectation does: `lookahead(U + c) = lookahead(U) + gamma c`. Derivatives come from the
    equation itself. A public function makes a backup from its parameters alone, and the compiled
    solve calls `on` to give it a model.
    """

    model: Model = eqx.field(default=None, kw_only=True)

    # Whether `lookahead` is the model's own, `R + gamma T U`.
    affine: ClassVar[bool] = False
    # Whether `combine` is the maximum, so that the policy takes one action.
    greedy: ClassVar[bool] = True
    # Whether `lookahead` uses `map_rows`, which needs each outcome's reward.
    maps_rows: ClassVar[bool] = False

    def on(self, status: Status, model: Model) -> tuple[Self, Status]:
        """The backup of this model, and a code if its own parameters are not valid.

        Its model's `R` must be the lookahead of values of 0, and its `rounding` must cover it.
        """
        return dataclasses.replace(self, model=model), status

    @abc.abstractmethod
    def lookahead(self, U: Values) -> Table:
        """The value of each action, given those of the next states.

        It must equal the model's `R` at terminal states and unavailable actions.
        """

    def combine(self, Q: Table) -> Values:
        """State values from action values."""
        return Q.max(1)

    def policy(self, Q: Table, slack: Any = 0) -> PolicyTable:
        """The policy that attains `combine(Q)`, to within `slack`."""
        return first_best(Q, slack)

    def bonus(self) -> Values | float:
        """The most that `combine` adds to the best action's value."""
        return 0.0

    def rounding(self, before: Scalar, after: Scalar) -> Scalar:
        """The most that a backup errs, given the largest magnitudes that go in and come out."""
        return self.model.rounding.of_backup(before, after)

    def at_state(self, U: Values, state: Int[Array, ""]) -> Scalar:
        """One state's part of a backup."""
        return self.combine(self.lookahead(U))[state]

    def by_action(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        """A shape for the states, and `lookahead` from that shape to `[action, *shape]`."""
        return self.model.terminal.shape, lambda U: self.lookahead(U).T

    def changed(self, change: Callable[[Model], Model]) -> Self:
        """The same backup of `change(model)`."""
        return dataclasses.replace(self, model=change(self.model))

    def under(self, policy: PolicyTable) -> Callable[[Values], Values]:
        """The backup near a fixed point whose policy this is, for its derivative."""
        if not self.greedy:
            return lambda U: self.combine(self.lookahead(U))
        if self.affine:
            return self.model.under(policy).sweep
        return lambda U: rows_of(self.lookahead(U), policy)[:, 0]

    def tangent_solver(self, U: Values, policy: PolicyTable) -> LinearSolver:
        """Solves with the Jacobian of `U - under(policy)(U)`.

        Only an affine backup has the model's own Jacobian. For any other, a series of the true
        one is summed.
        """
        if not self.affine:
            return series_solver(U)
        chain = self.model.under(policy)
        return chain.operator.tangent_solver(chain.discounts, U)

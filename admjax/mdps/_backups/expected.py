"""The book's backup, `U = max_a (R + gamma T U)` (section 7.5)."""

from collections.abc import Callable
from typing import ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, Int

from ...models._operators import Scalar, Table, Values
from .base import Backup


@final
class ExpectedBackup(Backup):
    """The best expected value. Its shortcuts read the model, so a new backup extends `Backup`."""

    affine: ClassVar[bool] = True

    def lookahead(self, U: Values) -> Table:
        return self.model.lookahead(U)

    def at_state(self, U: Values, state: Int[Array, ""]) -> Scalar:
        model = self.model
        return (model.R[state] + model.gamma * model.operator.expect_from(U, state)).max()

    def by_action(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        model = self.model
        if not (lattice := model.operator.lattice()):
            return super().by_action()
        shape = model.n_actions, *lattice.shape
        R = lattice.rewards if model.own_rewards else None
        R = model.R.T.reshape(shape) if R is None else R
        return lattice.shape, lambda U: jnp.broadcast_to(R + model.gamma * lattice.expect(U), shape)

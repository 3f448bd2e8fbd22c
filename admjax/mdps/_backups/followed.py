"""Any backup as that of a fixed policy, `U = sum_a policy(a | s) Q(s, a)`."""

import jax.numpy as jnp

from ..._numerics.summation import row_sum
from ...models._operators import Table, Values, rows_of
from .._model.model import PolicyTable
from .base import Backup


class FollowedBackup(Backup):
    """Has one action, which is to follow `choices` in the `whole` backup."""

    whole: Backup
    choices: PolicyTable

    def lookahead(self, U: Values) -> Table:
        model, Q = self.model, self.whole.lookahead(U)
        if self.choices.ndim == 1:
            Q = rows_of(Q, self.choices)
        else:
            Q = jnp.where(self.whole.model.available, Q, 0)
            Q = row_sum(jnp.multiply, self.choices, Q)[:, None]
        return jnp.where(model.available & ~model.terminal[:, None], Q, model.R)


def followed(backup: Backup, policy: PolicyTable) -> Backup:
    """The backup of the policy's chain. Only for an expectation may the rows be mixed first."""
    chain = backup.changed(lambda model: model.under(policy, with_rounding=True))
    return chain if backup.affine else FollowedBackup(backup, policy, model=chain.model)

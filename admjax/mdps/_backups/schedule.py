"""A backup for each step of a horizon."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import take
from .base import Backup


class Schedule(eqx.Module):
    """The backups of the different stages along a first axis, and which of them each step takes.

    Attributes:
        rewards: Stand in for the stages' own.
    """

    backups: Backup
    order: Int[Array, " t"]
    rewards: Float[Array, "t s a"] | None = None

    def at(self, time: Int[Array, ""] | int) -> Backup:
        """The backup of this step."""
        time = jnp.asarray(time, jnp.int32)
        backup = jax.tree.map(lambda stack: _item(stack, self.order[time]), self.backups)
        if self.rewards is None:
            return backup
        model = backup.model
        used = model.available & ~model.terminal[:, None]
        R = jnp.where(used, _item(self.rewards, time), model.R)
        return backup.changed(lambda model: model.changed(R=R))


def _item(stack: Array, index: Int[Array, ""]) -> Array:
    """A gather, whose transpose adds in place. That of a slice would fill a stack at each step."""
    return take(stack, index[None])[0]

"""How far rounding can move a backup, and how close an answer must come by default."""

from typing import NamedTuple

import jax.numpy as jnp

from ..._numerics.arrays import unit_roundoff
from ..._numerics.summation import row_sum
from ...models._operators import Actions, Scalar, Table, cancelled_in_mean, rows_of

# The default tolerance, as a share of the largest value.
DEFAULT_ACCURACY = 5e-9
# By default, an answer that rounding may have moved by more than this share is refused.
LOOSEST_ACCURACY = 0.02


class Rounding(NamedTuple):
    """What bounds the rounding error of a backup.

    Attributes:
        miss: How far a row's sum may be from 1.
        terms: The most roundings that a term of an expectation suffers.
        reward_terms: The same for an expected reward, counting the rounding of the input.
        reward_size: The largest expected reward, in magnitude.
        cancelled: The most that cancels between the outcomes of an expected reward.
        cancelled_at: The same for each state and action.
    """

    miss: Scalar
    terms: Scalar
    reward_terms: Scalar
    reward_size: Scalar
    cancelled: Scalar
    cancelled_at: Table

    def of_backup(self, before: Scalar, after: Scalar) -> Scalar:
        """The most that a backup errs, given the largest magnitudes that go in and come out.

        A huge penalty does not count: an action that attains the maximum has a reward no larger
        than the two together.
        """
        reward = jnp.minimum(self.reward_size, before + after) + self.cancelled
        count = (self.terms + 1) * before + after + self.reward_terms * reward
        underflow = jnp.where(count > 0, (self.terms + 3) * jnp.finfo(before.dtype).tiny, 0)
        return 1.01 * unit_roundoff(before.dtype) * count + underflow

    def of_rewards(self, R: Table) -> Table:
        """The most that each expected reward errs."""
        sizes = jnp.where(jnp.isneginf(R), 0, abs(R)) + self.cancelled_at
        return 1.01 * unit_roundoff(sizes.dtype) * self.reward_terms * sizes

    def of_entries(self, R: Table, sizes: Table) -> Table:
        """The most that each entry of a lookahead errs, given its `term_sizes`."""
        each = 1.01 * unit_roundoff(sizes.dtype) * sizes + jnp.finfo(sizes.dtype).tiny
        return jnp.where(sizes > 0, (self.terms + 2) * each, 0) + self.of_rewards(R)

    def under(self, R: Table, policy: Actions | Table) -> "Rounding":
        """The same for the chain of a policy."""
        if policy.ndim == 1:
            return self._replace(cancelled_at=rows_of(self.cancelled_at, policy))
        extra = policy.shape[1] + 1
        between = cancelled_in_mean(policy, jnp.where(jnp.isneginf(R), 0, R))
        within = row_sum(jnp.multiply, policy, self.cancelled_at)
        return self._replace(
            miss=self.miss + extra * unit_roundoff(policy.dtype),
            terms=self.terms + extra,
            reward_terms=self.reward_terms + extra,
            cancelled=self.cancelled + between.max(),
            cancelled_at=(between + within)[:, None],
        )

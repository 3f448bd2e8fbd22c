"""R-MAX: optimism about what has not been tried enough (book, section 16.3)."""

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from ...core import Spec
from .._schedules import Rate, Scalar
from .._tabular import rate_option, real_option
from .maximum_likelihood import CertaintyEquivalent, Estimate


class RMax(CertaintyEquivalent):
    """`MaximumLikelihood` that takes a pair to pay `max_reward` for ever until it is well tried.

    That optimism does the exploring (Brafman and Tennenholtz, 2002; book, section 16.3).

    Args:
        m: The visits after which a pair's counts are trusted.
        max_reward: The largest reward. A larger one is an error. The other arguments are
            `MaximumLikelihood`'s, with a default `epsilon` of 0.
    """

    m: Scalar = real_option("m", 10, least=1)
    max_reward: Scalar = real_option("max_reward", 1.0, least=0)
    epsilon: Rate = rate_option("epsilon", 0.0)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Estimate:
        return self._first_memory(spec, jnp.ceil(self.m), self.max_reward)

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike]:
        return -jnp.inf, self.max_reward

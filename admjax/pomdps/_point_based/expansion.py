"""Ways to grow a set of beliefs (book, section 21.7)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from ..._numerics.random import sampling
from ..._numerics.xla.programs import jit
from ...core import Uniform
from ...core._interfaces import from_key
from ...models import DiscretePOMDP
from .._checks import as_beliefs, check_model
from .value_iteration import Beliefs


def random_belief_expansion(pomdp: DiscretePOMDP, beliefs: Any, *, key: PRNGKeyArray) -> Beliefs:
    """`beliefs`, then where one random action leads from each. Rows may repeat."""
    check_model(pomdp, discounted=False)
    return _expand_at_random(pomdp, as_beliefs(pomdp, beliefs), key)


def exploratory_belief_expansion(
    pomdp: DiscretePOMDP, beliefs: Any, *, key: PRNGKeyArray
) -> Beliefs:
    """`beliefs`, then a successor of each: of one draw for every action, the farthest from the set.

    Distance is in the L1 norm. A row repeats another only if no draw gave a new belief.
    """
    check_model(pomdp, discounted=False)
    return _expand_outwards(pomdp, as_beliefs(pomdp, beliefs), key)


def _successor(pomdp: DiscretePOMDP, belief: Array, action: Array, noise: Array) -> Array:
    posteriors, chances = pomdp._lookahead(belief, action)
    return posteriors[sampling.pick(chances, noise)]


@jit
def _expand_at_random(pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray) -> Beliefs:
    choice, draws = from_key(Uniform((2, len(beliefs))), key, beliefs.dtype)
    actions = (choice * pomdp.n_actions).astype(jnp.int32)
    reached = jax.vmap(_successor, (None, 0, 0, 0))(pomdp, beliefs, actions, draws)
    return jnp.concatenate([beliefs, reached])


@jit
def _expand_outwards(pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray) -> Beliefs:
    count, actions = len(beliefs), jnp.arange(pomdp.n_actions)
    draws = from_key(Uniform((count, pomdp.n_actions)), key, beliefs.dtype)

    def add(at: Array, known: Beliefs) -> Beliefs:
        tried = jax.vmap(_successor, (None, None, 0, 0))(pomdp, known[at], actions, draws[at])
        distances = abs(tried[:, None] - known[None]).sum(-1).min(1)
        return known.at[count + at].set(tried[jnp.argmax(distances)])

    return lax.fori_loop(0, count, add, jnp.concatenate([beliefs, beliefs]))

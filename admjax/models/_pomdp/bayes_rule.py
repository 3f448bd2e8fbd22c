"""Bayes' rule on a finite POMDP, with no state lost to underflow however long the evidence runs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import dot, is_traced, to_device
from ..._numerics.wide import LOWEST, Wide, least_unpacked, packed, unpacked, widened
from ..._numerics.xla.batching import in_any_member
from ..._numerics.xla.programs import jit
from ...core._pytrees import stored_as
from .._checks.underflow import decode_underflow
from .._mdp.dense import DiscreteMDP
from .products import Stored, forward, overflow_of

Index = Int[ArrayLike, ""]

# Up to this many states, a scale for each next state costs less than asking if it is needed.
_FEW_STATES = 16


@stored_as("models.Posterior")
class Posterior(NamedTuple):
    """A belief after an observation, and the probability that the observation had."""

    belief: Float[Array, "*observations s"]
    probability: Float[Array, "*observations"]


def as_belief(given: Any, dtype: Any) -> Float[Array, " s"]:
    """Probabilities in `dtype`. Those that it cannot hold as they are get packed, and not lost."""
    if not (is_traced(given) or isinstance(given, Array)):
        given = np.asarray(given, float)
        # A packed entry that went through a list is still a number of the narrower type.
        lost = (given > 0) & (given < least_unpacked(dtype)) & (given.astype(dtype) != given)
        if lost.any():
            mantissa, exponent = np.frexp(given)
            exact = _packed(Wide(2 * mantissa.astype(dtype), exponent - 1))
            return jnp.where(lost, exact, given.astype(dtype))
    return to_device(given, dtype)


@jit
def repacked(probs: Float[Array, " s"]) -> Float[Array, " s"]:
    """A start distribution as a packed belief."""
    return packed(decode_underflow(probs))


@jit
def predict(mdp: Stored, belief: Array, action: Index) -> Float[Array, " s"]:
    """`predicted`, of a packed belief."""
    return packed(predicted(mdp, unpacked(belief), action))


@jit
def update(mdp: Stored, belief: Array, action: Index, likelihoods: Array) -> Posterior:
    """`likelihoods * (belief @ T[:, action])`, normalised, for a packed belief."""
    posterior, chance = corrected(predicted(mdp, unpacked(belief), action), likelihoods)
    # A chance of 0 means that the observation is impossible.
    least = jnp.where(chance.mantissa > 0, jnp.finfo(belief.dtype).tiny, -jnp.inf)
    return Posterior(packed(posterior), jnp.maximum(chance.at_scale(0), least))


def plain_update(moved: Float[Array, " s"], likelihoods: Float[Array, " s"]) -> Posterior:
    """`corrected` in plain floats, which may underflow."""
    total = dot(moved, likelihoods)
    belief = moved * likelihoods / jnp.where(total > 0, total, 1)
    return Posterior(jnp.where(total > 0, belief, moved), total)


def predicted(mdp: Stored, belief: Wide, action: Index) -> Wide:
    """`belief @ T[:, action]`."""
    if mdp.n_states <= _FEW_STATES:
        return _by_next_state(mdp, belief, action)
    # On this scale no entry is below 1, so its product with a probability cannot underflow.
    scale = np.finfo(belief.mantissa.dtype).minexp * 2 // 3
    return lax.cond(
        in_any_member((belief.exponent < scale).any()),
        jax.checkpoint(lambda: _by_next_state(mdp, belief, action)),
        lambda: widened(forward(mdp, belief.at_scale(scale), action), scale),
    )


def corrected(belief: Wide, likelihoods: Float[Array, " s"]) -> tuple[Wide, Wide]:
    """The posterior, or `belief` if the observation is impossible; and the chance that it had."""
    joint = widened(belief.mantissa * likelihoods, belief.exponent)
    top = _scale(joint.rank().max())
    total = joint.at_scale(top).sum()
    posterior = widened(joint.mantissa / jnp.where(total > 0, total, 1), joint.exponent - top)
    kept = jax.tree.map(lambda new, old: jnp.where(total > 0, new, old), posterior, belief)
    return kept, widened(total, top)


def _by_next_state(mdp: Stored, belief: Wide, action: Index) -> Wide:
    """Each next state's sum is taken on the scale of the likeliest state that leads to it."""
    column = Wide(belief.mantissa[:, None], belief.exponent[:, None])
    if isinstance(mdp, DiscreteMDP):
        probs = mdp.T[:, action]
        top = _scale(jnp.where(probs != 0, column.rank(), 2 * LOWEST).max(0))
        return widened((probs * column.at_scale(top[None])).sum(0), top)
    parts = [(column, mdp.probs[:, action], mdp.successors[:, action])]
    if mdp.overflow is not None:
        states, probs = overflow_of(mdp, action)
        parts.append((Wide(*(part[states] for part in belief)), probs, mdp.overflow.successors))
    top, total = jnp.full_like(belief.exponent, 2 * LOWEST), jnp.zeros_like(belief.mantissa)
    for source, probs, reached in parts:
        top = top.at[reached].max(jnp.where(probs != 0, source.rank(), 2 * LOWEST))
    top = _scale(top)
    for source, probs, reached in parts:
        total = total.at[reached].add(probs * source.at_scale(top[reached]))
    return widened(total, top)


def _scale(rank: Int[Array, "..."]) -> Int[Array, "..."]:
    """The exponent on which to add terms whose highest rank this is."""
    return jnp.where(rank < LOWEST, 0, rank)


_packed = jit(packed)

"""The backup of alpha vectors at chosen beliefs (book, section 21.4)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import dot, stop_gradients, unit_roundoff
from ..._numerics.ties import first_best
from ...models import DiscretePOMDP
from .._bounds.blind import worst_state_vector
from .._controllers.chains import GraphChain
from .._policies.plans import PolicyGraph
from .._rounding import noise

Beliefs = Float[Array, "n s"]
Vectors = Float[Array, "n s"]
# For each vector: its action, and the vector that it goes on with after each observation.
Choices = tuple[Int[Array, " n"], Int[Array, "n o"]]
# Beliefs are backed up in groups, to keep the table of scores to about this many entries.
_SCORES_AT_ONCE = 2**24


class Nodes(NamedTuple):
    """A vector for each belief, and its first action."""

    alphas: Vectors
    actions: Int[Array, " n"]


def choose_backup(pomdp: DiscretePOMDP, alphas: Vectors, belief: Array) -> tuple[Array, Array]:
    """The best action at `belief`, and the best vector after each of its observations."""
    predicted = jax.vmap(pomdp.predict, (None, 0))(belief, jnp.arange(pomdp.n_actions))
    scores = dot(predicted[:, None, :] * pomdp.O.mT, alphas.T)
    Q = dot(belief, pomdp.R) + pomdp.gamma * scores.max(-1).sum(-1)
    action = first_best(Q)
    return action, jnp.argmax(scores[action], -1).astype(jnp.int32)


def choose_backups(pomdp: DiscretePOMDP, alphas: Vectors, beliefs: Beliefs) -> Choices:
    """The same at every belief."""
    pomdp, alphas = stop_gradients((pomdp, alphas))
    each = pomdp.n_actions * pomdp.n_observations * max(alphas.shape)
    group = min(max(_SCORES_AT_ONCE // each, 1), len(beliefs))
    if group == len(beliefs):
        return jax.vmap(lambda belief: choose_backup(pomdp, alphas, belief))(beliefs)
    return lax.map(lambda belief: choose_backup(pomdp, alphas, belief), beliefs, batch_size=group)


def back_up_choices(inputs: tuple[DiscretePOMDP, Choices], alphas: Vectors) -> Vectors:
    """The backups that the choices describe."""
    chain = GraphChain(inputs[0], [PolicyGraph(*inputs[1])])
    return (chain.rewards() + chain.ahead(alphas[..., None]))[..., 0]


def first_nodes(pomdp: DiscretePOMDP, count: int) -> Nodes:
    """Copies of the vector of `best_action_worst_state`."""
    return Nodes(*(part.repeat(count, 0) for part in worst_state_vector(pomdp)))


def best_nodes(nodes: Nodes, beliefs: Beliefs) -> Nodes:
    """The best of the nodes at each belief."""
    chosen = dot(beliefs, stop_gradients(nodes.alphas).T).argmax(1)
    return Nodes(nodes.alphas[chosen], nodes.actions[chosen])


def gains(beliefs: Beliefs, new: Nodes, old: Nodes) -> tuple[Float[Array, " n"], ...]:
    """The change in the value of each belief, and what of it may be rounding."""
    after, before = (best_nodes(stop_gradients(nodes), beliefs).alphas for nodes in (new, old))
    return (beliefs * (after - before)).sum(1), (beliefs * noise(after)).sum(1)


def is_settled(gain: Array, rounding: Array) -> Bool[Array, ""]:
    """Whether none of these `gains` is worth another sweep."""
    return (gain <= rounding * max(8, 1e-10 / unit_roundoff(gain.dtype))).all()

"""Randomised point-based value iteration (book, section 21.5)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from ..._numerics.arrays import dot, stop_gradients, unit_roundoff
from ..._numerics.xla.programs import filter_jit, jit
from ...core._errors import as_count
from ...models import DiscretePOMDP
from .._bounds.action_vectors import as_bound
from .._bounds.sweeps import Swept, bound_of
from .._checks import as_beliefs, check_endless
from .._policies.solution import Bound
from .._rounding import roundings, with_sizes
from .value_iteration import (
    Beliefs,
    Nodes,
    Vectors,
    choose_backup,
    first_nodes,
    gains,
    improving_sweep,
    is_settled,
    until_settled,
)


def perseus(
    pomdp: DiscretePOMDP,
    beliefs: Any,
    *,
    key: PRNGKeyArray,
    iterations: int | None = None,
    throw: bool = True,
) -> Bound:
    """Randomised point-based value iteration, which needs fewer backups for many beliefs.

    A round backs up beliefs in random order, and skips those that its new vectors already serve
    as well as the last round did. There is a row for each belief, so vectors repeat. Once the
    rounds gain no more, it ends as `point_based_value_iteration` does, and has its derivative. It
    works under `jit` and `vmap`.

    Args:
        pomdp: The model.
        beliefs: One belief in each row.
        key: Draws the order.
        iterations: Make exactly this many rounds and nothing else. They have no derivative.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.
    """
    pomdp = check_endless(pomdp, throw)
    beliefs = stop_gradients(as_beliefs(pomdp, beliefs))
    if iterations is None:
        return bound_of(_until_settled, -1, pomdp, beliefs, key, throw, count=None, throw=throw)
    return _counted_rounds(pomdp, beliefs, key, jnp.int32(as_count("iterations", iterations)))


def _round(
    key: PRNGKeyArray, pomdp: DiscretePOMDP, beliefs: Beliefs, old: Nodes, number: Array
) -> Nodes:
    """Back up beliefs in random order, until every one is served as well as it was."""
    slots, scores = jnp.arange(len(beliefs)), dot(beliefs, old.alphas.T)
    order = jax.random.uniform(jax.random.fold_in(key, number), slots.shape)
    share = roundings(pomdp) * unit_roundoff(beliefs.dtype)

    def back_up(state: tuple[Vectors, Array, Array]) -> tuple[Vectors, Array, Array]:
        alphas, actions, waiting = state
        at = jnp.argmax(jnp.where(waiting, order, -1))
        action, successors = choose_backup(pomdp, old.alphas, beliefs[at])
        alpha, size = with_sizes(pomdp.backup, action, old.alphas[successors])
        alpha, kept = alpha - share * size, jnp.argmax(scores[at])
        better = dot(beliefs[at], alpha) >= scores[at, kept]
        alpha = jnp.where(better, alpha, old.alphas[kept])
        action = jnp.where(better, action, old.actions[kept])
        # Every slot still waiting takes the vector, and keeps it if it is now served.
        alphas = jnp.where(waiting[:, None], alpha[None], alphas)
        served = (dot(beliefs, alpha) >= scores.max(1)) | (slots == at)
        return alphas, jnp.where(waiting, action, actions), waiting & ~served

    everyone = old.alphas, old.actions, jnp.ones(len(beliefs), bool)
    return Nodes(*lax.while_loop(lambda state: state[2].any(), back_up, everyone)[:2])


@jit
def _counted_rounds(
    pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray, rounds: Array
) -> Bound:
    def step(number: Array, carry: tuple[Nodes, Nodes]) -> tuple[Nodes, Nodes]:
        return _round(key, pomdp, beliefs, carry[0], number), carry[0]

    nodes, before = lax.fori_loop(0, rounds, step, (first_nodes(pomdp, len(beliefs)),) * 2)
    # A round may skip the very beliefs that could still gain, so all are tried once more.
    settled = is_settled(*gains(beliefs, improving_sweep(pomdp, beliefs, nodes, rounds), nodes))
    swept = Swept(nodes.alphas, abs(gains(beliefs, nodes, before)[0]).max(), rounds, settled)
    return as_bound(pomdp, swept, nodes.actions)


@filter_jit
def _until_settled(
    pomdp: DiscretePOMDP, given: Beliefs, key: PRNGKeyArray, throw: bool, _: None
) -> Bound:
    return until_settled(pomdp, given, throw, functools.partial(_round, key))

"""Lower bounds from backups at chosen beliefs, and ways to choose them (book, 21.4 to 21.7)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics import sampling
from .._numerics.arrays import dot, frozen, unit_roundoff
from .._numerics.programs import filter_jit, jit
from ..core._errors import as_count
from ..models import DiscretePOMDP
from ..models._pomdp_products import backward
from ._bounds import as_bound, worst_state_vector
from ._policies import require_pomdp
from ._solution import Bound
from ._sweeps import (
    Swept,
    as_beliefs,
    check_endless,
    check_model,
    noise,
    settle,
    sweeps_to_forget,
)

Beliefs = Float[Array, "n s"]
Vectors = Float[Array, "n s"]
# For each vector: its action, and the vector that it goes on with after each observation.
Choices = tuple[Int[Array, " n"], Int[Array, "n o"]]
# Beliefs are backed up in groups, to keep the table of scores to about this many entries.
_SCORES_AT_ONCE = 2**24


def point_based_value_iteration(
    pomdp: DiscretePOMDP, beliefs: Any, *, iterations: int | None = None, throw: bool = True
) -> Bound:
    """A lower bound with one vector for each belief: every sweep backs all of them up.

    It starts from `best_action_worst_state`. The sweeps need not settle, so they stop once the
    start is forgotten, and `.converged` tells. The last sweep's choices form a controller, whose
    exact values are returned: the policy earns them, and their derivative is implicit. It works
    under `jit` and `vmap`.

    Args:
        pomdp: The model.
        beliefs: One belief in each row.
        iterations: Return the vectors after exactly this many sweeps. Their derivative is that
            of the sweeps.
        throw: Whether a model that is not valid raises a `RuntimeError`, or gives NaN.

    Example:
        >>> import jax, admjax as adm
        >>> beliefs = [[x / 20, 1 - x / 20] for x in range(21)]
        >>> def value(accuracy):
        ...     fork = adm.problems.fork(accuracy=accuracy)
        ...     return adm.pomdps.point_based_value_iteration(fork, beliefs).value
        >>> [round(float(x), 1) for x in jax.value_and_grad(value)(0.85)]
        [27.1, 207.2]
    """
    pomdp = check_endless(pomdp, throw)
    beliefs = frozen(as_beliefs(pomdp, beliefs))
    if iterations is None:
        return _until_settled(pomdp, beliefs)
    return _counted(pomdp, beliefs, as_count("iterations", iterations))


def perseus(
    pomdp: DiscretePOMDP,
    beliefs: Any,
    *,
    key: PRNGKeyArray,
    iterations: int = 300,
    throw: bool = True,
) -> Bound:
    """Randomised point-based value iteration, which needs fewer backups for many beliefs.

    A round backs up beliefs in random order, and skips those that its new vectors already serve
    as well as the last round did. There is a row for each belief, so vectors repeat. It works
    under `jit` and `vmap`, and has no derivative.

    Args:
        pomdp: The model.
        beliefs: One belief in each row.
        key: Draws the order.
        iterations: The number of rounds.
        throw: Whether a model that is not valid raises a `RuntimeError`, or gives NaN.
    """
    pomdp = check_endless(pomdp, throw)
    rounds = jnp.int32(as_count("iterations", iterations))
    return _perseus(pomdp, as_beliefs(pomdp, beliefs), key, rounds)


def random_belief_expansion(pomdp: DiscretePOMDP, beliefs: Any, *, key: PRNGKeyArray) -> Beliefs:
    """`beliefs`, then where one random action leads from each. Rows may repeat."""
    require_pomdp(pomdp)
    check_model(pomdp, discounted=False)
    return _expand_at_random(pomdp, as_beliefs(pomdp, beliefs), key)


def exploratory_belief_expansion(
    pomdp: DiscretePOMDP, beliefs: Any, *, key: PRNGKeyArray
) -> Beliefs:
    """`beliefs`, then a successor of each: of one draw for every action, the farthest from the set.

    Distance is in the L1 norm. A row repeats another only if no draw gave a new belief.
    """
    require_pomdp(pomdp)
    check_model(pomdp, discounted=False)
    return _expand_outwards(pomdp, as_beliefs(pomdp, beliefs), key)


def _choose(pomdp: DiscretePOMDP, alphas: Vectors, belief: Array) -> tuple[Array, Array]:
    """The best action at `belief`, and the best vector after each of its observations."""
    predicted = jax.vmap(pomdp.predict, (None, 0))(belief, jnp.arange(pomdp.n_actions))
    scores = dot(predicted[:, None, :] * pomdp.O.mT, alphas.T)
    Q = dot(belief, pomdp.R) + pomdp.gamma * scores.max(-1).sum(-1)
    action = jnp.argmax(Q).astype(jnp.int32)
    return action, jnp.argmax(scores[action], -1).astype(jnp.int32)


def _choose_all(pomdp: DiscretePOMDP, alphas: Vectors, beliefs: Beliefs) -> Choices:
    pomdp, alphas = frozen((pomdp, alphas))
    each = pomdp.n_actions * pomdp.n_observations * max(alphas.shape)
    group = min(max(_SCORES_AT_ONCE // each, 1), len(beliefs))
    if group == len(beliefs):
        return jax.vmap(lambda belief: _choose(pomdp, alphas, belief))(beliefs)
    return lax.map(lambda belief: _choose(pomdp, alphas, belief), beliefs, batch_size=group)


def _follow(inputs: tuple[DiscretePOMDP, Choices], alphas: Vectors) -> Vectors:
    """The backups that the choices describe."""
    pomdp, (actions, successors) = inputs
    # Each action's table meets all vectors in one product, and is not copied for each.
    later = (pomdp.O[actions].mT * alphas[successors]).sum(1)
    moved = jax.vmap(backward, (None, None, 0))(pomdp.mdp, later.T, jnp.arange(pomdp.n_actions))
    return pomdp.R.T[actions] + pomdp.gamma * moved[actions, :, jnp.arange(len(actions))]


def _first(pomdp: DiscretePOMDP, count: int) -> tuple[Vectors, Choices]:
    vector, action = worst_state_vector(pomdp)
    stay = jnp.zeros((count, pomdp.n_observations), jnp.int32)
    return vector.repeat(count, 0), (action.repeat(count), stay)


def _gain(beliefs: Beliefs, new: Vectors, old: Vectors) -> Float[Array, ""]:
    """The largest change in the value of a belief."""
    return lax.stop_gradient(abs(dot(beliefs, new.T).max(1) - dot(beliefs, old.T).max(1)).max())


@filter_jit
def _counted(pomdp: DiscretePOMDP, beliefs: Beliefs, count: int) -> Bound:
    def sweep(_: Array, carry: tuple[Vectors, Vectors, Array]) -> tuple[Vectors, Vectors, Array]:
        choices = _choose_all(pomdp, carry[0], beliefs)
        return _follow((pomdp, choices), carry[0]), carry[0], choices[0]

    first, (actions, _) = _first(pomdp, len(beliefs))
    step = jax.checkpoint(sweep)  # pyright: ignore[reportPrivateImportUsage]
    alphas, before, actions = lax.fori_loop(0, count, step, (first, first, actions))
    residual = _gain(beliefs, alphas, before)
    swept = Swept(alphas, residual, jnp.int32(count), residual <= _settled(alphas))
    return as_bound(pomdp, swept, actions)


@jit
def _until_settled(pomdp: DiscretePOMDP, beliefs: Beliefs) -> Bound:
    model = frozen(pomdp)
    most = sweeps_to_forget(model.gamma)

    def unsettled(carry: tuple[Vectors, Vectors, Choices, Array]) -> Bool[Array, ""]:
        alphas, before, _, count = carry
        return (count == 0) | ((abs(alphas - before).max() > noise(alphas)) & (count < most))

    def sweep(carry: tuple[Vectors, Vectors, Choices, Array]) -> tuple[Any, ...]:
        choices = _choose_all(model, carry[0], beliefs)
        return _follow((model, choices), carry[0]), carry[0], choices, carry[3] + 1

    first, choices = _first(model, len(beliefs))
    start = first, first, choices, jnp.int32(0)
    alphas, before, choices, count = lax.while_loop(unsettled, sweep, start)
    residual = _gain(beliefs, alphas, before)
    exact = settle(_follow, pomdp, choices, alphas, -1).values
    return as_bound(pomdp, Swept(exact, residual, count, residual <= _settled(alphas)), choices[0])


def _settled(alphas: Vectors) -> Float[Array, ""]:
    return noise(alphas) * max(8, 1e-10 / unit_roundoff(alphas.dtype))


@jit
def _perseus(pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray, rounds: Array) -> Bound:
    slots = jnp.arange(len(beliefs))

    def round_(number: Array, carry: tuple[Vectors, Array, Vectors]) -> tuple[Any, ...]:
        old, old_actions, _ = carry
        scores = dot(beliefs, old.T)
        order = jax.random.uniform(jax.random.fold_in(key, number), slots.shape)

        def back_up(state: tuple[Vectors, Array, Array]) -> tuple[Vectors, Array, Array]:
            alphas, actions, waiting = state
            at = jnp.argmax(jnp.where(waiting, order, -1))
            action, successors = _choose(pomdp, old, beliefs[at])
            alpha, kept = pomdp.backup(action, old[successors]), jnp.argmax(scores[at])
            better = dot(beliefs[at], alpha) >= scores[at, kept]
            alpha = jnp.where(better, alpha, old[kept])
            action = jnp.where(better, action, old_actions[kept])
            # Every slot still waiting takes the vector, and keeps it if it is now served.
            alphas = jnp.where(waiting[:, None], alpha[None], alphas)
            served = (dot(beliefs, alpha) >= scores.max(1)) | (slots == at)
            return alphas, jnp.where(waiting, action, actions), waiting & ~served

        everyone = old, old_actions, jnp.ones(len(beliefs), bool)
        return *lax.while_loop(lambda state: state[2].any(), back_up, everyone)[:2], old

    first, (actions, _) = _first(pomdp, len(beliefs))
    alphas, actions, before = lax.fori_loop(0, rounds, round_, (first, actions, first))
    # A round may skip the very beliefs that could still gain, so all are tried once more.
    residual = _gain(beliefs, alphas, before)
    tried = _follow((pomdp, _choose_all(pomdp, alphas, beliefs)), alphas)
    settled = _gain(beliefs, jnp.concatenate([alphas, tried]), alphas) <= _settled(alphas)
    return as_bound(pomdp, Swept(alphas, residual, rounds, settled), actions)


def _successor(pomdp: DiscretePOMDP, belief: Array, action: Array, noise: Array) -> Array:
    posteriors, chances = pomdp.posteriors(belief, action)
    return posteriors[sampling.pick(chances, noise)]


@jit
def _expand_at_random(pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray) -> Beliefs:
    choice, draws = jax.random.uniform(key, (2, len(beliefs)), beliefs.dtype)
    actions = (choice * pomdp.n_actions).astype(jnp.int32)
    reached = jax.vmap(_successor, (None, 0, 0, 0))(pomdp, beliefs, actions, draws)
    return jnp.concatenate([beliefs, reached])


@jit
def _expand_outwards(pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray) -> Beliefs:
    count, actions = len(beliefs), jnp.arange(pomdp.n_actions)
    draws = jax.random.uniform(key, (count, pomdp.n_actions), beliefs.dtype)

    def add(at: Array, known: Beliefs) -> Beliefs:
        tried = jax.vmap(_successor, (None, None, 0, 0))(pomdp, known[at], actions, draws[at])
        distances = abs(tried[:, None] - known[None]).sum(-1).min(1)
        return known.at[count + at].set(tried[jnp.argmax(distances)])

    return lax.fori_loop(0, count, add, jnp.concatenate([beliefs, beliefs]))

"""Lower bounds from backups at chosen beliefs, and ways to choose them (book, 21.4 to 21.7)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import dot, stop_gradients, unit_roundoff
from ..._numerics.implicit import nan_unless, with_derivatives
from ..._numerics.random import sampling
from ..._numerics.xla.programs import filter_jit, jit
from ...core import Uniform
from ...core._errors import as_count, raise_if
from ...core._interfaces import from_key
from ...models import DiscretePOMDP
from ...models._pomdp import backward
from .._bounds.offline import as_bound, worst_state_vector
from .._bounds.sweeps import (
    Swept,
    as_beliefs,
    bound_of,
    check_endless,
    check_model,
    is_fine,
    noise,
    roundings,
    settle,
    sweeps_to_forget,
    with_sizes,
)
from .._policies.belief_policies import require_pomdp
from .._policies.solution import Bound

Beliefs = Float[Array, "n s"]
Vectors = Float[Array, "n s"]
# For each vector: its action, and the vector that it goes on with after each observation.
Choices = tuple[Int[Array, " n"], Int[Array, "n o"]]
# Beliefs are backed up in groups, to keep the table of scores to about this many entries.
_SCORES_AT_ONCE = 2**24
# So many of the beliefs that the policy meets join the given ones, and are listed anew so often.
_MET, _MOST_LISTS = 32, 8
# A derivative is that of a controller, which may fall short of the value by this share at most.
_MOST_SHORTFALL = 1e-2
# So many sweeps come before that controller, to make up what it loses by closing the loop.
_LEAD_IN = 32


class _Nodes(NamedTuple):
    """A vector for each belief, and its first action."""

    alphas: Vectors
    actions: Int[Array, " n"]


def point_based_value_iteration(
    pomdp: DiscretePOMDP, beliefs: Any, *, iterations: int | None = None, throw: bool = True
) -> Bound:
    """A lower bound with a vector for each belief: every sweep backs all of them up.

    It starts from `best_action_worst_state`. A belief keeps its vector unless the backup is as
    good, so the values rise until they settle. The 32 beliefs that the policy is likeliest to meet
    from the start join the given ones, and their vectors come last.

    It works under `jit` and `vmap`. The derivative is implicit: it is that of the controller which
    the last choices form, and is refused if that earns 1% less than `value`.

    Args:
        pomdp: The model.
        beliefs: One belief in each row.
        iterations: Make exactly this many of the book's sweeps, which replace every vector and add
            no beliefs. Their derivative is that of the sweeps.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.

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
    beliefs = stop_gradients(as_beliefs(pomdp, beliefs))
    if iterations is None:
        return bound_of(_until_settled, -1, pomdp, beliefs, None, throw, count=None, throw=throw)
    return _counted(pomdp, beliefs, as_count("iterations", iterations))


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
    pomdp, alphas = stop_gradients((pomdp, alphas))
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


def _first(pomdp: DiscretePOMDP, count: int) -> _Nodes:
    return _Nodes(*(part.repeat(count, 0) for part in worst_state_vector(pomdp)))


def _best(nodes: _Nodes, beliefs: Beliefs) -> _Nodes:
    """The best of the nodes at each belief."""
    chosen = dot(beliefs, stop_gradients(nodes.alphas).T).argmax(1)
    return _Nodes(nodes.alphas[chosen], nodes.actions[chosen])


def _gain(beliefs: Beliefs, new: _Nodes, old: _Nodes) -> tuple[Float[Array, " n"], ...]:
    """The change in the value of each belief, and what of it may be rounding."""
    after, before = (_best(stop_gradients(nodes), beliefs).alphas for nodes in (new, old))
    return (beliefs * (after - before)).sum(1), (beliefs * noise(after)).sum(1)


def _is_settled(gain: Array, rounding: Array) -> Bool[Array, ""]:
    return (gain <= rounding * max(8, 1e-10 / unit_roundoff(gain.dtype))).all()


@filter_jit
def _counted(pomdp: DiscretePOMDP, beliefs: Beliefs, count: int) -> Bound:
    def sweep(_: Array, carry: tuple[_Nodes, _Nodes]) -> tuple[_Nodes, _Nodes]:
        choices = _choose_all(pomdp, carry[0].alphas, beliefs)
        return _Nodes(_follow((pomdp, choices), carry[0].alphas), choices[0]), carry[0]

    step = jax.checkpoint(sweep)  # pyright: ignore[reportPrivateImportUsage]
    nodes, before = lax.fori_loop(0, count, step, (_first(pomdp, len(beliefs)),) * 2)
    gain, rounding = _gain(beliefs, nodes, before)
    swept = Swept(nodes.alphas, abs(gain).max(), jnp.int32(count), _is_settled(abs(gain), rounding))
    return as_bound(pomdp, swept, nodes.actions)


@jit
def _counted_rounds(
    pomdp: DiscretePOMDP, beliefs: Beliefs, key: PRNGKeyArray, rounds: Array
) -> Bound:
    def step(number: Array, carry: tuple[_Nodes, _Nodes]) -> tuple[_Nodes, _Nodes]:
        return _round(key, pomdp, beliefs, carry[0], number), carry[0]

    nodes, before = lax.fori_loop(0, rounds, step, (_first(pomdp, len(beliefs)),) * 2)
    # A round may skip the very beliefs that could still gain, so all are tried once more.
    settled = _is_settled(*_gain(beliefs, _sweep(pomdp, beliefs, nodes, rounds), nodes))
    swept = Swept(nodes.alphas, abs(_gain(beliefs, nodes, before)[0]).max(), rounds, settled)
    return as_bound(pomdp, swept, nodes.actions)


@filter_jit
def _until_settled(
    pomdp: DiscretePOMDP, given: Beliefs, key: PRNGKeyArray | None, throw: bool, _: None
) -> Bound:
    model, count = stop_gradients(pomdp), len(given) + _MET
    beliefs = jnp.vstack([given, jnp.tile(model.start, (_MET, 1))])
    nodes = _first(model, count)
    swept = Swept(nodes.alphas, jnp.zeros_like(model.gamma), jnp.int32(0), jnp.bool_(False))
    if key is not None:
        swept, nodes = _rise(functools.partial(_round, key), model, beliefs, nodes, swept)

    def extend(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        swept, old, _, lists, _ = carry
        beliefs = jnp.vstack([given, _met(model, old)])
        swept, nodes = _rise(_sweep, model, beliefs, old, swept)
        return swept, nodes, beliefs, lists + 1, _is_settled(*_gain(model.start[None], nodes, old))

    swept, nodes, beliefs, *_ = lax.while_loop(  # pyright: ignore[reportAssignmentType]
        lambda carry: (carry[3] < 2) | (carry[3] < _MOST_LISTS) & ~carry[4],
        extend,
        (swept, nodes, beliefs, jnp.int32(0), jnp.bool_(False)),
    )
    converged = swept.converged & jnp.isfinite(nodes.alphas).all() & is_fine(model)
    expression = functools.partial(_controller_values, throw)
    alphas = with_derivatives(pomdp, nodes.alphas, beliefs, converged, expression=expression)
    return as_bound(pomdp, swept._replace(values=alphas, converged=converged), nodes.actions)


def _rise(
    step: Callable[..., _Nodes], pomdp: DiscretePOMDP, beliefs: Beliefs, nodes: _Nodes, swept: Swept
) -> tuple[Swept, _Nodes]:
    """Repeat a step that lowers no value, until none has risen for about an episode."""
    most = swept.iterations + sweeps_to_forget(pomdp.gamma, 6)

    def advance(carry: tuple[Swept, _Nodes, Array]) -> tuple[Swept, _Nodes, Array]:
        swept, old, idle = carry
        new = step(pomdp, beliefs, old, swept.iterations)
        gain, rounding = _gain(beliefs, new, old)
        idle = jnp.where((gain > rounding).any(), 0, idle + 1)
        done = (idle - 8) * (1 - pomdp.gamma) > 1
        return Swept(new.alphas, gain.max(), swept.iterations + 1, done), new, idle

    return lax.while_loop(
        lambda carry: ~carry[0].converged & (carry[0].iterations < most),
        advance,
        (swept._replace(converged=jnp.bool_(False)), nodes, jnp.int32(0)),
    )[:2]


def _sweep(pomdp: DiscretePOMDP, beliefs: Beliefs, nodes: _Nodes, _: Array) -> _Nodes:
    """Each belief's backup, less its rounding, or the vector that it had if that is better."""
    choices, old = _choose_all(pomdp, nodes.alphas, beliefs), _best(nodes, beliefs)
    model, before = stop_gradients((pomdp, nodes.alphas))
    rewards = model.R.T[choices[0]]
    sizes = _follow((model, choices), abs(before)) - 2 * rewards.clip(max=0)
    alphas = _follow((pomdp, choices), nodes.alphas)
    alphas -= roundings(model) * unit_roundoff(alphas.dtype) * sizes
    worse = (beliefs * (alphas + noise(sizes) - old.alphas)).sum(1) < 0
    return _Nodes(
        jnp.where(worse[:, None], old.alphas, alphas), jnp.where(worse, old.actions, choices[0])
    )


def _round(
    key: PRNGKeyArray, pomdp: DiscretePOMDP, beliefs: Beliefs, old: _Nodes, number: Array
) -> _Nodes:
    """Back up beliefs in random order, until every one is served as well as it was."""
    slots, scores = jnp.arange(len(beliefs)), dot(beliefs, old.alphas.T)
    order = jax.random.uniform(jax.random.fold_in(key, number), slots.shape)
    share = roundings(pomdp) * unit_roundoff(beliefs.dtype)

    def back_up(state: tuple[Vectors, Array, Array]) -> tuple[Vectors, Array, Array]:
        alphas, actions, waiting = state
        at = jnp.argmax(jnp.where(waiting, order, -1))
        action, successors = _choose(pomdp, old.alphas, beliefs[at])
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
    return _Nodes(*lax.while_loop(lambda state: state[2].any(), back_up, everyone)[:2])


def _met(pomdp: DiscretePOMDP, nodes: _Nodes) -> Beliefs:
    """The start, and then one by one the likeliest new belief that the nodes' policy leads to."""

    def add(slot: Array, carry: tuple[Beliefs, Beliefs, Array]) -> tuple[Array, ...]:
        met, ahead, weights = carry
        at = weights.argmax()
        belief, weight = ahead[at], weights[at]
        met = met.at[slot].set(belief)
        action = _best(nodes, belief[None]).actions[0]
        posteriors, chances = pomdp._lookahead(belief, action)
        # The beliefs still waiting are as many as the slots, so only the heaviest are kept.
        ahead, weights = jnp.vstack([ahead, posteriors]), jnp.append(weights, weight * chances)
        known = abs(ahead[:, None] - met[None]) <= 1e-3 * met[None]
        weights, kept = lax.top_k(jnp.where(known.all(-1).any(-1), 0, weights), _MET)
        return met, ahead[kept], weights

    first = jnp.tile(pomdp.start, (_MET, 1))
    return lax.fori_loop(0, _MET, add, (first, first, jnp.ones_like(first[:, 0])))[0]


def _controller_values(
    throw: bool, pomdp: DiscretePOMDP, alphas: Vectors, beliefs: Beliefs
) -> Vectors:
    """What the choices earn if they are made for ever. It stands in for `alphas`."""
    alphas, start = stop_gradients((alphas, pomdp.start))
    choices = _choose_all(pomdp, alphas, beliefs)
    nodes = _Nodes(settle(_follow, pomdp, choices, alphas, -1).values, choices[0])
    step = jax.checkpoint(lambda count, nodes: _sweep(pomdp, beliefs, nodes, count))  # pyright: ignore[reportPrivateImportUsage]
    earned = lax.fori_loop(0, _LEAD_IN, step, nodes).alphas
    values = dot(alphas, start)
    sizes = dot(abs(alphas) + abs(stop_gradients(pomdp.R).T[choices[0]]), start)
    short = (values >= values.max() - noise(sizes)) & (
        values - dot(stop_gradients(earned), start) > _MOST_SHORTFALL * sizes
    )
    if throw:
        raise_if(short.any(), _describe_shortfall)
    return nan_unless(~short.any(), earned)


def _describe_shortfall() -> str:
    return (
        "The backups at these beliefs do not settle on a controller, so the value has no implicit "
        "derivative. Add beliefs, or pass iterations= to differentiate that many sweeps."
    )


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

"""Point-based value iteration (book, section 21.4)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import dot, stop_gradients, unit_roundoff
from ..._numerics.implicit import nan_unless, with_derivatives
from ..._numerics.ties import first_best
from ..._numerics.xla.programs import filter_jit
from ...core._errors import as_count, raise_if
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...models import DiscretePOMDP
from .._bounds.action_vectors import as_bound, worst_state_vector
from .._bounds.sweeps import Swept, bound_of, settle, sweeps_to_forget
from .._checks import as_beliefs, check_endless
from .._controllers.chains import GraphChain
from .._policies.plans import PolicyGraph
from .._policies.solution import Bound
from .._rounding import is_fine, noise, roundings

Beliefs = Float[Array, "n s"]
Vectors = Float[Array, "n s"]
# For each vector: its action, and the vector that it goes on with after each observation.
Choices = tuple[Int[Array, " n"], Int[Array, "n o"]]

# Beliefs are backed up in groups, to keep the table of scores to about this many entries.
_SCORES_AT_ONCE = 2**24
# So many of the beliefs that the policy meets join the given ones, and are listed anew so often.
_LIKELY, _MOST_LISTS = 32, 8
# A derivative is that of a controller, which may fall short of the value by this share at most.
_MOST_SHORTFALL = 1e-2
# So many sweeps come before that controller, to make up what it loses by closing the loop.
_OPEN_SWEEPS = 32
_NO_DERIVATIVE = (
    "The backups at these beliefs do not settle on a controller, so the value has no implicit "
    "derivative. Add beliefs, or pass iterations= to differentiate that many sweeps."
)


class Nodes(NamedTuple):
    """A vector for each belief, and its first action."""

    alphas: Vectors
    actions: Int[Array, " n"]


def point_based_value_iteration(
    pomdp: DiscretePOMDP, beliefs: Any, *, iterations: int | None = None, throw: bool = True
) -> Bound:
    """A lower bound with a vector for each belief: every sweep backs all of them up.

    It starts from `best_action_worst_state`. A belief keeps its vector unless the backup is as
    good, so the values rise until they settle. The 32 beliefs that the policy is likeliest to meet
    from the start join the given ones, and their vectors come last. They are listed up to 8 times.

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
    count = None if iterations is None else as_count("iterations", iterations)
    return bound_of(_sweeps, -1, pomdp, beliefs, throw, count=count, throw=throw)


def choose_backup(pomdp: DiscretePOMDP, alphas: Vectors, belief: Array) -> tuple[Array, Array]:
    """The best action at `belief`, and the best vector after each of its observations."""
    predicted = jax.vmap(pomdp.predict, (None, 0))(belief, jnp.arange(pomdp.n_actions))
    scores = dot(predicted[:, None, :] * pomdp.O.mT, alphas.T)
    Q = dot(belief, pomdp.R) + pomdp.gamma * scores.max(-1).sum(-1)
    action = first_best(Q)
    return action, jnp.argmax(scores[action], -1).astype(jnp.int32)


def _choose_backups(pomdp: DiscretePOMDP, alphas: Vectors, beliefs: Beliefs) -> Choices:
    """The same at every belief."""
    pomdp, alphas = stop_gradients((pomdp, alphas))
    each = pomdp.n_actions * pomdp.n_observations * max(alphas.shape)
    group = min(max(_SCORES_AT_ONCE // each, 1), len(beliefs))
    if group == len(beliefs):
        return jax.vmap(lambda belief: choose_backup(pomdp, alphas, belief))(beliefs)
    return lax.map(lambda belief: choose_backup(pomdp, alphas, belief), beliefs, batch_size=group)


def _back_up_choices(inputs: tuple[DiscretePOMDP, Choices], alphas: Vectors) -> Vectors:
    """The backups that the choices describe."""
    chain = GraphChain(inputs[0], [PolicyGraph(*inputs[1])])
    return (chain.rewards() + chain.ahead(alphas[..., None]))[..., 0]


def first_nodes(pomdp: DiscretePOMDP, count: int) -> Nodes:
    """Copies of the vector of `best_action_worst_state`."""
    return Nodes(*(part.repeat(count, 0) for part in worst_state_vector(pomdp)))


def _best_nodes(nodes: Nodes, beliefs: Beliefs) -> Nodes:
    """The best of the nodes at each belief."""
    chosen = dot(beliefs, stop_gradients(nodes.alphas).T).argmax(1)
    return Nodes(nodes.alphas[chosen], nodes.actions[chosen])


def gains(beliefs: Beliefs, new: Nodes, old: Nodes) -> tuple[Float[Array, " n"], ...]:
    """The change in the value of each belief, and what of it may be rounding."""
    after, before = (_best_nodes(stop_gradients(nodes), beliefs).alphas for nodes in (new, old))
    return (beliefs * (after - before)).sum(1), (beliefs * noise(after)).sum(1)


def is_settled(gain: Array, rounding: Array) -> Bool[Array, ""]:
    """Whether none of these `gains` is worth another sweep."""
    return (gain <= rounding * max(8, 1e-10 / unit_roundoff(gain.dtype))).all()


@filter_jit
def _sweeps(pomdp: DiscretePOMDP, beliefs: Beliefs, throw: bool, count: int | None) -> Bound:
    if count is None:
        return until_settled(pomdp, beliefs, throw)

    def sweep(_: Array, carry: tuple[Nodes, Nodes]) -> tuple[Nodes, Nodes]:
        choices = _choose_backups(pomdp, carry[0].alphas, beliefs)
        return Nodes(_back_up_choices((pomdp, choices), carry[0].alphas), choices[0]), carry[0]

    step = jax.checkpoint(sweep)
    nodes, before = lax.fori_loop(0, count, step, (first_nodes(pomdp, len(beliefs)),) * 2)
    gain, rounding = gains(beliefs, nodes, before)
    swept = Swept(nodes.alphas, abs(gain).max(), jnp.int32(count), is_settled(abs(gain), rounding))
    return as_bound(pomdp, swept, nodes.actions)


def improving_sweep(pomdp: DiscretePOMDP, beliefs: Beliefs, nodes: Nodes, _: Array) -> Nodes:
    """Each belief's backup, less its rounding, or the vector that it had if that is better."""
    choices, old = _choose_backups(pomdp, nodes.alphas, beliefs), _best_nodes(nodes, beliefs)
    model, before = stop_gradients((pomdp, nodes.alphas))
    rewards = model.R.T[choices[0]]
    sizes = _back_up_choices((model, choices), abs(before)) - 2 * rewards.clip(max=0)
    alphas = _back_up_choices((pomdp, choices), nodes.alphas)
    alphas -= roundings(model) * unit_roundoff(alphas.dtype) * sizes
    worse = (beliefs * (alphas + noise(sizes) - old.alphas)).sum(1) < 0
    return Nodes(
        jnp.where(worse[:, None], old.alphas, alphas), jnp.where(worse, old.actions, choices[0])
    )


def until_settled(
    pomdp: DiscretePOMDP, given: Beliefs, throw: bool, warm_up: Callable[..., Nodes] | None = None
) -> Bound:
    """Sweep until the values settle, after as many steps of `warm_up` as gain anything."""
    model = stop_gradients(pomdp)
    beliefs = jnp.vstack([given, jnp.tile(model.start, (_LIKELY, 1))])
    nodes = first_nodes(model, len(beliefs))
    swept = Swept(nodes.alphas, jnp.zeros_like(model.gamma), jnp.int32(0), jnp.bool_(False))
    if warm_up is not None:
        swept, nodes = _improve_until_idle(warm_up, model, beliefs, nodes, swept)

    def extend(carry: tuple[Any, ...], status: Status, lists: Array) -> tuple[Any, Status]:
        swept, old, _ = carry
        beliefs = jnp.vstack([given, _likely_beliefs(model, old)])
        swept, nodes = _improve_until_idle(improving_sweep, model, beliefs, old, swept)
        settled = (lists > 1) & is_settled(*gains(model.start[None], nodes, old))
        return (swept, nodes, beliefs), status.unless_decided(settled, CONVERGED)

    # More beliefs could always add value, so `converged` speaks only of the last list.
    budget = Budget(max_iterations=_MOST_LISTS)
    (swept, nodes, beliefs), _, _ = iterate(extend, (swept, nodes, beliefs), budget)
    converged = swept.converged & jnp.isfinite(nodes.alphas).all() & is_fine(model)
    expression = functools.partial(_controller_values, throw)
    alphas = with_derivatives(pomdp, nodes.alphas, beliefs, converged, expression=expression)
    return as_bound(pomdp, swept._replace(values=alphas, converged=converged), nodes.actions)


def _improve_until_idle(
    step: Callable[..., Nodes], pomdp: DiscretePOMDP, beliefs: Beliefs, nodes: Nodes, swept: Swept
) -> tuple[Swept, Nodes]:
    """Repeat a step that lowers no value, until none has risen for about an episode."""

    def advance(carry: tuple[Any, ...], status: Status, number: Array) -> tuple[Any, Status]:
        old, _, idle = carry
        new = step(pomdp, beliefs, old, swept.iterations + number - 1)
        gain, rounding = gains(beliefs, new, old)
        idle = jnp.where((gain > rounding).any(), 0, idle + 1)
        done = (idle - 8) * (1 - pomdp.gamma) > 1
        return (new, gain.max(), idle), status.unless_decided(done, CONVERGED)

    budget = Budget(max_iterations=sweeps_to_forget(pomdp.gamma, 6))
    carry = nodes, swept.residual, jnp.int32(0)
    (nodes, residual, _), status, stats = iterate(advance, carry, budget)
    iterations = swept.iterations + stats.iterations
    return Swept(nodes.alphas, residual, iterations, status.converged), nodes


def _likely_beliefs(pomdp: DiscretePOMDP, nodes: Nodes) -> Beliefs:
    """The start, and then one by one the likeliest new belief that the nodes' policy leads to."""

    def add(slot: Array, carry: tuple[Beliefs, Beliefs, Array]) -> tuple[Array, ...]:
        met, ahead, weights = carry
        at = weights.argmax()
        belief, weight = ahead[at], weights[at]
        met = met.at[slot].set(belief)
        action = _best_nodes(nodes, belief[None]).actions[0]
        posteriors, chances = pomdp._lookahead(belief, action)
        # The beliefs still waiting are as many as the slots, so only the heaviest are kept.
        ahead, weights = jnp.vstack([ahead, posteriors]), jnp.append(weights, weight * chances)
        known = abs(ahead[:, None] - met[None]) <= 1e-3 * met[None]
        weights, kept = lax.top_k(jnp.where(known.all(-1).any(-1), 0, weights), _LIKELY)
        return met, ahead[kept], weights

    first = jnp.tile(pomdp.start, (_LIKELY, 1))
    return lax.fori_loop(0, _LIKELY, add, (first, first, jnp.ones_like(first[:, 0])))[0]


def _controller_values(
    throw: bool, pomdp: DiscretePOMDP, alphas: Vectors, beliefs: Beliefs
) -> Vectors:
    """What the choices earn if they are made for ever. It stands in for `alphas`."""
    alphas, start = stop_gradients((alphas, pomdp.start))
    choices = _choose_backups(pomdp, alphas, beliefs)
    nodes = Nodes(settle(_back_up_choices, pomdp, choices, alphas, -1).values, choices[0])
    step = jax.checkpoint(lambda count, nodes: improving_sweep(pomdp, beliefs, nodes, count))
    earned = lax.fori_loop(0, _OPEN_SWEEPS, step, nodes).alphas
    values = dot(alphas, start)
    sizes = dot(abs(alphas) + abs(stop_gradients(pomdp.R).T[choices[0]]), start)
    short = (values >= values.max() - noise(sizes)) & (
        values - dot(stop_gradients(earned), start) > _MOST_SHORTFALL * sizes
    )
    if throw:
        raise_if(short.any(), lambda: _NO_DERIVATIVE, gives_nan=True)
    return nan_unless(~short.any(), earned)

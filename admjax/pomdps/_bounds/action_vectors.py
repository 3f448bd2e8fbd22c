"""QMDP, the fast informed bound and the fast lower bounds (book, sections 21.1 to 21.3).

All work under `jit` and `vmap`, and are differentiable in the model. They sweep until only
rounding is left in each value, and allow for it. With `iterations=k`, or on a model with a horizon
of `k`, they make `k` sweeps from zero, which bound the problem of `k` steps.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.summation import accurate_dot
from ..._numerics.ties import first_best
from ..._numerics.xla.programs import filter_jit, jit
from ...models import DiscretePOMDP
from ...models._pomdp import backward
from .._checks import check_endless, check_sweep_count
from .._policies.belief_policies import AlphaVectorPolicy, highest
from .._policies.solution import Bound
from .sweeps import Sweep, Swept, bound_of, reachable, run_sweeps

Vectors = Float[Array, "a s"]


def qmdp(pomdp: DiscretePOMDP, *, iterations: int | None = None, throw: bool = True) -> Bound:
    """The upper bound that assumes the state is seen from the next step on.

    `alpha_a = R[:, a] + gamma T[:, a] max_a' alpha_a'`. Its policy never acts to learn.

    Args:
        pomdp: The model.
        iterations: Make this many sweeps from zero, instead of converging.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.pomdps.qmdp(adm.problems.tiger()).value), 1)
        189.0
    """
    return _bound_by_action(_qmdp_sweep, 1, pomdp, iterations, throw)


def _qmdp_sweep(inputs: tuple[DiscretePOMDP, Vectors], alphas: Vectors) -> Vectors:
    return _blind_sweep(inputs, jnp.broadcast_to(highest(alphas, 0), alphas.shape))


def fast_informed_bound(
    pomdp: DiscretePOMDP, *, iterations: int | None = None, throw: bool = True
) -> Bound:
    """The upper bound that assumes the state is seen one step late. It never exceeds `qmdp`.

    `alpha_a = R[:, a] + gamma sum_o max_a' K[a, o] alpha_a'`, where `K[a, o] = T[:, a] O[a, :, o]`.

    Args:
        pomdp: The model.
        iterations: Make this many sweeps from zero, instead of converging.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.
    """
    return _bound_by_action(_informed_sweep, 1, pomdp, iterations, throw)


def _informed_sweep(inputs: tuple[DiscretePOMDP, Vectors], alphas: Vectors) -> Vectors:
    pomdp, rewards = inputs
    later = jax.vmap(pomdp.back_project, (0, None))(jnp.arange(pomdp.n_actions), alphas)
    return rewards + pomdp.gamma * highest(later, 2).sum(1)


def blind_bound(
    pomdp: DiscretePOMDP, *, iterations: int | None = None, throw: bool = True
) -> Bound:
    """The lower bound from repeating one action: `alpha_a = R[:, a] + gamma T[:, a] alpha_a`.

    Args:
        pomdp: The model.
        iterations: Make this many sweeps from zero, instead of converging.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.
    """
    return _bound_by_action(_blind_sweep, -1, pomdp, iterations, throw)


def _blind_sweep(inputs: tuple[DiscretePOMDP, Vectors], alphas: Vectors) -> Vectors:
    """`R[:, a] + gamma T[:, a] alphas[a]`, for each action."""
    pomdp, rewards = inputs
    later = jax.vmap(backward, (None, 0, 0))(pomdp.mdp, alphas, jnp.arange(pomdp.n_actions))
    return rewards + pomdp.gamma * later


def best_action_worst_state(pomdp: DiscretePOMDP, *, throw: bool = True) -> Bound:
    """The lower bound `max_a min_s R[s, a] / (1 - gamma)`, as one vector.

    At the states that the start can reach, the minimum leaves out those that it cannot.

    Args:
        pomdp: The model.
        throw: Whether a model that is not valid raises a `RuntimeError`, or gives NaN.
    """
    return _best_action_worst_state(check_endless(pomdp, throw))


def worst_state_vector(pomdp: DiscretePOMDP) -> tuple[Float[Array, "1 s"], Int[Array, "1"]]:
    """The vector of `best_action_worst_state`, and its action."""
    met = reachable(pomdp)
    worst = jnp.where(met[:, None], pomdp.R, jnp.inf).min(0)
    action = first_best(worst)
    vector = jnp.where(met, worst[action], pomdp.R[:, action].min()) / (1 - pomdp.gamma)
    return vector[None], action[None]


@jit
def _best_action_worst_state(pomdp: DiscretePOMDP) -> Bound:
    vector, action = worst_state_vector(pomdp)
    exact = Swept(vector, jnp.zeros_like(pomdp.gamma), jnp.int32(0), jnp.isfinite(vector).all())
    return as_bound(pomdp, exact, action)


def _bound_by_action(
    sweep: Sweep, side: int, pomdp: DiscretePOMDP, iterations: int | None, throw: bool
) -> Bound:
    """The bound that `sweep` leads to: an upper one if `side` is 1, and a lower one if -1."""
    pomdp, count = check_sweep_count(pomdp, iterations, throw)
    return bound_of(functools.partial(_swept, sweep, side), side, pomdp, count=count, throw=throw)


def as_bound(pomdp: DiscretePOMDP, swept: Swept, actions: Int[Array, " n"] | None = None) -> Bound:
    """The result that holds these vectors."""
    policy = AlphaVectorPolicy(pomdp, swept.values, actions)
    return Bound(highest(accurate_dot(policy.alphas, pomdp.start[None]), 0), policy, *swept[1:])


@filter_jit
def _swept(sweep: Sweep, side: int, pomdp: DiscretePOMDP, count: int | None) -> Bound:
    zero = jnp.zeros((pomdp.n_actions, pomdp.n_states), pomdp.gamma.dtype)
    return as_bound(pomdp, run_sweeps(sweep, pomdp, pomdp.R.T, zero, side, count))

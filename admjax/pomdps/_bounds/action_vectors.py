"""What the bounds with one alpha vector for each action share.

All work under `jit` and `vmap`, and are differentiable in the model. They sweep until only
rounding is left in each value, and allow for it. With `iterations=k`, or on a model with a horizon
of `k`, they make `k` sweeps from zero, which bound the problem of `k` steps.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.summation import accurate_dot
from ..._numerics.xla.programs import filter_jit
from ...models import DiscretePOMDP
from ...models._pomdp import backward
from .._checks import check_sweep_count
from .._policies.belief_policies import AlphaVectorPolicy, highest
from .._policies.solution import Bound
from .sweeps import Sweep, Swept, bound_of, run_sweeps

Vectors = Float[Array, "a s"]


def bound_by_action(
    sweep: Sweep, side: int, pomdp: DiscretePOMDP, iterations: int | None, throw: bool
) -> Bound:
    """The bound that `sweep` leads to: an upper one if `side` is 1, and a lower one if -1."""
    pomdp, count = check_sweep_count(pomdp, iterations, throw)
    return bound_of(functools.partial(_swept, sweep, side), side, pomdp, count=count, throw=throw)


def backup_by_action(inputs: tuple[DiscretePOMDP, Vectors], alphas: Vectors) -> Vectors:
    """`R[:, a] + gamma T[:, a] alphas[a]`, for each action."""
    pomdp, rewards = inputs
    later = jax.vmap(backward, (None, 0, 0))(pomdp.mdp, alphas, jnp.arange(pomdp.n_actions))
    return rewards + pomdp.gamma * later


def as_bound(pomdp: DiscretePOMDP, swept: Swept, actions: Int[Array, " n"] | None = None) -> Bound:
    """The result that holds these vectors."""
    policy = AlphaVectorPolicy(pomdp, swept.values, actions)
    return Bound(highest(accurate_dot(policy.alphas, pomdp.start[None]), 0), policy, *swept[1:])


@filter_jit
def _swept(sweep: Sweep, side: int, pomdp: DiscretePOMDP, count: int | None) -> Bound:
    zero = jnp.zeros((pomdp.n_actions, pomdp.n_states), pomdp.gamma.dtype)
    return as_bound(pomdp, run_sweeps(sweep, pomdp, pomdp.R.T, zero, side, count))

"""The fast informed bound (book, section 21.2)."""

import jax
import jax.numpy as jnp

from ...models import DiscretePOMDP
from .._policies.belief_policies import highest
from .._policies.solution import Bound
from .action_vectors import Vectors, bound_by_action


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
    return bound_by_action(_sweep, 1, pomdp, iterations, throw)


def _sweep(inputs: tuple[DiscretePOMDP, Vectors], alphas: Vectors) -> Vectors:
    pomdp, rewards = inputs
    later = jax.vmap(pomdp.back_project, (0, None))(jnp.arange(pomdp.n_actions), alphas)
    return rewards + pomdp.gamma * highest(later, 2).sum(1)

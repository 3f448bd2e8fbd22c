"""QMDP (book, section 21.1)."""

import jax.numpy as jnp

from ...models import DiscretePOMDP
from .._policies.belief_policies import highest
from .._policies.solution import Bound
from .action_vectors import Vectors, backup_by_action, bound_by_action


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
    return bound_by_action(_sweep, 1, pomdp, iterations, throw)


def _sweep(inputs: tuple[DiscretePOMDP, Vectors], alphas: Vectors) -> Vectors:
    return backup_by_action(inputs, jnp.broadcast_to(highest(alphas, 0), alphas.shape))

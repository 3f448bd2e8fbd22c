"""One Nash equilibrium of a simple game, or of a stage of a Markov game."""

import jax.numpy as jnp
from jaxtyping import ArrayLike

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import run_if
from .._common.arguments import MAX_ITERATIONS
from .._common.evaluation import Found
from .._common.interior_path import interior_path
from .._common.tables import Payoffs, Tables, first_true, losses
from .lemke_howson import try_all_labels


def stage_equilibrium(
    payoffs: Payoffs, tol: ArrayLike | None = None, max_iterations: ArrayLike = MAX_ITERATIONS
) -> Found:
    """An equilibrium of one stage game, pure if there is one."""

    def by_path(_: Found) -> Found:
        found = interior_path(Tables(payoffs[None]), tol, max_iterations)
        return found._replace(profile=tuple(own[0] for own in found.profile))

    payoffs, tol = stop_gradients((payoffs, tol))
    stable = losses(payoffs).sum(0) == 0
    joint = jnp.unravel_index(first_true(stable.ravel()), stable.shape)
    first = (jnp.arange(n) == action for n, action in zip(stable.shape, joint, strict=True))
    pure = Found(tuple(own.astype(payoffs.dtype) for own in first), stable.any(), jnp.int32(0))
    if len(payoffs) == 2:
        return try_all_labels(payoffs, tol, pure)
    return pure if len(payoffs) == 1 else run_if(~pure.reached, by_path, pure)

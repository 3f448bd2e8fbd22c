"""The fast lower bounds, from repeating one action (book, section 21.3)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._numerics.ties import first_best
from ..._numerics.xla.programs import jit
from ...models import DiscretePOMDP
from .._checks import check_endless
from .._policies.solution import Bound
from .action_vectors import as_bound, backup_by_action, bound_by_action
from .sweeps import Swept, reachable


def blind_bound(
    pomdp: DiscretePOMDP, *, iterations: int | None = None, throw: bool = True
) -> Bound:
    """The lower bound from repeating one action: `alpha_a = R[:, a] + gamma T[:, a] alpha_a`.

    Args:
        pomdp: The model.
        iterations: Make this many sweeps from zero, instead of converging.
        throw: Whether a bad model, or not converging, raises. If not, `.converged` tells.
    """
    return bound_by_action(backup_by_action, -1, pomdp, iterations, throw)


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

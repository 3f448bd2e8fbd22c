"""Progressive widening: a node's actions, or an action's outcomes, grow with its visits.

Neither is stored. Each is a fixed function of noise that was drawn up front, so a revisit reads the
same noise and arrives at the same action or state.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ..._numerics.random.threefry import Words, to_key
from ...core import Spec
from ...core._errors import as_real
from .._planner.dynamics import SearchDynamics, entry
from .._planner.state_index import mix_bits


def as_widening(name: str, given: Any) -> tuple[Array, Array]:
    """A checked pair `(k, alpha)`."""
    if not hasattr(given, "__len__") or len(given) != 2:
        raise ValueError(f"{name} must be a pair (k, alpha), not {given!r}.")
    factor = as_real(f"The k of {name}", given[0], above=0)
    return factor, as_real(f"The alpha of {name}", given[1], least=0, most=1)


def allowed_choices(widening: Any, visits: Array) -> Int[Array, ""]:
    """`k visits**alpha`, rounded up, and at most one for each visit."""
    factor, power = widening
    return jnp.minimum(jnp.ceil(factor * visits**power), visits).astype(jnp.int32)


def widened_draw(
    widening: Any, edge: Array, visits: Array, pick: Array, draws: int
) -> Int[Array, ""]:
    """Where the noise is of this visit's outcome: a new one if allowed, else an earlier one."""
    held, allowed = (allowed_choices(widening, n) for n in (visits, visits + 1))
    return _window(edge, jnp.where(allowed > held, held, sampling.below(held, pick)), draws)


def proposal_key(streams: Words, row: Array, choice: Array) -> PRNGKeyArray:
    """The key that draws the action for which a node's choice stands."""
    return to_key(entry(streams, _window(row, choice, len(streams[0]))))


def proposed_action(
    dynamics: SearchDynamics, proposal: Any, key: PRNGKeyArray, state: PyTree
) -> Float[Array, "*shape"]:
    """The action of a `Box` that a proposal gives in this state."""
    model, gamma, space = dynamics.problem, dynamics.gamma, dynamics.space
    memory = proposal.init(key, Spec(space, model.observation_space, gamma, model.horizon))
    action = jnp.asarray(proposal.act(key, memory, state, None)[0], gamma.dtype)
    if action.shape != space.shape:
        raise ValueError(f"proposal must give shape {space.shape}, not {action.shape}.")
    return jnp.clip(action, space.low, space.high).astype(gamma.dtype)


def _window(owner: Array, position: Array, size: int) -> Int[Array, ""]:
    """A place in a pool of `size` draws, in which each owner reads on from a start of its own."""
    start = mix_bits(owner.astype(jnp.uint32) + 1) % np.uint32(size)
    return ((start + position.astype(jnp.uint32)) % np.uint32(size)).astype(jnp.int32)

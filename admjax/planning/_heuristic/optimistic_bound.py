"""An upper bound that any finite model has."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.arrays import largest, stop_gradients, unit_roundoff
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from ...core._errors import name_of, raise_if
from ...core._interfaces import horizon_reward
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...models._mdp import require_finite
from .._planner.dynamics import Children, SearchDynamics

# Sweeps beyond one for each state, which only a cycle that pays has any use for.
_EXTRA_SWEEPS = 1000


def optimistic_bound(mdp: FiniteProblem) -> Float[Array, " s"]:
    """The value of each state if costs were waived and one could choose among the outcomes.

    `U(s) = max over a and possible s' of max(r, 0) + gamma U(s')`. No policy earns more, over any
    horizon, so it serves as a planner's `upper_bound`. On hex world it is the largest
    `reward * gamma**moves` over the reward tiles. At `gamma=1` it is infinite for a state that can
    reach a cycle that pays.

    Example:
        >>> import admjax as adm
        >>> line = adm.problems.straight_line_hex_world(3)
        >>> [round(u, 2) for u in adm.planning.optimistic_bound(line).tolist()]
        [8.1, 9.0, 10.0, 0.0]
    """
    require_finite(mdp)
    U, invalid = _best_case(stop_gradients(mdp))
    raise_if(
        invalid.any(),
        lambda state: f"The model is not valid at {name_of('state', mdp.states, state)}.",
        invalid.argmax(),
    )
    return U


@filter_jit
def _best_case(mdp: FiniteProblem) -> tuple[Array, Array]:
    dynamics = SearchDynamics(mdp)
    gamma, budget = dynamics.gamma, Budget(max_iterations=mdp.n_states + _EXTRA_SWEEPS)

    def children(state: Array) -> Children:
        allowed = dynamics.available(state) & ~dynamics.is_terminal(state)
        return dynamics.children(state, allowed, None)

    def backup(U: Array, state: Array) -> Array:
        probs, states, rewards, _, allowed = children(state)
        returns = jnp.maximum(rewards, 0) + gamma * U[states]
        final = horizon_reward(mdp, state, allowed.any())
        return jnp.maximum(largest(jnp.where(probs > 0, returns, probs)), final)

    def reachable(rise: Array, state: Array) -> Array:
        probs, states, *_ = children(state)
        return jnp.maximum(jnp.where(probs > 0, rise[states], 0).max(), rise[state])

    def raised(rule: Callable[[Array, Array], Array], values: Array) -> tuple[Array, Array]:
        """The values once the rule raises none or the sweeps run out, and their last rise."""

        def sweep(old: tuple[Array, Array], status: Status, _: Array) -> tuple[Any, Status]:
            new = dynamics.for_all_states(functools.partial(rule, old[0]))
            rise = new - old[0]
            return (new, rise), status.unless_decided(~(rise > 0).any(), CONVERGED)

        return iterate(sweep, (values, jnp.ones_like(values)), budget)[0]

    U, rise = raised(backup, jnp.zeros(mdp.n_states, gamma.dtype))
    # The sweeps rise from below, so each state adds what those that it can reach may still gain.
    rise, _ = raised(reachable, jnp.where(rise > 0, rise + 4 * unit_roundoff(U.dtype) * U, 0))
    rest = jnp.where(rise > 0, gamma * rise / (1 - gamma), 0)
    terminal = jax.vmap(dynamics.is_terminal)(jnp.arange(mdp.n_states, dtype=jnp.int32))
    return jnp.where(terminal, 0, U + rest), jnp.isnan(U) | ~((gamma >= 0) & (gamma <= 1))

"""One step of lookahead on any values (book, sections 7.2 and 7.3)."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import run_if
from ..._numerics.ties import best_index, first_best, tie_share
from ..._numerics.xla.barriers import prevent_hoisting
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from ...core._iteration import Status
from ...models._checks import as_array
from ...models._mdp import require_finite
from ...models._operators import rows_of
from .._model.failures import Code, raise_failure
from .._model.graph import resting_states, route_to_an_end, with_dead_ends
from .._model.reading import read_problem
from .._model.scales import term_sizes

_Values = Float[ArrayLike, " s"]


def lookahead(mdp: FiniteProblem, U: _Values) -> Float[Array, "s a"]:
    """`Q = R + gamma T U`: 0 at terminal states, minus infinity for unavailable actions.

    `U` may be minus infinity, as at a dead end.

    Example:
        >>> import admjax as adm
        >>> adm.mdps.lookahead(adm.problems.delivery_drone(), [0.0, 0.0]).tolist()
        [[10.0, 0.0], [-6.0, 0.0]]
    """
    return _look(mdp, U, greedy=False)


def greedy_policy(mdp: FiniteProblem, U: _Values) -> Int[Array, " s"]:
    """The action with the best `lookahead` in each state.

    Ties, up to rounding, go to the lowest action; at `gamma=1`, first to actions that lead to
    termination.
    """
    return _look(mdp, U, greedy=True)


def advantage(mdp: FiniteProblem, U: _Values) -> Float[Array, "s a"]:
    """`lookahead(mdp, U) - U`: how much better each action is than `U` says its state is."""
    Q = lookahead(mdp, U)
    values = jnp.asarray(U, Q.dtype)[:, None]
    # At a dead end, an action that is as bad has no advantage.
    return jnp.where(jnp.isneginf(values) & jnp.isneginf(Q), 0, Q - values)


def _look(mdp: FiniteProblem, U: _Values, greedy: bool) -> Array:
    require_finite(mdp)
    values = as_array("U", U)
    if values.shape != (mdp.n_states,):
        raise ValueError(f"U must have shape ({mdp.n_states},), not {values.shape}.")
    result, status = _compiled(mdp, values, greedy)
    raise_failure(mdp, status, result.dtype)
    return result


@filter_jit
def _compiled(mdp: FiniteProblem, U: Array, greedy: bool) -> tuple[Array, Status]:
    model, status = read_problem(mdp)
    lost = jnp.isneginf(U)
    valid = jnp.isfinite(U) | lost
    status = status.unless_decided(~valid.all(), Code.BAD_VALUES, state=jnp.argmin(valid))
    U = jnp.where(lost, 0, U).astype(model.R.dtype)
    finite, fixed = model.lookahead(U), stop_gradients(model)
    barred = run_if(
        lost.any() & (fixed.gamma > 0),
        lambda none: with_dead_ends(prevent_hoisting(fixed, none), none, lost),
        jnp.zeros_like(fixed.R),
    )
    Q = finite + barred
    if not greedy:
        return Q, status

    # Where every action is as bad, any that is available will do.
    hopeless = jnp.isneginf(Q).all(1, keepdims=True)
    U, finite, Q = stop_gradients((U, finite, jnp.where(hopeless, finite, Q)))

    def towards_the_end(carry: Array) -> Array:
        pinned = prevent_hoisting(fixed, carry)
        slack = 4 * tie_share(Q.dtype) * rows_of(term_sizes(pinned, U, finite), best_index(Q))
        return route_to_an_end(pinned, Q, Q.max(1), slack[:, 0], resting_states(pinned))[0]

    return run_if(fixed.gamma == 1, towards_the_end, first_best(Q)), status

"""The inputs that both kinds of inverse reinforcement learning take."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._numerics.arrays import float_dtype, stop_gradients, to_device
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, Problem
from ..core._iteration import CONVERGED, Budget, Status, iterate
from ..core._simulation import FiniteWrapper
from ..mdps import lookahead
from ..models import to_sparse
from ..models._checks import Table, as_array, refuse
from ..models._mdp import is_stored, state_flags
from ._demonstrations import Demonstrations, occupancy_of, read

Counts = Float[Array, "s a"]
Features = Float[Array, "s a feature"]


def read_expert(mdp: FiniteProblem, given: Any) -> Demonstrations | Counts:
    """Checked steps or, for an array, a checked occupancy."""
    if not isinstance(given, jax.Array | np.ndarray):
        return read(mdp, given)
    if given.shape != (shape := (mdp.n_states, mdp.n_actions)):
        raise ValueError(
            f"An occupancy must have shape {shape}, not {given.shape}. Give steps as a tuple "
            "(observations, actions)."
        )
    refuse(
        ~((given >= 0) & (given < np.inf)) | ((given > 0) & ~state_flags(mdp)[1]),
        lambda s, a: f"The occupancy of state {s}, action {a} cannot be {given[s, a]:g}.",
    )
    return to_device(given, float_dtype(mdp.gamma))


def as_features(mdp: FiniteProblem, features: Table) -> Features:
    """A checked table, repeated over the actions if it is by state."""
    table, shape = as_array("features", features), (mdp.n_states, mdp.n_actions)
    if table.ndim == 2 and len(table) == shape[0]:
        table = table[:, None].repeat(shape[1], 1)
    if table.ndim != 3 or table.shape[:2] != shape:
        raise ValueError(
            f"features must be [state, action, feature] or [state, feature] for {shape[0]} states "
            f"and {shape[1]} actions, not of shape {table.shape}."
        )
    refuse(
        ~(abs(table) < np.inf),
        lambda s, a, f: f"Feature {f} of state {s}, action {a} is {table[s, a, f]}.",
    )
    return to_device(table, float_dtype(mdp.gamma))


@filter_jit
def within_reach(mdp: Any, expert: Demonstrations | Counts) -> Bool[Array, "s a"]:
    """The pairs of a `stored` model to which its start or the expert can lead."""
    mdp, expert = stop_gradients((mdp, expert))
    if isinstance(expert, Demonstrations):
        expert = occupancy_of(mdp, expert, None)
    terminal, mask = state_flags(mdp)
    usable = mask & ~terminal[:, None]
    undiscounted = eqx.tree_at(lambda it: it.gamma, mdp, jnp.ones_like(mdp.gamma))
    # Carrying a set of states forward is the transpose of looking ahead.
    _, forward = jax.vjp(lambda U: lookahead(undiscounted, U), jnp.zeros_like(mdp.start))

    def grow(old: Array, status: Status, _: Array) -> tuple[Array, Status]:
        new = old | (forward((old[:, None] & usable).astype(mdp.start.dtype))[0] > 0)
        return new, status.unless_decided((new == old).all(), CONVERGED)

    return iterate(grow, (mdp.start > 0) | (expert > 0).any(1), Budget())[0][:, None] & usable


def stored(mdp: FiniteProblem) -> Any:
    """The same dynamics as tables, with no final reward."""
    if is_stored(mdp) and not mdp._has_final_reward():
        return mdp
    if mdp._has_final_reward():
        mdp = _Unpaid(mdp)  # pyright: ignore[reportCallIssue]
    return to_sparse(mdp)


class _Unpaid(FiniteWrapper):
    problem: FiniteProblem

    observe, final_reward = Problem.observe, vars(Problem)["final_reward"]


def paying(mdp: Any, R: Counts) -> Any:
    """A `stored` model with other rewards. The solvers check them."""
    return eqx.tree_at(lambda mdp: mdp.rewards, mdp, R.astype(mdp.rewards.dtype))

"""From a problem to its `Model`, checked on the device, since its numbers may be traced."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from ..._numerics.arrays import stop_gradients
from ..._numerics.control import run_if
from ..._numerics.reductions import magnitude_and_fault
from ..._numerics.xla.barriers import prevent_folding
from ...core import FiniteProblem
from ...core._errors import ROW_TOLERANCE, is_distribution
from ...core._interfaces import horizon_reward, start_distribution
from ...core._iteration import Status
from ...core._pytrees import overrides
from ...models._mdp import TabularMDP, state_flags
from ...models._operators import Pairs, Scalar, States, Table, Values, by_states, operator_of
from .failures import Code, new_status
from .model import Model
from .rounding import DEFAULT_ACCURACY, Rounding


def read_problem(
    problem: FiniteProblem,
    *,
    rewards: Table | None = None,
    tol: Scalar | None = None,
    checked: Array | bool = False,
    mesh: Mesh | None = None,
    keep_rewards: bool = False,
) -> tuple[Model, Status]:
    """The problem's model, and a status that has a code if it is not valid.

    Args:
        rewards: Stand in for the problem's own.
        tol: The accuracy that the rounding must allow.
        checked: Whether a dense table is known to be valid.
        mesh, keep_rewards: As for `operator_of`.
    """
    operator, R, cancelled = operator_of(problem, mesh, keep_rewards)
    terminal, mask = _flags(problem)
    gamma, start = jnp.asarray(problem.gamma, R.dtype), start_distribution(problem).astype(R.dtype)
    if mesh is not None:
        # Where these are constants, XLA would take seconds to fold each device's part of them.
        terminal, mask, start = by_states(prevent_folding((terminal, mask, start)), mesh)
    R = jnp.where(terminal[:, None], 0, R if rewards is None else rewards)
    tables = operator, jnp.where(mask, R, -jnp.inf), gamma, terminal, start

    operator, R, cancelled, gamma, start = stop_gradients((operator, R, cancelled, gamma, start))
    used = mask & ~terminal[:, None]
    reward_size, bad_reward = magnitude_and_fault(jnp.where(used, R, 0))
    accuracy = DEFAULT_ACCURACY if tol is None else stop_gradients(tol) * (1 - gamma) / reward_size
    miss, terms = operator.audit(accuracy * (1 - gamma) / 10, problem.n_states, checked)
    miss = jnp.where(used, jnp.where(miss <= ROW_TOLERANCE, miss, jnp.inf), 0)
    miss, bad_row = magnitude_and_fault(miss)
    terms = jnp.asarray(terms, R.dtype)
    cancelled_at = jnp.zeros_like(R) if cancelled is None else jnp.where(used, cancelled, 0)
    rounding = Rounding(
        miss,
        terms,
        jnp.ones_like(terms) if cancelled is None else terms + 1,
        reward_size,
        jnp.zeros_like(terms) if cancelled is None else cancelled_at.max(),
        cancelled_at,
    )

    def locate(status: Status) -> Status:
        status = status.unless_decided(~gamma_is_valid, Code.BAD_GAMMA, number=gamma)
        status = status.unless_decided(~is_distribution(start), Code.BAD_START)
        stranded = prevent_folding(~mask.any(1))
        kind = jnp.argmax(jnp.stack([jnp.isinf(miss), jnp.isinf(reward_size), stranded.any()]))
        pair = jnp.stack([bad_row, bad_reward, jnp.argmax(stranded) * R.shape[1]])[kind]
        state, action = jnp.divmod(pair, R.shape[1])
        return status.unless_decided(True, Code.BAD_ROW.value + kind, state=state, action=action)

    gamma_is_valid = (gamma >= 0) & (gamma <= 1)
    valid = gamma_is_valid & is_distribution(start) & mask.any(1).all()
    valid &= jnp.isfinite(rounding.miss) & jnp.isfinite(rounding.reward_size)
    return Model(*tables, rounding, rewards is None), run_if(~valid, locate, new_status())


def final_values(problem: FiniteProblem) -> Values:
    """What each state is worth with no steps left."""

    def value(state: Array) -> Scalar:
        return horizon_reward(problem, state, ~jnp.asarray(problem.is_terminal(state), bool))

    return jax.vmap(value)(jnp.arange(problem.n_states, dtype=jnp.int32))


def _flags(problem: Any) -> tuple[States, Pairs]:
    if isinstance(problem, TabularMDP) and not overrides(
        problem, TabularMDP, "is_terminal", "available"
    ):
        return problem.terminal, problem.mask
    return state_flags(problem)

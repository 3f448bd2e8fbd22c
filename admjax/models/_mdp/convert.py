"""Conversions between the dense, sparse and table-free forms of a finite MDP."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, is_traced
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem, Problem
from ...core._interfaces import given_start, horizon_reward, require_problem
from ...core._pytrees import overrides
from .dense import DiscreteMDP
from .entries import from_entries, outcome_shape, outcome_tables, state_flags, to_entries
from .sparse import SparseMDP
from .tabular import MOST_DENSE_ENTRIES, TabularMDP, refuse_huge_dense


def to_sparse(problem: FiniteProblem) -> SparseMDP:
    """The same MDP as lists of successors.

    The zeros of a concrete `DiscreteMDP` are dropped on the host. A traced one keeps them, since
    they decide a shape. Other conversions work under `jit`, `vmap` and `grad`.

    Example:
        >>> import admjax as adm
        >>> adm.models.to_sparse(adm.problems.hex_world()).probs.shape
        (25, 6, 3)
    """
    require_finite(problem)
    if isinstance(problem, SparseMDP):
        return problem
    shape = problem.n_states, problem.n_actions
    if isinstance(problem, DiscreteMDP):
        if not is_traced(problem.T, problem.rewards):
            return from_entries(to_entries(problem), shape, problem.gamma, **_keywords(problem))
        successors = np.broadcast_to(np.arange(problem.n_states), problem.T.shape)
        tables = successors, problem.T, problem.rewards
        return SparseMDP(*tables, problem.gamma, **_keywords(problem))
    return tabulated(problem)


def tabulated(problem: FiniteProblem) -> SparseMDP:
    """The tables of what the problem's methods say, whatever tables it holds itself."""
    outcomes = problem.n_states * problem.n_actions * outcome_shape(problem).shape[0]
    if outcomes > MOST_DENSE_ENTRIES:
        raise ValueError(
            f"The problem lists {outcomes:.3g} outcomes, past the limit of "
            f"{MOST_DENSE_ENTRIES:.0e} for a table. The solvers take it as it is."
        )
    (probs, successors, rewards), terminal, mask = _tabulate(problem)
    return SparseMDP(
        successors,
        probs,
        rewards,
        problem.gamma,
        start=given_start(problem),
        terminal=terminal,
        mask=mask if overrides(problem, Problem, "available") else None,
        states=problem.states,
        actions=problem.actions,
        horizon=problem.horizon,
        final_reward=final_table(problem),
    )


def to_dense(problem: FiniteProblem) -> DiscreteMDP:
    """The same MDP with a full `T[s, a, s']`. It works under `jit`, `vmap` and `grad`.

    Outcomes that reach the same state merge, and pay the weighted mean of their rewards.

    Example:
        >>> import admjax as adm
        >>> swap = adm.SparseMDP([[[1]], [[0]]], [[[1.0]], [[1.0]]], [[2], [2]], 0.9)
        >>> adm.models.to_dense(swap).T.tolist()
        [[[0.0, 1.0]], [[1.0, 0.0]]]
    """
    require_finite(problem)
    if isinstance(problem, DiscreteMDP):
        return problem
    refuse_huge_dense(problem.n_states, problem.n_actions)
    sparse = to_sparse(problem)
    T = sparse.T
    rewards = _merged_rewards(sparse, T) if sparse._pays_by_outcome else sparse.rewards
    return DiscreteMDP(T, rewards, sparse.gamma, **_keywords(sparse))


def final_table(problem: FiniteProblem) -> Float[Array, " s"] | None:
    """What each state pays at the problem's own horizon; `None` if that is known to be nothing."""
    if problem.horizon is None or not problem._has_final_reward():
        return None
    final = _final_rewards(problem)
    return final if is_traced(final) or np.any(final) else None


def require_finite(problem: Any) -> None:
    """Refuse anything that does not list its outcomes."""
    require_problem(problem, FiniteProblem)


def _keywords(model: TabularMDP) -> dict[str, Any]:
    own = overrides(model, TabularMDP, "final_reward")
    return model._keywords() | ({"final_reward": final_table(model)} if own else {})


@filter_jit
def _tabulate(problem: FiniteProblem) -> tuple[Any, ...]:
    states = jnp.arange(problem.n_states, dtype=jnp.int32)
    return outcome_tables(problem, states), *state_flags(problem)


@filter_jit
def _final_rewards(problem: FiniteProblem) -> Any:
    def paid(state: Any) -> Any:
        return horizon_reward(problem, state, ~jnp.bool_(problem.is_terminal(state)))

    return jax.vmap(paid)(jnp.arange(problem.n_states, dtype=jnp.int32))


def _merged_rewards(sparse: SparseMDP, T: Any) -> Any:
    xp, more = array_module(sparse.probs, sparse.rewards, sparse.successors), sparse.overflow

    def total(term: Any) -> Any:
        spilled = more and term(xp.asarray(more.probs), xp.asarray(more.rewards))
        padded = term(xp.asarray(sparse.probs), xp.asarray(sparse.rewards))
        return xp.asarray(sparse._scattered(padded, spilled))

    # An outcome of probability 0 keeps its reward, which the derivative in that probability needs.
    plain = total(lambda p, r: r) / xp.maximum(total(lambda p, r: xp.ones_like(p)), 1)
    T = xp.asarray(T)
    weighted = total(lambda p, r: p * r) / xp.where(T > 0, T, 1)
    merged = xp.where(T > 0, weighted, plain)
    # A reward of -0.04 should not come back as -0.04000000000000001.
    dust = xp.where(
        abs(merged - plain) <= 4 * jnp.finfo(T.dtype).eps * abs(plain), merged - plain, 0
    )
    return merged - (dust if xp is np else lax.stop_gradient(dust))

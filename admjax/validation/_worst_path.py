"""The adversary's best episode in a finite problem, by backward induction over its outcomes."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._numerics.arrays import take
from .._numerics.ties import first_best
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, TimedPolicy
from ..core._interfaces import start_distribution
from ..core._iteration import Status
from ..mdps._approximate import refuse_huge
from ..mdps._model import PolicyTable, checked_policy, final_values, read_problem
from ..models import DiscreteMDP
from ..models._mdp import is_stored, outcome_shape, outcome_tables
from ..models._operators import by_chunks, rows_of
from ._scenario import Objective, Scenario

_MOST_UNROLLED = 8


@filter_jit
def worst_path(
    problem: FiniteProblem, policy: PolicyTable | TimedPolicy, objective: Objective, steps: int
) -> tuple[Scenario, Status]:
    """The best episode of at most `steps`. Ties go to the lowest state, action and outcome."""
    width = outcome_shape(problem).shape[0]
    refuse_huge("The search", problem.n_states * (3 * problem.n_actions * width + steps))
    model, status = read_problem(problem)
    policy, status = checked_policy(model, policy, status, steps)
    gamma, terminal, weight = model.gamma, model.terminal, objective.weight.astype(model.R.dtype)
    tables = by_chunks(lambda s: _outcomes(problem, s), problem.n_states, problem.n_actions * width)
    final = final_values(problem) * (steps == problem.horizon)

    def choices(time: Array) -> tuple[Array, Array, Array]:
        """The log-probability, next state and reward of each choice, by `[state, choice]`."""
        table = policy.table[time] if isinstance(policy, TimedPolicy) else policy
        if table.ndim == 1:
            logs, reached, rewards = (rows_of(part, table) for part in tables)
        else:
            logs, reached, rewards = tables[0] + jnp.log(table)[..., None], *tables[1:]
        return lax.collapse(logs, 1), lax.collapse(reached, 1), lax.collapse(rewards, 1)

    def scores(U: Array, time: Array, logs: Array, reached: Array, rewards: Array) -> Array:
        if objective.sign is None:
            return logs + jnp.where(rewards > 0, 0, take(U, reached))
        return _weighted(weight, logs) + objective.sign * gamma**time * rewards + take(U, reached)

    def back_up(later: Array, time: Array) -> tuple[Array, Array]:
        options = scores(later, time, *choices(time))
        return jnp.where(terminal, idle, options.max(1)), later

    if objective.sign is None:
        idle, last = -jnp.inf, jnp.where(final > 0, 0, -jnp.inf).astype(final.dtype)
    else:
        idle, last = 0.0, objective.sign * gamma**steps * final
    times = jnp.arange(steps, dtype=jnp.int32)
    U, later = lax.scan(back_up, last, times, reverse=True)

    def follow(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[Any, Any]:
        (state, running), (time, later) = carry, inputs
        table = policy.table[time, state] if isinstance(policy, TimedPolicy) else policy[state]
        chances = table if table.ndim else jnp.arange(problem.n_actions) == table
        logs, reached, rewards = (part[state] for part in tables)
        logs += jnp.log(chances.astype(logs.dtype))[:, None]
        at = jnp.divmod(first_best(scores(later, time, logs, reached, rewards).ravel()), width)
        reward = rewards[at] + jnp.where(time == steps - 1, gamma * final[reached[at]], 0)
        state = jnp.where(running, reached[at], state)
        taken = (jnp.where(running, x, 0) for x in (at[0].astype(jnp.int32), reward, logs[at]))
        over = terminal[state] | ((reward > 0) & objective.seeks_failure)
        return (state, running & ~over), (state, running, *taken)

    start_logs = jnp.log(start_distribution(problem)).astype(U.dtype)
    totals = U + _weighted(weight, start_logs)
    first, value = first_best(totals), totals.max()
    found = value > -jnp.inf
    _, (states, taken, actions, rewards, logs) = lax.scan(
        follow, (first, found & ~terminal[first]), (times, later)
    )
    likelihood = jnp.where(found, start_logs[first] + logs.sum(), -jnp.inf)
    length, states = taken.sum(dtype=jnp.int32), jnp.append(first, states)
    return Scenario(found, value, likelihood, length, states, actions, rewards, U), status


def _outcomes(problem: FiniteProblem, states: Int[Array, " n"]) -> tuple[Array, Array, Array]:
    """Log-probabilities, next states and rewards. Outcomes that cannot be told apart add."""
    probs, reached, rewards = outcome_tables(problem, states)
    inner = getattr(problem, "problem", problem)
    if isinstance(inner, DiscreteMDP) and is_stored(inner):
        return jnp.log(probs), reached, rewards

    def add(k: Any, total: Array) -> Array:
        p, state, reward = (lax.dynamic_index_in_dim(x, k, 2) for x in (probs, reached, rewards))
        return total + jnp.where((reached == state) & (rewards == reward), p, 0)

    width = probs.shape[2]
    merged = lax.fori_loop(0, width, add, jnp.zeros_like(probs), unroll=width <= _MOST_UNROLLED)
    return jnp.log(merged), reached, rewards


def _weighted(weight: Float[Array, ""], logs: Array) -> Array:
    """Even at a weight of 0, the impossible stays out of reach."""
    return jnp.where(jnp.isneginf(logs), -jnp.inf, weight * logs)

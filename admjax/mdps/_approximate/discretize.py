"""The finite MDP that local approximation amounts to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._numerics.xla.programs import filter_jit
from ...core import Problem
from ...models import SparseMDP
from .local import Local
from .sampled import Sampled, count_of, describe, sampled


def discretize(
    problem: Problem,
    approximator: Local,
    *,
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    actions: ArrayLike | None = None,
) -> SparseMDP:
    """The finite MDP on an approximator's points, in which its weights act as probabilities.

    State `i` is `approximator.points[i]`, and one more state at the end is terminal. The optimal
    values are the fixed point of `approximate_value_iteration`, and `approximator.fit(U[:-1])`
    spreads them over the space. The start is that of 1024 first states. The model keeps the
    problem's horizon, and is differentiable in the problem's numbers.

    Args:
        problem: Any fully observed problem.
        approximator: Either interpolation, `NearestNeighbors` or `KernelSmoothing`.
        key, samples, actions: As for `approximate_value_iteration`.

    Example:
        >>> import admjax as adm
        >>> car = adm.problems.mountain_car()
        >>> grid = adm.mdps.SimplexInterpolation(car.observation_space, 11)
        >>> adm.mdps.discretize(car, grid).probs.shape
        (122, 3, 4)
    """
    if not isinstance(approximator, Local):
        raise TypeError(
            "discretize needs an interpolation, NearestNeighbors or KernelSmoothing, whose "
            f"weights are probabilities, not {type(approximator).__name__}."
        )
    model, key = sampled(problem, approximator, key, samples, actions)
    if problem.horizon is not None and problem._has_final_reward():
        raise ValueError(
            "discretize cannot keep the problem's final_reward. Use approximate_value_iteration."
        )
    (successors, probs, R), keywords, status = _tabulate(model, approximator, key)
    status.raise_if_failed(describe)
    labels = getattr(problem, "actions", None) if actions is None else None
    return SparseMDP(
        successors, probs, R, problem.gamma, **keywords, actions=labels, horizon=problem.horizon
    )


@filter_jit
def _tabulate(model: Sampled, approximator: Local, key: PRNGKeyArray) -> tuple[Any, ...]:
    points, (step_key, start_key) = approximator.points, jax.random.split(key)
    count = count_of(points)
    tables, mask, status = model.tables(step_key, points)

    def spread(states: Any, probs: Array, ended: Array) -> tuple[Array, Array]:
        """The points that each row leads to, then the terminal state, with their chances."""
        indices, shares = approximator._blend(states, probs * ~ended)
        indices = jnp.pad(indices, ((0, 0), (0, 1)), constant_values=count)
        return indices, jnp.concatenate([shares, (probs * ended).sum(1, keepdims=True)], 1)

    def by_state(rows: Array) -> Array:
        """Adds the terminal state's rows, which the constructor fills in."""
        rows = rows.reshape(*mask.shape, *rows.shape[1:])
        return jnp.concatenate([rows, jnp.zeros_like(rows[:1])])

    probs, states, rewards, ended = jax.tree.map(lambda table: lax.collapse(table, 0, 2), tables)
    rows = *spread(states, probs, ended), (probs * rewards).sum(1)
    starts, over = jax.tree.map(lambda x: x[:, None], model.starts(start_key))
    indices, shares = spread(starts, jnp.full(over.shape, 1 / len(over), probs.dtype), over)
    keywords = {
        "start": jnp.zeros(count + 1, shares.dtype).at[indices].add(shares),
        "terminal": jnp.arange(count + 1) == count,
        "mask": jnp.pad(mask, ((0, 1), (0, 0)), constant_values=True),
    }
    return tuple(map(by_state, rows)), keywords, status

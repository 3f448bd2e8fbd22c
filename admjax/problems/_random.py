"""Problems drawn from a key. Each compiles its draw once for each size."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics.arrays import array_module
from .._numerics.xla.programs import jit
from ..core import Uniform
from ..core._errors import as_count
from ..core._interfaces import Key, from_key
from ..models import DiscreteMDP, Grid, SparseMDP
from ..models._labels import Labels
from ..models._mdp import refuse_huge_dense
from ._build import Number, as_numbers, require_range, slips, where
from ._maps import NESW, rectangle, walk

_LARGEST_DRAWN = 512
_LARGEST_REWARD = 0.99


def random_mdp(
    key: PRNGKeyArray,
    n_states: int,
    n_actions: int,
    transition_density: Number = 0.5,
    reward_density: Number = 0.1,
    start_density: Number = 0.2,
    min_prob: Number = 0.2,
    min_reward: Number = 0.3,
    ergodic: Number = 0.0,
    gamma: Number = 1.0,
) -> DiscreteMDP:
    """A random MDP with a few likely successors and rare rewards, for regret experiments.

    It never ends, so solve it with `average=True`, a `horizon` or a lower `gamma`. With
    `ergodic=0`, some states may be out of reach of others.

    Args:
        key: Decides the model.
        n_states: The number of states.
        n_actions: The number of actions.
        transition_density: The chance that a state is a candidate successor.
        reward_density: The chance that a state and action pay. At least one pair does.
        start_density: The chance that a state is a candidate start.
        min_prob: Candidates less likely than this are dropped, and one state takes their mass.
        min_reward: Rewards that are paid are uniform from this to 0.99.
        ergodic: The weight of the uniform distribution, which is then mixed into every row.
        gamma: The discount.

    Example:
        >>> import jax, admjax as adm
        >>> adm.problems.random_mdp(jax.random.key(0), 10, 3)
        DiscreteMDP(10 states, 3 actions, gamma=1)
    """
    shape = as_count("n_states", n_states), as_count("n_actions", n_actions)
    refuse_huge_dense(*shape)
    shares = {
        "transition_density": transition_density,
        "reward_density": reward_density,
        "start_density": start_density,
        "min_prob": min_prob,
        "ergodic": ergodic,
    }
    gamma, min_reward, *values = as_numbers(gamma=gamma, min_reward=min_reward, **shares)
    require_range("min_reward", min_reward, _LARGEST_REWARD)
    for name, value in zip(shares, values, strict=True):
        require_range(name, value)
    T, R, start = _draw_random_mdp(key, shape, *[*values, min_reward])
    return DiscreteMDP(T, R, gamma, start=start)


def garnet(
    key: PRNGKeyArray, n_states: int, n_actions: int, n_successors: int = 8, gamma: Number = 0.99
) -> SparseMDP:
    """A random sparse MDP of any size, with a fixed number of successors for each action.

    Successors are uniform, with replacement. Their probabilities are Dirichlet(1), rewards are
    uniform on [0, 1), and the start is uniform.

    Example:
        >>> import jax, admjax as adm
        >>> adm.problems.garnet(jax.random.key(0), 1000, 4).probs.shape
        (1000, 4, 8)
    """
    sizes = {"n_states": n_states, "n_actions": n_actions, "n_successors": n_successors}
    shape = tuple(as_count(name, size) for name, size in sizes.items())
    (discount,) = as_numbers(gamma=gamma)
    return SparseMDP(*_draw_garnet(key, shape, discount.dtype), gamma=discount)


def large_grid(
    key: PRNGKeyArray, size: int = 316, p_intended: Number = 0.8, gamma: Number = 0.99
) -> SparseMDP:
    """Cross a slippery square grid of any size, whose cells have random costs.

    State `row * size + col` has no label. The start is state 0 and the last state is terminal. The
    actions are north, east, south and west. Up to a side of 512 it has a `grid`, for drawing.

    Args:
        key: Decides the cost of acting in each cell, which is uniform on [0.5, 1.5).
        size: The length of a side.
        p_intended: The chance of the chosen direction. The two perpendicular ones share the rest.
        gamma: The discount.

    Example:
        >>> import jax, admjax as adm
        >>> adm.problems.large_grid(jax.random.key(0), 100)
        SparseMDP(10000 states, 4 actions, gamma=0.99)
    """
    size = as_count("size", size, least=2)
    p, discount = as_numbers(p_intended=p_intended, gamma=gamma)
    probs, successors = slips(p, 2), walk(rectangle(size, size), NESW, "left", "right")
    terminal = np.arange(size**2) == size**2 - 1
    paid = _draw_rewards(key, size**2, discount.dtype)
    return SparseMDP(
        successors,
        array_module(probs).broadcast_to(probs, successors.shape),
        where(terminal[:, None].repeat(len(NESW), axis=1), 0, paid),
        discount,
        start=0,
        terminal=terminal,
        actions=NESW,
        grid=_square(size) if size <= _LARGEST_DRAWN else None,
    )


@functools.lru_cache(4)
def _square(size: int) -> Grid:
    """Kept, as `jit` would otherwise compare every cell of two models of one size."""
    return Grid(Labels(itertools.product(range(size), repeat=2)), "↑→↓←")  # pyright: ignore[reportArgumentType]


@functools.partial(jit, static_argnames=("n_states", "dtype"))
def _draw_rewards(key: PRNGKeyArray, n_states: int, dtype: Any) -> Float[Array, "s 1"]:
    return -0.5 - from_key(Uniform((n_states, 1)), key, dtype)


@functools.partial(jit, static_argnames=("shape", "dtype"))
def _draw_garnet(
    key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any
) -> tuple[Int[Array, "s a k"], Float[Array, "s a k"], Float[Array, "s a"]]:
    key, draws, rewards = from_key((Key(), Uniform(shape), Uniform(shape[:2])), key, dtype)
    successors = jax.random.randint(key, shape, 0, shape[0], jnp.int32)
    # Normalised exponentials are Dirichlet(1). The offset keeps their sum from being 0.
    weights = jnp.finfo(dtype).eps ** 2 - jnp.log(1 - draws)
    return successors, weights / weights.sum(-1, keepdims=True), rewards


@functools.partial(jit, static_argnames="shape")
def _draw_random_mdp(
    key: PRNGKeyArray,
    shape: tuple[int, int],
    transition_density: Array,
    reward_density: Array,
    start_density: Array,
    min_prob: Array,
    ergodic: Array,
    min_reward: Array,
) -> tuple[Float[Array, "s a s"], Float[Array, "s a"], Float[Array, " s"]]:
    n_states, n_pairs = shape[0], shape[0] * shape[1]
    # The start is drawn as one more row.
    noise = Uniform((n_pairs + 1, 3, n_states)), Uniform(shape), Uniform(shape)
    draws, chance, size = from_key(noise, key, min_prob.dtype)

    density = jnp.append(jnp.full(n_pairs, transition_density), start_density)
    rows = jax.vmap(_thinned_row, (0, 0, None))(draws, density, min_prob)
    T = (1 - ergodic) * rows[:-1].reshape(*shape, n_states) + ergodic / n_states

    # If no pair pays, the nearest miss does, and it is equally likely to be any of them.
    pays = (chance < reward_density) | (chance == chance.min())
    return T, jnp.where(pays, min_reward + size * (_LARGEST_REWARD - min_reward), 0), rows[-1]


def _thinned_row(
    draws: Float[Array, "3 s"], density: Float[Array, ""], min_prob: Float[Array, ""]
) -> Float[Array, " s"]:
    """A distribution, made of uniform draws, whose nonzero entries are at least `min_prob`."""
    chance, size, rank = draws
    row = jnp.where(chance < density, min_prob + size * (1 - min_prob), 0)
    row /= jnp.where(row.any(), row.sum(), 1)
    row = jnp.where(row < min_prob, 0, row)
    missing = 1 - row.sum()
    heir = jnp.argmax(jnp.where((missing >= min_prob) | (row > 0), rank, -1))
    return row.at[heir].add(missing)

"""The values `U = rewards + chain U` of a discounted chain, such as controllers make of a model."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.arrays import unit_roundoff
from ..._numerics.implicit import series_solve
from ..._numerics.linear import solve_dominant

# Up to this many unknowns, elimination in XLA beats LAPACK, and it vectorises under `vmap`.
_MOST_ELIMINATED = 16
_MOST_ROUNDS = 8


def values_of_chain(chain: Float[Array, "n n"], rewards: Float[Array, "n k"]) -> Array:
    """A direct solve for each column of `rewards`. `chain` includes the discount."""
    system = jnp.eye(len(chain), dtype=chain.dtype) - chain
    if len(chain) > _MOST_ELIMINATED:
        return solve_dominant(system, rewards)
    return lax.custom_linear_solve(
        lambda x: (system[..., None] * x[None]).sum(1),
        rewards,
        lambda _, b: _eliminated(system, b),
        lambda _, b: _eliminated(system.T, b),
    )


def values_by_series(ahead: Callable[[Array], Array], rewards: Array) -> Array:
    """The same for a chain that is known by its product, `ahead(U)`, and is never built."""
    flat = lax.custom_linear_solve(
        lambda x: x - ahead(x.reshape(rewards.shape)).ravel(),
        rewards.ravel(),
        functools.partial(_refined, transposed=False),
        functools.partial(_refined, transposed=True),
    )
    return flat.reshape(rewards.shape)


def values_over(ahead: Callable[[Array], Array], rewards: Array, horizon: int) -> Array:
    """The first `horizon` terms of that series. Kahan's sum keeps the digits of a long one."""

    def add(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, lost, term = carry
        step = (term := ahead(term)) + lost
        return (new := total + step), step - (new - total), term

    return lax.fori_loop(1, horizon, add, (rewards, jnp.zeros_like(rewards), rewards))[0]


def _eliminated(system: Float[Array, "n n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Gauss-Jordan elimination. The system is diagonally dominant, so it needs no pivoting."""

    def eliminate(pivot: Array, table: Array) -> Array:
        row = table[pivot][None] / table[pivot, pivot]
        is_pivot = (jnp.arange(len(b)) == pivot)[:, None]
        return jnp.where(is_pivot, row, table - table[:, pivot][:, None] * row)

    return lax.fori_loop(0, len(b), eliminate, jnp.hstack([system, b]))[:, len(b) :]


def _refined(system: Callable[[Array], Array], b: Array, *, transposed: bool) -> Array:
    """Rounds of the series. Each settles the largest values that are still off, and leaves out the
    residuals that are rounding, which would hide those of smaller values.
    """

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, rounds = carry
        x += series_solve(system, residual, transposed)
        residual, size = b - system(x), abs(b) + abs(x) + abs(abs(x) - system(abs(x)))
        # The first round settles for half of the digits of float64, and is always refined.
        hidden = (abs(residual) <= 16 * unit_roundoff(b.dtype) * size) & (rounds > 0)
        return x, jnp.where(hidden, 0, residual), rounds + 1

    return lax.while_loop(
        lambda carry: (abs(carry[1]) > 0).any() & (carry[2] < _MOST_ROUNDS),
        improve,
        (b * 0, b, jnp.int32(0)),
    )[0]

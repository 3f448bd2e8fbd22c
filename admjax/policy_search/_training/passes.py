"""Gradient steps on shuffled minibatches."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import take
from ..._numerics.control import scan_modules
from ...core import Uniform
from ...core._errors import as_count
from ...core._interfaces import from_key
from . import critic as _critic
from .experience import Scalar
from .surrogate import Batch
from .updates import Optimizer, ascend

_Module = TypeVar("_Module")


class Passes(eqx.Module):
    """Several passes over a batch, each in shuffled minibatches."""

    epochs: int = eqx.field(static=True)
    minibatches: int = eqx.field(static=True)

    def __init__(self, epochs: int, minibatches: int) -> None:
        self.epochs = as_count("epochs", epochs)
        self.minibatches = as_count("minibatches", minibatches)

    def run(
        self,
        step: Callable[[_Module, Batch], _Module],
        learners: _Module,
        batch: Batch,
        key: PRNGKeyArray,
    ) -> _Module:
        """Apply `step` to each minibatch in turn."""
        size = len(batch.weight)
        if self.minibatches > size:
            raise ValueError(f"minibatches is {self.minibatches}, but a batch has {size} steps.")

        if self.minibatches == 1:
            return scan_modules(
                lambda old, _: (step(old, batch), None), learners, None, self.epochs
            )[0]

        def take_step(learners: _Module, rows: Int[Array, " sample"]) -> tuple[_Module, None]:
            return step(learners, jax.tree.map(lambda leaf: take(leaf, rows), batch)), None

        # Where the sizes do not divide, a few steps are used twice.
        grid = self.minibatches, math.ceil(size / self.minibatches)
        orders = jax.vmap(lambda key: _shuffled(key, *grid))(jax.random.split(key, self.epochs))
        return scan_modules(take_step, learners, orders.reshape(-1, grid[1]) % size)[0]


def fit_critic(optimizer: Optimizer, fitted: tuple[Any, PyTree], part: Batch) -> tuple[Any, PyTree]:
    """A critic and its optimiser's state, after one step towards a batch's targets."""

    def objective(critic: Any) -> Scalar:
        errors = _critic.values(critic, part.time, part.observation) - jnp.asarray(part.target)
        return -(part.weight * _critic.half_squares(critic, errors)).mean()

    return ascend(optimizer, *fitted, objective)


def _shuffled(key: PRNGKeyArray, rows: int, columns: int) -> Int[Array, "rows columns"]:
    """A random permutation, by shifting each row and each column of a grid a few times.

    Sorting random numbers would take a sixth of PPO's time on a CPU.
    """
    declared = [(Uniform(rows), Uniform(columns))] * 3
    row, column = jnp.indices((rows, columns), jnp.int32)
    for along, down in from_key(declared, key, jnp.float32):
        column = (column + take((along * columns).astype(jnp.int32), row)) % columns
        row = (row + take((down * rows).astype(jnp.int32), column)) % rows
    return row * columns + column

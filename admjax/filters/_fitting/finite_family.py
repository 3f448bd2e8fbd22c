"""Baum and Welch's algorithm: each row of a table becomes its expected counts, normalised."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import array_module, to_device
from ..._numerics.summation import accurate_sum
from ...core import replace
from ...core._iteration import Point, is_growing
from ...models import DiscretePOMDP
from .climb import Family
from .faults import Fault, first_fault, no_fault
from .finite_passes import (
    Chain,
    Successors,
    Tables,
    careful_counts,
    quick_counts,
    stored_mdp,
    tables_of,
)
from .fixed import free_entries
from .sequences import Steps

# A row that is expected to be used less often than this is left as it is.
_UNVISITED = 1e-8
# States whose chances of each reading differ by less than this are as good as twins.
_ALIKE = 0.03


class FiniteFamily(Family):
    """The tables of a `DiscretePOMDP`. Unless it is `careful`, an underflow is a fault."""

    successors: Successors
    terminal: Bool[Array, " s"]
    pseudocount: Float[Array, ""]
    careful: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: DiscretePOMDP, fixed: Mapping[str, Any], pseudocount: Any, careful: bool
    ) -> "FiniteFamily":
        (tables, successors, terminal), n = tables_of(model), model.n_states
        shapes = {"T": (n, model.n_actions, n), "O": model.O.shape, "start": (n,)}
        if model.n_actions == 1:
            # A hidden Markov model's masks need no axis for its action.
            axes = {
                name: at for name, at in (("T", 1), ("O", 0)) if np.ndim(fixed.get(name, 0)) == 2
            }
            fixed = {
                **fixed,
                **{name: np.expand_dims(fixed[name], at) for name, at in axes.items()},
            }
        free = free_entries(fixed, shapes)
        if successors is not None and "T" in fixed and np.ndim(fixed["T"]):
            xp = array_module(successors)
            free["T"] = xp.take_along_axis(free["T"], xp.asarray(successors), -1)
        elif successors is not None:
            free["T"] = np.full(successors.shape, free["T"][0, 0, 0])
        return cls(tables, free, None, successors, terminal, pseudocount, careful)

    def model(self, guess: DiscretePOMDP, tables: Tables) -> DiscretePOMDP:
        """The guess with these tables."""
        dtype, name = guess.gamma.dtype, "T" if self.successors is None else "probs"
        mdp = replace(stored_mdp(guess), start=tables["start"], **{name: tables["T"].astype(dtype)})
        sensor = to_device(tables["O"], dtype)
        return eqx.tree_at(lambda model: (model.mdp, model.O), guess, (mdp, sensor))

    def em_step(self, steps: Steps, parameters: Tables) -> Point:
        chain = Chain.of(parameters, self.successors, self.terminal)
        if self.careful:
            counts, logs = careful_counts(chain, steps)
            log_likelihood, status = accurate_sum(logs), first_fault(logs, exact=True)
        else:
            counts, log_likelihood, is_right = quick_counts(chain, steps)
            status = no_fault().unless_decided(~is_right, Fault.UNDERFLOW)
        objective, following, weights = log_likelihood, {}, {}
        for name, table in parameters.items():
            free = self.free[name] & (self.guess[name] > 0)
            count = jnp.where(free, counts[name] + self.pseudocount, 0)
            moves = free & (count.sum(-1, keepdims=True) > _UNVISITED)
            following[name], weights[name] = _shared(count, moves, table), moves.astype(table.dtype)
            objective += self.pseudocount * jnp.log(jnp.where(free & (table > 0), table, 1)).sum()
        growing = is_growing(parameters, following)
        return Point(parameters, following, objective, log_likelihood, growing, weights, status)

    def repaired(self, ahead: Tables, last: Point) -> Tables:
        """No entry falls by more than a factor of 10, so none is lost."""

        def table(ahead: Array, third: Array, weights: Array) -> Array:
            return _shared(jnp.maximum(ahead, third / 10), weights > 0, third)

        return jax.tree.map(table, ahead, last.following, last.weights)

    def scattered(self, guess: Tables, noise: Tables, movable: Tables) -> Tables:
        """Each entry is multiplied by an exponential draw, which makes an even row uniform."""

        def table(guess: Array, noise: Array, movable: Array) -> Array:
            return _shared(guess * (1e-3 - jnp.log1p(-noise)), movable, guess)

        return jax.tree.map(table, guess, noise, movable)

    def is_symmetric(self, parameters: Tables) -> Bool[Array, ""]:
        """Whether two states give the same readings, as they did in the guess."""
        rows = jnp.concatenate([self.guess["O"], parameters["O"]]).swapaxes(0, 1)
        rows = jnp.column_stack([rows.reshape(len(rows), -1), self.terminal.astype(rows.dtype)])
        # Sorted by any irregular sum of their entries, rows that are alike come together.
        mix = np.sin(np.arange(1, rows.shape[1] + 1) ** 2).astype(rows.dtype)
        rows = rows[jnp.argsort((rows * mix[None]).sum(1))]
        return (abs(rows[1:] - rows[:-1]) < _ALIKE).all(1).any()


def _shared(sizes: Array, moves: Array, table: Array) -> Array:
    """`table`, where the entries that move share what the others leave, by their `sizes`."""
    sizes = jnp.where(moves, sizes, 0)
    total, own = (x.sum(-1, keepdims=True) for x in (sizes, jnp.where(moves, table, 0)))
    share = jnp.where((moves | (table == 0)).all(-1, keepdims=True), 1, own)
    return jnp.where(moves & (total > 0), share * (sizes / jnp.where(total > 0, total, 1)), table)

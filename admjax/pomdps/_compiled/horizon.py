"""Both bounds for a finite horizon, by backward induction on the same beliefs at every step."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ..._numerics.arrays import dot, unit_roundoff
from .mixtures import losses, mixtures, upper_backup
from .tables import Beliefs, Found, Scalar, Tables, Vectors, at_start, best_backups


class Horizon(eqx.Module):
    """It has the methods of `Endless`, and leaves nothing from one round to the next."""

    steps: int = eqx.field(static=True)

    def span(self, tables: Tables) -> Scalar:
        return jnp.minimum(self.steps, 1 / (1 - tables.model.gamma))

    def with_beliefs(self, sources: Int[Array, " n"]) -> "Horizon":
        return self

    def round(
        self, tables: Tables, beliefs: Beliefs, ahead: Array, grain: Scalar, is_first: Array
    ) -> tuple["Horizon", Found]:
        rows, span = beliefs.rows, self.span(tables)
        share, slots = tables.share + unit_roundoff(rows.dtype), jnp.arange(len(rows))

        def backward(later: tuple[Vectors, Array], _: None) -> tuple[Any, Any]:
            alphas, bounds = later
            graph = best_backups(tables, beliefs, ahead, alphas)
            earned, lower_sizes = tables.back_up(graph, alphas)
            mixed = mixtures(tables, beliefs, ahead, bounds, 0.04 * grain / span)
            bounds, upper_sizes, actions = upper_backup(tables, beliefs, ahead, mixed, bounds)
            followed, sizes = mixed.under(actions), upper_sizes + (rows * lower_sizes).sum(1)
            lost = losses(beliefs, ahead[slots, actions], followed, alphas)
            now = earned - share * lower_sizes, bounds + share * upper_sizes
            return now, (graph, (actions, followed, lost, sizes))

        def forward(carry: tuple[Array, ...], step: Any) -> tuple[tuple[Array, ...], None]:
            (visits, all_lost, all_sizes, all_paid), (actions, followed, lost, sizes) = carry, step
            moved = visits[:, None, None] * followed.weights
            paid = (rows * abs(tables.model.R).T[actions]).sum(1)
            return (
                jnp.zeros_like(visits).at[followed.members].add(moved),
                all_lost.at[slots, actions].add(visits[:, None] * lost),
                all_sizes + dot(visits, sizes),
                all_paid + dot(visits, paid),
            ), None

        zeros = jnp.zeros_like(rows)
        (alphas, bounds), (graph, steps) = lax.scan(
            backward, (zeros, zeros[:, 0]), length=self.steps, reverse=True
        )
        first = zeros[:, 0].at[0].set(1), jnp.zeros_like(ahead[..., 0]), zeros[0, 0], zeros[0, 0]
        _, lost, sizes, paid = lax.scan(forward, first, steps)[0]
        bounds = at_start(tables, alphas[0], bounds[0])
        policy = graph.actions, graph.successors, alphas
        return self, Found(*bounds, *policy, share * sizes, paid / span, lost)

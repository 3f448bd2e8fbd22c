"""A controller's chain on only those pairs of node and state that it can meet.

In a large model these are few, since each node serves states that the agent cannot tell apart.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import dot, is_traced, stop_gradients, take, to_device
from ..._numerics.xla.programs import filter_jit
from ...models import DiscretePOMDP, SparseMDP
from .chains import series

_Indices = Int[np.ndarray, " n"]


class Visited(NamedTuple):
    """The pairs, of which node 0's come first, and the moves among them.

    Attributes:
        outcomes, readings: Each move's flat index in the table of outcomes, and in `O`.
    """

    states: Int[Array, " pair"]
    actions: Int[Array, " pair"]
    sources: Int[Array, " move"]
    targets: Int[Array, " move"]
    outcomes: Int[Array, " move"]
    readings: Int[Array, " move"]

    @classmethod
    def of(
        cls, pomdp: DiscretePOMDP, actions: _Indices, successors: Int[np.ndarray, "x o"]
    ) -> "Visited":
        """For a sparse model that is concrete but for its derivatives.

        The derivative in a probability of 0 depends on where that would lead. So in a table that
        varies, the zeros count as moves from the pairs that are really met.
        """
        model, mdp, n = stop_gradients(pomdp), cast(SparseMDP, pomdp.mdp), pomdp.n_states
        probs, reached = map(np.asarray, _outcomes(model))
        possible, can_read = probs > 0, np.asarray(model.O) > 0

        def moves(pairs: _Indices, possible: np.ndarray, can_read: np.ndarray) -> list[_Indices]:
            nodes, states = np.divmod(pairs, n)
            pair, slot = np.nonzero(possible[states, actions[nodes]])
            at = states[pair], actions[nodes[pair]], slot
            move, observation = np.nonzero(can_read[at[1], reached[at]])
            arrivals, pair = reached[at][move], pair[move]
            return [
                pairs[pair],
                successors[nodes[pair], observation].astype(np.int64) * n + arrivals,
                np.ravel_multi_index(at, probs.shape)[move],
                np.ravel_multi_index((at[1][move], arrivals, observation), can_read.shape),
            ]

        def newly_reached(level: _Indices) -> _Indices:
            found = [np.zeros(0, int)]
            while len(level := np.unique(level[~seen[level]])):
                seen[level] = True
                found.append(level)
                level = moves(level, possible, can_read)[1]
            return np.concatenate(found)

        seen, begins = np.zeros(len(actions) * n, bool), np.asarray(model.start) > 0
        met = newly_reached(np.flatnonzero(begins))
        varies = is_traced(mdp.probs, mdp.overflow), is_traced(pomdp.O)
        near = moves(met, possible | varies[0], can_read | varies[1])
        beyond = newly_reached(np.append(near[1], np.flatnonzero(begins | is_traced(pomdp.start))))
        edges = [*map(np.concatenate, zip(near, moves(beyond, possible, can_read), strict=True))]
        pairs = np.union1d(np.arange(n), np.append(met, beyond))
        edges[:2] = np.searchsorted(pairs, edges[:2])
        return cls(*(to_device(x, np.int32) for x in (pairs % n, actions[pairs // n], *edges)))

    def start_value(self, pomdp: DiscretePOMDP, horizon: int | None) -> Float[Array, ""]:
        """What node 0 earns from the start."""
        chances = _outcomes(pomdp)[0].ravel()[self.outcomes] * pomdp.O.ravel()[self.readings]
        weights = pomdp.gamma * chances

        def ahead(U: Float[Array, " pair"]) -> Float[Array, " pair"]:
            return jnp.zeros_like(U).at[self.sources].add(weights * take(U, self.targets))

        values = series(ahead, pomdp.R[self.states, self.actions], horizon)
        return dot(pomdp.start, values[: pomdp.n_states])


@filter_jit
def _outcomes(pomdp: DiscretePOMDP) -> tuple[Float[Array, "s a k"], Int[Array, "s a k"]]:
    pairs = jnp.indices((pomdp.n_states, pomdp.n_actions))
    return jax.vmap(jax.vmap(pomdp.mdp.outcomes))(*pairs)[:2]

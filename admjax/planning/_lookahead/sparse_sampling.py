"""Sparse sampling: forward search over drawn outcomes."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._numerics.random.threefry import Words
from ...core._errors import as_count
from ...core._iteration import Status
from ...core._simulation import StepsLeft
from .._planner.dynamics import Children, SearchDynamics
from .._planner.planner import LeafPlanner, Plan, Root, greedy
from .forward_search import refuse_large_tree, tree_values


class SparseSampling(LeafPlanner):
    """Forward search over a few sampled outcomes of each action (book, section 9.5).

    Its work, `(actions * samples)**depth`, does not depend on the number of states. The value is
    biased upwards, and tends to that of `ForwardSearch` as `samples` grows.

    Args:
        model: A problem with discrete actions.
        depth: How many steps to look ahead.
        samples: How many outcomes to draw for each action in each state.
        leaf_value: A number, a table `U[s]` or a function `state -> value`.

    Example:
        >>> import jax, admjax as adm
        >>> search = adm.planning.SparseSampling(adm.problems.hex_world(), depth=2, samples=8)
        >>> int(search.plan(jax.random.key(0), 15).action)
        5
    """

    _: dataclasses.KW_ONLY
    samples: int = eqx.field(static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_discrete()
        self.samples = as_count("samples", self.samples)
        remedy = "Lower depth or samples, or use MCTS."
        refuse_large_tree(SearchDynamics(self.model), self.samples, self._levels, remedy)

    def _search(self, root: Root) -> tuple[Plan, Status]:
        shape = len(root.allowed), self.samples
        dynamics = SearchDynamics(self.model).prepared_for(math.prod(shape) ** self._levels)
        move = jax.vmap(jax.vmap(dynamics.step, (None, 0, 0, None)), (None, 0, 0, None))

        def expand(state: PyTree, allowed: Array, left: StepsLeft, stream: Words) -> Children:
            actions = jnp.indices(shape, jnp.int32)[0]
            states, rewards, ended = move(state, actions, dynamics.draw(stream, *shape), left)
            used = jnp.broadcast_to(allowed[:, None], shape)
            probs = used.astype(dynamics.dtype) / self.samples
            return Children(probs, states, jnp.where(used, rewards, 0), ended, allowed)

        return greedy(tree_values(self, dynamics, root, expand, self.samples)), Status.start()

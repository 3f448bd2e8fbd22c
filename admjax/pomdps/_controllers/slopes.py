"""The derivatives of a solution, which are those of the exact values of its policy graph.

An optimal policy stays optimal under a small change in the model, kinks aside. So these are also
the derivatives of the optimum, and no search is ever differentiated.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import dot
from ..._numerics.implicit import with_derivatives
from ..._numerics.xla.programs import filter_jit
from ...models import DiscretePOMDP, SparseMDP
from .._policies.plans import PolicyGraph
from .chains import GraphChain
from .visited import Visited

# The value at the start, and some alpha vectors.
Values = tuple[Float[Array, ""], Float[Array, "n s"]]

# In a sparse model, all nodes are evaluated in all states while a sweep has at most so many terms.
_MOST_TERMS = 2**20
_LEAST_NODES = 16


def with_slopes(
    pomdp: DiscretePOMDP,
    values: Values,
    graph: PolicyGraph,
    nodes: Int[Array, " n"],
    horizon: int | None,
    trusted: Bool[Array, ""],
) -> Values:
    """`values`, differentiated as what node 0 earns from the start and `nodes` from each state.

    With a horizon, the graph may have a first axis for the step.
    """
    expression = functools.partial(_earned, horizon)
    return with_derivatives(pomdp, values, (graph, nodes), trusted, expression=expression)


def with_host_slopes(
    pomdp: DiscretePOMDP,
    values: Values,
    actions: Int[np.ndarray, " x"],
    successors: Int[np.ndarray, "x o"],
    nodes: Int[np.ndarray, " n"],
    horizon: int | None,
) -> Values:
    """The same for a concrete graph of any size. A large one's vectors have derivatives of NaN."""
    mdp, known = pomdp.mdp, jnp.bool_(True)
    each = mdp.probs.size + pomdp.O[0].size if isinstance(mdp, SparseMDP) else 0
    if len(actions) * each > _MOST_TERMS:
        visited = Visited.of(pomdp, actions, successors)
        earned = functools.partial(_visited_value, horizon)
        value = with_derivatives(pomdp, values[0], visited, known, expression=earned)
        return value, with_derivatives(value, values[1], None, ~known, expression=_spread)
    # Padded to a power of two, the graphs of similar models share a compiled program.
    size = max(1 << (len(actions) - 1).bit_length(), _LEAST_NODES)
    tables = (np.resize(table, (size, *table.shape[1:])) for table in (actions, successors))
    graph = PolicyGraph(*(jnp.asarray(table, jnp.int32) for table in tables))
    return with_slopes(pomdp, values, graph, jnp.asarray(nodes), horizon, known)


def _earned(horizon: int | None, pomdp: DiscretePOMDP, _: Values, known: Any) -> Values:
    value, alphas = _graph_values(pomdp, known[0], horizon)
    return value, alphas[known[1]]


@filter_jit
def _graph_values(pomdp: DiscretePOMDP, graph: PolicyGraph, horizon: int | None) -> Values:
    def step(later: Array, graph: PolicyGraph) -> tuple[Array, None]:
        chain = GraphChain(pomdp, [graph])
        return chain.rewards() + chain.ahead(later), None

    if graph.actions.ndim == 1:
        values = GraphChain(pomdp, [graph]).values(horizon)
    else:
        last = jnp.zeros((graph.actions.shape[1], pomdp.n_states, 1), pomdp.gamma.dtype)
        values = lax.scan(step, last, graph, reverse=True)[0]
    return dot(pomdp.start, values[0, :, 0]), values[..., 0]


@filter_jit
def _visited_value(horizon: int | None, pomdp: DiscretePOMDP, _: Array, visited: Visited) -> Array:
    return visited.start_value(pomdp, horizon)


def _spread(value: Array, alphas: Array, _: None) -> Array:
    return jnp.full_like(alphas, value)

"""The best deterministic controller of a given size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from ..._numerics.arrays import is_traced, to_device, unit_roundoff
from ..._numerics.control import select
from ..._numerics.ties import first_best, least_tied
from ..._numerics.xla.programs import jit
from ...core._errors import as_count
from ...models import DiscretePOMDP
from .._checks import check_endless
from .._policies.plans import Controller
from .._policies.solution import Solution
from .fixed_size import as_solution, value_of

# Controllers times the square of their pairs of node and state: about a minute's work.
MOST_WORK = 2 * 10**10
_MOST_GRAPH_ENTRIES = 3 * 10**7
_BATCH_ENTRIES = 2**15


def controller_enumeration(pomdp: DiscretePOMDP, *, nodes: int) -> Solution:
    """The best deterministic controller of up to `nodes` nodes at the start belief.

    It lists the graphs on the host, each under one numbering of its nodes, and evaluates them in
    a compiled loop. `iterations` counts the controllers tried, and `error_bound` is the distance
    from the fast informed bound.

    Raises:
        ValueError: If there are too many controllers.

    Example:
        >>> import admjax as adm
        >>> best = controller_enumeration(adm.problems.crying_baby(), nodes=2).policy
        >>> best.actions.tolist(), best.successors.tolist()
        ([0, 2], [[1, 1], [0, 1]])
    """
    check_endless(pomdp)
    if is_traced(pomdp):
        raise ValueError("Enumeration runs on the host, so call it outside jit, vmap and grad.")
    nodes = as_count("nodes", nodes)
    size = (nodes * pomdp.n_states) ** 2
    listed = all_controllers(nodes, pomdp.n_actions, pomdp.n_observations, MOST_WORK // size)
    if listed is None:
        raise ValueError(
            f"There are too many controllers of {nodes} nodes to list. Use fewer nodes, "
            "controller_policy_iteration or controller_nonlinear_program."
        )
    best = listed.tables(int(_best(pomdp, listed, max(_BATCH_ENTRIES // size, 1))))
    count = to_device(listed.size, np.int32)
    return as_solution(pomdp, Controller(*best), count, to_device(True, bool))


class Controllers(NamedTuple):
    """Deterministic controllers: each graph, with each choice of the nodes' actions in turn."""

    choices: Int[Any, "choice x"]
    graphs: Int[Any, "graph x o"]

    @property
    def size(self) -> int:
        return len(self.choices) * len(self.graphs)

    def tables(self, index: Any) -> tuple[Any, Any]:
        """The actions and successors of one of them."""
        graph, choice = divmod(index, len(self.choices))
        return self.choices[choice], self.graphs[graph]


def all_controllers(
    nodes: int, n_actions: int, n_observations: int, most: int
) -> Controllers | None:
    """Every controller of up to `nodes` nodes, or `None` if there are more than `most`."""
    # With two actions, 64 nodes are already far past any limit.
    if nodes > 64:
        return None
    n_choices = n_actions**nodes
    if (graphs := _graphs(nodes, n_observations, min(most, 2**31 - 1) // n_choices)) is None:
        return None
    choices = np.arange(n_choices)[:, None] // n_actions ** np.arange(nodes)[::-1] % n_actions
    return Controllers(choices.astype(np.int32), graphs)


def _graphs(nodes: int, n_observations: int, most: int) -> Int[np.ndarray, "n x o"] | None:
    """Every table of successors that reaches all nodes, numbered in the order it first names them.

    A smaller controller is among them too, since any loop can be unrolled.
    """
    length = nodes * n_observations
    most = min(most, _MOST_GRAPH_ENTRIES // length)
    tables, named = np.zeros((1, 0), np.int32), np.ones(1, int)
    for entry in range(length):
        # A row's last entry must name a new node if the next row would else be out of reach.
        forced = ((entry + 1) // n_observations == named) & (named < nodes)
        counts = np.where(forced, 1, np.minimum(named + 1, nodes))
        if counts.sum() > most:
            return None
        parents = np.repeat(np.arange(len(tables)), counts)
        ranks = np.arange(len(parents)) - (counts.cumsum() - counts)[parents]
        successors = np.where(forced[parents], named[parents], ranks).astype(np.int32)
        tables = np.column_stack([tables[parents], successors])
        named = np.maximum(named[parents], successors + 1)
    return tables.reshape(-1, nodes, n_observations)


@jit(static_argnums=2)
def _best(pomdp: DiscretePOMDP, listed: Controllers, batch: int) -> Int[Array, ""]:
    """The first controller that no other beats by more than rounding."""
    total = listed.size
    batch = min(batch, total)
    share = 16 * unit_roundoff(pomdp.gamma.dtype) / (1 - pomdp.gamma)

    def search(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        first = jnp.minimum(block * batch, total - batch).astype(jnp.int32)
        tables = jax.vmap(listed.tables)(first + jnp.arange(batch, dtype=jnp.int32))
        values = jax.vmap(value_of, (0, None))(tables, pomdp)
        # A huge penalty that the best controller never pays must not widen the tie.
        slack = share * jnp.minimum(abs(top := values.max()), abs(pomdp.R).max())
        better = least_tied(top, slack) > best[0]
        return select(better, (top, first + first_best(values, slack)), best)

    nothing = jnp.full((), -jnp.inf, share.dtype), jnp.int32(0)
    return lax.fori_loop(0, -(-total // batch), search, nothing)[1]

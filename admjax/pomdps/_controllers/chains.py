"""The Markov chain that policy graphs make of a model, and its values `U = rewards + chain U`.

There is one graph for each player, so a POMDP has one (book, sections 23.1 and 27.6).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import dot, unit_roundoff
from ..._numerics.implicit import series_solve
from ..._numerics.linear import solve_dominant
from ..._numerics.shapes import chex
from ..._numerics.summation import absorbed
from ...models import POMG, DiscretePOMDP
from ...models._pomdp import backward
from .._policies.plans import END, ConditionalPlan, PolicyGraph, is_random

# By each player's node, the state, and who is paid. A POMDP or a team has one payee.
Values = Float[Array, "*nodes s payee"]

# Up to so many unknowns, a direct solve beats the series: in a POMDP, and in a game.
_MOST_DIRECT, _MOST_DIRECT_JOINT = 512, 256
# Up to this many unknowns, elimination in XLA beats LAPACK, and it vectorises under `vmap`.
_MOST_ELIMINATED = 16
# The most numbers that copies of a game's tables may hold at once.
_BATCH_NUMBERS = 2**21
_MOST_ROUNDS = 8


class GraphChain(NamedTuple):
    """The chain on the players' nodes and the state. Nothing is checked, and all may be traced.

    A node has a branch for each action that it may draw, and only one if its action is certain.
    Probabilities must be of the model's type. After `END` a `ConditionalPlan` earns nothing, and a
    bare `PolicyGraph` starts again.
    """

    model: DiscretePOMDP | POMG
    graphs: Sequence[PolicyGraph]

    def start_value(self, horizon: int | None = None) -> Float[Array, " payee"]:
        """The value at the start distribution, with every player in node 0."""
        return dot(self.model.start, self.values(horizon)[(0,) * len(self.graphs)])

    def values(self, horizon: int | None = None) -> Values:
        """The expected discounted return."""
        return self.total(self.rewards(), horizon)

    def rewards(self, R: Float[Array, "payee s *actions"] | None = None) -> Values:
        """The expected reward of one step, by default from the model's own table."""
        if R is None:
            R = self.model._rewards if isinstance(self.model, POMG) else self.model.R[None]
        chex.assert_rank(R, 2 + len(self.graphs))
        return self._by_node(jnp.moveaxis(R, (0, 1), (-1, -2))[*self._branch_actions()])

    def total(self, rewards: Values, horizon: int | None = None) -> Values:
        """The discounted sum of any rewards over `horizon` steps, or for ever."""
        if horizon is not None:
            return _finite_series(self.ahead, rewards, horizon)
        model, unknowns = self.model, math.prod(rewards.shape[:-1])
        if isinstance(model, POMG):
            direct = unknowns <= _MOST_DIRECT_JOINT
            direct &= model.O.size * model.n_states <= _BATCH_NUMBERS
        else:
            direct = unknowns <= _MOST_DIRECT
        if not direct:
            return _endless_series(self.ahead, rewards)
        return _solved(self.matrix(), rewards.reshape(unknowns, -1)).reshape(rewards.shape)

    def ahead(self, U: Values) -> Values:
        """The discounted expectation of `U` one step later, which is linear in `U`."""
        model, players = self.model, len(self.graphs)
        chex.assert_shape(U, (*[None] * players, model.n_states, None))
        for player in reversed(range(players)):
            U = _at_successors(self.graphs[player], U, player)
        # From [branch 1, o1, branch 2, o2, ...] to [joint branch, joint observation, ...].
        U = jnp.moveaxis(U, tuple(range(0, 2 * players, 2)), tuple(range(players)))
        later = U.reshape(math.prod(U.shape[:players]), -1, *U.shape[-2:])
        if isinstance(model, POMG):
            future = _moved_in_game(model, self._branch_actions(), later)
        else:
            future = _moved_in_pomdp(model, self.graphs[0], later[..., 0])[..., None]
        return model.gamma * self._by_node(future)

    def matrix(self) -> Float[Array, "n n"]:
        """The matrix of `ahead`, on pairs of joint node and state."""
        model, graphs = self.model, self.graphs
        etas = [_successor_probs(graph, model.O.dtype) for graph in graphs]
        # Sums of products fuse, and unlike tiny matrix products they vectorise under `vmap`.
        if not any(is_random(graph.actions) for graph in graphs):
            at, eta = self._branch_actions(), functools.reduce(jnp.kron, etas)
            links = (eta * model.O[*at].reshape(len(eta), model.n_states, -1, 1)).sum(2)
            chain = jnp.moveaxis(model.T, 0, -2)[*at][..., None] * links[:, None]
        elif isinstance(model, POMG):
            chain = _player_by_player(model, graphs, etas)
        else:
            links = (etas[0][:, :, None] * model.O[None, ..., None]).sum(3)
            links *= graphs[0].actions[..., None, None]
            chain = (model.T[None, ..., None] * links[:, None]).sum(2)
        return model.gamma * chain.swapaxes(2, 3).reshape(len(chain) * model.n_states, -1)

    def _branch_actions(self) -> list[Int[Array, " joint_branch"]]:
        """Each player's action on every joint branch."""
        grids = jnp.meshgrid(*(_actions(graph).ravel() for graph in self.graphs), indexing="ij")
        return [grid.ravel() for grid in grids]

    def _by_node(self, by_branch: Float[Array, "joint_branch s payee"]) -> Values:
        """The mean over each joint node's branches."""
        shape = [size for graph in self.graphs for size in graph.actions.shape]
        total = by_branch.reshape(*shape, *by_branch.shape[1:])
        for player, graph in enumerate(self.graphs):
            if is_random(graph.actions):
                others = [axis for axis in range(total.ndim) if axis not in (player, player + 1)]
                total = (jnp.expand_dims(graph.actions, others) * total).sum(player + 1)
        return total


def series(ahead: Callable[[Array], Array], rewards: Array, horizon: int | None) -> Array:
    """`rewards + ahead(rewards) + ...`, for `horizon` terms or for ever."""
    if horizon is None:
        return _endless_series(ahead, rewards)
    return _finite_series(ahead, rewards, horizon)


def _actions(graph: PolicyGraph) -> Int[Array, "x branch"]:
    actions = graph.actions
    return jnp.indices(actions.shape)[1] if is_random(actions) else actions[:, None]


def _at_successors(graph: PolicyGraph, U: Array, axis: int) -> Array:
    """`U`, with one axis for branches and one for observations in place of the graph's nodes."""
    actions, successors = _actions(graph), graph.successors
    if is_random(successors):
        eta = _successor_probs(graph, U.dtype).reshape(actions.size, *successors.shape[2:])
        later = jnp.tensordot(eta, U, (2, axis), precision="highest")
        return jnp.moveaxis(later, (0, 1), (axis, axis + 1))
    if isinstance(graph, ConditionalPlan):
        U = jnp.insert(U, graph.n_nodes, 0, axis)
        successors = jnp.where(successors == END, graph.n_nodes, successors)
    return jnp.take(U, successors, axis, mode="clip").repeat(actions.shape[1], axis)


def _successor_probs(graph: PolicyGraph, dtype: Any) -> Float[Array, "x branch o x"]:
    """The chance of each successor. If that is certain, one row stands for all branches."""
    actions, successors = graph.actions, graph.successors
    if not is_random(successors):
        return jax.nn.one_hot(successors, graph.n_nodes, dtype=dtype)[:, None]
    if is_random(actions):
        return successors
    return jnp.take_along_axis(successors, actions[:, None, None, None], 1, mode="clip")


def _moved_in_pomdp(
    pomdp: DiscretePOMDP, graph: PolicyGraph, later: Float[Array, "branch o s"]
) -> Float[Array, "branch s"]:
    """Each action's table meets all nodes in one product, and is not copied for each."""
    actions, random = graph.actions, is_random(graph.actions)
    move = jax.vmap(backward, (None, 0 if random else None, 0))
    if random:
        seen = (pomdp.O.mT[None] * later.reshape(*actions.shape, *later.shape[1:])).sum(2)
        moved = move(pomdp.mdp, jnp.moveaxis(seen, 0, 2), jnp.arange(pomdp.n_actions))
        return jnp.moveaxis(moved, 2, 0).reshape(len(later), -1)
    moved = move(pomdp.mdp, (pomdp.O[actions].mT * later).sum(1).T, jnp.arange(pomdp.n_actions))
    return moved[actions, :, jnp.arange(len(actions))]


def _moved_in_game(
    game: POMG, actions: list[Array], later: Float[Array, "branch o s payee"]
) -> Float[Array, "branch s payee"]:
    """Joint actions are many and the state may be factored, so each branch is moved on its own."""

    def moved(branch: tuple[list[Array], Array]) -> Float[Array, "s payee"]:
        action, later = branch
        chances = game.O[*action].reshape(game.n_states, -1).T
        return game._expected(action, (chances[..., None] * later).sum(0))

    each = game.n_states**2 * max(1, later.shape[-1] / game._factors[0].shape[-1])
    if len(later) * each <= _BATCH_NUMBERS:
        return jax.vmap(moved)((actions, later))
    return lax.map(jax.checkpoint(moved), (actions, later))  # pyright: ignore


def _player_by_player(
    game: POMG, graphs: Sequence[PolicyGraph], etas: Sequence[Array]
) -> Float[Array, "x s next_s next_x"]:
    """A game's chain. Building the players' joint controller first takes up to 60% longer."""
    players, n_states = game.n_players, game.n_states
    T = jnp.expand_dims(game.T, range(players + 2, 2 * players + 2))
    chain = jnp.moveaxis(T * game.O[None], 0, players)
    # Each player's action and observation give way to its node and next node, at the end.
    for done, (graph, eta) in enumerate(zip(graphs, etas, strict=True)):
        psi = graph.actions
        psi = psi if is_random(psi) else jax.nn.one_hot(psi, len(chain), dtype=eta.dtype)
        moves = psi[..., None, None] * eta
        chain = jnp.tensordot(chain, moves, ((0, players - done + 2), (1, 2)), precision="highest")
    chain = chain.transpose(*range(2, chain.ndim, 2), 0, 1, *range(3, chain.ndim, 2))
    return chain.reshape(math.prod(map(len, etas)), n_states, n_states, -1)


def _solved(chain: Float[Array, "n n"], rewards: Float[Array, "n k"]) -> Array:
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


def _endless_series(ahead: Callable[[Array], Array], rewards: Array) -> Array:
    """The values of a chain that is known by its product, `ahead(U)`, and is never built."""
    flat = lax.custom_linear_solve(
        lambda x: x - ahead(x.reshape(rewards.shape)).ravel(),
        rewards.ravel(),
        functools.partial(_refined, transposed=False),
        functools.partial(_refined, transposed=True),
    )
    return flat.reshape(rewards.shape)


def _finite_series(ahead: Callable[[Array], Array], rewards: Array, horizon: int) -> Array:
    """The first `horizon` terms of that series. Kahan's sum keeps the digits of a long one."""

    def add(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, lost, term = carry
        term = ahead(term)
        return *absorbed(total, term + lost), term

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

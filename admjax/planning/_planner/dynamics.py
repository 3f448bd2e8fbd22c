"""A model as a search sees it: states of any shape, with successors that are listed or drawn."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.random.threefry import Words
from ..._numerics.shapes import chex
from ..._numerics.xla.backend import backend_of
from ...core import FiniteProblem, Problem
from ...core._errors import is_distribution
from ...core._interfaces import draw, noise_size, state_type
from ...core._simulation import Dynamics, StepsLeft, outcome_count, outcomes_of
from ...models._mdp import TabularMDP


class Children(NamedTuple):
    """What actions may lead to. An action that is not allowed has no probability."""

    probs: Float[Array, "*action k"]
    states: PyTree
    rewards: Float[Array, "*action k"]
    ended: Bool[Array, "*action k"]
    allowed: Bool[Array, "*action"]


class SearchDynamics(Dynamics):
    """A model while a search is traced: its states in fixed types, and their Bellman backups."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.space: Any = problem.action_space
        self.n_states = problem.n_states if isinstance(problem, FiniteProblem) else None

    def prepared_for(self, draws: int) -> Self:
        """The fastest form for about this many steps. Ask for it outside a search's loops."""
        model = self.problem
        # Preparing a table costs as much as a draw from each of its rows.
        huge = isinstance(model, TabularMDP) and model.n_states * model.n_actions > draws
        return self.prepared(resets=False, steps=not huge)

    @functools.cached_property
    def state_type(self) -> PyTree:
        """The shape and type of each part of a state."""
        return state_type(self.problem)

    @property
    def state_bytes(self) -> int:
        """The memory that a state takes."""
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self.state_type))

    @property
    def noise_bytes(self) -> int:
        """The memory that one step's noise takes, at most."""
        return 8 * noise_size(self.noise)

    @functools.cached_property
    def n_outcomes(self) -> int:
        """How many outcomes the model lists for an action."""
        return outcome_count(self.problem)

    def as_state(self, given: PyTree) -> PyTree:
        """`given` as arrays of the model's types."""
        types, structure = jax.tree.flatten(self.state_type)
        try:
            parts = [jnp.asarray(part) for part in structure.flatten_up_to(given)]
        except (TypeError, ValueError):
            parts = []
        if len(parts) != len(types) or not all(map(_fits, parts, types)):
            wanted, found = (
                jax.tree.map(lambda part: f"{part.dtype}{list(part.shape)}", tree)
                for tree in (self.state_type, given)
            )
            raise ValueError(
                f"A planner needs the model's state, which is {wanted}, not {found}. If the state "
                "is hidden, give a filter in place of the model."
            )
        return self.typed(structure.unflatten(parts))

    def typed(self, state: PyTree) -> PyTree:
        """A state, or an array of them, in the types that a loop can carry."""
        return jax.tree.map(lambda kind, part: _cast(part, kind.dtype), self.state_type, state)

    def is_terminal(self, state: PyTree) -> Bool[Array, ""]:
        """Whether the state ends the episode."""
        return jnp.asarray(self.problem.is_terminal(state), bool)

    def available(self, state: PyTree) -> Bool[Array, " a"]:
        """Which of the discrete actions may be taken."""
        mask, count = self.problem.available(state), self.space.n
        mask = jnp.ones(count, bool) if mask is None else jnp.asarray(mask, bool)
        if mask.shape != (count,):
            raise ValueError(f"available must have shape ({count},), not {mask.shape}.")
        return mask

    def draw(self, stream: Words, *shape: int) -> PyTree:
        """Independent noise for an array of steps."""
        times = jnp.arange(math.prod(shape))
        drawn = jax.vmap(lambda time: draw(self.noise, stream, time, self.dtype))(times)
        return jax.tree.map(lambda part: part.reshape(*shape, *part.shape[1:]), drawn)

    def children_by(
        self, state: PyTree, action: Array, allowed: Array, left: StepsLeft
    ) -> Children:
        """The listed outcomes of one action. If they are not valid, their probabilities are NaN."""
        probs, states, rewards = outcomes_of(self.problem, state, action)
        valid = is_distribution(probs)
        if self.n_states is not None:
            valid &= ((probs == 0) | ((states >= 0) & (states < self.n_states))).all()
        steps = states, rewards, jax.vmap(self.is_terminal)(states)
        states, rewards, ended = jax.vmap(self.settled, (0, None))(steps, left)
        probs = jnp.where(allowed, jnp.where(valid, probs, jnp.nan), 0).astype(self.dtype)
        return Children(probs, states, jnp.where(allowed, rewards, 0), ended, allowed)

    def children(self, state: PyTree, allowed: Bool[Array, " a"], left: StepsLeft) -> Children:
        """The listed outcomes of every action."""
        actions = jnp.arange(self.space.n, dtype=jnp.int32)
        return jax.vmap(self.children_by, (None, 0, 0, None))(state, actions, allowed, left)

    def backup(self, children: Children, values: Float[Array, "*action k"]) -> Array:
        """`Q = E[reward + gamma value]`, or minus infinity for an action that is not allowed."""
        chex.assert_equal_shape([children.probs, values])
        returns = children.rewards + self.gamma * jnp.where(children.ended, 0, values)
        returns = jnp.where((children.probs != 0) | jnp.isfinite(returns), returns, 0)
        return jnp.where(children.allowed, (children.probs * returns).sum(-1), -jnp.inf)

    def size(self, children: Children, values: Float[Array, "*action k"]) -> Array:
        """`backup` of the sizes of its finite terms, which is the scale of its rounding."""
        children = children._replace(rewards=finite_size(children.rewards))
        return jnp.maximum(self.backup(children, finite_size(values)), 0)

    def for_all_states(self, function: Callable[[Int[Array, ""]], Array]) -> Array:
        """A function of a state's children, for each state of a finite model, in blocks."""
        assert self.n_states is not None
        block = max(backend_of().block_size // (self.space.n * self.n_outcomes), 1)
        return lax.map(function, jnp.arange(self.n_states, dtype=jnp.int32), batch_size=block)


def after(left: StepsLeft, steps: Any = 1) -> StepsLeft:
    """What is left after some more steps."""
    return None if left is None else left - steps


def finite_size(value: Array) -> Array:
    """The absolute value, or 0 where it is not finite."""
    return jnp.where(jnp.isfinite(value), abs(value), 0)


def entry(tree: PyTree, index: Any) -> PyTree:
    """`tree[index]` along the first axis, for an index known to be in range."""
    return jax.tree.map(
        lambda part: lax.dynamic_index_in_dim(part, index, 0, False, allow_negative_indices=False),
        tree,
    )


def with_entry(tree: PyTree, index: Any, new: PyTree) -> PyTree:
    """`tree.at[index].set(new)`, likewise."""
    return jax.tree.map(
        lambda part, value: lax.dynamic_update_index_in_dim(
            part, _cast(value, part.dtype), index, 0, allow_negative_indices=False
        ),
        tree,
        new,
    )


def repeated(tree: PyTree, count: int) -> PyTree:
    """`count` copies along a new first axis."""
    return jax.tree.map(lambda part: jnp.broadcast_to(part, (count, *part.shape)), tree)


def _cast(value: Any, dtype: Any) -> Array:
    return value if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(value, dtype)


def _fits(part: Array, kind: jax.ShapeDtypeStruct) -> bool:
    rounds = jnp.issubdtype(part.dtype, jnp.inexact) and not jnp.issubdtype(kind.dtype, jnp.inexact)
    return part.shape == kind.shape and not rounds

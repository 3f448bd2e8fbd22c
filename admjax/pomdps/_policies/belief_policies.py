"""Policies that act on an exact belief (book, sections 20.3 and 20.4)."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import dot, is_traced, to_device
from ..._numerics.summation import accurate_dot
from ..._numerics.ties import first_best, near_best
from ...core import Agent, Discrete, Spec, Transition
from ...core._errors import ROW_TOLERANCE
from ...core._interfaces import Available
from ...models import DiscretePOMDP
from ...models._checks import as_array, refuse, row_sums

Belief = Float[Array, " s"]
# One belief or a batch of them, which may be a list.
Given = Float[ArrayLike, "*batch s"] | Sequence[Any]

# A matrix product may add in turn, which loses digits over more states than this.
_MOST_IN_TURN = 1024
INVALID_MODEL = (
    "The model is not valid: T, O and start must be distributions, R finite and gamma in [0, 1]."
)


class BeliefPolicy(Agent):
    """An agent whose memory is the belief under its own model, from `pomdp.start`.

    An observation that the model rules out leaves the belief at its prediction.
    """

    pomdp: DiscretePOMDP

    @abc.abstractmethod
    def action(self, belief: Given) -> Int[Array, ""]:
        """The action at a belief. Ties, up to rounding, go to the lowest index."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> Belief:
        own = self.pomdp.n_actions, self.pomdp.n_observations
        spaces = spec.action_space, spec.observation_space
        if own != tuple(space.n if isinstance(space, Discrete) else None for space in spaces):
            raise ValueError(
                f"The policy's model has {own[0]} actions and {own[1]} observations, but the "
                f"problem has {spaces[0]} and {spaces[1]}."
            )
        return self.pomdp._first_belief()

    def begin(self, key: PRNGKeyArray, memory: Belief, observation: PyTree) -> Belief:
        return self.pomdp._first_belief()

    def choose(
        self, memory: Belief, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Int[Array, ""], Belief]:
        return self.action(memory), memory

    def update(self, key: PRNGKeyArray, memory: Belief, transition: Transition) -> Belief:
        return self.pomdp.update(memory, transition.action, transition.next_observation).belief

    def policy(self, memory: PyTree) -> Agent:
        return self


class AlphaVectorPolicy(BeliefPolicy):
    """Takes the action of the vector that is best at its belief.

    Args:
        pomdp: The model by which it tracks its belief.
        alphas: One vector in each row.
        actions: The action of each vector. By default, vector `a` belongs to action `a`.

    Example:
        >>> import admjax as adm
        >>> baby = adm.problems.crying_baby()
        >>> policy = AlphaVectorPolicy(baby, [[-16.3, -38.3], [-19.7, -29.7]], [2, 0])
        >>> baby.actions[policy.action([0.5, 0.5])], round(float(policy.utility([0.5, 0.5])), 1)
        ('feed', -24.7)
    """

    alphas: Float[Array, "n s"]
    actions: Int[Array, " n"]

    def __init__(self, pomdp: DiscretePOMDP, alphas: Any, actions: Any = None) -> None:
        require_pomdp(pomdp)
        alphas = as_rows("alphas", alphas, pomdp.n_states)
        actions = np.arange(pomdp.n_actions) if actions is None else actions
        actions = as_array("actions", actions)
        if actions.shape != alphas.shape[:1] or actions.dtype.kind not in "iu":
            raise ValueError(f"actions must hold one index for each of the {len(alphas)} vectors.")
        refuse(
            (actions < 0) | (actions >= pomdp.n_actions),
            lambda at: f"Vector {at} has action {actions[at]}, outside 0 to {pomdp.n_actions - 1}.",
        )
        if not is_traced(alphas):
            refuse(~np.isfinite(alphas).all(1), lambda at: f"Vector {at} of alphas is not finite.")
        self.pomdp = pomdp
        self.alphas = to_device(alphas, pomdp.gamma.dtype)
        self.actions = to_device(actions, jnp.int32)

    def utility(self, belief: Given) -> Float[Array, "*batch"]:
        """The value of the best vector at each belief."""
        return best_value(self.alphas, belief)

    def action(self, belief: Given) -> Int[Array, "*batch"]:
        tied = near_best(dot(as_belief(belief, self.alphas), self.alphas.T))
        actions = jnp.broadcast_to(self.actions, tied.shape)
        return jnp.where(tied, actions, self.pomdp.n_actions).min(-1)


class LookaheadPolicy(BeliefPolicy):
    """Takes the action with the best one-step `lookahead` on a value function.

    Args:
        pomdp: The model by which it tracks its belief and looks ahead.
        U: A function of one belief, or anything with a `utility` method, such as a `Solution`.
    """

    U: Any

    def __init__(self, pomdp: DiscretePOMDP, U: Any) -> None:
        require_pomdp(pomdp)
        _as_utility(U)
        self.pomdp, self.U = pomdp, U

    def action(self, belief: Given) -> Int[Array, ""]:
        return first_best(lookahead(self.pomdp, self.U, belief))


def lookahead(pomdp: DiscretePOMDP, U: Any, belief: Given) -> Float[Array, " a"]:
    """`Q(b, a) = b R[:, a] + gamma sum_o P(o | b, a) U(update(b, a, o))`, for every action.

    Args:
        pomdp: The model.
        U: A function of one belief, or anything with a `utility` method, such as a `Solution`.
        belief: Where to look from.

    Example:
        >>> import admjax as adm
        >>> tiger = adm.problems.tiger()
        >>> lookahead(tiger, lambda belief: 0.0, tiger.start).tolist()
        [-1.0, -45.0, -45.0]
    """
    require_pomdp(pomdp)
    belief = pomdp._over_states("belief", _checked(belief), 1)
    posteriors, chances = jax.vmap(pomdp._lookahead, (None, 0))(belief, np.arange(pomdp.n_actions))
    later = jax.vmap(jax.vmap(_as_utility(U)))(posteriors)
    return dot(belief, pomdp.R) + pomdp.gamma * (chances * later).sum(-1)


def _as_utility(U: Any) -> Callable[[Belief], Float[Array, ""]]:
    """The function of a belief that `U` stands for."""
    function: Any = getattr(U, "utility", U)
    if not callable(function):
        raise TypeError(
            f"U must be a function of a belief or have a utility method, not {type(U).__name__}."
        )
    return function  # pyright: ignore[reportReturnType]


def require_pomdp(pomdp: Any) -> None:
    """Refuse any other kind of model."""
    if not isinstance(pomdp, DiscretePOMDP):
        raise TypeError(f"This needs a DiscretePOMDP, not {type(pomdp).__name__}.")


def best_value(alphas: Float[Array, "n s"], belief: Any) -> Float[Array, "*batch"]:
    """`max(alphas @ belief)` for each belief."""
    belief = as_belief(belief, alphas)
    if alphas.shape[1] <= _MOST_IN_TURN:
        return dot(belief, alphas.T).max(-1)
    return accurate_dot(belief, alphas[dot(belief, alphas.T).argmax(-1)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def highest(values: Array, axis: int) -> Array:
    """`values.max(axis)`, with a derivative that is never 0 / 0.

    JAX's own looks for the entries that equal the maximum. XLA may work them out twice with
    different rounding, and then find none.
    """
    return values.max(axis)


@highest.defjvp
def _highest_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, change = jnp.moveaxis(primals[0], axis, -1), jnp.moveaxis(tangents[0], axis, -1)
    tied = near_best(values) | jax.nn.one_hot(values.argmax(-1), values.shape[-1], dtype=bool)
    mean = jnp.where(tied, change, 0).sum(-1) / tied.sum(-1, dtype=change.dtype)
    return highest(values, -1), mean


def as_rows(name: str, given: Any, n_states: int) -> Any:
    """An array with a column for each state."""
    rows = as_array(name, given)
    if rows.ndim != 2 or rows.shape[1] != n_states or not len(rows):
        raise ValueError(f"{name} must have shape (at least 1, {n_states}), not {rows.shape}.")
    return rows


def as_belief(belief: Any, rows: Float[Array, "n s"]) -> Float[Array, "*batch s"]:
    """Checked beliefs, of the length and type of `rows`."""
    if (shape := jnp.asarray(belief).shape)[-1:] != rows.shape[1:]:
        raise ValueError(f"A belief has {rows.shape[1]} entries, not shape {shape}.")
    return jnp.asarray(_checked(belief), rows.dtype)


def _checked(belief: Any) -> Any:
    """Refuse concrete beliefs that are not distributions."""
    if not is_traced(belief):
        rows = np.atleast_1d(np.asarray(belief, float))
        refuse(
            ~((rows >= -ROW_TOLERANCE).all(-1) & (abs(row_sums(rows) - 1) <= ROW_TOLERANCE)),
            lambda *at: f"The belief {rows[at]} is not a distribution.",
        )
    return belief

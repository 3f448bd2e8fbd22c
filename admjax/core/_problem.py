"""What a decision problem is."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics import sampling
from .._numerics.arrays import float_dtype, is_traced
from .._numerics.threefry import key_words
from ._errors import ROW_TOLERANCE
from ._noise import Uniform, draw
from ._spaces import Discrete, Space

_Value = TypeVar("_Value")

Outcomes = tuple[Float[Array, " k"], Int[Array, " k"], Float[Array, " k"]]


class Step(NamedTuple):
    """What one action led to."""

    state: PyTree
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]


class default(Generic[_Value]):
    """A property that a subclass may replace with a field, a class attribute or a property.

    A plain property would block the field's assignment, and a dataclass would take it as the
    field's default value.
    """

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            raise AttributeError("This default belongs to instances.")
        return self.compute(instance)


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Whether the class of `instance` replaces any of these methods of `base`."""
    return any(getattr(type(instance), name) is not getattr(base, name) for name in methods)


class Problem(eqx.Module):
    """A sequential decision problem, written for one instance. Callers `vmap`.

    A subclass gives `gamma`, `action_space`, `observation_space`, `reset` and `step`. The three
    attributes may be fields, properties or class attributes.

    The fast path is to define `transition` and `noise` in place of `step`, and `initial` and
    `reset_noise` in place of `reset`. `rollout` and `learn` then draw the noise in blocks.

    Example:
        >>> import jax, admjax as adm
        >>> class Walk(adm.Problem):
        ...     gamma = 0.9
        ...     action_space = observation_space = adm.Box(-10.0, 10.0)
        ...     noise = adm.Normal()
        ...     def initial(self, noise):
        ...         return 1.0
        ...     def transition(self, state, action, noise):
        ...         return state + action + 0.1 * noise, -state**2, False
        >>> runs = adm.rollout(Walk(), lambda key, s: -s, key=jax.random.key(0), steps=1)
        >>> float(runs.value)
        -1.0
    """

    gamma: eqx.AbstractVar[Float[Array, ""]]
    action_space: eqx.AbstractVar[Space]
    observation_space: eqx.AbstractVar[Space]

    @default
    def horizon(self) -> int | None:
        """The number of steps after which every episode ends, if there is one. Static."""
        return None

    @default
    def observes_start(self) -> bool:
        """Whether the first observation is a reading, and not a placeholder."""
        return True

    @default
    def noise(self) -> PyTree:
        """The noise that `transition` takes: a `Uniform`, a `Normal`, or a pytree of them."""
        return None

    @default
    def reset_noise(self) -> PyTree:
        """The noise that `initial` takes."""
        return None

    def initial(self, noise: PyTree) -> PyTree:
        """The first state, as a function of the declared `reset_noise`."""
        raise NotImplementedError(f"{type(self).__name__} must define reset or initial.")

    def transition(self, state: Any, action: Any, noise: PyTree) -> Step:
        """The next state, reward and termination, as a function of the declared `noise`."""
        raise NotImplementedError(f"{type(self).__name__} must define step or transition.")

    def reset(self, key: PRNGKeyArray) -> PyTree:
        """Draw a first state."""
        return self.initial(draw(self.reset_noise, key_words(key), 0, float_dtype(self.gamma)))

    def step(self, key: PRNGKeyArray, state: Any, action: Any) -> Step:
        """Take an action. A terminal state absorbs and pays 0; `step` never resets."""
        noise = draw(self.noise, key_words(key), 0, float_dtype(self.gamma))
        return Step(*self.transition(state, action, noise))

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> PyTree:
        """What the agent sees of `state`, reached by `action` (`None` at the start)."""
        return state

    def available(self, state: Any) -> Bool[Array, " a"] | None:
        """Which actions may be taken; `None` for a `Box` of actions."""
        space = self.action_space
        return jnp.ones(space.n, bool) if isinstance(space, Discrete) else None

    def is_terminal(self, state: Any) -> Bool[Array, ""]:
        """Whether `state` ends the episode. `step` reports it too, so this is optional."""
        return jnp.bool_(False)

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        """`initial` for use in a loop, with any tables worked out beforehand."""
        return self.initial

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        """`transition` for use in a loop, with any tables worked out beforehand."""
        return self.transition


class FiniteProblem(Problem):
    """A problem on integer states that lists its outcomes and stores no table.

    A subclass gives `n_states`, `n_actions`, `gamma` and `outcomes`, and may give `start`,
    `is_terminal` and `available`. Sampling and the exact solvers both derive from `outcomes`.
    Whatever it returns at a terminal state or for an unavailable action is ignored.

    Example:
        >>> import jax.numpy as jnp, admjax as adm
        >>> class Corridor(adm.FiniteProblem):
        ...     n_states, n_actions, gamma = 3, 2, 0.5
        ...     def is_terminal(self, state):
        ...         return state == 2
        ...     def outcomes(self, state, action):
        ...         states = jnp.stack([jnp.maximum(state + 2 * action - 1, 0), state])
        ...         return jnp.array([0.8, 0.2]), states, 1.0 * (states == 2)
        >>> adm.solve(Corridor()).policy.tolist()
        [1, 1, 0]
    """

    n_states: eqx.AbstractVar[int]
    n_actions: eqx.AbstractVar[int]

    noise = Uniform()  # pyright: ignore[reportAssignmentType]
    reset_noise = Uniform()  # pyright: ignore[reportAssignmentType]

    @default
    def start(self) -> Float[Array, " s"]:
        """The distribution of the first state; uniform unless given."""
        return jnp.full(self.n_states, 1 / self.n_states, float_dtype(self.gamma))

    @default
    def states(self) -> Sequence[Hashable]:
        """A label for each state."""
        return range(self.n_states)

    @default
    def actions(self) -> Sequence[Hashable]:
        """A label for each action."""
        return range(self.n_actions)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.n_actions)

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.n_states)

    @abc.abstractmethod
    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        """Each outcome's probability, next state and reward. A state may appear twice."""

    def initial(self, noise: Float[Array, ""]) -> Int[Array, ""]:
        return sampling.pick(jnp.asarray(self.start, float_dtype(self.start)), noise)

    def transition(self, state: ArrayLike, action: ArrayLike, noise: Float[Array, ""]) -> Step:
        """Pick an outcome by `noise`. Traced input that is not valid gives a reward of NaN."""
        for name, index, count in (
            ("state", state, self.n_states),
            ("action", action, self.n_actions),
        ):
            if not is_traced(index) and not 0 <= np.asarray(index) < count:
                raise ValueError(f"{name} {index} is outside 0 to {count - 1}.")
        state, action = jnp.asarray(state), jnp.asarray(action)
        probs, states, rewards = settled_outcomes(self, state, action)
        drawn = sampling.pick(probs, noise)
        valid = (
            is_distribution(probs)
            & self.observation_space.contains(state)
            & self.observation_space.contains(states[drawn])
            & self.action_space.contains(action)
            & (action_mask(self, state)[action] | self.is_terminal(state))
        )
        reward = jnp.where(valid, rewards[drawn], jnp.nan)
        return Step(states[drawn], reward, jnp.asarray(self.is_terminal(states[drawn])))

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        if overrides(self, FiniteProblem, "initial"):
            return self.initial
        return sampling.sampler(jnp.asarray(self.start, float_dtype(self.start)))


def is_distribution(probs: Float[Array, "*rows k"]) -> Bool[Array, "*rows"]:
    """Whether each row is non-negative and sums to 1, up to rounding."""
    return (probs.min(-1) >= 0) & (abs(probs.sum(-1) - 1) <= ROW_TOLERANCE)


def action_mask(problem: FiniteProblem, state: Int[Array, ""]) -> Bool[Array, " a"]:
    """`problem.available(state)` as an array, whichever way the problem words "all"."""
    mask = problem.available(state)
    mask = jnp.ones(problem.n_actions, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != (problem.n_actions,):
        raise ValueError(f"available must have shape ({problem.n_actions},), not {mask.shape}.")
    return mask


def listed_outcomes(problem: FiniteProblem, state: Array, action: Array) -> Outcomes:
    """`problem.outcomes` as three arrays of one length."""
    probs, states, rewards = problem.outcomes(state, action)
    dtype = float_dtype(problem.gamma, probs, rewards)
    probs, rewards = jnp.atleast_1d(jnp.asarray(probs, dtype)), jnp.asarray(rewards, dtype)
    states = jnp.atleast_1d(jnp.asarray(states))
    if not jnp.issubdtype(states.dtype, jnp.integer):
        raise ValueError(
            f"outcomes returns (probs, states, rewards) with integer states, not {states.dtype}."
        )
    if probs.ndim != 1 or states.shape != probs.shape or rewards.shape not in ((), probs.shape):
        raise ValueError(
            "outcomes must return vectors of one length, but probs, states and rewards have "
            f"shapes {probs.shape}, {states.shape} and {rewards.shape}."
        )
    return probs, states.astype(jnp.int32), jnp.broadcast_to(rewards, probs.shape)


def settled_outcomes(problem: FiniteProblem, state: Array, action: Array) -> Outcomes:
    """`listed_outcomes`, with a free self-loop at a terminal state or an unavailable action."""
    probs, states, rewards = listed_outcomes(problem, state, action)
    if not overrides(problem, Problem, "is_terminal", "available"):
        return probs, states, rewards
    unused = problem.is_terminal(state) | ~action_mask(problem, state)[action]
    return (
        jnp.where(unused, jnp.arange(len(probs)) == 0, probs),
        jnp.where(unused, state.astype(jnp.int32), states),
        jnp.where(unused, 0, rewards),
    )

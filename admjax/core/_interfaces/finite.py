"""Problems that list their outcomes, and the checked ways to read them."""

import abc
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._numerics.arrays import array_module, float_dtype, is_traced
from ..._numerics.random import sampling
from ..._numerics.xla.barriers import prevent_folding
from ..._numerics.xla.dependence import depends_on_first
from .._errors.arguments import is_distribution
from .._pytrees.subclassing import default, hook, method, overrides
from .noise import Uniform, choice_noise
from .problem import Problem, Step
from .spaces import Discrete, as_mask

Outcomes = tuple[Float[Array, " k"], Int[Array, " k"], Float[Array, " k"]]

_MISNOMERS = {
    "available": ("mask", "action_mask", "available_actions", "legal_actions", "is_available"),
    "is_terminal": ("terminal", "terminated", "isterminal", "done", "is_done"),
}


class Lattice(NamedTuple):
    """States that fill an array, with no terminal state or mask, and the same `probs` in each row.

    Attributes:
        shape: The array's shape.
        expect: From values in that shape to their expectation at the next state.
        rewards: The rewards, if they do not depend on the outcome. They and the expectations
            broadcast to `[action, *shape]`.
    """

    shape: tuple[int, ...]
    expect: Callable[[Array], Array]
    rewards: Array | None


class FiniteProblem(Problem):
    """A problem on integer states that lists its outcomes and stores no table.

    A subclass gives `n_states`, `n_actions`, `gamma` and `outcomes`, and may give `start`,
    `is_terminal` and `available`. Sampling and the exact solvers both derive from `outcomes`.
    Whatever it returns at a terminal state or for an unavailable action is ignored. One that gives
    the labels `states` or `actions` may leave out their count.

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

    if TYPE_CHECKING:  # as in `Problem`
        n_states = n_actions = cast(int, ...)
    else:
        n_states: eqx.AbstractVar[int]
        n_actions: eqx.AbstractVar[int]

    _signatures: ClassVar[dict[str, str]] = Problem._signatures | {"outcomes": "state, action"}

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for labels in "states", "actions":
            if _declares(cls, labels) and not _declares(cls, f"n_{labels}"):
                setattr(cls, f"n_{labels}", default(functools.partial(_count, labels)))
        # No solver would call such a method, and the answer would be for another problem.
        for name, others in _MISNOMERS.items():
            for other in others if getattr(cls, name) is getattr(Problem, name) else ():
                if inspect.isfunction(vars(cls).get(other)):
                    raise TypeError(
                        f"{cls.__name__} defines {other}, but solvers call {name}(state). "
                        f"Rename it or, if it is a helper, call it _{other}."
                    )

    @default
    def noise(self) -> PyTree:
        return Uniform()

    @default
    def reset_noise(self) -> PyTree:
        return Uniform()

    @default
    def start(self) -> Float[Array, " s"]:
        """The distribution of the first state, or its index. Uniform unless `reset` fixes it."""
        dtype, key = float_dtype(self.gamma), jax.random.key(0)
        if not overrides(self, FiniteProblem, "reset", "initial"):
            return jnp.full(self.n_states, 1 / self.n_states, dtype)
        if depends_on_first(self.reset, key):
            raise ValueError(
                f"{type(self).__name__} draws its own first state, so it must define start too."
            )
        return (jnp.arange(self.n_states) == self.reset(key)).astype(dtype)

    @default
    def states(self) -> Sequence[Hashable]:
        """A label for each state."""
        return range(self.n_states)

    @default
    def actions(self) -> Sequence[Hashable]:
        """A label for each action."""
        return range(self.n_actions)

    @default
    def action_space(self) -> Discrete:
        return Discrete(self.n_actions)

    @default
    def observation_space(self) -> Discrete:
        return Discrete(self.n_states)

    @abc.abstractmethod
    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes | Any:
        """Each outcome's probability, next state and reward. A state may appear twice.

        Every next state must exist, even one of probability 0, so clip them at the edges.
        """

    @hook
    def initial(self, noise: Float[Array, ""]) -> Int[Array, ""]:
        simple = _simple_start(self)
        return sampling.pick(start_distribution(self), noise) if simple is None else simple(noise)

    @hook
    def transition(self, state: ArrayLike, action: ArrayLike, noise: Float[Array, ""]) -> Step:
        """Pick an outcome by `noise`. Traced input that is not valid gives a reward of NaN."""
        given = ("state", state, self.n_states), ("action", action, self.n_actions)
        for name, index, count in given:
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
            return method(self, "initial")
        return _simple_start(self) or sampling.sampler(start_distribution(self))

    def _lattice(self) -> Lattice | None:
        """A faster way to take expectations than listing `outcomes`, if the problem has one."""
        return None

    # A subclass that keeps these methods is free to give the noise's names to fields of its own.
    def _initial_noise(self) -> PyTree:
        own = overrides(self, FiniteProblem, "initial")
        return self.reset_noise if own else choice_noise(self.n_states)

    def _transition_noise(self) -> PyTree:
        return self.noise if overrides(self, FiniteProblem, "transition") else Uniform()


def _declares(kind: type, name: str) -> bool:
    own = (each for each in kind.__mro__ if each is not FiniteProblem)
    return any(name in vars(each) or name in inspect.get_annotations(each) for each in own)


def _count(labels: str, problem: FiniteProblem) -> int:
    return len(getattr(problem, labels))


def _stated_start(problem: FiniteProblem) -> Any:
    start = problem.start
    if callable(start):
        raise TypeError("start must be a field or a property, not a method.")
    return start if isinstance(start, jax.Array) else array_module(start).asarray(start)


def _is_index(start: Any) -> bool:
    return start.shape == () and start.dtype.kind in "iu"


def _simple_start(problem: FiniteProblem) -> Callable[[Array], Int[Array, ""]] | None:
    """The first state from the noise, if it is uniform or certain, and so needs no table."""
    if inspect.getattr_static(problem, "start") is vars(FiniteProblem)["start"]:
        return lambda noise: sampling.below(problem.n_states, noise)
    if not _is_index(start := _stated_start(problem)):
        return None
    return lambda _: jnp.where(problem.n_states > start, start, -1).astype(jnp.int32)


def start_is_valid(problem: FiniteProblem) -> Bool[Array, ""]:
    """Whether `start`, which may be traced, is a state or a distribution."""
    if (simple := _simple_start(problem)) is not None:
        return simple(jnp.zeros(())) >= 0
    # XLA would work through a constant as it compiles, and slowly.
    return is_distribution(prevent_folding(lax.stop_gradient(start_distribution(problem))))


def given_start(problem: FiniteProblem) -> Any:
    """`problem.start` unchecked, but with one state's index turned into probabilities."""
    start = _stated_start(problem)
    xp = array_module(start)
    if _is_index(start := xp.asarray(start)):
        return (xp.arange(problem.n_states) == start).astype(float_dtype(problem.gamma))
    return start


def start_distribution(problem: FiniteProblem) -> Float[Array, " s"]:
    """The probability of each first state."""
    start = given_start(problem)
    if start.shape != (problem.n_states,):
        raise ValueError(f"start must have shape ({problem.n_states},), not {start.shape}.")
    return jnp.asarray(start, float_dtype(start, problem.gamma))


def action_mask(problem: FiniteProblem, state: Int[Array, ""]) -> Bool[Array, " a"]:
    """`problem.available(state)` as an array, whichever way the problem words "all"."""
    return as_mask(Discrete(problem.n_actions), problem.available(state))  # pyright: ignore[reportReturnType]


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

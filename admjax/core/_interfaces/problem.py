"""What a decision problem is."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from .._pytrees.hints import MaybeNone
from .._pytrees.module import Module
from .._pytrees.subclassing import default, hook, method, overrides
from .noise import from_key
from .spaces import Box, Discrete, Space, as_mask, per_player


class Step(NamedTuple):
    """What one action led to. A plain tuple of the three will do.

    Attributes:
        state: The next state.
        reward: What the step paid; in a game, a vector with one number for each player.
        terminated: Whether the next state ends the episode.
    """

    state: PyTree
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]


class Problem(Module):
    """A sequential decision problem, written for one instance. Callers `vmap`.

    A subclass gives `gamma`, `action_space`, `observation_space`, `reset` and `step`. The three
    attributes may be fields, properties or class attributes. In a game, the spaces, actions,
    observations and masks are tuples with one entry per player, and the reward is a vector.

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

    # Type checkers would take these annotations for arguments of every subclass's constructor.
    if TYPE_CHECKING:
        gamma = cast(Array, ...)
        action_space = observation_space = cast(Any, ...)
    else:
        gamma: eqx.AbstractVar[Float[Array, ""]]
        action_space: eqx.AbstractVar[Space]
        observation_space: eqx.AbstractVar[Space]

    _signatures: ClassVar[dict[str, str]] = {
        "reset": "key",
        "step": "key, state, action",
        "observe": "key, state, action",
        "observation_log_prob": "state, action, observation",
        "available": "state",
        "is_terminal": "state",
    }
    # Whether steps differ in length, so that `_discount` takes the place of `gamma**step`.
    _has_durations: ClassVar[bool] = False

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

    @hook
    def initial(self, noise: PyTree) -> PyTree:
        """The first state, as a function of the declared `reset_noise`."""
        raise NotImplementedError(f"{type(self).__name__} must define reset or initial.")

    @hook
    def transition(self, state: Any, action: Any, noise: PyTree) -> Step | Any:
        """The next state, reward and termination, as a function of the declared `noise`."""
        raise NotImplementedError(f"{type(self).__name__} must define step or transition.")

    def reset(self, key: PRNGKeyArray) -> PyTree:
        """Draw a first state."""
        noise = from_key(self._initial_noise(), key, float_dtype(self.gamma))
        return method(self, "initial")(noise)

    def step(self, key: PRNGKeyArray, state: Any, action: Any) -> Step | Any:
        """Take an action. A terminal state absorbs and pays 0; `step` never resets."""
        noise = from_key(self._transition_noise(), key, float_dtype(self.gamma))
        return as_step(method(self, "transition")(state, action, noise))

    def observe(self, key: PRNGKeyArray, state: Any, action: Any = None) -> PyTree:
        """What the agent sees of `state`, reached by `action` (`None` at the start)."""
        spaces = self.action_space
        return (state,) * len(spaces) if isinstance(spaces, tuple) else state

    def available(self, state: Any) -> Bool[Array, " a"] | MaybeNone:
        """Which actions may be taken; `None` for a `Box` of actions."""
        return per_player(as_mask, self.action_space, None)

    def is_terminal(self, state: Any) -> Bool[Array, ""] | Any:
        """Whether `state` ends the episode. `step` reports it too, so this is optional."""
        return jnp.bool_(False)

    @hook
    def final_reward(self, state: Any) -> Float[Array, ""] | Any:
        """What `state` is worth when the horizon ends the episode there, unless it is terminal.

        `step` knows no time, so solvers and loops add it, discounted, to the last step's reward.
        """
        return jnp.zeros((), float_dtype(self.gamma))

    def _has_final_reward(self) -> bool:
        """Whether `final_reward` may be other than 0."""
        return overrides(self, Problem, "final_reward")

    def _discount(self, state: Any) -> Float[Array, ""]:
        """What a reward that is paid in `state` is worth at the start, if steps have durations."""
        raise NotImplementedError

    def _prepared_initial(self) -> Callable[[PyTree], PyTree]:
        """`initial` for use in a loop, with any tables worked out beforehand."""
        return method(self, "initial")

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        """`transition` for use in a loop, with any tables worked out beforehand."""
        return method(self, "transition")

    def _initial_noise(self) -> PyTree:
        return self.reset_noise

    def _transition_noise(self) -> PyTree:
        return self.noise

    def __check_init__(self) -> None:
        # A NumPy integer would be traced like an array, but sizes must stay known.
        for name in ("horizon", "n_states", "n_actions"):
            if isinstance(size := vars(self).get(name), np.integer):
                object.__setattr__(self, name, int(size))


def require_problem(
    problem: Any, kind: type[Problem] = Problem, *, durations: bool = False
) -> None:
    """Refuse anything but a problem of this kind whose sizes are known.

    Only a caller that allows for `durations` gets a problem whose steps differ in length.
    """
    if isinstance(problem, Problem) and problem._has_durations and not durations:
        raise TypeError(
            f"The steps of a {type(problem).__name__} have durations, which this method would "
            "ignore. Use solve, evaluate, rollout or mdps.occupancy."
        )
    if not isinstance(problem, kind):
        hint = " Call it to make the problem." if callable(problem) else ""
        is_class = isinstance(problem, type)
        found = f"the class {problem.__name__}" if is_class else type(problem).__name__
        raise TypeError(f"Expected a {kind.__name__}, not {found}.{hint}")
    for name in ("horizon", "n_states", "n_actions"):
        if isinstance(getattr(problem, name, None), Array):
            raise ValueError(
                f"{name} must be an int. Declare it, or the field that it comes from, with "
                "eqx.field(static=True)."
            )


def require_one_agent(problem: Any, user: str = "This method") -> None:
    """Refuse a game, and whatever is not a problem."""
    require_problem(problem)
    if reward_shape(problem):
        raise TypeError(
            f"{user} is for one agent, but {type(problem).__name__} is a game. It needs a problem "
            "with one player; see admjax.games for more."
        )


def require_spaces(problem: Problem) -> None:
    """Refuse a number, or another library's space, in place of one of ours."""
    for name in ("action_space", "observation_space"):
        space = getattr(problem, name)
        for own in space if isinstance(space, tuple) else (space,):
            if not isinstance(own, Discrete | Box):
                raise TypeError(
                    f"{name} must be admjax.Discrete(n) or admjax.Box(low, high, shape), not "
                    f"{type(own)}."
                )


def as_step(result: Any) -> Step:
    """What `step` or `transition` returned."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"A step must return (state, reward, terminated), not {found}.")
    return Step(*result)


def reward_shape(problem: Problem) -> tuple[int, ...]:
    """One number or, in a game, one for each player."""
    return (len(problem.action_space),) if isinstance(problem.action_space, tuple) else ()


def horizon_reward(problem: Problem, state: Any, paid: ArrayLike) -> Float[Array, ""]:
    """`problem.final_reward(state)` if it is `paid`, and else 0."""
    reward = jnp.asarray(method(problem, "final_reward")(state), float_dtype(problem.gamma))
    if reward.shape not in ((), reward_shape(problem)):
        raise ValueError(f"final_reward must return one number, not shape {reward.shape}.")
    return jnp.where(paid, reward, 0)

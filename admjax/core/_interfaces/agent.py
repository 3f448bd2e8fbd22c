"""What everything that acts has in common."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._pytrees.hints import MaybeNone
from .._pytrees.module import Module
from .._pytrees.stored import stored_as
from .._pytrees.subclassing import hook, overrides
from .._pytrees.summaries import brief
from .noise import Key, from_key

Available = Bool[Array, " a"] | MaybeNone


class Spec(Module):
    """All that a learner is told about a problem before it acts.

    Attributes:
        action_space: A `Discrete` or a `Box`; in a game, the player's own.
        observation_space: Likewise.
        gamma: The discount.
        horizon: The number of steps in an episode, or `None`.
        player: The player's index in a game, and otherwise 0.
        action_spaces: In a game, every player's.
    """

    # An agent is written for one kind of space, and reads its `n` or its `shape`.
    action_space: Any
    observation_space: Any
    gamma: Float[Array, ""] | Any
    horizon: int | None = eqx.field(static=True, default=None)
    player: int = eqx.field(static=True, default=0)
    action_spaces: tuple[Any, ...] = ()


class Transition(NamedTuple):
    """One step of experience. Bootstrap from `next_observation` unless `terminated`.

    Attributes:
        observation: What the agent acted on.
        action: What it chose.
        reward: What the step paid.
        next_observation: What it saw next, also at an episode's end.
        next_available: Which actions that offers; `None` for a `Box`.
        terminated: Whether the episode reached a terminal state or its horizon.
        truncated: Whether a step cap, or the end of the budget, cut it short instead.
    """

    observation: PyTree
    action: PyTree
    reward: Float[Array, ""] | Any
    next_observation: PyTree
    next_available: Available
    terminated: Bool[Array, ""] | Any
    truncated: Bool[Array, ""] | Any


class Agent(Module):
    """A policy, planner or learner. Only `act` is required; whatever changes lives in `memory`.

    The fast path is to define `noise` and `choose` in place of `act`. `rollout` and `learn` then
    draw the noise in blocks.

    In a game an agent sees its own actions and rewards. If its class sets `watches_players`, a
    transition's `action` is the tuple of all actions, and its `reward` the vector of all rewards.

    Example:
        >>> import jax, admjax as adm
        >>> class Alternate(adm.Agent):
        ...     def init(self, key, spec):
        ...         return 0
        ...     def act(self, key, memory, observation, available):
        ...         return memory % 2, memory + 1
        >>> drone, key = adm.problems.delivery_drone(), jax.random.key(0)
        >>> adm.rollout(drone, Alternate(), key=key, steps=4, record=True).actions.tolist()
        [[0, 1, 0, 1]]
    """

    watches_players: ClassVar[bool] = False
    # Whether a CPU should make the runs of `learn` one after another. That suits an agent whose
    # steps touch a few entries of a table, or whose heavy work is rare.
    _runs_in_turn: ClassVar[bool] = False
    _signatures: ClassVar[dict[str, str]] = {
        "init": "key, spec",
        "begin": "key, memory, observation",
        "act": "key, memory, observation, available",
        "update": "key, memory, transition",
        "policy": "memory",
    }

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        """The memory before any experience."""
        return None

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        """The memory at the start of an episode."""
        return memory

    def act(
        self, key: PRNGKeyArray, memory: PyTree, observation: PyTree, available: Available
    ) -> tuple[Any, PyTree]:
        """An available action, and the memory after choosing it."""
        noise = from_key(self.noise(memory), key)
        return self.choose(memory, observation, available, noise)

    def update(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        """The memory after a step."""
        return memory

    def policy(self, memory: PyTree) -> "Agent":
        """What has been learned, frozen. By default, this agent with its updates switched off."""
        arrays, rest = eqx.partition(self, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        if not leaves and not overrides(self, Agent, "update"):
            return self
        return Frozen(arrays, memory, tuple(leaves), structure, len(_first_shape(memory, arrays)))

    @hook
    def noise(self, memory: PyTree) -> PyTree:
        """The noise that `choose` takes: a `Uniform`, a `Normal`, or a pytree of them."""
        return None

    @hook
    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Any, PyTree]:
        """`act`, as a function of the declared noise."""
        raise NotImplementedError(f"{type(self).__name__} must define act or choose.")

    def _reward_range(self) -> tuple[ArrayLike, ArrayLike] | None:
        """The rewards that the agent assumes, if not all. The loop reports any other."""
        return None

    def _update_in_loop(self, key: PRNGKeyArray, memory: PyTree, transition: Transition) -> PyTree:
        """`update`, free to leave out the check of `_reward_range`."""
        return self.update(key, memory, transition)


def declared_noise(agent: Agent, memory: PyTree) -> PyTree:
    """The noise that `choose` needs for this agent."""
    return Key() if overrides(agent, Agent, "act") else agent.noise(memory)


def choose(
    agent: Agent, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
) -> tuple[Any, PyTree]:
    """An action and the next memory, by whichever of its two methods the agent defines."""
    if overrides(agent, Agent, "act"):
        chosen = agent.act(noise, memory, observation, available)
    else:
        chosen = agent.choose(memory, observation, available, noise)
    if not isinstance(chosen, tuple) or len(chosen) != 2:
        raise TypeError(f"{type(agent).__name__}.act must return the pair (action, memory).")
    return chosen


@stored_as("core.Frozen")
class Frozen(Agent):
    """A learner that starts from `memory` and no longer updates it."""

    arrays: Agent
    memory: PyTree
    # The agent's other leaves are static, so that `vmap` can map over the result.
    leaves: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    # That of the first array in one run's policy, which tells it from a stack of them.
    rank: int = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"Frozen({type(self.arrays).__name__}, memory={brief(self.memory)})"

    @property
    def agent(self) -> Agent:
        return eqx.combine(self.arrays, jax.tree.unflatten(self.structure, self.leaves))

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        shape = _first_shape(self.memory, self.arrays)
        require_one_run(shape[: max(len(shape) - self.rank, 0)])
        return self.memory

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> PyTree:
        return self.agent.begin(key, memory, observation)

    def act(
        self, key: PRNGKeyArray, memory: PyTree, observation: PyTree, available: Available
    ) -> tuple[Any, PyTree]:
        return self.agent.act(key, memory, observation, available)


def require_one_run(runs: tuple[int, ...]) -> None:
    """Refuse a learned policy that still has these leading axes."""
    if runs:
        raise ValueError(
            f"This is a stack of policies of shape {runs}, one for each run. Map over it with "
            "jax.vmap, or take one: jax.tree.map(lambda leaf: leaf[0], result.policy)."
        )


def _first_shape(*trees: PyTree) -> tuple[int, ...]:
    return next(map(np.shape, jax.tree.leaves(trees)), ())

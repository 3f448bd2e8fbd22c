"""Valuing states by following a policy in the model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from ..._numerics.control import select
from ..._numerics.random.threefry import Words
from ...core import Agent, RandomPolicy, TimedPolicy
from ...core._errors import as_count
from ...core._interfaces import Policy
from ...core._pytrees import as_arrays, like, promoted
from ...core._simulation import Draws, Episode, Interaction
from .._planner.dynamics import Dynamics, Move, StepsLeft, after, refuse_large, substreams
from .._planner.planner import Fault, LeafPlanner, Plan, Root, greedy
from .._planner.values import as_policy


class RolloutLookahead(LeafPlanner):
    """Value each action by taking it and then following a policy (book, section 9.2).

    As `samples` and `depth` grow, `Q` tends to the rollout policy's exact action values, and the
    planner is then at least as good as that policy. All actions meet the same noise, so their
    differences are more accurate than the plan's `standard_error` says.

    Args:
        model: A problem with discrete actions.
        depth: The length of a rollout, with its first action.
        samples: How many rollouts each action gets.
        rollout_policy: Any policy of the model.
        leaf_value: What the state is worth where a rollout is cut: a number, a table `U[s]` or a
            function `state -> value`.

    Example:
        >>> import jax, admjax as adm
        >>> search = adm.planning.RolloutLookahead(adm.problems.hex_world(), depth=9, samples=99)
        >>> int(search.plan(jax.random.key(0), 15).action)
        5
    """

    _: dataclasses.KW_ONLY
    samples: int = eqx.field(static=True)
    rollout_policy: Policy = eqx.field(default_factory=RandomPolicy)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_discrete()
        self.samples = as_count("samples", self.samples)
        self.rollout_policy = as_policy("rollout_policy", self.rollout_policy, self.model.horizon)
        dynamics = Dynamics(self.model)
        states = dynamics.space.n * (dynamics.state_bytes + 16)
        refuse_large(
            f"{self.samples:,} rollouts of {self._levels:,} steps for each action",
            self.samples * (states + self._levels * (dynamics.noise_bytes + 8)),
            "Lower samples or depth.",
        )

    def _search(self, root: Root) -> tuple[Plan, Fault]:
        count, levels = len(root.allowed), self._levels
        dynamics = Dynamics(self.model, draws=count * self.samples * levels)
        move = dynamics.sampler()
        leaf = functools.partial(self._leaf, dynamics)
        follow = follower(dynamics, move, self.rollout_policy, leaf, levels - 1)

        def sample(action: Array, noise: PyTree, stream: Words) -> Array:
            state, reward, ended = move(root.state, action, noise, root.left)
            return reward + dynamics.gamma * follow(stream, state, ended, 1, root.left)

        noise = dynamics.draw(root.stream, self.samples), substreams(root.stream, self.samples)
        actions = jnp.arange(count, dtype=jnp.int32)
        returns = jax.vmap(jax.vmap(sample, (None, 0, 0)), (0, None, None))(actions, *noise)
        returns = jnp.where(root.allowed[:, None], returns, 0)
        spread = lax.stop_gradient(returns).std(1, ddof=1) if self.samples > 1 else jnp.inf
        spread = jnp.where((returns == -jnp.inf).any(1), jnp.inf, spread)
        error = jnp.where(root.allowed, spread / self.samples**0.5, 0).astype(dynamics.dtype)
        Q = jnp.where(root.allowed, returns.mean(1), -jnp.inf)
        return greedy(Q, standard_error=error), Fault.NONE


def follower(
    dynamics: Dynamics,
    move: Move,
    policy: Any,
    leaf: Callable[[PyTree], Array],
    length: int,
) -> Callable[..., Float[Array, ""]]:
    """The function that values a state, `level` steps below the root, by one rollout.

    The rollout ends `length + 1` steps below the root, where it takes the leaf value. An action
    that is not available makes the return NaN.
    """
    assert isinstance(policy, Agent)
    loop = Interaction(dynamics.model, policy)
    loop.dynamics.step = lambda state, action, noise, _: move(state, action, *noise)

    def follow(stream: Words, state: PyTree, ended: Array, level: Any, left: StepsLeft) -> Array:
        def act(noise: Draws, episode: Episode, memory: PyTree) -> tuple[Any, ...]:
            noise = noise._replace(move=(noise.move, after(left, episode.time)))
            return loop.step(noise, episode, memory, episode.time == length)

        def step(carry: Any, inputs: tuple[Draws, Array]) -> tuple[Any, None]:
            (episode, memory, ended, total), (noise, discount) = carry, inputs
            *moved, transition, status = act(noise, episode, memory)
            reward = jnp.where(status.running, transition.reward, jnp.nan)
            new = *moved, transition.terminated, total + discount * reward
            return select(~ended & (episode.time <= length), like(new, carry), carry), None

        memory = loop.init(stream)
        first = loop.noise(stream, length, memory)
        observation = as_arrays(dynamics.model.observe(first.observe_start, state, None))
        episode = Episode(state, observation, jnp.asarray(level, jnp.int32))
        start = episode, as_arrays(policy.begin(first.begin, memory, observation))
        if isinstance(policy, TimedPolicy) and left is not None:
            start = episode, jnp.int32(policy.horizon - left + level)
        start = jax.tree.map(promoted, start, jax.eval_shape(act, first, *start)[:2])
        times = jnp.arange(length)
        inputs = jax.vmap(loop.noise, (None, 0, None))(stream, times, memory), dynamics.gamma**times
        last, _, ended, total = lax.scan(step, (*start, ended, 0 * dynamics.gamma), inputs)[0]
        return total + dynamics.gamma ** (last.time - level) * jnp.where(ended, 0, leaf(last.state))

    return follow

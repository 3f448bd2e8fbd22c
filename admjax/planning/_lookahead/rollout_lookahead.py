"""Valuing states by following a policy in the model."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from ..._numerics.random.threefry import Words
from ...core import RandomPolicy, TimedPolicy
from ...core._errors import as_count, refuse_large
from ...core._interfaces import Policy
from ...core._iteration import Status
from ...core._simulation import Interaction, StepsLeft, collect, substreams
from .._planner.dynamics import SearchDynamics
from .._planner.planner import LeafPlanner, Plan, Root, greedy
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
        dynamics = SearchDynamics(self.model)
        states = dynamics.space.n * (dynamics.state_bytes + 16)
        refuse_large(
            f"{self.samples:,} rollouts of {self._levels:,} steps for each action",
            self.samples * (states + self._levels * (dynamics.noise_bytes + 8)),
            "Lower samples or depth.",
        )

    def _search(self, root: Root) -> tuple[Plan, Status]:
        count = len(root.allowed)
        dynamics = SearchDynamics(self.model).prepared_for(count * self.samples * self._levels)

        def sample(action: Array, noise: PyTree, stream: Words) -> Array:
            state, reward, ended = dynamics.step(root.state, action, noise, root.left)
            rest = rollout_value(self, dynamics, stream, state, ended, 1, root.left)
            return reward + dynamics.gamma * rest

        noise = dynamics.draw(root.stream, self.samples), substreams(root.stream, self.samples)
        actions = jnp.arange(count, dtype=jnp.int32)
        returns = jax.vmap(jax.vmap(sample, (None, 0, 0)), (0, None, None))(actions, *noise)
        returns = jnp.where(root.allowed[:, None], returns, 0)
        spread = lax.stop_gradient(returns).std(1, ddof=1) if self.samples > 1 else jnp.inf
        spread = jnp.where((returns == -jnp.inf).any(1), jnp.inf, spread)
        error = jnp.where(root.allowed, spread / self.samples**0.5, 0).astype(dynamics.dtype)
        Q = jnp.where(root.allowed, returns.mean(1), -jnp.inf)
        return greedy(Q, standard_error=error), Status.start()


def rollout_value(
    planner: Any,
    dynamics: SearchDynamics,
    stream: Words,
    state: PyTree,
    ended: Array,
    level: Any,
    left: StepsLeft,
) -> Float[Array, ""]:
    """The return of one rollout from a state `level` steps below the root, which has `left`.

    It follows the planner's `rollout_policy` to its depth, where it takes the leaf value. An action
    that is not available makes the return NaN.
    """
    policy, depth = planner.rollout_policy, planner._levels
    loop, times = Interaction(dynamics, policy, horizon=left), jnp.arange(depth - 1)
    memory = loop.init(stream)
    episode, begun = loop.begin(loop.noise(stream, depth - 1, memory), state, memory)
    if isinstance(policy, TimedPolicy) and left is not None:
        begun = jnp.int32(policy.horizon - left + level)
    start = loop.position(stream, episode._replace(time=jnp.asarray(level, jnp.int32)), begun)
    start, noise = start._replace(terminated=ended), loop.noise_at(stream, times, memory)
    last, total, _ = collect(loop, start, noise, times, cap=depth - level, total=0 * loop.gamma)
    rest = jnp.where(last.terminated, 0, planner._leaf(last.episode.state))
    total += loop.gamma ** (last.episode.time - level) * rest
    return jnp.where(last.status.failed, jnp.nan, total)

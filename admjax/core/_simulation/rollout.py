"""Simulating many episodes at once."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random.threefry import key_words
from ..._numerics.summation import absorbed
from .._errors.arguments import as_count
from .._interfaces.agent import Agent
from .._interfaces.players import agent_for
from .._interfaces.policies import Policy
from .._interfaces.problem import Problem, require_problem
from .._iteration.progress import close_progress, show_progress
from .._iteration.status import Status
from .._pytrees.hints import MaybeNone
from .._pytrees.summaries import summary
from .episodes import Visit, add_reward, collect
from .estimate import estimate
from .interaction import Draws, Episode, Interaction, Position, substreams
from .simulate import check_timed_policy, simulate


class Rollouts(eqx.Module):
    """Episodes of one policy. The last four fields are `None` unless they were recorded.

    In a game, returns, values and rewards have the player as a last axis, and observations and
    actions are tuples.

    Attributes:
        returns: The discounted return of each episode.
        lengths: The number of steps that each episode took.
        terminated: Whether it reached a terminal state or the problem's horizon.
        truncated: Whether `steps` cut it short.
        value: The mean return.
        standard_error: The standard error of `value`; infinite for one episode. If chance is at
            work and yet all returns agree, it allows for an outcome that no episode met.
        states: The first state and each one reached. The last repeats after the end.
        observations: What the agent saw of `states`.
        actions: The actions taken; 0 after the end.
        rewards: The undiscounted rewards; 0 after the end.
    """

    returns: Float[Array, " episode"]
    lengths: Int[Array, " episode"]
    terminated: Bool[Array, " episode"]
    truncated: Bool[Array, " episode"]
    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    states: PyTree = None
    observations: PyTree = None
    actions: Array | MaybeNone = None
    rewards: Float[Array, "episode step"] | MaybeNone = None

    __repr__ = summary


def rollout(
    problem: Problem,
    policy: Policy,
    *,
    key: PRNGKeyArray,
    steps: int | None = None,
    episodes: int = 1,
    record: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
) -> Rollouts:
    """Run independent episodes and estimate the policy's value (book, section 10.1).

    Episode `i` depends on `key` and `i` alone, and two policies given one key meet the same
    problem noise. Returns are differentiable along the sampled path. Memory does not grow with
    `steps` unless `record` is set.

    Args:
        problem: Any problem.
        policy: An `Agent`, `actions[s]`, `probabilities[s, a]`, or a function
            `(key, observation) -> action`. A bare function is traced on every call; a
            `jax.tree_util.Partial` or an equinox module only once. A game takes a tuple with
            one of these for each player.
        key: The source of all randomness.
        steps: The cap on an episode's length. Defaults to the problem's horizon.
        episodes: How many episodes to run.
        record: Whether to keep every state, observation, action and reward.
        progress: Whether to show a progress bar.
        mesh: Devices to share the episodes among.

    Raises:
        RuntimeError: If an action is not available or a reward is not finite.

    Example:
        >>> import jax, admjax as adm
        >>> cliff = adm.problems.cliff_walking()
        >>> runs = adm.rollout(cliff, adm.solve(cliff).policy, key=jax.random.key(0), steps=50)
        >>> runs.returns.tolist(), runs.lengths.tolist()
        ([-13.0], [13])
    """
    steps, agent = step_cap(problem, steps, durations=True), agent_for(problem, policy)
    check_timed_policy(agent, steps, problem.horizon)
    episodes = as_count("episodes", episodes)
    arguments = problem, agent, key, steps, bool(record)
    returns, lengths, terminated, *records, truncated = simulate(
        run_episodes, episodes, *arguments, progress=progress, mesh=mesh
    )
    value, error = estimate(problem, agent, returns)
    return Rollouts(returns, lengths, terminated, truncated, value, error, *records)


def step_cap(problem: Problem, steps: int | None, *, durations: bool = False) -> int:
    """`steps`, or else the problem's horizon."""
    require_problem(problem, durations=durations)
    if steps is None and problem.horizon is None:
        raise ValueError("An episode needs steps=, because the problem has no horizon.")
    return as_count("steps", problem.horizon if steps is None else steps)


def run_episodes(
    members: Int[Array, " episode"],
    problem: Problem,
    agent: Agent,
    key: PRNGKeyArray,
    steps: int,
    record: bool,
    progress: bool,
) -> tuple[tuple[PyTree, ...], Status]:
    """The fields of `Rollouts` for these episodes, and their statuses. Noise comes in blocks."""
    loop, episodes = Interaction(problem, agent), len(members)
    streams = substreams(key_words(key), members)
    first = jax.vmap(lambda stream: loop.start(stream, loop.init(stream)))(streams)
    fold = _add_and_record if record else add_reward
    fold = _by_duration(problem, fold) if problem._has_durations else fold
    memory = jax.tree.map(lambda leaf: leaf[0], first.memory)
    block_steps = loop.block_steps(memory, episodes, steps)
    blocks = -(-steps // block_steps)

    def block(totals: tuple[Position, Array, Array], index: Int[Array, ""]) -> tuple[Any, Any]:
        # `pending` is the part of the return that the total over earlier blocks has not absorbed.
        (positions, total, pending), began = totals, index * block_steps
        # The last block may reach past `steps`, and so past the largest integer.
        times = began + jnp.minimum(jnp.arange(block_steps, dtype=jnp.int32), steps - began)
        noise = loop.block_noise(streams, times[:, None].repeat(episodes, 1), memory)

        def one(at: Position, noise: Draws, pending: Array, origin: Episode) -> Any:
            return collect(
                loop, at, noise, times, cap=steps, total=pending, fold=fold, idle_from=origin
            )

        each = jax.vmap(one, (0, 1, 0, 0), (0, 0, 1))
        positions, pending, path = each(positions, noise, pending, first.episode)
        return (positions, *absorbed(total, pending)), path

    def block_if_running(state: tuple[Any, Array], _: None) -> tuple[Any, Any]:
        totals, index = state
        if progress:
            show_progress("rollout", index / blocks, (index + 1) / blocks)
        if record:
            totals, path = block(totals, index)
        else:
            over = totals[0].terminated.all()
            totals, path = lax.cond(over, lambda same, _: (same, None), block, totals, index)
        return (totals, index + 1), path

    nothing = jnp.zeros((episodes, *loop.reward_shape), loop.dtype)
    state = (first, nothing, nothing), jnp.int32(0)
    ((last, returns, _), _), path = lax.scan(block_if_running, state, length=blocks)
    if progress:
        close_progress(last.terminated[0])

    records = _by_episode(first.episode, path, steps) if record else ()
    return (returns, last.episode.time, last.terminated, *records, ~last.terminated), last.status


def _add_and_record(total: Array, visit: Visit) -> tuple[Array, tuple[PyTree, ...]]:
    action, reward = jax.tree.map(lambda x: jnp.where(visit.taken, x, 0), visit.transition[1:3])
    return add_reward(total, visit)[0], (*visit.after[:2], action, reward)


def _by_duration(problem: Problem, fold: Any) -> Any:
    """The fold with the problem's own discount in place of `gamma**step`."""
    return lambda total, at: fold(total, at._replace(discount=problem._discount(at.before.state)))


def _by_episode(first: Episode, path: Any, steps: int) -> tuple[Any, ...]:
    """Turn `[block, step, episode]` records into `[episode, step]`, with the start in front."""
    states, observations, actions, rewards = jax.tree.map(
        lambda leaf: lax.collapse(leaf, 0, 2)[:steps].swapaxes(0, 1), path
    )
    states, observations = jax.tree.map(
        lambda start, rest: jnp.concatenate([start[:, None], rest], 1),
        (first.state, first.observation),
        (states, observations),
    )
    return states, observations, actions, rewards

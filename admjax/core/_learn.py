"""Long runs in which an agent keeps its memory from one episode to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import floats_as_arrays
from .._numerics.control import on_cpu, select
from .._numerics.threefry import Words
from . import _progress
from ._agent import Agent
from ._errors import as_count
from ._interaction import (
    Draws,
    Episode,
    Interaction,
    Mishap,
    check_timed_policy,
    first_mishap,
    like,
    simulate,
)
from ._policies import Policy, as_agent
from ._problem import Problem, require_problem

_DEFAULT_CHECKPOINTS = 100
_MOST_WAITING_NUMBERS = 4096


class Checkpoints(eqx.Module):
    """Running totals at each checkpoint: undiscounted reward, steps and finished episodes."""

    total_reward: Float[Array, "run checkpoint"]
    steps: Int[Array, "run checkpoint"]
    episodes: Int[Array, "run checkpoint"]


class Learning(eqx.Module):
    """Independent runs of one agent. The run is the first axis of every result.

    Attributes:
        total_reward: The undiscounted reward of each run.
        steps: The number of steps that it took.
        episodes: The number of episodes that it finished.
        history: The same three at each checkpoint.
        memory: The agent's last memory. Pass it as `memory=` to go on.
    """

    total_reward: Float[Array, " run"]
    steps: Int[Array, " run"]
    episodes: Int[Array, " run"]
    history: Checkpoints
    memory: PyTree
    _agent: Agent

    @property
    def policy(self) -> Agent:
        """What each run learned; `vmap` over it. Built on request, as it copies a fixed table."""
        if self.steps.ndim > 1:
            return eqx.filter_vmap(lambda result: result.policy)(self)
        return eqx.filter_vmap(
            lambda memory: floats_as_arrays(self._agent.policy(memory)), axis_size=len(self.steps)
        )(self.memory)


class _Run(NamedTuple):
    episode: Episode
    memory: PyTree
    mishap: Mishap
    steps: Int[Array, ""]
    episodes: Int[Array, ""]
    total: Float[Array, ""]
    # Reward that `total` has not absorbed yet, so that long float32 runs lose none.
    pending: Float[Array, ""]


def learn(
    problem: Problem,
    agent: Policy,
    *,
    key: PRNGKeyArray,
    steps: int | None = None,
    episodes: int | None = None,
    episode_steps: int | None = None,
    runs: int = 1,
    checkpoints: int | Sequence[int] | None = None,
    memory: PyTree = None,
    progress: bool = False,
) -> Learning:
    """Let an agent act and update for a budget of steps or episodes, restarting as it goes.

    Run `i` depends on `key` and `i` alone. Memory use grows with `checkpoints`, not the budget.

    Args:
        problem: Any problem.
        agent: An `Agent`, or any policy that `rollout` takes.
        key: The source of all randomness.
        steps: The budget in steps. Give this or `episodes`.
        episodes: The budget in episodes. It needs `episode_steps` or a problem with a horizon,
            so that every run ends.
        episode_steps: The cap on an episode's length, reported to the agent as `truncated`.
        runs: How many independent runs to make.
        checkpoints: How many evenly spaced checkpoints to keep (100 by default), or their
            increasing positions in the budget's unit. The end is always the last.
        memory: The `memory` of an earlier result, to go on from. A new episode starts.
        progress: Whether to show a progress bar.

    Raises:
        RuntimeError: If an action is not available or a reward is not finite.

    Example:
        >>> import jax, admjax as adm
        >>> cliff, key = adm.problems.cliff_walking(), jax.random.key(0)
        >>> result = adm.learn(cliff, adm.solve(cliff).policy, key=key, steps=130, runs=2)
        >>> result.total_reward.tolist(), result.episodes.tolist()
        ([-130.0, -130.0], [10, 10])
    """
    require_problem(problem)
    agent, runs, horizon = as_agent(agent), as_count("runs", runs), problem.horizon
    if (steps is None) == (episodes is None):
        raise ValueError("learn needs a budget: either steps= or episodes=.")
    budget = as_count("steps", steps) if episodes is None else as_count("episodes", episodes)
    cap = None if episode_steps is None else as_count("episode_steps", episode_steps)
    if episodes is not None and cap is None and horizon is None:
        raise ValueError("episodes= needs episode_steps=, because an episode might never end.")
    check_timed_policy(agent, cap, horizon, steps)
    for leaf in jax.tree.leaves(memory):
        if np.shape(leaf)[:1] != (runs,):
            raise ValueError(
                f"memory must hold {runs} runs along its first axis, but a part of it has shape "
                f"{np.shape(leaf)}. Pass the runs= of the result that it came from."
            )

    marks = _positions(checkpoints, budget)
    cap = None if cap is None else np.asarray(cap, np.int32)
    spacing = None if steps is None else int(np.diff(marks, prepend=0).max())
    options = memory, marks, cap, spacing
    results = simulate(_learn, runs, problem, agent, key, *options, progress=progress)
    return Learning(*results, _agent=agent)


def _positions(checkpoints: int | Sequence[int] | None, budget: int) -> np.ndarray:
    if checkpoints is None or np.ndim(checkpoints) == 0:
        count = (
            _DEFAULT_CHECKPOINTS if checkpoints is None else as_count("checkpoints", checkpoints)
        )
        count = min(count, budget)
        return (np.arange(1, count + 1, dtype=np.int64) * budget // count).astype(np.int32)
    marks = [as_count("A checkpoint", mark) for mark in np.asarray(checkpoints).tolist()]
    if marks != sorted(set(marks)) or any(mark > budget for mark in marks):
        raise ValueError(f"checkpoints must increase and stay within the budget of {budget}.")
    return np.array(sorted({*marks, budget}), np.int32)


def _learn(
    members: Int[Array, " run"],
    problem: Problem,
    agent: Agent,
    key: PRNGKeyArray,
    memory: PyTree,
    marks: Int[Array, " checkpoint"],
    cap: Int[Array, ""] | None,
    spacing: int | None,
    progress: bool,
) -> tuple[tuple[PyTree, ...], Mishap]:
    """`spacing` is the most steps between checkpoints, or `None` on a budget of episodes."""
    loop, by_episode = Interaction(problem, agent), spacing is None

    def step(old: _Run, noise: Draws, time: Int[Array, ""]) -> _Run:
        cut = jnp.bool_(False) if cap is None else old.episode.time + 1 >= cap
        episode, memory, transition, mishap = loop.step(noise, old.episode, old.memory, cut)
        ended = transition.terminated | transition.truncated
        goes_on = (old.episodes if by_episode else time) + 1 < marks[-1]
        episode, memory = select(ended & goes_on, loop.restart(noise, memory), (episode, memory))
        new = old._replace(
            episode=episode,
            memory=memory,
            mishap=first_mishap(old.mishap, mishap),
            steps=old.steps + 1 if by_episode else old.steps,
            episodes=old.episodes + ended,
            pending=old.pending + transition.reward,
        )
        return like(new, old)

    def spent(run: _Run) -> Int[Array, "..."]:
        return run.episodes if by_episode else run.steps

    def start(stream: Words, memory: PyTree) -> _Run:
        memory = loop.init(stream) if memory is None else memory
        count, reward = jnp.int32(0), jnp.zeros((), loop.dtype)
        return _Run(*loop.settle(stream, memory), count, count, reward, reward)

    streams = loop.streams(key, members)
    first = jax.vmap(start)(streams, jax.tree.map(lambda leaf: jnp.asarray(leaf)[members], memory))
    example = jax.tree.map(lambda leaf: leaf[0], first.memory)
    bulky = sum(leaf.size for leaf in jax.tree.leaves(example)) > _MOST_WAITING_NUMBERS
    if by_episode and bulky and len(members) > 1 and on_cpu():
        # Making a run wait copies its memory at every step, so these go one after another.
        rest = problem, agent, key, memory, marks, cap, spacing, progress
        results = lax.map(lambda member: _learn(member, *rest), members[:, None])
        return jax.tree.map(lambda leaf: leaf[:, 0], results)
    block_steps = loop.block_steps(example, len(members), spacing)

    def block(old: _Run, mark: Int[Array, ""]) -> _Run:
        times = old.steps[None] + jnp.arange(block_steps, dtype=jnp.int32)[:, None]
        noise = loop.block_noise(streams, times, example)

        def step_if_due(run: _Run, noise: Draws, time: Array) -> _Run:
            # On a budget of episodes, a run that has reached the checkpoint waits for the others.
            new = step(run, noise, time)
            return select(run.episodes < mark, new, run) if by_episode and len(members) > 1 else new

        def step_all(carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
            all_runs, index = carry
            now = jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(
                    x, index, keepdims=False, allow_negative_indices=False
                ),
                noise,
            )
            return jax.vmap(step_if_due, (0, 0, None))(
                all_runs, now, old.steps[0] + index
            ), index + 1

        def due(carry: tuple[_Run, Array]) -> Array:
            all_runs, index = carry
            least = all_runs.episodes.min() if by_episode else old.steps[0] + index
            return (least < mark) & (index < block_steps)

        new, taken = lax.while_loop(due, step_all, (old, jnp.int32(0)))
        if not by_episode:
            new = new._replace(steps=old.steps + taken)
        if progress:
            _progress.report("learn", *(spent(run).min() / marks[-1] for run in (old, new)))
        total = new.total + new.pending
        return new._replace(total=total, pending=new.pending - (total - new.total))

    def until(run: _Run, mark: Int[Array, ""]) -> tuple[_Run, Checkpoints]:
        run = lax.while_loop(lambda run: spent(run).min() < mark, lambda run: block(run, mark), run)
        return run, Checkpoints(run.total, run.steps, run.episodes)

    last, history = lax.scan(until, first, marks)
    history = jax.tree.map(jnp.transpose, history)
    if progress:
        _progress.finish(last.steps[0])
    return (last.total, last.steps, last.episodes, history, last.memory), last.mishap

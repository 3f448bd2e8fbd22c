"""Long runs in which an agent keeps its memory from one episode to the next."""

from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import floats_as_arrays
from .._errors.arguments import as_count
from .._interfaces.agent import Agent
from .._interfaces.finite import FiniteProblem
from .._interfaces.players import agent_for
from .._interfaces.policies import Policy
from .._interfaces.problem import Problem, require_problem
from .._pytrees.hints import MaybeNone
from .._pytrees.summaries import summary
from .runs import Checkpoints, Spacing, make_runs
from .simulate import check_timed_policy, simulate

_DEFAULT_CHECKPOINTS = 100
# Runs that are made in turn are worth a thread of their own from this many steps.
_LEAST_STEPS_PER_THREAD = 2**15


class Learning(eqx.Module):
    """Independent runs of one agent. The run is the first axis of every result.

    In a game, rewards have the player as a last axis, and `memory` and `policy` are tuples.

    Attributes:
        total_reward: The undiscounted reward of each run.
        expected_reward: The same with each reward replaced by its mean `R[s, a]`, which the agent
            never sees. `None` unless the problem is finite.
        steps: The number of steps that it took.
        episodes: The number of episodes that it finished.
        history: Has `total_reward`, `expected_reward`, `steps` and `episodes`, each by
            `[run, checkpoint]`.
        memory: The agent's last memory. Pass it as `memory=` to go on.
    """

    total_reward: Float[Array, " run"]
    expected_reward: Float[Array, " run"] | MaybeNone
    steps: Int[Array, " run"]
    episodes: Int[Array, " run"]
    history: Checkpoints
    memory: PyTree
    _agent: Agent
    _episode_steps: int | None = eqx.field(static=True)
    _by_episode: bool = eqx.field(static=True)
    # The numbers of states and actions of a finite problem.
    _sizes: tuple[int, int] | None = eqx.field(static=True)

    __repr__ = summary

    @property
    def policy(self) -> Agent:
        """What each run learned; `vmap` over it. Built on request, as it copies a fixed table."""
        if self.steps.ndim > 1:
            return eqx.filter_vmap(lambda result: result.policy)(self)
        return eqx.filter_vmap(
            lambda memory: floats_as_arrays(self._agent.policy(memory)), axis_size=len(self.steps)
        )(self.memory)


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
    mesh: Mesh | None = None,
) -> Learning:
    """Let an agent act and update for a budget of steps or episodes, restarting as it goes.

    Run `i` depends on `key` and `i` alone. Memory use grows with `checkpoints`, not the budget.
    The step that spends a budget of steps reaches the agent as `truncated`, so that it can finish
    its updates.

    Args:
        problem: Any problem.
        agent: An `Agent`, or any policy that `rollout` takes; in a game, a tuple of them.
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
        mesh: Devices to share the runs among.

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
    agent, runs, horizon = agent_for(problem, agent), as_count("runs", runs), problem.horizon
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
    spacing = None if steps is None else Spacing.of(marks, problem, agent, key)
    options = memory, marks, None if cap is None else np.asarray(cap, np.int32), spacing
    sharing = {"least_share": -(-_LEAST_STEPS_PER_THREAD // budget)} if agent._runs_in_turn else {}
    results = simulate(
        make_runs, runs, problem, agent, key, *options, progress=progress, mesh=mesh, **sharing
    )
    sizes = (problem.n_states, problem.n_actions) if isinstance(problem, FiniteProblem) else None
    return Learning(
        *results, _agent=agent, _episode_steps=cap, _by_episode=steps is None, _sizes=sizes
    )


def _positions(checkpoints: int | Sequence[int] | None, budget: int) -> np.ndarray:
    checkpoints = _DEFAULT_CHECKPOINTS if checkpoints is None else checkpoints
    if np.ndim(checkpoints) == 0:
        count = min(as_count("checkpoints", checkpoints), budget)
        return (np.arange(1, count + 1, dtype=np.int64) * budget // count).astype(np.int32)
    marks = [as_count("A checkpoint", mark) for mark in np.asarray(checkpoints).tolist()]
    if marks != sorted(set(marks)) or any(mark > budget for mark in marks):
        raise ValueError(f"checkpoints must increase and stay within the budget of {budget}.")
    return np.array(sorted({*marks, budget}), np.int32)

"""The loop behind `learn`. It steps all runs together or, on a CPU, makes them in turn."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import take
from ..._numerics.control import run_if, select
from ..._numerics.random.threefry import Words, key_words
from ..._numerics.slices import item
from ..._numerics.summation import absorbed
from ..._numerics.xla import unrolling
from ..._numerics.xla.backend import backend_of
from ..._numerics.xla.dependence import depends_on_first
from ..._numerics.xla.one_kernel import as_one_kernel, fits_one_kernel
from ..._numerics.xla.tracing import under_jit
from .._interfaces.agent import Agent
from .._interfaces.finite import FiniteProblem, settled_outcomes
from .._interfaces.noise import draw
from .._interfaces.problem import Problem
from .._iteration.progress import close_progress, show_progress
from .._iteration.status import Status
from .._pytrees.carry import like
from .._pytrees.hints import MaybeNone
from .._pytrees.module import Module
from .._pytrees.stored import stored_as
from .dynamics import steps_until
from .failures import with_step_limit
from .interaction import Draws, Episode, Interaction, substreams
from .outcomes import is_listable

# A run that waits for the others has its memory copied at every step, if it is no larger.
_MOST_WAITING_NUMBERS = 4096
# Stepping runs together pays for an operation's overhead only if there are more than this.
_FEW_RUNS = 8


class Checkpoints(Module):
    """The running totals of `Learning` at each checkpoint."""

    total_reward: Float[Array, "run checkpoint"]
    expected_reward: Float[Array, "run checkpoint"] | MaybeNone
    steps: Int[Array, "run checkpoint"]
    episodes: Int[Array, "run checkpoint"]


@stored_as("core.Spacing")
class Spacing(NamedTuple):
    """The steps between checkpoints: how many suit loops of fixed length, and the most."""

    fixed: int
    most: int

    @classmethod
    def of(cls, marks: np.ndarray, *data: PyTree) -> "Spacing":
        gaps = np.diff(marks, prepend=0)
        # Where it cannot matter it is left out, so that more budgets share a program.
        matters = backend_of(*data).fixed_loops or under_jit()
        return cls(int(gaps.min()) if matters else 0, int(gaps.max()))


class _Rewards(NamedTuple):
    """`mean` is kept only where it is known and may differ from what is paid."""

    paid: Float[Array, ""]
    mean: Float[Array, ""] | None


class _Run(NamedTuple):
    episode: Episode
    memory: PyTree
    status: Status
    steps: Int[Array, ""]
    episodes: Int[Array, ""]
    total: _Rewards
    # What `total` has not absorbed yet, so that long float32 runs lose nothing.
    pending: _Rewards


def make_runs(
    members: Int[Array, " run"],
    problem: Problem,
    agent: Agent,
    key: PRNGKeyArray,
    memory: PyTree,
    marks: Int[Array, " checkpoint"],
    cap: Int[Array, ""] | None,
    spacing: Spacing | None,
    progress: bool,
) -> tuple[tuple[PyTree, ...], Status]:
    """`spacing` is `None` on a budget of episodes."""
    runner = _Runner(Interaction(problem, agent), marks, cap, spacing, progress)
    streams = substreams(key_words(key), members)
    memory = jax.tree.map(lambda leaf: jnp.asarray(leaf)[members], memory)
    first = jax.vmap(runner.start)(streams, memory)
    way = runner.in_turn if runner.prefers_turns(streams, first) else runner.to_the_end
    last, history = way(streams, first)
    if progress:
        close_progress(last.steps[0])
    if isinstance(problem, FiniteProblem) and runner.mean_reward is None:
        history = dataclasses.replace(history, expected_reward=history.total_reward)
    if spacing is not None:
        history = dataclasses.replace(history, steps=jnp.broadcast_to(marks, history.steps.shape))
    totals = jax.tree.map(lambda leaf: leaf[:, -1], history)
    summary = totals.total_reward, totals.expected_reward, last.steps, last.episodes
    return (*summary, history, last.memory), with_step_limit(last.status, last.steps)


class _Runner:
    """Its loops take one run, or several along a first axis."""

    def __init__(
        self,
        loop: Interaction,
        marks: Array,
        cap: Array | None,
        spacing: Spacing | None,
        progress: bool,
    ) -> None:
        self.loop, self.marks, self.cap, self.spacing = loop, marks, cap, spacing
        self.by_episode, self.progress = spacing is None, progress
        self.mean_reward = _mean_reward(loop)

    def start(self, stream: Words, memory: PyTree) -> _Run:
        loop = self.loop
        if memory is None:
            memory = loop.init(stream)
        else:
            _, fresh = jax.eval_shape(lambda: loop.first_episode(stream, loop.init(stream)))
            wanted, given = (jax.tree.map(jnp.shape, each) for each in (fresh, memory))
            if wanted != given:
                raise ValueError(
                    "memory is not from this agent on this problem: each run's should have the "
                    f"shapes {wanted}, not {given}."
                )
        count, zero = jnp.int32(0), jnp.zeros(loop.reward_shape, loop.dtype)
        rewards = _Rewards(zero, self.mean_reward and zero)
        return _Run(*loop.start(stream, memory)[:3], count, count, rewards, rewards)

    def step(self, old: _Run, noise: Draws, time: Int[Array, ""], alone: bool = True) -> _Run:
        loop, problem, budget = self.loop, self.loop.problem, self.marks[-1]
        capped = jnp.bool_(False) if self.cap is None else old.episode.time + 1 >= self.cap
        goes_on = (old.episodes if self.by_episode else time) + 1 < budget
        cut = capped if self.by_episode else capped | ~goes_on
        moved, memory, transition, status = loop.step(noise, old.episode, old.memory, cut)
        ended = transition.terminated | capped
        now = like((moved, memory), (old.episode, old.memory))

        def restart(now: tuple[Episode, PyTree]) -> tuple[Episode, PyTree]:
            return like(loop.restart(noise, now[1]), now)

        due = ended & goes_on
        episode, memory = run_if(due, restart, now) if alone else select(due, restart(now), now)
        mean = self.mean_reward and self.mean_reward(old.episode.state, transition.action)
        if mean is not None:
            step = moved.state, mean, problem.is_terminal(moved.state)
            mean = loop.dynamics.settled(step, steps_until(loop.horizon, old.episode.time)).reward
        new = old._replace(
            episode=episode,
            memory=memory,
            status=old.status.or_else(like(status, old.status)),
            steps=old.steps + 1 if self.by_episode else old.steps,
            episodes=old.episodes + ended,
            pending=jax.tree.map(jnp.add, old.pending, _Rewards(transition.reward, mean)),
        )
        return like(new, old)

    def prefers_turns(self, streams: Words, runs: _Run) -> bool:
        if not backend_of().whole_loop:
            return False
        stream, run = jax.tree.map(lambda leaf: leaf[0], (streams, runs))
        bulky = sum(leaf.size for leaf in jax.tree.leaves(run.memory)) > _MOST_WAITING_NUMBERS
        if len(runs.steps) == 1 or (bulky and (self.by_episode or self.loop.agent._runs_in_turn)):
            return True
        if not self.loop.agent._runs_in_turn:
            return False
        return len(runs.steps) <= _FEW_RUNS or fits_one_kernel(
            lambda run: self.step(run, self.loop.noise(stream, 0, run.memory), run.steps), run
        )

    def in_turn(self, streams: Words, runs: _Run) -> tuple[_Run, Checkpoints]:
        count = len(runs.steps)

        def one(member: tuple[Words, _Run, Array]) -> tuple[_Run, Checkpoints]:
            stream, run, turn = member
            return self.to_the_end(stream, run, lambda share: (turn + share) / count)

        each = functools.partial(lax.map, one)
        return self._compiled(each, (streams, runs, jnp.arange(count)), not self.progress)

    def to_the_end(
        self, streams: Words, runs: _Run, overall: Callable[[Array], Array] = lambda share: share
    ) -> tuple[_Run, Checkpoints]:
        """`overall` turns the share of the budget that is spent into the share of all work."""
        together = runs.steps.ndim == 1
        fixed, most = self.spacing or (0, None)
        fixed = fixed if backend_of().fixed_loops else 0
        longest = self.loop.block_steps(_one_memory(runs), runs.steps.size, most)
        fixed_blocks = -(-fixed // longest)
        fixed_length = fixed // max(fixed_blocks, 1)

        def block(advance: Callable[[_Run], _Run], old: _Run) -> _Run:
            new = self._compiled(advance, old, self.progress and not together)
            if self.progress:
                shares = (overall(self._spent(run) / self.marks[-1]) for run in (old, new))
                show_progress("learn", *shares)
            return new

        def until(run: _Run, marks: tuple[Array, Array]) -> tuple[_Run, Checkpoints]:
            earlier, mark = marks

            def fixed_block(done: Array, run: _Run) -> _Run:
                began = earlier + jnp.int32(done * fixed_length)
                return block(functools.partial(self._all_steps, streams, began, fixed_length), run)

            if fixed:
                run = lax.fori_loop(0, fixed_blocks, fixed_block, run)
            if fixed_blocks * fixed_length != most:
                run = lax.while_loop(
                    # A count of steps that has passed its limit is negative.
                    lambda run: (self._spent(run) < mark) & (run.steps.min() >= 0),
                    functools.partial(
                        block, functools.partial(self._until, streams, mark, longest)
                    ),
                    run,
                )
            return run, Checkpoints(run.total.paid, run.total.mean, run.steps, run.episodes)

        last, history = lax.scan(until, runs, (jnp.pad(self.marks[:-1], (1, 0)), self.marks))
        return last, jax.tree.map(lambda leaf: leaf.swapaxes(0, runs.steps.ndim), history)

    def _all_steps(self, streams: Words, began: Array, length: int, old: _Run) -> _Run:
        """Take `length` steps from the time `began`, in a loop that never waits for the host."""
        times, together = began + jnp.arange(length, dtype=jnp.int32), old.steps.ndim == 1

        def steps(run: _Run, noise: Draws) -> _Run:
            def step(run: _Run, now: tuple[Draws, Array]) -> tuple[_Run, None]:
                return self.step(run, *now, alone=False), None

            return unrolling.scan(step, run, (noise, times))[0]._replace(steps=times[-1] + 1)

        noise = self._noise(streams, old, times[:, None].repeat(old.steps.size, 1))
        return _with_totals((jax.vmap(steps, (0, 1)) if together else steps)(old, noise))

    def _until(self, streams: Words, mark: Array, length: int, old: _Run) -> _Run:
        """Draw the noise of `length` steps, and take them as far as `mark`."""
        together, began = old.steps.ndim == 1, old.steps.ravel()[0]
        offsets = jnp.arange(length, dtype=jnp.int32)
        noise = self._noise(streams, old, old.steps.reshape(1, -1) + offsets[:, None])

        def step_or_wait(run: _Run, noise: Draws, time: Array) -> _Run:
            # On a budget of episodes, a run that has reached the checkpoint waits for the others.
            new = self.step(run, noise, time, alone=False)
            return select(run.episodes < mark, new, run) if self.by_episode else new

        def advance(carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
            run, index = carry
            now = jax.tree.map(lambda rows: item(rows, index), noise)
            step = jax.vmap(step_or_wait, (0, 0, None)) if together else self.step
            return step(run, now, began + index), index + 1

        def due(carry: tuple[_Run, Array]) -> Array:
            run, index = carry
            spent = self._spent(run) if self.by_episode else began + index
            return (spent < mark) & (index < length)

        new, taken = lax.while_loop(due, advance, (old, jnp.int32(0)))
        return _with_totals(new if self.by_episode else new._replace(steps=old.steps + taken))

    def _noise(self, streams: Words, runs: _Run, times: Int[Array, "step run"]) -> Draws:
        if runs.steps.ndim == 0:
            return self.loop.noise_at(streams, times[:, 0], runs.memory)
        return self.loop.block_noise(streams, times, _one_memory(runs))

    def _spent(self, runs: _Run) -> Int[Array, ""]:
        return (runs.episodes if self.by_episode else runs.steps).min()

    def _compiled(self, function: Callable[[Any], Any], argument: PyTree, whole: bool) -> Any:
        if whole and self.loop.agent._runs_in_turn:
            return as_one_kernel(function, argument)
        return function(argument)


def _one_memory(runs: _Run) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], runs.memory) if runs.steps.ndim else runs.memory


def _with_totals(run: _Run) -> _Run:
    total, pending = absorbed(run.total, run.pending)
    return run._replace(total=total, pending=pending)


def _mean_reward(loop: Interaction) -> Callable[[Array, Array], Float[Array, ""]] | None:
    """`R[s, a]` as a function, for a finite problem whose rewards depend on its noise."""
    problem, first = loop.problem, jnp.int32(0)
    if not isinstance(problem, FiniteProblem):
        return None

    def paid(word: Array, index: Array) -> Array:
        noise = draw(loop.dynamics.noise, (word, word), 0, loop.dtype)
        return loop.dynamics.transition(index, index, noise)[1]

    if not depends_on_first(paid, jnp.uint32(0), first):
        return None

    def mean(state: Array, action: Array) -> Float[Array, ""]:
        probs, _, rewards = settled_outcomes(problem, state, action)
        return ((probs * rewards).sum() / probs.sum()).astype(loop.dtype)

    n_states, n_actions = problem.n_states, problem.n_actions
    if not is_listable(problem):
        return mean
    # The problem stores its outcomes, so a table of their means is small beside it.
    pairs = jnp.divmod(jnp.arange(n_states * n_actions, dtype=jnp.int32), n_actions)
    table = jax.vmap(mean)(*pairs)
    return lambda state, action: take(table, state * n_actions + jnp.clip(action, 0, n_actions - 1))

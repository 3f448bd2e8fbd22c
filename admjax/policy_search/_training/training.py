"""The one compiled loop that runs every method."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from ..._numerics.arrays import floats_as_arrays
from ..._numerics.control import select
from ..._numerics.random.threefry import key_words, to_key
from ..._numerics.xla.programs import filter_jit
from ...core import Agent, Problem, TablePolicy, TimedPolicy
from ...core._errors import as_count, check_keywords
from ...core._interfaces import require_one_agent, split_parameters
from ...core._iteration import (
    CONVERGED,
    FIRST_FAILURE,
    OUT_OF_ITERATIONS,
    Budget,
    Status,
    close_progress,
    iterate,
    show_progress,
)
from ...core._pytrees import overrides
from ...core._simulation import NEXT_FAILURE, failure_describer, first_failure
from .beliefs import BeliefPolicy, Filtered
from .evaluation import Evaluator, blanked_after
from .experience import Episodes, Score
from .policies import default_policy
from .recurrent import RecurrentPolicy
from .results import History, Options, Training
from .resuming import continued, restored

# The cap on an episode's length while training, where the problem has no horizon.
DEFAULT_STEPS = 500
_NO_VALUE, _BAD_POLICY, _BAD_CRITIC, _BAD_TEST, _BAD_RESUME = range(NEXT_FAILURE, NEXT_FAILURE + 5)
# Where each of these keys lies in the run's own. Iteration `i` has the one at `_FIRST_STEP + i`.
_POLICY, _START, _FIRST_STEP, _TESTS = 0, 1, 2, 2**31 - 1


class State(NamedTuple):
    """What a method carries from one iteration to the next."""

    policy: Any
    critic: Any = None
    memory: PyTree = None


# The next state, the old policy's score, and the status of any episodes.
Outcome = tuple[State, Score, Status | None]
# A history and any evaluations, or one iteration's row of each.
_Rows = tuple[History, Any]
# The last state, the iterations completed, how the run ended, and its rows.
_Run = tuple[State, Array, Status, _Rows]
_Iteration = Callable[[State, Array], tuple[State, Status, _Rows]]


class Method(eqx.Module):
    """One way to improve a policy. Its fields are its settings."""

    # The hidden layers of the default policy, whether a policy must have `log_prob`, and the
    # `Options` that make no sense for this method.
    hidden: ClassVar[tuple[int, ...]] = (64, 64)
    needs_log_prob: ClassVar[bool] = True
    refuses: ClassVar[tuple[str, ...]] = ()

    def is_recurrent(self) -> bool:
        """Whether it trains a `RecurrentPolicy`, by gradients through its memory."""
        return False

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        """The state before the first iteration."""
        return State(policy)

    @abc.abstractmethod
    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        """One iteration."""

    def is_done(self, state: State) -> Bool[Array, ""]:
        """Whether it has converged. A method that says so gives its status a detail `step`."""
        return jnp.bool_(False)


class Episodic(Method):
    """A method that runs fresh episodes in each iteration. Its first fields are `episode_sizes`."""

    episodes: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    def _episodes(self, problem: Problem, key: PRNGKeyArray) -> Episodes:
        return Episodes(problem, key, self.episodes, self.steps)


def train(
    method: Method,
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    iterations: int,
    options: Options,
) -> Training:
    """Run a method from `policy`, or from the default one if that is `None`."""
    require_one_agent(problem)
    check_keywords(options, Options.__annotations__)
    iterations, filter = as_count("iterations", iterations), options.get("filter")
    if isinstance(policy, BeliefPolicy):
        policy, filter = policy.agent, policy.filter if filter is None else filter
    for name in method.refuses:
        if (filter if name == "filter" else options.get(name)) is not None:
            raise TypeError(f"This method does not take {name}=. See policy_search.Options.")
    if policy is not None:
        needs_log_prob = method.needs_log_prob and not method.is_recurrent()
        policy = trainable(policy, needs_log_prob=needs_log_prob)
    if filter is not None:
        problem = Filtered(problem, filter, key)
    steps = episode_cap(problem, options.get("evaluation_steps"), "evaluation_steps")
    evaluator = Evaluator.of(options, steps)
    flags = bool(options.get("record")), bool(options.get("progress"))

    # A program of its own makes the first state, so a resumed run goes through the same code.
    first, earlier = _start(method, problem, policy, key), options.get("resume")
    if earlier is not None:
        first = State(*restored(earlier, *first, record=flags[0]))
    begin, end = _span(earlier, iterations, options.get("pause_after"))
    completed = np.int32(0) if earlier is None else earlier.iterations
    at = np.int32(begin), completed
    result, status = _train(method, problem, first, key, *at, end - begin, evaluator, *flags)
    if options.get("throw", True):
        status.raise_if_failed(functools.partial(_describe, failure_describer(problem)))
    if evaluator is not None:
        result = evaluator.kept(result, begin)
    return result if earlier is None else continued(earlier, result)


def _span(earlier: Training | None, iterations: int, pause_after: int | None) -> tuple[int, int]:
    """The first iteration to run, and the one after the last."""
    begin = 0 if earlier is None else len(earlier.history.value)
    end = iterations if pause_after is None else as_count("pause_after", pause_after)
    if min(end, iterations) <= begin:
        raise ValueError(
            f"The run to resume already has {begin} iterations. "
            f"{'iterations' if iterations <= end else 'pause_after'} counts from its start, so "
            "raise that."
        )
    return begin, min(end, iterations)


def _describe(describe_step: Callable[[Status], str], status: Status) -> str:
    iteration = status.details["iteration"]
    if status.code == OUT_OF_ITERATIONS:
        return (
            f"The step is {status.details['step']:g} after {iteration} iterations, still above "
            "tol. Raise max_iterations."
        )
    if status.code == _BAD_RESUME:
        return f"The run to resume had failed at iteration {iteration}."
    if status.code == _BAD_TEST:
        return (
            f"The evaluation at iteration {iteration} met an unavailable action or a reward that "
            "is not finite. Train with throw=False and call rollout to find the step."
        )
    if status.code == _NO_VALUE:
        return (
            f"The policy has no finite value at iteration {iteration}. Take "
            "smaller steps or, at iteration 0, see what evaluate says of the first policy."
        )
    if status.code in (_BAD_POLICY, _BAD_CRITIC):
        return (
            f"The {'policy' if status.code == _BAD_POLICY else 'critic'}'s parameters became NaN "
            f"or infinite at iteration {iteration}. Take smaller steps."
        )
    return f"Training failed at iteration {iteration}. {describe_step(status)}"


def trainable(policy: Any, *, needs_log_prob: bool) -> Any:
    """`policy`, if it has parameters and can be used as the method needs."""
    name = getattr(policy, "__name__", type(policy).__name__)
    if isinstance(policy, Partial | eqx.Partial):
        policy = floats_as_arrays(policy)
    if isinstance(policy, type):
        raise TypeError(f"The policy is the class {name}; call it to make an instance.")
    if isinstance(policy, Training):
        raise TypeError("This is a whole training run. Pass its policy.")
    if isinstance(policy, TablePolicy | TimedPolicy) or not (
        isinstance(policy, Agent) or callable(policy)
    ):
        raise TypeError(
            f"A table or array ({name}) is no policy to train. Use TabularSoftmax(logits), "
            "LinearGaussian(gain, sd) or another module with parameters."
        )
    if needs_log_prob and isinstance(policy, RecurrentPolicy):
        raise TypeError(
            "This method cannot train a RecurrentPolicy. Use ppo, trpo, actor_critic, or a search "
            "such as cross_entropy."
        )
    if needs_log_prob and not (isinstance(policy, Agent) and hasattr(policy, "log_prob")):
        raise TypeError(
            f"This method needs an Agent with log_prob, which {name} is not. Wrap a network in "
            "CategoricalNetwork or GaussianNetwork, or subclass StochasticPolicy."
        )
    if not isinstance(policy, Agent | Partial):
        try:
            inspect.signature(policy).bind("key", "observation")
        except TypeError:
            raise TypeError(
                f"A policy is called with (key, observation), which {name} does not take. Wrap a "
                "network in CategoricalNetwork or GaussianNetwork."
            ) from None
    if not jax.tree.leaves(split_parameters(policy)[0]):
        raise TypeError(
            f"The policy {name} has no parameters. They are the floating arrays of a module, or "
            "of a jax.tree_util.Partial(function, parameters)."
        )
    return policy


def or_defaults(given: tuple[Any, ...], defaults: tuple[Any, ...]) -> list[Any]:
    """Each option, or its default where it is `None`."""
    return [other if own is None else own for own, other in zip(given, defaults, strict=True)]


def episode_cap(problem: Problem, steps: int | None, name: str = "steps") -> int:
    """The most steps that a training episode may take."""
    require_one_agent(problem)
    if steps is None:
        return problem.horizon or DEFAULT_STEPS
    return min(as_count(name, steps), problem.horizon or steps)


def episode_sizes(problem: Problem, episodes: int, steps: int | None) -> tuple[int, int]:
    """The checked number of episodes, and their cap."""
    return as_count("episodes", episodes), episode_cap(problem, steps)


def _key_at(key: PRNGKeyArray, place: Any) -> PRNGKeyArray:
    return jax.random.fold_in(to_key(key_words(key)), place)


@filter_jit
def _start(method: Method, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
    if policy is None and method.is_recurrent():
        policy = RecurrentPolicy(problem, key=_key_at(key, _POLICY))
    elif policy is None:
        policy = default_policy(problem, key=_key_at(key, _POLICY), hidden=method.hidden)
    return method.start(problem, policy, _key_at(key, _START))


@filter_jit
def _train(
    method: Method,
    problem: Problem,
    state: State,
    key: PRNGKeyArray,
    begin: Any,
    completed: Any,
    count: int,
    evaluator: Evaluator | None,
    record: bool,
    progress: bool,
) -> tuple[Training, Status]:
    """`count` iterations from the one numbered `begin`. Its `evaluations` has a row for each."""
    first, static = eqx.partition(state, eqx.is_array)

    def for_the_user(policy: Any) -> Any:
        return BeliefPolicy(problem.filter, policy) if isinstance(problem, Filtered) else policy

    def shown(arrays: State) -> Any:
        return eqx.filter(for_the_user(eqx.combine(arrays, static).policy), eqx.is_array)

    def iteration(arrays: State, index: Array) -> tuple[State, Status, _Rows]:
        old = eqx.combine(arrays, static)
        new, score, status = method.step(problem, old, _key_at(key, _FIRST_STEP + index))
        status, tested = _checked(status, old, new, score), None
        if evaluator is not None:
            tested, broke = evaluator.if_due(problem, new.policy, _key_at(key, _TESTS), index + 1)
            status = status.unless_decided(broke, _BAD_TEST)
        if progress:
            show_progress("train", (index - begin) / count, (index - begin + 1) / count)
        row = History(*score, shown(arrays) if record else None)
        return eqx.filter(new, eqx.is_array), status, (row, tested)

    converges = overrides(method, Method, "is_done")
    if converges:
        last, completed, status, rows = _until_done(iteration, first, count, method.is_done, shown)
    else:
        last, completed, status, rows = _for_all(iteration, first, begin, completed, count)
    if progress:
        close_progress(completed)
    (history, evaluations), memory = rows, tuple(jax.tree.leaves(last.memory))
    policy, critic, _ = eqx.combine(last, static)
    policy, converged = for_the_user(policy), status.converged if converges else None
    if record:
        history = dataclasses.replace(history, policy=eqx.combine(history.policy, policy))
    ending = completed, status.failed, converged
    result = Training(policy, critic, history, *ending, evaluations, memory)
    return result, Status(status.code, status.details | {"iteration": completed})


def _for_all(iteration: _Iteration, first: State, begin: Array, done: Array, count: int) -> _Run:
    """Run every iteration, as a `scan` that can be differentiated."""

    def step(carry: tuple[State, Array], index: Array) -> tuple[Any, Any]:
        old, completed = carry
        new, status, row = iteration(old, index)
        # Under `vmap` a `cond` would copy the problem for every member, so a failed run idles.
        sound = (completed == index) & ~status.failed
        return (select(sound, new, old), completed + sound), (status, row)

    indices = jnp.arange(count, dtype=jnp.int32)
    (last, completed), (statuses, (rows, tests)) = lax.scan(step, (first, done), begin + indices)
    history = jax.tree.map(lambda leaf: leaf[jnp.clip(completed - begin, 0, indices)], rows)
    if tests is not None:
        tests = blanked_after(completed, tests)
    status = first_failure(statuses)
    status = status._replace(code=jnp.where(done < begin, _BAD_RESUME, status.code))
    return last, completed, status, (history, tests)


def _until_done(
    iteration: _Iteration,
    first: State,
    count: int,
    is_done: Callable[[State], Array],
    shown: Callable[[State], Any],
) -> _Run:
    """Run until the method is done, or for at most `count` iterations."""

    def step(carry: tuple[State, History], _: Status, number: Array) -> tuple[Any, Status]:
        new, status, (row, _) = iteration(carry[0], number - 1)
        kept = select(status.failed, carry[0], new)
        return (kept, row), status.unless_decided(is_done(new), CONVERGED)

    shapes = jax.eval_shape(iteration, first, jnp.int32(0))
    _, status, (row, _) = jax.tree.map(jnp.zeros_like, shapes)
    row = dataclasses.replace(row, policy=None if row.policy is None else shown(first))
    (last, _), status, (taken, history) = iterate(
        step,
        (first, row),
        Budget(max_iterations=count, trace=count),
        status=status.unless_decided(is_done(first), CONVERGED),
        row=lambda carry: carry[1],
    )
    return last, taken - (status.code >= FIRST_FAILURE), status, (history, None)


def _checked(status: Status | None, old: State, new: State, score: Score) -> Status:
    """The status of an iteration's episodes, if it ran any, or else what its update broke."""
    policy, critic = _broke(old.policy, new.policy), _broke(old.critic, new.critic)
    if status is None:
        valueless = (policy | critic) & ~jnp.isfinite(score.value)
        status = Status.start().unless_decided(valueless, _NO_VALUE)
    return status.unless_decided(policy, _BAD_POLICY).unless_decided(critic, _BAD_CRITIC)


def _broke(old: PyTree, new: PyTree) -> Bool[Array, ""]:
    """Whether a parameter is no longer finite. A logit that was minus infinity may stay so."""
    pairs = zip(*(jax.tree.leaves(split_parameters(tree)[0]) for tree in (old, new)), strict=True)
    return jnp.array([(~jnp.isfinite(b) & (a != b)).any() for a, b in pairs], bool).any()

"""The one compiled loop that runs every method, and what it returns."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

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
from ...core._pytrees import overrides, summary
from ...core._simulation import NEXT_FAILURE, failure_describer, first_failure
from .experience import Episodes, Score
from .policies import default_policy

# The cap on an episode's length while training, where the problem has no horizon.
DEFAULT_STEPS = 500
_NO_VALUE, _BAD_POLICY, _BAD_CRITIC = range(NEXT_FAILURE, NEXT_FAILURE + 3)


class Options(TypedDict, total=False):
    """The keywords that every training method takes.

    Attributes:
        record: Whether `history.policy` keeps the policy of every iteration.
        progress: Whether to show a progress bar.
        throw: Whether a failure raises a `RuntimeError` that names the iteration. If not, `failed`
            is set and the result holds the last sound policy, which suits a sweep under `vmap`.
    """

    record: bool
    progress: bool
    throw: bool


class History(eqx.Module):
    """One row for each iteration, from before its update. After a stop the last row repeats.

    Attributes:
        value: The mean discounted return of the iteration's episodes. In a search, that of its
            best candidate; in an exact method, the exact value. Where episodes run on between
            iterations, it is that of the latest to end, and the row is NaN until one has.
        standard_error: The standard error of `value`.
        length: The mean length of those episodes, where there are any.
        policy: With `record=True`, the policies, stacked along a first axis.
    """

    value: Float[Array, " iteration"]
    standard_error: Float[Array, " iteration"]
    length: Float[Array, " iteration"] | None
    policy: PyTree = None

    __repr__ = summary


class Training(eqx.Module):
    """A training run.

    Attributes:
        policy: The last policy, in the form that the first was given.
        critic: The last critic, if the method has one.
        history: How each iteration went.
        iterations: How many were completed.
        failed: With `throw=False`, whether the run would have raised an error.
        converged: From `hooke_jeeves`, whether the step shrank to `tol`. The other methods have no
            tolerance, and give `None`.
    """

    policy: Any
    critic: Any
    history: History
    iterations: Int[Array, ""]
    failed: Bool[Array, ""]
    converged: Bool[Array, ""] | None = None

    __repr__ = summary


class State(NamedTuple):
    """What a method carries from one iteration to the next."""

    policy: Any
    critic: Any = None
    memory: PyTree = None


# The next state, the old policy's score, and the status of any episodes.
Outcome = tuple[State, Score, Status | None]
# The last state, the iterations completed, how the run ended, and its history.
_Run = tuple[State, Array, Status, History]
_Iteration = Callable[[State, Array], tuple[State, Status, History]]


class Method(eqx.Module):
    """One way to improve a policy. Its fields are its settings."""

    # The hidden layers of the default policy, and whether a policy must have `log_prob`.
    hidden: ClassVar[tuple[int, ...]] = (64, 64)
    needs_log_prob: ClassVar[bool] = True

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
    if policy is not None:
        policy = trainable(policy, needs_log_prob=method.needs_log_prob)
    flags = bool(options.get("record")), bool(options.get("progress"))
    iterations = as_count("iterations", iterations)
    result, status = _train(method, problem, policy, key, iterations, *flags)
    if options.get("throw", True):
        status.raise_if_failed(functools.partial(_describe, failure_describer(problem)))
    return result


def _describe(describe_step: Callable[[Status], str], status: Status) -> str:
    iteration = status.details["iteration"]
    if status.code == OUT_OF_ITERATIONS:
        return (
            f"The step is {status.details['step']:g} after {iteration} iterations, still above "
            "tol. Raise max_iterations."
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


def episode_cap(problem: Problem, steps: int | None, name: str = "steps") -> int:
    """The most steps that a training episode may take."""
    require_one_agent(problem)
    if steps is None:
        return problem.horizon or DEFAULT_STEPS
    return min(as_count(name, steps), problem.horizon or steps)


def episode_sizes(problem: Problem, episodes: int, steps: int | None) -> tuple[int, int]:
    """The checked number of episodes, and their cap."""
    return as_count("episodes", episodes), episode_cap(problem, steps)


@filter_jit
def _train(
    method: Method,
    problem: Problem,
    policy: Any,
    key: PRNGKeyArray,
    iterations: int,
    record: bool,
    progress: bool,
) -> tuple[Training, Status]:
    keys = jax.random.split(to_key(key_words(key)), iterations + 2)
    if policy is None:
        policy = default_policy(problem, key=keys[0], hidden=method.hidden)
    first, static = eqx.partition(method.start(problem, policy, keys[1]), eqx.is_array)

    def iteration(arrays: State, index: Array) -> tuple[State, Status, History]:
        old = eqx.combine(arrays, static)
        new, score, status = method.step(problem, old, keys[2 + index])
        if progress:
            show_progress("train", index / iterations, (index + 1) / iterations)
        row = History(*score, arrays.policy if record else None)
        return eqx.filter(new, eqx.is_array), _checked(status, old, new, score), row

    converges = overrides(method, Method, "is_done")
    loop = functools.partial(_until_done, is_done=method.is_done) if converges else _for_all
    last, completed, status, history = loop(iteration, first, iterations)
    if progress:
        close_progress(completed)
    if record:
        history = dataclasses.replace(history, policy=eqx.combine(history.policy, static.policy))
    last = eqx.combine(last, static)
    converged = status.converged if converges else None
    result = Training(last.policy, last.critic, history, completed, status.failed, converged)
    return result, Status(status.code, status.details | {"iteration": completed})


def _for_all(iteration: _Iteration, first: State, count: int) -> _Run:
    """Run every iteration, as a `scan` that can be differentiated."""

    def step(carry: tuple[State, Array], index: Array) -> tuple[Any, Any]:
        old, completed = carry
        new, status, row = iteration(old, index)
        # Under `vmap` a `cond` would copy the problem for every member, so a failed run idles.
        sound = (completed == index) & ~status.failed
        return (select(sound, new, old), completed + sound), (status, row)

    indices = jnp.arange(count, dtype=jnp.int32)
    (last, completed), (statuses, rows) = lax.scan(step, (first, jnp.int32(0)), indices)
    history = jax.tree.map(lambda leaf: leaf[jnp.minimum(indices, completed)], rows)
    return last, completed, first_failure(statuses), history


def _until_done(
    iteration: _Iteration, first: State, count: int, is_done: Callable[[State], Array]
) -> _Run:
    """Run until the method is done, or for at most `count` iterations."""

    def step(carry: tuple[State, History], _: Status, number: Array) -> tuple[Any, Status]:
        new, status, row = iteration(carry[0], number - 1)
        kept = select(status.failed, carry[0], new)
        return (kept, row), status.unless_decided(is_done(new), CONVERGED)

    _, status, row = jax.tree.map(jnp.zeros_like, jax.eval_shape(iteration, first, jnp.int32(0)))
    row = dataclasses.replace(row, policy=None if row.policy is None else first.policy)
    (last, _), status, (taken, history) = iterate(
        step,
        (first, row),
        Budget(max_iterations=count, trace=count),
        status=status.unless_decided(is_done(first), CONVERGED),
        row=lambda carry: carry[1],
    )
    return last, taken - (status.code >= FIRST_FAILURE), status, history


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

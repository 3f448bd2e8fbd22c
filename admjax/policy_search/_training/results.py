"""What a training run takes and returns, whatever its method."""

from typing import Any, TypedDict

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PyTree

from ...core._pytrees import summary
from ...filters import Filter


class History(eqx.Module):
    """One row for each iteration, from before its update. After a failure the last row repeats.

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


class Evaluations(eqx.Module):
    """How the policy did on fresh episodes, from which it learned nothing. One row for each test.

    Attributes:
        iteration: How many iterations came before the test.
        value: The mean discounted return, as `rollout` gives it.
        standard_error: The standard error of `value`.
        length: The mean length of the episodes.
    """

    iteration: Int[Array, " test"]
    value: Float[Array, " test"]
    standard_error: Float[Array, " test"]
    length: Float[Array, " test"]

    __repr__ = summary


class Training(eqx.Module):
    """A training run. It holds all that `resume=` needs, also once it has been saved and loaded.

    Attributes:
        policy: The last policy, in the form that the first was given. With `filter=`, a
            `BeliefPolicy` around it.
        critic: The last critic, if the method has one.
        history: How each iteration went.
        iterations: How many were completed.
        failed: With `throw=False`, whether the run would have raised an error.
        converged: From `hooke_jeeves`, whether the step shrank to `tol`. The other methods have no
            tolerance, and give `None`.
        evaluations: The tests that `evaluate_every` asked for, or else `None`.
    """

    policy: Any
    critic: Any
    history: History
    iterations: Int[Array, ""]
    failed: Bool[Array, ""]
    converged: Bool[Array, ""] | None = None
    evaluations: Evaluations = None  # pyright: ignore[reportAssignmentType]
    # The arrays of the method's memory. Without their structure, no private type is ever saved.
    _memory: tuple[Array, ...] | None = None

    __repr__ = summary


class Options(TypedDict, total=False):
    """The keywords that the training methods share.

    Attributes:
        filter: Train on this filter's beliefs, in place of the observations. See `BeliefPolicy`.
            The exact methods, `tree_search_actor_critic` and those of `imitation` do not take it.
        evaluate_every: Test the policy on fresh episodes after every so many iterations.
            `hooke_jeeves` takes neither this option, nor `pause_after`, nor `resume`.
        evaluation_episodes: How many episodes a test has; by default 100.
        evaluation_steps: The cap on their length; by default the horizon, or 500.
        pause_after: Return once this many of the `iterations` are done.
        resume: A run to go on with, until it has `iterations` in all. If the other arguments are
            those that began it, the result is exactly that of a run with no pause.
        record: Whether `history.policy` keeps the policy of every iteration.
        progress: Whether to show a progress bar.
        throw: Whether a failure raises a `RuntimeError` that names the iteration. If not, `failed`
            is set and the result holds the last sound policy, which suits a sweep under `vmap`.
    """

    filter: Filter | None
    evaluate_every: int | None
    evaluation_episodes: int
    evaluation_steps: int | None
    pause_after: int | None
    resume: Training | None
    record: bool
    progress: bool
    throw: bool

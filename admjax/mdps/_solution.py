"""What the solvers return."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from ..core._pytrees import MaybeNone, summary


class Trace(eqx.Module):
    """One row for each iteration. Under `jit` or `vmap` the last row repeats up to the cap.

    Attributes:
        U: The iterate: the values after a sweep or, in policy iteration, those of `policy`.
        policy: The actions that gave it.
        residual: The largest change that a sweep made.
    """

    U: Float[Array, "iteration s"]
    policy: Int[Array, "iteration s"]
    residual: Float[Array, " iteration"]


class Solution(eqx.Module):
    """The values of an optimal policy, or of one that was evaluated.

    Attributes:
        U: The value of each state; with a horizon, when all steps are left. At `gamma=1`, a dead
            end is worth minus infinity.
        Q: The value of each action; minus infinity where it is not available or may lead to a
            dead end.
        policy: `actions[s]` or `probabilities[s, a]`; with a horizon, a `TimedPolicy`.
        value: The value at the start distribution.
        error_bound: A true bound on the error in `U`, `Q` and `value`, rounding included.
            An entry of `Q` far larger than any value has its own rounding on top. Infinite
            where no bound is known.
        residual: The most that one more sweep would change a value.
        iterations: Sweeps or, in the policy iteration methods, rounds of improvement.
        converged: Whether the tolerance was met.
        trace: Every iterate, if `trace=True` was passed.
    """

    U: Float[Array, " s"]
    Q: Float[Array, "s a"]
    # A model may hold a horizon, so no signature can tell which of its forms this has.
    policy: Any
    value: Float[Array, ""]
    error_bound: Float[Array, ""]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    trace: Trace | MaybeNone

    __repr__ = summary


class AverageSolution(Solution):
    """The long-run reward per step.

    `value` is the gain too, and `error_bound` bounds its error. `U` is the bias: the total
    advantage of starting in each state over the first terminal state or, if there is none, over
    state 0. `Q` is the same for each action. `residual` is how much the last sweep's changes
    differed among states of equal gain.

    Attributes:
        gain: The gain from the start distribution.
        gains: The gain from each state. They differ only if some states cannot reach others.
    """

    gain: Float[Array, ""]
    gains: Float[Array, " s"]

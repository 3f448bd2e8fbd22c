"""What the solvers return."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from ...core._pytrees import summary
from .belief_policies import AlphaVectorPolicy, Given, LookaheadPolicy, best_value


class History(eqx.Module):
    """The bounds on the optimum after each round of an anytime solver.

    Attributes:
        seconds: The time since the call began.
        lower: What the best policy so far is sure to earn.
        upper: What no policy can exceed.
    """

    seconds: Float[Array, " round"]
    lower: Float[Array, " round"]
    upper: Float[Array, " round"]

    __repr__ = summary


class Solution(eqx.Module):
    """A policy, and how far from optimal it is: the optimum is in `[value, value + error_bound]`.

    Attributes:
        value: A lower bound on the optimal value at the start belief.
        error_bound: A true bound on what `value` lacks, rounding included.
        policy: An agent that `rollout` can run: an `AlphaVectorPolicy`, a plan or a controller.
        alphas: Alpha vectors. The best at any belief is a lower bound on the optimum there.
        actions: The first action of each vector.
        iterations: Backups or, in the anytime solver, rounds.
        converged: Whether the tolerance was met.
        history: The bounds over time, from the anytime solver.
    """

    value: Float[Array, ""]
    error_bound: Float[Array, ""]
    policy: Any  # Its kind follows from the solver and from the model's horizon.
    alphas: Float[Array, "n s"]
    actions: Int[Array, " n"]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    history: History | None = None

    __repr__ = summary

    def utility(self, belief: Given) -> Float[Array, "*batch"]:
        """The value of the best vector at each belief."""
        return best_value(self.alphas, belief)


class Bound(eqx.Module):
    """Alpha vectors that bound the optimal value from one side, at every belief.

    Attributes:
        value: The bound at the start belief.
        policy: The agent that takes the action of the best vector.
        residual: The most that the last sweep changed a value.
        iterations: The number of sweeps.
        converged: Whether the sweeps had settled.
    """

    value: Float[Array, ""]
    policy: AlphaVectorPolicy
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary

    @property
    def alphas(self) -> Float[Array, "n s"]:
        """The vectors."""
        return self.policy.alphas

    @property
    def actions(self) -> Int[Array, " n"]:
        """The first action of each vector."""
        return self.policy.actions

    def utility(self, belief: Given) -> Float[Array, "*batch"]:
        """The value of the best vector at each belief."""
        return best_value(self.alphas, belief)


class InterpolatedBound(eqx.Module):
    """Upper bounds at some beliefs, which bound the optimal value between them too.

    Attributes:
        value: The bound at the start belief.
        policy: The agent that looks one step ahead on the bound.
        beliefs: Where the bound is stored.
        values: The bound there.
        residual: The most that the last sweep changed a value.
        iterations: The number of sweeps.
        converged: Whether the sweeps had settled.
    """

    value: Float[Array, ""]
    policy: LookaheadPolicy
    beliefs: Float[Array, "n s"]
    values: Float[Array, " n"]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary

    def utility(self, belief: Given) -> Float[Array, "*batch"]:
        """The bound at each belief."""
        return self.policy.U.utility(belief)

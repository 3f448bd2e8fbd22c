"""What the game solvers return."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ...core._iteration import CONVERGED, FIRST_FAILURE, Status
from ...core._pytrees import summary

# A search for an equilibrium gives up: it has lost its path, or gets no closer.
STALLED = FIRST_FAILURE


def search_status(reached: ArrayLike, iterations: ArrayLike) -> Status:
    """How a search for an equilibrium ended. Every such status counts its steps as `iterations`."""
    code = jnp.where(reached, CONVERGED, STALLED).astype(jnp.int32)
    return Status(code, {"iterations": iterations})  # pyright: ignore[reportArgumentType]


class Solution(eqx.Module):
    """A joint policy, what it earns, and how far it is from an equilibrium.

    Attributes:
        policy: One entry per player, as `rollout` takes them. In a simple game, probabilities.
        value: Each player's expected reward.
        regret: The most that any player gains by switching alone; 0 at an equilibrium.
        iterations: The pivots, Newton steps, sweeps or rounds that the solver made, if any.
        converged: Whether the answer is what was asked for, within the tolerance.
    """

    policy: tuple[Any, ...]
    value: Float[Array, " player"]
    regret: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


class TabularSolution(Solution):
    """The solution of a simple or a Markov game. In a simple game nothing has a state axis.

    `policy` holds `probabilities[s, a]` or, with a horizon, a `TimedPolicy` for each player.
    `regret` is the exploitability: the largest gain of any player from any state.

    Attributes:
        U: Each player's value of each state.
        Q: For each player, the value of each action against the others, if it plays its best
            afterwards.
        trace: The solution after each round, along a first axis, if `trace=True` was passed.
    """

    U: Float[Array, " player *s"]
    Q: tuple[Float[Array, "*s a"], ...]
    trace: "TabularSolution | None"

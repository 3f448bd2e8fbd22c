"""What an adversarial search finds."""

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..core._pytrees import summary


class Scenario(eqx.Module):
    """One episode, in which chance took the adversary's side.

    Attributes:
        found: Whether there is one. If not, `value` and `log_prob` are minus infinity.
        value: The objective that it attains.
        log_prob: That of its first state, outcomes and actions. For declared noise, it is
            `-sum(z**2) / 2` over the standard normal numbers behind the steps taken.
        length: The number of steps.
        states: The first state and each one reached. The last repeats after the end.
        actions: The actions taken; 0 after the end.
        rewards: The reward or metric of each step; 0 after the end.
        U: For a finite problem, the best objective from each first state, leaving out the chance
            of starting there.
    """

    found: Bool[Array, ""]
    value: Float[Array, ""]
    log_prob: Float[Array, ""]
    length: Int[Array, ""]
    states: PyTree
    actions: Array
    rewards: Float[Array, " step"]
    U: Float[Array, " s"] | None

    __repr__ = summary


class Objective(eqx.Module):
    """`sign * return + weight * log_prob`, or with no sign that of the first failure."""

    weight: Float[Array, ""]
    sign: int | None = eqx.field(static=True)

    @property
    def seeks_failure(self) -> bool:
        return self.sign is None

"""What the methods that fit demonstrations return."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, PyTree

from ..core._pytrees import summary


class History(eqx.Module):
    """One row for each iteration, from before its update. A method fills what it measures.

    Attributes:
        log_likelihood: Of the demonstrations: a mean over steps in cloning, and a discounted sum
            over an episode in maximum-entropy learning.
        margin: The distance from the expert's feature counts to the best mixture's.
    """

    log_likelihood: Float[Array, " iteration"] | None = None
    margin: Float[Array, " iteration"] | None = None

    __repr__ = summary


class Imitation(eqx.Module):
    """A policy fitted to demonstrations and, from inverse learning, the reward behind it.

    Attributes:
        policy: The policy.
        history: How each iteration went.
        reward: The weights of the features, or the fitted module.
        R: The reward that it gives each state and action.
        parameters: The fitted parameters of the model, if it has any.
        converged: From `maximum_margin_irl`, whether `tol` was met. The other methods have no
            tolerance, and give `None`.
    """

    policy: Any
    history: History
    reward: Any = None
    R: Float[Array, "s a"] | None = None
    parameters: PyTree = None
    converged: Bool[Array, ""] | None = None

    __repr__ = summary

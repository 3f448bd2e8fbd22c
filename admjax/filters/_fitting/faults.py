"""Why a pass over the steps may fail, and where."""

import enum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.ties import first_true
from ...core._iteration import FIRST_FAILURE, Status
from .sequences import Layout


class Fault(enum.IntEnum):
    """The codes of a status whose one detail is a `place`: a step, or an entry of a reading."""

    COLLAPSED = FIRST_FAILURE
    UNDERFLOW = enum.auto()
    NOT_FINITE = enum.auto()
    IMPOSSIBLE = enum.auto()


def no_fault() -> Status:
    return Status.start(place=jnp.int32(0))


def first_fault(log_likelihoods: Float[Array, " step"], *, exact: bool) -> Status:
    """The first step with no finite log-likelihood. Minus infinity is `exact`, or an overflow."""
    at = first_true(~jnp.isfinite(log_likelihoods))
    found = log_likelihoods[at]
    status = no_fault().unless_decided(exact & (found == -jnp.inf), Fault.IMPOSSIBLE, place=at)
    return status.unless_decided(~jnp.isfinite(found), Fault.NOT_FINITE, place=at)


def describe_fault(layout: Layout, model: str, status: Any) -> str:
    """The message of an error. `model` is what the user calls theirs."""
    at = status.details["place"]
    if status.code == Fault.COLLAPSED:
        return (
            f"observation_cov collapses at entry {at} of the readings: the model can predict that "
            "entry exactly, so the likelihood has no maximum. Drop an entry that is constant or "
            "repeats others, give more data, or hold observation_cov fixed."
        )
    if status.code == Fault.IMPOSSIBLE:
        ending = (
            " Or check lengths and terminated: a state is terminal only at the last step of a "
            "sequence that terminated, and there it must be."
        )
        return (
            f"Under the {model}, {layout.place(at)} is impossible: given what came before, it has "
            "probability 0. Make the zeros in T, O or start that rule it out positive."
            + ending
            * layout.has_endings
        )
    return (
        f"The log-likelihood is not finite at {layout.place(at)}. Look for a {model} that is not "
        "valid, or dynamics so unstable that the state overflows."
    )

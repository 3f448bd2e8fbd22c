"""Where each log stops, and what that says about its states."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..._numerics.arrays import array_module, is_traced
from ...core._errors import raise_if
from ...models import DiscretePOMDP, LinearGaussianPOMDP
from ...models._checks import as_array, as_flags, refuse

Model = DiscretePOMDP | LinearGaussianPOMDP

# What a log says of a state: nothing, that it is not terminal, or that it is.
ENDINGS = UNKNOWN, GOES_ON, ENDED = range(3)


def allowed_states(terminal: Bool[Array, " s"]) -> Bool[Array, "ending s"]:
    """The states that agree with each of `ENDINGS`."""
    return jnp.stack([jnp.ones_like(terminal), ~terminal, terminal])


def read_lengths(lengths: Any, moves: Int[np.ndarray, " sequence"], many: bool) -> Any:
    """How many of each sequence's `moves` were really made."""
    given, shape = as_array("lengths", lengths), moves.shape if many else ()
    if given.dtype.kind not in "iu" or given.shape not in (shape, ()):
        raise ValueError(
            f"lengths must hold an integer for each sequence, in the shape {shape}, not "
            f"{given.dtype} of shape {given.shape}."
        )
    given = array_module(given).broadcast_to(given, moves.shape).astype(np.int32)
    forbid(
        (given < 0) | (given > moves),
        lambda at: f"The length of {_name(at, many)} must be from 0 to its {moves[at]} actions.",
    )
    return given


def read_endings(
    model: Model, terminated: Any, moves: Int[Any, " sequence"], many: bool, may_be_padded: bool
) -> Int[Any, " sequence"]:
    """What is known of each sequence's last state."""
    terminal = model.terminal if isinstance(model, DiscretePOMDP) else False
    can_end, horizon = array_module(terminal).asarray(terminal).any(), model.horizon or np.inf
    recorded = "lengths=logs.lengths" if many else "lengths=logs.lengths[i]"
    if terminated is None:
        forbid(
            can_end[None],
            lambda _: (
                "The model has terminal states, so it needs terminated=: for each sequence, "
                "whether its last step ended the episode. For the arrays that rollout records, "
                f"pass {recorded} and {recorded.replace('lengths', 'terminated')}."
            ),
        )
        terminated = False
    flags = as_array("terminated", terminated)
    flags = as_flags("terminated", flags, moves.shape if many and flags.ndim else ())
    xp = array_module(flags, moves, can_end)
    flags = xp.broadcast_to(flags, moves.shape)
    forbid(
        (may_be_padded & ((flags & can_end) | (moves > horizon))).any()[None],
        lambda _: (
            "An episode ended, at a terminal state or the horizon, so its steps may be followed "
            "by padding. Say how many actions each sequence really has, with lengths=. For the "
            f"arrays that rollout records, pass {recorded}."
        ),
    )
    # The horizon ends an episode in any state.
    timed_out = flags & (moves == horizon)
    forbid(
        flags & ~timed_out & ~can_end,
        lambda at: (
            f"By terminated=, {_name(at, many)} ended, but the model has no terminal state and no "
            "horizon at that step. Give it one, or leave out terminated= to ignore the endings."
        ),
    )
    return xp.where(timed_out, UNKNOWN, xp.where(flags, ENDED, GOES_ON))


def forbid(faults: Bool[Any, " n"], describe: Callable[[Any], str]) -> None:
    """Raise `describe(index)` for the first fault, even if they are traced."""
    if is_traced(faults):
        raise_if(faults.any(), describe, faults.argmax())
    else:
        refuse(faults, describe)


def _name(sequence: Any, many: bool) -> str:
    return f"sequence {sequence}" if many else "the sequence"

"""Checks on tables that have an axis for each player."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._numerics.arrays import is_traced, to_device
from .._checks import validation
from .._labels.labels import Axes, place


def player_axes(kind: str, labels: Iterable[Sequence[Hashable]]) -> Axes:
    """An axis for each player's actions or observations."""
    return [(f"player {player}'s {kind}", each) for player, each in enumerate(labels)]


def sizes(factors: Mapping[str, Any], O: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The numbers of states, actions and observations, once `T` and `O` agree on them."""
    players = O.ndim // 2
    if O.ndim % 2 == 0 or not players or not O.size:
        raise ValueError(
            "O must have an action axis for each player, then the next state, then an observation "
            f"axis for each player, and none empty. Its shape is {O.shape}."
        )
    n_actions, n_states, n_observations = (
        O.shape[:players],
        O.shape[players],
        O.shape[players + 1 :],
    )
    whole = (n_states, *n_actions, n_states)
    if "T" in factors and factors["T"].shape != whole:
        raise ValueError(
            f"T must have shape [state, *actions, next state], which for O of shape {O.shape} is "
            f"{whole}, not {factors['T'].shape}."
        )
    for name, factor in factors.items():
        if (factor.ndim, *factor.shape[:1]) != (len(whole), n_states) or any(
            size not in (1, count)
            for size, count in zip(factor.shape[1:-1], n_actions, strict=True)
        ):
            raise ValueError(
                f"{name} must have shape {whole[:-1]} and then an axis for its values, not "
                f"{factor.shape}. An action axis may also have length 1."
            )
    counts = [factor.shape[-1] for factor in factors.values()]
    if not counts or math.prod(counts) != n_states:
        raise ValueError(
            f"The variables of T have {counts} values, which do not make {n_states} states."
        )
    return n_states, n_actions, n_observations


def distributions(name: str, table: Any, given: Axes, drawn: Axes, dtype: Any) -> Array:
    """`table` on the device, checked to be a distribution over `drawn` at each of `given`."""
    namer = functools.partial(place, given + drawn)
    table = validation.checked_probabilities(name, table, namer)
    rows = table.shape[: len(given)]
    scales = validation.row_scales(
        name, validation.row_sums(table.reshape(*rows, -1)), dtype, namer
    )
    if is_traced(scales) or np.any(scales != 1):
        table = table / scales.reshape(*rows, *[1] * len(drawn))
    return to_device(table, dtype)


def checked_rewards(R: Any, axes: Axes, dtype: Any) -> Any:
    """Refuse rewards of the wrong shape, and those that are not finite."""
    if R.shape != (shape := tuple(len(labels) for _, labels in axes)):
        names = ", ".join(name for name, _ in axes)
        raise ValueError(f"R must have shape [{names}], which is {shape}, not {R.shape}.")
    validation.refuse(
        ~(abs(R) <= jnp.finfo(dtype).max),
        lambda *at: (
            f"The reward at {place(axes, *at)} is {R[at]:g}, which is not finite in "
            f"{np.dtype(dtype)}."
        ),
    )
    return validation.refuse_rounded_rewards(R, dtype)

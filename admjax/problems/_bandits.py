"""Bandits, as MDPs with one state."""

import numpy as np

from .._numerics.arrays import array_module
from ..models import SparseMDP
from ..models._checks import Table, as_array, refuse
from ._build import Number, as_numbers


def bernoulli_bandit(theta: Table, gamma: Number = 1.0) -> SparseMDP:
    """Arms that each pay 1 with their own probability, and otherwise 0 (book, section 15.1).

    There is one state, and no end. The result's `R[0]` is `theta`.

    Args:
        theta: Each arm's chance of paying.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.bernoulli_bandit([0.25, 0.5]).R.tolist()
        [[0.25, 0.5]]
    """
    shape = as_array("theta", theta).shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(f"theta must hold one probability for each arm, not shape {shape}.")
    chances, gamma = as_numbers({"theta": shape}, theta=theta, gamma=gamma)
    refuse(
        (chances < 0) | (chances > 1),
        lambda arm: f"theta must be in [0, 1], but it is {chances[arm]:g} for arm {arm}.",
    )
    probs = array_module(chances).stack([1 - chances, chances], -1)[None]
    rewards = np.broadcast_to(np.arange(2, dtype=chances.dtype), probs.shape)
    return SparseMDP(np.zeros(probs.shape, np.int32), probs, rewards, gamma)


def headline_bandit(gamma: Number = 1.0) -> SparseMDP:
    """Choose among three headlines, which readers click 35%, 50% and 55% of the time."""
    (discount,) = as_numbers(gamma=gamma)
    return bernoulli_bandit(np.array([0.35, 0.5, 0.55], discount.dtype), discount)

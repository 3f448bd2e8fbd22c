"""A linear guess in the units of the data.

From variances that dwarf the readings, the first iterations wipe out the dynamics, and the climb
then crawls along a plateau. From variances that the readings dwarf, it can barely move at all.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from ..._numerics.arrays import array_module
from .linear_passes import COVARIANCES, Matrices
from .sequences import Steps

# A guess whose deviations are all within this factor of the data's is left as it is.
_NEAR = 10


def in_data_units(guess: Matrices, free: Matrices, steps: Steps) -> Matrices:
    """The guess, with its free entries rescaled so that each noise could explain the readings."""
    xp = array_module(guess, steps)
    guess = {name: xp.asarray(part, float) for name, part in guess.items()}
    noise, errors, start = (xp.sqrt(abs(xp.diag(guess[name]))) for name in COVARIANCES)
    own, changes = xp.where(noise > 0, noise, start), _changes(steps)
    by_state = _state_factors(guess, free, own, changes)
    by_reading = _ratio(changes, xp.sqrt((guess["Os"] ** 2 * own[None] ** 2).sum(1)))
    sizes = by_state * own
    factors = {
        "Ts": xp.outer(by_state, 1 / by_state),
        "Ta": 0,
        "Os": xp.outer(by_reading, 1 / by_state),
        "start_mean": by_state,
    }
    deviations = by_state, _ratio(changes, errors), _ratio(sizes, start)
    factors |= {name: xp.outer(x, x) for name, x in zip(COVARIANCES, deviations, strict=True)}
    new = {name: xp.where(free[name], x * factors[name], x) for name, x in guess.items()}

    spreads = [xp.sqrt(_ratio(xp.diag(new[name]), xp.diag(guess[name]))) for name in COVARIANCES]
    ratios = xp.concatenate([*spreads, _ratio(abs(new["Os"]), abs(guess["Os"])).ravel()])
    pushes = abs(guess["Ta"] - new["Ta"]) @ abs(steps.action).max(0)
    is_far = (abs(xp.log(ratios)) > np.log(_NEAR)).any() | (_ratio(pushes, sizes) > _NEAR).any()
    return {name: xp.where(is_far, new[name], part) for name, part in guess.items()}


def _changes(steps: Steps) -> Float[Any, " k"]:
    """How much each entry moves from one reading to the next, or else strays from its mean."""
    xp, readings = array_module(steps), steps.observation

    def mean(values: Any) -> Any:
        return xp.nansum(values, 0) / xp.maximum((values == values).sum(0), 1)

    moves = xp.where(steps.first[1:, None], np.nan, xp.diff(readings, axis=0))
    near, wide = mean(moves**2) / 2, mean((readings - mean(readings)[None]) ** 2)
    return xp.sqrt(xp.where(near > 0, near, wide))


def _state_factors(
    guess: Matrices, free: Matrices, own: Float[Any, " n"], changes: Float[Any, " k"]
) -> Float[Any, " n"]:
    """What to multiply each state's unit by, where its deviation in the guess is `own`.

    A fixed noise sets that unit, or else a fixed sensor does. Any other state follows those that
    the dynamics link it to.
    """
    xp = array_module(guess, changes)
    reads = ~free["Os"] & (guess["Os"] != 0) & (changes > 0)[:, None]
    sizes = xp.where(reads, _ratio(changes[:, None], abs(guess["Os"])), np.inf).min(0)
    is_held = ~np.diag(free["noise_cov"]) & (xp.diag(guess["noise_cov"]) > 0)
    is_read = reads.any(0) & ~is_held & (own > 0)
    logs, is_set = xp.log(_ratio(xp.where(is_read, sizes, 0), own)), is_read | is_held
    sources = _linked(guess["Ts"] != 0) & is_set[None]
    followed = xp.where(sources, logs[None], 0).sum(1) / xp.maximum(sources.sum(1), 1)
    return xp.exp(xp.where(is_set | (own == 0), logs, followed))


def _linked(edges: Bool[Any, "n n"]) -> Bool[Any, "n n"]:
    """Which pairs a path joins, in either direction."""
    links = edges | edges.T | np.eye(len(edges), dtype=bool)
    for _ in range(len(edges).bit_length()):
        links = links @ links
    return links


def _ratio(above: Any, below: Any) -> Any:
    """`above / below`, or 1 where either is 0."""
    xp, known = array_module(above, below), (above > 0) & (below > 0)
    return xp.where(known, above, 1) / xp.where(known, below, 1)

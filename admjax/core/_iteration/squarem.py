"""Expectation-maximisation sped up by Varadhan and Roland's SQUAREM, in NumPy or on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..._numerics.arrays import array_module, is_traced
from ..._numerics.control import select

# Once an iteration gains less than `_SLOW` a record, the last of every `_CYCLE` extrapolates.
_SLOW, _CYCLE, _LONGEST_STEP = 1e-4, 3, 1e6
_FLAT_CYCLES = 3
# The most that an iteration multiplies a number by, once it has settled.
_GROWTH = 1.01
# By default, the cycles end on a gain in the whole log likelihood of at most this much.
_NEGLIGIBLE = 1e-3


class Point(NamedTuple):
    """Parameters, and what one iteration learns about them.

    Attributes:
        following: The parameters that the iteration gives.
        objective: What is maximised, for each record. A leap that makes it NaN is refused.
        growing: Whether a parameter is still multiplying, and may be too small as yet to gain.
        weights: What a unit of each parameter counts for in the length of a step; by default 1.
        notes: Whatever else the caller keeps.
    """

    parameters: PyTree
    following: PyTree
    objective: Any
    log_likelihood: Any
    growing: Any
    weights: PyTree = None
    notes: PyTree = None


class Squarem(NamedTuple):
    """What the method carries.

    Attributes:
        earlier: The parameters before `point`.
        cycle_objective: The objective when the cycle began.
        longest: The longest extrapolation to try.
        phase: The next iteration's place in its cycle, from 1; 0 until progress is slow.
        flat_cycles: How many cycles in a row have gained less than the tolerance.
    """

    point: Point
    earlier: PyTree
    cycle_objective: Any
    longest: Any
    phase: Any
    flat_cycles: Any

    @classmethod
    def start(cls, first: Point) -> "Squarem":
        longest, zero = np.array(_LONGEST_STEP, first.objective.dtype), np.int32(0)
        return cls(first, first.parameters, first.objective, longest, zero, zero)

    def step(
        self, em_step: Callable[[Any], Point], repair: Callable[[Any, Point], Any], tol: Any
    ) -> tuple["Squarem", Any]:
        """One iteration, which may start from a leap, and whether it has converged.

        `repair(ahead, last)` makes valid parameters of those extrapolated past the last point.
        """
        last, leaps = self.point, self.phase == _CYCLE
        xp = array_module(last.objective)
        ahead, length = _extrapolated(self.earlier, last, self.longest)
        new = em_step(_chosen(leaps, repair(ahead, last), last.following))
        noise = 4 * np.finfo(self.longest.dtype).eps * abs(last.objective)
        refused = leaps & ~(new.objective >= last.objective - noise)
        new = _chosen(refused, last, new)
        longest = xp.where(refused, length / 4, xp.where(leaps, 4 * self.longest, self.longest))

        # A small gain may only mean slow progress, so it is judged over whole cycles.
        flat = (abs(new.objective - self.cycle_objective) < tol + noise) & ~new.growing
        counted = leaps & (~refused | (length < _CYCLE))
        cycles = xp.where(leaps & ~flat, 0, self.flat_cycles + counted).astype(np.int32)
        slow = abs(new.objective - last.objective) < xp.maximum(tol, _SLOW)
        phase = xp.where(self.phase > 0, self.phase % _CYCLE + 1, slow).astype(np.int32)
        fixed = xp.stack([(a == b).all() for a, b in _pairs(new.parameters, new.following)]).all()
        objective = xp.where(phase <= 1, new.objective, self.cycle_objective)
        longest = longest.clip(1, _LONGEST_STEP)
        state = Squarem(new, last.parameters, objective, longest, phase, cycles)
        return state, ((cycles >= _FLAT_CYCLES) | fixed) & (tol > 0)


def default_gain(records: int) -> float:
    """The default tolerance: a gain for each record."""
    return _NEGLIGIBLE / max(records, 10_000)


def is_growing(old: PyTree, new: PyTree) -> Any:
    """Whether an iteration has multiplied any of these positive numbers by much."""
    grown = [(b > _GROWTH * a + np.finfo(a.dtype).tiny ** 0.5).any() for a, b in _pairs(old, new)]
    return array_module(grown).stack(grown).any()


def _extrapolated(first: PyTree, last: Point, longest: Any) -> tuple[PyTree, Any]:
    """Where three iterates in a row are heading, and the step's length, from 1 to `longest`.

    A length of 1 gives the third.
    """
    xp, second, third = array_module(last.objective), last.parameters, last.following

    def norm(tree: PyTree) -> Any:
        tree = tree if last.weights is None else jax.tree.map(xp.multiply, tree, last.weights)
        return xp.sqrt(sum((part**2).sum() for part in jax.tree.leaves(tree)))

    steps = jax.tree.map(xp.subtract, second, first)
    bends = jax.tree.map(lambda c, b, step: c - b - step, third, second, steps)
    step, bend = norm(steps), norm(bends)
    length = xp.maximum(step / xp.maximum(bend, step / longest + (step == 0)), 1)
    ahead = jax.tree.map(lambda a, r, v: a + 2 * length * r + length**2 * v, first, steps, bends)
    return ahead, length


def _pairs(*trees: PyTree) -> Any:
    return zip(*map(jax.tree.leaves, trees), strict=True)


def _chosen(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if is_traced(condition):
        return select(condition, chosen, otherwise)
    return chosen if condition else otherwise

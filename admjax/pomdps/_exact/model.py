"""A POMDP as the exact solvers see it: its units, its rounding and its tolerance."""

from typing import Any

import numpy as np

from ..._numerics.arrays import is_traced, to_device, unit_roundoff
from ...models import DiscretePOMDP
from ...models._host import HostTables
from .._checks import check_model
from .._policies.solution import Solution
from .envelope import Vectors

# The default tolerance as a share of the values, and the most that rounding may widen it to.
_RELATIVE_TOLERANCE, _WIDEST_TOLERANCE = 1e-8, 1e-4
# States get units of their own once the rewards that they can reach differ by this factor.
_UNIT_STEP = 64


class ScaledModel:
    """A concrete POMDP's tables, with a SciPy matrix for each action.

    Attributes:
        units: What each state's rewards and values are counted in, so that one tolerance suits
            all. With a `tol`, which is absolute, they are 1.
        rates: The least and the most by which one step discounts.
        useful_actions: Those that an optimal plan may take.
    """

    def __init__(self, pomdp: DiscretePOMDP, horizon: int | None, tol: float | None) -> None:
        discounted = horizon is None
        if is_traced(pomdp):
            raise ValueError(
                "This solver runs on the host, so call it outside jit, vmap and grad. For a "
                "derivative, pass its plan or controller to policy_evaluation."
            )
        check_model(pomdp, discounted=discounted)
        tables = HostTables(pomdp, rows="stored")
        self.gamma, self.dtype, self.O = tables.gamma, tables.dtype, tables.O
        stacked, rewards, n_states = tables.transitions, tables.R[0], tables.n_states
        rows, reached = stacked.nonzero()
        moves, units = (rows % n_states, reached), np.ones(n_states)
        if not tol:
            # The penalty of an action that no plan takes must not set a state's unit.
            span = 2 * horizon if horizon else 1 / (1 - self.gamma)
            units = _units(rewards[:, _useful_actions(rewards, *moves, span)], *moves)
        stacked.data *= units[reached] / units[moves[0]]
        self.T, self.start = tables.sparse_T, tables.start * units
        self.R, self.units = rewards / units[:, None], units
        # Stored rows miss 1 by their rounding, so a step discounts by one of a range of rates.
        masses = np.array([T @ O.sum(1) for T, O in zip(self.T, self.O, strict=True)])
        self.rates = self.gamma * np.array([masses.min(), masses.max()])
        self._terms = np.diff(stacked.indptr).max() + self.O.shape[2] + n_states + 4
        if discounted and self.rates[1] >= 1:
            raise ValueError(f"gamma is too close to 1 for {self.dtype}. Solve with horizon=.")
        span = 2 * horizon if horizon else 1 / (1 - self.rates[1])
        self.useful_actions = _useful_actions(self.R, *moves, span)
        paid = abs(self.R[:, self.useful_actions])
        self._largest, self._least = paid.max(), paid[paid > 0].min(initial=paid.max())

    def rounding(self, alphas: Vectors) -> float:
        """The most that rounding changes in a backup that takes or gives such vectors."""
        return self._terms * unit_roundoff(np.float64) * (abs(alphas).max() + self._largest)

    def size(self, alphas: Vectors) -> float:
        """The size of the values, without huge ones that some states or actions avoid."""
        corners = np.maximum(abs(alphas.max(0)), self._least)
        return min(abs(alphas).max(), 10 * corners[corners <= _UNIT_STEP * corners.min()].max())

    def tolerance(self, tol: float | None, alphas: Vectors) -> float:
        """The gap to reach: `tol` less the error of storing, or else a share of the values."""
        if tol is not None:
            return tol - self._storing(alphas).max()
        relative = max(_RELATIVE_TOLERANCE, 12 * unit_roundoff(self.dtype))
        floor = 64 * self.rounding(alphas) / (1 - self.rates[1])
        return max(relative * self.size(alphas), min(floor, self.widest(alphas)))

    def widest(self, alphas: Vectors) -> float:
        """A wider gap is not close, whatever rounding is to blame."""
        return _WIDEST_TOLERANCE * max(self.size(alphas), self._least)

    def solution(
        self, alphas: Vectors, gap: float, goal: float, actions: Any, policy: Any, iterations: int
    ) -> Solution:
        """The result for vectors that are at most `gap` below the optimum, and never above."""
        if not abs(alphas * self.units).max() < np.finfo(self.dtype).max / 2:
            raise RuntimeError(
                f"The values are too large for {self.dtype}. Scale the rewards down."
            )
        storing = self._storing(alphas)
        stored = alphas - storing / 2
        return Solution(
            to_device((stored @ self.start).max(), self.dtype),
            to_device(((gap + storing) * self.units).max(), self.dtype),
            policy,
            to_device(stored * self.units, self.dtype),
            to_device(actions, np.int32),
            to_device(iterations, np.int32),
            to_device(gap <= goal, bool),
        )

    def _storing(self, alphas: Vectors) -> Vectors:
        """What the model's own type adds to the error of each entry."""
        return 4 * unit_roundoff(self.dtype) * abs(alphas)


def _units(R: Vectors, states: np.ndarray, reached: np.ndarray) -> np.ndarray:
    """For each state, about how many times larger than the least the rewards that it can reach are.

    No move leads to a larger unit, so a backup stays a contraction.
    """
    sizes = np.ldexp(R.any(1) * 1.0, np.frexp(abs(R).max(1))[1])
    while (rising := sizes[reached] > sizes[states]).any():
        np.maximum.at(sizes, states[rising], sizes[reached[rising]])
    ratios = sizes / (sizes[sizes > 0].min(initial=sizes.max()) or 1)
    return np.where(ratios >= _UNIT_STEP, ratios, 1)


def _useful_actions(R: Vectors, states: np.ndarray, reached: np.ndarray, span: float) -> list[int]:
    """All but the actions that lose more to another, in each state, than any future repays."""
    # Where a state is never left and its actions pay alike, all plans are equal.
    matters = np.ptp(R, axis=1) > 0
    matters[states[reached != states]] = True
    live, later = R[matters], R[np.unique(reached[matters[states]])]
    future = span * float(later.max(initial=0) - later.min(0, initial=0).max())
    losses = [(live.T - own).min(1).max() if len(live) else 0 for own in live.T]
    return [action for action, loss in enumerate(losses) if not loss > future]

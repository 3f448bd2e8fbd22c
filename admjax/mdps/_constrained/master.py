"""The best mixture of the policies found so far, by the simplex method (Dantzig and Wolfe, 1960).

    maximise sum_i w_i value_i    subject to    sum_i w_i = 1,    sum_i w_i costs_i <= limits

Its prices say which policy to look for next. The last ones differ by far less than the tolerances
of a general solver, and the derivatives need the basis, so the few rows are pivoted here.
"""

import numpy as np
from jaxtyping import Bool, Float

from .objectives import ByObjective, Corner

ByMember = Float[np.ndarray, " member"]
ByLimit = Float[np.ndarray, " c"]

# Each limit is loosened by about this share. Then no pivots cycle, and a limit that lies on a
# corner has the price of more.
_NUDGE = 1e-12


class Master:
    """A basis has a member for each row: a policy, or what is left over or lacking of one limit.

    While something is lacking, the objective is to lack less.

    Attributes:
        members: The policies, and `None` for the others.
        matrix: Their columns: 1 and the costs beyond the limits, in units of `scales`.
    """

    def __init__(self, first: Corner, limits: ByLimit) -> None:
        self.limits, scales = limits, np.maximum(abs(limits), first.sizes[1:])
        self.scales = np.where(scales > 0, scales, 1)
        own = np.where(limits == 0, 1e-6, abs(limits) / self.scales)
        self._nudges = np.append(0, _NUDGE * own * np.sqrt(np.linspace(1, 2, len(limits))))
        self._sides = np.eye(len(limits) + 1)[0]
        column = self.column(first)
        self.matrix = np.diag(np.where(column > self._nudges, -1.0, 1.0))
        self.matrix[:, 0] = column
        self.members: list[Corner | None] = [first, *[None] * len(limits)]

    @property
    def is_policy(self) -> Bool[np.ndarray, " member"]:
        return self.matrix[0] == 1

    @property
    def lacking(self) -> Bool[np.ndarray, " member"]:
        return ~self.is_policy & (self.matrix.sum(0) < 0)

    @property
    def binding(self) -> Bool[np.ndarray, " c"]:
        """The limits of which nothing is left over."""
        return np.count_nonzero(self.matrix[1:, ~self.is_policy] > 0, axis=1) == 0

    def column(self, corner: Corner) -> ByMember:
        return np.append(1, (corner.totals[1:] - self.limits) / self.scales)

    def amounts(self) -> ByMember:
        """How much there is of each member."""
        exact = np.linalg.solve(self.matrix, self._sides)
        amounts = np.maximum(exact if exact.min() >= -1e-9 else self._nudged(), 0)
        return amounts / amounts[self.is_policy].sum()

    def mixture(self) -> Corner:
        """The totals of the members together."""
        parts = [(w, x) for w, x in zip(self.amounts(), self.members, strict=True) if x is not None]
        totals, sizes = (sum(w * part[field] for w, part in parts) for field in (1, 2))
        return Corner(parts[0][1].policy, np.asarray(totals), np.asarray(sizes))

    def weights(self) -> ByObjective:
        """The weighted sum in which the policies of the basis tie, and that a new one must beat."""
        while (prices := self._prices()).min() < 0:
            # More of that limit would do harm, so some of it is better left over.
            self.enter(None, np.eye(len(self.matrix))[1 + np.argmin(prices)])
        return np.append(not self.lacking.any(), -prices / self.scales)

    def enter(self, corner: Corner | None, column: ByMember) -> None:
        """Bring in a member, in place of the first that more of it would use up."""
        leaving, _ = self.room_for(column)
        self.matrix[:, leaving], self.members[leaving] = column, corner

    def room_for(self, column: ByMember) -> tuple[int, ByMember]:
        """Which member runs out first, and what each gives up for one unit of the column."""
        rates = np.linalg.solve(self.matrix, column)
        falls = rates > 1e-13 * abs(rates).max()
        room = np.where(falls, np.maximum(self._nudged(), 0) / np.where(falls, rates, 1), np.inf)
        return int(np.argmin(room)), rates

    def forgive(self) -> None:
        """Loosen the limits by what is lacking."""
        lacking = self.lacking
        self._sides = self._sides - self.matrix[:, lacking] @ self.amounts()[lacking]
        self.matrix[:, lacking] *= -1

    def _nudged(self) -> ByMember:
        return np.linalg.solve(self.matrix, self._sides + self._nudges)

    def _prices(self) -> ByLimit:
        if (lacking := self.lacking).any():
            earned = -1.0 * lacking
        else:
            values = np.array([np.nan if x is None else x.totals[0] for x in self.members])
            earned = np.nan_to_num(values - np.nanmax(values))
        prices = np.linalg.solve(self.matrix.T, earned)[1:]
        return np.where(self.binding & (abs(prices) > 1e-14 * abs(prices).max()), prices, 0)

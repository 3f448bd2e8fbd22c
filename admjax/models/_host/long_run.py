"""The long run of a chain that never leaks, which may be periodic and have several classes.

Each closed class is cut at one state, its *anchor*. The chain then ends, and one factorisation
gives the shares, the gains and the bias. The anchor is a state that is visited often, since the
way to a rare one can take exponentially long.
"""

import numpy as np

from .linear import ChainSolver
from .reachability import closed_classes
from .rows import Rows, Vector, flagged

# An anchor will do if no state of its class is visited this many times as often.
_RAREST = 1e3
_MOST_TRIES, _BRIEF_LEAK = 4, 1e-9


class LongRun:
    """Raises `FloatingPointError` if float64 is not enough.

    Args:
        guess: Is greatest where the chain is likely to spend most of its time.

    Attributes:
        recurrent: The states of the closed classes.
        stationary: Each state's share of the steps of its own class.
    """

    @np.errstate(all="ignore")
    def __init__(self, chain: Rows, guess: Vector | None = None) -> None:
        n, self.recurrent = chain.n_states, closed_classes(chain)
        self._inside = np.flatnonzero(self.recurrent)
        labels = chain.components[self._inside]
        self._classes = np.cumsum(flagged(labels, n))[labels] - 1
        visits = np.zeros(n) if guess is None else guess
        for _ in range(_MOST_TRIES):
            self._anchors = self._greatest(visits)
            cut = flagged(self._anchors, n)
            self._solver = ChainSolver(chain.stopping(cut))
            try:
                leaving = np.bincount(chain.columns, chain.weights * cut[chain.owners], n)
                visits = np.where(cut, 1, abs(self._solver.solve(leaving, transposed=True)))
            except FloatingPointError:
                leaks = _BRIEF_LEAK * np.where(chain.rates > 0, chain.rates, 1)
                visits = ChainSolver(chain.changed(leaks=leaks)).solve(np.ones(n), transposed=True)
                continue
            if visits.max() <= _RAREST:
                break
        else:
            raise FloatingPointError("The chain mixes too slowly to be solved in float64.")
        self.stationary, own = np.zeros(n), visits[self._inside]
        self.stationary[self._inside] = own / np.bincount(self._classes, own)[self._classes]

    @property
    def n_classes(self) -> int:
        return len(self._anchors)

    def gains(self, rewards: Vector) -> Vector:
        """The long-run reward per step from each state."""
        own = np.bincount(self._classes, (self.stationary * rewards)[self._inside])
        gains = np.full(len(rewards), own[0])
        if len(own) > 1 and not self.recurrent.all():
            gains = self._solver.solve(np.bincount(self._anchors, own, len(rewards)))
        gains[self._inside] = own[self._classes]
        return gains

    def shares(self, start: Vector) -> Vector:
        """The long-run share of steps spent in each state. It is the transpose of `gains`."""
        if self.n_classes == 1:
            return self.stationary * start.sum()
        arrivals = np.bincount(self._classes, start[self._inside])
        if (outside := np.where(self.recurrent, 0, start)).any():
            arrivals += self._solver.solve(outside, transposed=True)[self._anchors]
        shares = self.stationary.copy()
        shares[self._inside] *= arrivals[self._classes]
        return shares

    def bias(self, excess: Vector, transposed: bool = False) -> Vector:
        """The total of rewards whose gains are 0. The total has gains of 0 too.

        With the gains taken off first, this is the deviation matrix. Transposed, the same holds of
        `shares`.
        """
        sides = excess.copy()
        sides[self._anchors] = 0
        totals = self._solver.solve(sides, transposed)
        totals[self._anchors] = 0
        return totals - (self.shares if transposed else self.gains)(totals)

    def _greatest(self, weights: Vector) -> np.ndarray:
        """A state of each class with the greatest weight."""
        own, best = weights[self._inside], np.full(self._classes.max() + 1, -np.inf)
        np.maximum.at(best, self._classes, own)
        at, found = own == best[self._classes], np.full(len(best), len(weights))
        np.minimum.at(found, self._classes[at], self._inside[at])
        return found

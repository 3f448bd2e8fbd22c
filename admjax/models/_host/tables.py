"""The float64 copy of a finite model, for the methods that run on NumPy and SciPy."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jaxtyping import Bool, Float

from ...core import FiniteProblem
from ...core._errors import ROW_TOLERANCE
from .._mdp.convert import to_sparse
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import to_entries
from .graph import reached_from

if TYPE_CHECKING:
    from .._game.pomg import POMG
    from .._pomdp.pomdp import DiscretePOMDP

# A matrix is faster dense if it has few states, or more than this share of nonzeros.
_MOST_DENSE_STATES, _DENSE_SHARE = 128, 1 / 8


class HostTables:
    """A concrete MDP, POMDP or `POMG`. `a` and `o` are joint, and the last player's change fastest.

    An MDP or a POMDP has one player, and an MDP has one observation, which tells nothing.

    Args:
        model: What to copy.
        rows: Stored distributions miss 1 by their rounding. They may stay as `"stored"`, or be
            `"normalised"`. `"decimal"` also puts back the short decimals that float32 rounded, so
            that beliefs which are equal by the model's structure come out equal.
        negligible: Probabilities up to this size are dropped.

    Attributes:
        transitions: A SciPy CSR array by `[a * n_states + s, s']`.
        O: By `[a, s', o]`.
        R: Expected rewards by `[payee, s, a]`; 0 at terminal states. A team is a single payee.
        reward_sizes: The same for the rewards' magnitudes.
        mask: The available actions, by `[s, a]`.
        n_actions, n_observations: The count for each player.
        dtype: The model's own type.
        drift: The shares by which decimals moved each table's probabilities, added up.
        valid: Whether the constructor's checks hold. It never saw a model built under `jit`.
    """

    def __init__(
        self,
        model: "FiniteProblem | DiscretePOMDP | POMG",
        *,
        rows: Literal["stored", "normalised", "decimal"] = "normalised",
        negligible: float = 0.0,
    ) -> None:
        from scipy.sparse import csr_array

        # The first solve of an MDP should not wait for these.
        from .._game.pomg import POMG
        from .._pomdp.pomdp import DiscretePOMDP

        if not isinstance(model, DiscreteMDP | DiscretePOMDP | POMG):
            model = to_sparse(model)
        self.n_states, self.dtype = model.n_states, np.dtype(model.gamma.dtype)
        self.gamma, self.drift = float(np.asarray(model.gamma)), 0.0
        self._rows, self._negligible, self.valid = rows, negligible, 0 <= self.gamma <= 1
        self.start = self._distributions(model.start)
        read = self._read_game if isinstance(model, POMG) else self._read_single
        probs, *at = read(model)
        shape = self.mask.size, self.n_states
        index = np.int32 if max(len(probs), *shape) < 2**31 else np.int64
        self.transitions: Any = csr_array((probs, tuple(i.astype(index) for i in at)), shape)
        self.transitions.eliminate_zeros()
        has_row = np.diff(self.transitions.indptr)[self.mask.T.ravel()] > 0
        self.valid &= bool(has_row.all() and np.isfinite(self.R).all())

    @property
    def n_players(self) -> int:
        return len(self.n_actions)

    @functools.cached_property
    def sparse_T(self) -> list[Any]:
        """For each action a CSR array `[s, s']`."""
        n = self.n_states
        return [self.transitions[first : first + n] for first in range(0, self.mask.size, n)]

    @functools.cached_property
    def T(self) -> list[Any]:
        """For each action a matrix `[s, s']`, which is dense where that is faster."""
        n = self.n_states
        if n <= _MOST_DENSE_STATES:
            return list(self.transitions.toarray().reshape(-1, n, n))
        return [T.toarray() if T.nnz > _DENSE_SHARE * n**2 else T for T in self.sparse_T]

    def forward(self, action: int, mass: Float[np.ndarray, "n s"]) -> Float[np.ndarray, "n o s"]:
        """How each row's probability spreads over observations and next states."""
        return (mass @ self.T[action])[:, None] * self.O[action].T

    def reachable(self) -> Bool[np.ndarray, " s"]:
        """The states that some actions may lead to from the start."""
        return reached_from(self.transitions, self.start > 0)

    def _read_single(self, model: Any) -> tuple[np.ndarray, ...]:
        """Set the other tables, and list the probabilities, rows and columns of `transitions`."""
        hidden = not issubclass(type(model), FiniteProblem)
        mdp, shape = model.mdp if hidden else model, (model.n_actions, self.n_states)
        self.O = self._distributions(model.O) if hidden else np.broadcast_to(1.0, (*shape, 1))
        self.n_actions, self.n_observations = shape[:1], self.O.shape[2:]
        self.terminal = np.asarray(mdp.terminal)
        self.mask = np.ones(shape[::-1], bool) if hidden else np.asarray(mdp.mask)
        states, actions, reached, probs, paid = to_entries(mdp)
        rows = actions.astype(np.int64) * self.n_states + states
        probs = self._distributions(probs, lambda probs: np.bincount(rows, probs)[rows])

        def expected(rewards: np.ndarray) -> Float[np.ndarray, "1 s a"]:
            if rewards.ndim == 1:
                rewards = np.bincount(rows, probs * rewards, self.mask.size).reshape(shape).T
            return np.where(self.terminal[:, None] | ~self.mask, 0, rewards.astype(float))[None]

        self.R, self.reward_sizes = expected(paid), expected(abs(paid))
        return probs, rows, reached

    def _read_game(self, game: Any) -> tuple[np.ndarray, ...]:
        """The same. The variables of a factored state are multiplied out by their nonzeros."""
        self.n_actions, self.n_observations = game.n_actions, game.n_observations
        n, joint = self.n_states, math.prod(self.n_actions)
        self.O = self._distributions(np.asarray(game.O).reshape(joint, n, -1))
        self.R = np.asarray(game._rewards, float).reshape(-1, n, joint)
        self.reward_sizes = abs(self.R)
        self.terminal, self.mask = np.zeros(n, bool), np.ones((n, joint), bool)
        probs, rows, reached = np.ones(n * joint), np.arange(n * joint), np.zeros(n * joint, int)
        for factor in map(self._distributions, game._factors):
            factor = np.broadcast_to(factor, (n, *self.n_actions, factor.shape[-1]))
            factor = np.moveaxis(factor, 0, -2).reshape(n * joint, -1)
            kept, values = np.nonzero((factor > 0)[rows])
            rows, reached = rows[kept], reached[kept] * factor.shape[1] + values
            probs = probs[kept] * factor[rows, values]
        return probs, rows, reached

    @np.errstate(all="ignore")
    def _distributions(
        self, table: Any, totals: Callable[..., Any] = lambda probs: probs.sum(-1, keepdims=True)
    ) -> np.ndarray:
        """`table` in float64, with its rows as asked. `totals` sums the row of each entry."""
        table = np.asarray(table, float)
        if self._negligible:
            table = np.where(abs(table) <= self._negligible, 0, table)
        sums = totals(table)
        self.valid &= bool((abs(sums - 1) <= ROW_TOLERANCE).all() and (table >= 0).all())
        exact = table if self._rows == "stored" else table / sums
        if self._rows != "decimal" or self.dtype == float:
            return exact
        short = table.round(6)
        short = np.where(
            abs(short - table) <= float(np.finfo(self.dtype).eps) * table, short, table
        )
        short /= totals(short)
        self.drift += float((abs(short - exact) / np.where(exact > 0, exact, 1)).max())
        return short

"""A `POMG` in float64 on the host, for searches whose arrays change shape at every step."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np
import scipy.sparse
from jax.core import Tracer
from jaxtyping import Float, Int

from ..._numerics.ties import tie_share
from ...core._errors import as_count, as_real
from ...core._interfaces import require_problem
from ...core._iteration import Budget
from ...models import POMG

_Tree = TypeVar("_Tree")

# No array of a search may hold more numbers than this: 400 MB.
MOST_NUMBERS = 5 * 10**7
# Beliefs count as equal when all but the last 14 bits of every entry agree.
_DROPPED_BITS = 14
KEY_ERROR = 2.0 ** (_DROPPED_BITS - 52)

_MOST_DENSE_STATES = 128
_MOST_STEPS = 10**5
# A reward counts as huge at this many times another.
HUGE = 1e3


class TooLarge(ValueError):
    """A job is past the limit of size."""


class HostGame:
    """The tables of a game, with one axis for joint actions and one for joint observations.

    Attributes:
        T: For each joint action a matrix `[s, s']`, which is sparse if it is large.
        R: By `[payee, s, a]`. A team is a single payee. Huge ones that cannot be reached are cut.
        evenness: 1, or less by the factor by which the largest reward is more than huge.
        least: Each payee's smallest reward in size, other than 0.
        O: By `[a, s', o]`.
        precision: The relative spacing of the numbers in the model as it was given.
    """

    def __init__(self, game: POMG, kind: type[POMG] = POMG) -> None:
        require_problem(game, kind)
        game = concrete(game)
        self.n_states, self.n_players = game.n_states, game.n_players
        self.n_actions, self.n_observations = game.n_actions, game.n_observations
        self.dtype, self.gamma = game.gamma.dtype, float(game.gamma)
        self.precision = float(np.finfo(self.dtype).eps)
        joint = math.prod(self.n_actions)
        self._drift = 0.0
        self.start = self._rows(game.start)
        self.O = self._rows(np.asarray(game.O).reshape(joint, self.n_states, -1))
        factors = [
            np.broadcast_to(self._rows(factor), (self.n_states, *self.n_actions, factor.shape[-1]))
            for factor in game._factors
        ]
        self.T = [
            _product([factor[:, *action] for factor in factors])
            for action in np.ndindex(*self.n_actions)
        ]
        R = np.asarray(game._rewards, float).reshape(-1, self.n_states, joint)
        most = HUGE * abs(R[:, self._reachable()]).max((1, 2), keepdims=True)
        self.R = R.clip(-most, most)
        self.least = [abs(own[own != 0]).min(initial=abs(own).max()) for own in self.R]
        self.evenness = min(HUGE * max(self.least) / (abs(self.R).max() or 1), 1) or 1

    def forward(self, action: int, mass: Float[np.ndarray, "n s"]) -> Float[np.ndarray, "n o s"]:
        """How each row's probability spreads over joint observations and next states."""
        return (mass @ self.T[action])[:, None] * self.O[action].T

    def scale(self, horizon: float) -> float:
        """A bound on the size of any value over `horizon` steps."""
        return float(abs(self.R).max()) * self._weight(horizon)

    def tie(self, values: Any, player: int = 0) -> Any:
        """How far another value of the player's may be from each of these, and still be equal.

        It follows the values, so that a huge penalty which nobody pays cannot hide a real gain.
        """
        return tie_share(self.dtype) * (abs(values) + self.least[player % len(self.R)])

    def rounding(self, horizon: int, value: float, steps: float | None = None) -> float:
        """What merging equal beliefs and all arithmetic may add to the error of a best value.

        The sizes of a policy's rewards add up to twice its gains less its value, so a penalty that
        is not paid does not count. The rewards last for `steps`, by default the horizon.
        """
        terms, steps = self.n_states + self.O.shape[-1] + 4, steps or horizon
        each_step = 4 * KEY_ERROR + self._drift + terms * float(np.finfo(float).eps)
        size = min(self.scale(steps), 2 * self.R.max(initial=0) * self._weight(steps) - value)
        return (horizon * each_step + self.precision) * abs(size)

    def _weight(self, horizon: float) -> float:
        return horizon if self.gamma == 1 else (1 - self.gamma**horizon) / (1 - self.gamma)

    def _reachable(self) -> np.ndarray:
        met = self.start > 0
        while not met.all() and (new := (sum(1.0 * met @ T for T in self.T) > 0) & ~met).any():
            met |= new
        return met

    def _rows(self, table: Any) -> np.ndarray:
        """Distributions in float64, with the short decimals that float32 rounded put back.

        Beliefs that are equal by the model's structure then come out equal, and merge.
        """
        table = np.asarray(table, float)
        rows = table / table.sum(-1, keepdims=True)
        if self.dtype == float:
            return rows
        short = np.where(
            abs(table.round(6) - table) <= self.precision * table, table.round(6), table
        )
        short /= short.sum(-1, keepdims=True)
        self._drift += float((abs(short - rows) / np.where(rows > 0, rows, 1)).max())
        return short


def concrete(tree: _Tree) -> _Tree:
    """`tree` without derivatives. A game that `grad` traced is checked as it would have been."""

    def known(leaf: Any) -> Any:
        value = leaf.to_concrete_value() if isinstance(leaf, Tracer) else leaf
        if value is None:
            raise ValueError("This search runs on the host, so call it outside jit and vmap.")
        return value

    tree = jax.tree.map(known, tree)
    if isinstance(tree, POMG):
        try:
            POMG(**tree._arguments({}))
        except ValueError as error:
            raise RuntimeError(f"The model is not valid. {error}") from None
    return tree


def plan_horizon(game: POMG, horizon: int | None, instead: str = "") -> int:
    """The horizon given, or else the game's own."""
    require_problem(game, POMG)
    if (horizon := game.horizon if horizon is None else horizon) is None:
        raise ValueError(
            f"Plans for a {type(game).__name__} need a length: pass horizon=.{instead}"
        )
    if (horizon := as_count("horizon", horizon)) > _MOST_STEPS:
        raise ValueError(f"A plan of {horizon:,} steps is past the limit of {_MOST_STEPS:,}.")
    return horizon


def host_budget(tol: Any, max_iterations: Any, max_seconds: Any) -> Budget:
    """A search's limits, as Python numbers. With 0 seconds it gives its first answer."""
    return Budget(
        None if tol is None else float(as_real("tol", tol, above=0)),
        math.inf if max_iterations is None else as_count("max_iterations", max_iterations),
        math.inf if max_seconds is None else float(as_real("max_seconds", max_seconds, least=0)),
    )


def require_size(numbers: int, what: str, remedy: str) -> None:
    """Refuse a job whose array would not reasonably fit."""
    if numbers > MOST_NUMBERS:
        raise TooLarge(
            f"{what} takes {count_text(numbers)} numbers, past the limit of "
            f"{MOST_NUMBERS:,}. {remedy}"
        )


def count_text(count: int) -> str:
    """A count in full, or as a power of ten if it is vast."""
    return f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"


def keys_of(rows: Float[np.ndarray, "n k"]) -> list[bytes]:
    """A key for each row of probabilities. Rows that share one differ by `KEY_ERROR` at most."""
    bits = np.ascontiguousarray(rows + 0.0).view(np.int64)
    codes = (bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS
    return codes.view(f"V{8 * rows.shape[1]}").ravel().tolist()


def distinct(keys: Iterable[bytes]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " kind"]]:
    """Each key's number among the different ones, and where each of those first occurs."""
    known: dict[bytes, int] = {}
    places = np.array([known.setdefault(key, len(known)) for key in keys])
    return places, np.unique(places, return_index=True)[1]


def _product(factors: list[np.ndarray]) -> Any:
    """The matrix `[s, s']` of independent variables, built from its nonzeros."""
    count = len(factors[0])
    rows, columns, probs = np.arange(count), np.zeros(count, int), np.ones(count)
    for factor in factors:
        kept, values = np.nonzero((factor > 0)[rows])
        rows = rows[kept]
        columns, probs = (
            columns[kept] * factor.shape[1] + values,
            probs[kept] * factor[rows, values],
        )
    matrix = scipy.sparse.csr_array((probs, (rows, columns)), (count, count))
    return matrix.toarray() if count <= _MOST_DENSE_STATES or 8 * len(probs) > count**2 else matrix

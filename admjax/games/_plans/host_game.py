"""A `POMG` in float64 on the host, for searches whose arrays change shape at every step."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Float, Int

from ..._numerics.ties import tie_share
from ...core._errors import as_count, as_real
from ...core._interfaces import require_problem
from ...core._iteration import Budget
from ...models import POMG
from ...models._host import HostTables

_Tree = TypeVar("_Tree")

# No array of a search may hold more numbers than this: 400 MB.
MOST_NUMBERS = 5 * 10**7
# Beliefs count as equal when all but the last 14 bits of every entry agree.
_DROPPED_BITS = 14
KEY_ERROR = 2.0 ** (_DROPPED_BITS - 52)

_MOST_STEPS = 10**5
# A reward counts as huge at this many times another.
HUGE = 1e3


class TooLarge(ValueError):
    """A job is past the limit of size."""


class HostGame(HostTables):
    """The tables of a game, with the tolerances that its searches share.

    Attributes:
        R: Huge rewards that cannot be reached are cut.
        evenness: 1, or less by the factor by which the largest reward is more than huge.
        least: Each payee's smallest reward in size, other than 0.
        precision: The relative spacing of the numbers in the model as it was given.
    """

    def __init__(self, game: POMG, kind: type[POMG] = POMG) -> None:
        require_problem(game, kind)
        super().__init__(concrete(game), rows="decimal")
        self.precision = float(np.finfo(self.dtype).eps)
        most = HUGE * abs(self.R[:, self.reachable()]).max((1, 2), keepdims=True)
        self.R = self.R.clip(-most, most)
        self.least = [abs(own[own != 0]).min(initial=abs(own).max()) for own in self.R]
        self.evenness = min(HUGE * max(self.least) / (abs(self.R).max() or 1), 1) or 1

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
        each_step = 4 * KEY_ERROR + self.drift + terms * float(np.finfo(float).eps)
        size = min(self.scale(steps), 2 * self.R.max(initial=0) * self._weight(steps) - value)
        return (horizon * each_step + self.precision) * abs(size)

    def _weight(self, horizon: float) -> float:
        return horizon if self.gamma == 1 else (1 - self.gamma**horizon) / (1 - self.gamma)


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

"""What a run of pulls says about each arm."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._numerics.arrays import float_dtype, to_device
from .._numerics.xla.programs import jit
from ..core._errors import as_real
from ..core._pytrees import summary
from ..models._checks import Table, as_array, refuse
from . import _beta

MOST_COUNTED = 2**30 - 1

_quantile = jit(_beta.quantile)


class Belief(eqx.Module):
    """Beta(wins + 1, losses + 1) for each arm's chance of paying (book, section 15.2).

    It is the memory of every strategy. Counts of zero stand for the uniform prior.

    Attributes:
        wins: How often each arm paid.
        losses: How often it did not.

    Example:
        >>> import admjax as adm
        >>> adm.bandits.Belief(wins=[2, 0], losses=[0, 0]).mean.tolist()
        [0.75, 0.5]
    """

    wins: Int[Array, " arm"]
    losses: Int[Array, " arm"]

    __repr__ = summary

    def __init__(self, wins: Table, losses: Table) -> None:
        self.wins, self.losses = _as_counts("wins", wins), _as_counts("losses", losses)
        if self.wins.shape != self.losses.shape:
            raise ValueError(f"There are {len(self.wins)} wins but {len(self.losses)} losses.")

    @property
    def pulls(self) -> Int[Array, " arm"]:
        """How often each arm was pulled."""
        return self.wins + self.losses

    @property
    def mean(self) -> Float[Array, " arm"]:
        """Each arm's chance of paying on its next pull."""
        wins, losses = self._reals
        return (wins + 1) / (wins + losses + 2)

    def quantile(self, alpha: ArrayLike) -> Float[Array, " arm"]:
        """The value that each arm's chance of paying is below with probability `alpha`."""
        wins, losses = self._reals
        return _quantile(wins, losses, as_level(alpha).astype(wins.dtype))

    @property
    def _reals(self) -> tuple[Float[Array, " arm"], Float[Array, " arm"]]:
        return self.wins.astype(float_dtype()), self.losses.astype(float_dtype())


def as_level(alpha: ArrayLike) -> Float[Array, ""]:
    """The level of a quantile, kept to where the tails can be integrated."""
    return as_real("alpha", alpha, least=0.0001, most=0.9999)


def _as_counts(name: str, given: Table) -> Int[Array, " arm"]:
    counts = as_array(name, given)
    if counts.ndim != 1 or not counts.size:
        raise ValueError(f"{name} must hold one count for each arm, not shape {counts.shape}.")
    refuse(
        ~((counts >= 0) & (counts < MOST_COUNTED + 1) & (counts == counts.round())),
        lambda arm: f"{name} must be whole numbers from 0 to 2**30, not {counts[arm]} (arm {arm}).",
    )
    return to_device(counts, jnp.int32)

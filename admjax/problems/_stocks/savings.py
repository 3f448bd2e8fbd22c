"""A household that saves against the risk of a low income."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, is_traced, to_device
from ..._numerics.xla.programs import filter_jit
from ...core._errors import as_count
from ...core._pytrees import stored_as
from ...models import PostDecisionMDP
from ...models._checks import Table, as_array, refuse, without_guard
from ...models._mdp import refuse_huge_sparse
from .._build import Number, as_numbers, require_signs

# The grid of log incomes reaches this many of their standard deviations to each side.
_SPAN = 3


@stored_as("problems.Savings")
class Savings(PostDecisionMDP):
    """A `PostDecisionMDP` that also holds its grids: the levels of `assets`, and of `incomes`."""

    assets: Float[Array, " a"]
    incomes: Float[Array, " k"]

    def __init__(self, *, assets: Table, incomes: Table, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.assets = to_device(as_array("assets", assets), self.gamma.dtype)
        self.incomes = to_device(as_array("incomes", incomes), self.gamma.dtype)

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return super()._arguments(changes) | {"assets": self.assets, "incomes": self.incomes}


def savings(
    assets: int = 500,
    incomes: int = 7,
    interest: Number = 0.01,
    wage: Number = 1.0,
    risk_aversion: Number = 2.0,
    persistence: Number = 0.9,
    volatility: Number = 0.1,
    max_assets: Number = 20.0,
    gamma: Number = 0.98,
) -> Savings:
    """Split wealth between spending and saving, on an income that rises and falls by chance.

    This is the household of Aiyagari (1994). With assets `a` and income `y`, it chooses next
    period's assets `a'` and consumes `c = (1 + interest) a + y - a'`, which must be positive. It
    cannot borrow. The reward is `c ** (1 - risk_aversion) / (1 - risk_aversion)`, or `log c` at 1.
    Income is `wage * exp(z)`, where `z' = persistence * z + volatility * noise` with standard
    normal noise, on the grid of Tauchen (1986).

    State `i * incomes + j` has the assets `.assets[i]` and the income `.incomes[j]`, and action `i`
    saves `.assets[i]`. The start has no assets and the middle income.

    Args:
        assets: The number of asset levels, evenly spaced from 0.
        incomes: The number of income levels.
        interest: The return on assets for one period, above -1.
        wage: The median income.
        risk_aversion: How fast the worth of further spending falls.
        persistence: The share of log income that lasts a period, between -1 and 1.
        volatility: The standard deviation of a shock to log income.
        max_assets: The highest asset level.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> household = adm.problems.savings(assets=3, incomes=1, interest=0.0, max_assets=2.0)
        >>> household.mask.tolist()  # On an income of 1, something must be left to consume.
        [[True, False, False], [True, True, False], [True, True, True]]
    """
    n_assets, n_incomes = as_count("assets", assets, least=2), as_count("incomes", incomes)
    refuse_huge_sparse(n_assets * n_incomes, max(n_assets, n_incomes))
    *given, gamma = as_numbers(
        interest=interest,
        wage=wage,
        risk_aversion=risk_aversion,
        persistence=persistence,
        volatility=volatility,
        max_assets=max_assets,
        gamma=gamma,
    )
    # Concrete numbers are worked in float64, since consumption is a small difference.
    rate, pay, aversion, rho, sd, most = (x if is_traced(x) else x.astype(float) for x in given)
    require_signs({"wage": pay, "volatility": sd, "max_assets": most}, risk_aversion=aversion)
    refuse(rate <= -1, lambda: f"interest must be above -1, not {rate:g}.")
    refuse(abs(rho) >= 1, lambda: f"persistence must be between -1 and 1, not {rho:g}.")

    numbers = rate, pay, aversion, rho, sd, most
    if not is_traced(numbers):
        return _built(n_assets, n_incomes, numbers, gamma)
    # Outside `jit`, `grad` would compile each operation on its own. A concrete gamma stays so.
    model = _compiled(n_assets, n_incomes, numbers, gamma)
    return eqx.tree_at(lambda model: model.gamma, model, to_device(gamma, model.gamma.dtype))


def _built(n_assets: int, n_incomes: int, numbers: tuple[Any, ...], gamma: Any) -> Savings:
    rate, pay, aversion, rho, sd, most = numbers
    points, moves = _tauchen(n_incomes, rho)
    levels, earned = (
        most * np.linspace(0, 1, n_assets),
        pay * array_module(sd, rho).exp(sd * points),
    )
    cash = ((1 + rate) * levels[:, None] + earned[None]).reshape(-1, 1)
    rewards, feasible = _utility(cash - levels[None], aversion, gamma.dtype)
    # The post-decision state has the new assets and the old income, and is numbered as a state is.
    asset, income = np.divmod(np.arange(n_assets * n_incomes, dtype=np.int32), n_incomes)
    with without_guard():
        return Savings(
            post=income[:, None] + n_incomes * np.arange(n_assets, dtype=np.int32),
            successors=n_incomes * asset[:, None] + np.arange(n_incomes),
            probs=moves[income].astype(gamma.dtype),
            rewards=rewards.astype(gamma.dtype),
            gamma=gamma,
            start=n_incomes // 2,
            mask=feasible,
            assets=levels,
            incomes=earned,
        )


_compiled = filter_jit(_built)


def _tauchen(count: int, persistence: Any) -> tuple[Any, Any]:
    """The grid, in standard deviations of a shock, and the chance of each move on it."""
    xp, unit = array_module(persistence), np.linspace(-1, 1, count) * (count > 1)
    points = _SPAN * unit / xp.sqrt(1 - persistence**2)
    edges = ((points[1:] + points[:-1]) / 2)[None] - persistence * points[:, None]
    if xp is np:
        erfc: Any = np.vectorize(math.erfc, [float])
    else:
        from jax.scipy.special import erfc
    # Each cell is measured from its nearer tail, so that a rare jump keeps its digits.
    below, above = (erfc(sign * edges / math.sqrt(2)) / 2 for sign in (-1, 1))
    below = xp.pad(below, ((0, 0), (1, 1)), constant_values=((0, 0), (0, 1)))
    above = xp.pad(above, ((0, 0), (1, 1)), constant_values=((0, 0), (1, 0)))
    return points, xp.where(below[:, 1:] < 0.5, xp.diff(below), -xp.diff(above))


def _utility(consumption: Any, aversion: Any, dtype: Any) -> tuple[Any, Any]:
    """The reward, and whether the choice leaves enough for that to be a number."""
    xp, power = array_module(consumption, aversion), 1 - aversion
    logs = xp.log(xp.where(consumption > 0, consumption, 1))
    feasible = (consumption > 0) & (power * logs < math.log(np.finfo(dtype).max) / 2)
    logs = xp.where(feasible, logs, 0)
    utility = xp.where(power == 0, logs, xp.exp(power * logs) / xp.where(power == 0, 1, power))
    return xp.where(feasible, utility, 0), feasible

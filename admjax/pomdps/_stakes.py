"""How much a model's choices can matter, which caps the default tolerance of both searches.

A share of the value is too coarse a goal where most of the value comes whatever the agent does.
"""

from typing import Any, NamedTuple

from .._numerics.arrays import array_module

# The default gap is at most this many times that of a value as large as the stakes. So it changes
# only where they are a small part of the value.
_LEEWAY = 20
# Rewards that differ by less than this share may differ by float32's rounding alone.
_TIE = 5e-7


class Stakes(NamedTuple):
    """Two sizes that follow from the rewards, each over all steps and infinite if there is none.

    Attributes:
        spread: About how far rewards are from the best, if they all share an offset.
        step: About what a wrong action loses in reward. No offset changes it, even if it differs by
            state or leaves out the terminal ones.
    """

    spread: Any
    step: Any

    @classmethod
    def of(cls, R: Any, span: Any) -> "Stakes":
        """For rewards by `[state, action]`. By the medians, a huge penalty does not count."""
        xp = array_module(R)
        typical = R.max() - xp.median(R)
        typical = xp.where(typical > 0, typical, xp.ptp(R))
        spread = xp.where((typical > 0) & (typical < abs(R).min()), typical, xp.inf)
        step = _usual_loss(R, R.max(1, keepdims=True))
        # Where only the state pays, the states that pay anything are compared.
        paid = xp.where(R[:, 0] != 0, R[:, 0], -xp.inf)
        by_state = _usual_loss(xp.where(R[:, 0] != 0, paid, xp.inf), paid.max())
        return cls(spread * span, xp.where(step < xp.inf, step, by_state) * span)

    def cap(self, regret: Any) -> Any:
        """The most that a value counts for, if seeing the state adds at most `regret` to it."""
        return _LEEWAY * array_module(self, regret).maximum(self.step, regret)


def _usual_loss(rewards: Any, best: Any) -> Any:
    """The lower median of the shortfalls from `best`, without the ties."""
    xp = array_module(rewards)
    losses = (best - rewards).ravel()
    real = losses > _TIE * abs(rewards).ravel()
    return xp.sort(xp.where(real, losses, xp.inf))[(real.sum() - 1) // 2]

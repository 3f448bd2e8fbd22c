"""Value iteration with a soft maximum over actions (book, section 18.5).

U(s) = temperature * log sum_a exp(Q(s, a) / temperature)
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self, Unpack, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int

from ..._numerics.arrays import stop_gradients, unit_roundoff
from ...core import FiniteProblem
from ...core._iteration import Status, positive
from ...models._operators import Scalar, Table, Values
from .._backups.base import Backup
from .._backups.expected import ExpectedBackup
from .._model.failures import Code
from .._model.model import Model
from .._solution import Solution
from .._solve.options import Options, checked
from .._solve.running import run
from .backward_induction import unless_horizon
from .value_iteration import ValueIteration


def soft_value_iteration(
    mdp: FiniteProblem,
    *,
    temperature: ArrayLike = 1.0,
    horizon: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Entropy-regularised values, `U = temperature * logsumexp(Q / temperature)` (section 18.5).

    `.policy` is `softmax(Q / temperature)`, and is differentiable, in `temperature` too. Terminal
    states are worth 0.

    Args:
        temperature: The weight of the policy's entropy.
        horizon: The number of steps; by default the problem's own, or unlimited.
        options: See `Options`.
    """
    backup = SoftBackup(positive("temperature", temperature))
    return run(mdp, unless_horizon(ValueIteration(), mdp, horizon), backup, **checked(options))


@final
class SoftBackup(Backup):
    """A soft maximum over actions, whose policy is `softmax(Q / temperature)`."""

    temperature: Scalar
    affine: ClassVar[bool] = True
    greedy: ClassVar[bool] = False

    def on(self, status: Status, model: Model) -> tuple[Self, Status]:
        is_positive = stop_gradients(self.temperature) > 0
        return super().on(status.unless_decided(~is_positive, Code.BAD_OPTION), model)

    def lookahead(self, U: Values) -> Table:
        return self.model.lookahead(U)

    def combine(self, Q: Table) -> Values:
        best, weights = self._weights(Q)
        return jnp.where(self.model.terminal, 0, best + self.temperature * jnp.log(weights.sum(1)))

    def policy(self, Q: Table, slack: Any = 0) -> Table:
        _, weights = self._weights(Q)
        return weights / weights.sum(1, keepdims=True)

    def bonus(self) -> Values:
        return self.temperature * jnp.log(self._choices().astype(self.model.R.dtype))

    def rounding(self, before: Scalar, after: Scalar) -> Scalar:
        # Where no state has a choice, every logarithm is exactly 0.
        bonus = (self._choices() > 1).any() * self.temperature * 4 * (self.model.n_actions + 2)
        return super().rounding(before, after) + unit_roundoff(after.dtype) * (3 * after + bonus)

    def by_action(self) -> tuple[tuple[int, ...], Callable[[Array], Array]]:
        return ExpectedBackup(model=self.model).by_action()

    def _choices(self) -> Int[Array, " s"]:
        return jnp.where(self.model.terminal, 1, self.model.available.sum(1))

    def _weights(self, Q: Table) -> tuple[Values, Table]:
        best, available = lax.stop_gradient(Q.max(1)), ~jnp.isneginf(Q)
        # Dividing minus infinity would make the temperature's derivative NaN.
        gaps = jnp.where(available, Q - best[:, None], 0) / self.temperature
        return best, jnp.where(available, jnp.exp(gaps), 0)

"""Problems with linear dynamics and quadratic rewards."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..core import Box, Normal, Problem, Step
from ..core._errors import as_count
from ..core._pytrees import stored_as
from ..models import LinearQuadratic
from ..models._checks import Table
from ..models._continuous import unbounded
from ._build import Number, as_numbers, store_numbers


@stored_as("problems.SimpleRegulator")
class SimpleRegulator(Problem):
    """What `simple_regulator` returns."""

    noise_sd: Float[Array, ""]
    start_mean: Float[Array, ""]
    start_sd: Float[Array, ""]
    gamma: Float[Array, ""]
    horizon: int = eqx.field(static=True)

    noise = reset_noise = Normal()  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        store_numbers(self, nonnegative=["noise_sd", "start_sd"])
        self.horizon = as_count("horizon", self.horizon)

    @property
    def observation_space(self) -> Box:
        return unbounded((), self.gamma.dtype)

    action_space = observation_space  # pyright: ignore[reportAssignmentType]

    def initial(self, noise: Float[Array, ""]) -> Float[Array, ""]:
        return self.start_mean + self.start_sd * noise

    def transition(self, state: Any, action: Any, noise: Float[Array, ""]) -> Step:
        return Step(state + action + self.noise_sd * noise, -jnp.square(state), jnp.bool_(False))

    def exact_value(self, theta: Table) -> Float[Array, ""]:
        """The value of the policy `a ~ N(theta[0] * s, theta[1]**2)`. It is differentiable."""
        gain, sd = as_numbers({"theta": (2,)}, theta=theta)[0]
        added = sd**2 + self.noise_sd**2

        def step(square: Array, _: None) -> tuple[Array, Array]:
            return (1 + gain) ** 2 * square + added, square

        first = (self.start_mean**2 + self.start_sd**2).astype(added.dtype)
        _, squares = lax.scan(step, first, length=self.horizon)
        return -(self.gamma ** jnp.arange(self.horizon) * squares).sum()

    def as_linear_quadratic(self) -> LinearQuadratic:
        """The same problem, with states and actions as vectors of one number."""
        start = {"start_mean": self.start_mean, "start_cov": self.start_sd**2}
        return LinearQuadratic(1, 1, -1, 0, self.noise_sd**2, self.gamma, self.horizon, **start)


def simple_regulator(
    noise_sd: Number = 0.1,
    start_mean: Number = 0.3,
    start_sd: Number = 0.1,
    gamma: Number = 0.9,
    horizon: int = 10,
) -> SimpleRegulator:
    """Hold one noisy number near zero; any linear Gaussian policy's value is known exactly.

    `s' ~ N(s + a, noise_sd**2)`, the reward is `-s**2` and `s` starts from
    `N(start_mean, start_sd**2)`. `exact_value(theta)` is the value of the policy
    `a ~ N(theta[0] * s, theta[1]**2)`, which is best at `(-1, 0)`.
    `as_linear_quadratic()` gives the same problem as a `LinearQuadratic`.

    Example:
        >>> import jax, jax.numpy as jnp, admjax as adm
        >>> gradient = jax.grad(adm.problems.simple_regulator().exact_value)
        >>> [round(slope, 3) for slope in gradient(jnp.array([-0.5, 0.5])).tolist()]
        [-2.045, -6.964]
    """
    numbers: Any = noise_sd, start_mean, start_sd, gamma
    return SimpleRegulator(*numbers, horizon=horizon)


def linear_quadratic(
    Ts: Table,
    Ta: Table,
    Rs: Table,
    Ra: Table,
    noise_cov: Table = 0.0,
    gamma: Number = 1.0,
    horizon: int | None = None,
    *,
    start_mean: Table = 0.0,
    start_cov: Table = 1.0,
) -> LinearQuadratic:
    """Linear dynamics with Gaussian noise and a quadratic reward, from your own matrices.

    `s' = Ts s + Ta a + w`, with reward `s.Rs s + a.Ra a`. See `admjax.LinearQuadratic`.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.solve(adm.problems.linear_quadratic(1, 1, -1, -1)).L[0, 0]), 4)
        -0.618
    """
    return LinearQuadratic(
        Ts, Ta, Rs, Ra, noise_cov, gamma, horizon, start_mean=start_mean, start_cov=start_cov
    )

"""Real states that are read through noise."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics.arrays import array_module, float_dtype, to_device
from ..core import Uniform
from ..core._pytrees import stored_as
from ..models import GaussianPOMDP, LinearGaussianPOMDP
from ..models._checks import Table
from ..models._continuous import unbounded
from ._build import Number, as_numbers, require_signs, vector


def kayak(
    process_var: Number = 1.0,
    obs_var: Number = 4.0,
    mean0: Number = 0.0,
    var0: Number = 9.0,
    gamma: Number = 1.0,
) -> LinearGaussianPOMDP:
    """Paddle along a river with a noisy fix on your position: the smallest Kalman filter.

    `s' ~ N(s + a, process_var)`, `o ~ N(s', obs_var)` and `s` starts from `N(mean0, var0)`. States,
    actions and readings are vectors of one number. The reward is `-s**2 - a**2`.

    Example:
        >>> import admjax as adm
        >>> kalman = adm.filters.Kalman(adm.problems.kayak())
        >>> belief = adm.filters.run(kalman, actions=[[2.0]], observations=[[3.5]]).belief
        >>> round(float(belief.mean[0]), 3), round(float(belief.cov[0, 0]), 3)
        (3.071, 2.857)
    """
    process_var, obs_var, mean0, var0, gamma = as_numbers(
        process_var=process_var, obs_var=obs_var, mean0=mean0, var0=var0, gamma=gamma
    )
    require_signs({"obs_var": obs_var}, process_var=process_var, var0=var0)
    return LinearGaussianPOMDP(
        1, 1, 1, process_var, obs_var, Rs=-1, Ra=-1, start_mean=mean0, start_cov=var0, gamma=gamma
    )


def drifting_buoy(
    pos_var: Number = 0.01,
    vel_var: Number = 0.002,
    obs_var: Number = 4.0,
    var0: Number = 10.0,
    gamma: Number = 1.0,
) -> LinearGaussianPOMDP:
    """Infer a buoy's velocity from noisy readings of its position alone.

    The state is `(x, y, vx, vy)` and starts from `N(0, var0)`. Each step adds the velocity to the
    position, and noise to both. The action has no effect, and there is no reward.

    Example:
        >>> import numpy as np, admjax as adm
        >>> kalman = adm.filters.Kalman(adm.problems.drifting_buoy())
        >>> track = adm.filters.run(kalman, observations=np.outer(np.arange(1, 31), [1, 0.5]))
        >>> [round(speed, 2) for speed in track.belief.mean[2:].tolist()]
        [1.0, 0.5]
    """
    pos_var, vel_var, obs_var, var0, gamma = as_numbers(
        pos_var=pos_var, vel_var=vel_var, obs_var=obs_var, var0=var0, gamma=gamma
    )
    require_signs({"obs_var": obs_var}, pos_var=pos_var, vel_var=vel_var, var0=var0)
    noise_cov = array_module(pos_var, vel_var).diag(vector(pos_var, pos_var, vel_var, vel_var))
    Ts, Ta = np.eye(4, dtype=int) + np.eye(4, k=2, dtype=int), np.zeros((4, 2), int)
    Os = np.eye(2, 4, dtype=int)
    return LinearGaussianPOMDP(Ts, Ta, Os, noise_cov, obs_var, start_cov=var0, gamma=gamma)


@stored_as("problems.RangeOnlyRover")
class RangeOnlyRover(GaussianPOMDP):
    """What `range_only_rover` returns: its start is uniform on a box with the given moments."""

    @property
    def reset_noise(self) -> Uniform:
        return Uniform(2)

    def initial(self, noise: Float[Array, " 2"]) -> Float[Array, " 2"]:
        return super().initial(3**0.5 * (2 * noise - 1))


def range_only_rover(
    motion_std: Number = 0.3,
    range_std: Number = 0.5,
    beacon: Table = (0.0, 0.0),
    half_width: Number = 10.0,
    gamma: Number = 1.0,
) -> RangeOnlyRover:
    """Find a rover from its distance to one beacon: the belief is a ring, two clusters, then one.

    `s' ~ N(s + a, motion_std**2)` in the plane, and `o ~ N(|s' - beacon|, range_std**2)`. The start
    is uniform on `[-half_width, half_width]**2`, and is read too. There is no reward. No Gaussian
    describes a ring, so give `Extended` and `Unscented` a `belief` near the truth.

    Example:
        >>> import jax, admjax as adm
        >>> rover = adm.problems.range_only_rover()
        >>> rover.observe(jax.random.key(0), [-4.0, 3.0]).shape
        (1,)
    """
    motion_std, range_std, beacon, half_width, gamma = as_numbers(
        {"beacon": (2,)},
        motion_std=motion_std,
        range_std=range_std,
        beacon=beacon,
        half_width=half_width,
        gamma=gamma,
    )
    require_signs({"range_std": range_std}, motion_std=motion_std, half_width=half_width)
    # A type checker takes the subclass for a dataclass, with an argument for each field.
    build: Any = RangeOnlyRover
    return build(
        _Drive(),
        _Distance(to_device(beacon, float_dtype(gamma))),
        motion_std**2,
        range_std**2,
        start_mean=(0, 0),
        start_cov=half_width**2 / 3,
        action_space=unbounded((2,), float_dtype(gamma)),
        gamma=gamma,
        observes_start=True,
    )


# These are modules, as a saved file can name a type but not a function.
@stored_as("problems.Drive")
class _Drive(eqx.Module):
    def __call__(self, state: Float[Array, " 2"], action: Float[Array, " 2"]) -> Float[Array, " 2"]:
        return state + action


@stored_as("problems.Distance")
class _Distance(eqx.Module):
    """The norm, whose slope is taken to be 0 at the beacon."""

    beacon: Float[Array, " 2"]

    def __call__(self, state: Float[Array, " 2"]) -> Float[Array, ""]:
        square = jnp.square(state - self.beacon).sum()
        return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))

"""Linear dynamics with Gaussian noise and a quadratic reward."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import array_module, dot, float_dtype, to_device
from ..._numerics.triangles import square_root, symmetric
from ...core import Box, Normal, Problem, Step
from ...core._errors import as_count
from ...core._pytrees import default, overrides
from .._checks.validation import Table, as_array, checked_discount, refuse

Matrix = Float[Array, "rows columns"]

# The sign that makes each symmetric matrix positive semidefinite.
_SIGNS = {"Rs": -1, "Ra": -1, "noise_cov": 1, "start_cov": 1}


class GaussianDynamics(Problem):
    """The base of models whose real state starts and moves with Gaussian noise."""

    start_mean: eqx.AbstractVar[Float[Array, " n"]]
    start_cov: eqx.AbstractVar[Float[Array, "n n"]]

    noise = reset_noise = default(lambda self: Normal(self.start_mean.shape))

    def initial(self, noise: Float[Array, " n"]) -> Float[Array, " n"]:
        return self.start_mean + dot(square_root(self.start_cov), noise)

    def transition(self, state: Any, action: Any, noise: Float[Array, " n"]) -> Step:
        return self._gaussian_transition()(state, action, noise)

    def _prepared_transition(self) -> Any:
        own = overrides(self, GaussianDynamics, "transition")
        return self.transition if own else self._gaussian_transition()

    @abc.abstractmethod
    def _gaussian_transition(self) -> Any:
        """`transition`, with the root of the noise's covariance worked out."""

    def _store(
        self, arrays: dict[str, Any], shapes: Any, n: int, dtype: Any, gamma: Any, horizon: Any
    ) -> None:
        """Check and keep the numbers. A matrix is `[n, n]` unless `shapes` has it."""
        for name, array in arrays.items():
            shape = ({"start_mean": (n,)} | shapes).get(name, (n, n))
            setattr(self, name, to_device(_checked_matrix(name, array.astype(dtype), shape), dtype))
        self.gamma = to_device(checked_discount(gamma), dtype)
        self.horizon = None if horizon is None else as_count("horizon", horizon)  # pyright: ignore[reportAttributeAccessIssue]


class LinearQuadratic(GaussianDynamics):
    """`s' = Ts s + Ta a + w`, with reward `s.Rs s + a.Ra a` (book, section 7.8).

    A number given for a square matrix stands for that multiple of the identity.

    Args:
        Ts: How the state moves, `[n, n]`.
        Ta: How the action moves it, `[n, m]`.
        Rs: The reward of a state, negative semidefinite. Only its symmetric part counts.
        Ra: The same for an action, `[m, m]`.
        noise_cov: The covariance of the Gaussian noise `w`.
        gamma: The discount.
        horizon: The number of steps, or `None` for no end.
        start_mean: The mean of the first state.
        start_cov: Its covariance.

    Example:
        >>> import admjax as adm
        >>> model = adm.LinearQuadratic([[1, 1], [0, 1]], [[0.5], [1]], -1, -0.5)
        >>> [round(gain, 3) for gain in adm.solve(model).L[0].tolist()]
        [-0.505, -1.125]
    """

    Ts: Float[Array, "n n"]
    Ta: Float[Array, "n m"]
    Rs: Float[Array, "n n"]
    Ra: Float[Array, "m m"]
    noise_cov: Float[Array, "n n"]
    gamma: Float[Array, ""]
    horizon: int | None = eqx.field(static=True)
    start_mean: Float[Array, " n"]
    start_cov: Float[Array, "n n"]

    def __init__(
        self,
        Ts: Table,
        Ta: Table,
        Rs: Table,
        Ra: Table,
        noise_cov: Table = 0.0,
        gamma: Any = 1.0,
        horizon: int | None = None,
        *,
        start_mean: Table = 0.0,
        start_cov: Table = 1.0,
    ) -> None:
        given = {"Ts": Ts, "Ta": Ta, "Rs": Rs, "Ra": Ra, "noise_cov": noise_cov}
        given |= {"start_mean": start_mean, "start_cov": start_cov}
        dtype = float_dtype(*jax.tree.leaves(given), gamma)
        arrays = {name: as_array(name, value) for name, value in given.items()}
        n = next((len(array) for name, array in arrays.items() if array.ndim and name != "Ra"), 1)
        m = arrays["Ta"].shape[-1] if arrays["Ta"].ndim == 2 else n
        self._store(arrays, {"Ta": (n, m), "Ra": (m, m)}, n, dtype, gamma, horizon)

    @property
    def observation_space(self) -> Box:
        return unbounded(self.start_mean.shape, self.gamma.dtype)

    @property
    def action_space(self) -> Box:
        return unbounded(self.Ra.shape[:1], self.gamma.dtype)

    def _gaussian_transition(self) -> Any:
        spread = square_root(self.noise_cov)

        def transition(state: Array, action: Array, noise: Array) -> Step:
            state, action = jnp.asarray(state), jnp.asarray(action)
            reward = dot(state, dot(self.Rs, state)) + dot(action, dot(self.Ra, action))
            state = dot(self.Ts, state) + dot(self.Ta, action) + dot(spread, noise)
            return Step(state, reward, jnp.bool_(False))

        return transition


def unbounded(shape: tuple[int, ...], dtype: Any) -> Box:
    """All real arrays of one shape."""
    return Box(*np.array([-np.inf, np.inf], dtype), shape=shape)


def is_valid(model: LinearQuadratic) -> Bool[Array, ""]:
    """The constructor's checks, on the device, for a model whose numbers were traced."""
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model)]
    signed = [_is_semidefinite(sign * getattr(model, name)) for name, sign in _SIGNS.items()]
    return jnp.stack([*finite, *signed, model.gamma >= 0, model.gamma <= 1]).all()


def _checked_matrix(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    """The argument `name` in full, where a number stands for a multiple of the identity."""
    xp = array_module(array)
    refuse(~xp.isfinite(array).all(), lambda: f"{name} must be finite, but it is {array}.")
    if array.ndim == 0:
        array = array * (xp.eye if len(shape) == 2 else xp.ones)(shape[0], dtype=array.dtype)
    if name == "Ta" and array.shape == shape[:1]:
        raise ValueError(f"Ta has a column for each action: give it the shape {(*array.shape, 1)}.")
    if array.shape != shape or not array.size:
        raise ValueError(f"{name} must be a number or have shape {shape}, not {array.shape}.")
    if xp is np and name in _SIGNS:
        if _SIGNS[name] > 0 and abs(array - array.T).max() > 1e-4 * abs(array).max():
            raise ValueError(f"{name} is a covariance, so it must be symmetric.")
        if not _is_semidefinite(_SIGNS[name] * array):
            raise ValueError(
                f"{name} is a covariance, so it must be positive semidefinite."
                if _SIGNS[name] > 0
                else f"{name} must be negative semidefinite. It is a reward, so negate a cost."
            )
    return array


def _is_semidefinite(matrix: Any) -> Any:
    slack = 16 * len(matrix) * np.finfo(matrix.dtype).eps
    if isinstance(matrix, Array):
        # The shift is larger than the host's allowance, so what a constructor passed, passes.
        shift = 2 * slack * jnp.linalg.norm(matrix) * jnp.eye(len(matrix), dtype=matrix.dtype)
        return jnp.isfinite(square_root(matrix + shift)).all()
    values = np.linalg.eigvalsh(symmetric(matrix))
    return values[0] >= -slack * abs(values).max()

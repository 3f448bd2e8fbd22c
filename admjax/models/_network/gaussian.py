"""Multivariate Gaussian distributions over named variables."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.arrays import array_module, dot, float_dtype, to_device
from ..._numerics.triangles import cholesky, solve_lower
from ...core._errors import as_count, raise_if
from ...core._pytrees import summary
from .._checks.validation import HARMLESS, Table, as_array, refuse, refuse_rounding, rounding
from .._labels.labels import Labels, offer
from .structure import Variables, as_variables

_NOT_VALID = "A Gaussian needs a finite mean, and a cov that is symmetric and positive definite."


class Gaussian(eqx.Module):
    """The density `exp(-(x - mean) cov^-1 (x - mean) / 2) / sqrt(det(2 pi cov))` (section 2.3).

    `admjax.networks.infer` conditions it on some of its variables.

    Args:
        mean: The mean, `[n]`.
        cov: The covariance, `[n, n]` and positive definite.
        variables: A name for each of the `n` variables. By default they are the indices.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.models.Gaussian([0, 0], [[1, 0], [0, 1]]).log_prob([0, 0])), 3)
        -1.838
    """

    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    variables: Labels = eqx.field(static=True)

    __repr__ = summary

    def __init__(self, mean: Table, cov: Table, variables: Variables | None = None) -> None:
        dtype = float_dtype(*jax.tree.leaves([mean, cov]))
        centre, spread = as_array("mean", mean), as_array("cov", cov)
        if centre.ndim != 1 or not centre.size or spread.shape != 2 * centre.shape:
            raise ValueError(
                f"mean and cov must have shapes [n] and [n, n], not {centre.shape} and "
                f"{spread.shape}."
            )
        self.variables = as_variables(range(len(centre)) if variables is None else variables)
        if len(self.variables) != len(centre):
            raise ValueError(f"There are {len(self.variables)} variables but {len(centre)} means.")
        self.mean, self.cov = to_device(centre, dtype), to_device(spread, dtype)
        if array_module(self) is np:
            require_precision(centre, spread, self.variables, dtype)
            refuse(~_root(self, np)[1], lambda: _NOT_VALID)

    def log_prob(self, x: Float[Any, "*points n"] | Table) -> Float[Array, "*points"]:
        """The log density at one point or at many. A mapping or a data frame is read by name."""
        points = as_points("x", x, self.variables)
        xp = array_module(self, points)
        if points.shape[-1:] != self.mean.shape:
            raise ValueError(f"x must end in an axis of {len(self.mean)}, not be {points.shape}.")
        raise_if(~xp.isfinite(points).all(), lambda: "x must be finite.")
        offsets = points.reshape(-1, len(self.mean)).T - xp.asarray(self.mean)[:, None]
        log_density = whitened(checked_root(self, xp), offsets)[1]
        return to_device(log_density.reshape(points.shape[:-1]), self.mean.dtype)

    def sample(self, key: PRNGKeyArray, samples: int) -> Float[Array, "samples n"]:
        """Independent draws."""
        shape = as_count("samples", samples), len(self.mean)
        root = to_device(checked_root(self, array_module(self)), self.mean.dtype)
        return self.mean[None] + dot(jax.random.normal(key, shape, self.mean.dtype), root.T)


def require_precision(mean: Any, cov: Any, variables: Labels, dtype: Any) -> None:
    """Refuse a valid Gaussian that would be another once rounded to `dtype`."""
    try:
        root = np.linalg.cholesky(np.asarray(cov, float))
    except np.linalg.LinAlgError:
        return
    # Each variable is measured against its spread given those before it.
    with np.errstate(all="ignore"):
        white = np.linalg.inv(root)
        shifts = abs(white @ rounding(mean, dtype))
        stretches = abs((white @ rounding(cov, dtype) * white).sum(1))
    refuse_rounding(shifts > HARMLESS, dtype, lambda at: f"the mean of {variables[at]!r}")
    refuse_rounding(
        (stretches > 4 * HARMLESS) & (np.diag(root) ** 2 > 1e-12 * np.diag(cov)),
        dtype,
        lambda at: f"the variance of {variables[at]!r} given the others",
    )


def as_points(what: str, points: Any, variables: Labels) -> Float[Any, "*points n"]:
    """An array as it is, or named columns stacked in the order of `variables`."""
    if not (isinstance(points, Mapping) or hasattr(points, "columns")):
        return as_array(what, points)
    for name in variables:
        if name not in points:
            raise ValueError(f"{what} has no column {name!r}. {offer(name, list(points))}")
    columns = [as_array(repr(name), points[name]) for name in variables]
    if len(shapes := {column.shape for column in columns} - {()}) > 1:
        raise ValueError(f"The columns of {what} must have one shape, not {sorted(shapes)}.")
    xp = array_module(columns)
    return xp.stack(xp.broadcast_arrays(*columns), -1)


def checked_root(gaussian: Gaussian, xp: Any) -> Any:
    """The Cholesky factor of the covariance. An invalid model raises, also under `jit`."""
    root, valid = _root(gaussian, xp)
    raise_if(~valid, lambda: _NOT_VALID)
    return root


def whitened(root: Any, offsets: Any) -> tuple[Any, Any]:
    """`root^-1 offsets`, and the log density of each column of offsets from the mean."""
    xp = array_module(root, offsets)
    white = solve_lower(root, offsets)
    log_scale = xp.log(xp.diag(root)).sum() + len(root) * math.log(2 * math.pi) / 2
    return white, -(white**2).sum(0) / 2 - log_scale


def _root(gaussian: Gaussian, xp: Any) -> tuple[Any, Any]:
    dtype = np.float64 if xp is np else gaussian.cov.dtype
    mean, cov = xp.asarray(gaussian.mean), xp.asarray(gaussian.cov, dtype)
    try:
        root = cholesky(cov)
    except np.linalg.LinAlgError:
        return cov, np.False_
    with np.errstate(invalid="ignore"):
        spread = xp.sqrt(xp.diag(cov))
        symmetric = (abs(cov - cov.T) <= 1e-4 * xp.outer(spread, spread)).all()
    return root, symmetric & xp.isfinite(mean).all() & (xp.diag(root) > 0).all()

"""Gaussians and kernel densities fitted to real data (book, sections 4.1 and 4.3)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, float_dtype, to_device
from ..._numerics.summation import accurate_sum, summed_products
from ..._numerics.xla.programs import jit
from ...core._errors import as_real, raise_if
from ...models import Gaussian
from ...models._checks import Table, as_array, refuse, rounding
from ...models._labels import Labels
from ...models._network import as_points, require_precision
from .._cases import Data, columns_of
from .._exact.arithmetic import long_sum

# Pairs of a point and a record that `kernel_density` holds at once.
_PAIRS = 2**22


def fit_gaussian(data: Data) -> Gaussian:
    """The maximum likelihood Gaussian: the sample mean, and the covariance divided by the count.

    Args:
        data: `[records]`, `[records, variables]`, or columns by name, as in a data frame.
    """
    records, names = _records(data)
    xp = array_module(records)
    mean = long_sum(records.T) / len(records)
    offsets = records - mean[None]
    cov = (offsets.T @ offsets if xp is np else summed_products(offsets, offsets)) / len(records)
    dtype = float_dtype(*jax.tree.leaves(data))
    if xp is np and getattr(data, "dtype", None) != dtype:
        require_precision(mean, cov, names or Labels(range(len(mean))), dtype)
    try:
        return Gaussian(to_device(mean, dtype), to_device(cov, dtype), names)
    except ValueError:
        raise ValueError(
            "The data has no spread in some direction: there are too few records, or a column is "
            "constant or follows from the others."
        ) from None


def kernel_density(data: Data, at: Table, *, bandwidth: Any) -> Float[Array, "*points"]:
    """The mean of Gaussian bumps, one on each record, at some points (book, section 4.3).

    Args:
        data: As for `fit_gaussian`.
        at: The points: of any shape for data `[records]`, and otherwise `[..., variables]`
            or columns by name.
        bandwidth: The standard deviation of a bump along each axis.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.networks.kernel_density([30, 34, 29, 52, 35], 33, bandwidth=3)), 4)
        0.0735
    """
    records, names = _records(data)
    points = as_array("at", at) if names is None else as_points("at", at, names)
    dtype = float_dtype(*jax.tree.leaves([data, at]))
    if names is None and as_array("data", data).ndim == 1:
        points = points[..., None]
    if points.shape[-1:] != records.shape[1:]:
        raise ValueError(f"at must end in an axis of {records.shape[1]}, not be {points.shape}.")
    width = as_real("bandwidth", bandwidth, above=0)
    return _density(_in_two(records, dtype), _in_two(points, dtype), to_device(width, dtype))


def _in_two(values: Any, dtype: Any) -> tuple[Array, Array]:
    """Numbers in `dtype` and what rounding added, since differences matter even far from 0."""
    return to_device(values, dtype), to_device(rounding(values, dtype), dtype)


@jit
def _density(records: tuple[Array, Array], points: tuple[Array, Array], width: Array) -> Array:
    failed = ~(width > 0) | jnp.isnan(points[0]).any() | ~jnp.isfinite(records[0]).all()
    raise_if(failed, lambda: "bandwidth must be positive, and data and at must be numbers.")
    *shape, size = points[0].shape

    def one(point: tuple[Array, Array]) -> Array:
        offsets = (records[0] - point[0][None]) - (records[1] - point[1][None])
        squares = jnp.square(offsets / width).sum(1)
        bumps = jnp.exp(-squares / 2 - size * jnp.log(math.sqrt(2 * math.pi) * width))
        return accurate_sum(bumps) / len(bumps)

    flat = tuple(part.reshape(-1, size) for part in points)
    return jax.lax.map(one, flat, batch_size=max(_PAIRS // records[0].size, 1)).reshape(shape)


def _records(data: Data) -> tuple[Any, Labels | None]:
    """`[records, variables]`, and the variables' names if the data has any."""
    names = None
    if hasattr(data, "columns") or isinstance(data, dict):
        columns = columns_of(data, None)
        names = Labels(columns)
        records = as_points("data", columns, names) if names else np.zeros(0)
    else:
        records = as_array("data", data)
    if records.ndim not in (1, 2) or not records.size:
        raise ValueError(f"data must be [records] or [records, variables], not {records.shape}.")
    xp = array_module(records)
    records = records.reshape(len(records), -1).astype(float if xp is np else float_dtype(records))
    refuse(~xp.isfinite(records), lambda row, _: f"The data is missing or not finite in row {row}.")
    return records, names

"""Conditioning a Gaussian (book, section 3.9)."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from ..._numerics.arrays import array_module, dot, to_device
from ..._numerics.triangles import cholesky
from ...core._errors import raise_if
from ...core._pytrees import summary
from ...models import Gaussian
from ...models._labels import Labels
from ...models._network import Variables, as_points, checked_root, positions, whitened
from .._cases import Data, columns_of


class GaussianPosterior(eqx.Module):
    """What `infer` returns for a `Gaussian`.

    Attributes:
        mean: The mean of the query variables, in the order asked, for each case.
        cov: Their covariance, which is the same in every case.
        log_evidence: The log density of the evidence.
    """

    mean: Float[Array, "*cases query"]
    cov: Float[Array, "query query"]
    log_evidence: Float[Array, "*cases"]

    __repr__ = summary


def condition(model: Gaussian, query: Variables, evidence: Data) -> GaussianPosterior:
    """The mean `m_a + S_ab S_bb^-1 (x_b - m_b)` and the covariance `S_aa - S_ab S_bb^-1 S_ba`."""
    columns = columns_of(evidence, model.variables)
    given = {name: each for name, each in columns.items() if each is not None}
    a, b = (np.array(positions(model.variables, names), int) for names in (query, list(given)))
    xp, dtype = array_module(model, given), model.mean.dtype
    checked_root(model, xp)
    mean, cov = (xp.asarray(x, float if xp is np else dtype) for x in (model.mean, model.cov))
    results = mean[a], cov[a][:, a], 0
    if given:
        points = as_points("the evidence", given, Labels(given))
        values = xp.moveaxis(points, -1, 0).astype(mean.dtype)
        faults = ~xp.isfinite(values).reshape(len(b), -1).all(1)

        def describe(faults: np.ndarray) -> str:
            return (
                f"{model.variables[b[np.argmax(faults)]]!r} is missing or not finite. All the "
                "cases of a Gaussian must observe the same variables."
            )

        raise_if(faults.any(), describe, faults)
        root, shape = cholesky(cov[b][:, b]), values.shape[1:]
        white, log_density = whitened(root, values.reshape(len(b), -1) - mean[b, None])
        gain, times = whitened(root, cov[b][:, a])[0], np.matmul if xp is np else dot
        results = (
            (mean[None, a] + times(white.T, gain)).reshape(*shape, len(a)),
            cov[a][:, a] - times(gain.T, gain),
            log_density.reshape(shape),
        )
    return GaussianPosterior(*(to_device(result, dtype) for result in results))

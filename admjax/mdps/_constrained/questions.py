"""The checks that questions about several objectives share."""

from typing import Any

import numpy as np
from jaxtyping import Array

from ..._numerics.arrays import array_module, stop_gradients, to_device
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from ...core._iteration import Status
from ...models import DiscreteMDP, SparseMDP, to_sparse
from ...models._checks import refuse
from ...models._mdp import is_stored, require_finite
from .._model.failures import raise_failure
from .._model.reading import read_problem


def endless_tables(mdp: FiniteProblem, average: Any) -> DiscreteMDP | SparseMDP:
    """The problem as a stored model, which must have no horizon."""
    require_finite(mdp)
    if not isinstance(average, bool | np.bool_):
        raise TypeError(f"average must be True or False, not {average!r}.")
    if mdp.horizon is not None:
        raise ValueError(
            f"This is for an unlimited number of steps, but the problem has a horizon of "
            f"{mdp.horizon}. Use replace(problem, horizon=None)."
        )
    if np.shape(mdp.gamma) != ():
        raise ValueError("This holds many models. Use batch or jax.vmap.")
    return mdp if is_stored(mdp) else to_sparse(mdp)  # pyright: ignore[reportReturnType]


def paid_tables(model: Any, name: str, tables: Any) -> Array:
    """`tables[n, s, a]` in the model's type, with 0 wherever nothing is paid."""
    xp, dtype = array_module(tables, model.terminal, model._mask), model.gamma.dtype
    used = ~xp.asarray(model.terminal)[None, :, None]
    used = used if model._mask is None else used & xp.asarray(model._mask)[None]
    tables = xp.where(used, tables, 0)

    def describe(index: int, *at: int) -> str:
        which = f"{name}[{index}]" if len(tables) > 1 else name
        return (
            f"{which} must be finite in {dtype}, not {tables[index, *at]:g} at {model._pair(*at)}."
        )

    refuse(~(abs(tables) <= np.finfo(dtype).max), describe)
    return to_device(tables, dtype)


def raise_if_invalid(model: Any) -> None:
    """Name the fault of a model that no constructor could check."""
    raise_failure(model, _status(stop_gradients(model)), model.gamma.dtype)


@filter_jit
def _status(model: Any) -> Status:
    return read_problem(model)[1]

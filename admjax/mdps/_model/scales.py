"""Each state's own scale, on which its value should be accurate.

A state's scale is the size of the terms that its backup adds up. If a backup changes every state
by at most a share `r` of its scale, the error of a state is at most `r` times the discounted sum
of the scales that it goes on to visit. Values that it does not visit play no part.
"""

import jax.numpy as jnp

from ..._numerics.arrays import unit_roundoff
from ..._numerics.control import run_if
from ..._numerics.reductions import extremes, magnitude
from ...models._operators import Scalar, Table, Values
from .model import Model

# A value this far below the smallest reward counts as 0, which it may approach without end.
_NEGLIGIBLE = 1e-12


def term_sizes(model: Model, U: Values, Q: Table) -> Table:
    """`|R| + gamma T |U|`, given `Q = lookahead(U)`; 0 where an action is not available."""
    [(least, greatest)] = extremes(U)

    def without_cancelling(carry: tuple[Values, Table]) -> tuple[Values, Table]:
        sizes = abs(carry[0])
        return sizes, model.gamma * model.expect(sizes)

    _, later = run_if((least < 0) & (greatest > 0), without_cancelling, (U, abs(Q - model.R)))
    return jnp.where(model.available, abs(model.R) + later, 0)


def least_scale(model: Model) -> Scalar:
    """The scale below which no more accuracy is sought."""
    [(smallest, _)] = extremes(jnp.where(model.R == 0, jnp.inf, abs(model.R)))
    dtype = model.R.dtype
    # Below this the changes would underflow before they were small enough.
    lowest = 64 * float(jnp.finfo(dtype).tiny) / unit_roundoff(dtype)
    return jnp.maximum(_NEGLIGIBLE * jnp.where(jnp.isinf(smallest), 1, smallest), lowest)


def relative_change(change: Values, scales: Values, least: Scalar) -> Scalar:
    """The largest share of its own scale by which a value changed."""
    return magnitude(change / jnp.maximum(scales, least))

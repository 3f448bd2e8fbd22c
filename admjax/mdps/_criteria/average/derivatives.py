"""Derivatives of the gains and the bias, with the policy held fixed."""

import jax.numpy as jnp
from jaxtyping import Array

from ...._numerics.implicit import Linear, nan_unless, root, split_singular
from ....models._operators import Actions, Table, Values
from ..._model.model import Model


def gains_and_bias(
    model: Model, found: tuple[Values, Table, Values], known: tuple[Actions, Array]
) -> tuple[Values, Table, Values]:
    """The bias, its `Q` and the gains as differentiable functions of the model.

    Where the gains differ, the bias is not unique and its derivative is NaN.
    """
    (U, _, gains), (policy, converged) = found, known
    chain = model.stopping(model.terminal | ~converged).under(policy)
    equal = jnp.ptp(gains) == 0
    level = jnp.where(equal, gains[0], 0)

    def imbalance(pair: Array) -> Array:
        # Measured from their level, equal gains add nothing when a row's sum is varied.
        gains, U = pair
        drift = gains - level - chain.expect(gains - level)[:, 0]
        return jnp.stack([drift, gains + U - chain.sweep(U)])

    def solver(A: Linear, b: Array, transposed: bool) -> Array:
        """Solve `[[L, 0], [I, L]] x = b`, or its transpose, where `L = I - T` is singular."""

        def L(x: Values) -> Values:
            return A(jnp.stack([x, x]).at[int(not transposed)].set(0))[int(transposed)]

        first, second = b[::-1] if transposed else b
        _, particular = split_singular(L, first, transposed)
        limit, rest = split_singular(L, second - particular, transposed)
        x = jnp.stack([particular + limit, rest])
        return x[::-1] if transposed else x

    gains, U = root(imbalance, jnp.stack([gains, U]), solver)
    U = nan_unless(equal, U - U[jnp.argmax(model.terminal)])
    return U, model.lookahead(U) - gains[:, None], gains

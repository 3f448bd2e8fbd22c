"""The loop on which `kernel_trial.py` tries a new XLA. It has every kind of operation allowed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .one_kernel import LARGEST_REDUCTION, as_one_kernel
from .programs import jit

_OF_REALS = """
    abs ceil cos erf_inv exp expm1 floor log log1p logistic neg round rsqrt sign sin sqrt square
    tanh
""".split()  # noqa: SIM905
_OF_PAIRS = "add div eq ge gt le lt max min mul ne pow rem sub".split()  # noqa: SIM905
_OF_WORDS = """
    bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical
""".split()  # noqa: SIM905


def sample(table: Array) -> Array:
    """Updates a row at a time, for a number of trips that XLA cannot foresee."""

    def update(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        step, table = carry
        x = lax.clamp(np.float32(0.1), table[step], np.float32(0.9))
        words = lax.bitcast_convert_type(x, jnp.uint32)
        key = jax.random.key_data(jax.random.wrap_key_data(words[:2], impl="threefry2x32"))
        order = lax.iota("int32", len(x))[::-1]
        parts = [
            *(getattr(lax, name)(x) for name in _OF_REALS),
            *(getattr(lax, name)(x, x[order]) for name in _OF_PAIRS),
            *(getattr(lax, name)(words, lax.clz(~words) + 3) > 9 for name in _OF_WORDS),
            *(
                x**3,
                lax.is_finite(x),
                x.cumsum(),
                lax.cummax(x),
                jax.nn.relu(x),
                jnp.pad(key, 3) > 0,
            ),
            *(
                jnp.concatenate(jnp.split(x, 2)),
                x.reshape(2, -1).T.ravel(),
                x[x.argmax() - x.argmin()],
            ),
            *(
                table.ravel()[:LARGEST_REDUCTION].mean(),
                x.max(),
                x.min(),
                (x > 0).all(),
                (x > 1).any(),
            ),
            lax.scan(lambda total, one: (total + one, total), x[0], x)[1],
            lax.cond(x[0] > 0.5, jnp.negative, jnp.abs, x),
        ]
        row = jnp.stack([jnp.broadcast_to(part, x.shape).astype(x.dtype) for part in parts]).mean(0)
        return step + 1, lax.dynamic_update_index_in_dim(table, row, step + 1, 0)

    return lax.while_loop(lambda c: c[0] < 4 + table[0, 0], update, (jnp.int32(0), table))[1]


def compare() -> None:
    """Raises, or ends the process, unless the kernel gives what the plain loop does."""
    table = np.linspace(0.2, 0.8, 4096, dtype=np.float32).reshape(-1, 8)
    marked, plain = jit(lambda table: (as_one_kernel(sample, table), sample(table)))(table)
    np.testing.assert_allclose(marked, plain, rtol=1e-4)

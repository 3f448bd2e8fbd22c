"""What admjax assumes of JAX and HiGHS. A release that breaks one of these must be ruled out."""

import jax
import jax.numpy as jnp
import numpy as np

from admjax._numerics.arrays import largest


def test_a_product_with_a_broadcast_operand(precision):
    """JAX 0.10.2 and 0.11 get this wrong on a CPU. `vmap` of a `cond` makes such copies."""
    rng = np.random.default_rng(0)
    points, table = rng.random((3, 2304, 2), precision), rng.random((3, 2), precision)

    def best(points, table):
        copies = jnp.broadcast_to(table, (3, 3, 2))
        return jnp.einsum("bmk,bnk->bmn", points, copies, precision="highest").max(2)

    np.testing.assert_allclose(jax.jit(best)(points, table), (points @ table.T).max(2), rtol=1e-5)


def test_a_large_maximum_keeps_its_nan(precision):
    values = np.ones((8192, 4), precision)
    values[7, 1] = np.nan
    whole, rows, summed = jax.jit(lambda x: (largest(x), largest(x, 1), jnp.maximum(x, 0).sum()))(
        values
    )
    assert np.isnan(whole) and np.isnan(summed)
    np.testing.assert_array_equal(rows, values.max(1))

"""What admjax assumes of JAX and HiGHS. A release that breaks one of these must be ruled out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from admjax._numerics.arrays import largest
from admjax._numerics.linear_program import minimize, minimize_with_prices
from admjax._numerics.random.threefry import key_words
from admjax.pomdps._exact.envelope import _OPTIONS, Envelope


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


def test_a_legacy_key_is_the_typed_one():
    assert key_words(jax.random.PRNGKey(5)) == key_words(jax.random.key(5))


def test_a_longer_key_gives_the_same_words_in_any_batch():
    keys = jax.vmap(lambda seed: jax.random.key(seed, impl="rbg"))(np.array([1, 2, 2]))
    words = np.stack(jax.vmap(key_words)(keys), 1).tolist()
    assert words[0] != words[1] == words[2]


def least(rows, at_least):
    """The least `x >= 0` with `rows @ x >= at_least`."""
    return minimize(np.ones(1), sparse.csr_array(rows), np.array([at_least]), [0], [np.inf])


def test_highs_keeps_small_and_repeated_coefficients():
    assert least([[1e-10]], 1) == pytest.approx(1e10)
    assert least(([1.0, 1.0], [0, 0], [0, 2]), 1) == 0.5


def test_only_a_row_that_binds_has_a_price():
    rows = sparse.csr_array([[2.0], [1.0]])
    x, prices = minimize_with_prices(np.array([3.0]), rows, np.array([4.0, 1.0]), [0], [np.inf])
    assert (*x, *prices) == pytest.approx((2, 1.5, 0))


@pytest.mark.parametrize(("coefficient", "at_least"), [(1e16, 1e16), (1, 1e21), (1, np.nan)])
def test_a_row_that_highs_refuses_gives_no_answer(coefficient, at_least):
    assert least([[float(coefficient)]], at_least) is None


def test_highs_takes_the_options_of_the_envelope():
    """An option that HiGHS does not know, or finds out of range, only gives a status."""
    solver = Envelope(np.eye(2))._solver
    assert {name: solver.getOptionValue(name)[1] for name in _OPTIONS} == _OPTIONS

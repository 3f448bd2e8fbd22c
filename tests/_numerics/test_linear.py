import jax
import numpy as np

from admjax._numerics.linear import factorise_dominant


def test_a_factorisation_is_right_whether_or_not_rows_are_swapped():
    rng = np.random.default_rng(0)
    matrices, sides = rng.normal(size=(2, 5, 5)), rng.normal(size=(5, 2))
    matrices[0] += 20 * np.eye(5)

    def both(matrix):
        solve = factorise_dominant(matrix)
        return solve(sides, False), solve(sides, True)

    plain, transposed = jax.jit(jax.vmap(both))(matrices)
    np.testing.assert_allclose(matrices @ np.asarray(plain), [sides] * 2)
    np.testing.assert_allclose(matrices.mT @ np.asarray(transposed), [sides] * 2)

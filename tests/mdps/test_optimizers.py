import jax
import numpy as np
import optax
import pytest

import admjax as adm


@pytest.mark.thorough
def test_a_regression_may_use_a_line_search(key, precision):
    points = np.linspace(-1, 1, 9)[:, None]
    U = adm.mdps.NeuralRegression(adm.Box(-1, 1, (1,)), points, key=key, optimizer=optax.lbfgs())
    fitted = U.fit(points[:, 0] ** 2)
    np.testing.assert_allclose(jax.vmap(fitted)(points), points[:, 0] ** 2, atol=0.01)

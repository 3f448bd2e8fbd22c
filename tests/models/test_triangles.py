import jax
import jax.numpy as jnp
import numpy as np

import admjax as adm
from admjax import problems as P
from admjax._numerics.triangles import cholesky, solve_lower
from admjax.models._continuous.linear_quadratic import _is_semidefinite, is_valid


def test_batched_gaussian_densities_call_no_lapack():
    """Two such calls at once can hold all of XLA's threads for ever."""

    def work(variance):
        cov = variance * jnp.eye(2)
        return (
            P.kayak(obs_var=variance).observation_log_prob(jnp.ones(1), None, variance[None]),
            adm.models.Gaussian(jnp.zeros(2), cov).log_prob(jnp.ones(2)),
            is_valid(adm.LinearQuadratic(1, 1, -cov, -1)),
        )

    assert "lapack" not in jax.jit(jax.vmap(work)).lower(np.ones(3)).as_text()


def test_a_factor_and_its_solve():
    root = np.tril(np.random.default_rng(0).uniform(1, 2, (4, 4)))
    found = jax.jit(lambda cov: solve_lower(cholesky(cov), cov))(root @ root.T)
    np.testing.assert_allclose(found, root.T, atol=1e-12)


def test_the_device_and_the_host_agree_on_what_is_semidefinite(precision):
    rng, on_device = np.random.default_rng(0), jax.jit(_is_semidefinite)
    for _ in range(300):
        axes = np.linalg.qr(rng.normal(size=(4, 4)))[0] if rng.random() < 0.8 else np.eye(4)
        values = rng.choice([0, 1e-9, 1e-3, 1, 1, -1e-2], 4) * 10.0 ** rng.integers(-6, 6)
        matrix = (axes * values @ axes.T).astype(precision)
        assert on_device(matrix) == _is_semidefinite(matrix) == (values.min() >= 0)

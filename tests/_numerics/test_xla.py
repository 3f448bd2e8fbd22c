"""What the package asks of XLA, and how it chooses by device."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from admjax._numerics.xla.batching import one_at_a_time
from admjax._numerics.xla.tracing import is_outermost, under_jit


def test_only_staging_counts_as_under_jit():
    seen = []

    def look(x):
        seen.append((is_outermost(), under_jit()))
        return x

    look(1.0), jax.grad(look)(1.0), jax.jit(look).trace(1.0)
    assert seen == [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize(("platform", "in_turn"), [("cpu", True), ("cuda", False)])
def test_the_lapack_guard_follows_the_platform_that_is_compiled_for(monkeypatch, platform, in_turn):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if in_turn else "cpu")
    roots = jax.jit(jax.vmap(jax.vmap(one_at_a_time(jnp.linalg.cholesky))))
    text = roots.trace(np.ones((2, 5, 3, 3))).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.while") == 2 * in_turn


def test_the_lapack_guard_keeps_shared_arguments_and_derivatives():
    rng = np.random.default_rng(0)
    matrices, side = rng.random((2, 3, 3)) + 3 * np.eye(3), rng.random(3)

    def both(solve):
        each = jax.vmap(solve, (0, None))
        return jax.jvp(lambda matrices: each(matrices, side), (matrices,), (matrices**2,))

    found = jax.jit(lambda: (both(one_at_a_time(jnp.linalg.solve)), both(jnp.linalg.solve)))()
    chex.assert_trees_all_close(*found, rtol=1e-12)

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax._numerics.xla.backend import ACCELERATOR, CPU, tuned_for


def affine(x, tree, scale):
    return {"sum": scale * x.sum() + tree["b"], "x": x}


X, TREE = jnp.arange(10.0).reshape(2, 5), {"b": jnp.arange(5.0)}


@pytest.mark.parametrize("backend", [CPU, ACCELERATOR], ids=["cpu", "gpu"])
def test_it_gives_what_vmap_gives(backend):
    axes = (1, {"b": None})
    with tuned_for(backend):
        found, expected = (way(affine, axes)(X, TREE, scale=X[0]) for way in (adm.batch, jax.vmap))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_it_composes_with_jit_and_grad_and_closures():
    def total(scale):
        return adm.batch(lambda x: scale * x**2)(jnp.arange(3.0)).sum()

    assert jax.grad(total)(1.0) == jax.jit(total)(1.0) == 5
    assert jax.jit(lambda: total(1.0))() == 5


def test_it_follows_a_local_precision_and_compiles_once(float32, compilations):
    assert adm.batch(jnp.sin)(np.ones(3)).dtype == jnp.float32
    compilations.clear()
    adm.batch(jnp.sin)(np.zeros(3))
    assert not compilations


def test_new_shared_numbers_compile_nothing(compilations):
    scaled = adm.batch(jnp.multiply, (0, None))
    scaled(np.ones(3), 2.0)
    compilations.clear()
    assert scaled(np.ones(3), 3.0).tolist() == [3, 3, 3]
    assert not compilations


def test_a_failure_in_any_member_is_raised_every_time():
    def value(reward):
        return adm.solve(adm.DiscreteMDP([[[1]]], [[reward]], 0.5)).value

    values = adm.batch(value)
    for _ in range(2):
        np.testing.assert_allclose(values(jnp.arange(3.0)), [0, 2, 4])
        with pytest.raises(RuntimeError, match="reward at state 0, action 0"):
            values(jnp.array([0, 1, jnp.nan]))


def test_arguments_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="one length"):
        adm.batch(jnp.add)(jnp.ones(3), jnp.ones(4))


def test_a_function_is_not_kept_alive():
    def closure(table):
        return lambda x: table[x]

    table = jnp.arange(5.0)
    assert adm.batch(closure(table))(jnp.arange(2)).tolist() == [0, 1]
    table = weakref.ref(table)
    gc.collect()
    assert table() is None

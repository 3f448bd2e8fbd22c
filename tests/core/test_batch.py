import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax._numerics.xla.backend import ACCELERATOR, CPU, tuned_for
from admjax._numerics.xla.boundary import entry_point
from admjax.core._errors import message_of, raise_if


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


@pytest.mark.thorough
def test_a_function_is_not_kept_alive():
    def closure(table):
        return lambda x: table[x]

    table = jnp.arange(5.0)
    assert adm.batch(closure(table))(jnp.arange(2)).tolist() == [0, 1]
    table = weakref.ref(table)
    gc.collect()
    assert table() is None


def refuse_negative(x):
    """Checks inside a loop, a branch and a program, and again in a `vmap` of the library's own."""

    def step(total, _):
        jax.lax.cond(x < 1, lambda: raise_if(x == -1, lambda: "Negative."), lambda: None)
        return total + x, None

    entry_point(jax.vmap(lambda y: raise_if(y == -2, lambda: "Negative.")))(x + jnp.zeros(2))
    return jax.jit(lambda: jax.lax.scan(step, 0.0, length=2)[0])()


def on_accelerator(function):
    def mapped(x):
        with tuned_for(ACCELERATOR):
            return adm.batch(function)(x)

    return mapped


@pytest.mark.parametrize(
    "mapped",
    [
        jax.vmap,
        lambda f: jax.jit(jax.vmap(f)),
        lambda f: jax.vmap(jax.grad(f)),
        adm.batch,
        lambda f: jax.jit(adm.batch(f)),
        lambda f: adm.batch(f, mesh=jax.make_mesh((1,), ("devices",))),
        on_accelerator,
    ],
    ids=["vmap", "jit of vmap", "vmap of grad", "batch", "jit of batch", "mesh", "gpu"],
)
def test_an_error_names_the_member(mapped):
    function = mapped(refuse_negative)
    for index, fault in (3, -1), (1, -2):
        with pytest.raises(RuntimeError) as caught:
            jax.block_until_ready(function(np.where(np.arange(5) == index, fault, 1.0)))
        assert message_of(caught.value) == f"In member {index} of the batch: Negative."
    with contextlib.suppress(RuntimeError):  # JAX keeps the error of a callback until it is asked.
        jax.effects_barrier()


def test_an_error_names_the_member_of_nested_batches():
    with pytest.raises(RuntimeError, match=r"In member \(1, 2\) of the batch: Negative"):
        jax.vmap(jax.vmap(refuse_negative))(np.array([[1.0, 1, 1], [1, 1, -1]]))


@pytest.mark.thorough
@pytest.mark.parametrize("mapped", [jax.vmap, adm.batch])
def test_a_solve_names_the_model_that_is_invalid_or_unconverged(mapped):
    def value(stay, reward):
        model = adm.DiscreteMDP([[[stay, 0.0]], [[0.0, 1.0]]], [[reward], [0.0]], 0.9)
        return adm.mdps.value_iteration(model, max_iterations=3).value

    values = mapped(jax.tree_util.Partial(value))
    with pytest.raises(RuntimeError, match="member 2 of the batch: The model is not valid"):
        values(np.array([1, 1, 0.5]), np.zeros(3))
    with pytest.raises(RuntimeError, match="member 1 of the batch: Not converged"):
        values(np.ones(3), np.array([0.0, 1, 0]))

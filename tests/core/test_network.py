import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm

RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.normal(size=(2, 128, 3))
WEIGHTS = tuple(RANDOM.normal(size=shape) for shape in [(3, 6), (6, 5), (5, 2)])


def by_network(weights, inputs):
    space = adm.Box(-1.0, 1.0, (3,))
    network = adm.Network(space, 2, hidden=(6, 5), key=jax.random.key(0))
    return (jax.vmap(eqx.tree_at(lambda it: it.weights, network, weights))(inputs) ** 2).sum()


def by_formula(weights, inputs):
    return ((jnp.tanh(jnp.tanh(inputs @ weights[0]) @ weights[1]) @ weights[2]) ** 2).sum()


def each_batch(loss):
    return jax.vmap(jax.value_and_grad(loss, (0, 1)), (None, 0))(WEIGHTS, INPUTS)


def second_order(outer, inner):
    return lambda loss: outer(inner(lambda weights: loss(weights, INPUTS[0])))(WEIGHTS)


@pytest.mark.parametrize(
    "derivative",
    [
        each_batch,
        *(
            pytest.param(second_order(outer, inner), marks=pytest.mark.thorough)
            for outer in (jax.jacfwd, jax.jacrev)
            for inner in (jax.jacfwd, jax.jacrev)
        ),
    ],
)
def test_derivatives_are_those_of_plain_matrix_products(derivative):
    ours, plain = jax.jit(lambda: (derivative(by_network), derivative(by_formula)))()
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)

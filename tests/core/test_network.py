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


def test_a_loop_of_single_calls_has_a_second_reverse_derivative():
    network = adm.Network(adm.Box(-1.0, 1.0, (3,)), 3, hidden=(), key=jax.random.key(0))
    weights = np.asarray(network.weights[0])

    def cubic(scale):
        scaled = eqx.tree_at(lambda it: it.weights, network, (scale * weights,))
        return jax.lax.scan(lambda x, _: (scaled(x), None), INPUTS[0, 0], length=3)[0].sum()

    expected = 6 * (INPUTS[0, 0] @ np.linalg.matrix_power(weights, 3)).sum()
    assert jax.jit(jax.grad(jax.grad(cubic)))(1.0) == pytest.approx(expected)


def test_an_activation_may_give_flags():
    space, key = adm.Box(-1.0, 1.0, (3,)), jax.random.key(0)
    network = adm.Network(space, 2, hidden=(6,), key=key, activation=lambda x: x > 0)
    slopes = eqx.filter_jit(eqx.filter_grad(lambda it: it(INPUTS[0, 0])[0]))(network)
    np.testing.assert_array_equal(slopes.weights[1][:, 0], INPUTS[0, 0] @ network.weights[0] > 0)

"""Solves inside loops that are differentiated twice, and in an empty batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm

LOOP = adm.SparseMDP([[[0]]], [[[1.0]]], [[1.0]], 0.5)


def twice(reward):
    return adm.solve(eqx.tree_at(lambda it: it.rewards, LOOP, reward * jnp.ones((1, 1)))).value


@pytest.mark.parametrize("outer", [jax.grad, pytest.param(jax.jacfwd, marks=pytest.mark.thorough)])
def test_a_second_derivative_through_a_loop_of_solves_is_right_or_refused(outer):
    def squares(reward):
        return jax.lax.map(lambda each: twice(each) ** 2, reward * jnp.ones(1)).sum()

    second = jax.jit(outer(jax.grad(squares)))
    if jax.__version_info__ < (0, 12):
        with pytest.raises(NotImplementedError, match=r"Use jax\.vmap"):
            second(1.0)
    else:
        assert second(1.0) == pytest.approx(8)


@pytest.mark.thorough
@pytest.mark.parametrize("nested", [False, True])
def test_the_ways_round_that_refusal_are_right(nested):
    def squares(reward):
        rewards = reward * jnp.ones(1)
        return ((jax.lax.map(twice, rewards) if nested else jax.vmap(twice)(rewards)) ** 2).sum()

    derivative = jax.jacfwd if nested else jax.grad
    assert jax.jit(derivative(derivative(squares)))(1.0) == pytest.approx(8)


def test_an_empty_batch_has_no_values():
    assert jax.eval_shape(jax.vmap(twice), np.zeros(0)).shape == (0,)


def test_a_regulator_with_a_horizon_has_a_second_reverse_derivative():
    def value(scale):
        one = jnp.ones((1, 1))
        model = adm.LinearQuadratic(scale * one, one, -one, -one, noise_cov=one, horizon=4)
        return adm.mdps.lqr(model).value

    def by_recursion(scale):
        cost = total = 0.0
        for _ in range(4):
            total, cost = total + cost, 1 + scale**2 * cost / (1 + cost)
        return -total - cost

    found, expected = (jax.jit(jax.grad(jax.grad(f)))(0.9) for f in (value, by_recursion))
    assert found == pytest.approx(expected)

"""Implicit derivatives against central differences and closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, K, S, central_difference, random_case
from sweeps import thorough_but

import admjax as adm
from admjax import mdps


def smooth_case(seed, terminal):
    """A case with no ties and no zeros, so that its values are smooth in every direction."""
    rng = np.random.default_rng(seed)
    case = random_case(seed, terminal=terminal, rewards=lambda rng: -rng.random((S, A, K)))
    successors = case.successors.copy()
    successors[..., 0] = ((np.arange(S) + 1) % S)[:, None]
    return case._replace(successors=successors, probs=rng.dirichlet(np.full(K, 5.0), (S, A)))


def finite(Q):
    return jnp.where(jnp.isfinite(Q), Q, 0)


def everything(solution):
    return solution.value + jnp.sin(solution.U).sum() + jnp.cos(finite(solution.Q)).sum()


def soft(model, scale):
    solution = mdps.soft_value_iteration(model, temperature=scale, tol=1e-12)
    return everything(solution) + (solution.policy**2).sum()


def softmax_policy(model, scale):
    logits = jnp.where(model.mask, scale * jnp.arange(S * A).reshape(S, A) / 9, -jnp.inf)
    return everything(adm.evaluate(model, jax.nn.softmax(logits), tol=1e-12))


def occupancy(model, scale):
    return jnp.sin(mdps.occupancy(model, adm.RandomPolicy())).sum()


OBJECTIVES = {
    "dense": ("dense", 0.9, 0, lambda model, _: everything(adm.solve(model))),
    "sparse": ("sparse", 0.9, 0, lambda model, _: everything(adm.solve(model, tol=1e-12))),
    "table-free": ("table_free", 0.9, 1, lambda model, _: everything(adm.solve(model, tol=1e-12))),
    "undiscounted": ("sparse", 1.0, 1, lambda model, _: everything(adm.solve(model))),
    "horizon": ("sparse", 0.9, 1, lambda model, _: everything(adm.solve(model, horizon=7))),
    "average": (
        "sparse",
        1.0,
        0,
        lambda model, _: everything(adm.solve(model, average=True, tol=1e-13)),
    ),
    "soft": ("sparse", 0.9, 1, soft),
    "policy": ("sparse", 0.9, 0, softmax_policy),
    "occupancy": ("dense", 0.9, 1, occupancy),
}


@pytest.mark.parametrize(
    "name", thorough_but(OBJECTIVES, {"sparse", "undiscounted", "horizon", "average", "policy"})
)
def test_both_modes_match_central_differences(name):
    form, gamma, terminal, objective = OBJECTIVES[name]
    case, rng = smooth_case(1, terminal), np.random.default_rng(2)
    point = {"probs": case.probs, "rewards": case.rewards, "gamma": gamma, "scale": 0.7}
    direction = {key: rng.normal(size=np.shape(value)) for key, value in point.items()}
    direction["probs"] -= direction["probs"].mean(-1, keepdims=True)
    direction["gamma"] *= gamma < 1
    point, direction = jax.tree.map(jnp.asarray, (point, direction))

    def function(x):
        varied = case._replace(probs=x["probs"], rewards=x["rewards"])
        model = varied.table_free(x["gamma"]) if form == "table_free" else varied.sparse(x["gamma"])
        return objective(adm.models.to_dense(model) if form == "dense" else model, x["scale"])

    @jax.jit
    def with_derivatives(x):
        value, forward = jax.linearize(function, x)
        (gradient,) = jax.linear_transpose(forward, x)(1.0)
        return (
            value,
            forward(direction),
            sum(map(jnp.vdot, gradient.values(), map(direction.get, gradient))),
        )

    expected = central_difference(lambda x: with_derivatives(x)[0], point, direction)
    _, forward, reverse = with_derivatives(point)
    assert abs(expected) > 0.01
    np.testing.assert_allclose([forward, reverse], expected, rtol=1e-5)


@pytest.mark.thorough
def test_the_entries_of_T_are_free():
    case = smooth_case(3, terminal=1)
    model = case.dense(0.9)
    solution = adm.solve(model)
    gradient = jax.grad(lambda T: adm.solve(adm.replace(model, T=T)).value)(model.T)
    policy = np.eye(A)[solution.policy]
    visits = np.linalg.solve(np.eye(S) - 0.9 * np.einsum("sa,sat->ts", policy, case.T), model.start)
    weights = (visits * ~case.terminal)[:, None] * policy
    np.testing.assert_allclose(
        gradient, 0.9 * weights[..., None] * np.asarray(solution.U)[None, None], atol=1e-9
    )

    def value(T):
        return adm.solve(eqx.tree_at(lambda model: model.T, model, T)).value

    growth = central_difference(value, model.T, model.T, 1e-6)
    assert growth == pytest.approx(float((gradient * model.T).sum()))


def test_second_derivatives():
    def value(gamma):
        return adm.solve(adm.SparseMDP([[[1]], [[0]]], np.ones((2, 1, 1)), [[1], [1]], gamma)).value

    assert jax.hessian(value)(0.9) == pytest.approx(2 / 0.1**3)


def test_the_gain_of_a_chain_with_two_fates():
    def gain(p, reward):
        T = jnp.array([[[0, p, 1 - p]], [[0, 1, 0]], [[0, 0, 1]]])
        return adm.solve(adm.DiscreteMDP(T, [[0], [reward], [1]], 1, start=0), average=True).gain

    value, slopes = jax.value_and_grad(gain, (0, 1))(0.25, 5.0)
    assert (value, *slopes) == pytest.approx((2, 4, 0.25))


def one_state(p, gamma=0.9, **options):
    T = jnp.array([[[p, 1 - p]], [[0, 1]]])
    model = adm.DiscreteMDP(T, [[1], [0]], gamma, start=0, terminal=[False, True])
    return mdps.value_iteration(model, **options).value


def test_a_failure_is_raised_when_only_the_derivative_is_used():
    slope = jax.jit(jax.vmap(jax.grad(one_state)))
    np.testing.assert_allclose(slope(jnp.array([0.5, 0.0])), [0.9 / 0.55**2, 0.9], rtol=1e-6)
    with pytest.raises(RuntimeError, match="at state 0, action 0, the probabilities"):
        slope(jnp.array([0.5, 1.5])).block_until_ready()
    slope(jnp.array([0.5, 0.0])).block_until_ready()


@pytest.mark.thorough
def test_an_unconverged_derivative_is_nan():
    for derivative in jax.grad, jax.jacfwd:
        assert jnp.isnan(derivative(one_state)(0.5, max_iterations=2, throw=False))


@pytest.mark.thorough
def test_one_batch_may_mix_discounted_and_undiscounted_models():
    gamma = jnp.array([0.5, 1.0])
    values, slopes = jax.vmap(jax.value_and_grad(one_state, 1), (None, 0))(0.5, gamma)
    np.testing.assert_allclose(values, 1 / (1 - gamma / 2), rtol=1e-7)
    np.testing.assert_allclose(slopes, 0.5 / (1 - gamma / 2) ** 2, rtol=1e-7)

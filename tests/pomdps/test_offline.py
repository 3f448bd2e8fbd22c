import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure
from sweeps import thorough_but

import admjax as adm
from admjax import pomdps
from admjax.pomdps._bounds.triangulation import Triangulation, _grid

BABY_OPTIMUM = np.array([[-16.305483, -38.251162], [-19.674935, -29.674935]])


def grid(n):
    x = np.linspace(0, 1, n)
    return np.stack([1 - x, x], 1)


def excess(bound):
    """How far a bound is above the crying baby's optimum, over a grid."""
    return np.asarray(bound.utility(grid(101))) - (grid(101) @ BABY_OPTIMUM.T).max(1)


@pytest.fixture(scope="module")
def baby():
    return adm.problems.crying_baby()


def test_bounds_of_the_crying_baby(baby):
    qmdp, informed = pomdps.qmdp(baby), pomdps.fast_informed_bound(baby)
    assert_figure("crying_baby.qmdp_2", pomdps.qmdp(baby, iterations=2).alphas)
    assert_figure("crying_baby.qmdp", qmdp.alphas)
    assert_figure("crying_baby.fib", informed.alphas)
    assert_figure("crying_baby.qmdp_fib_excess", [excess(qmdp).max(), excess(informed).max()])
    assert_figure("crying_baby.baws", pomdps.best_action_worst_state(baby).value)
    assert_figure("crying_baby.blind", pomdps.blind_bound(baby).alphas)
    assert qmdp.converged and not pomdps.qmdp(baby, iterations=2).converged


@pytest.mark.parametrize(
    ("name", "settings"), [("tiger", {}), ("machine_replacement", {"gamma": 0.95}), ("catch", {})]
)
def test_four_bounds(name, settings):
    methods = "qmdp", "fast_informed_bound", "blind_bound", "best_action_worst_state"
    values = jax.jit(lambda model: [getattr(pomdps, each)(model).value for each in methods])
    assert_figure(f"{name}.bounds", values(getattr(adm.problems, name)(**settings)))


@pytest.mark.thorough
def test_bounds_of_the_fork():
    fork = adm.problems.fork()
    upper = [pomdps.qmdp(fork).value, pomdps.fast_informed_bound(fork).value]
    assert_figure("fork.qmdp_fib_values", upper)
    lower = pomdps.point_based_value_iteration(fork, grid(21), iterations=300)
    assert_figure("fork.pbvi_value", lower.value)
    triangulated = pomdps.triangulated_value_iteration(fork, granularity=20, iterations=400)
    assert_figure("fork.triangulated_value", triangulated.value)
    actions = jax.jit(jax.vmap(pomdps.LookaheadPolicy(fork, lower).action))(grid(101))
    right = grid(101)[:, 1]
    assert_figure("fork.go_thresholds", [right[actions == 2].max(), right[actions == 3].min()])


def test_float32_bounds_allow_for_rounding(float32):
    # Sweeps of this model stall short of its value.
    model = adm.DiscretePOMDP([[[1.0]]], [[1.0]], [[[1.0]]], 0.999)
    exact = 1 / (1 - float(model.gamma))
    assert exact - 1 < float(pomdps.blind_bound(model).value) <= exact
    assert exact <= float(pomdps.qmdp(model).value) < exact + 1


def test_informed_bound_has_the_derivative_of_finite_differences():
    value = jax.jit(lambda p: pomdps.fast_informed_bound(adm.problems.tiger(r_listen=p)).value)
    slope = (value(-0.999) - value(-1.001)) / 0.002
    np.testing.assert_allclose(jax.grad(value)(-1.0), slope, rtol=1e-6)


def test_point_based_methods(baby, key):
    swept = pomdps.point_based_value_iteration(baby, grid(5), iterations=100)
    assert_figure("crying_baby.pbvi_shortfall", -excess(swept).min())
    settled = pomdps.point_based_value_iteration(baby, grid(5))
    assert settled.converged and abs(excess(settled)).max() < 1e-6
    for order in jax.random.split(key, 3):
        assert_figure("crying_baby.perseus_value", pomdps.perseus(baby, grid(5), key=order).value)


@pytest.mark.thorough
def test_point_based_value_is_differentiable_and_batches():
    def value(parameters):
        names = "p_become_hungry", "r_feed", "p_cry_hungry", "gamma"
        model = adm.problems.crying_baby(**dict(zip(names, parameters, strict=True)))
        return pomdps.point_based_value_iteration(model, grid(5)).value

    settings = jnp.array([[0.1, -5, 0.8, 0.9], [0.1, -5.001, 0.8, 0.9]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(settings)
    np.testing.assert_allclose(slopes[0], [-100.320117, 2.275865, 7.114504, -179.250955], atol=1e-4)
    np.testing.assert_allclose((values[0] - values[1]) / 0.001, slopes[0, 1], rtol=1e-6)


@pytest.mark.parametrize("name", ["random_belief_expansion", "exploratory_belief_expansion"])
def test_expansion_adds_successors(baby, key, name):
    beliefs = np.asarray(getattr(pomdps, name)(baby, grid(5), key=key))
    np.testing.assert_array_equal(beliefs[:5], grid(5))
    T, O = np.asarray(baby.T), np.asarray(baby.O)
    weights = np.einsum("ns,sat,ato->naot", grid(5), T, O)
    mass = weights.sum(-1, keepdims=True)
    misses = abs(weights - mass * beliefs[5:, None, None]).sum(-1) + (mass[..., 0] == 0)
    assert misses.min((1, 2)).max() < 1e-12
    assert excess(pomdps.point_based_value_iteration(baby, beliefs[5:])).max() < 1e-6


def test_exploratory_expansion_prefers_new_beliefs(key):
    # Opening a door leads back to the start, so only listening finds a new belief.
    beliefs = pomdps.exploratory_belief_expansion(adm.problems.tiger(), grid(3)[1:2], key=key)
    assert beliefs[1].max() == pytest.approx(0.85)


def test_sawtooth(baby):
    tooth = pomdps.Sawtooth([-2, -20], [[0.6, 0.4]], [-10])
    assert_figure("crying_baby.sawtooth_tooth", tooth.utility([0.8, 0.2]))
    swept = excess(pomdps.sawtooth_iteration(baby, grid(6), iterations=3))
    assert_figure("crying_baby.sawtooth_excess", swept.max())
    settled = excess(pomdps.sawtooth_iteration(baby, grid(6)))
    assert (settled >= 0).all() and (settled <= swept + 1e-9).all()


@pytest.mark.thorough
def test_triangulation(baby):
    bound = pomdps.triangulated_value_iteration(baby, granularity=10, iterations=150)
    assert_figure("crying_baby.triangulated_excess", excess(bound).max())
    vertices, weights = jax.jit(pomdps.freudenthal, static_argnums=1)(
        np.array([0.2, 0.35, 0.45]), 4
    )
    assert_figure("machine_replacement.freudenthal", np.column_stack([vertices, weights]))


def test_triangulation_reproduces_a_linear_function():
    rng = np.random.default_rng(0)
    vertices, slope = _grid(5, 3), rng.normal(size=5)
    beliefs = np.concatenate([rng.dirichlet(np.full(5, 0.2), 200), vertices])
    values = eqx.filter_jit(Triangulation(vertices, jnp.asarray(vertices @ slope), 3).utility)
    np.testing.assert_allclose(values(beliefs), beliefs @ slope, atol=1e-12)


BOUNDS = {
    "qmdp": {},
    "fast_informed_bound": {"iterations": 3},
    "blind_bound": {},
    "best_action_worst_state": {},
    "point_based_value_iteration": {"beliefs": grid(5)},
    "perseus": {"beliefs": grid(5), "key": np.zeros(2, np.uint32)},
    "sawtooth_iteration": {"beliefs": grid(5)},
    "triangulated_value_iteration": {"granularity": 4},
    "controller_gradient_ascent": {"nodes": 1, "key": np.zeros(2, np.uint32), "iterations": 9},
}


@pytest.mark.parametrize("name", thorough_but(BOUNDS, ["qmdp"]))
def test_without_throw_a_model_that_is_not_valid_gives_nan(name):
    def bound(accuracy, throw=False):
        return getattr(pomdps, name)(adm.problems.tiger(accuracy), throw=throw, **BOUNDS[name])

    found = jax.jit(jax.vmap(bound))(np.array([0.85, 1.2]))
    np.testing.assert_allclose(found.value, [bound(0.85, throw=True).value, np.nan])
    assert not found.converged[1]
    broken = getattr(pomdps, name)(jax.jit(adm.problems.tiger)(1.2), throw=False, **BOUNDS[name])
    assert np.isnan(broken.value) and not broken.converged


def test_bad_input_is_named(baby):
    with pytest.raises(RuntimeError, match="gamma < 1"):
        pomdps.qmdp(adm.replace(baby, gamma=1))
    with pytest.raises(RuntimeError, match="Belief 1 is not a distribution"):
        pomdps.point_based_value_iteration(baby, [[1, 0], [0.5, 0.4]])
    with pytest.raises(ValueError, match=r"shape \(at least 1, 2\)"):
        pomdps.sawtooth_iteration(baby, [0.5, 0.5])
    with pytest.raises(ValueError, match="is not a distribution"):
        pomdps.Sawtooth([-2, -20], [[0.6, 0.4]], [-10]).utility([3, 1])
    with pytest.raises(ValueError, match="unlimited horizon"):
        pomdps.best_action_worst_state(adm.replace(baby, horizon=3))
    with pytest.raises(ValueError, match="past the limit"):
        pomdps.triangulated_value_iteration(baby, granularity=10**9)
    with pytest.raises(TypeError, match="needs a DiscretePOMDP"):
        pomdps.blind_bound(baby.mdp)
    with pytest.raises(ValueError, match="Vector 1 has action 3"):
        pomdps.AlphaVectorPolicy(baby, BABY_OPTIMUM, [2, 3])

"""Approximate value iteration and discretisation."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names

import admjax as adm
from admjax import mdps
from admjax.mdps import approximate_value_iteration

CAR = adm.problems.mountain_car()
SPACE = CAR.observation_space
STARTS = np.concatenate([CAR.start[None], CAR.standard_starts, CAR.grid_starts])
LINE = adm.Box(-3.0, 3.0)


class Regulator(adm.Problem):
    """With the best action, `-s`, the value is `-s**2 - gamma sd**2 / (1 - gamma)`."""

    sd: jax.Array = eqx.field(converter=jnp.asarray, default=0.3)
    gamma: jax.Array = eqx.field(converter=jnp.asarray, default=0.8)
    observation_space = action_space = LINE

    def reset(self, key):
        return 1.0

    def step(self, key, state, action):
        return state + action + self.sd * jax.random.normal(key), -(state**2), False


class Table(mdps.Approximator):
    """A user's own approximator, on which the method is exact."""

    values: jax.Array
    points = property(lambda self: jnp.arange(len(self.values)))

    def __call__(self, state):
        return self.values[state]

    def fit(self, values):
        return Table(values)


@functools.cache
def solved(kind, points, iterations=400, **options):
    return approximate_value_iteration(CAR, kind(SPACE, points, **options), iterations=iterations)


@jax.jit
def drive(policy):
    """The steps from each of `STARTS`, up to 1000."""

    def step(carry):
        state, count = carry
        action = policy.act(jax.random.key(0), None, state, None)[0]
        return CAR.transition(state, action, None)[0], count + 1

    def goes_on(carry):
        return ~CAR.is_terminal(carry[0]) & (carry[1] < 1000)

    return jax.vmap(lambda start: jax.lax.while_loop(goes_on, step, (start, 0))[1])(STARTS)


@functools.cache
def steps(*arguments, **options):
    return np.asarray(drive(solved(*arguments, **options).policy))


def finest():
    return steps(mdps.MultilinearInterpolation, 201, 600)


def extra(counts):
    assert counts.max() < 1000
    return (counts - finest())[11:].mean()


def polynomial(space, points):
    return mdps.LinearRegression(space, points, mdps.PolynomialFeatures(space, 4))


SIZES = 11, 21, 41, 81
COMPUTE = {
    "steps_201": lambda: finest()[0],
    "steps_multilinear": lambda: [steps(mdps.MultilinearInterpolation, n)[0] for n in SIZES],
    "steps_simplex": lambda: [steps(mdps.SimplexInterpolation, n)[0] for n in SIZES],
    "value_41": lambda: solved(mdps.MultilinearInterpolation, 41).value,
    "standard_steps_41": lambda: steps(mdps.MultilinearInterpolation, 41)[1:11].mean(),
    "extra_steps_multilinear": lambda: extra(steps(mdps.MultilinearInterpolation, 21)),
    "extra_steps_gaussian": lambda: extra(steps(mdps.KernelSmoothing, 21, bandwidth=0.03)),
    "extra_steps_polynomial": lambda: extra(steps(polynomial, 21)),
    "arrivals_nearest": lambda: (steps(mdps.NearestNeighbors, 21)[11:] < 1000).mean(),
}
WIDER = "steps_multilinear", "steps_simplex", "arrivals_nearest"


def test_every_figure_has_a_test():
    assert sorted(f"mountain_car.{name}" for name in COMPUTE) == names("approximation")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n in WIDER)) for n in COMPUTE]
)
def test_figure(name):
    assert_figure(f"mountain_car.{name}", COMPUTE[name]())


def test_divergence_and_drift_are_reported():
    waves = mdps.LinearRegression(SPACE, 21, mdps.FourierFeatures(SPACE, 3))
    with pytest.raises(RuntimeError, match="The values diverge"):
        approximate_value_iteration(CAR, waves, iterations=400)
    found = approximate_value_iteration(CAR, waves, throw=False)
    assert found.diverged and not found.converged

    nearest = mdps.NearestNeighbors(SPACE, 21)
    with pytest.raises(RuntimeError, match="residual is still 1 after 50 sweeps"):
        approximate_value_iteration(CAR, nearest, max_iterations=50)
    assert not solved(mdps.NearestNeighbors, 21).converged


def test_a_table_gives_the_exact_solution_with_masks_and_terminal_states(key, compilations):
    rng = np.random.default_rng(0)

    def model(gamma):
        mask = np.arange(3)[None] != rng.integers(3, size=(6, 1))
        T, rewards = rng.dirichlet(np.ones(6), (6, 3)), rng.normal(size=(6, 3, 6))
        return adm.DiscreteMDP(T, rewards, gamma, start=1, terminal=np.arange(6) == 5, mask=mask)

    first = Table(jnp.zeros(6))
    for gamma in 0.9, 0.7:
        mdp, before = model(gamma), len(compilations)
        found, exact = approximate_value_iteration(mdp, first), adm.solve(mdp)
        assert gamma == 0.9 or len(compilations) == before
        np.testing.assert_allclose(found.U.values, exact.U, atol=1e-7)
        np.testing.assert_allclose(found.value, exact.value, atol=1e-7)
    act = jax.jit(jax.vmap(lambda s: found.policy.act(key, None, s, mdp.mask[s])[0]))
    np.testing.assert_array_equal(act(np.arange(5)), exact.policy[:5])


def test_sampled_successors_and_continuous_actions_find_the_closed_form(key):
    quadratic = mdps.LinearRegression(LINE, 31, mdps.PolynomialFeatures(LINE, 2))
    options = {"key": key, "samples": 400, "actions": np.linspace(-3, 3, 31)}
    found = approximate_value_iteration(Regulator(), quadratic, **options)
    np.testing.assert_allclose(found.U.theta, [-0.36, 0, -9], atol=0.04)
    states = np.linspace(-2, 2, 11)
    act = jax.jit(jax.vmap(lambda state: found.policy.act(key, None, state, None)[0]))
    np.testing.assert_allclose(act(states), -states, atol=1e-12)


@pytest.mark.thorough
def test_a_network_learns_the_values(key, float32):
    line = adm.Box(-3.0, 3.0)
    first = mdps.NeuralRegression(line, 31, key=key, hidden=(16,))
    options = {"key": key, "samples": 64, "actions": np.linspace(-3, 3, 31)}
    early, late = (
        approximate_value_iteration(Regulator(), first, iterations=n, **options) for n in (1, 30)
    )
    assert late.fit_error < early.fit_error / 3
    assert abs(late.value + 1.36) < 0.25


class Tank(adm.Problem):
    """Whole-numbered parts in a pytree: wait, or spend fuel to move on if there is any."""

    gamma, horizon, noise = 0.9, 3, adm.Uniform()
    action_space, observation_space = adm.Discrete(2), adm.Box(0.0, np.array([2.0, 3.0]))

    def initial(self, noise):
        return {"fuel": 2, "place": 0}

    def available(self, state):
        return jnp.array([True, state["fuel"] > 0])

    def outcomes(self, state, action):
        fuel, place = state["fuel"] - action, state["place"] + action * jnp.arange(2)
        return (
            jnp.array([0.3, 0.7]),
            {"fuel": jnp.full(2, fuel), "place": place.clip(0, 3)},
            -action,
        )

    def transition(self, state, action, noise):
        _, states, reward = self.outcomes(state, action)
        return jax.tree.map(lambda part: part[1 * (noise >= 0.3)], states), reward, False

    def final_reward(self, state):
        return jnp.array([0, 1, 9, 9])[state["place"]]


def tank_value(fuel, place, left):
    if not left:
        return [0, 1, 9, 9][place]
    values = [0.9 * tank_value(fuel, place, left - 1)]
    if fuel:
        stay, go = (tank_value(fuel - 1, at, left - 1) for at in (place, min(place + 1, 3)))
        values.append(-1 + 0.9 * (0.3 * stay + 0.7 * go))
    return max(values)


def test_a_horizon_over_pytree_states_that_list_their_outcomes(key):
    grid = mdps.MultilinearInterpolation(Tank.observation_space, (3, 4))
    found = approximate_value_iteration(Tank(), grid)
    exact = [tank_value(fuel, place, 3) for fuel in range(3) for place in range(4)]
    np.testing.assert_allclose(found.U.values, exact, atol=1e-12)
    np.testing.assert_allclose(found.value, tank_value(2, 0, 3))
    # Fuel costs less later, so the best policy waits first.
    act = jax.jit(lambda time: found.policy.act(key, time, Tank().initial(None), None)[0])
    assert [act(time) for time in range(4)] == [0, 1, 0, -1]

    between = adm.Box(0.0, np.array([2.0, 2.0]))
    with pytest.raises(RuntimeError, match="point 1 is no state"):
        approximate_value_iteration(Tank(), mdps.MultilinearInterpolation(between, (3, 4)))


@pytest.mark.slow
def test_the_regulator_is_solved_to_its_horizon(key):
    model, space = adm.problems.simple_regulator(), adm.Box(-1.0, 1.0)
    quadratic = mdps.LinearRegression(space, 21, mdps.PolynomialFeatures(space, 2))
    options = {"key": key, "samples": 400, "actions": np.linspace(-1, 1, 41)}
    found = approximate_value_iteration(model, quadratic, **options)
    runs = adm.rollout(model, found.policy, key=key, episodes=999)
    assert abs(found.value + 0.1551) < 0.01 and abs(runs.value + 0.1551) < 0.01


@pytest.mark.thorough
def test_a_point_outside_a_finite_problem_is_an_error():
    with pytest.raises(RuntimeError, match="point 6 is no state"):
        approximate_value_iteration(adm.problems.mountain_trail(6), Table(jnp.zeros(7)))


@pytest.mark.thorough
def test_discretising_gives_the_same_fixed_point_and_its_derivative():
    grid = mdps.SimplexInterpolation(SPACE, 11)
    car = adm.problems.mountain_car(gamma=0.95, start=(0.3, 0.02))
    found, mdp = approximate_value_iteration(car, grid), mdps.discretize(car, grid)
    exact = mdps.value_iteration(mdp)
    np.testing.assert_allclose(exact.U[:-1], found.U.values, atol=1e-6)
    np.testing.assert_allclose(exact.value, found.value, atol=1e-6)
    assert mdp.actions[2] == "right" and mdp.terminal[-1]


@pytest.mark.thorough
def test_derivatives_and_batches_through_both():
    grid = mdps.MultilinearInterpolation(SPACE, 11)
    car = functools.partial(adm.problems.mountain_car, gamma=0.95, start=(0.3, 0.02))

    def iterated(force):
        return approximate_value_iteration(car(force), grid, residual_tol=1e-12).value

    below, above = jax.vmap(iterated)(jnp.array([1e-3 - 1e-8, 1e-3 + 1e-8]))
    slope = jax.grad(lambda force: adm.solve(mdps.discretize(car(force), grid)).value)(1e-3)
    np.testing.assert_allclose(
        [slope, jax.jacfwd(iterated)(1e-3)], (above - below) / 2e-8, rtol=1e-4
    )


def test_bad_input(key):
    grid = mdps.MultilinearInterpolation(LINE, 3)
    for problem, options, message in [
        (Regulator(), {"key": key}, "pass those to try as actions="),
        (Regulator(), {"actions": [0.0]}, "needs key="),
        (Regulator(), {"actions": [0.0], "key": key, "samples": 10**8}, r"3e\+08 numbers"),
        (CAR, {}, r"Each point has shape \(\), but a state has shape \(2,\)"),
        (Regulator(), {"actions": [0.0, 4.0]}, r"actions\[1\] is 4.0, outside"),
        (adm.replace(adm.problems.delivery_drone(), horizon=3), {"iterations": 2}, "horizon of 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            approximate_value_iteration(problem, grid, **options)
    broken = eqx.tree_at(lambda car: car.force, CAR, CAR.force * np.nan)
    with pytest.raises(RuntimeError, match="a step from point 0 has a reward or a next state"):
        approximate_value_iteration(broken, mdps.MultilinearInterpolation(SPACE, 21))
    with pytest.raises(TypeError, match="key must be"):
        approximate_value_iteration(Regulator(), grid, key=0, actions=[0.0])
    with pytest.raises(TypeError, match="not Table"):
        mdps.discretize(CAR, Table(jnp.zeros(2)))

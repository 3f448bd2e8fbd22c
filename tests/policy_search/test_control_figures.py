"""The reference figures of the control problems, and of the methods on the regulator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names
from jax.tree_util import Partial

import admjax as adm
from admjax import policy_search as ps
from admjax import problems as P

REGULATOR, KEY = P.simple_regulator(), jax.random.key(0)
SLIDER = P.linear_quadratic([[1, 1], [0, 1]], [[0.5], [1]], -np.eye(2), -0.5)
TILTED = np.array([0.1, -0.2, 0.15, 1.5])
UPDATES = {"iterations": 30, "episodes": 10}


def over_runs(method, first, **options):
    runs = jax.vmap(lambda key: method(REGULATOR, first, key=key, **options).policy)
    return runs(jax.random.split(KEY, 40))


def median_value(method, theta, **options):
    found = over_runs(method, ps.LinearGaussian(*theta), **options)
    return np.median(jax.vmap(REGULATOR.exact_value)(np.stack([found.gain, found.sd], 1)))


def error(estimator):
    policy, exact = ps.LinearGaussian(-0.5, 0.5), gradient()
    options = {"estimator": estimator, "episodes": 10, "runs": 4000, "exact": exact}
    return ps.bias_and_variance(REGULATOR, policy, key=KEY, **options).absolute_error


@functools.cache
def gradient():
    return jax.jit(jax.grad(REGULATOR.exact_value))(np.array([-0.5, 0.5]))


def deterministic_gain():
    def critic(weights, s, a):
        return weights @ jnp.stack([1, s**2, (s + a) ** 2])

    found = over_runs(
        ps.deterministic_policy_gradient,
        Partial(lambda gain, key, s: gain * s, 0.0),
        iterations=50,
        episodes=5,
        action_sd=0.5,
        optimizer=ps.scaled_step(0.05),
        critic=Partial(critic, np.array([0.0, -1.0, -1.0])),
        critic_steps=1,
        critic_optimizer=ps.plain_step(0.05),
    )
    return np.median(found.args[0])


def switching_rule_steps():
    def steps(start):
        car = P.mountain_car(start=start)
        runs = adm.rollout(car, car.switching_rule((0, 0)), key=KEY, steps=200)
        return runs.lengths + runs.truncated

    return np.mean(jax.vmap(steps)(P.mountain_car().standard_starts))


def pole_steps_from_rest():
    pole, state, steps = P.cart_pole(), np.zeros(4), 0
    step = jax.jit(pole.step)
    while not pole.is_terminal(state):
        state, reward, _ = step(KEY, state, 0)
        steps += reward
    return steps


def linear_rule(key, state):
    return jnp.int32(state @ jnp.array([0.1, 0.3, 3, 1]) <= 0)


COMPUTE = {
    "mountain_car.step": lambda: P.mountain_car().step(KEY, np.array([-0.5, 0]), 2).state,
    "mountain_car.switching_rule_steps": switching_rule_steps,
    "cart_pole.step": lambda: P.cart_pole().step(KEY, TILTED, 0).state,
    "cart_pole.step_gymnasium": lambda: P.cart_pole(textbook=False).step(KEY, TILTED, 0).state,
    "cart_pole.always_right_return": pole_steps_from_rest,
    "cart_pole.random_return": lambda: (
        adm.rollout(P.cart_pole(), adm.RandomPolicy(), key=KEY, steps=500, episodes=4000).value
    ),
    "cart_pole.linear_rule_return": lambda: adm.rollout(
        P.cart_pole(), linear_rule, key=KEY, steps=1000, episodes=200
    ).returns.min(),
    "linear_quadratic.gain_5": lambda: adm.solve(SLIDER, horizon=5).L[0],
    "linear_quadratic.gain_limit": lambda: adm.solve(SLIDER).L[0],
    "linear_quadratic.value_limit": lambda: adm.solve(SLIDER).V.ravel(),
    "simple_regulator.optimal_value": lambda: REGULATOR.exact_value([-1, 0]),
    "simple_regulator.values": lambda: [REGULATOR.exact_value(x) for x in [(0, 1), (-0.5, 0.5)]],
    "simple_regulator.gradient": gradient,
    "simple_regulator.hooke_jeeves_value": lambda: median_value(
        ps.hooke_jeeves, (0, 1), episodes=30, step_size=0.75, shrink=0.75, tol=0.01
    ),
    "simple_regulator.genetic_value": lambda: median_value(
        ps.genetic_search, (0, 3), episodes=30, samples=25, elites=5, sd=0.25, iterations=10
    ),
    "simple_regulator.cross_entropy_value": lambda: median_value(
        ps.cross_entropy, (0, 3), episodes=30, samples=200, initial_sd=2**0.5, iterations=10
    ),
    "simple_regulator.evolution_value": lambda: median_value(
        ps.evolution_strategies, (0, 3), episodes=30, samples=10, iterations=50
    ),
    "simple_regulator.isotropic_value": lambda: median_value(
        ps.isotropic_evolution_strategies, (0, 3), episodes=30, samples=10, iterations=50
    ),
    "simple_regulator.likelihood_ratio_error": lambda: error(ps.likelihood_ratio),
    "simple_regulator.reward_to_go_error": lambda: error(ps.reward_to_go),
    "simple_regulator.baseline_error": lambda: error(ps.baseline_subtraction),
    "simple_regulator.natural_value": lambda: median_value(
        ps.natural_gradient, (0, 1), epsilon=0.2, damping=1e-8, **UPDATES
    ),
    "simple_regulator.trpo_value": lambda: median_value(
        ps.trpo, (0, 1), critic=False, epsilon=0.2, damping=1e-8, **UPDATES
    ),
    "simple_regulator.ppo_value": lambda: median_value(
        ps.ppo,
        (0, 1),
        critic=False,
        epochs=10,
        minibatches=1,
        max_kl=None,
        optimizer=ps.scaled_step(0.05),
        **UPDATES,
    ),
    "simple_regulator.actor_critic_value": lambda: median_value(
        ps.actor_critic,
        (0, 1),
        iterations=60,
        episodes=10,
        lam=0.5,
        optimizer=ps.scaled_step(0.1),
        critic=Partial(lambda weights, s: weights[0] + weights[1] * s**2, np.zeros(2)),
        critic_steps=1,
        critic_optimizer=ps.plain_step(0.002),
    ),
    "simple_regulator.deterministic_gain": deterministic_gain,
}


def test_every_figure_is_computed():
    assert sorted(COMPUTE) == names("control")


@pytest.mark.parametrize("name", COMPUTE)
@pytest.mark.thorough
def test_figure(name):
    assert_figure(name, COMPUTE[name]())

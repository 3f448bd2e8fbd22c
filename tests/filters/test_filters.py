"""The discrete and the particle filters, and the agent that acts on their beliefs."""

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import filters
from admjax import problems as P
from tests.figures import assert_figure
from tests.filters.examples import (
    FIVE_STEPS,
    ROVER_ACTIONS,
    ROVER_READINGS,
    Prize,
    blind_to_nothing,
)

thorough = pytest.mark.thorough


def test_tram_figures():
    exact = filters.Discrete(P.tram_loop())
    first = exact.correct(None, exact.init(), None, 1).belief
    assert_figure("tram_loop.first_reading", np.asarray(first)[[2, 0]])
    predicted = exact.predict(None, first, 0)
    assert_figure("tram_loop.prediction", np.asarray(predicted)[5])
    assert_figure("tram_loop.second_reading", exact.correct(None, predicted, None, 0).belief)

    # The start is uniform, so a move before the first reading changes nothing.
    lap = filters.run(exact, observations=[0, 0, 1, 1, 1, 0, 0, 0, 1, 0, 1, 0])
    belief = np.asarray(lap.belief)
    assert_figure("tram_loop.lap", [belief.argmax(), belief.max(), lap.log_likelihood])


def baby_fit(make, key=None):
    """The log-likelihood, the last P(hungry), and the slopes in a move and in the sensor."""

    def fit(chances):
        filter = make(P.crying_baby(p_become_hungry=chances[0], p_cry_hungry=chances[1]))
        track = filters.run(filter, actions=[0, 2, 2, 2], observations=[1, 1, 0, 0], key=key)
        belief = track.belief
        return track.log_likelihood, belief[1] if key is None else belief.histogram(2)[1]

    (value, hungry), slopes = jax.jit(jax.value_and_grad(fit, has_aux=True))(np.array([0.1, 0.8]))
    return np.array([value, hungry, *slopes])


def baby_by_hand(become=0.1, cry=0.8):
    weights = np.array([0.9, 0])
    for sensor in ([0.9, 1 - cry], [0.1, cry], [0.1, cry]):
        weights = weights @ [[1 - become, become], [0, 1]] * sensor
    return np.array([np.log(weights.sum()), weights[1] / weights.sum()])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (filters.Discrete, None),
        (filters.Particle, {}),
        (filters.Rejection, {}),
        pytest.param(filters.Particle, {"resampling": "multinomial"}, marks=thorough),
        pytest.param(filters.AdaptiveInjection, {"nu": 100}, marks=thorough),
    ],
)
def test_beliefs_likelihoods_and_their_slopes_tend_to_the_exact_ones(kind, options, key):
    value = baby_by_hand()
    slopes = [(baby_by_hand(*at)[0] - value[0]) / 1e-7 for at in [(0.1 + 1e-7,), (0.1, 0.8 + 1e-7)]]
    if options is None:
        return np.testing.assert_allclose(baby_fit(kind), [*value, *slopes], rtol=1e-5)
    found = baby_fit(lambda model: kind(model, particles=40_000, **options), key)
    np.testing.assert_array_less(abs(found - [*value, *slopes]), [0.07, 0.012, 0.25, 0.1])


@pytest.mark.thorough
def test_kayak_particles(key):
    def fit(variances):
        particle = filters.Particle(P.kayak(*variances), particles=20_000)
        track = filters.run(particle, key=key, **FIVE_STEPS)
        return track.log_likelihood, (track.beliefs.mean[0, 0], track.beliefs.cov[0, 0, 0])

    (fitted, first), slopes = jax.jit(jax.value_and_grad(fit, has_aux=True))(np.array([1.0, 4.0]))
    assert_figure("kayak.particle_mean", first[0])
    assert_figure("kayak.particle_variance", first[1])
    np.testing.assert_allclose([fitted, *slopes], [-10.608543, -0.361513, -0.240743], atol=0.05)


@thorough
def test_rover_particles(key):
    particle = filters.Particle(P.range_only_rover(), particles=20_000)
    track = filters.run(particle, actions=ROVER_ACTIONS, observations=ROVER_READINGS, key=key)
    states = np.asarray(track.beliefs.states)
    assert_figure("range_only_rover.north_probability", (states[[6, 9], :, 1] > 0).mean(1))
    assert_figure("range_only_rover.final_mean", states[-1].mean(0))


@thorough
def test_injecting_none_is_the_particle_filter(key):
    kinds = filters.Particle(P.kayak()), filters.Injection(P.kayak(), injected=0)
    plain, none = (filters.run(kind, key=key, **FIVE_STEPS) for kind in kinds)
    np.testing.assert_array_equal(plain.beliefs.states, none.beliefs.states)
    np.testing.assert_allclose(plain.log_likelihood, none.log_likelihood)


def test_injection_keeps_a_fair_sample_beside_the_new_particles(key):
    injection = filters.Injection(P.tiger(), particles=100, injected=20, source=lambda key: 1)
    belief = injection.update(key, filters.Particles(np.arange(100) // 50), 0, 0).belief
    assert np.count_nonzero(np.asarray(belief.states) == 0) == 0.85 * 80


@thorough
def test_adaptive_injection_waits_for_the_rover_to_be_moved(key):
    readings = np.repeat([3.0, 9.0], 25)
    readings[5:15] = np.nan
    adaptive = filters.AdaptiveInjection(P.range_only_rover(motion_std=0.02))
    beliefs = jax.device_get(filters.run(adaptive, observations=readings, key=key).beliefs)
    assert not beliefs.injected[:25].any()
    assert beliefs.injected[25:].any()
    assert abs(np.median(np.linalg.norm(beliefs.states[-1], axis=1)) - 9) < 0.5


@pytest.mark.parametrize(
    "kind",
    [
        filters.Discrete,
        filters.Particle,
        filters.Rejection,
        pytest.param(filters.AdaptiveInjection, marks=thorough),
    ],
)
def test_an_impossible_observation_is_reported(kind, key):
    filter = kind(blind_to_nothing([1, 0]))
    belief = [1, 0] if kind is filters.Discrete else filters.Particles(np.zeros(9, int))
    with pytest.raises(RuntimeError, match="observation 1 is impossible after action 0"):
        filter.update(key, belief, 0, 1)
    kept, log_likelihood = filter.update(key, belief, 0, 1, throw=False)
    assert log_likelihood.item() == -np.inf
    assert list(kept) == [1, 0] if kind is filters.Discrete else not np.any(kept.states)
    for action, observation, message in [(1, 0, "cannot take action 1"), (0, 2**32, "no observ")]:
        with pytest.raises(RuntimeError, match=message):
            filter.update(key, belief, action, observation)
        assert np.isnan(filter.update(key, belief, action, observation, throw=False)[1].item())


def test_it_is_reported_under_jit_and_vmap_too():
    exact = filters.Discrete(blind_to_nothing([1, 0]))
    fits = jax.jit(jax.vmap(lambda seen: filters.run(exact, observations=seen).log_likelihood))
    assert fits(np.zeros((2, 3), int)).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="at reading 2: observation 1 is impossible"):
        fits(np.array([[0, 0, 0], [0, 0, 1]])).block_until_ready()


@thorough
def test_an_agent_on_particles_earns_the_optimal_value(key):
    baby = P.crying_baby()
    alphas = [[-16.305483, -38.251162], [-19.674935, -29.674935]]
    policy = adm.pomdps.AlphaVectorPolicy(baby, alphas, [2, 0])
    agent = filters.BeliefAgent(filters.Particle(baby, particles=200), policy)
    runs = adm.rollout(baby, agent, key=key, steps=70, episodes=200)
    assert abs(runs.value.item() + 24.675) < 5 * runs.standard_error.item() < 4


def test_an_agent_reports_a_world_that_its_model_rules_out(key):
    agent = filters.BeliefAgent(filters.Discrete(blind_to_nothing([1, 0])), lambda key, b: 0)
    with pytest.raises(RuntimeError, match="observation 1 is impossible"):
        adm.rollout(blind_to_nothing([0, 1]), agent, key=key, steps=3)
    with pytest.raises(ValueError, match="model has 1 action, but the problem has 3"):
        adm.rollout(P.tiger(), agent, key=key, steps=3)


@thorough
def test_an_agent_starts_each_episode_afresh_and_may_go_on_when_lost(key):
    def act(key, belief):
        return jax.numpy.where(belief.states["peeked"][0], belief.states["door"][0], 2)

    agent = filters.BeliefAgent(filters.Rejection(Prize(), particles=40), act)
    assert adm.learn(Prize(), agent, key=key, steps=20, runs=2).total_reward.tolist() == [90, 90]
    lost = filters.BeliefAgent(
        filters.Discrete(blind_to_nothing([1, 0])), lambda key, b: 0, throw=False
    )
    assert adm.rollout(blind_to_nothing([0, 1]), lost, key=key, steps=3).lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filters.Discrete(P.kayak()), "needs a DiscretePOMDP"),
        (lambda: filters.Particle(Prize()), "needs observation_log_prob"),
        (lambda: filters.Particle(P.tiger(), resampling="systemic"), "Did you mean 'systematic'"),
        (lambda: filters.Particle(P.tiger(), particles=10**9), "GiB"),
        (lambda: filters.Particle(P.tiger()).init(), "needs a key"),
        (lambda: filters.Injection(P.tiger(), particles=5, injected=6), "injected is 6"),
        (lambda: filters.Discrete(P.tiger()).update(None, [0.5, 0.6], 0, 0), "sum to 1"),
        (lambda: filters.Discrete(P.tiger()).update(None, [1, 0], 0, 0.5), "as integers"),
        (lambda: filters.Discrete(P.tiger()).correct(None, [1, 0], None, 0), "correct needs one"),
        (lambda: filters.run(filters.Discrete(P.tiger()), observations=[0]), "needs actions="),
        (lambda: filters.Particle(P.kayak()).sample(0, filters.Particles([1, 2]), 1), "first axis"),
        (lambda: filters.BeliefAgent(filters.Discrete(P.tiger()), [0, 1]), "policy on beliefs"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

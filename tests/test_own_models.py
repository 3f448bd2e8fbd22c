"""Three pieces of work outside the catalogue, done in float32 by the manual alone."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from pytest import approx
from sweeps import thorough_but

import admjax as adm

pytestmark = pytest.mark.usefixtures("float32")

# Admission to a queue: a customer who is let in pays 6, and each one waiting costs 0.7 a step.
ROOM, ARRIVAL, SERVICE, GAMMA = 5, 0.4, 0.5, 0.95


def queue_from_rules(arrival):
    def transitions(n, action):
        up, down = arrival if action == "admit" else 0, SERVICE * (n > 0)
        return [(n + 1, up), (n - 1, down), (n, 1 - up - down)]

    return adm.models.from_rules(
        states=range(ROOM + 1),
        actions=lambda n: ["reject", "admit"] if n < ROOM else ["reject"],
        transitions=transitions,
        reward=lambda n, action, then: 6 * (then > n) - 0.7 * n,
        gamma=GAMMA,
        start=0,
    )


class Queue(adm.FiniteProblem):
    arrival: jax.Array = eqx.field(converter=jnp.asarray)
    n_states, n_actions, gamma, start = ROOM + 1, 2, GAMMA, 0

    def available(self, n):
        return jnp.array([True, n < ROOM])

    def outcomes(self, n, admit):
        up, down = self.arrival * admit, SERVICE * (n > 0)
        reached = jnp.array([n + 1, n - 1, n]).clip(0, ROOM)
        return jnp.array([up, down, 1 - up - down]), reached, jnp.array([6, 0, 0]) - 0.7 * n


def queue_tables(arrival):
    """Admitting to a full queue would pay, were it allowed."""
    n, stay = np.arange(ROOM + 1), np.eye(ROOM + 1)
    up, down = stay[np.minimum(n + 1, ROOM)] - stay, stay[np.maximum(n - 1, 0)] - stay
    T = (stay + SERVICE * down)[:, None] + arrival * np.stack([0 * up, up], 1)
    return T, -0.7 * n[:, None] + arrival * np.array([[0, 6]]), n[:, None] < [ROOM + 1, ROOM]


def queue_from_tables(arrival):
    T, R, mask = queue_tables(arrival)
    return adm.DiscreteMDP(T, R, GAMMA, mask=mask, start=0)


def best_of_all_policies(arrival):
    (T, R, _), n = queue_tables(arrival), np.arange(ROOM + 1)
    policies = [(*admits, 0) for admits in itertools.product((0, 1), repeat=ROOM)]
    return np.max([np.linalg.solve(np.eye(len(n)) - GAMMA * T[n, a], R[n, a]) for a in policies], 0)


def gain_of_threshold(limit):
    """The length is a birth and death chain, whose shares are geometric."""
    n = np.arange(limit + 1)
    return np.average(6 * ARRIVAL * (n < limit) - 0.7 * n, weights=(ARRIVAL / SERVICE) ** n)


FORMS = [queue_from_rules, Queue, queue_from_tables]


@pytest.mark.parametrize("build", FORMS)
def test_a_queue_in_any_form_has_the_best_values_of_all_policies(build, tmp_path):
    adm.save(tmp_path / "queue.adm", build(ARRIVAL))
    queue = adm.load(tmp_path / "queue.adm", like=Queue(0.1) if build is Queue else None)
    best = adm.solve(queue)
    assert abs(best.U - best_of_all_policies(ARRIVAL)).max() <= best.error_bound < 1e-3
    assert best.policy.tolist() == [1, 1, 1, 0, 0, 0] and best.Q[ROOM, 1] == -np.inf


@pytest.mark.parametrize("build", thorough_but(FORMS, [Queue]))
def test_a_queue_has_the_gain_of_its_best_threshold_and_rollouts_agree(build, key):
    gains = [gain_of_threshold(limit) for limit in range(ROOM + 1)]
    best = adm.solve(build(ARRIVAL), average=True)
    assert abs(best.gain - max(gains)) <= best.error_bound < 1e-4
    assert best.policy.sum() == np.argmax(gains) == 2
    runs = adm.rollout(build(ARRIVAL), np.arange(ROOM + 1) < 3, key=key, steps=200, episodes=500)
    assert abs(runs.value - best_of_all_policies(ARRIVAL)[0]) < 4 * runs.standard_error < 2


@pytest.mark.parametrize("build", thorough_but(FORMS, [queue_from_rules]))
def test_a_queue_has_the_slope_of_its_best_value(build):
    slope = (best_of_all_policies(ARRIVAL + 1e-6) - best_of_all_policies(ARRIVAL - 1e-6)) / 2e-6
    found = jax.jit(jax.grad(lambda arrival: adm.solve(build(arrival)).value))(ARRIVAL)
    assert found == approx(slope[0], rel=1e-4)


class Pump(adm.Problem):
    """It wears unseen while it runs (0), and then often rattles (1). A service (1) renews it."""

    gamma = 0.9
    action_space = observation_space = adm.Discrete(2)

    def reset(self, key):
        return {"worn": jax.random.bernoulli(key, 0.3)}

    def step(self, key, state, action):
        worn = (action == 0) & (state["worn"] | jax.random.bernoulli(key, 0.2))
        return {"worn": worn}, jnp.where(action == 1, -1.0, 1.0 - 3 * state["worn"]), False

    def observe(self, key, state, action=None):
        return jax.random.bernoulli(key, jnp.where(state["worn"], 0.8, 0.1)).astype(int)

    def observation_log_prob(self, state, action, observation):
        rattle = jnp.where(state["worn"], 0.8, 0.1)
        return jnp.log(jnp.where(observation == 1, rattle, 1 - rattle))


# By [action, state, next state], [action, state] and [observation, state].
WEAR = np.array([[[0.8, 0.2], [0, 1]], [[1, 0], [1, 0]]])
PAY, HEAR = np.array([[1, -2], [-1, -1]]), np.array([[0.9, 0.2], [0.1, 0.8]])


def pump_q(weights, depth):
    """Exact search on a belief that is scaled by its probability."""
    if depth == 0:
        return np.zeros(2)
    later = [sum(pump_q(weights @ T * heard, depth - 1).max() for heard in HEAR) for T in WEAR]
    return PAY @ weights + 0.9 * np.array(later)


@pytest.mark.thorough
def test_particles_and_pomcp_on_a_pump_agree_with_exact_inference_and_search(key):
    particles = adm.filters.Particle(Pump(), particles=4000)
    planner = adm.planning.POMCP(particles, depth=3, simulations=4000)
    for heard, action in ([0, 1, 1], 1), ([1, 0, 0], 0):
        weights = np.array([0.7, 0.3]) * HEAR[heard[0]]
        for sound in heard[1:]:
            weights = weights @ WEAR[0] * HEAR[sound]
        belief, worn = weights / weights.sum(), weights[1] / weights.sum()

        track = adm.filters.run(particles, actions=[0, 0], observations=heard, key=key)
        assert track.belief.mean["worn"] == approx(worn, abs=0.03)
        assert track.belief.cov.item() == approx(worn * (1 - worn), abs=0.03)
        assert track.log_likelihood == approx(np.log(weights.sum()), abs=0.1)
        plan = planner.plan(key, track.belief)
        assert plan.action == pump_q(belief, 3).argmax() == action
        assert plan.value == approx(pump_q(belief, 3).max(), abs=0.15)


@pytest.mark.slow
def test_pomcp_earns_the_optimum_on_a_pump(key):
    class Brief(Pump):
        horizon = 4

    adm.check_contract(Brief())
    planner = adm.planning.POMCP(Brief(), depth=4, simulations=1000)
    runs = adm.rollout(Brief(), planner, key=key, episodes=1000)
    best = sum(pump_q(np.array([0.7, 0.3]) * heard, 4).max() for heard in HEAR)
    assert abs(runs.value - best) < 4 * runs.standard_error < 0.3


class Audition(adm.Agent):
    """Try each arm `trials` times, and keep the first that won the most."""

    trials: jax.Array = eqx.field(converter=jnp.asarray)

    def init(self, key, spec):
        return {"wins": jnp.zeros(spec.action_space.n), "time": 0}

    def act(self, key, memory, observation, available):
        turn = memory["time"] % len(available)
        return jnp.where(self._tries(memory), turn, memory["wins"].argmax()), memory

    def update(self, key, memory, transition):
        wins = memory["wins"].at[transition.action].add(self._tries(memory) * transition.reward)
        return {"wins": wins, "time": memory["time"] + 1}

    def _tries(self, memory):
        return memory["time"] < self.trials * len(memory["wins"])


@pytest.mark.thorough
def test_a_new_agent_has_the_regret_of_its_closed_form(key):
    bandit, lengths = adm.problems.bernoulli_bandit([0.4, 0.6]), [1, 15, 100]
    agents = {f"{trials} trials": Audition(trials) for trials in lengths}
    comparison = adm.rl.compare(bandit, agents, key=key, steps=200, runs=500)
    for row, trials in enumerate(lengths):
        poor, good = (scipy.stats.binom(trials, p) for p in (0.4, 0.6))
        misled = sum(poor.pmf(wins) * good.cdf(wins) for wins in range(trials + 1))
        expected = 0.2 * (trials + misled * (200 - 2 * trials))
        error = comparison.standard_error[row, -1].item()
        assert comparison.mean[row, -1] == approx(expected, abs=4 * error + 1e-3)
    assert repr(comparison).splitlines()[4].split()[:3] == ["100", "trials", "20"]

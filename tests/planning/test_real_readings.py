"""Belief planners where the observations are real numbers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import planning as P

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
SCAN, QUIT = 0, 3


class Wires(adm.Problem):
    """Scan a fuse for 1, cut either wire for 20 or -60, or quit for 2. Nothing marks the end."""

    blur: jax.Array = eqx.field(converter=jnp.asarray)
    gamma, observes_start = 0.9, False
    action_space, observation_space = adm.Discrete(4), adm.Box(*np.float32([-np.inf, np.inf]))

    def reset(self, key):
        return jax.random.bernoulli(key).astype(jnp.int32)

    def step(self, key, live, action):
        cuts = jnp.where(jnp.arange(2) == live, 20.0, -60.0)
        return live, jnp.array([-1, *cuts, 2])[action], action != SCAN

    def observe(self, key, live, action=None):
        return live + self.blur * jax.random.normal(key)

    def observation_log_prob(self, live, action, reading):
        return jax.scipy.stats.norm.logpdf(reading, live, 0.1)


def plan(kind, blur, key, **options):
    particles = adm.filters.Particle(Wires(blur), particles=200)
    return kind(particles, **{"depth": 2} | options).plan(key, particles.init(key))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (P.POMCP, {"simulations": 3000}),
        pytest.param(P.DeterminizedSparseTreeSearch, {"scenarios": 200}, marks=thorough),
    ],
)
def test_branching_on_readings_needs_them_to_recur(kind, options, key):
    with pytest.raises(RuntimeError, match=r"real numbers that do not recur.* Use POMCPOW"):
        plan(kind, 0.1, key, **options)
    sharp = plan(kind, 0.0, key, **options)
    assert sharp.action == SCAN
    assert float(sharp.value) == pytest.approx(-1 + 0.9 * 20, rel=0.1)


@thorough
def test_a_search_of_one_step_needs_no_reading(key):
    assert plan(P.POMCP, 0.1, key, depth=1, simulations=3000).action == QUIT


@thorough
@pytest.mark.parametrize(
    ("kind", "options"), [(P.MCTS, {"simulations": 1500}), (P.SparseSampling, {"samples": 4})]
)
def test_searching_beliefs_plans_past_a_reading_and_stops_at_the_end(kind, options, key):
    found = plan(kind, 0.1, key, **options)
    assert found.action == SCAN
    np.testing.assert_allclose(found.Q[np.array([SCAN, QUIT])], [-1 + 0.9 * 20, 2], rtol=0.15)

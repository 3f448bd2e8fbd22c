"""`POMCPOW` and `ParticleFilterTree`, against exact values."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import admjax as adm
from admjax import planning as P
from admjax.planning._tree.particle_lists import ParticleLists

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
KINDS = [P.POMCPOW, P.ParticleFilterTree]
QUIT, SCAN, BARRED = 2, 3, 4


class Fuse(adm.Problem):
    """Cut one of two wires for 20 or -60, quit for 2, or pay 1 to read which is live.

    A scan sets the fuse off one time in five, which ends the episode. The last action is masked.
    """

    blur: jax.Array = eqx.field(converter=jnp.float32)
    scale: jax.Array = eqx.field(converter=jnp.float32, default=1.0)
    gamma, observes_start, noise, reset_noise = 0.9, False, adm.Uniform(), adm.Uniform()
    action_space, observation_space = adm.Discrete(5), adm.Box(*np.float32([-np.inf, np.inf]))

    def initial(self, noise):
        return (noise < 0.5).astype(jnp.int32)

    def available(self, live):
        return jnp.arange(5) != BARRED

    def transition(self, live, action, noise):
        cuts = jnp.where(jnp.arange(2) == live, 20.0, -60.0)
        reward = self.scale * jnp.array([*cuts, 2, -1, 1000])[action]
        return live, reward, (action != SCAN) | (noise < 0.2)

    def observe(self, key, live, action=None):
        return live + self.blur * jax.random.normal(key)

    def observation_log_prob(self, live, action, reading):
        return jax.scipy.stats.norm.logpdf(reading, live, self.blur)


def fuse_values(blur, chance):
    """The optimal `Q` of two steps where wire 1 is live with this chance, by quadrature."""
    readings, width = np.linspace(-6 * blur, 1 + 6 * blur, 200_001, retstep=True)
    joint = np.array([[1 - chance], [chance]]) * stats.norm.pdf(readings, [[0], [1]], blur)
    pay = np.array([[20, -60], [-60, 20], [2, 2]])
    scan = -1 + 0.9 * 0.8 * (pay @ joint).max(0).sum() * width
    return np.array([*pay @ [1 - chance, chance], scan, -np.inf])


def fuse_plan(kind, key, blur, scale=1.0):
    """Exploration is the default's, and the children are many enough to measure a value by."""
    planner = kind(Fuse(blur, scale), depth=2, simulations=6000, observation_widening=(2, 0.5))
    return planner.plan(key, adm.filters.Particles(jnp.array([0, 0, 0, 1])))


@pytest.mark.parametrize("kind", KINDS)
@thorough
def test_values_match_quadrature_at_any_scale_and_sharpness(kind, key):
    for blur, scale in (0.3, 1.0), (0.3, 1e-6), (0.3, 1e8), (1e-4, 1.0):
        plan, exact = fuse_plan(kind, key, blur, scale), fuse_values(blur, 0.25)
        assert plan.action == SCAN
        # About 150 children each end the episode or not, which alone gives an error of 0.6.
        assert plan.value / scale == pytest.approx(exact[SCAN], abs=2)
        assert plan.Q[QUIT] / scale == pytest.approx(2, abs=0.01)
        assert plan.Q[BARRED] == -np.inf
        assert plan.visits.sum() == 6000


@pytest.mark.parametrize("kind", KINDS)
def test_a_likelihood_that_is_not_a_number_is_an_error(kind, key):
    with pytest.raises(RuntimeError, match=f"{kind.__name__} cannot plan .* not finite"):
        fuse_plan(kind, key, np.nan)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_arguments_are_named(kind):
    dark = adm.problems.light_dark()
    with pytest.raises(TypeError, match="needs observation_log_prob"):
        kind(adm.problems.cart_pole(), depth=2, simulations=9)
    with pytest.raises(ValueError, match="alpha of observation_widening"):
        kind(dark, depth=2, simulations=9, observation_widening=(1, 2))
    with pytest.raises(ValueError, match="for a Box of actions"):
        kind(dark, depth=2, simulations=9, proposal=adm.RandomPolicy())
    with pytest.raises(ValueError, match="Lower simulations"):
        kind(dark, depth=20, simulations=10**8)


class Bet(adm.Problem):
    """Pass, or stake 10 on one chance in five of 100, which is worth 12."""

    gamma, noise, reset_noise = 0.9, adm.Uniform(), adm.Uniform()
    action_space = observation_space = adm.Discrete(2)

    def initial(self, noise):
        return jnp.int32(0)

    def transition(self, over, action, noise):
        return jnp.int32(1), (1 - over) * action * jnp.where(noise < 0.2, 100.0, -10.0), True

    def observation_log_prob(self, over, action, seen):
        return jnp.where(seen == over, 0.0, -jnp.inf)


@pytest.mark.parametrize(
    "kind", [P.MCTS, *(pytest.param(kind, marks=thorough) for kind in (P.POMCP, P.POMCPOW))]
)
def test_an_action_is_not_given_up_for_its_first_few_returns(kind):
    planner = kind(Bet(), depth=1, simulations=4000)
    start = 0 if kind is P.MCTS else adm.filters.Particles(np.zeros(1, np.int32))
    # Most searches lose their first two bets. Its 200 sure tries give the value an error of 3.
    plans = [planner.plan(jax.random.key(seed), start) for seed in range(10)]
    np.testing.assert_allclose([plan.Q for plan in plans], [[0, 12]] * 10, atol=3)


def test_a_list_is_searched_as_its_running_sums_are():
    rng = np.random.default_rng(0)
    rows, weights = rng.integers(3, size=300), rng.integers(4, size=300).astype(np.float32)
    restarts = np.isin(np.arange(300), [*np.unique(rows, return_index=True)[1], 50])
    targets = np.arange(90, dtype=np.float32)

    @jax.jit
    def found():
        empty = ParticleLists.empty(3, 300, jnp.int32(0), jnp.float32)
        places = jnp.arange(300, dtype=jnp.int32)
        given = np.int32(rows), places, places, weights, restarts
        lists = jax.lax.scan(lambda lists, new: (lists.added(*new), None), empty, given)[0]
        return jax.vmap(jax.vmap(lists.at_weight, (None, 0)), (0, None))(jnp.arange(3), targets)

    for row, drawn in enumerate(np.asarray(found())):
        own = np.flatnonzero(rows == row)
        own = own[own >= own[restarts[own]][-1]]
        np.testing.assert_array_equal(
            drawn, own[weights[own].cumsum().searchsorted(targets, "right")]
        )


@thorough
@pytest.mark.parametrize(("kind", "options"), [(KINDS[0], {}), (KINDS[1], {"particles": 256})])
def test_a_discrete_problem_gets_its_optimal_values_in_a_batch(kind, options, key):
    tiger, beliefs = adm.problems.tiger(), jnp.array([[0.5, 0.5], [0.85, 0.15], [0.99, 0.01]])
    planner = kind(tiger, depth=5, simulations=10_000, **options)
    plans = jax.vmap(lambda belief: planner.plan(key, belief, steps_left=3))(beliefs)
    T, R, O = map(np.asarray, (tiger.T, tiger.R, tiger.O))

    def exact(weights, steps):
        reached = np.einsum("s,sat,ato->aot", weights, T, O)
        later = [sum(exact(w, steps - 1).max() for w in a) if steps > 1 else 0 for a in reached]
        return weights @ R + 0.95 * np.array(later)

    Q = np.array([exact(belief, 3) for belief in np.asarray(beliefs)])
    np.testing.assert_allclose(plans.value, Q.max(1), atol=0.6)
    np.testing.assert_allclose(Q[range(3), plans.action], Q.max(1), atol=0.3)


@thorough
@pytest.mark.parametrize("kind", KINDS)
def test_real_actions_come_near_the_linear_gaussian_optimum(kind):
    numbers = {"Rs": -1, "Ra": -1, "start_mean": 2.0, "start_cov": 1.0, "horizon": 3}
    model = adm.models.LinearGaussianPOMDP(1, 1, 1, 0.25, 0.5, **numbers)
    planner = kind(model, depth=3, simulations=1000)
    belief = planner.model.filter.init()
    plans = [planner.plan(jax.random.key(seed), belief) for seed in range(6)]
    # By Riccati's recursion the curvatures are 1.6, 1.5 and 1, and the gains -0.6 and -0.5. After
    # one reading the variance is 1.25 * 0.5 / 1.75.
    optimum = -(1.6 * 5 + 0.25 * (1.5 + 1) + 2.5 * 0.6**2 * 1 + 2 * 0.5**2 * 1.25 * 0.5 / 1.75)
    assert adm.pomdps.lqg(model).value == pytest.approx(optimum, rel=1e-4)
    regrets = [2.5 * (plan.action[0] + 0.6 * 2) ** 2 for plan in plans]
    assert np.mean(regrets) < 0.03 * -optimum
    assert np.mean([plan.value for plan in plans]) == pytest.approx(optimum, rel=0.1)


@thorough
def test_the_default_call_finds_the_light(key):
    dark = adm.problems.light_dark()
    planner = P.POMCPOW(dark, depth=20, simulations=5000)
    runs = adm.rollout(dark, planner, key=key, steps=25, episodes=6)
    # A wrong stop, or none, would give a negative return.
    assert runs.returns.min() > 0
    assert runs.value > 55 - 3 * runs.standard_error

"""Distributions of returns against lists of all paths, closed forms and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, S, random_case
from scipy import stats

import admjax as adm
from admjax.mdps import return_distribution
from admjax.problems import _build

LEVELS = np.array([0.013, 0.11, 0.37, 0.52, 0.83, 0.97])


def all_paths(case, gamma, policies, final):
    """The return and the chance of every path, from a uniform start."""
    states, returns, chances = np.arange(S), np.zeros(S), np.full(S, 1 / S)
    for time, policy in enumerate(policies):
        paid = np.where(case.terminal[states, None, None], 0, case.rewards[states])
        returns = (returns[:, None, None] + gamma**time * paid).ravel()
        chances = (chances[:, None, None] * policy[states, :, None] * case.probs[states]).ravel()
        stays = case.terminal[states, None, None]
        states = np.where(stays, states[:, None, None], case.successors[states]).ravel()
    returns += gamma ** len(policies) * np.where(case.terminal, 0, final)[states]
    order = np.argsort(returns)
    return returns[order], chances[order]


def quantiles_and_cvars(returns, chances):
    totals = chances.cumsum()
    taken = np.clip(LEVELS[:, None] - (totals - chances), 0, chances)
    return returns[np.searchsorted(totals, LEVELS)], taken @ returns / LEVELS


@pytest.mark.parametrize("atoms", [32, pytest.param(2**14, marks=pytest.mark.thorough)])
def test_the_bound_covers_every_path(float32, atoms):
    for seed in range(8):
        case, rng = random_case(seed), np.random.default_rng(seed)
        policies, final = rng.random((4, S, A)) * case.mask, rng.normal(size=S)
        policies /= policies.sum(-1, keepdims=True)
        model = adm.replace(case.sparse(0.8), horizon=4, final_reward=final)
        # Under `jit` the list of outcomes has one length, so all the cases share a program.
        found = _traced(model, adm.TimedPolicy(policies), atoms)
        returns, chances = all_paths(case, 0.8, policies, final)
        measured = found.quantile(LEVELS), found.cvar(LEVELS)
        error = abs(np.subtract(measured, quantiles_and_cvars(returns, chances))).max()
        assert error <= found.error_bound <= (5 / (atoms - 1) + 1e-5) * 2 * abs(returns).max()
        np.testing.assert_allclose(found.cvar(1), chances @ returns, atol=1e-5 * abs(returns).max())


@jax.jit(static_argnums=2)
def _traced(model, policy, atoms):
    return return_distribution(model, policy, atoms=atoms)


@pytest.mark.thorough
def test_fair_bits_at_half_discount_are_uniform_and_a_huge_reward_elsewhere_costs_nothing(float32):
    rewards = [[[0, 1]], [[-1e9, 1e9]]]
    model = adm.SparseMDP([[[0, 0]], [[1, 1]]], np.full((2, 1, 2), 0.5), rewards, 0.5, start=0)
    found = return_distribution(model, [0, 0])
    np.testing.assert_allclose(found.quantile(LEVELS), 2 * LEVELS, atol=1e-3)
    np.testing.assert_allclose(found.cvar(LEVELS), LEVELS, atol=1e-5)
    np.testing.assert_allclose(found.cdf([-1, 0.5, 3]), [0, 0.25, 1], atol=1e-3)


@pytest.mark.thorough
def test_the_length_of_an_undiscounted_episode_is_geometric(float32):
    T, ends = [[[0.75, 0.25]], [[0, 1]]], [False, True]
    found = return_distribution(adm.DiscreteMDP(T, [[-1], [0]], 1, start=0, terminal=ends), [0, 0])
    np.testing.assert_array_equal(found.quantile(LEVELS), -stats.geom(0.25).ppf(1 - LEVELS))
    np.testing.assert_allclose(found.cdf(-3), 0.75**2, 1e-6)
    assert found.error_bound < 1e-3


@pytest.mark.thorough
def test_it_is_what_rollouts_draw(float32, key):
    lake = adm.problems.frozen_lake(gamma=0.9)
    policy = np.eye(4)[adm.solve(lake).policy] * 0.8 + 0.05
    found = return_distribution(lake, policy, atoms=1024)
    # The only reward is 1 for reaching the goal, so a return tells when that happened.
    chain, amounts = np.einsum("sa,sat->st", policy, lake.T), np.array([0.1, 0.2, 0.3, 0.45])
    steps = np.ceil(np.log(amounts) / np.log(0.9)).astype(int)
    truth = [1 - np.linalg.matrix_power(chain, count)[0, -1] for count in steps]
    np.testing.assert_allclose(found.cdf(amounts), truth, atol=1e-5)
    drawn = np.asarray(adm.rollout(lake, policy, key=key, steps=200, episodes=40_000).returns)
    errors = np.sqrt(np.multiply(truth, np.subtract(1, truth)) / len(drawn))
    assert (abs((drawn[:, None] <= amounts).mean(0) - truth) < 4 * errors).all()


@pytest.mark.thorough
def test_derivatives_of_cvar_match_a_closed_form():
    def cvar(chance, prize):
        probs, rewards = jnp.stack([1 - chance, chance]), jnp.stack([0, prize])
        model = adm.SparseMDP([[[0, 0]]], probs[None, None], rewards[None, None], 0.25)
        return return_distribution(model, [0], atoms=512).cvar(0.36)

    def closed_form(chance, prize):
        """The worst 0.36 are two losses, or a loss and a win and then the worst of the rest."""
        mean, lose = chance * prize / 0.75, 1 - chance
        rest = 0.36 - lose**2
        return (lose**2 * mean / 16 + rest * prize / 4) / 0.36

    # With so small a discount, the order of returns is that of their first rewards.
    point = 0.4001, 2.0
    found = jax.jit(jax.value_and_grad(cvar, (0, 1)))(*point)
    expected = jax.value_and_grad(closed_form, (0, 1))(*point)
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=5e-3)


def test_the_catalogue_loses_no_risk_to_its_dense_tables(monkeypatch):
    builders = adm.problems.frozen_lake, adm.problems.slip_grid
    dense = [build() for build in builders]
    monkeypatch.setattr(_build, "_MOST_DENSE_STATES", 0)
    for model, build in zip(dense, builders, strict=True):
        listed = build()
        paid = np.take_along_axis(np.asarray(model.rewards), np.asarray(listed.successors), -1)
        np.testing.assert_array_equal(paid, listed.rewards)


def test_bad_input_is_refused():
    drone = adm.problems.delivery_drone()
    with pytest.raises(ValueError, match="atoms must be from 2"):
        return_distribution(drone, [0, 1], atoms=1)
    with pytest.raises(ValueError, match="past the limit"):
        return_distribution(drone, [0, 1], atoms=10**9)
    found = adm.mdps.ReturnDistribution(*map(np.array, ([1.0, 2, 4], [0.5, 0.5, 0], 1.5, 0.0)))
    assert found.quantile([0, 0.5, 0.6, 1]).tolist() == [1, 1, 2, 2]
    assert found.cvar([0, 0.5, 1]).tolist() == [1, 1, 1.5]
    with pytest.raises(ValueError, match="level must be from 0 to 1, not 5"):
        found.cvar(5)

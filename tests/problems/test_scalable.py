"""The problems that come in any size."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import admjax as adm
from admjax import problems as P
from tests.problems.catalogue import SIZES, constructor


def test_garnets_have_the_stated_distributions():
    keys = jax.random.split(jax.random.key(0), 1000)
    draw = jax.jit(jax.vmap(lambda key: P.garnet(key, **SIZES["garnet"], gamma=np.float32(0.9))))
    models = draw(keys)
    assert models.probs.dtype == models.rewards.dtype == np.float32
    tests = [
        stats.chisquare(np.bincount(np.ravel(np.asarray(models.successors)), minlength=9)),
        stats.kstest(np.asarray(models.probs)[..., 0].ravel(), stats.beta(1, 2).cdf),
        stats.kstest(np.asarray(models.rewards).ravel(), "uniform"),
    ]
    assert min(test.pvalue for test in tests) > 1e-6


def test_large_grid_moves_as_a_lake_does_and_charges_by_cell():
    grid, lake = constructor("large_grid")(), P.frozen_lake(["SFF", "FFF", "FFG"], 0.8)
    assert grid.grid.cells == lake.grid.cells and grid.grid.arrows == tuple("↑→↓←")
    # The lake's actions run the other way round.
    np.testing.assert_allclose(grid.T, np.asarray(lake.T)[:, ::-1])
    np.testing.assert_array_equal(grid.start, lake.start)
    np.testing.assert_array_equal(grid.terminal, lake.terminal)
    costs = -np.asarray(grid.rewards)[:-1]
    assert not np.ptp(costs, axis=1).any() and len(set(costs[:, 0])) == 8
    assert costs.min() >= 0.5 and costs.max() <= 1.5
    assert grid.states == range(9)


def sell_unit_by_unit(digits, order, demand, lifetime):
    """The next digits, and the units short, wasted and held."""
    transit, shelf, short = list(digits[:-lifetime]), list(digits[-lifetime:]), 0
    for _ in range(demand):
        if any(shelf):
            shelf[np.flatnonzero(shelf)[-1]] -= 1
        else:
            short += 1
    wasted = shelf.pop()
    return (order, *transit, *shelf), short, wasted, sum(shelf)


@pytest.mark.parametrize(("lifetime", "lead_time"), [(1, 1), (3, 1), (1, 2), (2, 3)])
def test_inventory_matches_brute_force(lifetime, lead_time):
    shop = P.perishable_inventory(lifetime, lead_time, 2, 7, 2.5, 3, 50, 700, 0.25)
    digits = list(itertools.product(range(3), repeat=lifetime + lead_time - 1))
    assert (shop.n_states, shop.n_actions) == (len(digits), 3)
    np.testing.assert_array_equal(shop.decode(np.arange(len(digits))), digits)
    np.testing.assert_array_equal(shop.encode(digits), range(len(digits)))

    pairs = np.indices((len(digits), 3)).reshape(2, -1)
    probs, reached, rewards = map(np.asarray, jax.jit(jax.vmap(shop.outcomes))(*pairs))
    poisson = [*stats.poisson.pmf(range(7), 2.5), stats.poisson.sf(6, 2.5)]
    np.testing.assert_allclose(probs, np.broadcast_to(poisson, probs.shape), rtol=1e-12)
    for (row, (state, order)), demand in itertools.product(enumerate(pairs.T), range(8)):
        after, short, wasted, held = sell_unit_by_unit(digits[state], order, demand, lifetime)
        assert digits[reached[row, demand]] == after
        assert rewards[row, demand] == -(3 * order + 50 * short + 700 * wasted + 0.25 * held)


def test_inventory_holds_a_million_states_in_scalars():
    shop = adm.replace(P.perishable_inventory(), mean_demand=2)
    assert (shop.n_states, shop.mean_demand.item()) == (10**6, 2)
    assert {leaf.shape for leaf in jax.tree.leaves(shop)} == {()}
    assert np.flatnonzero(np.asarray(shop.start)).tolist() == [0]
    assert shop.encode([1, 2, 3, 4, 5, 6]).item() == 123456


def test_inventory_refuses_digits_and_states_that_do_not_exist():
    shop = P.perishable_inventory()
    for call, argument, message in [
        (shop.encode, [0, 0, 0, 0, 0, 10], "digits has 10"),
        (shop.encode, [1, 2], "digits must have 6 columns"),
        (shop.decode, 10**6, "state has 1000000"),
        (shop.decode, 1.5, "state must hold integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(argument)

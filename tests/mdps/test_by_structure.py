"""Models that the host solves: ties, end components, rare events, long chains and slow mixing."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rational import ALMOST_ONE, best_values, policy_values, wild_case
from reference import A, K, S, central_difference, random_case

import admjax as adm
from admjax import mdps
from admjax.mdps._host import choice

thorough = pytest.mark.thorough


def tied_case(seed):
    """Mostly free actions, so there are end components and ties. Other rewards have any size."""
    rng = np.random.default_rng(seed)
    case = wild_case(seed, terminal=1, rare=0.1, sign=-1 if seed % 2 else None)
    paid = case.rewards * (rng.random((S, A, 1)) < 0.3)
    # Only a sure end pays, so no cycle does.
    ends = (rng.random((S, A, 1)) < 0.2) | (paid[..., :1] > 0)
    successors = np.where(ends, 0, rng.integers(1, S, (S, A, K), dtype=np.int32))
    return case._replace(successors=successors, rewards=np.where(ends, case.rewards, paid))


@functools.cache
def exact(seed):
    return best_values(tied_case(seed), ALMOST_ONE).astype(float)


def assert_exact(seed, U, policy, bound, share):
    (truth, sizes), case = exact(seed), tied_case(seed)
    lost = truth < -1e40
    assert (np.isneginf(U) == lost).all()
    earned, own_sizes = policy_values(case, ALMOST_ONE, policy).astype(float)
    for values in U, earned:
        assert (abs(values - truth) <= share * np.maximum(sizes, own_sizes) + 1e-50)[~lost].all()
    assert abs(U - truth)[~lost].max() <= bound + 1e-50 < np.inf


def test_ties_and_end_components_have_exact_values_and_a_finite_bound(precision):
    share = 1e-5 if precision == "float32" else 1e-10
    for seed in range(80):
        found = adm.solve(adm.replace(tied_case(seed).sparse(1.0), start=0))
        assert_exact(seed, np.asarray(found.U, float), found.policy, found.error_bound, share)


def test_a_large_model_made_of_those_has_the_same_values(precision):
    """Its states are shuffled, and it is large enough for SciPy's searches and compiled sweeps."""
    seeds = np.arange(160) % 80
    successors, *tables = map(np.concatenate, zip(*map(tied_case, seeds), strict=True))
    successors += np.arange(len(successors))[:, None, None] // S * S
    order = np.random.default_rng(0).permutation(len(successors))
    places, (probs, paid, ends, mask) = np.argsort(order), (table[order] for table in tables)
    how = {"terminal": ends, "mask": mask, "start": int(places[0])}
    found = adm.solve(adm.SparseMDP(places[successors[order]], probs, paid, 1, **how))
    U, policy = (np.asarray(x)[places].reshape(-1, S) for x in (found.U, found.policy))
    for seed, *answer in zip(seeds, U.astype(float), policy, strict=True):
        assert_exact(seed, *answer, found.error_bound, 1e-5 if precision == "float32" else 1e-9)


@thorough
def test_the_device_bounds_most_of_those_too():
    bounded = 0
    for seed in range(80):
        found = mdps.modified_policy_iteration(adm.replace(tied_case(seed).sparse(1.0), start=0))
        truth = exact(seed)[0]
        assert abs(np.asarray(found.U) - truth)[truth > -1e40].max() <= found.error_bound + 1e-50
        bounded += np.isfinite(found.error_bound)
    assert bounded > 70


@pytest.mark.parametrize("solve", [adm.solve, pytest.param(jax.jit(adm.solve), marks=thorough)])
def test_the_frozen_lake_has_a_bound(float32, solve):
    found = solve(adm.problems.frozen_lake(gamma=1))
    assert abs(float(found.value) - 14 / 17) <= found.error_bound < 1e-3


def lake(side, holes):
    cells = np.where(np.random.default_rng(side).random((side, side)) < holes, "H", "F")
    cells[:2, :2], cells[-2:, -2:], cells[0, 0], cells[-1, -1] = "F", "F", "S", "G"
    return adm.models.to_sparse(adm.problems.frozen_lake(list(map("".join, cells)), gamma=1))


@pytest.mark.parametrize(("side", "holes"), [(8, 0.15), (20, 0.05), (30, 0.02), (30, 0.1)])
def test_the_policy_of_a_large_lake_earns_its_value(side, holes):
    model = lake(side, holes)
    found = adm.solve(model)
    assert found.error_bound < 1e-6
    np.testing.assert_allclose(adm.evaluate(model, found.policy).U, found.U, atol=1e-6)


def walk(n, up, *, paid=None, gamma=1.0, **keywords):
    """Each action steps up with its own chance, and otherwise down. Reaching the top pays 1."""
    successors = np.clip(np.arange(n + 1)[:, None, None] + np.array([1, -1]), 0, n)
    successors = successors.repeat(len(up), 1)
    probs = jnp.broadcast_to(jnp.stack([jnp.asarray(up), 1 - jnp.asarray(up)], 1), successors.shape)
    rewards = 1.0 * (successors == n) if paid is None else paid
    return adm.SparseMDP(successors, probs, rewards, gamma, **keywords)


@pytest.mark.parametrize("n", [50, 600])
def test_a_tiny_chance_has_full_relative_accuracy(precision, n):
    up = 0.375 if n == 50 else 0.484375
    found = adm.solve(walk(n, [up / 2, up], terminal=np.arange(n + 1) % n == 0))
    odds = ((1 - up) / up) ** np.arange(n + 1)
    truth = (odds[1:-1] - 1) / (odds[-1] - 1)
    assert truth[0] < 1e-10
    np.testing.assert_allclose(found.U[1:-1], truth, rtol=1e-7 if precision == "float32" else 1e-12)


@pytest.mark.parametrize("n", [60, 600])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_sure_end_is_worth_its_reward_however_long_it_takes(float32, n, sign):
    model = walk(n, [0.1, 0.2], terminal=np.arange(n + 1) == n)
    found = adm.solve(adm.replace(model, rewards=sign * np.asarray(model.rewards)))
    assert (found.U[:-1] == sign).all()
    assert found.error_bound < 1e-5


def test_a_long_chain_has_its_length(precision):
    n = 20_000
    paid, ends = np.tile([-2.5, -3.0], (n + 1, 1)), np.arange(n + 1) == n
    found = adm.solve(walk(n, [0.4, 0.75], paid=paid, terminal=ends, start=0))
    # Drifting up takes two steps a state. The floor saves one in all.
    assert abs(float(found.value) + 3 * (2 * n - 1)) <= found.error_bound < 1e-5 * n
    assert found.iterations < 10


def queue(n, gamma, up=0.25):
    """The cost is the length. Fast service, which is always worth its price, costs 0.01."""
    paid = -np.arange(n + 1.0)[:, None] - [0, 0.01]
    return walk(n, [0.5, up], paid=paid, gamma=gamma, start=0)


def test_a_long_queue_has_its_gain_and_its_shares(precision):
    model = queue(5000, 1.0)
    found = adm.solve(model, average=True)
    # The length is geometric, with ratio 1/3.
    assert abs(float(found.gain) + 0.51) <= found.error_bound < 0.02
    assert found.gain == pytest.approx(-0.51, rel=1e-6)
    shares = mdps.occupancy(model, found.policy, average=True)
    np.testing.assert_allclose(shares[:20, 1], 2 / 3 ** np.arange(1, 21), rtol=1e-6)


@thorough
def test_the_host_takes_over_from_slow_sweeps(monkeypatch):
    model = walk(800, [0.5, 0.499], paid=-np.arange(801.0)[:, None] - [0, 1], gamma=1 - 1e-7)
    order = np.random.default_rng(0).permutation(801)
    tables = np.argsort(order)[np.asarray(model.successors)], model.probs, model.rewards
    shuffled = adm.SparseMDP(*(np.asarray(table)[order] for table in tables), model.gamma)
    truth = adm.solve(model).U[order]
    monkeypatch.setattr(choice, "way_for", lambda *_: choice.Way.DEVICE_FIRST)
    found = adm.solve(shuffled)
    np.testing.assert_allclose(found.U, truth, rtol=1e-9)
    assert 64 < found.iterations < 100


def test_a_queue_needs_no_sweeps_however_its_states_are_numbered():
    model, order = queue(2000, 1.0), np.random.default_rng(0).permutation(2001)
    tables = np.argsort(order)[np.asarray(model.successors)], model.probs, model.rewards
    shuffled = adm.SparseMDP(*(np.asarray(table)[order] for table in tables), 1)
    found = adm.solve(shuffled, average=True)
    assert found.gain == pytest.approx(-0.51, rel=1e-9)
    assert found.iterations < 20
    assert choice.way_for(adm.replace(lake(60, 0), gamma=0.999), False) is choice.Way.DEVICE_FIRST


def test_a_gain_of_zero_has_a_bound(precision):
    """Resting is free, and a round trip costs more than it pays."""
    model = adm.SparseMDP([[[0], [1]], [[0], [0]]], np.ones((2, 2, 1)), [[0, 1], [-3, -2]], 1)
    for solver in adm.solve, mdps.policy_iteration, mdps.linear_program:
        found = solver(model, average=True)
        assert abs(found.gain) <= found.error_bound < 1e-5


def test_where_no_end_can_be_reached_ties_go_to_the_lowest_action():
    successors = [[[1], [0]], [[1], [1]], [[2], [2]]]
    ends = [False, False, True]
    model = adm.SparseMDP(successors, np.ones((3, 2, 1)), np.zeros((3, 2)), 1, terminal=ends)
    assert adm.solve(model).policy.tolist() == [0, 0, 0]


@pytest.mark.parametrize("average", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("varied", ["up", "start", pytest.param("paid", marks=thorough)])
def test_a_derivative_in_one_part_of_the_model_alone(average, varied):
    def measure(x):
        up, start, paid = (x if name == varied else 0.25 for name in ("up", "start", "paid"))
        how = {"paid": paid * np.arange(3.0)[:, None], "start": jnp.array([start, 1 - start, 0])}
        model = walk(2, [up], gamma=0.9, **how)
        visits = mdps.occupancy(model, [0, 0, 0], average=average)
        return visits[0, 0] + adm.solve(model, average=average).value

    slope = float(measure(0.4 + 1e-6) - measure(0.4 - 1e-6)) / 2e-6
    assert jax.grad(measure)(0.4) == pytest.approx(slope, abs=1e-7)


@thorough
def test_a_rare_way_to_another_gain_is_not_overlooked_under_jit(float32):
    def model(leak):
        probs = [[[1 - leak, leak]], [[1, 0]], [[1, 0]]]
        return adm.SparseMDP([[[0, 1]], [[1, 1]], [[2, 2]]], probs, [[2], [0], [3]], 1, start=0)

    solve = jax.jit(functools.partial(adm.solve, average=True, throw=False))
    assert adm.solve(model(1e-7), average=True).gains.tolist() == [0, 0, 3]
    assert not solve(model(1e-7)).converged
    found = solve(model(1e-2))
    assert found.converged
    np.testing.assert_allclose(found.gains, [0, 0, 3], atol=1e-3)


@thorough
def test_a_slow_action_that_is_better_is_not_taken_for_a_tie_under_jit(float32):
    """Waiting costs 1 a step for 2**20 steps, which is about half the price of leaving at once."""
    probs = [[[1 - 2.0**-20, 2.0**-20], [0, 1]], [[0, 1], [0, 1]]]
    paid, successors = [[-1, -2e6], [0, 0]], np.broadcast_to([0, 1], (2, 2, 2))
    model = adm.SparseMDP(successors, probs, paid, 1, terminal=[False, True], start=0)
    assert adm.solve(model).value == -(2**20)
    assert not jax.jit(functools.partial(adm.solve, throw=False))(model).converged


def test_a_start_at_a_dead_end_fails_but_keeps_the_other_values():
    model = adm.SparseMDP([[[0]], [[2]], [[2]]], np.ones((3, 1, 1)), [[-1], [-2], [0]], 1)
    found = adm.solve(model, throw=False)
    assert (found.U.tolist(), found.value) == ([-np.inf, -2, 0], -np.inf)
    assert (found.converged, found.error_bound) == (False, np.inf)


def test_a_cycle_of_slight_cost_has_a_bound(float32):
    model = lake(8, 0.15)
    found = adm.solve(adm.replace(model, rewards=np.asarray(model.rewards) - 1e-12))
    assert abs(found.U - adm.solve(model).U).max() <= found.error_bound < 1e-3


def test_models_that_mix_quickly_stay_on_the_device():
    successors = np.random.default_rng(0).integers(0, 3000, (3000, 8, 8))
    model = adm.SparseMDP(successors, np.full(successors.shape, 1 / 8), np.ones((3000, 8)), 0.99)
    assert choice.way_for(model, False) is choice.Way.DEVICE
    assert choice.way_for(model, True) is choice.Way.DEVICE_FIRST
    assert choice.way_for(random_case(0).table_free(0.9), False) is choice.Way.DEVICE


@thorough
def test_a_time_limit_holds_on_the_host():
    model = random_case(0).sparse(0.999)
    assert adm.solve(model, max_seconds=600, progress=True).converged
    assert adm.solve(model, max_seconds=1e-9, tol=1e-30).converged.item() is False


@thorough
def test_a_small_solve_compiles_nothing_and_loads_no_scipy():
    script = """
import sys, jax, admjax as adm
models = adm.problems.hex_world(), adm.problems.frozen_lake(gamma=1), adm.problems.river_swim()
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: print(event))
for model, average in zip(models, [False, False, True]):
    adm.solve(model, average=average)
assert "scipy.sparse" not in sys.modules
"""
    assert "compile" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def smooth(x, gamma, terminal):
    """A model and a policy with no ties and no zeros, as functions of one number."""
    rng = np.random.default_rng(1)
    case = random_case(1, terminal=terminal, rewards=lambda rng: -rng.random((S, A, K)))
    case.successors[..., 0] = ((np.arange(S) + 1) % S)[:, None]
    if terminal == 2:  # Each of the last two states becomes a class of its own.
        case.successors[-2:], case.terminal[:] = np.arange(S - 2, S)[:, None, None], False
        case.successors[0, :, 1] = S - 1

    def shares(*shape, mask=True):
        return jax.nn.softmax(rng.normal(size=shape) * x, where=mask)

    tables = case.successors, shares(S, A, K), case.rewards * x, gamma - (gamma < 1) * x / 10
    model = adm.SparseMDP(*tables, terminal=case.terminal, mask=case.mask, start=shares(S))
    return model, shares(S, A, mask=case.mask)


def everything(found):
    return found.value + jnp.sin(found.U).sum() + jnp.cos(jnp.nan_to_num(found.Q, neginf=0)).sum()


def visits(model, policy, **options):
    return jnp.sin(3 * mdps.occupancy(model, policy, **options)).sum()


OBJECTIVES = {
    "discounted": (0.9, 0, lambda model, _: everything(adm.solve(model))),
    "total": (1, 1, lambda model, _: everything(adm.solve(model))),
    "average": (1, 0, lambda model, _: everything(adm.solve(model, average=True))),
    "several gains": (1, 2, lambda model, _: adm.solve(model, average=True).gain),
    "policy": (1, 1, lambda *both: everything(adm.evaluate(*both))),
    "a policy's gain": (1, 0, lambda *both: everything(adm.evaluate(*both, average=True))),
    "visits": (0.9, 1, visits),
    "shares": (1, 0, functools.partial(visits, average=True)),
    "shares of several classes": (1, 2, functools.partial(visits, average=True)),
}


@thorough
@pytest.mark.parametrize("name", OBJECTIVES)
def test_derivatives_outside_jit_match_central_differences(name):
    *shape, objective = OBJECTIVES[name]

    def function(x):
        return objective(*smooth(x, *shape))

    expected = central_difference(function, 0.7, 1.0)
    assert abs(expected) > 1e-3
    slopes = jax.grad(function)(0.7), jax.jvp(function, (0.7,), (1.0,))[1]
    np.testing.assert_allclose(slopes, expected, rtol=1e-6)


@thorough
def test_the_derivative_of_a_long_chain_in_a_batch_and_under_a_later_jit():
    n = 2000

    def value(up):
        paid, ends = -np.ones((n + 1, 1)), np.arange(n + 1) == n
        return adm.solve(walk(n, [up], paid=paid, terminal=ends, start=n // 2)).value

    # Far from the floor, each state takes 1 / (2 up - 1) steps.
    slope = n / 0.2**2
    assert jax.jacrev(value)(0.6) == pytest.approx(slope, rel=1e-9)
    assert jax.jit(jax.vjp(value, 0.6)[1])(1.0)[0] == pytest.approx(slope, rel=1e-9)


@thorough
def test_the_derivative_through_an_end_component():
    def value(p):
        return adm.solve(adm.problems.frozen_lake(p_intended=p, gamma=1)).value

    assert jax.grad(value)(0.5) == pytest.approx(
        float(central_difference(value, 0.5, 1.0)), rel=1e-6
    )

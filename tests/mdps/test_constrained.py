"""Constrained optima against the full linear program, and trade-offs against every policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, K, S, all_policies, central_difference, gains_of, random_case
from scipy.optimize import linprog

import admjax as adm
from admjax.mdps import solve_constrained, trade_off
from admjax.mdps._constrained import warm_start

GAMMA = 0.875


def totals(case, tables, policy, average):
    """What a policy earns of each table, from the uniform start."""
    T = np.einsum("sa,sat->st", np.asarray(policy, float), case.T)
    paid = np.where(case.terminal, 0, (policy * np.asarray(tables)).sum(-1))
    if average:
        return gains_of(T[None], paid).mean(-1)
    return np.linalg.solve(np.eye(S) - GAMMA * T, paid.T).mean(0)


def full_program(case, costs, limits, average):
    """The visits are its variables. For the average, so are those on the way (Kallenberg)."""
    T = case.T + case.terminal[:, None, None] * np.eye(S)[:, None]
    own, start = np.eye(S).repeat(A, 1), np.full(S, 1 / S)
    flow = own - (1 if average else GAMMA) * T.reshape(-1, S).T
    paid = np.where(case.terminal[:, None], 0, [case.R, *costs]).reshape(-1, S * A)
    bounds, scale = [(0, None if x else 0) for x in case.mask.ravel()], abs(paid[0]).max()
    if average:
        flow, start = np.block([[flow, 0 * flow], [own, flow]]), np.r_[0 * start, start]
        paid, bounds = np.c_[paid, 0 * paid], 2 * bounds
    found = linprog(-paid[0] / scale, paid[1:], limits, flow, start, bounds)
    return (-scale * found.fun, -scale * found.ineqlin.marginals) if found.success else None


def question(seed, average):
    case, rng = random_case(seed), np.random.default_rng(seed)
    if average:
        # Every state may be left for state 0, so a policy has one place to settle.
        case.successors[..., -1] = 0
        case = case._replace(probs=0.9 * case.probs + [0, 0, 0.1], terminal=np.zeros(S, bool))
    costs = rng.random((1 + seed % 3, S, A)) * 10.0 ** rng.integers(-3, 4, (1 + seed % 3, 1, 1))
    usual = totals(case, costs, case.mask / case.mask.sum(1, keepdims=True), average)
    return case, costs, usual * rng.uniform(0.7, 1.1, len(costs))


@pytest.mark.parametrize("average", [False, True])
def test_the_policy_earns_the_optimum_of_the_full_program(precision, average):
    solved = 0
    for seed in range(30):
        case, costs, limits = question(seed, average)
        model = (case.sparse if seed % 2 else case.dense)(GAMMA)
        asked = {"costs": costs, "limits": limits, "average": average}
        if (truth := full_program(case, costs, limits, average)) is None:
            with pytest.raises(RuntimeError, match=r"cannot.*be met.*least cost"):
                solve_constrained(model, **asked)
            continue
        found, scale = jax.device_get(solve_constrained(model, **asked)), abs(case.rewards).max()
        assert abs(found.value - truth[0]) <= found.error_bound + 1e-11 * scale < 1e-3 * scale
        earned = totals(case, [case.R, *costs], found.policy, average)
        np.testing.assert_allclose(earned, [found.value, *found.costs], 1e-5, 1e-6 * scale)
        assert (found.costs <= limits * (1 + 1e-6)).all() and not found.policy[~case.mask].any()
        np.testing.assert_allclose(
            found.multipliers * limits, truth[1] * limits, 1e-3, 1e-6 * scale
        )
        solved += 1
    assert 15 < solved < 30


@pytest.mark.parametrize("limit", [0.0, 0.5])
def test_warm_starts_on_a_large_model_change_no_answer(monkeypatch, limit):
    rng, shape = np.random.default_rng(0), (60, 3, 3)
    tables = rng.integers(0, 60, shape), rng.dirichlet(np.ones(3), shape[:2]), rng.random(shape)
    model = adm.SparseMDP(*tables, 0.9, start=0, terminal=np.arange(60) == 59)
    asked = {"costs": rng.random(shape[:2]) * [0, 1, 1], "limits": limit}
    plain = solve_constrained(model, **asked)
    monkeypatch.setattr(warm_start, "_LEAST_STATES", 0)
    warm = solve_constrained(model, **asked)
    assert warm.error_bound < 1e-7 and warm.costs == pytest.approx(limit, 1e-10, 1e-20)
    np.testing.assert_allclose(
        [warm.value, warm.multipliers], [plain.value, plain.multipliers], 1e-8
    )


def test_a_limit_may_be_the_least_cost_and_is_priced_for_more(float32):
    shop = adm.DiscreteMDP([[[1]] * 3], [[3, 2, 0]], 0.99)
    for costs, limit, value, price in [
        ([[3, 2, 1]], 100, 0, 2),
        ([[3, 1, 0]], 0, 0, 2),
        ([[3, 1, 0]], 1e-9, 2e-9, 2),
        ([[3, 1, 0]], 1e30, 300, 0),
    ]:
        found = solve_constrained(shop, costs=costs, limits=limit)
        np.testing.assert_allclose([found.value, found.multipliers], [value, price], 1e-5)
    # Two opposite limits fix an amount.
    found = solve_constrained(shop, costs=[[[1, 0, 0]], [[-1, 0, 0]]], limits=[25, -25])
    np.testing.assert_allclose(found.policy, [[0.25, 0.75, 0]], 1e-5)


def test_limits_that_cannot_be_met_name_the_least_cost():
    shop, costs = adm.DiscreteMDP([[[1], [1]]], [[3, 1]], 0.9), [[[2, 1]], [[0, 1]]]
    with pytest.raises(RuntimeError, match=r"Limit 0 cannot be met: it is 9, .* is 10\."):
        solve_constrained(shop, costs=costs, limits=[9, 20])
    with pytest.raises(RuntimeError, match=r"all be met at once. Limit 0 is 12, .* is 17\."):
        solve_constrained(shop, costs=costs, limits=[12, 3])
    found = solve_constrained(shop, costs=costs, limits=[9, 20], throw=False)
    assert not found.converged and np.isnan(found.value) and found.error_bound == np.inf


def test_where_the_policy_never_goes_it_acts_at_the_prices():
    # State 1 is never reached. At a price of 2, its action 1 is best: 4 - 2 beats 9 - 10 and 1.
    model = adm.DiscreteMDP(np.eye(2)[:, None].repeat(3, 1), [[3, 1, 0], [9, 4, 1]], 0.9, start=0)
    found = solve_constrained(model, costs=[[1, 0, 0], [5, 1, 0]], limits=4)
    np.testing.assert_allclose(found.policy, [[0.4, 0.6, 0], [0, 1, 0]])


def test_an_average_that_needs_two_places_is_earned_or_refused():
    def earned(T, rewards, costs):
        model = adm.DiscreteMDP(T, rewards, 1.0, start=0)
        found = solve_constrained(model, costs=costs, limits=0.25, average=True)
        chain = (np.einsum("sa,sat->st", found.policy, T) + np.eye(len(T))) / 2
        shares = np.linalg.matrix_power(chain, 2**20)[0, :, None] * np.asarray(found.policy)
        return [found.value, (shares * rewards).sum(), (shares * costs).sum()]

    fork, paid = np.eye(3)[[[1, 2], [1, 1], [2, 2]]], np.array([[0, 0], [0, 0], [1, 1]])
    np.testing.assert_allclose(earned(fork, 2 * paid, paid), [0.5, 0.5, 0.25])
    # Stay or move. If moving has a price, only ever rarer moves approach the optimum.
    rooms, paid = np.eye(2)[[[0, 1], [1, 0]]], np.array([[0, 0], [1, 1]])
    np.testing.assert_allclose(earned(rooms, 2 * paid, paid), [0.5, 0.5, 0.25])
    with pytest.raises(RuntimeError, match=r"best average reward is 0.5, but no policy"):
        earned(rooms, 2 * paid - [[0, 1]], paid)


def test_without_a_discount_every_policy_must_end():
    T = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]])
    model = adm.DiscreteMDP(T, [[1, 0], [0, 0]], 1.0, start=0, terminal=[False, True])
    assert solve_constrained(model, costs=[[1, 0], [7, 7]], limits=1.5).value == pytest.approx(1.5)
    with pytest.raises(RuntimeError, match=r"from state 0 .* one can go on for ever"):
        solve_constrained(adm.problems.frozen_lake(gamma=1.0), costs=np.ones((16, 4)), limits=9)


@pytest.mark.parametrize("average", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_every_result_has_its_derivative_under_jit(average):
    case, costs, _ = question(4, average)
    rng = np.random.default_rng(0)
    if average:
        # Chance and the policy decide between two closed classes.
        case = case._replace(successors=np.r_[[[[1, 2, 4]] * A], rng.integers(0, 2, (S - 1, A, K))])
        case.successors[1:] += np.array([2, 2, 2, 4, 4])[:, None, None]
        case.successors[2:, :, :2] = np.array([[2, 3], [2, 3], [4, 5], [4, 5]])[:, None]
    # No two rows are alike, since a tie is a kink.
    case = case._replace(probs=rng.dirichlet(np.full(K, 3), (S, A)))
    usual = totals(case, costs, case.mask / case.mask.sum(1, keepdims=True), average)
    rewards = rng.normal(size=(S, A, K)) + 3 * (costs[0] / costs[0].max())[..., None]
    point = np.log(case.probs), rewards, costs, usual * [1, 2], np.array(GAMMA), np.zeros(S)

    def results(point):
        logits, rewards, costs, limits, gamma, start = point
        model = case._replace(probs=jax.nn.softmax(logits), rewards=rewards).sparse(gamma)
        model = adm.replace(model, start=jax.nn.softmax(start))
        found = solve_constrained(model, costs=costs, limits=limits, average=average)
        return found.value, found.costs, found.multipliers, found.policy

    found, slopes = jax.jit(lambda x: (results(x), jax.jacrev(results)(x)))(point)
    assert found[2][0] > 0 == found[2][1]
    np.testing.assert_allclose(slopes[0][3], found[2])
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape) * np.where(x == 0, 1, x), point)
    differences = central_difference(results, point, direction, 1e-6)
    for slope, expected in zip(slopes, differences, strict=True):
        along = sum(np.tensordot(x, d, d.ndim) for x, d in zip(slope, direction, strict=True))
        np.testing.assert_allclose(along, expected, 1e-5, 1e-7)


@pytest.mark.thorough
def test_a_batch_of_limits_gives_prices_and_failures(float32):
    drone, charges = adm.problems.delivery_drone(), np.array([[0, 1], [0, 1]])

    def value(limit):
        return solve_constrained(drone, costs=charges, limits=limit).value

    limits = jnp.array([1.0, 2.0, 5.0])
    prices = [solve_constrained(drone, costs=charges, limits=x).multipliers for x in limits]
    np.testing.assert_allclose(jax.vmap(jax.grad(value))(limits), prices, 1e-5)
    with pytest.raises(RuntimeError, match=r"it is -1, but the least cost .* is 0"):
        jax.vmap(value)(limits - 2)


@pytest.mark.thorough
def test_rollouts_earn_the_value_and_spend_the_limit(float32, key):
    drone, charges = adm.problems.delivery_drone(), np.array([[0.0, 1], [0, 1]])
    found = solve_constrained(drone, costs=charges, limits=2)
    for model, expected in (drone, found.value), (adm.replace(drone, rewards=charges), 2):
        runs = adm.rollout(model, found.policy, key=key, steps=150, episodes=10_000)
        assert abs(runs.value - expected) < 4 * runs.standard_error


@pytest.mark.parametrize("average", [False, True])
def test_a_trade_off_has_the_corners_of_all_policies(float32, average):
    for seed in range(8):
        case = question(seed, average)[0]
        other = np.random.default_rng(seed).integers(-3, 4, (S, A)) * ~case.terminal[:, None]
        curve = jax.device_get(trade_off(case.sparse(GAMMA), other, average=average))
        policies, T, R = all_policies(case)
        paid = np.stack([R, other[np.arange(S), policies]])
        if average:
            points = gains_of(T, paid).mean(-1).T
        else:
            points = np.linalg.solve(np.eye(S) - GAMMA * T, paid[..., None]).mean((-2, -1)).T
        bound, scales = curve.error_bound, abs(points).max(0)
        assert bound < 1e-3 * scales.max()
        own = [totals(case, [case.R, other], np.eye(A)[x], average) for x in curve.policies]
        np.testing.assert_allclose(curve.values, own, rtol=0, atol=bound)
        # No policy lies beyond a piece or an end, and each corner is a turn.
        weights = np.c_[np.r_[1, np.ones_like(curve.prices), 0], np.r_[0, curve.prices, 1]]
        beyond = (points @ weights.T).max(0) - (own @ weights.T).max(0)
        assert (beyond <= 1e-6 * weights @ scales).all()
        assert (np.diff(np.r_[0, curve.prices]) > 0).all()


@pytest.mark.thorough
def test_a_trade_off_is_differentiable_and_may_be_coarse():
    menu, second = lambda x: adm.DiscreteMDP([[[1]] * 3], [[4, x, 0]], 0.5), [[0, 2, 3]]
    slopes = jax.jacrev(lambda x: trade_off(menu(x), second).prices)(3.0)
    np.testing.assert_allclose(slopes, [-0.5, 1])
    coarse = trade_off(menu(3.0), second, tol=2)
    assert len(coarse.values) == 2 and coarse.error_bound == pytest.approx(10 / 7)
    with pytest.raises(RuntimeError, match="more than 2 corners"):
        trade_off(menu(3.0), second, max_corners=2)
    with pytest.raises(ValueError, match="does not work under jit"):
        jax.jit(lambda x: trade_off(menu(x), second))(3.0)


def test_bad_questions_name_their_place():
    drone, costs = adm.problems.delivery_drone(), np.ones((1, 2, 2))
    for changes, message in [
        ({"costs": np.ones((2, 3))}, "2 states and 2 actions"),
        ({"costs": [[0, 0], [np.nan, 0]]}, r"nan at state 1 \('low'\), action 0"),
        ({"limits": [1, 2]}, "one number for each of 1 costs"),
        ({"limits": [np.inf]}, "Limit 0 is inf"),
        ({"mdp": adm.replace(drone, horizon=3)}, "has a horizon of 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve_constrained(**{"mdp": drone, "costs": costs, "limits": [20]} | changes)
    with pytest.raises(TypeError):
        solve_constrained(adm.models.TimeVaryingMDP([drone]), costs=costs, limits=[20])

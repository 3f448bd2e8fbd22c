"""Robust values against a linear program for each row, and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, K, S, central_difference, random_case
from scipy.optimize import linprog

import admjax as adm
from admjax.mdps import robust_value_iteration
from admjax.mdps._backups.uncertainty import Ball, Intervals
from admjax.models._mdp.overflow import Overflow


def worst_in_ball(probs, values, radius):
    """The variables are what each outcome gains and what it loses."""
    ones = np.ones(len(probs))
    bounds = [(0, 1.0 * (p > 0)) for p in probs] + [(0, p) for p in probs]
    cost = np.r_[values, -values] / max(abs(values).max(), 1e-30)
    x = linprog(cost, [np.r_[ones, ones]], [radius], [np.r_[ones, -ones]], [0], bounds).x
    return (probs + x[: len(probs)] - x[len(probs) :]) @ values


def worst_between(lower, upper, values):
    bounds = np.c_[lower, upper].clip(0, 1)
    cost = values / max(abs(values).max(), 1e-30)
    return linprog(cost, A_eq=[np.ones(len(values))], b_eq=[1], bounds=bounds).x @ values


def worst_Q(case, gamma, U, radius=None, lower=None, upper=None):
    Q = np.where(case.mask, 0.0, -np.inf)
    for at in zip(*np.nonzero(case.mask & ~case.terminal[:, None]), strict=True):
        values = case.rewards[at] + gamma * np.asarray(U, float)[case.successors[at]]
        if radius is None:
            Q[at] = worst_between(lower[at], upper[at], values)
        else:
            Q[at] = worst_in_ball(case.probs[at], values, radius[at])
    return Q


def backed_up(*arguments, **doubt):
    return worst_Q(*arguments, **doubt).max(1)


def as_dense(case, by_outcome):
    """The same case with an outcome for each next state."""
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(S, A, S)) if by_outcome else case.R[..., None].repeat(S, 2)
    case = case._replace(successors=np.indices((S, A, S))[2], probs=case.T, rewards=rewards)
    paid = rewards if by_outcome else rewards[..., 0]
    return case, adm.DiscreteMDP(case.probs, paid, 0.9, terminal=case.terminal, mask=case.mask)


def overflowing(case, gamma):
    rest = (table[..., 1:].ravel() for table in case[:3])
    more = Overflow(np.arange(S * A).repeat(K - 1), *rest, K - 1)
    flags = {"terminal": case.terminal, "mask": case.mask}
    return adm.SparseMDP(*(x[..., :1] for x in case[:3]), gamma, overflow=more, **flags)


def doubt_of(kind, case, seed):
    rng = np.random.default_rng(seed)
    if kind == "ball":
        return {"radius": rng.choice([0, 0.1, 0.4, 1, 2.5], (S, A))}
    below, above = rng.choice([0, 0.1, 0.5], (2, *case.probs.shape))
    return {"lower": case.probs - below, "upper": case.probs + above}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("ball", "sparse"),
        ("intervals", "dense"),
        thorough("ball", "dense"),
        thorough("intervals", "sparse"),
        thorough("ball", "overflow"),
        thorough("ball", "dense by outcome"),
    ],
)
def test_values_solve_the_equation_and_the_worst_model_earns_them(float32, kind, form):
    for seed in range(6):
        case = random_case(seed)
        if "dense" in form:
            case, model = as_dense(case, form != "dense")
        else:
            model = case.sparse(0.9) if form == "sparse" else overflowing(case, 0.9)
        doubt = doubt_of(kind, case, seed)
        found = robust_value_iteration(model, **doubt)
        scale = abs(case.rewards).max()
        # A contraction's residual bounds the error.
        error = abs(backed_up(case, 0.9, found.U, **doubt) - found.U).max() / (1 - 0.9)
        assert error <= found.error_bound <= 2e-3 * scale

        worst, states = found.worst_model, np.arange(S)
        assert type(worst) is type(model)
        T, R = (np.asarray(x, float)[states, found.policy] for x in (worst.T, worst.R))
        earned = np.linalg.solve(np.eye(S) - 0.9 * T * ~case.terminal[:, None], R)
        np.testing.assert_allclose(earned, found.U, atol=float(found.error_bound))
        moved = abs(np.asarray(worst.T) - np.asarray(model.T)).sum(-1)
        assert kind != "ball" or (moved <= doubt["radius"] + 1e-6).all()


def random_policy(case, seed):
    weights = np.random.default_rng(seed).random((S, A)) * case.mask
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "form", ["random", thorough("actions"), thorough("dense"), thorough("horizon")]
)
def test_a_given_policy_has_its_own_worst_values(float32, form):
    for seed in range(4):
        case = random_case(seed)
        case, model = as_dense(case, False) if form == "dense" else (case, case.sparse(0.9))
        doubt = doubt_of("intervals" if form == "dense" else "ball", case, seed)
        policy = shares = random_policy(case, seed)
        if form == "actions":
            shares = np.eye(A)[policy := policy.argmax(1)]
        horizon = 3 if form == "horizon" else None
        found = robust_value_iteration(model, policy=policy, horizon=horizon, **doubt)
        U = np.zeros(S) if horizon else found.U
        for _ in range(horizon or 1):
            Q = worst_Q(case, 0.9, U, **doubt)
            U = (shares * np.where(case.mask, Q, 0)).sum(1)
        bound = float(found.error_bound)
        assert abs(U - found.U).max() / (1 if horizon else 1 - 0.9) <= bound
        assert bound <= 2e-3 * abs(case.rewards).max()
        np.testing.assert_allclose(found.Q, Q, atol=bound)
        np.testing.assert_allclose(adm.evaluate(found.worst_model, policy).U, U, atol=2 * bound)
    barred = case.mask.argmin(1) if form == "actions" else np.full((S, A), 1 / A)
    with pytest.raises(RuntimeError, match="must choose among the available actions"):
        robust_value_iteration(model, policy=barred, horizon=horizon, **doubt)


@pytest.mark.thorough
@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_the_worst_value_of_a_random_policy_has_derivatives(gamma):
    """Each step costs 1 or 3 and ends the episode with chance 0.2 or 0.6, less half the radius."""
    T, ends = [[[0.8, 0.2], [0.4, 0.6]]] * 2, np.array([False, True])
    model = adm.DiscreteMDP(T, [[-1, -3]] * 2, gamma, terminal=ends)

    def value(q, radius):
        policy = jnp.array([[1 - q, q]] * 2)
        return robust_value_iteration(model, radius=radius, policy=policy).U[0]

    def exact(q, radius):
        return -(1 + 2 * q) / (1 - gamma * (0.8 - 0.4 * q + radius / 2))

    found, truth = (jax.jit(jax.value_and_grad(f, (0, 1)))(0.3, 0.1) for f in (value, exact))
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(truth), 1e-6)


@pytest.mark.parametrize(
    ("width", "shared"), [thorough(20, False), thorough(100, True), thorough(100, False)]
)
def test_wide_rows_with_ties_match_a_linear_program(float32, width, shared):
    rng = np.random.default_rng(width)
    probs = rng.dirichlet(np.ones(width), 8) * (rng.random((8, width)) < 0.7)
    probs /= probs.sum(1, keepdims=True)
    values = rng.normal(size=(1 if shared else 8, width))
    values[::2] = values[::2].round()
    radii, lower, upper = np.linspace(0, 2.1, 8), probs / 2, probs + 0.02

    @jax.jit
    def least(values):
        sets = Ball.of(jnp.array(probs.T), jnp.array(radii)), Intervals.of(lower.T, upper.T)
        return [(x.least_mean(values), (x.worst(values) * values).sum(0)) for x in sets]

    rows = np.broadcast_to(values, probs.shape)
    truths = [*map(worst_in_ball, probs, rows, radii)], [*map(worst_between, lower, upper, rows)]
    for found, truth in zip(least(values.T), truths, strict=True):
        np.testing.assert_allclose(found, [truth, truth], atol=2e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["ball", "intervals"])
def test_derivatives_match_differences_under_jit(kind):
    case = random_case(3, rewards=lambda rng: rng.normal(size=(S, A, K)))
    rng = np.random.default_rng(0)
    point = rng.normal(size=(S, A, K)), case.rewards, np.full((S, A), 0.15), np.array(0.9)

    def value(point):
        logits, rewards, width, gamma = point
        probs = jax.nn.softmax(logits)
        model = case._replace(probs=probs, rewards=rewards).sparse(gamma)
        if kind == "ball":
            return robust_value_iteration(model, radius=width, horizon=4).value
        bounds = {"lower": probs - width[..., None], "upper": probs + width[..., None]}
        return robust_value_iteration(adm.replace(model, gamma=0.9), **bounds).value

    both = jax.jit(jax.value_and_grad(value))
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)
    slope = sum(map(np.vdot, both(point)[1], direction))
    expected = central_difference(lambda x: both(x)[0], point, direction, 1e-5)
    np.testing.assert_allclose(slope, expected, rtol=1e-3)


@pytest.mark.thorough
def test_over_a_horizon_the_worst_model_changes_with_the_step(key):
    case, final = random_case(1, terminal=1), np.arange(S) * 1.0
    model = adm.replace(case.sparse(1.0), horizon=3, final_reward=final)
    found, U = robust_value_iteration(model, radius=0.3), np.where(case.terminal, 0, final)
    for _ in range(3):
        U = backed_up(case, 1.0, U, np.full((S, A), 0.3))
    np.testing.assert_allclose(found.U, U, atol=1e-9)
    assert found.trace is None
    runs = adm.rollout(found.worst_model, found.policy, key=key, steps=3, episodes=20_000)
    assert abs(runs.value - found.value) < 4 * runs.standard_error


@pytest.mark.thorough
def test_without_a_discount_the_policy_cannot_be_held_in_a_free_cycle(float32):
    # Action 0 of state 0 nearly always wins at once, but may never. Action 1 goes by state 1, which
    # pays 1 for as long as it lasts.
    successors = [[[0, 2], [1, 1]], [[1, 2], [1, 2]], [[2, 2], [2, 2]]]
    probs = [[[0.1, 0.9], [1, 0]], [[0.9, 0.1]] * 2, [[1, 0]] * 2]
    rewards = [[[0, 9], [0, 0]], [[1, 1]] * 2, [[0, 0]] * 2]
    model = adm.SparseMDP(successors, probs, rewards, 1.0, terminal=[False, False, True], start=0)
    found = robust_value_iteration(model, radius=[[2, 0], [0.3, 0.3], [0, 0]])
    np.testing.assert_allclose(found.U, [4, 4, 0], rtol=1e-5)
    assert found.policy[0] == 1


@pytest.mark.thorough
def test_a_function_bounds_only_possible_outcomes_also_in_a_traced_overflow():
    case, bounds = random_case(2), {"lower": lambda p: p - 0.1, "upper": lambda p: p + 0.1}
    U = jax.jit(lambda model: robust_value_iteration(model, **bounds).U)(overflowing(case, 0.9))
    tables = {name: (case.probs > 0) * bound(case.probs) for name, bound in bounds.items()}
    np.testing.assert_allclose(backed_up(case, 0.9, U, **tables), U, rtol=1e-7)


def test_bad_doubts_name_their_place():
    drone = adm.problems.delivery_drone()
    T, place = np.asarray(drone.T), r"state 1 \('low'\), action 0"
    at = np.array([[0, 0], [1, 0]])
    for doubt, message in [
        ({}, "either radius"),
        ({"radius": 0.1, "lower": T, "upper": T}, "either radius"),
        ({"lower": T}, "both lower"),
        ({"radius": [0.1, 0.2]}, "one number or have the shape"),
        ({"radius": -at}, f"at least 0.*{place}"),
        ({"radius": np.where(at, np.nan, 0)}, f"nan at {place}"),
        ({"lower": T[0], "upper": T}, "lower must have the shape"),
        ({"lower": T + 0.1 * at[..., None], "upper": T}, f"{place}.*above upper"),
        ({"lower": T - 1, "upper": T - 0.2 * at[..., None]}, f"{place}.*upper to 0.8"),
    ]:
        with pytest.raises(ValueError, match=message):
            robust_value_iteration(drone, **doubt)
    with pytest.raises(TypeError):
        robust_value_iteration(adm.models.TimeVaryingMDP([drone]), radius=0.1)

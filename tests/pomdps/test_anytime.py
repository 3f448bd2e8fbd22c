import contextlib
import itertools
import json
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from figures import assert_figure
from orchard import orchard
from scipy.optimize import linprog

import admjax as adm
from admjax.pomdps._search import lower, meter, simplex, tables, teeth
from admjax.pomdps._search.anytime import solve_anytime
from admjax.pomdps._search.groups import Groups
from admjax.pomdps._search.tables import SearchTables

MODELS = Path(__file__).parents[3] / "shared" / "models"


def random_model(seed, n_states, gamma, *, blocks=1):
    """Sparse rows and rewards of either sign. An observation tells the block of the state."""
    rng = np.random.default_rng(seed)
    T = rng.dirichlet(np.ones(n_states), (n_states, 2))
    T = np.where(np.sort(T)[..., [-2]] <= T, T, 0)
    own = np.arange(n_states)[:, None] % blocks == np.arange(2 * blocks) % blocks
    O = rng.dirichlet(np.full(2 * blocks, 0.5), (2, n_states)) * own
    R = rng.normal(size=(n_states, 2)) + rng.choice([-3, 0, 3])
    start = rng.dirichlet(np.full(n_states, 0.3))
    T, O = (table / table.sum(-1, keepdims=True) for table in (T, O))
    return adm.DiscretePOMDP(T, R, O, gamma, start=start)


def corridor(length, gamma):
    """Two doors at one end of a corridor, and at the other a sign that tells which one pays."""
    T, R = np.zeros((2, length, 4, 2, length)), np.zeros((2, length, 4))
    O = np.zeros((4, 2, length, 3))
    for side, cell in itertools.product(range(2), range(length)):
        reached = max(cell - 1, 0), min(cell + 1, length - 1), cell, cell
        T[side, cell, range(4), side, reached] = 1
        O[:, side, cell, 1 + side if cell == length - 1 else 0] = 1
    T[:, 0, 2:] = 0
    T[:, 0, 2:, :, 0], R[:, 0, 2:] = 0.5, [[1, -1], [-1, 1]]
    n, start = 2 * length, np.tile(np.arange(length) == 0, 2) / 2
    arrays = T.reshape(n, 4, n), R.reshape(n, 4), O.reshape(4, n, 3)
    return adm.DiscretePOMDP(*arrays, gamma, start=start)


def kernel(model):
    return np.einsum("sat,ato->aost", np.asarray(model.T, float), np.asarray(model.O, float))


def brute_force(model, horizon):
    K, R, gamma = kernel(model), np.asarray(model.R), float(model.gamma)

    def value(weights, steps):
        Q = weights @ R
        if steps > 1:
            Q = Q + gamma * value(np.einsum("...s,aost->...aot", weights, K), steps - 1).sum(-1)
        return Q.max(-1)

    return value(np.asarray(model.start), horizon)


def plan_value(model, plan):
    K, R = kernel(model), np.asarray(model.R)
    actions, successors = np.asarray(plan.actions), np.asarray(plan.successors)
    alphas = np.zeros((len(actions) + 1, model.n_states))
    for node in reversed(range(len(actions))):
        later = np.einsum("ost,ot->s", K[actions[node]], alphas[successors[node]])
        alphas[node] = R[:, actions[node]] + float(model.gamma) * later
    return alphas[0] @ np.asarray(model.start)


def bounds(solution):
    return float(solution.value), float(solution.value) + float(solution.error_bound)


def assert_policy_keeps_its_promise(model, solution):
    """No vector exceeds its own action's lookahead on the set, at any belief the policy meets."""
    K, R, rng = kernel(model), np.asarray(model.R), np.random.default_rng(0)
    alphas, actions = np.asarray(solution.alphas), np.asarray(solution.actions)
    assert (alphas @ np.asarray(model.start)).max() >= float(solution.value) - 1e-9
    for step in range(200):
        if step % 20 == 0:
            belief = np.asarray(model.start)
        best = np.argmax(alphas @ belief)
        weights = belief @ K[actions[best]]
        later = float(model.gamma) * (weights @ alphas.T).max(1).sum()
        assert alphas[best] @ belief <= belief @ R[:, actions[best]] + later + 1e-9
        belief = rng.choice(weights, p=weights.sum(1) / weights.sum())
        belief = belief / belief.sum()


@pytest.mark.parametrize(
    ("name", "optimum"), [("crying_baby", -24.674935), ("fork", 27.114863), ("tiger", 19.371368)]
)
def test_classic_optima(name, optimum):
    solution = adm.pomdps.anytime_search(getattr(adm.problems, name)(), tol=1e-7)
    assert solution.converged and solution.error_bound <= 1e-7
    np.testing.assert_allclose(bounds(solution), optimum, atol=1e-6, rtol=0)


@pytest.mark.thorough
def test_solution_of_the_crying_baby(key, precision):
    baby = adm.problems.crying_baby()
    solution = adm.solve(baby)
    assert solution.value.dtype == solution.alphas.dtype == precision
    order = np.argsort(solution.actions)
    assert np.asarray(solution.actions)[order].tolist() == [0, 2]
    optimal = [[-19.674935, -29.674935], [-16.305483, -38.251162]]
    np.testing.assert_allclose(np.asarray(solution.alphas)[order], optimal, atol=3e-3)
    _, low, high = map(np.asarray, jax.tree.leaves(solution.history))
    assert (np.diff(low) >= 0).all() and (np.diff(high) <= 0).all() and low[-1] == solution.value
    runs = adm.rollout(baby, solution.policy, key=key, steps=150, episodes=2000)
    assert abs(runs.value - solution.value) < 4 * runs.standard_error


def test_it_compiles_nothing_and_repeats_itself(compilations):
    model = random_model(0, 5, 0.9)
    first, second = (adm.solve(model, max_iterations=6, throw=False) for _ in range(2))
    assert not compilations and first.iterations <= 6
    np.testing.assert_array_equal(first.alphas, second.alphas)


def test_the_answer_does_not_depend_on_the_cores(monkeypatch):
    monkeypatch.setattr(meter, "_WORTH_SHARING", 0)
    monkeypatch.setattr(tables, "_PART_ENTRIES", 2000)
    model, solutions = random_model(2, 40, 0.95, blocks=2), []
    for cores in 1, 4:
        monkeypatch.setattr(meter, "usable_cores", lambda cores=cores: cores)
        solutions.append(adm.solve(model, max_iterations=9, throw=False))
    np.testing.assert_array_equal(*(solution.alphas for solution in solutions))
    np.testing.assert_array_equal(*(solution.history.upper for solution in solutions))
    assert_policy_keeps_its_promise(model, solutions[1])


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_on_either_thread_is_raised_and_leaves_no_thread(monkeypatch, error):
    monkeypatch.setattr(meter, "usable_cores", lambda: 2)
    before, started = set(threading.enumerate()), threading.Event()

    def job():
        started.set()
        if error is MemoryError:
            raise error

    with pytest.raises(error), contextlib.closing(meter.Meter()) as own, own.sharing() as do:
        do(1e9, job)
        assert started.wait(60)
        if error is KeyboardInterrupt:
            raise error
    assert set(threading.enumerate()) <= before


def test_the_first_policy_finds_a_distant_reward():
    # A ring of cells, whose last pays for stopping. Moves slip, and readings may be a cell off.
    n, gamma = 50, 0.99
    stay, T = np.eye(n), np.zeros((n, 2, n))
    T[:, 0], T[:, 1, 0] = 0.2 * stay + 0.8 * np.roll(stay, 1, 1), 1
    R = np.column_stack([np.zeros(n), np.where(np.arange(n) == n - 1, 1, -1)])
    O = 0.9 * stay + 0.05 * (np.roll(stay, 1, 1) + np.roll(stay, -1, 1))
    model = adm.DiscretePOMDP(T, R, np.stack([O, O]), gamma, start=0)
    solution = adm.solve(model, max_iterations=4, throw=False)
    arrival = (0.8 * gamma / (1 - 0.2 * gamma)) ** (n - 1)
    seen = arrival / (1 - gamma * arrival)
    assert 0.7 * seen < solution.value < seen
    assert_policy_keeps_its_promise(model, solution)


def check_against_brute_force(seed):
    n_states, blocks = [(3, 1), (6, 2), (40, 4)][seed % 3]
    horizon = 4 if blocks > 2 else 5
    model = random_model(seed, n_states, [1, 0.7][seed % 2], blocks=blocks)
    exact, solution = brute_force(model, horizon), adm.solve(model, horizon=horizon)
    assert (np.asarray(solution.history.lower) <= exact).all()
    assert (np.asarray(solution.history.upper) >= exact).all()
    assert solution.error_bound < 1e-7 and solution.policy.depth == horizon
    assert plan_value(model, solution.policy) >= solution.value

    # After so many steps, the rest lies between those of the least and the largest reward.
    model = adm.replace(model, gamma=0.1)
    solution, R = adm.solve(model, tol=1e-6), np.asarray(model.R)
    least, most = brute_force(model, horizon) + 0.1**horizon / 0.9 * np.array([R.min(), R.max()])
    assert bounds(solution)[0] <= most and bounds(solution)[1] >= least

    model = adm.replace(model, gamma=0.95)
    solution = adm.solve(model, max_iterations=12, throw=False)
    assert solution.error_bound >= 0
    assert_policy_keeps_its_promise(model, solution)


@pytest.mark.parametrize("seed", range(6))
def test_random_models(seed):
    check_against_brute_force(seed)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(6, 60))
@pytest.mark.sweep
def test_more_random_models(seed):
    check_against_brute_force(seed)


def test_policy_is_sound_when_old_nodes_must_go(monkeypatch):
    monkeypatch.setattr(lower, "_SPARE_NODES", 0)
    monkeypatch.setattr(lower, "_ANCESTORS", 0)
    model = random_model(2, 40, 0.95, blocks=2)
    assert_policy_keeps_its_promise(model, adm.solve(model, max_iterations=12, throw=False))


@pytest.mark.parametrize(
    ("name", "horizon", "value"),
    [
        ("crying_baby", 1, -5),
        ("crying_baby", 30, -23.870129),
        ("fork", 10, 9.732555),
        ("machine_replacement", 20, 10.590814),
        ("catch", 5, 106.05066),
    ],
)
def test_horizons(name, horizon, value):
    model = getattr(adm.problems, name)()
    solution = adm.solve(model, horizon=horizon)
    np.testing.assert_allclose(bounds(solution), value, atol=1e-6, rtol=0)
    assert plan_value(model, solution.policy) == pytest.approx(value, abs=1e-6)


def test_distant_information_at_a_discount_near_one():
    length, gamma = 25, 0.9999
    optimum = gamma ** (2 * length - 2) / (1 - gamma ** (2 * length - 1))
    low, high = bounds(adm.solve(corridor(length, gamma), tol=1e-4))
    assert low <= optimum <= high <= low + 1e-4


def test_many_weak_readings():
    # The best policy listens until one side leads by some count: the gambler's ruin.
    p, cost, gamma = 0.55, -0.01, 0.999

    def value(lead):
        size = 2 * lead + 1
        P, R = np.zeros((size, size)), np.full(size, cost)
        for at in range(1, size - 1):
            P[at, at + 1], P[at, at - 1] = p, 1 - p
        P[[0, -1], lead], R[[0, -1]] = 1, (-100, 10)
        return np.linalg.solve(np.eye(size) - gamma * P, R)[lead]

    low, high = bounds(adm.solve(adm.problems.tiger(p, r_listen=cost, gamma=gamma), tol=1e-3))
    assert low <= max(map(value, range(1, 40))) <= high


def test_rock_sample_splits_by_position():
    model = adm.problems.rock_sample(4, 3)
    sizes = Groups(SearchTables(model, meter.Meter())).sizes
    assert sorted(sizes.tolist()) == [1] + [8] * 16
    solution = adm.solve(model, tol=0.1)
    assert solution.value > 10
    assert_policy_keeps_its_promise(model, solution)


def test_teeth_fit_under_the_belief_and_beat_one_tooth():
    rng = np.random.default_rng(0)
    beliefs, points = (rng.dirichlet(np.full(6, 2.0), count) for count in (100, 30))
    points[::3, 0] = beliefs[::2, 0] = 0
    depths = 1 - (points**2).sum(1)
    chosen, weights = teeth.fit(beliefs, points, depths, teeth.costs_of(points, depths))
    assert (weights >= 0).all()
    assert ((weights[..., None] * points[chosen]).sum(1) <= beliefs + 1e-15).all()
    with np.errstate(all="ignore"):
        sawtooth = (np.nanmin(beliefs[:, None] / points, -1) * depths).max(1)
    assert (weights * depths[chosen]).sum(1).mean() > 1.1 * sawtooth.mean()


def test_the_simplex_method_finds_the_best_mixture():
    rng = np.random.default_rng(0)
    beliefs, points = (rng.dirichlet(np.full(6, 0.7), count) for count in (12, 60))
    points[::3, 0] = beliefs[::2, 0] = 0
    beliefs[1], beliefs[3, 2], points[::4, 2] = points[1], 1e-25, 1e-26
    depths = 1 - (points**2).sum(1)
    chosen, weights = simplex.fit(beliefs, points, depths)
    assert (weights >= 0).all()
    assert ((weights[..., None] * points[chosen]).sum(1) <= beliefs * (1 + 1e-15)).all()
    best = [-linprog(-depths, points.T, belief).fun for belief in beliefs]
    np.testing.assert_allclose((weights * depths[chosen]).sum(1), best, rtol=1e-6)


def test_a_small_model_whose_beliefs_drift_converges_soon():
    solution = adm.solve(orchard(), max_iterations=20)
    assert bounds(solution)[0] < 148.2587 < bounds(solution)[1] < solution.value + 0.015


@pytest.mark.parametrize("kind", ["terminal", "by state", "not for one action"])
def test_an_offset_that_some_rewards_lack_does_not_set_the_tolerance(kind):
    # Each model is worth a known amount more than a plain one, for every sensible policy.
    plain = orchard(n=3)
    T, R, O = map(np.asarray, (plain.T, plain.R, plain.O))
    if kind == "terminal":
        T = np.pad(0.99 * T, ((0, 1), (0, 0), (0, 1)))
        T[..., 3] = 1 - T.sum(-1)
        R, O = np.pad(R + 1e4, ((0, 1), (0, 0))), O[:, [0, 1, 2, 2]]
        model = adm.DiscretePOMDP(T, R, O, 0.95, start=[0.6, 0.4, 0, 0], terminal=np.arange(4) == 3)
        plain, more = adm.replace(plain, gamma=0.95 * 0.99), 1e4 / (1 - 0.95 * 0.99)
    elif kind == "by state":
        bonus = np.array([3e5, 1e5, 0])
        R = R + bonus[:, None] - 0.95 * T @ bonus
        model, more = adm.DiscretePOMDP(T, R, O, 0.95, start=plain.start), 2.2e5
    else:
        R, taken = np.pad(R + 1e4, ((0, 0), (0, 1))), [0, 1, 2, 0]
        model, more = adm.DiscretePOMDP(T[:, taken], R, O[taken], 0.95, start=plain.start), 2e5
    # The costliest sensible action loses 9 a step, and the gap may be 0.2% of that over all steps.
    low, high = bounds(adm.solve(model))
    least, most = np.add(bounds(adm.solve(plain)), more)
    assert low <= most and least <= high <= low + 0.002 * 9 / (1 - 0.95)


def test_a_table_by_state_is_told_from_one_by_observation(key):
    with pytest.raises(ValueError, match=r"has 3 observations and 3 actions.*pomdp.mdp.*qmdp"):
        adm.rollout(orchard(), [0, 0, 2, 2], key=key, steps=5)


@pytest.mark.parametrize("horizon", [None, 6])
@pytest.mark.parametrize("calls", [0, 40, 300])
def test_ctrl_c_keeps_the_best_policy(monkeypatch, calls, horizon):
    model, count = random_model(4, 12, 0.95), itertools.count()

    def spend(self, work):
        self.work += work
        if next(count) == calls:
            raise KeyboardInterrupt

    monkeypatch.setattr(meter.Meter, "spend", spend)
    solution = adm.solve(model, tol=1e-12, horizon=horizon)
    assert not solution.converged
    if horizon:
        assert bounds(solution)[0] <= plan_value(model, solution.policy)
        assert brute_force(model, horizon) <= bounds(solution)[1]
    else:
        assert_policy_keeps_its_promise(model, solution)


def test_caps(monkeypatch, capsys):
    tiger, stop = adm.problems.tiger(), threading.Event()
    stop.set()
    for solution in adm.solve(tiger, max_seconds=1e-9), solve_anytime(tiger, stop):
        assert not solution.converged and bounds(solution)[0] < 19.37 < bounds(solution)[1]
    with pytest.raises(RuntimeError, match=r"between -20 and 189.*Raise max_iterations"):
        adm.solve(tiger, max_iterations=1, progress=True)
    assert "lower -20  upper 189" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="Rounding in float64"):
        adm.solve(tiger, tol=1e-15)
    monkeypatch.setattr("admjax.pomdps._search.anytime.DEFAULT_SECONDS", 1e-9)
    for solve in adm.solve, adm.pomdps.anytime_search:
        with pytest.warns(RuntimeWarning, match="Pass max_seconds=") as caught:
            solve(tiger)
        assert caught[0].filename == __file__


def test_degenerate_models():
    myopic = adm.solve(adm.problems.tiger(gamma=0))
    np.testing.assert_allclose(bounds(myopic), -1)
    unpaid = adm.solve(adm.replace(adm.problems.tram_loop(), gamma=0.9))
    assert unpaid.converged and bounds(unpaid) == (0, 0)
    tails = np.array([[1, 1e-200], [1e-200, 1]])
    faint = adm.DiscretePOMDP(np.stack([tails] * 2, 1), np.eye(2), np.stack([tails] * 2), 0.5)
    np.testing.assert_allclose(bounds(adm.solve(faint)), 1.5, atol=1e-3)


def test_an_unpaid_penalty_does_not_set_the_tolerance():
    tiger, taken = adm.problems.tiger(gamma=0.75), [0, 1, 2, 0]
    R = np.column_stack([tiger.R, [-1e9, -1e9]])
    model = adm.DiscretePOMDP(np.asarray(tiger.T)[:, taken], R, np.asarray(tiger.O)[taken], 0.75)
    np.testing.assert_allclose(bounds(adm.solve(model)), 1.933439, atol=5e-4)


def test_bad_input_is_named():
    tiger = adm.problems.tiger()
    with pytest.raises(ValueError, match="gamma < 1 or horizon="):
        adm.solve(adm.problems.machine_replacement())
    with pytest.raises(ValueError, match="tol must be one number above 0"):
        adm.solve(tiger, tol=np.nan)
    with pytest.raises(ValueError, match="past the limit"):
        adm.solve(tiger, horizon=10**9)
    with pytest.raises(TypeError, match="Did you mean 'max_seconds'"):
        adm.solve(tiger, max_second=1)
    with pytest.raises(ValueError, match="takes one concrete POMDP"):
        jax.eval_shape(adm.pomdps.anytime_search, tiger)
    with pytest.raises(RuntimeError, match="not valid"):
        adm.solve(jax.jit(adm.problems.tiger)(1.5))


def test_sawtooth_heuristic_search():
    baby = adm.replace(adm.problems.crying_baby(), start=0)
    corners = np.asarray(adm.pomdps.fast_informed_bound(baby, iterations=100).alphas).max(0)
    solution = adm.pomdps.sawtooth_heuristic_search(baby, corners=corners)
    first = solution.history.upper[0] - solution.history.lower[0]
    assert_figure("crying_baby.sawtooth_search_first_gap", first)
    assert_figure("crying_baby.sawtooth_search_last_gap", solution.error_bound)
    assert_figure("crying_baby.sawtooth_search_explorations", solution.iterations)
    assert bounds(solution)[0] <= -16.305483 <= bounds(solution)[1]
    with pytest.raises(RuntimeError, match="Raise depth"):
        adm.pomdps.sawtooth_heuristic_search(baby, max_iterations=1)


@pytest.mark.thorough
@pytest.mark.skipif(not MODELS.exists(), reason="needs the public model files")
def test_public_files():
    for name, known in json.loads((MODELS / "expected.json").read_text())["files"].items():
        if not name.endswith(".pomdp") or "numpy" not in known:
            continue
        model = adm.load(MODELS / name)
        for horizon, value in known["numpy"]["finite_horizon"].items():
            found = bounds(adm.solve(model, horizon=int(horizon)))
            np.testing.assert_allclose(found, value, rtol=1e-8, atol=1e-9, err_msg=name)
        for run in known.get("sarsop", [])[-1:]:
            low, high = bounds(adm.solve(model, max_iterations=20, throw=False))
            slack = 1e-5 * abs(run["lower"])
            assert low <= run["upper"] + slack and high >= run["lower"] - slack, name

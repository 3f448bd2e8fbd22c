"""No state that is out of reach, penalty that is avoided or unit of reward may change an answer."""

import jax
import numpy as np
import pytest
from sweeps import thorough_but

import admjax as adm
from admjax import pomdps

GAMMA = float(np.float32(0.95))
LINE = np.stack([np.linspace(0, 1, 21), np.linspace(1, 0, 21)], 1)
BELIEFS = np.pad(LINE, ((0, 0), (1, 0)))
# Listen until one side leads by two, and then open the other door.
COUNTING = [0, 0, 0, 2, 1], [[1, 2], [3, 0], [0, 4], [0, 0], [0, 0]]
CHANGES = {
    "far penalty": {"far": -1e9},
    "far prize": {"far": 1e12},
    "trap": {"far": -1e9, "leaves": True},
    "penalty": {"cost": (1e20, 1e20)},
    "penalty in one state": {"cost": (1e9, 2)},
    "tiny": {"unit": 1e-12},
    "vast": {"unit": 1e12},
}


def tiger(far=0.0, cost=(200, 200), leaves=False, unit=1.0):
    """The tiger in states 1 and 2. State 0 pays `far` for ever, and action 3 may lead there."""
    T, O = np.zeros((3, 4, 3)), np.full((4, 3, 2), 0.5)
    T[0, :, 0], T[1:, 1:, 1:], T[1:, 0, 1:] = 1, 0.5, np.eye(2)
    T[1:, 3] = [1, 0, 0] if leaves else [0, 0.5, 0.5]
    O[0, 1:] = [[0.85, 0.15], [0.15, 0.85]]
    R = np.array([[far] * 4, [-1, -100, 10, -cost[0]], [-1, 10, -100, -cost[1]]])
    return adm.DiscretePOMDP(T, unit * R, O, GAMMA, start=[0, 0.5, 0.5])


def counting_value(accuracy, gamma=GAMMA, leads=range(1, 12)):
    """The best rule that listens until one side leads by enough, from the gambler's ruin."""
    values = []
    for lead in leads:
        walk = accuracy * np.eye(2 * lead - 1, k=1) + (1 - accuracy) * np.eye(2 * lead - 1, k=-1)
        visits = np.linalg.inv(np.eye(len(walk)) - gamma * walk)[lead - 1]
        right, wrong = gamma * accuracy * visits[-1], gamma * (1 - accuracy) * visits[0]
        values.append((10 * right - 100 * wrong - visits.sum()) / (1 - gamma * (right + wrong)))
    return max(values)


def searched(model, belief, steps):
    """The optimal value, by trying every action after every history in float64."""
    T, R, O = (np.asarray(table, float) for table in (model.T, model.R, model.O))

    def value(mass, left):
        Q = mass @ R
        for action, seen in np.ndindex(4, 2) if left > 1 else ():
            later = value(mass @ T[:, action] * O[action, :, seen], left - 1)
            Q[action] += float(model.gamma) * later
        return Q.max()

    return value(belief, steps)


def swept(model, informed):
    """The QMDP or the fast informed vectors, by float64 sweeps."""
    T, R, O = (np.asarray(table, float) for table in (model.T, model.R, model.O))
    T, O, alphas = T / T.sum(-1, keepdims=True), O / O.sum(-1, keepdims=True), np.zeros(R.T.shape)
    for _ in range(2000):
        if informed:
            later = np.einsum("sat,ato,kt->aosk", T, O, alphas).max(-1).sum(1)
        else:
            later = (T @ alphas.max(0)).T
        alphas = R.T + float(model.gamma) * later
    return alphas


@pytest.mark.parametrize("informed", thorough_but([False, True], [False]))
def test_each_entry_of_an_upper_bound_is_true_and_tight(informed, float32):
    rng = np.random.default_rng(0)
    models = [tiger(**change) for change in CHANGES.values()]
    for _ in range(6):
        # No state leads to one of a larger size, save with a tiny probability.
        T = rng.random((3, 4, 3)) * (np.tri(3) + 1e-20)[:, None]
        R = -rng.random((3, 4)) * np.sort(10 ** rng.uniform(-12, 12, 3))[:, None]
        O = rng.dirichlet([0.3, 0.3], (4, 3))
        models.append(adm.DiscretePOMDP(T / T.sum(-1, keepdims=True), R, O, GAMMA))
    for model in models:
        bound = (pomdps.fast_informed_bound if informed else pomdps.qmdp)(model)
        exact = swept(model, informed)
        assert bound.converged and (np.asarray(bound.alphas) >= exact).all()
        np.testing.assert_allclose(bound.alphas, exact, rtol=5e-4)


KEY = np.zeros(2, np.uint32)
OPTIMAL = {
    "solve": adm.solve,
    "evaluate": lambda model: adm.evaluate(model, pomdps.Controller(*COUNTING)),
    "point-based": lambda model: pomdps.point_based_value_iteration(model, BELIEFS),
    "perseus": lambda model: pomdps.perseus(model, BELIEFS, key=KEY),
    "policy iteration": pomdps.controller_policy_iteration,
}


@pytest.mark.parametrize("name", thorough_but(OPTIMAL, ["solve"]))
def test_the_optimum_is_found_beside_values_of_any_size(name, float32):
    for change in CHANGES.values():
        found, best = OPTIMAL[name](tiger(**change)), change.get("unit", 1) * counting_value(0.85)
        assert found.converged and float(found.value) == pytest.approx(best, rel=5e-4, abs=0)
        if name == "solve":
            assert found.value <= best * (1 + 1e-6) and found.error_bound <= 1e-4 * best
            assert found.policy.action(BELIEFS[[0, 10, 20]]).tolist() == [1, 0, 2]


OTHERS = {
    "horizon": lambda model: adm.solve(model, horizon=4),
    "exact": lambda model: pomdps.value_iteration(model, horizon=4),
    "blind": pomdps.blind_bound,
    "sawtooth": lambda model: pomdps.sawtooth_iteration(model, BELIEFS),
    "grid": lambda model: pomdps.triangulated_value_iteration(model, granularity=10),
    "enumeration": lambda model: pomdps.controller_enumeration(model, nodes=1),
    "ascent": lambda model: pomdps.controller_gradient_ascent(model, nodes=1, key=KEY),
    "program": lambda model: pomdps.controller_nonlinear_program(model, nodes=1, key=KEY, starts=2),
}


@pytest.mark.parametrize("name", thorough_but(OTHERS, ["horizon", "exact"]))
def test_no_change_of_size_moves_a_value(name, float32):
    plain = float(OTHERS[name](tiger(far=-100, cost=(1000, 1000))).value)
    for title, change in CHANGES.items():
        found = OTHERS[name](tiger(**change))
        expected = pytest.approx(change.get("unit", 1) * plain, rel=5e-4, abs=0)
        assert found.converged and float(found.value) == expected, title


def test_the_worst_state_is_one_that_can_be_reached(float32):
    assert float(pomdps.best_action_worst_state(tiger(far=-1e9)).value) == pytest.approx(-20)


def test_an_offset_does_not_widen_the_default_tolerance(float32):
    model = adm.problems.tiger()
    found = adm.solve(adm.replace(model, R=model.R + 1000))
    assert float(found.value) - 1000 / (1 - GAMMA) == pytest.approx(counting_value(0.85), abs=0.03)


@pytest.mark.parametrize("far", [-1e12, 1e12, -1e18])
def test_pruning_bears_a_penalty_and_a_far_state_together(far, precision):
    found = pomdps.value_iteration(tiger(far=far, cost=(1e12, 1e12)), horizon=5)
    assert float(found.value) == pytest.approx(searched(tiger(), BELIEFS[10], 5), abs=1e-4)


@pytest.mark.parametrize("cost", [1e9, 1e11, 1e12, 1e13])
def test_prunings_bound_covers_what_a_penalty_in_one_state_costs(cost, precision):
    model = tiger(cost=(cost, 2))
    found = pomdps.value_iteration(model, horizon=4, throw=False)
    missed = searched(model, BELIEFS[10], 4) - float(found.value)
    assert 0 <= missed <= found.error_bound and (missed < 5e-3 or not found.converged)


def test_pruning_that_rounding_defeats_is_refused(float32):
    with pytest.raises(RuntimeError, match="orders of magnitude"):
        pomdps.value_iteration(tiger(far=-1e18, leaves=True), horizon=4)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_pruning_and_the_sawtooth_search_follow_the_unit(unit):
    alphas = [[2, -1, -1e15], [0.4, 0.4, -1e15], [-1, 2, -1e15], [0.6, 0.6, -2e15], [-1e16] * 3]
    assert pomdps.prune(unit * np.array(alphas)).tolist() == [0, 2, 3]
    baby = adm.problems.crying_baby()
    found = pomdps.sawtooth_heuristic_search(adm.replace(baby, R=unit * baby.R))
    assert float(found.value) / unit == pytest.approx(-24.675, rel=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["sweeps", "rounds"])
def test_point_based_values_and_slopes_are_the_optimums(name, float32):
    @jax.jit
    @jax.value_and_grad
    def found(accuracy):
        model = adm.problems.tiger(accuracy=accuracy)
        if name == "rounds":
            return pomdps.perseus(model, LINE, key=KEY).value
        return pomdps.point_based_value_iteration(model, LINE).value

    for accuracy in np.arange(60, 100) / 100:
        slope = (counting_value(accuracy + 1e-7) - counting_value(accuracy - 1e-7)) / 2e-7
        expected = counting_value(accuracy), slope
        np.testing.assert_allclose(found(np.float32(accuracy)), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.thorough
def test_a_discount_too_near_1_for_float32_is_swept_in_float64_or_refused(float32):
    model = adm.DiscretePOMDP([[[1.0]]], [[1.0]], [[[1.0]]], 0.99998)
    exact, bound = 1 / (1 - float(model.gamma)), pomdps.qmdp(model)
    assert bound.value.dtype == np.float32 and exact <= float(bound.value) <= exact * (1 + 1e-6)
    with pytest.raises(RuntimeError, match="rounding in float32"):
        jax.jit(pomdps.qmdp)(model).value.block_until_ready()


@pytest.mark.thorough
def test_a_million_steps_keep_their_digits(float32):
    model = adm.DiscretePOMDP([[[1.0]]], [[0.1]], [[[1.0]]], 1.0, horizon=10**6)
    assert float(adm.evaluate(model, adm.RandomPolicy()).value) == pytest.approx(1e5, rel=1e-6)


@pytest.mark.thorough
def test_a_large_controller_keeps_its_small_values(float32):
    actions, successors = COUNTING
    spare = pomdps.Controller(actions + [3] * 200, successors + [[5, 5]] * 200)
    value = adm.evaluate(tiger(far=-1e15, cost=(1e25, 1e25)), spare).value
    assert float(value) == pytest.approx(counting_value(0.85), rel=1e-4)


@pytest.mark.thorough
def test_a_vague_prior_does_not_cut_the_filters_settling_short(float32):
    def value(prior):
        one = np.eye(1)
        model = adm.problems.kayak()
        changes = {"noise_cov": 1e-6 * one, "start_cov": prior * one}
        return float(pomdps.lqg(adm.replace(model, **changes), average=True).value)

    assert value(1e12) == pytest.approx(value(1.0), rel=1e-3)

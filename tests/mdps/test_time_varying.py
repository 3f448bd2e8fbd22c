"""Models that change with the step, and final rewards, against backward induction in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import admjax as adm
from admjax.io._adm.decoding import decode
from admjax.io._adm.encoding import encode
from admjax.models import TimeVaryingMDP, to_dense, to_sparse
from admjax.models._mdp import Overflow

S, A, H, GAMMA = 4, 2, 5, 0.9
ENDS = np.arange(S) == S - 1
thorough = pytest.mark.thorough


def tables(seed, steps=H):
    """`T`, `R` and the mask of each step, and a final reward."""
    rng = np.random.default_rng(seed)
    T = rng.dirichlet(np.ones(S), (steps, S, A)) * (rng.random((steps, S, A, S)) < 0.7)
    T[..., 0] += 1 - T.sum(-1)
    mask = rng.random((steps, S, A)) < 0.7
    mask[..., 0] |= ~mask.any(-1)
    scale = 10.0 ** rng.integers(-2, 4)
    return T, scale * rng.normal(size=(steps, S, A)), mask, 3 * scale * rng.normal(size=S)


def stages_of(T, R, mask, gamma=GAMMA):
    parts = zip(T, R, mask, strict=True)
    return [adm.DiscreteMDP(p, r, gamma, mask=m, terminal=ENDS, start=0) for p, r, m in parts]


def induction(T, R, mask, final, combine=lambda Q, t: Q.max(1), gamma=GAMMA, ends=ENDS):
    U = np.where(ends, 0, final)
    for t in reversed(range(len(T))):
        U = np.where(ends, 0, combine(np.where(mask[t], R[t] + gamma * T[t] @ U, -np.inf), t))
    return U


def assert_within_bound(solution, U):
    assert abs(solution.U - U).max() <= solution.error_bound <= 1e-4 * abs(U).max()


def assert_simulates(model, policy, value, key):
    runs = adm.rollout(model, policy, key=key, episodes=4000)
    assert abs(runs.value - value) < 4 * runs.standard_error


def test_values_bounds_and_simulations_agree_with_plain_induction(float32, key):
    for seed in range(6):
        T, R, mask, final = tables(seed)
        model = TimeVaryingMDP(stages_of(T, R, mask), final_reward=final)
        solution, U = adm.solve(model), induction(T, R, mask, final)
        assert_within_bound(solution, U)
        chosen = np.asarray(solution.policy.table)
        earned = induction(T, R, mask, final, lambda Q, t, at=chosen: Q[range(S), at[t]])
        assert_allclose(earned, U)
        assert_simulates(model, solution.policy, U[0], key)


@thorough
def test_the_best_policy_is_the_best_of_all_that_there_are():
    T, R, mask, final = tables(0, steps=2)
    values = (
        induction(T, R, mask, final, lambda Q, t, at=at: Q[range(S), [*at[3 * t : 3 * t + 3], 0]])
        for at in itertools.product(range(A), repeat=6)
    )
    stages = stages_of(T, R, mask)
    model = TimeVaryingMDP(lambda step: stages[step], final, horizon=2)
    with np.errstate(invalid="ignore"):
        assert_allclose(adm.solve(model).value, np.nanmax([U[0] for U in values]))


@thorough
def test_a_random_policy_follows_each_steps_mask(float32, key):
    T, R, mask, final = tables(1)
    model = TimeVaryingMDP(stages_of(T, R, mask), final)
    U = induction(T, R, mask, final, lambda Q, t: Q.mean(1, where=mask[t]))
    assert_within_bound(adm.evaluate(model, adm.RandomPolicy()), U)
    assert_simulates(model, adm.RandomPolicy(), U[0], key)
    counts = adm.mdps.occupancy(model, adm.RandomPolicy())
    unpaid = induction(T, R, mask, 0, lambda Q, t: Q.mean(1, where=mask[t]))
    assert_allclose((counts * R).sum(), unpaid[0], 1e-5)
    step, state = np.argwhere(~mask[:, :-1, 1])[0]
    with pytest.raises(RuntimeError, match=f"At step {step}: .* not valid at state {state}"):
        adm.evaluate(model, [1] * S)


@thorough
def test_stages_may_be_stored_in_different_ways(float32, key):
    T, R, mask, final = tables(2)
    mask[2] = True
    stages = stages_of(T, R, mask)
    stages[1] = to_sparse(adm.replace(stages[1], rewards=R[1, ..., None].repeat(S, -1)))
    # Each row keeps one outcome, and the rest overflow.
    rows, reached = np.nonzero(np.ones((S * A, S - 1)))
    more = Overflow(rows, reached + 1, T[2, ..., 1:].ravel(), None, S - 1)
    first = np.zeros((S, A, 1), int), T[2, ..., :1]
    stages[2] = adm.SparseMDP(*first, R[2], GAMMA, terminal=ENDS, overflow=more)
    stages[3] = adm.rl.Shaped(stages[3], np.zeros(S))
    model, U = TimeVaryingMDP(stages, final), induction(T, R, mask, final)
    assert_within_bound(solution := adm.solve(model), U)
    assert_simulates(model, solution.policy, U[0], key)
    assert_allclose(model.stage(2).T[:-1], T[2, :-1], atol=1e-6)
    assert adm.check(model).ok


@thorough
def test_derivatives_match_finite_differences_under_jit_and_vmap():
    (T, R, mask, final), other = tables(3), tables(4)[0]

    def parts(x):
        return (1 - x[0]) * T + x[0] * other, x[1] * R, mask, x[2] * final

    def value(x):
        *rest, salvage = parts(x)
        return adm.solve(TimeVaryingMDP(stages_of(*rest, x[3]), salvage)).value

    points = np.array([[0.3, 1.0, 1.0, 0.9], [0.6, -2.0, 0.5, 0.7]])
    for x, slopes in zip(points, jax.jit(jax.vmap(jax.grad(value)))(points), strict=True):
        up, down = (
            np.array([induction(*parts(y), gamma=y[3])[0] for y in x + step * np.eye(4)])
            for step in (1e-6, -1e-6)
        )
        assert_allclose(slopes, (up - down) / 2e-6, 1e-5)


@thorough
def test_other_backups_take_each_stage_in_turn():
    T, R, mask, final = tables(5)
    model = TimeVaryingMDP(stages_of(T, R, mask), final)
    soft = induction(T, R, mask, final, lambda Q, t: np.logaddexp.reduce(Q, 1))
    assert_allclose(adm.mdps.soft_value_iteration(model).U, soft)
    U, aversion = np.where(ENDS, 0, final), 1 / abs(R).max()
    for t in reversed(range(H)):
        Q = R[t] - np.log(T[t] @ np.exp(-aversion * GAMMA * U)) / aversion
        U = np.where(ENDS, 0, np.where(mask[t], Q, -np.inf).max(1))
    assert_allclose(adm.mdps.entropic_value_iteration(model, aversion=aversion).U, U)


@thorough
def test_a_planner_searches_from_a_state_with_its_clock(key):
    T, R, mask, final = tables(9, steps=2)
    model = TimeVaryingMDP(stages_of(T, R, mask), final)
    plan = adm.planning.ForwardSearch(model, depth=2).plan(key, model.reset(key))
    assert_allclose(plan.value, induction(T, R, mask, final)[0])


@thorough
def test_long_seasons_are_stored_once_and_keep_their_digits(float32):
    T, R, _, final = tables(6, steps=3)
    R, order = abs(R), np.arange(30_000) // 10 % 3
    seasons = [adm.DiscreteMDP(p, r, 1.0) for p, r in zip(T, R, strict=True)]
    model = TimeVaryingMDP([seasons[at] for at in order], final)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) < len(order) + 200
    U = induction(T[order], R[order], order >= 0, final, gamma=1, ends=False)
    solution = adm.solve(model)
    assert abs(solution.U - U).max() <= min(solution.error_bound, 2e-6 * U.max())


def test_bad_stages_are_named():
    first, second, *_ = stages_of(*tables(0)[:3])
    small = adm.DiscreteMDP([[[1.0]] * A], [[0] * A], GAMMA)
    named = [adm.replace(first, actions=labels) for labels in ("ab", "ba")]
    for stages, keywords, message in [
        ([], {}, "empty"),
        ([first, small], {}, "Step 1 has 1 states, but step 0 has 4"),
        (named, {}, "number 0 is 'b' at step 1"),
        ([first, first, adm.replace(second, gamma=0.5)], {}, "gamma, but it is 0.5 at step 2"),
        ([first, adm.replace(second, terminal=None)], {}, "step 1 and step 0 differ at state 3"),
        ([adm.replace(first, horizon=1, final_reward=np.ones(S))], {}, "step 0 has a final"),
        ([first], {"horizon": 2}, "there are 1 stages"),
        ([first], {"final_reward": [0, np.nan, 0, 0]}, "final reward of state 1 is nan"),
        ([first], {"final_reward": [0]}, "each of 4 states"),
        (lambda t: first, {}, "needs horizon="),
        (lambda t: adm.replace(first, gamma=t * 0.9), {"horizon": 2}, "0.9 at step 1"),
        (lambda t: adm.replace(first, gamma=2 * t), {"horizon": 2}, "At step 1: gamma must"),
    ]:
        with pytest.raises(ValueError, match=message):
            TimeVaryingMDP(stages, **keywords)
    with pytest.raises(TypeError, match="At step 1: Expected a FiniteProblem"):
        TimeVaryingMDP([first, adm.problems.tiger()])


@thorough
def test_a_stage_that_the_constructor_could_not_check_is_named(float32):
    T, R, mask, final = tables(0)
    build = jax.jit(lambda R, T: TimeVaryingMDP(stages_of(T, R, mask), final))
    R[3, 1] = np.nan
    with pytest.raises(RuntimeError, match=r"At step 3: .* reward at state 1"):
        adm.solve(model := build(R, T))
    assert [str(error)[:34] for error in adm.check(model).errors] == [
        "At step 3: Rewards are not finite:"
    ]


def test_replace_and_save_keep_the_stages(tmp_path, float32):
    T, R, mask, final = tables(7)
    model = TimeVaryingMDP(stages_of(T, R, mask))
    adm.save(tmp_path / "year.adm", adm.replace(model, gamma=0.5, start=1, final_reward=final))
    solution = adm.solve(adm.load(tmp_path / "year.adm"))
    assert_within_bound(solution, U := induction(T, R, mask, final, gamma=0.5))
    assert_allclose(solution.value, U[1], 1e-5)


def test_what_would_ignore_the_stages_refuses_them():
    model = TimeVaryingMDP(stages_of(*tables(0)[:3]))
    for call, message in [
        (lambda: adm.solve(model, horizon=3), "has 5 stages"),
        (lambda: adm.solve(model, average=True), "average=True is for an unlimited"),
        (lambda: adm.mdps.value_iteration(model), "unlimited"),
        (lambda: adm.mdps.linear_program(model), "not TimeVaryingMDP"),
        (lambda: to_dense(model), "not TimeVaryingMDP"),
        (lambda: adm.DiscretePOMDP(mdp=model, O=np.ones((A, S, 1))), "not TimeVaryingMDP"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_an_ordinary_model_pays_its_final_reward(float32, key, tmp_path):
    T, R, mask, final = tables(8)
    [plain] = stages_of(T[:1], R[:1], mask[:1])
    model = adm.replace(plain, horizon=H, final_reward=final)
    U = induction(T[[0] * H], R[[0] * H], mask[[0] * H], final)
    adm.save(tmp_path / "model.adm", to_dense(to_sparse(model)))
    assert_within_bound(solution := adm.solve(adm.load(tmp_path / "model.adm")), U)
    assert_simulates(model, solution.policy, U[0], key)
    assert adm.replace(model, final_reward=None) == adm.replace(plain, horizon=H)


def test_what_cannot_pay_a_final_reward_refuses_it(tmp_path):
    model = adm.replace(adm.problems.delivery_drone(), horizon=2, final_reward=[1, 2])
    for call, message in [
        (lambda: adm.replace(model, horizon=None), "paid at the horizon"),
        (lambda: adm.replace(model, final_reward=[0, np.inf]), r"state 1 \('low'\) is inf"),
        (lambda: adm.save(tmp_path / "model.mdp", model), "no final_reward"),
        (lambda: adm.DiscretePOMDP(mdp=model, O=np.ones((2, 2, 1))), "no final_reward"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    broken = jax.jit(lambda x: adm.replace(model, final_reward=x))(jnp.array([jnp.nan, 0]))
    assert [error.states for error in adm.check(broken).errors] == [(0,)]


def test_a_users_subclass_that_was_saved_before_final_rewards_still_opens():
    class Own(adm.DiscreteMDP):
        pass

    tree, arrays = encode(model := Own([[[1.0]]], [[1.0]], 0.5))
    del tree["fields"]["_final"]
    assert decode(tree, arrays, model) == model

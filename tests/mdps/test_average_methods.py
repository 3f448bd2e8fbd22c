"""Policy iteration and the linear program for the average reward, against every policy."""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest

import admjax as adm
from admjax.mdps import AverageSolution, linear_program, policy_iteration
from admjax.mdps._methods.linear_program import _best_for_average
from admjax.models._host import read_rows

S, A = 5, 2
BOTH = pytest.mark.parametrize("solver", [policy_iteration, linear_program])


def random_model(rng):
    """Mostly certain moves make periods and several classes common."""
    first = np.where(rng.random((S, A, 1)) < 0.7, 1, rng.random((S, A, 1)))
    stays = rng.random((S, 1, 1)) < 0.3
    successors = np.where(stays, np.arange(S)[:, None, None], rng.integers(S, size=(S, A, 2)))
    mask = (rng.random((S, A)) < 0.8) | (np.arange(A) == 1)
    rewards = rng.normal(size=(S, A)) * 10.0 ** rng.integers(-6, 7)
    keywords = {"start": 0, "mask": mask, "terminal": rng.random(S) < 0.1}
    return adm.SparseMDP(successors, np.dstack([first, 1 - first]), rewards, 0.5, **keywords)


def gains_of(model, policies):
    at = np.arange(S), np.asarray(policies)
    P = np.asarray(model.T, float)[at] + np.eye(S)
    for _ in range(40):
        P = P @ P
        P /= P.sum(-1, keepdims=True)
    rewards = np.where(model.terminal, 0, np.asarray(model.rewards, float)[at])
    return (P @ rewards[..., None])[..., 0]


def best_gains(model):
    offered = map(np.flatnonzero, np.asarray(model.mask))
    return gains_of(model, list(itertools.product(*offered))).max(0)


@BOTH
def test_gains_are_the_best_of_all_policies(solver, float32):
    rng, several, bounded = np.random.default_rng(0), 0, 0
    for _ in range(40):
        model = random_model(rng)
        solution, truth = solver(model, average=True), best_gains(model)
        size = abs(np.asarray(model.rewards)).max()
        assert isinstance(solution, AverageSolution) and solution.converged
        for gains in solution.gains, gains_of(model, solution.policy):
            np.testing.assert_allclose(gains, truth, atol=1e-6 * size)
        assert abs(float(solution.gain) - truth[0]) <= float(solution.error_bound) + 1e-15 * size
        several += np.ptp(truth) > 1e-3 * size
        bounded += solution.error_bound < 1e-4 * size
    assert several > 10 and bounded > 30


def test_the_program_alone_finds_the_best_gains():
    rng = np.random.default_rng(1)
    for _ in range(30):
        host = read_rows(model := random_model(rng), ends=False)
        found, size = host.pairs[_best_for_average(host.rows)] % A, abs(host.rows.rewards).max()
        np.testing.assert_allclose(gains_of(model, found), best_gains(model), atol=1e-7 * size)


def test_the_rounds_can_be_watched_and_cut_short(float32):
    river = adm.problems.river_swim()
    options = {"average": True, "initial_policy": [1] * 6, "trace": True, "max_iterations": 2}
    solution = policy_iteration(river, **options, throw=False)
    assert solution.trace.policy[0].tolist() == [1] * 6 and len(solution.trace.U) == 2
    assert not solution.converged and abs(solution.gain - 0.9075) <= solution.error_bound
    with pytest.raises(RuntimeError, match="Raise max_iterations"):
        policy_iteration(river, **options)
    with pytest.raises(RuntimeError, match="gamma must be"):
        policy_iteration(eqx.tree_at(lambda each: each.gamma, river, 2 * river.gamma), **options)


@pytest.mark.thorough
@BOTH
def test_under_jit_vmap_and_grad(solver):
    def gain(p, solve=solver):
        return solve(adm.problems.river_swim(p_right=p), average=True).gain

    points = np.array([0.5, 0.6])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(gain)))(points)
    near = np.array([[gain(p + h, adm.solve) for p in points] for h in (-1e-5, 0, 1e-5)])
    np.testing.assert_allclose(values, near[1], 1e-9)
    np.testing.assert_allclose(slopes, (near[2] - near[0]) / 2e-5, 1e-5)

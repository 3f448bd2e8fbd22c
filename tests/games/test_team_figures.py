"""The reference figures of the problems with several players and a hidden state."""

import functools

import jax
import numpy as np
import pytest

import admjax as adm
from admjax import games
from admjax.pomdps import ConditionalPlan, Controller
from admjax.problems import collaborative_predator_prey, lost_hiker, multicaregiver
from tests.figures import assert_figure, names

ON_CRY = [2, 0], [[1, 0], [0, 0]]
REPORT = [0, 1, 2], [[1, 2], [0, 0], [0, 0]]


def two_steps(*actions):
    return ConditionalPlan(actions, [[1, 2], [-1, -1], [-1, -1]])


def always(action):
    return [action] * 2, [[0, 0]] * 2


def value(game, *controllers):
    return adm.evaluate(game, [Controller(*each) for each in controllers]).value


@functools.cache
def equilibrium_payoffs(horizon):
    plans = games.plan_game(multicaregiver(), horizon=horizon, prune=horizon > 2)
    solutions = list(map(plans.solution, games.pure_equilibria(plans.game)))
    assert all(solution.converged and float(solution.regret) < 1e-9 for solution in solutions)
    return np.round([solution.value for solution in solutions], 8)


def dp_counts():
    plans = games.plan_game(multicaregiver(), horizon=4)
    assert len(set(plans.candidates)) == len(set(plans.survivors)) == 1
    return plans.candidates[0], plans.survivors[0]


def team_optimum():
    care = multicaregiver()
    return adm.solve(adm.DecPOMDP(care.T, np.sum(care.R, 0), care.O, 0.9), horizon=3).value


def runs(search, count):
    hiker, keys = lost_hiker(), np.array([(0, seed) for seed in range(count)], np.uint32)
    return np.array([search(hiker, key=key, horizon=3).value for key in keys])


def jesp_shares():
    ends = runs(games.joint_equilibrium_search, 200)
    return [np.isclose(ends, end).mean() for end in (0, 6.624, 7.36)]


def finite(layout):
    team = collaborative_predator_prey(layout)
    optima = [adm.solve(team, horizon=horizon).value for horizon in (1, 2, 3)]
    return [*optima, games.shared_information_bound(team, horizon=3)]


def infinite(layout):
    team = collaborative_predator_prey(layout)
    uniform = adm.evaluate(team, (adm.RandomPolicy(),) * 2)
    assert uniform.error_bound < 1e-5
    return uniform.value, adm.solve(games.centralized(team, observed=True), tol=1e-7).value


CAREGIVER = {
    "entries": lambda: (multicaregiver().O[2, 2, 1, 0, 0], multicaregiver().R[1, 1, 2, 0]),
    "plan_pairs": lambda: [
        adm.evaluate(multicaregiver(), (two_steps(first, 2, 2), two_steps(2, 2, 2))).value
        for first in (0, 2)
    ],
    "pure_equilibria_2": lambda: len(equilibrium_payoffs(2)),
    **{
        f"equilibrium_payoffs_{h}": lambda h=h: np.unique(equilibrium_payoffs(h), axis=0)
        for h in (2, 3, 4)
    },
    "dp_counts": dp_counts,
    "controllers": lambda: [value(multicaregiver(), always(a), always(2)) for a in (2, 0)],
    "controller_on_cry": lambda: value(multicaregiver(), ON_CRY, always(2)),
    "team_optimum_3": team_optimum,
    "julia_variant_on_cry": lambda: value(
        multicaregiver(p_cry_hungry=0.8, p_cry_sated=0.1), ON_CRY, always(2)
    ),
}
HIKER = {
    "reward_left": lambda: np.asarray(lost_hiker().R)[1, 0],
    "optimum": lambda: [adm.solve(lost_hiker(), horizon=h).value for h in (1, 2, 3)],
    "pooled": lambda: [games.shared_information_bound(lost_hiker(), horizon=h) for h in (2, 3, 4)],
    "mismatched_pair": lambda: (
        adm.evaluate(lost_hiker(), (two_steps(0, 1, 2), two_steps(1, 1, 1))).value
    ),
    "dp_survivors_2": lambda: games.plan_game(lost_hiker(), horizon=2).game.n_actions,
    "jesp_shares": jesp_shares,
    "mbdp_median": lambda: np.median(runs(games.memory_bounded_search, 20)),
    "controller_value": lambda: value(lost_hiker(), REPORT, REPORT),
    "best_identical": lambda: [
        games.controller_enumeration(lost_hiker(), nodes=n, identical=True).value for n in (1, 2, 3)
    ],
    "best_two_node_pair": lambda: games.controller_enumeration(lost_hiker(), nodes=2).value,
    "value_gradient": lambda: jax.jit(jax.grad(lambda p: value(lost_hiker(p), REPORT, REPORT)))(
        0.8
    ),
}
PREDATORS = {
    f"{layout}_{figure.__name__}": functools.partial(figure, layout)
    for layout in ("triangle", "ring", "standard")
    for figure in (finite, infinite)
}
PROBLEMS = {
    "multicaregiver": CAREGIVER,
    "lost_hiker": HIKER,
    "collaborative_predator_prey": PREDATORS,
}


@pytest.mark.parametrize("name", names("teams"))
@pytest.mark.thorough
def test_figure(name):
    problem, figure = name.split(".")
    assert_figure(name, np.array(PROBLEMS[problem][figure]()))

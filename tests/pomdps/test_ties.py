"""Actions whose rewards differ by rounding tie, and the lowest is taken."""

import numpy as np
import pytest

import admjax as adm
from admjax import pomdps

SOLVERS = {
    "value_iteration": pomdps.value_iteration,
    "plan": lambda model: pomdps.value_iteration(model, horizon=3),
    "policy_iteration": pomdps.controller_policy_iteration,
    "pointwise": lambda model: pomdps.controller_policy_iteration(model, pointwise=True),
    "solve": adm.solve,
    "solve_one_step": lambda model: adm.solve(model, horizon=1),
    "solve_plan": lambda model: adm.solve(model, horizon=3),
    "sawtooth_search": pomdps.sawtooth_heuristic_search,
}
COMPILED = {
    "enumeration": lambda model: pomdps.controller_enumeration(model, nodes=1),
    "qmdp": pomdps.qmdp,
    "informed": pomdps.fast_informed_bound,
    "blind": pomdps.blind_bound,
    "worst_state": pomdps.best_action_worst_state,
    "point_based": lambda model: pomdps.point_based_value_iteration(model, [[1, 0]], iterations=2),
    "lookahead": lambda model: pomdps.triangulated_value_iteration(model, granularity=1),
}


@pytest.mark.parametrize(
    "name", [*SOLVERS, *(pytest.param(name, marks=pytest.mark.thorough) for name in COMPILED)]
)
@pytest.mark.parametrize(("lead", "wanted"), [(1e-12, 0), (1e-2, 1)])
def test_only_a_real_lead_beats_a_lower_action(name, lead, wanted):
    T, O = np.full((2, 3, 2), 0.5), np.full((3, 2, 2), 0.5)
    model = adm.DiscretePOMDP(T, [[1, 1 + lead, 0.5]] * 2, O, 0.9)
    policy = (SOLVERS | COMPILED)[name](model).policy
    if isinstance(policy, pomdps.ConditionalPlan | pomdps.Controller):
        assert set(policy.actions.tolist()) == {wanted}
    else:
        assert policy.action(model.start) == wanted


@pytest.mark.parametrize("pointwise", [False, True])
@pytest.mark.parametrize("rewards", [[0, 0, 0], [1, 1, 1], [1, 1 + 1e-12, 1]])
def test_policy_iteration_takes_the_lowest_action_if_all_tie(rewards, pointwise):
    T, O = np.full((2, 3, 2), 0.5), np.full((3, 2, 2), 0.5)
    model = adm.DiscretePOMDP(T, np.outer([1, -2], rewards), O, 0.9)
    solution = pomdps.controller_policy_iteration(model, pointwise=pointwise)
    assert solution.policy.actions.tolist() == [0]
    assert solution.value == pytest.approx(-5 * rewards[0], abs=1e-4)

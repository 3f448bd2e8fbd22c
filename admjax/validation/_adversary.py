"""Searching for the ways in which a policy fails (book, section 14.5)."""

from jaxtyping import ArrayLike, PRNGKeyArray

from .._numerics.arrays import stop_gradients
from ..core import FiniteProblem, Problem
from ..core._errors import as_count, as_real
from ..core._interfaces import Key, Policy, as_agent
from ..core._simulation import Dynamics, check_timed_policy, step_cap
from ..mdps._model import as_table, raise_failure
from ._metrics import Measured
from ._scenario import Objective, Scenario
from ._worst_noise import worst_noise
from ._worst_path import worst_path


def most_likely_failure(
    problem: Problem,
    policy: Policy,
    *,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    samples: int = 256,
    iterations: int = 200,
) -> Scenario:
    """The likeliest way to a step at which the metric is positive (book, section 14.5).

    Without a `key` the problem must be finite, and the answer is exact: `.found` is false only if
    the policy cannot fail. With one, an evolution strategy searches the problem's declared noise,
    which proves nothing if it finds nothing.

    Args:
        problem: From `with_metric`, which says what a failure is.
        policy: As for `evaluate` or, with a `key`, `rollout`.
        steps: The cap on the episode's length. Defaults to the problem's horizon.
        key: Draws the search's candidates. It also fixes what the adversary does not choose: the
            policy's draws, the observations, and a `reset` that declares no noise.
        samples, iterations: The candidates in each round of that search, and its rounds.

    Example:
        >>> import admjax as adm
        >>> flat = adm.validation.with_metric(
        ...     adm.problems.delivery_drone(), step=lambda state, action, reached: reached == 1
        ... )
        >>> failure = adm.validation.most_likely_failure(flat, [0, 1], steps=3)
        >>> int(failure.length), failure.states.tolist()
        (1, [0, 1, 1, 1])
    """
    if not isinstance(problem, Measured):
        raise TypeError("Say what a failure is: pass a problem from with_metric.")
    objective = Objective(as_real("weight", 1.0), None)
    return _search(problem, policy, objective, steps, key, samples, iterations)


def adversarial_search(
    problem: Problem,
    policy: Policy,
    *,
    weight: ArrayLike = 1.0,
    steps: int | None = None,
    key: PRNGKeyArray | None = None,
    samples: int = 256,
    iterations: int = 200,
) -> Scenario:
    """The episode with the greatest `cost + weight * log_prob` (book, section 14.5).

    The cost is the discounted metric of a problem from `with_metric`, and for any other problem
    minus the return. The other arguments are those of `most_likely_failure`.

    Args:
        weight: How much the adversary minds being unlikely. At 0 it finds the worst case.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> adm.validation.adversarial_search(drone, [0, 0], steps=3).rewards.tolist()
        [10.0, -6.0, -6.0]
    """
    sign = 1 if isinstance(problem, Measured) else -1
    objective = Objective(as_real("weight", weight, least=0), sign)
    return _search(problem, policy, objective, steps, key, samples, iterations)


def _search(
    problem: Problem,
    policy: Policy,
    objective: Objective,
    steps: int | None,
    key: PRNGKeyArray | None,
    samples: int,
    iterations: int,
) -> Scenario:
    steps = step_cap(problem, steps)
    steps = min(steps, problem.horizon or steps)
    problem, agent, objective = stop_gradients((problem, as_agent(policy), objective))
    check_timed_policy(agent, steps)
    if key is None:
        if not isinstance(problem, FiniteProblem):
            raise ValueError(
                "Only a FiniteProblem is searched exactly. Pass key= to search its noise."
            )
        scenario, outcome = worst_path(problem, as_table(problem, agent), objective, steps)
        raise_failure(problem, outcome, scenario.value.dtype, anytime=False)
        return scenario

    if isinstance(Dynamics(problem).noise, Key):
        raise ValueError(
            "The search chooses the problem's noise, so the problem must declare it: define noise "
            "and transition in place of step."
        )
    sizes = as_count("samples", samples, least=2), as_count("iterations", iterations)
    return worst_noise(problem, agent, objective, key, steps, *sizes)

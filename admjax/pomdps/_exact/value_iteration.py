"""Exact value iteration (book, section 20.6)."""

import functools
import math

import numpy as np

from ..._numerics.ties import first_best
from ...core._errors import as_count
from ...core._iteration import OUT_OF_ITERATIONS, Budget, Status
from ...models import DiscretePOMDP
from .._checks import as_positive
from .._policies.belief_policies import AlphaVectorPolicy, require_pomdp
from .._policies.plans import END, ConditionalPlan
from .._policies.solution import Solution
from .incremental_pruning import Layer, backup
from .limits import STALLED, LimitReached, checked, deadline_of, host_status
from .model import ScaledModel
from .pruning import LEAST_LEAD, largest_lead, minimal


def value_iteration(
    pomdp: DiscretePOMDP,
    *,
    horizon: int | None = None,
    tol: float | None = None,
    max_iterations: int = 100_000,
    max_seconds: float | None = None,
    throw: bool = True,
) -> Solution:
    """The optimal value at every belief, by incremental pruning. It runs on the host.

    The number of vectors can grow doubly exponentially with the horizon, so this suits a handful
    of states. `error_bound` holds at every belief, and covers pruning and rounding.

    With a horizon, `alphas` is the minimal set and `policy` the best `ConditionalPlan` at the
    start belief. With none, `policy` acts by the best vector.

    Args:
        pomdp: The model.
        horizon: The number of rewards. By default it is the model's.
        tol: The largest error allowed. With no horizon the default is 1e-8 of the values in
            float64. With one, it is whatever dropping leads of up to 1e-9 costs.
        max_iterations: The most backups to make when there is no horizon.
        max_seconds: Return after about this long, with `converged` false.
        throw: Whether to raise a `RuntimeError` if it does not converge.

    Example:
        >>> import admjax as adm
        >>> solution = value_iteration(adm.problems.tiger(gamma=1), horizon=3)
        >>> round(float(solution.value), 2), len(solution.alphas)
        (2.72, 7)
    """
    require_pomdp(pomdp)
    horizon = pomdp.horizon if horizon is None else as_count("horizon", horizon)
    most = as_count("max_iterations", max_iterations)
    budget = Budget(as_positive("tol", tol), most, as_positive("max_seconds", max_seconds))
    deadline = deadline_of(budget)
    model = ScaledModel(pomdp, horizon, budget.tol)
    if horizon is None:
        return checked(*_discounted(pomdp, model, budget, deadline), budget, throw)
    return checked(*_finite_horizon(model, horizon, budget, deadline), budget, throw)


def _discounted(
    pomdp: DiscretePOMDP, model: ScaledModel, budget: Budget, deadline: float
) -> tuple[Solution, Status]:
    """If a backup moves all values by `low` to `high`, later ones add a geometric series of it."""
    tails, patience = model.rates / (1 - model.rates), 2 / (1 - model.rates[1])
    prunings, caution = 2 * pomdp.n_observations + 1, 0.25
    alphas, actions = np.zeros((1, pomdp.n_states)), np.zeros(1, int)
    gap, tol, done, best = math.inf, model.tolerance(budget.tol, model.R.T), 0, (math.inf, 0)
    status = host_status(OUT_OF_ITERATIONS)
    while done < budget.max_iterations and gap > tol:
        if done - best[1] > patience + 10:
            status = host_status(STALLED)
            break
        # While the bounds are far apart, small leads are not worth their vectors.
        lead = caution * max(tol, gap if done else 0) / (prunings * (1 + tails[1]))
        prune = functools.partial(minimal, tol=lead, deadline=deadline if done else math.inf)
        try:
            layer = backup(model, alphas, prune)
        except LimitReached as error:
            status = error.status
            break
        slip = model.rounding(alphas) + model.rounding(layer.alphas)
        low = -largest_lead(alphas, layer.alphas) - slip
        high = largest_lead(layer.alphas, alphas) + layer.loss + slip
        below, above = (low * tails).min() - slip, (high * tails).max() + layer.loss + slip
        if above - below > gap * (1 + model.gamma) / 2:
            # Exact backups shrink the gap by gamma, so pruning is in the way.
            caution /= 2
        alphas, actions, gap, done = layer.alphas + below, layer.actions, above - below, done + 1
        tol, best = model.tolerance(budget.tol, alphas), min(best, (gap, done))
    policy = AlphaVectorPolicy(pomdp, alphas * model.units, actions)
    return model.solution(alphas, gap, tol, actions, policy, done), status


def _finite_horizon(
    model: ScaledModel, horizon: int, budget: Budget, deadline: float
) -> tuple[Solution, Status]:
    n_states, n_observations = model.O.shape[1:]
    lead = LEAST_LEAD * min(1, model.size(model.R.T))
    if budget.tol is not None:
        lead = budget.tol / (4 * (2 * n_observations + 1) * horizon)
    alphas, layers, loss, slip = np.zeros((1, n_states)), list[Layer](), 0.0, 0.0
    status = host_status(STALLED)
    while len(layers) < horizon:
        prune = functools.partial(minimal, tol=lead, deadline=deadline if layers else math.inf)
        try:
            layer = backup(model, alphas, prune)
        except LimitReached as error:
            status = error.status
            break
        loss = model.rates[1] * loss + layer.loss
        slip = model.rates[1] * slip + model.rounding(alphas) + model.rounding(layer.alphas)
        alphas = layer.alphas
        layers.append(layer)

    # Any steps that there was no time for repeat the action whose worst reward is best.
    done, safest = len(layers), int(first_best(model.R.min(0)))
    weights = (model.rates[:, None] ** np.arange(done, horizon)).sum(1)
    below = (model.R[:, safest].min() * weights).min() - slip
    above = (model.R.max() * weights).max() + loss + slip
    plan = _plan(layers, int(first_best(alphas @ model.start)), safest, horizon - done)
    tol = model.widest(alphas) if done == horizon else 0
    tol = model.tolerance(budget.tol, alphas + below) if budget.tol else tol
    alphas, actions = alphas + below, layers[-1].actions
    return model.solution(alphas, above - below, tol, actions, plan, done), status


def _plan(layers: list[Layer], root: int, last_action: int, extra: int) -> ConditionalPlan:
    """The nodes that can be reached from a vector of the last layer, then `extra` plain steps."""
    level, actions, successors, count = np.array([root]), [], [], 0
    for layer in reversed(layers):
        count += len(level)
        actions.append(layer.actions[level])
        level, links = np.unique(layer.successors[level], return_inverse=True)
        successors.append(count + links)
    actions.append(np.full(extra, last_action))
    successors.append(count + 1 + np.indices((extra, successors[0].shape[1]))[0])
    links = np.concatenate(successors)
    return ConditionalPlan(np.concatenate(actions), np.where(links < len(links), links, END))

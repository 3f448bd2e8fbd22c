"""Policy iteration on controllers (book, section 23.2)."""

import functools
import math

import numpy as np
from jaxtyping import Float

from ..._numerics.arrays import is_traced, to_device
from ..._numerics.ties import first_best, near_best, tie_share
from ...core._errors import as_count
from ...core._iteration import OUT_OF_ITERATIONS, Budget, Status
from ...models import DiscretePOMDP
from ...models._host import reached_from
from .._checks import as_positive, check_endless
from .._exact.envelope import Vectors
from .._exact.incremental_pruning import MOST_CANDIDATE_ENTRIES, Layer, backup
from .._exact.limits import STALLED, TOO_MANY_NODES, LimitReached, checked, deadline_of, host_status
from .._exact.model import ScaledModel
from .._exact.pruning import largest_lead, minimal, undominated
from .._policies.plans import Controller, is_random
from .._policies.solution import Solution

# `psi[x, a] * eta[x, a, o, x']`: the chance of an action, and of a successor given an observation.
Flows = Float[np.ndarray, "x a o x"]


def controller_policy_iteration(
    pomdp: DiscretePOMDP,
    *,
    initial_policy: Controller | None = None,
    pointwise: bool = False,
    tol: float | None = None,
    max_iterations: int = 1000,
    max_seconds: float | None = None,
    throw: bool = True,
) -> Solution:
    """Grow a controller until it is within `tol` of optimal at every belief. It runs on the host.

    Each iteration evaluates the nodes and backs their vectors up. A new node takes the place of
    every old one that it dominates (of several, the last does), and else is added. Nodes that no
    longer serve are dropped. It needs far fewer backups than `value_iteration`, and suits the same
    small models.

    The result's `policy` is a `Controller` whose node 0 is best at the start belief, and `alphas`
    holds the value of each node.

    Args:
        pomdp: The model.
        initial_policy: The controller to improve. By default, one node that acts at random, or
            that takes action 0 if all actions tie in every state.
        pointwise: Drop a new node only if one other dominates it, as in the book. This keeps many
            more nodes than dropping all that are best at no belief.
        tol: The largest error allowed. The default is 1e-8 of the values in float64.
        max_iterations: The most improvements to make. It may be 0.
        max_seconds: Return after about this long, with `converged` false.
        throw: Whether to raise a `RuntimeError` if it does not converge.

    Example:
        >>> import admjax as adm
        >>> solution = controller_policy_iteration(adm.problems.crying_baby())
        >>> round(float(solution.value), 3), solution.policy.actions.tolist()
        (-24.675, [0, 2])
    """
    check_endless(pomdp)
    most = as_count("max_iterations", max_iterations, least=0)
    budget = Budget(as_positive("tol", tol), most, as_positive("max_seconds", max_seconds))
    deadline, model = deadline_of(budget), ScaledModel(pomdp, None, budget.tol)
    flows = _default_flows(model) if initial_policy is None else _as_flows(pomdp, initial_policy)
    return checked(*_iterated(model, flows, pointwise, budget, deadline), budget, throw)


def _iterated(
    model: ScaledModel, flows: Flows, pointwise: bool, budget: Budget, deadline: float
) -> tuple[Solution, Status]:
    """Evaluate, back up and improve, until the bound is tight or a limit is met."""
    n_states, n_observations = model.O.shape[1:]
    done, most, reach = 0, budget.max_iterations, 1 / (1 - model.rates[1])
    method, status = undominated if pointwise else minimal, host_status(OUT_OF_ITERATIONS)
    # Vectors whose upper surface is never below the optimum.
    ceiling = np.full((1, n_states), (model.R.max() / (1 - model.rates)).max())
    while True:
        alphas, slip = _evaluated(model, flows)
        lower, wanted = alphas - slip, model.tolerance(budget.tol, alphas)
        lead = (budget.tol or wanted) / (4 * (2 * n_observations + 2) * reach)
        prune = functools.partial(method, tol=lead, deadline=deadline)
        try:
            layer = backup(model, alphas, prune)
            gain = largest_lead(layer.alphas, alphas) + layer.loss + 2 * model.rounding(alphas)
            gap = max(gain, 0) * reach + slip
            ceiling = lower + gap
            settled = gap <= wanted
            improved = None if done == most else _improved(flows, alphas, layer, lead)
            if improved is not None and not pointwise:
                closed = _closed(flows, alphas, layer)
                if largest_lead(layer.alphas, _evaluated(model, closed)[0]) <= lead:
                    improved = closed
        except LimitReached as error:
            status = error.status
            gap = largest_lead(ceiling, lower) + model.rounding(ceiling)
            break
        if settled or improved is None:
            if done < most:
                status = host_status(STALLED)
                leaders, loss = minimal(alphas, 0.0)
                useful = _reachable(flows, leaders)
                flows, lower, gap = flows[useful][..., useful], lower[useful], gap + loss
            break
        flows, done = improved, done + 1

    best = int(first_best(lower @ model.start))
    order = np.append(best, np.delete(np.arange(len(lower)), best))
    flows, lower = flows[order][..., order], lower[order]
    actions = flows[:, :, 0].sum(-1).argmax(1)
    policy = _as_controller(flows, model)
    return model.solution(lower, gap, wanted, actions, policy, done), status


def _default_flows(model: ScaledModel) -> Flows:
    """One node. If all actions tie, no backup replaces it, so it must take the lowest itself."""
    n_actions, _, n_observations = model.O.shape
    flows = np.full((1, n_actions, n_observations, 1), 1 / n_actions)
    (U,), slip = _evaluated(model, flows)
    Q = model.R + model.gamma * np.column_stack([T @ U for T in model.T])
    if near_best(Q, tie_share(model.dtype) * abs(U) + slip).all():
        flows[:, 0], flows[:, 1:] = 1, 0
    return flows


def _as_flows(pomdp: DiscretePOMDP, initial_policy: Controller) -> Flows:
    n_actions, n_observations = pomdp.n_actions, pomdp.n_observations
    if not isinstance(initial_policy, Controller) or is_traced(initial_policy):
        raise TypeError("initial_policy must be a Controller that is not traced.")
    initial_policy._check_fits(n_actions, n_observations, None)
    psi, eta = np.asarray(initial_policy.actions), np.asarray(initial_policy.successors)
    psi = psi if is_random(psi) else np.eye(n_actions)[psi]
    eta = eta if is_random(eta) else np.eye(len(eta))[eta][:, None]
    flows = psi[:, :, None, None].astype(float) * eta
    return flows / flows.sum((1, 3), keepdims=True)


def _evaluated(model: ScaledModel, flows: Flows) -> tuple[Vectors, float]:
    """The values of the nodes, and a bound on their error."""
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    rewards = (flows[:, :, 0].sum(-1) @ model.R.T).ravel()
    system = sparse.eye_array(len(rewards), format="csr")
    for action, observation in np.argwhere(model.O.max(1)):
        moves = model.T[action].multiply(model.gamma * model.O[action, None, :, observation])
        system -= sparse.kron(flows[:, action, observation], moves, "csr")
    values = np.asarray(spsolve(system, rewards))
    residual = abs(system @ values - rewards).max() + len(flows) * model.rounding(values)
    return values.reshape(len(flows), -1), residual / (1 - model.rates[1])


def _improved(flows: Flows, alphas: Vectors, layer: Layer, lead: float) -> Flows | None:
    """The controller with the layer's better nodes, or `None` if it has none."""
    n_nodes, _, n_observations, _ = flows.shape
    # The node that stands for each old one, the nodes that serve, and where the new ones go.
    merged, useful, places = np.arange(n_nodes), list[int](), dict[int, int]()
    free, count = np.ones(n_nodes, bool), n_nodes
    for new, alpha in reversed(list(enumerate(layer.alphas))):
        if (matches := (alpha - alphas).max(1) <= lead).any():
            useful.append(int(matches.argmax()))
        elif (beaten := free & (alpha >= alphas - lead).all(1)).any():
            merged[beaten] = places[new] = int(beaten.argmax())
            free &= ~beaten
        else:
            places[new], count = count, count + 1
    if not places:
        return None

    grown = _empty(count, flows)
    np.add.at(grown[:n_nodes], (..., merged), flows)  # pyright: ignore[reportArgumentType]
    for new, node in places.items():
        grown[node] = 0
        grown[node, layer.actions[new], range(n_observations), merged[layer.successors[new]]] = 1
    kept = _reachable(grown, np.append(merged[useful], list(places.values())).astype(int))
    return grown[kept][..., kept]


def _closed(flows: Flows, alphas: Vectors, layer: Layer) -> Flows:
    """The layer's nodes alone, each standing in for the old nodes that it comes nearest to.

    Where that loses nothing, it sheds the chains of old nodes that would else build up.
    """
    nearest = np.array([(alpha - layer.alphas).max(1).argmin() for alpha in alphas])
    closed = _empty(len(layer.alphas), flows)
    nodes, observations = np.indices(layer.successors.shape)
    closed[nodes, layer.actions[:, None], observations, nearest[layer.successors]] = 1
    return closed


def _empty(n_nodes: int, like: Flows) -> Flows:
    shape = n_nodes, *like.shape[1:3], n_nodes
    if math.prod(shape) > MOST_CANDIDATE_ENTRIES:
        raise LimitReached(TOO_MANY_NODES, count=n_nodes)
    return np.zeros(shape)


def _reachable(flows: Flows, roots: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array

    return reached_from(csr_array(flows.sum((1, 2))), np.isin(np.arange(len(flows)), roots))


def _as_controller(flows: Flows, model: ScaledModel) -> Controller:
    """With tables of indices, if nothing in it is random."""
    psi = flows[:, :, 0].sum(-1)
    if np.count_nonzero(flows) == math.prod(flows.shape[::2]):
        return Controller(psi.argmax(1), flows.sum(1).argmax(-1))
    eta = np.where(psi[..., None, None] > 0, flows, 1)
    eta /= eta.sum(-1, keepdims=True)
    return Controller(to_device(psi, model.dtype), to_device(eta, model.dtype))

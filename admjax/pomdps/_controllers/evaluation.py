"""The exact values of plans and controllers (book, sections 20.2 and 23.1)."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._numerics.arrays import unit_roundoff
from ..._numerics.implicit import nan_unless
from ..._numerics.summation import accurate_dot
from ..._numerics.xla.programs import filter_jit
from ...core import RandomPolicy
from ...core._errors import as_count
from ...core._iteration import FIRST_FAILURE, Status
from ...core._pytrees import summary
from ...models import DiscretePOMDP
from .._policies.belief_policies import INVALID_MODEL, best_value, require_pomdp
from .._policies.plans import END, ConditionalPlan, Controller, PolicyGraph, is_random
from .._rounding import roundings
from .chains import GraphChain, Values

Alphas = Float[Array, "x s"]

_BAD_MODEL, _BAD_POLICY, _UNDISCOUNTED, _OVERFLOW = range(FIRST_FAILURE, FIRST_FAILURE + 4)
_MESSAGES = {
    _BAD_MODEL: INVALID_MODEL,
    _BAD_POLICY: (
        "The policy is not valid: it must hold distributions, or actions and nodes that exist."
    ),
    _UNDISCOUNTED: "The values need gamma < 1 or a horizon.",
    _OVERFLOW: "The values are too large for their type. Scale the rewards down.",
}


class Evaluation(eqx.Module):
    """What a plan or a controller earns.

    Attributes:
        value: The expected return from node 0 at the start belief.
        alphas: The expected return from each node and state.
        error_bound: A true bound on the rounding error of `value` and `alphas`.
        converged: Whether the model and the policy were valid. If not, the values are NaN.
    """

    value: Float[Array, ""]
    alphas: Alphas
    error_bound: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary

    def utility(self, belief: Float[ArrayLike, "*batch s"]) -> Float[Array, "*batch"]:
        """The value of the best node at each belief."""
        return best_value(self.alphas, belief)


def policy_evaluation(
    pomdp: DiscretePOMDP,
    policy: ConditionalPlan | Controller | RandomPolicy,
    *,
    horizon: int | None = None,
    throw: bool = True,
) -> Evaluation:
    """The exact values of a `ConditionalPlan`, a `Controller` or a `RandomPolicy`.

    They solve `U[x] = sum_a psi[x, a] (R[:, a] + gamma sum_o K[a, o] eta[x, a, o] U)`, where
    `K[a, o, s, s'] = T[s, a, s'] O[a, s', o]`. They work under `jit` and `vmap`, and have
    derivatives in the model and in a controller's probabilities, whose entries count as free.

    Args:
        pomdp: The model.
        policy: The plan or the controller.
        horizon: The number of rewards. By default it is the model's, or else a plan's depth.
        throw: Whether a traced model or policy that is not valid raises a `RuntimeError`.

    Example:
        >>> import admjax as adm
        >>> plan = ConditionalPlan([2, 0, 2], [[1, 2], [-1, -1], [-1, -1]])
        >>> alpha = policy_evaluation(adm.problems.crying_baby(), plan).alphas[0]
        >>> [round(value, 3) for value in alpha.tolist()]
        [-1.665, -22.6]
    """
    require_pomdp(pomdp)
    if isinstance(policy, RandomPolicy):
        uniform = np.full((1, pomdp.n_actions), 1 / pomdp.n_actions)
        policy = Controller(uniform, np.zeros((1, pomdp.n_observations), int))
    if not isinstance(policy, PolicyGraph):
        raise TypeError(
            "Only a ConditionalPlan, a Controller or a RandomPolicy has exact values on a POMDP, "
            f"not {type(policy).__name__}. Use rollout."
        )
    horizon = pomdp.horizon if horizon is None else as_count("horizon", horizon)
    policy._check_fits(pomdp.n_actions, pomdp.n_observations, horizon)
    result, status = _evaluate(pomdp, policy, horizon)
    if throw:
        status.raise_if_failed(lambda status: _MESSAGES[int(status.code)])
    return result


@filter_jit
def _evaluate(
    pomdp: DiscretePOMDP, policy: PolicyGraph, horizon: int | None
) -> tuple[Evaluation, Status]:
    if isinstance(policy, ConditionalPlan) and horizon in (None, policy.depth):
        alphas, steps = _plan_values(pomdp, policy), policy.depth
    else:
        steps = horizon
        # An undiscounted system is singular, and is reported below.
        gamma = jnp.where(steps is not None or pomdp.gamma < 1, pomdp.gamma, jnp.nan)
        model = eqx.tree_at(lambda model: model.mdp.gamma, pomdp, gamma)
        alphas = _chain_of(model, policy).values(steps)[..., 0]
    status = (
        Status.start()
        .unless_decided(~pomdp._is_valid(), _BAD_MODEL)
        .unless_decided(~policy._is_valid(pomdp.n_actions), _BAD_POLICY)
        .unless_decided((steps is None) & (pomdp.gamma >= 1), _UNDISCOUNTED)
        .unless_decided(~jnp.isfinite(alphas).all(), _OVERFLOW)
    )
    fine = ~status.failed
    bound = _error_bound(*lax.stop_gradient((pomdp, policy, alphas)), steps)
    alphas = nan_unless(fine, alphas)
    value = accurate_dot(alphas[0], pomdp.start)
    return Evaluation(value, alphas, jnp.where(fine, bound, jnp.inf), fine), status


def _chain_of(pomdp: DiscretePOMDP, policy: PolicyGraph) -> GraphChain:
    """The policy's chain, with any probabilities in the model's type."""
    graph = jax.tree.map(lambda x: x.astype(pomdp.gamma.dtype) if is_random(x) else x, policy)
    return GraphChain(pomdp, [graph])


def _plan_values(pomdp: DiscretePOMDP, plan: ConditionalPlan) -> Alphas:
    """One backup for each node, from the last. A row of zeros at the end stands for `END`."""

    def back_up(alphas: Array, node: Int[Array, ""]) -> tuple[Array, None]:
        alpha = pomdp.backup(plan.actions[node], alphas[plan.successors[node]])
        return alphas.at[node].set(alpha), None

    zeros = jnp.zeros((plan.n_nodes + 1, pomdp.n_states), pomdp.gamma.dtype)
    return lax.scan(back_up, zeros, jnp.arange(plan.n_nodes), reverse=True)[0][:END]


def errors(pomdp: DiscretePOMDP, controller: Controller, alphas: Alphas) -> Alphas:
    """A bound on the error in each of a controller's endless values, on that value's own scale."""
    residuals = _residual_bounds(pomdp, controller, alphas[..., None])
    # The errors add up as rewards do. Doubling them covers this solve's own rounding.
    total = _chain_of(pomdp, controller).total(residuals)[..., 0]
    return 2 * total + _start_share(pomdp) * abs(alphas)


def _error_bound(
    pomdp: DiscretePOMDP, policy: PolicyGraph, alphas: Alphas, steps: int | None
) -> Float[Array, ""]:
    """The rounding of one backup, and any residual, times the weight of all the steps."""
    rate, size = pomdp.gamma * (1 + 4 * unit_roundoff(alphas.dtype)), abs(alphas).max()
    weight = jnp.where(rate < 1, 1 / (1 - rate), jnp.inf)
    if steps is None:
        slip = _residual_bounds(pomdp, policy, alphas[..., None]).max()
    else:
        weight = jnp.minimum(weight, steps * jnp.maximum(rate, 1) ** steps)
        paid = _reward_sizes(pomdp, policy).max()
        size = paid * weight
        slip = _backup_share(pomdp, policy) * (paid + size)
    return (slip * weight + _start_share(pomdp) * size).astype(alphas.dtype)


def _residual_bounds(pomdp: DiscretePOMDP, policy: PolicyGraph, U: Values) -> Values:
    """The most by which each value misses its equation."""
    chain = _chain_of(pomdp, policy)
    later, sizes = jax.vmap(chain.ahead)(jnp.stack([U, abs(U)]))
    residual = abs(chain.rewards() + later - U)
    return residual + _backup_share(pomdp, policy) * (_reward_sizes(pomdp, policy) + sizes)


def _reward_sizes(pomdp: DiscretePOMDP, policy: PolicyGraph) -> Values:
    """The mean size of each node's reward."""
    unsigned = eqx.tree_at(lambda model: model.mdp.rewards, pomdp, replace_fn=abs)
    return _chain_of(unsigned, policy).rewards()


def _backup_share(pomdp: DiscretePOMDP, policy: PolicyGraph) -> Float[Array, ""]:
    """The share of its terms that a backup may lose to rounding."""
    random = filter(is_random, (policy.actions, policy.successors))
    terms = roundings(pomdp) + sum((table != 0).sum(-1).max() for table in random)
    return terms * unit_roundoff(pomdp.gamma.dtype)


def _start_share(pomdp: DiscretePOMDP) -> float:
    """The same for the mean over the start belief."""
    return (math.ceil(math.log2(pomdp.n_states)) + 3) * unit_roundoff(pomdp.gamma.dtype)

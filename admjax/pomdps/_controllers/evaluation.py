"""The exact values of plans and controllers (book, sections 20.2 and 23.1)."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._numerics.arrays import take, unit_roundoff
from ..._numerics.implicit import nan_unless
from ..._numerics.summation import accurate_dot
from ..._numerics.xla.programs import filter_jit
from ...core import RandomPolicy
from ...core._errors import as_count, raise_if
from ...core._pytrees import summary
from ...models import DiscretePOMDP
from ...models._pomdp import backward
from .._bounds.sweeps import roundings
from .._policies.belief_policies import INVALID_MODEL, best_value, require_pomdp
from .._policies.plans import END, ConditionalPlan, Controller, PolicyGraph, is_random
from .chains import values_by_series, values_of_chain, values_over

Alphas = Float[Array, "x s"]

# Up to this many pairs of node and state, a direct solve beats the series.
_MOST_FACTORED = 512
_FAULTS = (
    INVALID_MODEL,
    "The policy is not valid: it must hold distributions, or actions and nodes that exist.",
    "The values need gamma < 1 or a horizon.",
    "The values are too large for their type. Scale the rewards down.",
)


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
    result, faults = _evaluate(pomdp, policy, horizon)
    if throw:
        raise_if(~result.converged, lambda faults: _FAULTS[faults.argmax()], faults)
    return result


def controller_values(
    pomdp: DiscretePOMDP, actions: Array, successors: Array, horizon: int | None
) -> Alphas:
    """The values of a controller's tables, unchecked."""
    rewards = _chosen(actions, pomdp.R.T[:, None])
    if horizon is None:
        return _summed(pomdp, actions, successors, rewards)
    return values_over(functools.partial(_ahead, pomdp, actions, successors), rewards, horizon)


def _summed(pomdp: DiscretePOMDP, actions: Array, successors: Array, rewards: Alphas) -> Alphas:
    """The endless discounted sum of any rewards by node and state."""
    if rewards.size > _MOST_FACTORED:
        return values_by_series(functools.partial(_ahead, pomdp, actions, successors), rewards)
    chain = _chain(pomdp, actions, successors)
    return values_of_chain(chain, rewards.reshape(-1, 1)).reshape(rewards.shape)


@filter_jit
def _evaluate(
    pomdp: DiscretePOMDP, policy: PolicyGraph, horizon: int | None
) -> tuple[Evaluation, Bool[Array, " fault"]]:
    actions, successors = _tables(pomdp, policy)
    if isinstance(policy, ConditionalPlan) and horizon in (None, policy.depth):
        alphas, steps = _plan_values(pomdp, policy), policy.depth
    else:
        steps = horizon
        # An undiscounted system is singular, and is reported below.
        gamma = jnp.where(steps is not None or pomdp.gamma < 1, pomdp.gamma, jnp.nan)
        model = eqx.tree_at(lambda model: model.mdp.gamma, pomdp, gamma)
        alphas = controller_values(model, actions, successors, steps)
    faults = jnp.stack(
        [
            ~pomdp._is_valid(),
            ~policy._is_valid(pomdp.n_actions),
            (steps is None) & (pomdp.gamma >= 1),
            ~jnp.isfinite(alphas).all(),
        ]
    )
    fine = ~faults.any()
    bound = _error_bound(*lax.stop_gradient((pomdp, actions, successors, alphas)), steps)
    alphas = nan_unless(fine, alphas)
    return Evaluation(
        accurate_dot(alphas[0], pomdp.start), alphas, jnp.where(fine, bound, jnp.inf), fine
    ), faults


def _tables(pomdp: DiscretePOMDP, policy: PolicyGraph) -> list[Array]:
    """The actions and the successors, with any probabilities in the model's type."""
    tables = policy.actions, policy.successors
    return [table.astype(pomdp.gamma.dtype) if is_random(table) else table for table in tables]


def _plan_values(pomdp: DiscretePOMDP, plan: ConditionalPlan) -> Alphas:
    """One backup for each node, from the last. A row of zeros at the end stands for `END`."""

    def back_up(alphas: Array, node: Int[Array, ""]) -> tuple[Array, None]:
        alpha = pomdp.backup(plan.actions[node], alphas[plan.successors[node]])
        return alphas.at[node].set(alpha), None

    zeros = jnp.zeros((plan.n_nodes + 1, pomdp.n_states), pomdp.gamma.dtype)
    return lax.scan(back_up, zeros, jnp.arange(plan.n_nodes), reverse=True)[0][:END]


def _chosen(actions: Array, by_action: Float[Array, "a x s"]) -> Alphas:
    """What each node gets of the values of the actions."""
    psi = actions if is_random(actions) else actions[:, None] == jnp.arange(len(by_action))[None]
    return (psi.T[..., None] * by_action).sum(0)


def _ahead(pomdp: DiscretePOMDP, actions: Array, successors: Array, U: Alphas) -> Alphas:
    """The discounted expectation of `U` one step later, which is linear in `U`."""
    if is_random(successors):
        later = jnp.einsum("xaoy,ys,aso->asx", successors, U, pomdp.O, precision="highest")
    else:
        followed = jnp.where((successors != END)[..., None], take(U, successors.clip(0)), 0)
        later = jnp.einsum("xos,aso->asx", followed, pomdp.O, precision="highest")
    moved = jax.vmap(backward, (None, 0, 0))(pomdp.mdp, later, jnp.arange(pomdp.n_actions))
    return pomdp.gamma * _chosen(actions, moved.swapaxes(1, 2))


def _chain(pomdp: DiscretePOMDP, actions: Array, successors: Array) -> Float[Array, "n n"]:
    """The matrix of `_ahead`, on pairs of node and state."""
    n_nodes, dtype = len(actions), pomdp.gamma.dtype
    if not is_random(successors):
        successors = jax.nn.one_hot(successors, n_nodes, dtype=dtype)[:, None]
    # Sums of products fuse, and unlike tiny matrix products they vectorise under `vmap`.
    T, O = pomdp.T, pomdp.O[None]
    if is_random(actions):
        links = (successors[:, :, None] * O[..., None]).sum(3) * actions[..., None, None]
        chain = (T[None, ..., None] * links[:, None]).sum(2)
    else:
        eta = successors[jnp.arange(n_nodes), actions.clip(0, successors.shape[1] - 1)]
        links = (eta[:, None] * pomdp.O[actions][..., None]).sum(2)
        chain = T.swapaxes(0, 1)[actions][..., None] * links[:, None]
    return pomdp.gamma * chain.swapaxes(2, 3).reshape(n_nodes * pomdp.n_states, -1)


def errors(pomdp: DiscretePOMDP, controller: Controller, alphas: Alphas) -> Alphas:
    """A bound on the error in each of a controller's endless values, on that value's own scale."""
    actions, successors = _tables(pomdp, controller)
    slips = _slips(pomdp, actions, successors, alphas)
    # The errors add up as rewards do. Doubling them covers this solve's own rounding.
    return 2 * _summed(pomdp, actions, successors, slips) + _start_share(pomdp) * abs(alphas)


def _error_bound(
    pomdp: DiscretePOMDP, actions: Array, successors: Array, alphas: Alphas, steps: int | None
) -> Float[Array, ""]:
    """The rounding of one backup, and any residual, times the weight of all the steps."""
    rate, size = pomdp.gamma * (1 + 4 * unit_roundoff(alphas.dtype)), abs(alphas).max()
    weight = jnp.where(rate < 1, 1 / (1 - rate), jnp.inf)
    if steps is None:
        slip = _slips(pomdp, actions, successors, alphas).max()
    else:
        weight = jnp.minimum(weight, steps * jnp.maximum(rate, 1) ** steps)
        paid = _paid(pomdp, actions).max()
        size = paid * weight
        slip = _backup_share(pomdp, actions, successors) * (paid + size)
    return (slip * weight + _start_share(pomdp) * size).astype(alphas.dtype)


def _slips(pomdp: DiscretePOMDP, actions: Array, successors: Array, alphas: Alphas) -> Alphas:
    """The most by which each value misses its equation."""
    ahead = jax.vmap(functools.partial(_ahead, pomdp, actions, successors))
    later, sizes = ahead(jnp.stack([alphas, abs(alphas)]))
    residual = abs(_chosen(actions, pomdp.R.T[:, None]) + later - alphas)
    return residual + _backup_share(pomdp, actions, successors) * (_paid(pomdp, actions) + sizes)


def _paid(pomdp: DiscretePOMDP, actions: Array) -> Alphas:
    """The mean size of each node's reward."""
    unsigned = eqx.tree_at(lambda mdp: mdp.rewards, pomdp.mdp, replace_fn=abs)
    return _chosen(actions, unsigned.R.T[:, None])


def _backup_share(pomdp: DiscretePOMDP, *tables: Array) -> Float[Array, ""]:
    """The share of its terms that a backup may lose to rounding."""
    terms = roundings(pomdp) + sum(
        (table != 0).sum(-1).max() for table in filter(is_random, tables)
    )
    return terms * unit_roundoff(pomdp.gamma.dtype)


def _start_share(pomdp: DiscretePOMDP) -> float:
    """The same for the mean over the start belief."""
    return (math.ceil(math.log2(pomdp.n_states)) + 3) * unit_roundoff(pomdp.gamma.dtype)

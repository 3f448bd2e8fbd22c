"""The exact values of joint plans and controllers, on the device."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import array_module, dot, is_traced, stop_gradients, unit_roundoff
from ..._numerics.implicit import nan_unless
from ..._numerics.xla.programs import jit
from ...core import Agent, RandomPolicy, TablePolicy
from ...core._errors import as_count, is_distribution, raise_if
from ...core._interfaces import require_problem
from ...core._pytrees import summary
from ...models import POMG, DecPOMDP
from ...pomdps import ConditionalPlan, Controller
from ...pomdps._controllers import values_by_series, values_of_chain, values_over
from .._common.arguments import agents_of
from .host_game import require_size

JointValues = Float[Array, "*nodes s payee"]

# Up to this many unknowns, a linear system is solved directly.
_MOST_DIRECT = 256
_BATCH_NUMBERS = 2**21


class Evaluation(eqx.Module):
    """What a joint policy earns in a `POMG`. A `DecPOMDP` has one value, and no player axis.

    Attributes:
        U: By `[player, node 1, node 2, ..., s]`; with a horizon, when all steps are left. A plan
            that ends before then starts again.
        value: Each player's value at the start distribution, with everyone in node 0.
        error_bound: A true bound on the rounding error in both.
        converged: Whether the model and the policies were valid.
    """

    U: Float[Array, "..."]
    value: Float[Array, "*player"]
    error_bound: Float[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


class Machine(NamedTuple):
    """A plan or a controller. Each node draws a branch, which has an action and successors.

    A node whose action is certain has one branch, so that it costs no more than that.
    """

    weights: Float[Array, "x branch"]
    actions: Int[Array, "x branch"]
    successors: Int[Array, "x branch o"] | Float[Array, "x branch o x"]


def evaluate_controllers(
    game: POMG, policy: Sequence[Any], *, horizon: int | None = None, throw: bool = True
) -> Evaluation:
    """`policy_evaluation`, for a game with a hidden state."""
    machines, horizon = as_machines(game, policy, horizon)
    require_discount(game, horizon)
    require_size(
        backup_size(game, [machine.weights.shape for machine in machines]),
        "Evaluating these policies",
        "Use rollout.",
    )
    result = _evaluate(game, machines, horizon)
    message = (
        "The model or a policy is not valid: every row must be a distribution, every index in "
        "range, every reward finite, every branch of a plan as long as the horizon, and gamma "
        "below 1 unless there is a horizon."
    )
    if throw:
        raise_if(~result.converged, lambda: message)
    return result


def as_machines(game: POMG, policy: Any, horizon: int | None) -> tuple[list[Machine], int | None]:
    """Each player's policy in one form, and the number of steps to play."""
    require_problem(game, POMG)
    agents = agents_of(game, policy)
    horizon = game.horizon if horizon is None else as_count("horizon", horizon)
    if lengths := [agent.depth for agent in agents if isinstance(agent, ConditionalPlan)]:
        horizon = min(lengths) if horizon is None else horizon
        if horizon > min(lengths):
            raise ValueError(f"A plan covers {min(lengths)} steps, but the horizon is {horizon}.")
    return [_as_machine(game, *each) for each in enumerate(agents)], horizon


def require_discount(game: POMG, horizon: int | None) -> None:
    """Refuse an endless sum that is not discounted."""
    if horizon is None and not is_traced(game.gamma) and float(game.gamma) == 1:
        raise ValueError("With gamma=1 the rewards never end. Pass horizon=, or lower gamma.")


def backup_size(game: POMG, shapes: Sequence[tuple[int, ...]]) -> int:
    """How many numbers a backup holds, for machines with these numbers of nodes and branches."""
    outcomes = game.n_states * math.prod(game.n_observations)
    return math.prod(map(math.prod, shapes)) * outcomes * len(game._rewards)


def joint_values(game: POMG, machines: Sequence[Machine], horizon: int | None) -> JointValues:
    """The value of each joint node and state, unchecked."""
    rewards = _rewards(game._rewards, machines)
    if horizon is not None:
        return values_over(functools.partial(_carry, game, machines), rewards, horizon)
    unknowns = math.prod(rewards.shape[:-1])
    if unknowns <= _MOST_DIRECT and game.O.size * game.n_states <= _BATCH_NUMBERS:
        chain = game.gamma * _chain(game, machines)
        return values_of_chain(chain, rewards.reshape(unknowns, -1)).reshape(rewards.shape)
    return values_by_series(functools.partial(_carry, game, machines), rewards)


def start_value(game: POMG, U: JointValues) -> Float[Array, " payee"]:
    """The value with every player in node 0."""
    return dot(game.start, U[(0,) * game.n_players])


@functools.partial(jit, static_argnums=2)
def _evaluate(game: POMG, machines: list[Machine], horizon: int | None) -> Evaluation:
    valid = game._is_valid() & ((game.gamma < 1) | (horizon is not None))
    for machine, n_actions in zip(machines, game.n_actions, strict=True):
        valid &= _is_valid(machine, n_actions, horizon)
    # Without a discount, the series of a model that is not valid would never end.
    game = eqx.tree_at(lambda game: game.gamma, game, game.gamma * valid)
    U = nan_unless(valid, joint_values(game, machines, horizon))
    bound = _error_bound(stop_gradients(game), stop_gradients(machines), stop_gradients(U), horizon)
    value, U = start_value(game, U), jnp.moveaxis(U, -1, 0)
    if isinstance(game, DecPOMDP):
        value, U = value[0], U[0]
    valid &= jnp.isfinite(U).all()
    return Evaluation(U, value, jnp.where(valid, bound, jnp.inf), valid)


def _error_bound(game: POMG, machines: list[Machine], U: JointValues, horizon: int | None) -> Array:
    terms = sum(factor.shape[-1] for factor in game._factors) + math.prod(game.n_observations) + 8
    terms += sum(m.weights.shape[1] + len(m.weights) * (m.successors.ndim == 4) for m in machines)
    unit, reward = 2 * unit_roundoff(U.dtype), _rewards(abs(game._rewards), machines).max()
    at_start = unit * game.n_states * abs(U).max()
    if horizon is not None:
        steps = jnp.minimum(horizon, 1 / (1 - game.gamma))
        return unit * terms * reward * steps**2 + at_start
    residual = abs(_rewards(game._rewards, machines) + _carry(game, machines, U) - U).max()
    return (residual + unit * terms * (reward + abs(U).max())) / (1 - game.gamma) + at_start


def _rewards(R: Float[Array, "payee s ..."], machines: Sequence[Machine]) -> JointValues:
    R = jnp.moveaxis(R, (0, 1), (-1, -2))
    return _averaged(machines, R[*_joint_actions(machines)])


def _carry(game: POMG, machines: Sequence[Machine], U: JointValues) -> JointValues:
    """The discounted expectation of `U` one step later."""
    players = game.n_players
    for player in reversed(range(players)):
        successors = machines[player].successors
        successors = successors.reshape(-1, *successors.shape[2:])
        if successors.ndim == 2:
            U = jnp.take(U, successors, player, mode="clip")
        else:
            U = jnp.tensordot(successors, U, (2, player), precision="highest")
            U = jnp.moveaxis(U, (0, 1), (player, player + 1))
    # From [branch 1, o1, branch 2, o2, ...] to [joint branch, joint observation, ...].
    U = jnp.moveaxis(U, tuple(range(0, 2 * players, 2)), tuple(range(players)))
    U = U.reshape(-1, math.prod(game.n_observations), *U.shape[-2:])

    def expected(branch: tuple[list[Array], Array]) -> Float[Array, "s payee"]:
        action, later = branch
        chances = game.O[*action].reshape(game.n_states, -1).T
        return game._expected(action, (chances[..., None] * later).sum(0))

    branches = _joint_actions(machines), U
    each = game.n_states**2 * max(1, U.shape[-1] / game._factors[0].shape[-1])
    if len(U) * each <= _BATCH_NUMBERS:
        future = jax.vmap(expected)(branches)
    else:
        future = lax.map(jax.checkpoint(expected), branches)  # pyright: ignore
    return game.gamma * _averaged(machines, future)


def _chain(game: POMG, machines: Sequence[Machine]) -> Float[Array, "unknown unknown"]:
    """The transition matrix on (joint node, state)."""
    players = game.n_players
    T = jnp.expand_dims(game.T, range(players + 2, 2 * players + 2))
    chain = jnp.moveaxis(T * game.O[None], 0, players)
    # Each player's action and observation give way to its node and next node, at the end.
    for done, (weights, actions, successors) in enumerate(machines):
        if successors.ndim == 3:
            successors = jax.nn.one_hot(successors, len(weights), dtype=weights.dtype)
        taking = weights[..., None] * jax.nn.one_hot(actions, len(chain), dtype=weights.dtype)
        moves = (taking[..., None, None] * successors[:, :, None]).sum(1)
        chain = jnp.tensordot(chain, moves, ((0, players - done + 2), (1, 2)), precision="highest")
    before = *range(2, 2 * players + 2, 2), 0
    chain = chain.transpose(*before, *(axis + 1 for axis in before))
    return chain.reshape(math.isqrt(chain.size), -1)


def _joint_actions(machines: Sequence[Machine]) -> list[Int[Array, " joint_branch"]]:
    grids = jnp.meshgrid(*(machine.actions.ravel() for machine in machines), indexing="ij")
    return [grid.ravel() for grid in grids]


def _averaged(machines: Sequence[Machine], by_branch: Array) -> JointValues:
    """From a value for each joint branch to one for each joint node."""
    shape = [size for machine in machines for size in machine.weights.shape]
    total = by_branch.reshape(*shape, *by_branch.shape[-2:])
    for player, machine in enumerate(machines):
        others = [axis for axis in range(total.ndim) if axis not in (player, player + 1)]
        total = (jnp.expand_dims(machine.weights, others) * total).sum(player + 1)
    return total


def _is_valid(machine: Machine, n_actions: int, horizon: int | None) -> Bool[Array, ""]:
    weights, actions, successors = machine
    valid = is_distribution(weights).all() & ((actions >= 0) & (actions < n_actions)).all()
    if successors.ndim == 4:
        return valid & is_distribution(successors).all()
    linked = (successors >= 0) & (successors < len(weights))
    if horizon is None:
        return valid & linked.all()
    lasts = jnp.ones(len(weights), bool)
    lasts = lax.fori_loop(1, horizon, lambda _, ok: (linked & ok[successors]).all((1, 2)), lasts)
    return valid & lasts[0]


def _as_machine(game: POMG, player: int, agent: Agent) -> Machine:
    n_actions, n_observations = game.n_actions[player], game.n_observations[player]
    if isinstance(agent, ConditionalPlan | Controller):
        actions, successors = agent.actions, agent.successors
    elif isinstance(agent, RandomPolicy):
        actions, successors = (
            np.full((1, n_actions), 1 / n_actions),
            np.zeros((1, n_observations), int),
        )
    elif isinstance(agent, TablePolicy):
        actions, successors = agent.table, np.indices((len(agent.table),) * 2)[1]
    else:
        raise TypeError(
            f"Player {player}'s {type(agent).__name__} has no exact value. Give a ConditionalPlan, "
            "a Controller, a RandomPolicy or a table, or use rollout."
        )
    xp, dtype = array_module(actions, successors), game.gamma.dtype
    actions, successors = xp.asarray(actions), xp.asarray(successors)
    nodes, drawn = len(actions), successors.ndim == 4
    widths = {*actions.shape[1:], *successors.shape[1:2] * drawn}
    unknown = xp is np and actions.ndim == 1 and not 0 <= actions.min() <= actions.max() < n_actions
    if successors.shape[1 + drawn] != n_observations or widths - {n_actions} or unknown:
        raise ValueError(
            f"Player {player} has {n_actions} actions and {n_observations} observations, "
            f"which its {type(agent).__name__} does not fit."
        )
    if actions.ndim == 1:
        weights, actions = xp.ones((nodes, 1), dtype), actions[:, None]
    else:
        weights, actions = actions.astype(dtype), np.indices(actions.shape)[1]
    if drawn:
        successors = successors[np.arange(nodes)[:, None], actions].astype(dtype)
    else:
        successors = xp.repeat(successors[:, None], actions.shape[1], 1).astype(np.int32)
    return Machine(weights, actions.astype(np.int32), successors)  # pyright: ignore

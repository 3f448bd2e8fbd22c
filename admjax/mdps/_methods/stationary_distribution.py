"""Where a policy spends its time in the long run (Puterman, appendix A).

With `L = I - T` for the policy's chain, the shares `p` and some `x` solve

    p L = 0        p + x L = start

Only the moves between different states enter `L`, so a rare move keeps its digits. The host solves
this system, and the same one for a derivative.
"""

import contextlib
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import stop_gradients
from ..._numerics.implicit import Linear, root, with_derivatives
from ..._numerics.xla.callbacks import ask_host
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem, TimedPolicy
from ...core._errors import raise_if
from ...core._interfaces import Policy
from ...core._iteration import Status
from ...models._host import LongRun, Rows, closed_classes
from ...models._mdp import require_finite, with_shared_rows
from ...models._operators import Moves, Values, moves_of
from .._model.failures import raise_failure
from .._model.model import PolicyTable
from .._model.policies import as_table, checked_policy
from .._model.reading import read_problem

_Pair = Float[Array, "2 node"]
_TOO_SLOW = (
    "The stationary distribution cannot be found in float64: parts of the policy's chain lead to "
    "one another too rarely."
)


def stationary_distribution(mdp: FiniteProblem, policy: Policy, *, throw: bool = True) -> Values:
    """The long-run share of steps in each state: the limit of the mean of `start @ T**t`.

    It exists for every chain. A periodic one shares its time over the period, and a state that is
    left for good has 0. Where the chain has several closed classes, each gets the chance that the
    start leads to it. A terminal state is such a class. `gamma` is ignored.

    It takes sparse linear solves in float64 on the host, by a callback under `jit` and `vmap`, so
    its cost does not grow with the time that the chain takes to mix. It is differentiable in the
    model, its start and a policy's probabilities. A change to a row of probabilities is taken to
    come out of the chance of staying put, so the shares keep their sum of 1. The derivative is NaN
    for a large chain that takes more than about 1e13 steps to mix.

    Args:
        policy: As for `policy_evaluation`, but not a `TimedPolicy`.
        throw: Whether a model or policy that is not valid raises a `RuntimeError`, or gives NaN.

    Example:
        >>> import admjax as adm
        >>> weather = adm.DiscreteMDP([[[0.9, 0.1]], [[0.3, 0.7]]], [[0], [0]], 0.9)
        >>> [round(float(p), 4) for p in adm.mdps.stationary_distribution(weather, [0, 0])]
        [0.75, 0.25]
    """
    require_finite(mdp)
    table = as_table(mdp, policy)
    if isinstance(table, TimedPolicy) or mdp.horizon is not None:
        raise ValueError(
            "A stationary distribution is for an unlimited number of steps, so it takes no "
            "TimedPolicy and no model with a horizon. Use occupancy, or replace(mdp, horizon=None)."
        )
    shares, status, unsolved = _shares(with_shared_rows(mdp), table)
    if throw:
        raise_failure(mdp, status, shares.dtype)
        raise_if(unsolved, lambda: _TOO_SLOW)
    return shares


@filter_jit
def _shares(mdp: FiniteProblem, policy: PolicyTable) -> tuple[Values, Status, Bool[Array, ""]]:
    model, status = read_problem(mdp)
    policy, status = checked_policy(model, policy, status, None)  # pyright: ignore[reportAssignmentType]
    moves, n_nodes = moves_of(model.operator, policy)
    added = 0, n_nodes - len(model.start)
    start, ended = jnp.pad(model.start, added), jnp.pad(model.terminal, added)

    def between_states(part: Moves) -> Moves:
        idle = ended[part.sources] | (part.sources == part.targets) | ~status.running
        return part._replace(probs=jnp.where(idle, 0, part.probs).astype(start.dtype))

    moves, start = list(map(between_states, moves)), start / stop_gradients(start).sum()
    sides = jnp.stack([jnp.zeros_like(start), start])
    found = ask_host(_from_start, sides, moves, sides)
    solved = jnp.isfinite(found[0]).all() & status.running
    found = jnp.where(solved, found, jnp.nan)
    found = with_derivatives((moves, start), found, None, solved, expression=_balanced)
    shares = found[0, : len(model.start)]
    if n_nodes > len(shares):  # Every other move is to a post-decision state.
        shares *= jnp.where(model.terminal, 1, 2)
    return shares, status, status.running & ~solved


def _balanced(inputs: tuple[list[Moves], Values], found: _Pair, _: None) -> _Pair:
    """`p` and `x`, as differentiable functions of the moves and the start."""
    moves, start = inputs

    def outflow(mass: Values) -> Values:
        net = jnp.zeros_like(mass)
        for sources, targets, probs in moves:
            flows = probs * mass[sources]
            net = net.at[jnp.broadcast_to(sources, flows.shape)].add(flows)
            net = net.at[jnp.broadcast_to(targets, flows.shape)].add(-flows)
        return net

    def imbalance(pair: _Pair) -> _Pair:
        return jnp.stack([outflow(pair[0]), pair[0] + outflow(pair[1]) - start])

    def solver(A: Linear, sides: _Pair, transposed: bool) -> _Pair:
        solved = functools.partial(_solved, transposed=transposed)
        return ask_host(solved, sides, stop_gradients(moves), sides)

    return root(imbalance, found, solver)


def _from_start(moves: list[Moves], sides: Any) -> np.ndarray:
    """`_solved` or, where that fails, the shares alone by a slower method that cannot cancel."""
    if np.isfinite(found := _solved(moves, sides, False)).all() or not np.isfinite(sides).all():
        return found
    from scipy.sparse import csr_array

    from ..._numerics.state_reduction import reduced_shares

    chain = _chain(moves, count := sides.shape[1])
    recurrent, classes = closed_classes(chain), np.zeros(count, int)
    classes[recurrent] = 1 + np.unique(chain.components[recurrent], return_inverse=True)[1]
    matrix = csr_array((chain.weights, (chain.sources, chain.columns)), (count, count))
    with contextlib.suppress(FloatingPointError):
        found[0] = reduced_shares(matrix, sides[1].astype(float), classes)
    return found


def _solved(moves: list[Moves], sides: Any, transposed: bool) -> np.ndarray:
    """`p` and `x` for any right sides, or the transpose of that map. NaN if float64 fails.

    `x` matters only through the visits to transient states, which share the start among the
    classes. The rest of it is left at 0, since it is large where the chain mixes slowly.
    """
    first, second = np.asarray(sides, float)
    chain = _chain(moves, len(first))
    try:
        run = LongRun(chain)
        counts = ~run.recurrent & (np.ptp(chain.components[run.recurrent]) > 0)
        limit = run.gains if transposed else run.shares

        def deviation(x: np.ndarray) -> np.ndarray:
            return run.bias(x - limit(x), not transposed) if x.any() else x

        if transposed:
            early = deviation(counts * second)
            return np.stack([deviation(first - early), limit(first - early) + early])
        shares = deviation(first) + limit(second)
        return np.stack([shares, counts * deviation(counts * (second - shares))])
    except FloatingPointError:
        return np.full(sides.shape, np.nan)


def _chain(moves: list[Moves], count: int) -> Rows:
    nodes = np.arange(count)
    listed = [(nodes, nodes, np.zeros(count))]  # Every row needs an entry.
    for part in moves:
        possible = part.probs > 0
        listed.append(tuple(np.broadcast_to(each, possible.shape)[possible] for each in part))
    sources, targets, probs = map(np.concatenate, zip(*listed, strict=True))
    order = np.argsort(sources, kind="stable")
    return Rows.of(nodes, sources[order], targets[order], probs[order], np.zeros(count))

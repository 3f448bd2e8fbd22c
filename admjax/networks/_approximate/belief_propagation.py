"""Sum-product belief propagation (book, section 3.4)."""

import collections
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import array_module, to_device
from ..._numerics.bins import sums_by_index
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, as_real
from ...core._iteration import CONVERGED, Budget, Status, iterate
from ...core._pytrees import summary
from ...models import BayesNet
from ...models._network import Structure
from .._cases import (
    Data,
    checked_tables,
    one_case,
    read_query,
    require_possible,
    without_derivative,
)
from .._exact.inputs import indicator

# The log of a message from each table to each of its variables.
Messages = Float[Array, "edges values"]
# A message that moves by no more than this many roundings stands still.
_ROUNDINGS = 8


class Beliefs(eqx.Module):
    """What belief propagation ends with.

    Attributes:
        probs: The belief about each variable, by variable.
        exact: Whether the network is a polytree, where the beliefs are the posterior marginals.
        iterations: The rounds of messages sent.
        converged: Whether the messages settled. Around a loop, that bounds no error.
    """

    probs: dict[Any, Float[Array, " values"]]
    exact: Bool[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]

    __repr__ = summary


def belief_propagation(
    network: BayesNet,
    evidence: Data = None,
    *,
    damping: Any = 0.0,
    tol: Any = None,
    max_iterations: int = 1000,
    throw: bool = True,
) -> Beliefs:
    """Every variable's posterior by sum-product messages: exact on a polytree, else approximate.

    A round costs as much as reading the tables, however many loops there are. On a polytree it
    runs for as many rounds as the messages need to cross, and the options have no effect.

    Args:
        network: The network.
        evidence: As for `infer`, for one case. Around a loop, impossible evidence may go unseen.
        damping: The share of each old message to keep, from 0 to below 1. It calms oscillation.
        tol: Stop once the messages, at the rate that they are settling, have less than this share
            of themselves left to move: 1e-8 in float64 and 1e-5 in float32.
        max_iterations: The most rounds.
        throw: Whether to raise if the messages do not settle, or rule out the evidence.
    """
    _, cases = read_query(network, None, evidence)
    structure, tables = network._structure, checked_tables(network)
    if tol is None:
        tol = 1e-8 if tables[0].dtype == np.float64 else 1e-5
    damping = as_real("damping", damping, least=0, most=0.999)
    budget = Budget(as_real("tol", tol, least=0), as_count("max_iterations", max_iterations))
    # Stacking and splitting a thousand small arrays is slow to compile, so NumPy does it if it can.
    xp = array_module(tables)
    stacks = [xp.stack([tables[v] for v in group]) for group in _groups(structure)]
    seen = one_case(network, cases)
    probs, possible, status, *rest = _propagate(structure, stacks, seen, damping, budget)
    probs = array_module(probs).asarray(probs)
    parts = (to_device(probs[v, :size], probs.dtype) for v, size in enumerate(structure.sizes))
    if throw:
        require_possible(structure, cases, possible)
        status.raise_if_failed(
            lambda _: "Belief propagation did not settle. Try damping=0.5, or raise max_iterations."
        )
    return Beliefs(structure.by_name(parts), *rest)


class _FactorGraph:
    """The tables and the evidence. An edge joins a table to `target`, a variable of its family."""

    def __init__(self, structure: Structure, stacks: list[Array], evidence: Array) -> None:
        sizes, width = structure.sizes, max(structure.sizes)
        families = [np.array(list(map(structure.family, group))) for group in _groups(structure)]
        self.logs = [jnp.log(stack.clip(0)) for stack in without_derivative(stacks)]
        self.target = np.concatenate([family.T.ravel() for family in families])
        self.allowed = indicator(evidence, width).T & np.greater.outer(sizes, np.arange(width))

    def from_variables(self, messages: Messages) -> tuple[Array, Messages]:
        """Each variable's belief, and what it sends back: the product of its other messages."""
        zero, target, count = messages == -jnp.inf, self.target, len(self.allowed)
        finite = jnp.where(zero, 0, messages)
        sums = sums_by_index(target, finite, count)
        zeros = jax.ops.segment_sum(zero.astype(jnp.int32), target, count) + ~self.allowed
        replies = jnp.where(zeros[target] > zero, -jnp.inf, sums[target] - finite)
        return _normalized(jnp.where(zeros > 0, -jnp.inf, sums)), _normalized(replies)

    def from_tables(self, replies: Messages) -> Messages:
        """Each table times its other variables' replies, with those variables summed out."""
        parts, at = [], 0
        for table in self.logs:
            count, axes, heard = len(table), range(1, table.ndim), {}
            for axis in axes:
                reply = replies[at : at + count, : table.shape[axis]]
                heard[axis] = jnp.expand_dims(reply, [other for other in axes if other != axis])
                at += count
            for axis in axes:
                others = [other for other in axes if other != axis]
                message = jax.nn.logsumexp(sum(map(heard.__getitem__, others), table), others)
                padding = [(0, 0), (0, replies.shape[1] - table.shape[axis])]
                parts.append(jnp.pad(message, padding, constant_values=-jnp.inf))
        return _normalized(jnp.concatenate(parts))


@functools.partial(jit, static_argnums=0)
def _propagate(
    structure: Structure, stacks: list[Array], evidence: Array, damping: Array, budget: Budget
) -> tuple[Any, ...]:
    """The beliefs as `[variables, values]`, whether possible, the status, and the other fields."""
    graph, dtype = _FactorGraph(structure, stacks, evidence), stacks[0].dtype
    rounds = _rounds_to_cross(structure)

    def step(state: tuple[Messages, Array], status: Status, iteration: Array) -> tuple[Any, Status]:
        old, before = state
        beliefs, replies = graph.from_variables(old)
        new = graph.from_tables(replies)
        if rounds is not None:
            return (new, before), status.unless_decided(iteration > rounds, CONVERGED)
        mixed = jnp.logaddexp(jnp.log(damping) + old, jnp.log1p(-damping) + new).astype(dtype)
        # A tiny entry matters if other messages outweigh the rest, or if it is growing.
        weight = jnp.where(new > old, 1, jnp.exp(jnp.maximum(old, beliefs[graph.target])))
        moved = jnp.maximum(abs(new - old) - _ROUNDINGS * jnp.finfo(dtype).eps * abs(old), 0)
        change = jnp.where(old > -jnp.inf, weight * jnp.minimum(moved, 1), 0).max()
        slack = jnp.where(change < before, (1 - change / before) / (1 - damping), 1)
        status = status.unless_decided(change <= budget.tol * jnp.minimum(slack, 1), CONVERGED)
        return (jnp.where(new > -jnp.inf, mixed, new), change), status

    start = jnp.zeros((len(graph.target), max(structure.sizes)), dtype), jnp.ones((), dtype)
    (messages, _), status, stats = iterate(step, start, budget if rounds is None else Budget())
    beliefs = jnp.exp(graph.from_variables(messages)[0])
    possible, exact = (beliefs.sum(1) > 0).all(), jnp.bool_(rounds is not None)
    fields = exact, stats.iterations, status.converged & possible
    return beliefs * possible, possible[None], status, *fields


def _groups(structure: Structure) -> list[list[int]]:
    """The variables whose tables have one shape, and so send their messages together."""
    groups = collections.defaultdict(list)
    for v in range(len(structure.sizes)):
        groups[structure.shape(structure.family(v))].append(v)
    return list(groups.values())


def _rounds_to_cross(structure: Structure) -> int | None:
    """How many layers of leaves the factor graph has, or `None` if it has a loop."""
    around = collections.defaultdict(set)
    for table in range(len(structure.sizes)):
        for v in structure.family(table):
            around[~table].add(v)
            around[v].add(~table)
    layers, leaves = 0, {node for node, others in around.items() if len(others) <= 1}
    while leaves:
        touched = set()
        for leaf in leaves:
            for other in around.pop(leaf):
                around[other].discard(leaf)
                touched.add(other)
        layers += 1
        leaves = {node for node in touched if node in around and len(around[node]) <= 1}
    return None if around else layers


def _normalized(logs: Float[Array, "rows values"]) -> Float[Array, "rows values"]:
    total = jax.nn.logsumexp(logs, 1, keepdims=True)
    return logs - jnp.where(total > -jnp.inf, total, 0)

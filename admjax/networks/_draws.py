"""The samplers' compiled loops.

The graph enters as arrays and the variables are a loop, so a large network compiles as fast as a
small one.
"""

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

from .._numerics.arrays import take
from .._numerics.random.sampling import pick
from .._numerics.random.threefry import Words
from .._numerics.xla.programs import jit
from ..core import Uniform
from ..core._interfaces import draw
from ..core._pytrees import summary
from ..models._network import GAP, Structure
from ._cases import without_derivative

_BLOCK = 4096


class Estimate(eqx.Module):
    """A sampled posterior. With `throw=False` and no usable sample, `probs` is all 0.

    Attributes:
        probs: The estimate of `P(query | evidence)`, with an axis for each query variable.
        standard_error: That of each entry, and at least `1 / (effective_samples + 1)`. It allows
            for a heavy sample that was never drawn, and for chains that have not mixed.
        effective_samples: How many independent draws from the posterior would do as well.
        log_evidence: The log of an unbiased estimate of `P(evidence)`; `None` from Gibbs sampling.
    """

    probs: Float[Array, "*query"]
    standard_error: Float[Array, "*query"]
    effective_samples: Float[Array, ""]
    log_evidence: Float[Array, ""] | None

    __repr__ = summary


class _Layout(NamedTuple):
    """Some variables, parents first. An entry is at `starts[v] + strides[v] @ state[members[v]]`.

    `members[v]` is `v`, then its parents, then padding of stride 0.
    """

    members: Int[Any, "n family"]
    strides: Int[Any, "n family"]
    starts: Int[Any, " n"]
    valid: Bool[Any, "n values"]


class _Rows(NamedTuple):
    """The rows of the tables that may weigh a sample: whose each is, and its number there.

    `alike` is the first row with the same parents and values, which a sample meets along with it.
    """

    owner: Int[Any, " rows"]
    number: Int[Any, " rows"]
    alike: Int[Any, " rows"]


class Setup(NamedTuple):
    layout: _Layout
    rows: _Rows
    entries: Float[Any, " entries"]
    evidence: Int[Any, " n"]
    clamped: Bool[Any, " n"]
    query_strides: Int[Any, " n"]


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def padded(rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "rows longest"]:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for into, row in zip(table, rows, strict=True):
        into[: len(row)] = row
    return table


@functools.lru_cache(maxsize=32)
def layout_of(structure: Structure, order: tuple[int, ...]) -> _Layout:
    place, families = {v: at for at, v in enumerate(order)}, list(map(structure.family, order))
    lengths, sizes = [math.prod(structure.shape(each)) for each in families], structure.shape(order)
    return _Layout(
        padded([[place[v] for v in family[::-1]] for family in families]),
        padded([strides_of(structure.shape(family))[::-1] for family in families]),
        np.cumsum([0, *lengths[:-1]], dtype=np.int32),
        np.greater.outer(sizes, np.arange(max(sizes))),
    )


@functools.lru_cache(maxsize=32)
def rows_of(structure: Structure, order: tuple[int, ...], clamped: tuple[int, ...]) -> _Rows:
    parts, firsts, total = [np.zeros((3, 0), int)], {}, 0
    for at in np.flatnonzero(np.isin(order, clamped)):
        parents = tuple(structure.parents[order[at]])
        rows = np.arange(math.prod(structure.shape(parents)))
        parts.append(np.stack([0 * rows + at, rows, firsts.setdefault(parents, total) + rows]))
        total += len(rows)
    return _Rows(*np.concatenate(parts, 1).astype(np.int32))


def forward(
    setup: Setup, words: Words, block: Any, count: int, evenly: Bool[Any, " count"] | None = None
) -> tuple[Array, Array]:
    """`[variables, count]` states and their log weights. Some may be drawn `evenly` if possible."""
    layout, entries = setup.layout, setup.entries
    n, width = layout.valid.shape

    def step(v: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, log_weights = carry
        parents = take(state, layout.members[v, 1:]) * layout.strides[v, 1:, None]
        row = layout.starts[v] + parents.sum(0, dtype=jnp.int32)
        probs = entries.at[row[:, None] + np.arange(width, dtype=np.int32)[None]].get(mode="clip")
        u = draw(Uniform(count), words, block * n + v, entries.dtype)
        odds = probs if evenly is None else jnp.where(evenly[:, None], probs > 0, probs)
        drawn, seen = jax.vmap(pick)(odds * layout.valid[v][None], u), setup.evidence[v]
        matches = (seen == GAP) | (drawn == seen)
        weight = jnp.where(setup.clamped[v], probs[:, seen], matches)
        value = jnp.where(setup.clamped[v], seen, drawn)
        return state.at[v].set(value), log_weights + jnp.log(jnp.maximum(weight, 0))

    start = jnp.zeros((n, count), jnp.int32), jnp.zeros(count, entries.dtype)
    return lax.fori_loop(0, n, step, start)


@functools.partial(jit, static_argnums=2)
def run_direct(setup: Setup, words: Words, samples: int) -> Int[Array, "n samples"]:
    return forward(lax.stop_gradient(setup), words, 0, samples)[0]


def _heaviest(setup: Setup) -> Float[Array, ""]:
    """A bound on the log weight of any sample: each set of parents takes its best values."""
    layout, (owner, row, alike) = setup.layout, setup.rows
    sizes, parents = layout.valid.sum(1), layout.members[owner, 1:]
    strides, offset = layout.strides[owner, 1:], row * sizes[owner]
    values = offset[:, None] // jnp.maximum(strides, 1) % sizes[parents]
    excluded = ((strides > 0) & setup.clamped[parents] & (values != setup.evidence[parents])).any(1)
    chances = setup.entries[layout.starts[owner] + offset + setup.evidence[owner]]
    logs = jnp.where(setup.clamped[owner], jnp.log(jnp.maximum(chances, 0)), 0)
    shared = jnp.zeros_like(logs).at[alike].add(jnp.where(excluded, -jnp.inf, logs))
    best = jnp.full(len(sizes), -jnp.inf, logs.dtype).at[owner].max(shared)
    return jnp.where(jnp.zeros(len(sizes), bool).at[owner].set(True), best, 0).sum()


def cells_of(setup: Setup, state: Int[Array, "n count"]) -> Int[Array, " count"]:
    return (state * setup.query_strides[:, None]).sum(0, dtype=jnp.int32)


@functools.partial(jit, static_argnums=(2, 3))
def run_weighted(setup: Setup, words: Words, shape: tuple[int, ...], samples: int) -> Estimate:
    setup = setup._replace(entries=without_derivative(setup.entries))
    blocks = -(-samples // _BLOCK)
    count, dtype = -(-samples // blocks), setup.entries.dtype

    def block(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """Add to each cell's sum of weights and of their squares, in units of the largest."""
        old_top, sums, owed = carry
        state, log_weights = forward(setup, words, index, count)
        log_weights = jnp.where(index * count + jnp.arange(count) < samples, log_weights, -jnp.inf)
        top = jnp.maximum(old_top, log_weights.max())
        weights, shrink = jnp.exp(log_weights - top), jnp.exp(old_top - top)
        shrink = jnp.stack([shrink, shrink**2])[:, None]
        sums, owed = sums * shrink, owed * shrink
        # What rounding keeps out of the sums is added with the next block.
        added = owed.at[:, cells_of(setup, state)].add(jnp.stack([weights, weights**2]))
        return top, sums + added, added - (sums + added - sums)

    zeros = jnp.zeros((2, math.prod(shape)), dtype)
    top, sums, _ = lax.fori_loop(
        0, blocks, block, (jnp.asarray(jnp.finfo(dtype).min), zeros, zeros)
    )
    weights, squares = sums.reshape(2, *shape)
    found = weights.sum() > 0
    total, all_squares = (jnp.where(found, each.sum(), 1) for each in (weights, squares))
    probs, effective = weights / total, total**2 / all_squares
    # The delta method: the sum of (weight * (indicator - estimate))**2.
    variance = squares * (1 - probs) ** 2 + jnp.maximum(all_squares - squares, 0) * probs**2
    # Samples may all agree only because the heavy ones are rare. The estimate is in doubt by as
    # much as one more could move it.
    doubt = jax.nn.sigmoid(jnp.minimum(_heaviest(setup) - top - jnp.log(total), 0))
    effective = jnp.clip((1 / doubt - 1) ** 2, 1, effective)
    error = jnp.maximum(jnp.sqrt(variance) / total, jnp.maximum(doubt, 1 / (effective + 1)))
    return Estimate(
        probs,
        jnp.where(found, error, jnp.inf),
        found * effective,
        top + jnp.log(weights.sum() / samples),
    )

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
from .._numerics.programs import jit
from .._numerics.sampling import pick
from .._numerics.threefry import Words
from ..core._noise import Uniform, draw
from ..core._summary import summary
from ..models._structure import Structure
from ..models._values import GAP
from ._cases import without_derivative

_BLOCK = 4096
# The weighted draws from which each of Gibbs's chains takes its first state.
_CANDIDATES = 256


class Estimate(eqx.Module):
    """A sampled posterior. With `throw=False` and no usable sample, `probs` is all 0.

    Attributes:
        probs: The estimate of `P(query | evidence)`, with an axis for each query variable.
        standard_error: That of each entry, and at least `1 / (effective_samples + 1)`. Trust it
            only if `effective_samples` is large.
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


class Setup(NamedTuple):
    layout: _Layout
    entries: Float[Any, " entries"]
    evidence: Int[Any, " n"]
    clamped: Bool[Any, " n"]
    query_strides: Int[Any, " n"]


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _padded(rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "rows longest"]:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for into, row in zip(table, rows, strict=True):
        into[: len(row)] = row
    return table


@functools.lru_cache(maxsize=32)
def layout_of(structure: Structure, order: tuple[int, ...]) -> _Layout:
    place, families = {v: at for at, v in enumerate(order)}, list(map(structure.family, order))
    lengths, sizes = [math.prod(structure.shape(each)) for each in families], structure.shape(order)
    return _Layout(
        _padded([[place[v] for v in family[::-1]] for family in families]),
        _padded([strides_of(structure.shape(family))[::-1] for family in families]),
        np.cumsum([0, *lengths[:-1]], dtype=np.int32),
        np.greater.outer(sizes, np.arange(max(sizes))),
    )


@functools.lru_cache(maxsize=32)
def blankets_of(structure: Structure, order: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The tables that hold each variable, and its stride in them; 0 marks padding."""
    layout, holders = layout_of(structure, order), [[] for _ in order]
    for table, axis in zip(*np.nonzero(layout.strides), strict=True):
        holders[layout.members[table, axis]].append((table, layout.strides[table, axis]))
    tables, strides = (_padded([[pair[i] for pair in each] for each in holders]) for i in (0, 1))
    return tables, strides


def _forward(setup: Setup, words: Words, block: Any, count: int) -> tuple[Array, Array]:
    """`[variables, count]` states, and the log of their weights."""
    layout, entries = setup.layout, setup.entries
    n, width = layout.valid.shape

    def step(v: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, log_weights = carry
        parents = take(state, layout.members[v, 1:]) * layout.strides[v, 1:, None]
        row = layout.starts[v] + parents.sum(0, dtype=jnp.int32)
        probs = entries.at[row[:, None] + np.arange(width, dtype=np.int32)[None]].get(mode="clip")
        u = draw(Uniform(count), words, block * n + v, entries.dtype)
        drawn, seen = jax.vmap(pick)(probs * layout.valid[v][None], u), setup.evidence[v]
        matches = (seen == GAP) | (drawn == seen)
        weight = jnp.where(setup.clamped[v], probs[:, seen], matches)
        value = jnp.where(setup.clamped[v], seen, drawn)
        return state.at[v].set(value), log_weights + jnp.log(jnp.maximum(weight, 0))

    start = jnp.zeros((n, count), jnp.int32), jnp.zeros(count, entries.dtype)
    return lax.fori_loop(0, n, step, start)


@functools.partial(jit, static_argnums=2)
def run_direct(setup: Setup, words: Words, samples: int) -> Int[Array, "n samples"]:
    return _forward(lax.stop_gradient(setup), words, 0, samples)[0]


def _at_least_one_sample(error: Array, effective_samples: Array) -> Array:
    """Samples that all agree show no spread, but one more could move the estimate this far."""
    return jnp.maximum(error, 1 / (effective_samples + 1))


def _cells(setup: Setup, state: Int[Array, "n count"]) -> Int[Array, " count"]:
    return (state * setup.query_strides[:, None]).sum(0, dtype=jnp.int32)


@functools.partial(jit, static_argnums=(2, 3))
def run_weighted(setup: Setup, words: Words, shape: tuple[int, ...], samples: int) -> Estimate:
    setup = setup._replace(entries=without_derivative(setup.entries))
    blocks = -(-samples // _BLOCK)
    count, dtype = -(-samples // blocks), setup.entries.dtype

    def block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Add to each cell's sum of weights and of their squares, in units of the largest."""
        old_top, sums = carry
        state, log_weights = _forward(setup, words, index, count)
        log_weights = jnp.where(index * count + jnp.arange(count) < samples, log_weights, -jnp.inf)
        top = jnp.maximum(old_top, log_weights.max())
        weights, shrink = jnp.exp(log_weights - top), jnp.exp(old_top - top)
        added = (
            jnp.zeros_like(sums).at[:, _cells(setup, state)].add(jnp.stack([weights, weights**2]))
        )
        return top, sums * jnp.stack([shrink, shrink**2])[:, None] + added

    start = jnp.asarray(jnp.finfo(dtype).min), jnp.zeros((2, math.prod(shape)), dtype)
    top, sums = lax.fori_loop(0, blocks, block, start)
    weights, squares = sums.reshape(2, *shape)
    found = weights.sum() > 0
    total, all_squares = (jnp.where(found, each.sum(), 1) for each in (weights, squares))
    probs, effective = weights / total, total**2 / all_squares
    # The delta method: the sum of (weight * (indicator - estimate))**2.
    variance = squares * (1 - probs) ** 2 + jnp.maximum(all_squares - squares, 0) * probs**2
    return Estimate(
        probs,
        jnp.where(found, _at_least_one_sample(jnp.sqrt(variance) / total, effective), jnp.inf),
        found * effective,
        top + jnp.log(weights.sum() / samples),
    )


@functools.partial(jit, static_argnums=(5, 6))
def run_gibbs(
    setup: Setup,
    blankets: tuple[Array, Array],
    hidden: Int[Array, " hidden"],
    words: Words,
    lengths: tuple[Any, Any, Any],
    shape: tuple[int, ...],
    chains: int,
) -> Estimate:
    setup = setup._replace(entries=without_derivative(setup.entries))
    layout, (burn_in, thinning, kept), dtype = setup.layout, lengths, setup.entries.dtype
    logs, (n, width) = jnp.log(jnp.maximum(setup.entries, 0)), layout.valid.shape

    def choose(log_weights: Array, u: Array) -> Array:
        return pick(jnp.exp(log_weights - log_weights.max()), u)

    states, log_weights = _forward(setup, words, 0, chains * _CANDIDATES)
    own = log_weights.reshape(chains, _CANDIDATES)
    first = jax.vmap(choose)(own, draw(Uniform(chains), words, n, dtype))
    first += jnp.arange(chains) * _CANDIDATES
    first = jnp.where(own.max(1) > -jnp.inf, first, log_weights.argmax())

    def redraw(state: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        v, u = item
        tables, steps = blankets[0][v], blankets[1][v]
        at = (take(state, layout.members[tables]) * layout.strides[tables][..., None]).sum(1)
        moves = jnp.arange(width)[None] - state[v][:, None]
        at = (layout.starts[tables][:, None] + at)[..., None] + steps[:, None, None] * moves[None]
        scores = jnp.where(steps[:, None, None] > 0, logs.at[at].get(mode="clip"), 0).sum(0)
        drawn = jax.vmap(choose)(jnp.where(layout.valid[v][None], scores, -jnp.inf), u)
        return state.at[v].set(jnp.where(setup.clamped[v], state[v], drawn)), None

    def sweep(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        u = draw(Uniform((len(hidden), chains)), words, n + 1 + done, dtype)
        state = lax.scan(redraw, carry[0], (hidden, u))[0]
        keep = (done >= burn_in) & ((done + 1 - burn_in) % thinning == 0)
        return state, carry[1].at[jnp.arange(chains), _cells(setup, state)].add(jnp.int32(keep))

    start = states[:, first], jnp.zeros((chains, math.prod(shape)), jnp.int32)
    counts = lax.fori_loop(0, burn_in + thinning * kept, sweep, start)[1]
    found = log_weights.max() > -jnp.inf
    means = (found * counts).astype(dtype).reshape(chains, *shape) / kept
    probs, variance = means.mean(0), means.var(0) / max(chains - 1, 1)
    effective = jnp.where(variance.sum() > 0, (probs * (1 - probs)).sum() / variance.sum(), 1)
    effective = jnp.where(probs.max() == 1, chains * kept, effective)
    error = jnp.where(
        found & (chains > 1), _at_least_one_sample(jnp.sqrt(variance), effective), jnp.inf
    )
    return Estimate(probs, error, found * effective, None)

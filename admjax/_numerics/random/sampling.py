"""Drawing an index from uniform numbers. An outcome of probability 0 is never drawn.

A uniform number has a float's relative precision, so only near 0 can it tell 1e-8 from nothing.
A row is therefore laid out twice. The back, nearly all of [0, 1), gives each outcome a whole
number of the coarsest steps between floats. The short front gives each what it still lacks.
In float32, each probability in a row of `k` is then met to about `(k + 64) * 1e-14`.

One number has too few values for a row of more than `WIDE`, so a pair of them may be given.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from ..arrays import take
from ..xla.backend import backend_of
from ..xla.barriers import prevent_folding

Draw = Float[Array, ""] | Float[Array, " 2"]

WIDE = 4096
_SHORT_ROW, _WIDEST_PROBE = 8, 32
# The steps in the front of a short row. A quarter of them allow for the rounding of its total.
_LEAST_FRONT = 128


def running_sums(values: Array) -> Array:
    """`cumsum` along each row."""
    if values.shape[-1] > _SHORT_ROW:
        return jnp.cumsum(values, -1, values.dtype)
    return jnp.stack(list(itertools.accumulate(jnp.unstack(values, axis=-1))), -1)


def thresholds(
    weights: Float[Array, "*rows k"],
    count: ArrayLike | None = None,
    running: Callable[[Array], Array] = running_sums,
    total: Callable[[Array], Array] = lambda values: values.sum(-1, values.dtype, keepdims=True),
) -> Float[Array, "..."]:
    """Where each outcome ends in the back and, further along the first axis, in the front.

    Args:
        weights: Each row's weights.
        count: The most of them in a row that are not 0.
        running: The running sums within rows, if those are laid out in another way.
        total: Likewise the sum of each entry's row.
    """
    weights, steps = lax.stop_gradient(weights), _steps(weights.dtype)
    count = jnp.asarray(weights.shape[-1] if count is None else count, weights.dtype)
    front = jnp.minimum(2 * count + _LEAST_FRONT, steps)
    shares = weights / total(weights)
    wanted = shares * (steps - front / 4)
    # Whole numbers add up without rounding in any order, so a zero gets no width.
    whole = jnp.floor(wanted)
    ends = running(whole)
    lacking = wanted - jnp.clip(steps - front - (ends - whole), 0, whole)
    lacking = jnp.maximum(lacking + shares * (front - total(lacking)), 0)
    parts = jnp.round(lacking * (2**30 / front)).astype(jnp.int32)
    sums, last = running(parts), total(parts)
    within = jnp.where(sums >= last, 1, sums.astype(weights.dtype) / last.astype(weights.dtype))
    return jnp.concatenate([jnp.minimum(front + ends, steps), front * within]) / steps


def pick(weights: Float[Array, " k"], u: Draw) -> Int[Array, ""]:
    """Draw an index in proportion to `weights`."""
    u = lax.stop_gradient(jnp.asarray(u))
    weights = lax.stop_gradient(weights).astype(u.dtype)
    if u.ndim:
        blocks = _blocks(weights)
        block = pick(blocks.sum(1), u[0])
        return block * blocks.shape[1] + pick(take(blocks, block), u[1])
    if len(weights) <= _SHORT_ROW:
        return _pick_written_out(jnp.unstack(weights), u)
    back, front = thresholds(weights).reshape(2, -1)
    return (jnp.where(u < front[-1], front, back)[:-1] <= u).sum(dtype=jnp.int32)


def _pick_written_out(weights: tuple[Array, ...], u: Float[Array, ""]) -> Int[Array, ""]:
    """The steps of `thresholds` on single numbers, which is several times faster in a loop."""
    steps, front, scale = _steps(u.dtype), _LEAST_FRONT, 1 / sum(weights)
    wanted = [weight * scale * (steps - front / 4) for weight in weights]
    ends = [jnp.minimum(end, steps - front) for end in itertools.accumulate(map(jnp.floor, wanted))]
    lacking = [each - (end - begin) for each, begin, end in zip(wanted, [0, *ends], ends)]  # noqa: B905
    spare = (front - sum(lacking)) / steps
    *sums, last = itertools.accumulate(a + spare * b for a, b in zip(lacking, wanted, strict=True))
    at = u * steps
    passed = (
        jnp.where(at < front, partial <= at / front * last, front + end <= at)
        for partial, end in zip(sums, ends[:-1], strict=True)
    )
    # XLA would repeat all of this in each user of a plain sum, but not of a reduction.
    return jnp.stack([*passed, jnp.bool_(False)]).sum(dtype=jnp.int32)


def below(count: Int[ArrayLike, ""], u: Draw) -> Int[Array, ""]:
    """Draw evenly from 0 to `count - 1`."""
    u = jnp.asarray(u)
    if not u.ndim:
        return (u * count).astype(jnp.int32)
    # The whole part of `count` times a fraction of 48 bits.
    (high, low), count = (u * 2**24).astype(jnp.uint32), jnp.asarray(count, jnp.uint32)
    high, low = (high << 8) | (low >> 16), low << 16
    carried = _high_product(low, count)
    return (_high_product(high, count) + (high * count + carried < carried)).astype(jnp.int32)


def any_of(flags: Bool[Array, " k"], u: Draw) -> Int[Array, ""]:
    """Draw evenly from the indices whose flag is set."""
    counts = running_sums(flags.astype(jnp.int32))
    return (counts <= below(counts[-1], u)).sum(dtype=jnp.int32)


def compacted(
    weights: Float[Array, "*rows k"],
) -> tuple[Float[Array, "..."], Int[Array, "*rows k"], Int[Array, ""] | int]:
    """Move each row's possible outcomes to its front, so that a search skips the others.

    Returns their `thresholds`, their old indices, and how many of each row to search.
    """
    possible, width = weights > 0, weights.shape[-1]
    counts = jnp.cumsum(possible, -1, jnp.int32)
    *rows, columns = jnp.indices(weights.shape, jnp.int32, sparse=True)
    at = *rows, jnp.where(possible, counts - 1, width)
    indices = jnp.zeros_like(counts).at[at].set(columns, mode="drop")
    moved = jnp.take_along_axis(weights, indices, -1, mode="promise_in_bounds")
    most = jnp.maximum(counts[..., -1].max(), 1)
    table = thresholds(jnp.where(columns < counts[..., -1:], moved, 0), most)
    return table, indices, width if backend_of().fixed_loops else most


def sampler(weights: Float[Array, " k"]) -> Callable[[Draw], Int[Array, ""]]:
    """`pick` for weights that serve many draws."""
    weights = prevent_folding(lax.stop_gradient(weights))
    whole = _row_sampler(weights[None])
    if len(weights) <= WIDE:
        return lambda u: whole(0, u)
    blocks = _blocks(weights)
    among, within = _row_sampler(blocks.sum(1)[None]), _row_sampler(blocks)

    def sample(u: Draw) -> Int[Array, ""]:
        if not jnp.ndim(u):
            return whole(0, u)
        block = among(0, u[0])
        return block * blocks.shape[1] + within(block, u[1])

    return sample


def quantile_function(weights: Float[Array, " k"]) -> Callable[[Float[Array, ""]], Int[Array, ""]]:
    """A `sampler` that keeps the order of its numbers, for those that are evenly spaced."""
    weights = lax.stop_gradient(weights)
    # A parallel prefix sum rounds each entry on its own, which could give a zero some width.
    sums = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    table = jnp.where(sums >= sums[-1], jnp.inf, sums / sums[-1])
    return lambda u: _bisect(table, 0, len(table), u, len(table) - 1)


def search(
    table: Float[Array, " n"],
    first: Int[Array, ""] | int,
    width: Int[Array, ""] | int,
    u: Float[Array, ""],
    last: Int[Array, ""] | int | None = None,
) -> Int[Array, ""]:
    """Draw from the row of at most `width` that begins at `first`, in flattened `thresholds`.

    Without `last`, the index of its final entry, the rows must be padded to a power of two and
    have one `count`.
    """
    half = len(table) // 2
    front = table[-1] if last is None else take(table, half + jnp.asarray(last))
    shift = jnp.where(u < front, jnp.int32(half), 0)
    found = _bisect(table, first + shift, width, u, None if last is None else last + shift)
    return jnp.where(found < half, found, found - half)


def padded_width(width: int) -> int:
    """The least power of two that holds `width` thresholds."""
    return 1 << (width - 1).bit_length()


def _bisect(table: Array, first: Any, width: Any, u: Float[Array, ""], last: Any) -> Int[Array, ""]:
    """The index of the first threshold above `u`."""
    fixed = isinstance(width, int)
    levels = (width - 1).bit_length() if fixed else 32 - lax.clz(width - 1)
    u, first = lax.stop_gradient(u), jnp.asarray(first, jnp.int32)

    def passed(at: Array) -> Array:
        return take(table, at if last is None else jnp.minimum(at, last)) <= u

    if fixed and width <= _WIDEST_PROBE and backend_of().wide_probes:
        # Reads that do not wait for each other can share a kernel.
        return first + sum(jnp.int32(passed(first + place)) for place in range(width - 1))

    def halve(done: Array, at: Array) -> Array:
        half = jnp.int32(1 << (levels - 1 - done))
        return at + jnp.where(passed(at), (half + 1) // 2, -(half // 2))

    middle = first + ((1 << levels) - 1) // 2
    # On a CPU the loop keeps each read apart from the arithmetic, which XLA can then vectorise.
    return lax.fori_loop(0, levels, halve, middle, unroll=fixed and backend_of().fixed_loops)


def _row_sampler(weights: Float[Array, "row k"]) -> Callable[[Any, Array], Int[Array, ""]]:
    (table, indices, count), width = compacted(weights), weights.shape[1]
    table, indices = table.ravel(), indices.ravel()
    return lambda row, u: take(
        indices, search(table, row * width, count, u, last=row * width + count - 1)
    )


def _blocks(weights: Float[Array, " k"]) -> Float[Array, "block entry"]:
    size = math.isqrt(len(weights) - 1) + 1
    return jnp.pad(weights, (0, -len(weights) % size)).reshape(-1, size)


def _steps(dtype: Any) -> float:
    """How many of the steps between floats just below 1 make up [0, 1)."""
    return 2 / float(jnp.finfo(dtype).eps)


def _high_product(a: UInt32[Array, ""], b: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """The upper 32 bits of `a * b`."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)

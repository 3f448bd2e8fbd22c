"""A plan of any form in wide arithmetic, as one loop over a list of its products.

A step in wide arithmetic compiles several times more slowly than a plain one. Here all the
entries of all the slots lie in one array, and a single step, compiled once, fills a block of them
with short sums of products. It runs slower, which suits a guard that is seldom needed.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from .arithmetic import Wide, aligned, local_axes
from .inputs import Values, inputs
from .plan import ONE, ROWS, Plan

# Each entry is a sum of this many products. A longer sum is made of partial ones.
_TERMS = 4
# A short plan compiles quickly as it is, and a large one's list would take too much memory.
_FEWEST_STEPS, _MOST_PRODUCTS = 4, 2**20
_NARROWEST_BLOCK, _WIDEST_BLOCK = 8, 1024
# The exponent of the zero that pads a sum: too low to set its scale.
_NEGLIGIBLE = -(2**27)


class Listing(NamedTuple):
    """Where each product's two factors are, and each output's entries.

    The array holds the inputs, then a zero, and then the results of each block in turn.
    """

    factors: Int[np.ndarray, "block 2 entry term"]
    outputs: list[Int[np.ndarray, "..."]]


@functools.lru_cache(maxsize=32)
def listing_of(plan: Plan) -> Listing | None:
    """The plan's products, unless it is better compiled step by step."""
    first = len(plan.scopes) - len(plan.steps)
    scopes = [tuple(v for v in scope if v != ROWS) for scope in plan.scopes]
    shapes = list(map(plan.structure.shape, scopes))
    products = sum(math.prod(plan.structure.shape({*scopes[a], *scopes[b]})) for a, b in plan.steps)
    if len(plan.steps) < _FEWEST_STEPS or products > _MOST_PRODUCTS:
        return None
    width = int(np.clip(products // (_TERMS * len(plan.steps)), _NARROWEST_BLOCK, _WIDEST_BLOCK))
    ends = np.cumsum([math.prod(shape) for shape in shapes[:first]])
    places = list(map(np.reshape, np.split(np.arange(ends[-1]), ends[:-1]), shapes))
    zero, blocks = int(ends[-1]), list[np.ndarray]()

    def summed(factors: Int[np.ndarray, "2 entry term"]) -> Int[np.ndarray, " entry"]:
        """List the sums of products along the last axis, and say where they will be."""
        _, count, terms = factors.shape
        parts = -(-terms // _TERMS)
        factors = _padded(factors, parts * _TERMS, zero).reshape(2, count * parts, _TERMS)
        start, rows = zero + 1 + len(blocks) * width, -(-count * parts // width) * width
        whole = _padded(factors.mT, rows, zero).mT.reshape(2, -1, width, _TERMS)
        blocks.extend(whole.swapaxes(0, 1))
        results = start + np.arange(count * parts).reshape(count, parts)
        if parts == 1:
            return results[:, 0]
        return summed(np.stack([results, np.full_like(results, ONE)]))

    for slot, (a, b) in enumerate(plan.steps, first):
        axes = local_axes(scopes[a], scopes[b], scopes[slot])
        *pair, inner = aligned(places[a], places[b], axes)
        order = (0, *(1 + axis for axis in (*axes[2], *inner)))
        factors = np.stack(np.broadcast_arrays(*pair)).transpose(order)
        places.append(summed(factors.reshape(2, math.prod(shapes[slot]), -1)).reshape(shapes[slot]))
    outputs = [places[slot].astype(np.int32) for slot in plan.outputs]
    return Listing(np.array(blocks, np.int32), outputs)


def run_listed(listing: Listing, plan: Plan, tables: dict[int, Array], values: Values) -> list[Any]:
    """The plan's outputs, as wide numbers."""
    (blocks, _, width, _), cases = listing.factors.shape, values.shape[1]
    given = []
    for part, scope in zip(inputs(plan, tables, values), plan.scopes, strict=False):
        rows = part.reshape(-1, cases if ROWS in scope else 1)
        given.append(jnp.broadcast_to(rows, (len(rows), cases)))
    zero = sum(map(len, given))
    numbers = Wide.lift(jnp.pad(jnp.concatenate(given), ((0, 1 + blocks * width), (0, 0))))
    numbers = numbers._replace(exponent=numbers.exponent.at[zero].set(_NEGLIGIBLE))

    def at(numbers: Any, places: Any) -> Any:
        return jax.tree.map(lambda part: part.at[places].get(mode="promise_in_bounds"), numbers)

    @jax.checkpoint
    def sums(left: Any, right: Any) -> Any:
        return Wide.contract(left, right, ((0, 1, ROWS), (0, 1, ROWS), (0, ROWS)))

    def fill(numbers: Any, block: tuple[Array, Array]) -> tuple[Any, None]:
        start, (left, right) = block
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, numbers, sums(at(numbers, left), at(numbers, right))), None

    program: Any = zero + 1 + width * np.arange(blocks, dtype=np.int32), listing.factors
    numbers = lax.scan(fill, numbers, program)[0]
    return [at(numbers, places) for places in listing.outputs]


def _padded(places: np.ndarray, length: int, zero: int) -> np.ndarray:
    return np.pad(places, ((0, 0), (0, 0), (0, length - places.shape[2])), constant_values=zero)

"""Direct sampling, parents first, on which the other samplers build (book, section 3.6).

The graph enters as arrays and the variables are a loop, so a large network compiles as fast as a
small one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import array_module, take, to_device
from ..._numerics.random.sampling import pick
from ..._numerics.random.threefry import Words, key_words
from ..._numerics.xla.programs import jit
from ...core import Uniform
from ...core._errors import as_count
from ...core._interfaces import draw
from ...models import BayesNet
from ...models._labels import GAP
from ...models._network import Structure, Variables, require_room
from .._cases import Data, checked_tables, one_case, read_query, structure_of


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


def direct_sampling(
    network: BayesNet, *, key: PRNGKeyArray, samples: int
) -> dict[Any, Int[Array, " samples"]]:
    """Independent draws from the joint distribution, as a column of indices for each variable.

    The result serves as data for learning, or as evidence. A decision is drawn uniformly.

    Example:
        >>> import jax, admjax as adm
        >>> network = adm.problems.commute_network()
        >>> adm.networks.direct_sampling(network, key=jax.random.key(0), samples=5)["J"].shape
        (5,)
    """
    structure = structure_of(network)
    order, gaps = structure.order, np.full(len(structure.order), GAP, np.int32)
    setup = _setup(network, order, gaps, (), ())
    draws = _run_direct(setup, key_words(key), as_count("samples", samples))
    # Splitting into a thousand arrays is slow to compile, so NumPy does it if it can.
    draws = array_module(draws).asarray(draws)
    return structure.by_name(to_device(draws[at], np.int32) for at in np.argsort(order))


@functools.partial(jit, static_argnums=2)
def _run_direct(setup: Setup, words: Words, samples: int) -> Int[Array, "n samples"]:
    return forward(lax.stop_gradient(setup), words, 0, samples)[0]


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


def cells_of(setup: Setup, state: Int[Array, "n count"]) -> Int[Array, " count"]:
    return (state * setup.query_strides[:, None]).sum(0, dtype=jnp.int32)


def read_setup(
    network: BayesNet, query: Variables, evidence: Data, *, clamp: bool
) -> tuple[tuple[int, ...], Setup, tuple[int, ...]]:
    asked, cases = read_query(network, query, evidence)
    structure = network._structure
    require_room("The posterior", structure.shape(asked))
    needed = structure.ancestors((*asked, *cases.observed) or structure.order[:1])
    order = tuple(v for v in structure.order if v in needed)
    clamped = cases.observed if clamp else network._decisions
    setup = _setup(network, order, one_case(network, cases), clamped, asked)
    return order, setup, structure.shape(asked)


_concatenate = jit(lambda parts: jnp.concatenate(parts))


def _setup(
    network: BayesNet,
    order: tuple[int, ...],
    evidence: Any,
    clamp: tuple[int, ...],
    query: Sequence[int],
) -> Setup:
    tables, structure = checked_tables(network), network._structure
    xp, evidence = array_module(tables), evidence[np.array(order)]
    join = np.concatenate if xp is np else _concatenate
    entries = join([xp.asarray(tables[v]).ravel() for v in order])
    strides = dict(zip(query, _strides_of(structure.shape(query)), strict=True))
    return Setup(
        layout_of(structure, order),
        _rows_of(structure, order, clamp),
        entries,
        evidence,
        np.isin(order, clamp) & (evidence != GAP),
        np.array([strides.get(v, 0) for v in order], np.int32),
    )


@functools.lru_cache(maxsize=32)
def layout_of(structure: Structure, order: tuple[int, ...]) -> _Layout:
    place, families = {v: at for at, v in enumerate(order)}, list(map(structure.family, order))
    lengths, sizes = [math.prod(structure.shape(each)) for each in families], structure.shape(order)
    return _Layout(
        padded([[place[v] for v in family[::-1]] for family in families]),
        padded([_strides_of(structure.shape(family))[::-1] for family in families]),
        np.cumsum([0, *lengths[:-1]], dtype=np.int32),
        np.greater.outer(sizes, np.arange(max(sizes))),
    )


@functools.lru_cache(maxsize=32)
def _rows_of(structure: Structure, order: tuple[int, ...], clamped: tuple[int, ...]) -> _Rows:
    parts, firsts, total = [np.zeros((3, 0), int)], {}, 0
    for at in np.flatnonzero(np.isin(order, clamped)):
        parents = tuple(structure.parents[order[at]])
        rows = np.arange(math.prod(structure.shape(parents)))
        parts.append(np.stack([0 * rows + at, rows, firsts.setdefault(parents, total) + rows]))
        total += len(rows)
    return _Rows(*np.concatenate(parts, 1).astype(np.int32))


def _strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def padded(rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "rows longest"]:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for into, row in zip(table, rows, strict=True):
        into[: len(row)] = row
    return table

"""Gibbs sampling, and the check that its chains mix (book, section 3.8)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ..._numerics.arrays import is_traced, take
from ..._numerics.random.sampling import pick
from ..._numerics.random.threefry import Words, key_words
from ..._numerics.xla.programs import jit
from ...core import Uniform
from ...core._errors import as_count
from ...core._interfaces import draw
from ...models import BayesNet
from ...models._labels import GAP
from ...models._network import Structure, Variables, require_room
from .._cases import Data, without_derivative
from .direct_sampling import Setup, cells_of, forward, layout_of, padded, read_setup
from .likelihood_weighting import Estimate, checked_estimate, run_weighted

# The weighted draws from which each chain takes its first state.
_CANDIDATES = 256
# Further chains, which start far apart and only test whether the start is forgotten.
_DISPERSED = 16
# Chains have not mixed if their means make up more than this share of a variable's variance.
_UNMIXED = 0.1


def gibbs_sampling(
    network: BayesNet,
    query: Variables,
    evidence: Data = None,
    *,
    key: PRNGKeyArray,
    samples: int = 10_000,
    chains: int = 20,
    burn_in: int = 200,
    thinning: int = 1,
    throw: bool = True,
) -> Estimate:
    """Estimate a posterior by redrawing each variable given its Markov blanket (section 3.8).

    The chains start from independent weighted samples, and the standard error comes from how much
    they differ. It is infinite for one chain. Zeros in the tables can trap them all alike, so a few
    more start far apart. If any keeps apart, the standard error also covers the range of their
    answers or, if less, the distance to the estimate of likelihood weighting.

    Args:
        samples: The number of states to keep. It is rounded up to share them among the chains.
        chains: The number of independent chains.
        burn_in: The sweeps that each chain makes before its first sample.
        thinning: The sweeps from one sample to the next.
    """
    order, setup, shape = read_setup(network, query, evidence, clamp=True)
    chains = as_count("chains", chains)
    kept = -(-as_count("samples", samples) // chains)
    lengths = as_count("burn_in", burn_in, least=0), as_count("thinning", thinning), kept
    require_room("The table of counts by chain", (chains, *shape))
    concrete = not is_traced(setup.evidence)
    hidden = np.flatnonzero(setup.evidence == GAP) if concrete else np.arange(len(order))
    blankets = _blankets_of(network._structure, order)
    result = _run_gibbs(setup, blankets, hidden, key_words(key), lengths, shape, chains)
    return checked_estimate(result, throw)


@functools.lru_cache(maxsize=32)
def _blankets_of(structure: Structure, order: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The tables that hold each variable, and its stride in them; 0 marks padding."""
    layout, holders = layout_of(structure, order), [[] for _ in order]
    for table, axis in zip(*np.nonzero(layout.strides), strict=True):
        holders[layout.members[table, axis]].append((table, layout.strides[table, axis]))
    tables, strides = (padded([[pair[i] for pair in each] for each in holders]) for i in (0, 1))
    return tables, strides


@functools.partial(jit, static_argnums=(5, 6))
def _run_gibbs(
    setup: Setup,
    blankets: tuple[Any, Any],
    hidden: Int[Any, " hidden"],
    words: Words,
    lengths: tuple[Any, Any, Any],
    shape: tuple[int, ...],
    chains: int,
) -> Estimate:
    setup = setup._replace(entries=without_derivative(setup.entries))
    layout, (burn_in, thinning, kept), dtype = setup.layout, lengths, setup.entries.dtype
    logs, (n, width) = jnp.log(jnp.maximum(setup.entries, 0)), layout.valid.shape
    states, found = _starts(setup, words, chains)

    def redraw(state: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        v, u = item
        tables, steps = blankets[0][v], blankets[1][v]
        at = (take(state, layout.members[tables]) * layout.strides[tables][..., None]).sum(1)
        moves = jnp.arange(width)[None] - state[v][:, None]
        at = (layout.starts[tables][:, None] + at)[..., None] + steps[:, None, None] * moves[None]
        scores = jnp.where(steps[:, None, None] > 0, logs.at[at].get(mode="clip"), 0).sum(0)
        drawn = jax.vmap(_choose)(jnp.where(layout.valid[v][None], scores, -jnp.inf), u)
        return state.at[v].set(jnp.where(setup.clamped[v], state[v], drawn)), None

    def sweep(done: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, counts, visits = carry
        u = draw(Uniform((len(hidden), state.shape[1])), words, n + 1 + done, dtype)
        state = lax.scan(redraw, state, (hidden, u))[0]
        keep = (done >= burn_in) & ((done + 1 - burn_in) % thinning == 0)
        counts = counts.at[jnp.arange(len(counts)), cells_of(setup, state)].add(jnp.int32(keep))
        return state, counts, visits + (keep & (state[..., None] == np.arange(width)[None, None]))

    zeros = (
        jnp.zeros(each, jnp.int32)
        for each in ((chains + _DISPERSED, math.prod(shape)), (*states.shape, width))
    )
    _, counts, visits = lax.fori_loop(0, burn_in + thinning * kept, sweep, (states, *zeros))
    means = (found * counts).astype(dtype).reshape(chains + _DISPERSED, *shape) / kept
    shares = visits.astype(dtype) / kept
    trapped = (shares.var(1) > _UNMIXED * shares.mean(1) * (1 - shares.mean(1))).any()
    weighted = run_weighted(setup, words, shape, chains * _CANDIDATES)
    return _estimate(means, kept, found, trapped, weighted)


def _estimate(
    means: Array, kept: Array, found: Array, trapped: Array, weighted: Estimate
) -> Estimate:
    """From each chain's mean over its `kept` samples. The dispersed chains come last."""
    chains = len(means) - _DISPERSED
    probs, error = means[:chains].mean(0), jnp.sqrt(means[:chains].var(0) / max(chains - 1, 1))
    # Chains that keep to where they began may agree and yet be wrong. The answer then lies among
    # those of all the chains, and near that of weighted samples, which cannot be trapped.
    miss = jnp.minimum(abs(probs - weighted.probs) + weighted.standard_error, 1)
    spread = abs(means - probs[None]).max(0) / 2
    # A value that no chain took may be rare, or only slow to come and go.
    unseen = jnp.where((probs == 0) | (probs == 1), jnp.minimum(miss, 1 / (chains + 1)), 0)
    error = jnp.maximum(error, jnp.maximum(unseen, trapped * jnp.minimum(miss, spread)))

    varied = jnp.where(trapped | (unseen == 0), error**2, 0).sum()
    effective = jnp.where(varied > 0, (probs * (1 - probs)).sum() / varied, 0)
    effective = jnp.maximum(effective, jnp.clip(1 / error.max() - 1, 1, chains * kept))
    error = jnp.where(found & (chains > 1), jnp.maximum(error, 1 / (effective + 1)), jnp.inf)
    return Estimate(probs, error, found * effective, None)


def _starts(setup: Setup, words: Words, chains: int) -> tuple[Int[Array, "n all"], Bool[Array, ""]]:
    """The first states, with the dispersed chains last, and whether any is possible."""
    count, n = chains + _DISPERSED, len(setup.evidence)
    # A dispersed chain draws alike among the values that are possible, however rare.
    dispersed = np.arange(count).repeat(_CANDIDATES) >= chains
    states, log_weights = forward(setup, words, 0, count * _CANDIDATES, evenly=dispersed)
    own = log_weights.reshape(count, _CANDIDATES)
    # Half of those seek what explains the evidence, and half take whatever allows it.
    unweighted = np.arange(count)[:, None] >= count - _DISPERSED // 2
    own = jnp.where(unweighted & (own > -jnp.inf), 0, own)
    first = jax.vmap(_choose)(own, draw(Uniform(count), words, n, own.dtype))
    first += jnp.arange(count) * _CANDIDATES
    found = own[:chains].max() > -jnp.inf
    best = jnp.where(found, own[:chains].argmax(), log_weights.argmax())
    return states[:, jnp.where(own.max(1) > -jnp.inf, first, best)], own.max() > -jnp.inf


def _choose(log_weights: Array, u: Array) -> Array:
    return pick(jnp.exp(log_weights - log_weights.max()), u)

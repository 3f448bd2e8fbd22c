"""Rejection sampling and likelihood weighting (book, sections 3.6 and 3.7)."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._numerics.random.threefry import Words, key_words
from ..._numerics.xla.programs import jit
from ...core._errors import as_count, raise_if
from ...core._pytrees import summary
from ...models import BayesNet
from ...models._network import Variables
from .._cases import Data, without_derivative
from .direct_sampling import Setup, cells_of, forward, read_setup

_BLOCK = 4096

_NO_DRAW = (
    "No sample agrees with the evidence: it is impossible, or too unlikely for this many samples."
)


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


def rejection_sampling(
    network: BayesNet,
    query: Variables,
    evidence: Data = None,
    *,
    key: PRNGKeyArray,
    samples: int = 10_000,
    throw: bool = True,
) -> Estimate:
    """Estimate a posterior from those direct samples that match the evidence (section 3.6).

    The arguments are those of `infer`, for one case. It raises if no sample matches, unless
    `throw` is false.
    """
    _, setup, shape = read_setup(network, query, evidence, clamp=False)
    estimate = run_weighted(setup, key_words(key), shape, as_count("samples", samples))
    return checked_estimate(estimate, throw)


def likelihood_weighting(
    network: BayesNet,
    query: Variables,
    evidence: Data = None,
    *,
    key: PRNGKeyArray,
    samples: int = 10_000,
    throw: bool = True,
) -> Estimate:
    """Estimate a posterior from samples that are clamped to the evidence (section 3.7).

    Each is weighted by the probability of the evidence given its sampled parents. The standard
    error is at least what one more sample, as heavy as the tables allow, could change. The
    arguments are those of `rejection_sampling`.
    """
    _, setup, shape = read_setup(network, query, evidence, clamp=True)
    estimate = run_weighted(setup, key_words(key), shape, as_count("samples", samples))
    return checked_estimate(estimate, throw)


def checked_estimate(estimate: Estimate, throw: bool) -> Estimate:
    if throw:
        raise_if(estimate.effective_samples == 0, lambda: _NO_DRAW)
    return estimate


@functools.partial(jit, static_argnums=(2, 3))
def run_weighted(setup: Setup, words: Words, shape: tuple[int, ...], samples: int) -> Estimate:
    setup = setup._replace(entries=without_derivative(setup.entries))
    blocks = -(-samples // _BLOCK)
    count, dtype = -(-samples // blocks), setup.entries.dtype

    def block(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """Add to each cell's sum of weights and of their squares, in units of the largest."""
        old_top, sums, lost = carry
        state, log_weights = forward(setup, words, index, count)
        log_weights = jnp.where(index * count + jnp.arange(count) < samples, log_weights, -jnp.inf)
        top = jnp.maximum(old_top, log_weights.max())
        weights, shrink = jnp.exp(log_weights - top), jnp.exp(old_top - top)
        shrink = jnp.stack([shrink, shrink**2])[:, None]
        sums, lost = sums * shrink, lost * shrink
        # What rounding keeps out of the sums is added with the next block.
        added = lost.at[:, cells_of(setup, state)].add(jnp.stack([weights, weights**2]))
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
    doubt = jax.nn.sigmoid(jnp.minimum(_largest_log_weight(setup) - top - jnp.log(total), 0))
    effective = jnp.clip((1 / doubt - 1) ** 2, 1, effective)
    error = jnp.maximum(jnp.sqrt(variance) / total, jnp.maximum(doubt, 1 / (effective + 1)))
    return Estimate(
        probs,
        jnp.where(found, error, jnp.inf),
        found * effective,
        top + jnp.log(weights.sum() / samples),
    )


def _largest_log_weight(setup: Setup) -> Float[Array, ""]:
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

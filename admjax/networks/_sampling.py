"""Inference by sampling (book, sections 3.6 to 3.8)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._numerics.arrays import array_module, to_device
from .._numerics.random.threefry import key_words
from ..core._errors import as_count, raise_if
from ..models import BayesNet
from ..models._network import GAP, Variables, require_room
from ._cases import Data, checked_tables, one_case, read_query, structure_of
from ._draws import Estimate, Setup, layout_of, rows_of, run_direct, run_weighted, strides_of
from ._gibbs import blankets_of, run_gibbs

_NO_DRAW = (
    "No sample agrees with the evidence: it is impossible, or too unlikely for this many samples."
)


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
    draws = run_direct(setup, key_words(key), as_count("samples", samples))
    # Splitting into a thousand arrays is slow to compile, so NumPy does it if it can.
    draws = array_module(draws).asarray(draws)
    return structure.by_name(to_device(draws[at], np.int32) for at in np.argsort(order))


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
    _, setup, shape = _read(network, query, evidence, clamp=False)
    return _checked(run_weighted(setup, key_words(key), shape, as_count("samples", samples)), throw)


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
    _, setup, shape = _read(network, query, evidence, clamp=True)
    return _checked(run_weighted(setup, key_words(key), shape, as_count("samples", samples)), throw)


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
    order, setup, shape = _read(network, query, evidence, clamp=True)
    chains = as_count("chains", chains)
    kept = -(-as_count("samples", samples) // chains)
    lengths = as_count("burn_in", burn_in, least=0), as_count("thinning", thinning), kept
    require_room("The table of counts by chain", (chains, *shape))
    concrete = array_module(setup.evidence) is np
    hidden = np.flatnonzero(setup.evidence == GAP) if concrete else np.arange(len(order))
    blankets = blankets_of(network._structure, order)
    result = run_gibbs(setup, blankets, hidden, key_words(key), lengths, shape, chains)
    return _checked(result, throw)


def _checked(estimate: Estimate, throw: bool) -> Estimate:
    if throw:
        raise_if(estimate.effective_samples == 0, lambda: _NO_DRAW)
    return estimate


def _read(
    network: BayesNet, query: Variables, evidence: Data, *, clamp: bool
) -> tuple[tuple[int, ...], Setup, tuple[int, ...]]:
    asked, cases = read_query(network, query, evidence)
    structure = network._structure
    require_room("The posterior", structure.shape(asked))
    needed = structure.ancestors((*asked, *cases.observed) or structure.order[:1])
    order = tuple(v for v in structure.order if v in needed)
    setup = _setup(
        network,
        order,
        one_case(network, cases),
        cases.observed if clamp else network._decisions,
        asked,
    )
    return order, setup, structure.shape(asked)


def _setup(
    network: BayesNet,
    order: tuple[int, ...],
    evidence: Any,
    clamp: tuple[int, ...],
    query: Sequence[int],
) -> Setup:
    tables, structure = checked_tables(network), network._structure
    xp, evidence = array_module(tables), evidence[np.array(order)]
    entries = xp.concatenate([xp.asarray(tables[v]).ravel() for v in order])
    strides = dict(zip(query, strides_of(structure.shape(query)), strict=True))
    return Setup(
        layout_of(structure, order),
        rows_of(structure, order, clamp),
        entries,
        evidence,
        np.isin(order, clamp) & (evidence != GAP),
        np.array([strides.get(v, 0) for v in order], np.int32),
    )

"""The Bayesian score of a graph (book, section 5.1). It is computed on the host, in float64."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.special import gammaln

from ..._numerics.arrays import float_dtype, is_traced
from ..._numerics.ties import tie_share
from ...core._errors import as_count
from ...core._pytrees import summary
from ...models import BayesNet
from ...models._labels import Labels
from ...models._network import MOST_ENTRIES, LabelsByVariable, Parents, Structure, with_tables
from .._cases import Data, columns_of, complete_records, read_data
from .._learning.dirichlet import prior_counts
from .._learning.maximum_likelihood import normalized, tally


class Search(eqx.Module):
    """The graph that a search found.

    Attributes:
        network: The graph, with the posterior mean tables under the search's prior.
        score: Its Bayesian score, in float64.
        parents: Each variable's parents.
    """

    network: BayesNet
    score: Float[np.ndarray, ""]

    __repr__ = summary

    @property
    def parents(self) -> dict[Any, tuple[Any, ...]]:
        return self.network.parents


def bayesian_score(
    graph: BayesNet | Parents,
    data: Data,
    *,
    pseudocount: float | None = None,
    equivalent_sample_size: float | None = None,
    labels: LabelsByVariable | None = None,
) -> float:
    """`ln P(data | graph)`, with the tables integrated out. It runs on the host.

    Each row of counts `m` with pseudocounts `a` adds
    `lnG(sum a) - lnG(sum a + sum m) + sum_k [lnG(a_k + m_k) - lnG(a_k)]`, where G is Gamma.

    Args:
        pseudocount: The prior count of every cell; 1 by default.
        equivalent_sample_size: In place of that, a total to spread over each table's cells. This
            is BDeu, which gives Markov equivalent graphs the same score.

    The other arguments are as for `maximum_likelihood`.
    """
    scorer = Scorer(graph, data, pseudocount, equivalent_sample_size, labels, None)
    return scorer.total(scorer.structure.parents)


class Scorer:
    """The score of any family in one data set, remembered once computed."""

    def __init__(
        self,
        graph: BayesNet | Parents | None,
        data: Data,
        pseudocount: float | None,
        sample_size: float | None,
        labels: LabelsByVariable | None,
        max_parents: int | None,
    ) -> None:
        if is_traced(data, pseudocount, sample_size):
            raise ValueError("Graphs are scored on the host, so call this outside jit and vmap.")
        if graph is None:
            named = labels and any(isinstance(name, str) for name in labels)
            names = list(labels) if labels and named else None
            data = columns_of(data, names)
            graph = dict.fromkeys(data, ())
        self.structure, cases = read_data(graph, data, labels)
        self.records = complete_records(self.structure, cases).astype(np.intp)
        self.count = len(self.records)
        if isinstance(pseudocount, Mapping) or np.ndim(np.asarray(pseudocount)):
            raise ValueError("A score takes one pseudocount for all the variables.")
        prior_counts(self.structure, pseudocount, sample_size)
        self.pseudocount = None if pseudocount is None else float(pseudocount)
        self.sample_size = None if sample_size is None else float(sample_size)
        self.max_parents = (
            self.count if max_parents is None else as_count("max_parents", max_parents, least=0)
        )
        self._known: dict[tuple[int, frozenset[int]], float] = {}
        # Scores this close differ only by rounding.
        self.tie = tie_share(np.float64) * max(-self.total([()] * self.count), 1)

    def family(self, child: int, parents: Iterable[int]) -> float:
        """One term of the score; minus infinity for a family that is not allowed."""
        key = child, frozenset(parents)
        if key not in self._known:
            self._known[key] = self._family(child, sorted(key[1]))
        return self._known[key]

    def total(self, parents: Sequence[Any]) -> float:
        return math.fsum(self.family(*each) for each in enumerate(parents))

    def result(self, parents: Sequence[Iterable[int]]) -> Search:
        arcs, dtype = Labels(tuple(sorted(map(int, each))) for each in parents), float_dtype()
        structure = Structure(self.structure.variables, arcs, self.structure.labels)
        tables = [
            normalized(tally(structure, self.records, structure.family(v)) + prior, dtype)
            for v, prior in enumerate(prior_counts(structure, self.pseudocount, self.sample_size))
        ]
        return Search(with_tables(structure, tables, dtype), np.array(self.total(arcs)))

    def _family(self, child: int, parents: list[int]) -> float:
        sizes, records = self.structure.sizes, self.records
        size, rows = sizes[child], math.prod(self.structure.shape(parents))
        if len(parents) > self.max_parents or rows * size > MOST_ENTRIES:
            return -math.inf
        alpha = self.sample_size / (rows * size) if self.sample_size else self.pseudocount or 1.0
        row = np.zeros(records.shape[1], np.intp)
        for parent in parents:
            row *= sizes[parent]
            row += records[parent]
        # Rows and cells that never occur add nothing, so a sparse table is counted by sorting.
        if rows * size > 8 * len(row):
            cells = np.unique(row * size + records[child], return_counts=True)[1]
            totals = np.unique(row, return_counts=True)[1]
        else:
            row *= size
            row += records[child]
            cells = np.bincount(row, minlength=rows * size)
            totals = cells.reshape(rows, size).sum(1)
        gained = gammaln(alpha + cells[cells > 0]) - gammaln(alpha)
        lost = gammaln(size * alpha + totals[totals > 0]) - gammaln(size * alpha)
        return float(gained.sum() - lost.sum())

"""The graph with the best Bayesian score, by dynamic programming over sets of variables."""

from collections.abc import Iterable

from ...models._network import LabelsByVariable
from .._cases import Data
from .._graphs import subsets
from .score import Scorer, Search

_MOST_EXHAUSTIVE = 16


def exhaustive_search(
    data: Data,
    *,
    max_parents: int | None = None,
    pseudocount: float | None = None,
    equivalent_sample_size: float | None = None,
    labels: LabelsByVariable | None = None,
) -> Search:
    """The best of all graphs on up to 16 variables. It runs on the host.

    The best graph on a set of variables is a last variable with its best parents, on top of the
    best graph on the rest. So `n * 2**(n - 1)` families cover every graph. The arguments are as
    for `local_search`.
    """
    scorer = Scorer(None, data, pseudocount, equivalent_sample_size, labels, max_parents)
    if scorer.count > _MOST_EXHAUSTIVE:
        raise ValueError(
            f"The data has {scorer.count} variables, past the limit of {_MOST_EXHAUSTIVE} for "
            "exhaustive_search. Use local_search."
        )
    everything = range(scorer.count)

    def best(options: Iterable[tuple[float, tuple]]) -> tuple[float, tuple]:
        options = list(options)
        top = max(score for score, _ in options)
        return next(option for option in options if option[0] >= top - scorer.tie)

    def without(among: tuple[int, ...], v: int) -> tuple[int, ...]:
        return tuple(u for u in among if u != v)

    families, graphs = {}, {}
    graphs[()] = 0.0, ()
    for among in subsets(everything):
        for v in set(everything).difference(among):
            fewer = [families[v, without(among, u)] for u in among]
            families[v, among] = best([*fewer, (scorer.family(v, among), among)])
        if among:
            ends = ((v, families[v, without(among, v)], graphs[without(among, v)]) for v in among)
            graphs[among] = best(
                (score + rest, (*arcs, (v, parents))) for v, (score, parents), (rest, arcs) in ends
            )
    return scorer.result([parents for _, parents in sorted(graphs[tuple(everything)][1])])

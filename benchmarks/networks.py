"""Queries and structure search against pyAgrum and pgmpy, on the networks alarm and hailfinder."""

import jax
import numpy as np

import admjax as adm
from admjax.networks._exact.plan import plan_for

from ._race import Row, Timing, checked_errors, models_folder, race, timed

RECORDS, QUERIES, SAMPLE_SIZE = 10_000, 50, 10
ROOTS = {"alarm": "HYPOVOLEMIA", "hailfinder": "SubjVertMo"}


def rows_alarm() -> Row:
    return _rows("alarm")


def rows_hailfinder() -> Row:
    return _rows("hailfinder")


def query_alarm() -> Row:
    return _query("alarm")


def query_hailfinder() -> Row:
    return _query("hailfinder")


def _load(name: str) -> tuple[str, adm.BayesNet, dict[str, np.ndarray]]:
    """The file, its network, and records drawn from it."""
    path = models_folder() / "bif" / f"{name}.bif"
    net = adm.load(path)
    records = adm.networks.direct_sampling(net, key=jax.random.key(0), samples=RECORDS)
    return str(path), net, {variable: np.asarray(each) for variable, each in records.items()}


def _leaves(net: adm.BayesNet) -> list[str]:
    inner = {parent for parents in net.parents.values() for parent in parents}
    return [variable for variable in net.variables if variable not in inner]


def _rows(name: str) -> Row:
    """The posterior of a root, given every leaf."""
    import pyagrum

    path, net, records = _load(name)
    query, evidence = ROOTS[name], {leaf: records[leaf] for leaf in _leaves(net)}
    rows = np.transpose(list(evidence.values())).tolist()
    cases = [dict(zip(evidence, row, strict=True)) for row in rows]
    pyagrum.setNumberOfThreads(1)  # More threads make its small queries slower.
    network = pyagrum.loadBN(path)
    engine = pyagrum.LazyPropagation(network)
    engine.addTarget(query)

    def theirs() -> np.ndarray:
        answers = []
        for case in cases:
            engine.updateEvidence(case)
            answers.append(engine.posterior(query).toarray())
        return np.array(answers)

    def ours(net: adm.BayesNet, evidence: dict[str, np.ndarray]) -> jax.Array:
        return adm.networks.infer(net, query, evidence).probs

    compiled = jax.jit(ours)
    timings = race({"eager": lambda: ours(net, evidence), "jit": lambda: compiled(net, evidence)})
    peer = race({"pyAgrum": theirs}, rounds=2)["pyAgrum"]
    note = checked_errors(timings["jit"].result, timings["eager"].result, peer.result)
    note += f"; {timings['jit'].seconds * 1e3:.3g} ms under jit"
    return Row(f"{name}, 10,000 evidence rows", timings["eager"], "pyAgrum", peer, 50, note)


def _query(name: str) -> Row:
    """The mean over queries that each ask about a new variable, given a new set of leaves."""
    from pgmpy.inference import VariableElimination
    from pgmpy.readwrite import BIFReader

    path, net, records = _load(name)
    engine = VariableElimination(BIFReader(path).get_model())
    rng, leaves, queries = np.random.default_rng(0), _leaves(net), []
    for row in range(QUERIES):
        seen = rng.permutation(leaves)[: rng.integers(1, len(leaves) + 1)].tolist()
        query = str(rng.choice([variable for variable in net.variables if variable not in seen]))
        queries.append(([query], {leaf: net.labels[leaf][records[leaf][row]] for leaf in seen}))

    def ours() -> np.ndarray:
        plan_for.cache_clear()
        return np.concatenate([adm.networks.infer(net, *each).probs for each in queries])

    def theirs() -> np.ndarray:
        return np.concatenate([engine.query(*each, show_progress=False).values for each in queries])

    mine, peer = (
        timing._replace(seconds=timing.seconds / QUERIES, compile_seconds=0)
        for timing in race({"admjax": ours, "pgmpy": theirs}).values()
    )
    exact = np.concatenate([adm.networks.marginals(net, seen).probs[v] for (v,), seen in queries])
    note = checked_errors(exact, mine.result, peer.result)
    return Row(f"{name}, one new query", mine, "pgmpy", peer, 1, note)


def local_search() -> Row:
    """Tabu search under BDeu from the empty graph. Both results are scored by pgmpy."""
    import pandas as pd
    from pgmpy.causal_discovery import HillClimbSearch
    from pgmpy.structure_score import BDeu

    _, net, records = _load("alarm")
    frame = pd.DataFrame(
        {name: pd.Categorical.from_codes(each, net.labels[name]) for name, each in records.items()}
    )

    def ours() -> dict[str, tuple[str, ...]]:
        options = {"equivalent_sample_size": SAMPLE_SIZE, "patience": 100}
        return adm.networks.local_search(frame, **options).parents

    def theirs() -> dict[str, tuple[str, ...]]:
        score = BDeu(frame, equivalent_sample_size=SAMPLE_SIZE)
        search = HillClimbSearch(scoring_method=score, return_type="dag", show_progress=False)
        graph = search.fit(frame).causal_graph_
        return {name: tuple(graph.predecessors(name)) for name in frame}

    seconds, graph = timed(theirs)  # It compiles nothing, and is too slow to repeat.
    mine, peer = race({"admjax": ours}, rounds=2)["admjax"], Timing(seconds, 0, graph)
    judge = BDeu(frame, equivalent_sample_size=SAMPLE_SIZE).local_score
    scores = [sum(judge(*family) for family in each.result.items()) for each in (mine, peer)]
    note = f"BDeu scores {scores[0]:.0f} and {scores[1]:.0f}"
    return Row(
        "alarm, local search on 10,000 rows", mine, "pgmpy", peer, 5, note, scores[0] >= scores[1]
    )

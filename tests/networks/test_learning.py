"""Learning tables and graphs."""

import collections
import itertools

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import admjax as adm
from admjax import networks as N
from tests.networks.examples import (
    COMMUTE,
    draw_records,
    joint_table,
    random_network,
    reference_data,
    summed_onto,
)

BDEU = {"equivalent_sample_size": 2}
PAIR = {"A": [], "B": ["A"]}


def test_a_value_that_never_occurs_keeps_its_row():
    data, labels = np.array([(0, 0), (0, 1), (0, 1), (1, 0)]), {"A": 3}
    fitted = N.maximum_likelihood(PAIR, data, labels=labels)
    assert_allclose(fitted.cpt["B"], [[1 / 3, 2 / 3], [1, 0], [0.5, 0.5]])
    traced = jax.jit(lambda data: N.dirichlet_posterior(fitted, data).mean)(data)
    assert_allclose(traced.cpt["B"], [[0.4, 0.6], [2 / 3, 1 / 3], [0.5, 0.5]])
    frame = pd.DataFrame({"A": pd.Categorical(list("xxxy"), list("xyz")), "B": list("nyyn")})
    learned = N.maximum_likelihood(PAIR, frame.assign(note=0.5))
    assert_array_equal(learned.cpt["B"], fitted.cpt["B"])
    assert learned.labels == {"A": ("x", "y", "z"), "B": ("n", "y")}


def test_a_matrix_is_never_read_in_a_guessed_order():
    data = np.array([(0, 2), (1, 0), (1, 0)])
    for graph in {1: [0]}, {1: [0], 0: []}:
        assert N.counts(graph, data)[1].tolist() == [[0, 0, 1], [2, 0, 0]]
    assert N.local_search(data, labels={1: 4}).network.labels == {0: range(2), 1: range(4)}
    with pytest.raises(ValueError, match="list 'A' there too"):
        N.counts({"B": ["A"]}, data)


def test_graphs_and_groups_may_be_sets_or_iterators():
    for kind in set, iter:
        graph = {name: kind(parents) for name, parents in COMMUTE.parents.items()}
        assert N.equivalence_class(graph) == N.equivalence_class(COMMUTE)
        assert not N.d_separated(COMMUTE, kind("SA"), kind("R"), kind("L"))
        worth = N.value_of_information(adm.problems.commute_decision(), kind("JA"))
        assert_allclose(worth, 0.508)


def test_beta_learning_in_two_steps(key):
    first = N.dirichlet_posterior({"x": []}, {"x": [1] * 3 + [0] * 2})
    both = N.dirichlet_posterior(first.mean, {"x": [0] * 5}, pseudocount=first.alpha)
    assert both.alpha["x"].tolist() == [8, 4]
    draws = np.asarray(jax.jit(jax.vmap(both.sample))(jax.random.split(key, 4000)).cpt["x"])[:, 1]
    assert_allclose([draws.mean(), draws.var()], [1 / 3, 2 / 9 / 13], rtol=0.08)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"A": [0, None], "B": [0, 1]}, {}, "'A' is missing in row 1. Use expectation_max"),
        ({"A": [0, 1], "b": [0, 1]}, {}, "no column 'B'. Did you mean 'b'"),
        ({"A;B": ["0;1"]}, {}, "only the column 'A;B'.*sep="),
        ({"A": [0, 1]}, {}, "'B' is never observed"),
        ({"A": [0, 1], "B": [0.5, 1]}, {}, "in bins"),
        ({"A": [0, 10**9], "B": [0, 1]}, {}, "1,000,000,001 entries"),
        ({"A": [0, 1], "B": ["x", "y"]}, {"labels": {"B": ["x"]}}, "no value 'y'"),
        ({"A": [0, 1], "B": [0, 1]}, {"pseudocount": 0}, "positive"),
        ({"A": [0, 1], "B": [0, 1]}, {"pseudocount": {"A": 1}}, "an entry for 'B'"),
        ({"A": [0, 1], "B": [0, 1]}, {"pseudocount": 1} | BDEU, "not both"),
    ],
)
def test_bad_data(data, options, message):
    with pytest.raises(ValueError, match=message):
        N.dirichlet_posterior(PAIR, data, **options)


@pytest.mark.parametrize("seed", range(4))
def test_an_iteration_of_em_splits_each_record_by_its_posterior(seed):
    net = random_network(seed, 6)
    records = draw_records(net, 40, seed, gaps=[0, 0.3, 0.3, 0, 0.9, 0.3])
    tables = [joint_table(net, zip(net.variables, record, strict=True)) for record in records]
    shares = sum(table / table.sum() for table in tables)
    fit = N.expectation_maximization(net, records, pseudocount=0.5, max_iterations=1, throw=False)
    for name, parents in net.parents.items():
        expected = summed_onto(net, shares, [*parents, name]) + 0.5
        assert_allclose(fit.network.cpt[name], expected / expected.sum(-1, keepdims=True))
    before = sum(np.log(table.sum()) for table in tables)
    assert_allclose(fit.history, [before, N.log_likelihood(fit.network, records)])

    fit = N.expectation_maximization(net, records, tol=1e-4)
    assert np.diff(fit.history).min() >= -1e-10
    assert fit.converged
    assert np.asarray(fit.history)[int(fit.iterations)] == fit.log_likelihood


@pytest.mark.thorough
def test_em_finds_a_hidden_variable_from_a_batch_of_starts(key):
    graph, labels = {"x": "z", "y": "z"}, {"z": 2}
    data = {"x": [0] * 5 + [1] * 5, "y": [0] * 5 + [1] * 4 + [None]}
    fits = jax.vmap(lambda key: N.expectation_maximization(graph, data, labels=labels, key=key))(
        jax.random.split(key, 3)
    )
    assert_allclose(fits.log_likelihood, 10 * np.log(0.5), atol=1e-5)
    with pytest.raises(ValueError, match="'z' is never observed"):
        N.expectation_maximization(graph, data, labels=labels)


def test_em_reports_its_failures():
    data = reference_data(incomplete=True)
    with pytest.raises(RuntimeError, match="after 2 iterations"):
        N.expectation_maximization(COMMUTE.parents, data, max_iterations=2)
    with pytest.raises(RuntimeError, match=r"row \d+ is impossible"):
        N.expectation_maximization(adm.problems.commute_network(p_roadwork=0), data)


@pytest.mark.thorough
def test_compiled_em_reports_its_failures():
    def fit(chance, throw):
        net = adm.BayesNet(
            {"y": "x"}, {"x": [0.5, 0.5], "y": jax.numpy.array([[1 - chance, chance]] * 2)}
        )
        data = {"x": [0, None, 1, 1], "y": [0, 1, 1, None]}
        return N.expectation_maximization(net, data, max_iterations=2, throw=throw)

    compiled = jax.jit(fit, static_argnums=1)
    assert not compiled(0.5, False).converged
    chex.assert_trees_all_close(compiled(0.5, False), fit(0.5, False), rtol=1e-12)
    for chance, throw, message in (0.5, True, "after 2 iterations"), (0.0, False, "impossible"):
        with pytest.raises(RuntimeError, match=message):
            jax.block_until_ready(compiled(chance, throw))


def test_imputation_keeps_the_form_of_the_data():
    frame = pd.DataFrame(
        {"S": [None, "no", "no", "yes"], "A": ["yes", "no", None, "yes"]}, list("abcd")
    )
    assert N.impute(frame).to_dict("index")["a"] == {"S": "no", "A": "yes"}
    explained = N.impute(frame, COMMUTE)
    assert explained["S"].tolist() == explained["A"].tolist() == ["yes", "no", "no", "yes"]
    assert N.impute(frame.astype("category"), COMMUTE).equals(explained.astype("category"))
    assert N.impute(np.array([[2, -1], [-1, 1], [2, 1]])).tolist() == [[2, 1]] * 3


def test_markov_blanket():
    assert [N.markov_blanket(COMMUTE, name) for name in "SL"] == [("R", "J", "A"), ("J",)]
    net = random_network(2, 9)
    for name in net.variables:
        blanket = N.markov_blanket(net, name)
        assert N.d_separated(net, name, set(net.variables) - {name, *blanket}, blanket)


def test_classes_are_the_graphs_with_one_skeleton_and_v_structures():
    groups = collections.defaultdict(list)
    for graph in N.all_graphs(range(4)):
        skeleton = frozenset(frozenset((u, v)) for v in graph for u in graph[v])
        pairs = ((pair, v) for v in graph for pair in itertools.combinations(graph[v], 2))
        groups[skeleton, frozenset(x for x in pairs if frozenset(x[0]) not in skeleton)].append(
            graph
        )
    assert len(groups) == 185
    for graphs in groups.values():
        (found,) = set(map(N.equivalence_class, graphs))
        assert sorted(map(str, found.members())) == sorted(map(str, graphs))


def arcs(graph):
    return {(u, v) for v in graph for u in graph[v]}


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_searches_against_every_graph(seed):
    data = draw_records(random_network(seed, 4), 3000, seed)
    scored = [(N.bayesian_score(graph, data, **BDEU), graph) for graph in N.all_graphs(range(4))]
    best = N.exhaustive_search(data, **BDEU)
    assert_allclose(best.score, max(score for score, _ in scored))
    assert_allclose(best.score, N.bayesian_score(best.network, data, **BDEU))
    limited = max(score for score, graph in scored if max(map(len, graph.values())) <= 1)
    assert_allclose(N.exhaustive_search(data, max_parents=1, **BDEU).score, limited)

    climbed, patient = (N.local_search(data, patience=moves, **BDEU) for moves in (0, 5))
    assert climbed.score <= patient.score <= best.score + 1e-8
    greedy = N.partially_directed_search(data, **BDEU)
    members = list(map(arcs, N.equivalence_class(greedy.parents).members()))
    for score, graph in scored:
        changed = arcs(graph) ^ arcs(climbed.parents)
        if len(set(map(frozenset, changed))) == 1:
            assert score <= climbed.score + 1e-8
        if any(len(arcs(graph) ^ member) == 1 for member in members):
            assert score <= greedy.score + 1e-8
    assert N.local_search(data, initial=best.parents, **BDEU).parents == best.parents


def test_search_over_classes_finds_the_true_one():
    found = N.partially_directed_search(reference_data())
    assert N.equivalence_class(found.parents) == N.equivalence_class(COMMUTE)
    assert found.score == pytest.approx(-5022.049332, abs=1e-4)


def test_a_sparse_family_scores_as_the_product_of_its_predictions():
    data, seen, expected = np.random.default_rng(0).integers(0, 6, (20, 3)), [], 0
    for *row, value in data.tolist():
        alike = [other for *others, other in seen if others == row]
        expected += np.log((alike.count(value) + 1) / (len(alike) + 6))
        seen.append([*row, value])
    labels = dict.fromkeys(range(3), 6)
    whole = N.bayesian_score({0: [], 1: [], 2: [0, 1]}, data, labels=labels)
    assert_allclose(
        whole - N.bayesian_score({0: [], 1: []}, data[:, :2], labels={0: 6, 1: 6}), expected
    )


def test_search_limits():
    with pytest.raises(ValueError, match="17 variables"):
        N.exhaustive_search(np.zeros((1, 17), int))
    with pytest.raises(ValueError, match="order must list 'A'"):
        N.k2_search(reference_data(), list("SRJL"))

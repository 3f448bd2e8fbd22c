"""Exact and approximate inference, against the joint table."""

import functools
import io
import itertools
import math

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sweeps import thorough_but

import admjax as adm
from admjax import networks as N
from admjax.networks._exact import engine, plan
from tests.networks.examples import COMMUTE, draw_records, joint_table, random_network, summed_onto

COPY = adm.BayesNet(
    {"B": "A", "C": "B"}, {"A": [0.5, 0.5], "B": np.eye(2), "C": [[0.7, 0.3], [0.2, 0.8]]}
)


def cases_for(net, seed, count):
    """Some variables always seen, some now and then, and the others never."""
    records = draw_records(net, count, seed, gaps=np.resize([0, 0.5, 1], len(net.variables)))
    return {
        name: each for name, each in zip(net.variables, records.T, strict=True) if each.max() >= 0
    }


@pytest.mark.parametrize("seed", range(16))
def test_exact_answers_match_the_joint_table(seed, compilations):
    net = random_network(seed, zeros=0.3)
    evidence, query = cases_for(net, seed, 300 if seed % 2 else 4), ["v4", "v1"]
    answer, each = N.infer(net, query, evidence), N.marginals(net, evidence)
    best = N.most_probable_explanation(net, evidence)
    answer, each, best = jax.tree.map(np.asarray, (answer, each, best))
    for row in range(4):
        table = joint_table(net, {name: column[row] for name, column in evidence.items()})
        assert_allclose(answer.probs[row], summed_onto(net, table, query) / table.sum(), atol=1e-14)
        for result in answer, each:
            assert_allclose(result.log_evidence[row], np.log(table.sum()), atol=1e-13)
        for name, probs in each.probs.items():
            assert_allclose(probs[row], summed_onto(net, table, [name]) / table.sum(), atol=1e-14)
        assert_allclose(table[tuple(best.assignment[v][row] for v in net.variables)], table.max())
        assert_allclose(best.log_prob[row], np.log(table.max()))
    assert not compilations


def test_every_order_gives_the_same_answer():
    for order in itertools.permutations("RJL"):
        probs = N.infer(COMMUTE, "S", {"L": [1, None], "A": 1}, order=order).probs
        assert_allclose(np.asarray(probs)[:, 1], [0.935227, 0.095 / 0.113], atol=1e-6)
    with pytest.raises(ValueError, match="order must list 'R'"):
        N.infer(COMMUTE, "S", {"L": 1}, order=["J"])


def test_traced_and_batched_answers_match_eager_ones(monkeypatch, compilations):
    net = random_network(3, 5, zeros=0.3)
    evidence = cases_for(net, 0, 7)

    def answers(net, evidence):
        return N.marginals(net, evidence), N.most_probable_explanation(net, evidence).log_prob

    whole = answers(net, evidence)
    monkeypatch.setattr(engine, "_HOST_BATCH", 100)
    monkeypatch.setattr(engine, "_DEVICE_BATCH", 100)
    compiled = jax.jit(answers)
    for found in answers(net, evidence), compiled(net, evidence):
        chex.assert_trees_all_close(found, whole, rtol=1e-7, atol=1e-13)
    compilations.clear()
    compiled(random_network(3, 5), cases_for(net, 1, 7))
    assert not compilations


def test_derivatives_hold_at_exact_zeros_in_both_arithmetics(float32):
    """The second case is so unlikely that plain float32 would lose it."""
    cpt = {"A": [1.0, 0.0], "B": [[0.25, 0.75], [0.5, 0.5]], "C": [[1, 1e-30], [1, 3e-30]]}
    net = adm.BayesNet({"B": "A", "C": "B", "D": "A"}, cpt | {"D": cpt["C"]})

    def ours(net, seen):
        return N.infer(net, "B", {"C": seen, "D": seen}).probs[1]

    def brute(net, seen):
        table = joint_table(net, {"C": seen, "D": seen}, jnp)
        return table[:, 1].sum() / table.sum()

    differentiated = jax.jit(jax.value_and_grad(ours))
    for seen in 0, 1:
        found = differentiated(net, seen)
        with jax.enable_x64():
            wide = jax.tree.map(lambda table: np.asarray(table, float), net)
            expected = jax.jit(jax.value_and_grad(brute), static_argnums=1)(wide, seen)
        expected = jax.tree.map(np.asarray, expected)
        assert abs(expected[1].cpt["A"][1]) > 0.1
        assert_allclose(found[0], expected[0], rtol=1e-5)
        for name in "AB":
            assert_allclose(found[1].cpt[name], expected[1].cpt[name], rtol=1e-4, atol=1e-6)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


def tug_of_war(length, odds):
    """Copies of one coin, whose first readings all say tails and whose last all say heads."""
    reading = np.array([[odds, 1], [1, odds]]) / (1 + odds)
    parents = {f"x{i}": f"x{i - 1}" for i in range(1, length)}
    cpt = {"x0": [0.3, 0.7]} | dict.fromkeys(parents, np.eye(2))
    parents |= {f"y{i}": f"x{i}" for i in range(length)}
    cpt |= {f"y{i}": reading for i in range(length)}
    evidence = {f"y{i}": int(i >= length // 2) for i in range(length)}
    return adm.BayesNet(parents, cpt), evidence, length / 2 * math.log(odds / (1 + odds) ** 2)


def test_a_thousand_variables_do_not_underflow(precision):
    net, evidence, log_evidence = tug_of_war(500, 99)
    answer, each = N.infer(net, "x499", evidence), N.marginals(net, evidence)
    assert answer.probs.dtype == precision
    assert_allclose([answer.probs, each.probs["x250"]], [[0.3, 0.7]] * 2, rtol=1e-5)
    assert_allclose(answer.log_evidence, log_evidence, rtol=1e-6)
    assert N.most_probable_explanation(net, evidence).assignment["x0"] == 1


@pytest.mark.thorough
def test_a_thousand_variables_do_not_underflow_under_jit(float32):
    net, evidence, log_evidence = tug_of_war(500, 99)
    answer = jax.jit(lambda net: N.infer(net, "x499", evidence))(net)
    assert_allclose(answer.probs, [0.3, 0.7], rtol=1e-4)
    assert_allclose(answer.log_evidence, log_evidence, rtol=1e-5)


@pytest.mark.thorough
def test_a_thousand_variables_have_their_derivative(float32):
    net, evidence, _ = tug_of_war(500, 99)
    slopes = jax.grad(lambda net: N.infer(net, "x499", evidence).probs[1])(net)
    assert_allclose(slopes.cpt["x0"], [-0.7, 0.3], rtol=1e-3)
    assert_allclose(slopes.cpt["y0"], [[-0.21 / 0.99, 0], [0.21 / 0.01, 0]], rtol=1e-3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 9))]
)
def test_a_plan_that_runs_as_a_loop_matches_the_joint_table(seed, monkeypatch):
    monkeypatch.setattr(engine, "is_repetitive", lambda plan: True)
    net = random_network(seed, zeros=0.3)
    evidence, query = cases_for(net, seed, 2), ["v4", "v1"]

    def ours(net):
        return N.infer(net, query, evidence).probs[1]

    def brute(net):
        table = joint_table(net, {name: column[1] for name, column in evidence.items()}, jnp)
        return summed_onto(net, table, query, jnp) / table.sum()

    # Rows of the direction sum to 0, so a table that the query leaves out changes nothing.
    direction = jax.tree.map(
        lambda t: np.asarray(t) ** 2 - np.mean(np.asarray(t) ** 2, -1, keepdims=True), net
    )
    found, expected = (
        jax.jit(functools.partial(jax.jvp, f))([net], [direction]) for f in (ours, brute)
    )
    assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("seed", thorough_but(range(10, 15), [10]))
def test_wide_arithmetic_in_one_loop_matches_the_joint_table(seed, monkeypatch):
    monkeypatch.setattr(engine, "_floor", lambda dtype: 1.0)
    monkeypatch.setattr(engine, "_DEVICE_BATCH", 2**24 if seed % 2 == 0 else 1)
    monkeypatch.setattr(engine, "run", None)
    net = random_network(seed, zeros=0.3)
    evidence = cases_for(net, seed, 2)

    def ours(net):
        return N.marginals(net, evidence).probs["v5"][1, 0]

    def brute(net):
        table = joint_table(net, {name: column[1] for name, column in evidence.items()}, jnp)
        return summed_onto(net, table, ["v5"], jnp)[0] / table.sum()

    found, expected = (jax.jit(jax.value_and_grad(f))(net) for f in (ours, brute))
    chex.assert_trees_all_close(found, expected, rtol=1e-7, atol=1e-12)


def test_impossible_evidence_is_reported():
    for method in (
        lambda *given: N.infer(COPY, "C", *given),
        lambda *given: N.marginals(COPY, *given),
    ):
        with pytest.raises(RuntimeError, match="in row 1 is impossible: A=0, B=1 has"):
            method({"A": 0, "B": [0, 1]})
    with pytest.raises(RuntimeError, match="impossible"):
        N.most_probable_explanation(COPY, {"A": 0, "B": 1})
    quiet = N.infer(COPY, "C", {"A": 0, "B": 1}, throw=False)
    assert (quiet.log_evidence, quiet.probs.tolist()) == (-np.inf, [0, 0])


def test_faults_are_reported_when_only_a_batch_of_derivatives_is_used():
    @jax.jit
    @jax.vmap
    @jax.grad
    def slope(p, b):
        net = adm.replace(COPY, cpt=COPY.cpt | {"A": jnp.stack([1 - p, p])})
        return N.infer(net, "C", {"A": 0, "B": b}).log_evidence

    assert_allclose(slope(np.array([0.5, 0.75]), np.array([0, -1])), [-2, -4])
    for p, b, message in (0.5, 1, "impossible"), (0.5, 2, "no index 2"), (2.0, 0, "table of 'A'"):
        with pytest.raises(RuntimeError, match=message):
            jax.block_until_ready(slope(np.array([0.5, p]), np.array([0, b])))
        jax.block_until_ready(slope(np.array([0.5, 0.5]), np.array([0, 0])))


def test_tables_edited_past_the_constructor_are_checked():
    broken = eqx.tree_at(lambda net: net.cpt["L"], COMMUTE, np.full((2, 2), 0.6))
    with pytest.raises(RuntimeError, match=r"'L' at J='no' sum to 1\.2"):
        N.infer(broken, "L")
    assert len(adm.check(broken).errors) == 1
    assert adm.check(COMMUTE).ok


def lattice(side):
    cells = list(itertools.product(range(side), repeat=2))
    parents = {
        f"{i},{j}": [f"{i - 1},{j}"] * (i > 0) + [f"{i},{j - 1}"] * (j > 0) for i, j in cells
    }
    return adm.BayesNet(parents, {v: np.full([2] * (len(p) + 1), 0.5) for v, p in parents.items()})


def test_a_query_that_cannot_fit_is_refused():
    net = lattice(30)
    with pytest.raises(ValueError, match=r"[\d,]{11,} entries.*likelihood_weighting"):
        N.infer(net, "29,29")
    with pytest.raises(ValueError, match=r"8\.45e\+270 entries"):
        N.joint(net)
    with pytest.raises(ValueError, match="The answer has 1,048,576,000 entries"):
        N.infer(net, net.variables[:20], {"0,0": np.zeros(1000, int)})
    assert_allclose(N.infer(net, "3,3").probs, 0.5)


def test_traced_evidence_must_be_complete_where_gaps_would_not_fit(monkeypatch):
    net = lattice(3)
    monkeypatch.setattr(plan, "MOST_ENTRIES", 4)
    compiled = jax.jit(lambda records: N.log_likelihood(net, records))
    assert_allclose(compiled(np.zeros((1, 9), int)), 9 * np.log(0.5))
    with pytest.raises(RuntimeError, match="With gaps"):
        jax.block_until_ready(compiled(np.full((1, 9), -1)))


def test_a_constant_network_keeps_its_guard_against_underflow(float32):
    net, evidence, log_evidence = tug_of_war(2, 1e30)
    found = jax.jit(lambda evidence: N.infer(net, "x0", evidence))(evidence)
    assert_allclose([found.probs[1], found.log_evidence], [0.7, log_evidence], rtol=1e-5)


def test_a_derivative_outside_jit_is_guarded_only_if_it_must_be(float32, monkeypatch):
    guarded, compiled = [], engine._compiled

    def spy(function, plan, *rest):
        guarded.append(plan.may_underflow)
        return compiled(function, plan, *rest)

    monkeypatch.setattr(engine, "_compiled", spy)
    for chance in 0.1, 1e-35:
        net = adm.BayesNet({}, {"x": [chance, 1 - chance]})
        slope = jax.grad(N.log_likelihood)(net, {"x": 0}).cpt["x"]
        assert_allclose(slope, [1 / chance, 0], rtol=1e-5)
    assert guarded == [False, True]


def test_labels_that_look_like_integers():
    def read(labels, value):
        net = adm.BayesNet({}, {"x": [0.2, 0.3, 0.5]}, {"x": labels})
        return np.argmax(N.infer(net, "x", {"x": value}).probs, -1).tolist()

    assert [read(["2", "1", "0"], value) for value in ("0", 1, jnp.array(0))] == [2, 1, 0]
    assert [read([1, 2, 3], value) for value in (1, 3, jnp.array(1), [1, 2])] == [0, 2, 1, [0, 1]]
    for value in [1, 3], [0, 2], np.array([0, 2]):
        assert read(["1", "2", "3"], value) == [0, 2]
    for labels, value in [
        (["1", "2", "3"], 1),
        (["1", "2", "3"], [2, np.int64(1)]),
        (["01", "02", "03"], np.array([1.0, np.nan])),
        ([1, 2, 3], np.array([1, 2])),
        ([-1, 1, 5], np.array([-1, 1])),
    ]:
        with pytest.raises(ValueError, match="could be the label"):
            read(labels, value)
    with pytest.raises(ValueError, match="1 is a label but 0 is not"):
        read([1, 2, 3], [0, 1])
    digits = adm.BayesNet({}, {"x": [0.5, 0.5]}, {"x": ["1", "2"]})
    with pytest.raises(RuntimeError, match="could be the label"):
        jax.jit(lambda value: N.infer(digits, "x", {"x": value}).probs)(1).block_until_ready()
    assert read(["1", "2", "3"], pd.Series([1.0, 2, None])) == [0, 1, 2]
    assert read(["TRUE", "FALSE", "?"], pd.Series([True, False])) == [0, 1]
    assert read(["yes", "no", "?"], True) == 0
    assert jax.jit(
        lambda value: (
            N.infer(adm.BayesNet({}, {"x": [0.5, 0.5]}, {"x": [1, 2]}), "x", {"x": value}).probs
        )
    )(1).tolist() == [1, 0]
    with pytest.raises(ValueError, match="no value 0"):
        read(["1", "2", "3"], pd.Series([0]))


@pytest.mark.parametrize(
    "labels", [["01", "02", "03"], ["1.0", "2.50", "3e0"], ["1", "2", "0"], ["TRUE", "FALSE"]]
)
def test_labels_survive_a_trip_through_a_csv_file(labels):
    net = adm.BayesNet({}, {"x": np.full(len(labels), 1 / len(labels))}, {"x": labels})
    frame = pd.read_csv(io.StringIO("\n".join(["x", *labels])))
    assert_array_equal(N.infer(net, "x", frame).probs, np.eye(len(labels)))
    assert_array_equal(N.infer(net, "x", frame.iloc[1]).probs, np.eye(len(labels))[1])
    with pytest.raises(ValueError, match="'x' has no value 4"):
        N.infer(net, "x", pd.DataFrame({"x": [4]}))


def test_a_label_that_pandas_reads_as_missing_is_not_taken_for_a_gap():
    net = adm.BayesNet({}, {"x": [0.25, 0.75]}, {"x": ["None", "Mild"]})
    text = "x,id\nNone,1\nMild,2\n,3\n"
    with pytest.raises(ValueError, match=r"'x' could be its label 'None'.*keep_default_na"):
        N.log_likelihood(net, pd.read_csv(io.StringIO(text)))
    for frame in (
        pd.read_csv(io.StringIO(text), keep_default_na=False),
        pd.DataFrame({"x": ["None", "Mild", None]}),
    ):
        assert_allclose(N.log_likelihood(net, frame), np.log(0.25 * 0.75))


def test_masked_entries_are_gaps():
    expected = N.infer(COMMUTE, "S", {"L": [1, None]}).probs
    for values in np.array([1, 0], np.uint8), ["yes", "no"]:
        masked = np.ma.array(values, mask=[0, 1])
        assert_array_equal(N.infer(COMMUTE, "S", {"L": masked}).probs, expected)
    matrix = np.ma.array(np.ones((2, 5), int), mask=[[1, 1, 1, 0, 1], [1] * 5])
    assert_array_equal(N.infer(COMMUTE, "S", matrix).probs, expected)


def test_a_data_frame_with_gaps_is_many_cases():
    frame = pd.DataFrame({"L": ["yes", None, "yes"], "A": pd.Categorical(["yes", None, None])})
    expected = N.infer(COMMUTE, "S", {"L": np.array([1, -1, 1]), "A": np.array([1, np.nan, -1])})
    assert_array_equal(N.infer(COMMUTE, "S", frame).probs, expected.probs)
    assert N.infer(COMMUTE, "S", frame[:0]).probs.shape == (0, 2)


@pytest.mark.parametrize(
    ("query", "evidence", "message"),
    [
        ("s", {}, "no variable 's'. Did you mean 'S'"),
        (["S", "S"], {}, "'S' appears twice"),
        ("S", {"X": 1}, "no variable 'X'"),
        ("S", {"L": "Yes"}, "'L' has no value 'Yes'. Did you mean 'yes'"),
        ("S", {"L": 2}, "'L' has no value 2"),
        ("S", {"L": -1}, "Pass None"),
        ("S", {"L": 0.5}, "'L' has no value 0.5"),
        ("S", {"L": np.array([0, 2])}, "no index 2 in row 1"),
        ("S", {"L": [0, 1], "A": [0, 1, 1]}, "one shape"),
        ("S", np.zeros((3, 4), int), "each of the 5 variables"),
    ],
)
def test_bad_queries(query, evidence, message):
    with pytest.raises(ValueError, match=message):
        N.infer(COMMUTE, query, evidence)


def test_belief_propagation_is_exact_on_a_polytree():
    for evidence in {"L": 1, "A": 1}, {"J": 0}, {}:
        beliefs = N.belief_propagation(COMMUTE, evidence)
        assert beliefs.exact
        chex.assert_trees_all_close(beliefs.probs, N.marginals(COMMUTE, evidence).probs, rtol=1e-7)
    certain = adm.problems.commute_network(p_alert=(0, 1))
    with pytest.raises(RuntimeError, match="impossible"):
        N.belief_propagation(certain, {"S": 0, "A": 1})


def test_belief_propagation_around_a_loop():
    rng = np.random.default_rng(0)
    parents = {"a": "", "b": "a", "c": "a", "d": "bc"}
    cpt = {v: rng.dirichlet([9] * 3, [3] * len(each)) for v, each in parents.items()}
    net = adm.BayesNet({v: list(each) for v, each in parents.items()}, cpt)
    plain, damped = (N.belief_propagation(net, {"d": 0}, damping=share) for share in (0, 0.5))
    assert not plain.exact
    assert_allclose(plain.probs["a"], damped.probs["a"], atol=1e-7)
    assert_allclose(plain.probs["a"], N.infer(net, "a", {"d": 0}).probs, atol=3e-3)
    with pytest.raises(RuntimeError, match="did not settle"):
        N.belief_propagation(net, {"d": 0}, max_iterations=1)


@pytest.mark.parametrize(
    "sampler", [N.rejection_sampling, N.likelihood_weighting, N.gibbs_sampling]
)
def test_samplers_agree_with_the_exact_answer(sampler, key):
    net, query = random_network(5), ["v2", "v0"]
    exact = N.infer(net, query, {"v6": 1, "v3": 0})
    found = sampler(net, query, {"v6": 1, "v3": 0}, key=key, samples=50_000)
    assert (abs(found.probs - exact.probs) < 4.5 * found.standard_error).all()
    assert found.standard_error.max() < 0.01
    assert 2000 < found.effective_samples < 10**5
    assert found.log_evidence is None or abs(found.log_evidence - exact.log_evidence) < 0.06

    zeros = np.zeros(net.cpt["v6"].shape)
    zeros[..., 0] = 1
    never = adm.replace(net, cpt=net.cpt | {"v6": zeros})
    with pytest.raises(RuntimeError, match="No sample agrees"):
        sampler(never, query, {"v6": 1, "v3": 0}, key=key, samples=50_000)


def test_trapped_chains_show_in_the_standard_error(key, float32):
    found = N.gibbs_sampling(COPY, "A", {"C": 1}, key=key, thinning=2)
    assert 0.05 < found.standard_error[1] > abs(found.probs[1] - 0.8 / 1.1) / 4
    assert found.effective_samples < 25


def test_one_sample_does_not_claim_to_be_exact(key):
    found = N.likelihood_weighting(COMMUTE, "S", {"L": 1}, key=key, samples=1)
    assert (found.probs.max(), found.effective_samples, found.standard_error[0]) == (1, 1, 0.5)


def test_direct_sampling_draws_from_the_joint(key):
    net = random_network(6, 4, zeros=0.3)
    columns, expected = N.direct_sampling(net, key=key, samples=10**5), joint_table(net)
    found = np.zeros(expected.shape)
    np.add.at(found, tuple(np.asarray(columns[name]) for name in net.variables), 1e-5)
    assert (abs(found - expected) <= 4.5 * np.sqrt(expected * 1e-5)).all()


def test_estimates_refuse_a_derivative(key):
    with pytest.raises(TypeError, match="no derivative"):
        jax.jit(jax.grad(lambda net: N.likelihood_weighting(net, "S", key=key).probs[0]))(COMMUTE)


def test_a_cached_listing_serves_both_precisions():
    """JAX may keep a 64-bit NumPy index in the precision under which it first traced it."""
    traced = []
    for wide in True, False:
        with jax.enable_x64(wide):
            network = adm.problems.commute_network()
            storm = jax.jit(lambda it: adm.networks.infer(it, ["S"], {"L": 1, "A": 1}).probs)
            traced.append(storm.trace(network).out_info.dtype)
    assert traced == [np.float64, np.float32]

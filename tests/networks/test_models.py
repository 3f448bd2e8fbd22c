"""The model types, decisions and Gaussians."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import admjax as adm
from admjax import networks as N
from admjax.models import Factor, Gaussian
from tests.networks.examples import COMMUTE, joint_table, random_network, summed_onto

DECISION, TIMES = adm.problems.commute_decision(), adm.problems.commute_times()
COIN, SQUARE = [0.5, 0.5], [[0.5, 0.5]] * 2


def test_every_public_name_is_documented():
    assert all(getattr(N, name).__doc__ for name in N.__all__)


def test_a_network_is_rebuilt_from_its_parts():
    again = adm.BayesNet(parents=COMMUTE.parents, cpt=jax.tree.map(lambda x: x, COMMUTE.cpt))
    assert again.variables == tuple("SRJLA")
    assert (again.cpt["J"][1, 0, 1], again.labels["S"]) == (0.7, range(2))
    assert adm.replace(again, labels=COMMUTE.labels) == COMMUTE
    assert adm.replace(DECISION) == DECISION
    assert (DECISION.variables, DECISION.n_parameters) == (tuple("SRJDLA"), 14)


@pytest.mark.parametrize(
    ("parents", "cpt", "labels", "message"),
    [
        ({"a": "b", "b": "a"}, {"a": SQUARE, "b": SQUARE}, None, "cycle: a -> b -> a"),
        ({"a": "a"}, {"a": SQUARE}, None, "cycle: a -> a"),
        ({"a": "c"}, {"a": SQUARE}, None, "no variable 'c' among the parents of 'a'"),
        ({"a": [], "b": []}, {"a": COIN}, None, "no table for 'b'"),
        ({"b": "a"}, {"a": COIN, "b": COIN}, None, "'b' must have an axis for each of 'a', 'b'"),
        ({"b": "a"}, {"a": COIN, "b": [COIN] * 3}, None, r"'b' must have shape \(2, 2\)"),
        ({"b": "a"}, {"a": COIN, "b": [COIN, [0.5, 0.4]]}, None, "'b' at a=1 sum to 0.9"),
        ({}, {"a": [1.5, -0.5]}, {"a": ["x", "y"]}, "-0.5 at a='y'"),
        ({}, {"a": [np.nan, 1]}, None, "nan at a=0"),
        ({}, {"a": COIN}, {"a": ["x"]}, "'a' has 1 labels"),
        ({}, {"a": COIN}, {"a": ["x", "x"]}, "'x' twice"),
        ({}, {"a": COIN}, {"b": ["x", "y"]}, "no variable 'b'"),
    ],
)
def test_bad_networks(parents, cpt, labels, message):
    with pytest.raises(ValueError, match=message):
        adm.BayesNet(parents, cpt, labels)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: adm.problems.commute_network(p_jam=((0, 2), (0, 0))), "p_jam must be in"),
        (lambda: adm.problems.commute_times(rho=1), "rho"),
        (lambda: adm.replace(DECISION, utility={"L": [1, 2, 3]}), r"'L' must have shape \(2,\)"),
        (lambda: adm.replace(DECISION, utility={"L": [0, np.inf]}), "not finite at L='yes'"),
        (lambda: adm.replace(DECISION, decision="L"), "'L' has parents"),
        (lambda: N.best_decision(DECISION, {"L": 1}), "'L' depends on the decision"),
        (lambda: N.value_of_information(DECISION, "L"), "'L' depends on the decision"),
        (lambda: N.infer(DECISION, "L"), "decision 'D', so set it"),
        (lambda: Gaussian([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: Gaussian([0] * 3, [[1e8, 0, 0], [0, 1, 0.9], [0, -0.9, 1]]), "symmetric"),
        (lambda: TIMES.log_prob({"morning": 1, "Evening": 2}), "no column 'evening'"),
        (lambda: N.infer(TIMES, [], {"morning": [1, 2], "evening": [1]}), "one shape"),
        (lambda: N.fit_gaussian({"a": [1, 2], "b": ["x", "y"]}), "'b' must hold real numbers"),
        (lambda: N.expected_utility(COIN, [0, 1], lambda x: x[:, None]), "for each outcome"),
        (lambda: N.fit_gaussian([3, 3]), "no spread"),
        (lambda: N.kernel_density([1, np.nan], 0, bandwidth=1), "row 1"),
        (lambda: N.expected_utility([0.5, 0.4], [0, 1]), "sum to 1"),
        (lambda: Factor("a", COIN) * Factor("a", [1, 1, 1]), "'a' has the values"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "build",
    [
        lambda: adm.replace(COMMUTE, parents=COMMUTE.parents | {"J": {"S", "R"}}),
        lambda: adm.replace(COMMUTE, labels={"S": {"no", "yes"}}),
        lambda: Factor({"a", "b"}, SQUARE),
        lambda: N.infer(COMMUTE, {"S", "R"}),
        lambda: N.infer(TIMES, {"morning", "evening"}),
    ],
)
def test_a_set_cannot_order_axes(build):
    with pytest.raises(TypeError, match="not the set"):
        build()


def test_evidence_in_place_of_the_query_is_refused():
    with pytest.raises(TypeError, match="not the mapping"):
        N.infer(COMMUTE, {"L": 1})


def test_factors_give_the_joint_and_the_posterior():
    product = Factor([], 1.0)
    for name, table in COMMUTE.cpt.items():
        family = [*COMMUTE.parents[name], name]
        product *= Factor(family, table, {name: COMMUTE.labels[name]})
    assert_allclose(product.table, joint_table(COMMUTE))
    seen = product.condition({"L": "yes", "A": 1, "other": 0}).marginalize("J")
    assert seen.variables == ("S", "R")
    assert_allclose(np.sum(np.asarray(seen.table)), 0.038905)
    assert_allclose(seen.normalize().table, N.infer(COMMUTE, ["S", "R"], {"L": 1, "A": 1}).probs)


def test_a_decision_that_is_set_adds_no_probability():
    answer = N.infer(DECISION, "L", {"D": "leave early", "J": 1})
    assert_allclose([answer.probs[1], np.exp(answer.log_evidence)], [0.1, 0.254])


def test_joint_decisions_and_several_utilities_against_the_joint_table():
    rng, net = np.random.default_rng(0), random_network(1, 4)
    size = {name: len(labels) for name, labels in net.labels.items()} | {"d": 2, "e": 3, "y": 2}
    cpt = net.cpt | {"y": rng.dirichlet([1, 1], (size["v2"], 2, 3))}
    scopes = ("y", "v1"), ("e", "v3", "d"), ("v0",)
    utility = {scope: rng.normal(size=[size[name] for name in scope]) for scope in scopes}
    parents = net.parents | {"y": ["v2", "d", "e"]}
    network = adm.DecisionNetwork(parents, cpt, size, decision=["e", "d"], utility=utility)
    table, axis = joint_table(network, {"v0": 1}), network.variables.index
    kept = list(map(axis, ["v3", "e", "d"]))
    weighted = sum(
        np.einsum(table, range(table.ndim), term, list(map(axis, scope)), kept)
        for scope, term in utility.items()
    ) / summed_onto(network, table, ["e", "d"])
    best, expected = N.best_decision(network, {"v0": 1}), weighted.sum(0)
    assert_allclose(best.expected_utilities, expected)
    assert expected[tuple(best.decision.tolist())] == expected.max() == pytest.approx(best.value)
    worth = N.value_of_information(network, "v3", {"v0": 1})
    assert_allclose(worth, weighted.max((1, 2)).sum() - expected.max())
    assert worth > 0


def test_information_has_no_value_after_impossible_evidence():
    network, seen = adm.problems.commute_decision(p_alert=(0, 1)), {"S": 0, "A": [0, 1]}
    with pytest.raises(RuntimeError, match="in row 1 is impossible"):
        N.value_of_information(network, "J", seen)
    # With no storm a jam has probability 0.2, and leaving early then saves 2.
    assert_allclose(N.value_of_information(network, "J", seen, throw=False), [0.4, np.nan])


def test_ties_go_to_the_first_decision():
    for second, decision in (0.1 + 0.2, 0), (0.3 + 1e-12, 0), (0.3 + 1e-10, 1):
        tied = adm.replace(DECISION, utility={"D": [0.3, second, 0.3]})
        assert N.best_decision(tied).decision == decision


def test_the_value_of_a_decision_has_its_derivative_at_a_zero(float32):
    def value(p_late):
        return N.best_decision(adm.problems.commute_decision(p_late), {"A": 1}).value

    slope = jax.jit(jax.grad(value))(np.array([[0.05, 0, 0], [0.5, 0.1, 0]]))
    assert_allclose(slope, np.outer(N.infer(COMMUTE, "J", {"A": 1}).probs, [0, -10, 0]), rtol=1e-5)


def test_certainty_equivalent_and_its_derivatives():
    def ours(p, risk):
        return N.certainty_equivalent([1 - p, p], [-20, 100], lambda x: -jnp.exp(-risk * x))

    def closed(p, risk):
        return -jnp.log((1 - p) * jnp.exp(20 * risk) + p * jnp.exp(-100 * risk)) / risk

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(0.3, 0.02) for f in (ours, closed))
    chex.assert_trees_all_close(found, expected, rtol=1e-7)
    assert N.certainty_equivalent([0.5, 0.5], [0, 4], lambda x: -x) == pytest.approx(2)
    assert N.expected_utility([0.25, 0.75], [4, 16], np.sqrt) == 3.5


def test_a_certainty_equivalent_needs_a_monotonic_utility():
    for utility in np.square, lambda x: 1 - np.exp(-x - 100):
        with pytest.raises(RuntimeError, match="must rise or fall"):
            N.certainty_equivalent([0.25, 0.25, 0.5], [-1, 0, 2], utility)
    assert_allclose(N.certainty_equivalent([0.333] * 3, [1000, 1001, 1002], np.positive), 1001)


def test_continuous_points_are_read_by_name():
    swapped = pd.DataFrame({"evening": [45.0], "morning": [50.0]})
    assert_allclose(TIMES.log_prob(swapped), [-8.059748], atol=1e-6)
    density = N.kernel_density({"morning": [50], "evening": [45]}, swapped, bandwidth=1)
    assert_allclose(density, [1 / (2 * np.pi)])
    with pytest.raises(RuntimeError, match="'morning' is missing"):
        N.infer(TIMES, "evening", {"morning": [50, np.nan]})
    with pytest.raises(RuntimeError, match="finite"):
        TIMES.log_prob([np.inf, 45])


def test_a_kernel_density_far_from_the_origin(float32):
    assert_allclose(N.kernel_density([1e9, 1e9 + 2], 1e9 + 1, bandwidth=1), stats.norm.pdf(1), 1e-6)


def test_gaussians_against_scipy(key):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(50, 4)) @ rng.normal(size=(4, 4)), columns=list("abcd"))
    model, points = N.fit_gaussian(frame), rng.normal(size=(3, 4))
    assert_allclose(model.cov, frame.cov(ddof=0))
    truth = stats.multivariate_normal(model.mean, model.cov)
    assert_allclose(model.log_prob(points), truth.logpdf(points))

    def log_density(model, points):
        return N.infer(model, ["c", "a"], {"d": points[:, 3], "b": points[:, 1]})

    for found in log_density(model, points), jax.jit(log_density)(model, points):
        for point, mean, log_evidence in zip(points, found.mean, found.log_evidence, strict=True):
            rest = stats.multivariate_normal(mean, found.cov).logpdf(point[[2, 0]])
            assert_allclose(rest + log_evidence, truth.logpdf(point))
    refitted = N.fit_gaussian(model.sample(key, 10**5))
    assert_allclose(refitted.cov, model.cov, atol=0.02 * model.cov.max())

    bumps = [stats.multivariate_normal(row, 0.25).pdf(points) for row in frame.to_numpy()]
    assert_allclose(N.kernel_density(frame, points, bandwidth=0.5), np.mean(bumps, 0))

"""Rare events, slow convergence and numbers of mixed size, in float32 with the default options."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import admjax as adm
from admjax import networks as N
from tests.networks.examples import draw_records, joint_table, random_network, summed_onto

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")


def screening(rate, false_alarm, slip=0.0):
    """A rare fault, a copy of it, and an alarm on the copy."""
    copy, alarm = [[1 - slip, slip], [slip, 1 - slip]], [[1 - false_alarm, false_alarm], [0.1, 0.9]]
    tables = {"fault": [1 - rate, rate], "copy": copy, "alarm": alarm}
    return adm.BayesNet({"copy": ["fault"], "alarm": ["copy"]}, tables)


@pytest.mark.parametrize("sampler", [N.likelihood_weighting, N.gibbs_sampling])
def test_a_standard_error_covers_what_was_never_drawn(sampler, key):
    for at, (rate, false_alarm, slip) in enumerate(
        (r, f, s) for r in (1e-9, 1e-5, 1e-3, 0.02) for f in (1e-9, 1e-5, 0.1) for s in (0, 1e-7)
    ):
        net = screening(rate, false_alarm, slip)
        exact = summed_onto(net, joint_table(net, {"alarm": 1}), ["fault"])
        found = sampler(net, "fault", {"alarm": 1}, key=jax.random.fold_in(key, at))
        assert (abs(np.asarray(found.probs) - exact / exact.sum()) < 4 * found.standard_error).all()
        # Where nothing can hide, it stays small.
        if false_alarm == 0.1 and sampler is N.likelihood_weighting:
            assert found.standard_error[0] < 0.02


@thorough
def test_agreeing_signs_leave_the_standard_error_small(key):
    signs = {f"sign {i}": [[0.6, 0.4], [0.4, 0.6]] for i in range(300)}
    net = adm.BayesNet({name: ["x"] for name in signs}, {"x": [0.5, 0.5]} | signs)
    seen = {name: i % 2 for i, name in enumerate(signs)}
    assert_allclose(N.likelihood_weighting(net, "x", seen, key=key).standard_error, 0.005, rtol=0.1)
    assert_allclose(N.belief_propagation(net, seen).probs["x"], 0.5, atol=2e-5)


@thorough
def test_propagation_waits_for_tiny_messages():
    """Sharp signs at the two ends of a chain conflict. A loop beside it changes nothing."""
    link, tables = (
        [[1, 1e-30], [1e-30, 1]],
        {"a": [0.5, 0.5], "b": [[0.5, 0.5]] * 2, "c": np.full((2, 2, 2), 0.5)},
    )
    parents, seen = {"b": ["a"], "c": ["a", "b"]}, {}
    for i in range(12):
        parents[f"x{i}"], tables[f"x{i}"] = ([f"x{i - 1}"], link) if i else ([], [0.5, 0.5])
    for i, odds in {0: [1, 1e-7], 3: [1, 1e-7], 8: [1e-7, 1], 11: [1e-8, 1]}.items():
        parents[f"y{i}"], tables[f"y{i}"] = [f"x{i}"], [[1 - p, p] for p in odds]
        seen[f"y{i}"] = 1
    beliefs = N.belief_propagation(adm.BayesNet(parents, tables), seen).probs
    assert_allclose([beliefs[f"x{i}"][1] for i in range(12)], 10 / 11, rtol=1e-4)


@pytest.mark.parametrize("gaps", [10**3, 10**4, 10**6])
def test_expectation_maximization_finishes_a_slow_climb(gaps):
    rare = np.repeat([0, 1, -1], [90, 10, gaps])
    often = np.arange(len(rare)) % 10 // 7
    fit = N.expectation_maximization({"rare": [], "often": []}, {"rare": rare, "often": often})
    assert_allclose(fit.network.cpt["rare"], [0.9, 0.1], atol=1e-3)
    assert np.diff(fit.history).min() >= 0


def test_expectation_maximization_leaves_a_faint_start():
    start = adm.BayesNet({"y": ["x"]}, {"x": [1, 1e-15], "y": [[0.5, 0.5], [0.2, 0.8]]})
    data = {"x": np.full(100, -1), "y": np.repeat([0, 1], [30, 70])}
    # The priors hold the sensor still, so only the mixture can explain the data.
    prior = {"x": 0, "y": 1e9 * np.asarray(start.cpt["y"])}
    fit = N.expectation_maximization(start, data, pseudocount=prior)
    assert_allclose(fit.network.cpt["x"][1], 2 / 3, atol=0.01)


@thorough
@pytest.mark.parametrize("seed", range(1, 5))
def test_expectation_maximization_ends_at_a_summit(seed):
    net = random_network(seed, count=5)
    records = draw_records(net, 2000, seed, gaps=0.7)
    fit = N.expectation_maximization(net, records)
    again = N.expectation_maximization(fit.network, records, tol=0, max_iterations=300, throw=False)
    assert again.log_likelihood - fit.log_likelihood < 0.02


@thorough
def test_millions_of_traced_records_add_up():
    net, column = adm.BayesNet({}, {"x": [0.3, 0.7]}), (np.arange(3 * 10**6) % 5).clip(0, 2) - 1

    @jax.jit
    def learn(column):
        fit = N.expectation_maximization(net, {"x": column})
        return (
            fit.network.cpt["x"],
            N.log_likelihood(net, {"x": column}),
            N.fit_gaussian(column + 0.1),
        )

    table, fit, gaussian = learn(column)
    assert_allclose(table, [0.25, 0.75], rtol=1e-3)
    assert_allclose(fit, 6e5 * np.log(0.3) + 18e5 * np.log(0.7), rtol=1e-6)
    assert_allclose([gaussian.mean[0], gaussian.cov[0, 0]], [0.5, 0.64], rtol=1e-5)


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("scale", [1e-12, 1])
def test_a_huge_utility_hides_no_small_one(scale, traced):
    """One choice is ruinous, and so is one kind of weather whatever is chosen."""
    table = scale * np.array([[1, 0, -1e12], [0, 2, -1e12], [-1e12, -1e12, -1e12]])
    utility = {("d", "w"): table, "w": np.full(3, 1e11 * scale)}
    net = adm.DecisionNetwork({}, {"w": [0.5, 0.3, 0.2]}, {"d": 3}, decision="d", utility=utility)

    def answers(net):
        return N.best_decision(net).decision, N.value_of_information(net, "w")

    decision, worth = (jax.jit(answers) if traced else answers)(net)
    assert decision == 1
    assert_allclose(worth, 0.5 * scale, rtol=1e-5)


def test_lotteries_of_mixed_size():
    assert N.expected_utility([0.5, 0.5], [1e9 + 3, -1e9]) == 1.5
    amount = N.certainty_equivalent([1 - 1e-9, 1e-9], [1e-6, 1e12], np.log)
    assert_allclose(amount, 1e-6, rtol=1e-4)
    with pytest.raises(RuntimeError, match="flat to the precision"):
        N.certainty_equivalent([0.5, 0.5], [1500, 3000], lambda x: 1 - np.exp(-0.01 * x))


def test_float64_data_is_kept_or_refused():
    times = 1.7e9 + np.array([0.0, 4e8 + 1, 4e8 + 3])
    density = N.kernel_density(times, times[1] + 0.5, bandwidth=1)
    assert_allclose(density, stats.norm.pdf([0.5, 1.5]).sum() / 3, rtol=1e-5)
    assert_allclose(N.fit_gaussian(times).cov, times.var(), rtol=1e-6)
    with pytest.raises(ValueError, match="precision for the mean of 't'"):
        N.fit_gaussian({"t": times[1:]})
    with pytest.raises(ValueError, match="precision for the variance of 1 given"):
        adm.models.Gaussian([0, 0], [[1, 1 - 4e-8], [1 - 4e-8, 1]])


def test_a_product_of_factors_does_not_underflow_in_silence():
    small = adm.models.Factor(["x"], [1e-17, 1e-20])
    with pytest.raises(RuntimeError, match="underflows in float32"):
        small * small


@pytest.mark.parametrize("suffix", ["adm", "bif"])
def test_bins_and_dates_become_labels_that_can_be_saved(suffix, tmp_path):
    days = pd.to_datetime(["2020-01-01", "2020-01-02"] * 2)
    frame = pd.DataFrame({"size": pd.cut([1, 2, 3, 9], [0, 5, 10]), "day": days})
    adm.save(
        tmp_path / f"net.{suffix}", net := N.maximum_likelihood({"size": [], "day": []}, frame)
    )
    assert net.labels["size"] == ("(0, 5]", "(5, 10]")
    assert_allclose(adm.load(tmp_path / f"net.{suffix}").cpt["size"], [0.75, 0.25])
    assert_allclose(N.infer(net, "size", {"size": frame["size"][3]}).probs, [0, 1])
    gappy = frame.assign(size=frame["size"].where(np.arange(4) > 0))
    assert N.impute(gappy).equals(frame)

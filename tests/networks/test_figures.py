"""The reference figures of the four catalogue models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names

import admjax as adm
from admjax import networks as N
from tests.networks.examples import COMMUTE, joint_table, reference_data, summed_onto

LATE_ALERT = {"L": 1, "A": 1}
DATA, INCOMPLETE = reference_data(), reference_data(incomplete=True)
GRAPHS = COMMUTE.parents, COMMUTE.parents | {"A": (), "S": ("A",)}, dict.fromkeys("SRJLA", ())
BDEU = {"equivalent_sample_size": 1}
DECISION, COFFEE = adm.problems.commute_decision(), adm.problems.coffee_machine()
TIMES, MINUTES = adm.problems.commute_times(), [30, 34, 29, 52, 35]


def yes(name, evidence=None, net=COMMUTE):
    return N.infer(net, [name], evidence).probs[1]


def entries(net):
    return [net.cpt["S"][1], net.cpt["J"][1, 1, 1], net.cpt["A"][1, 1]]


def separated_count():
    count, table = 0, joint_table(COMMUTE)
    for pair in itertools.combinations("SRJLA", 2):
        rest = [name for name in "SRJLA" if name not in pair]
        for given in (each for k in range(4) for each in itertools.combinations(rest, k)):
            p = summed_onto(COMMUTE, table, [*pair, *given])
            independent = np.allclose(p * p.sum((0, 1)), p.sum(1)[:, None] * p.sum(0), 0, 1e-12)
            assert N.d_separated(COMMUTE, *pair, given) == independent
            count += independent
    return count


def sampler_std():
    samplers = [
        (N.rejection_sampling, {"samples": 20_000}),
        (N.likelihood_weighting, {"samples": 5000}),
        (N.gibbs_sampling, {"samples": 5000, "burn_in": 200, "chains": 1}),
    ]
    keys, spreads = jax.random.split(jax.random.key(0), 200), []
    for sampler, options in samplers:
        runs = jax.vmap(lambda key: sampler(COMMUTE, "S", LATE_ALERT, key=key, **options))(keys)  # noqa: B023
        estimates, errors = np.asarray(runs.probs)[:, 1], np.asarray(runs.standard_error)[:, 1]
        assert estimates.mean() == pytest.approx(0.935227, abs=0.002)
        expected = np.inf if "chains" in options else estimates.std()
        assert errors.mean() == pytest.approx(expected, rel=0.2)
        spreads.append(estimates.std())
    return spreads


def em():
    options = {"max_iterations": 60, "tol": 0, "throw": False}
    return N.expectation_maximization(COMMUTE.parents, INCOMPLETE, **options)


def family_scores():
    pairs = np.repeat([(0, 0), (0, 1), (1, 0), (1, 1)], [19, 1, 5, 5], 0)
    both, parent = N.bayesian_score({0: [], 1: [0]}, pairs), N.bayesian_score({0: []}, pairs[:, :1])
    alone = (N.bayesian_score({"x": []}, {"x": np.repeat([0, 1], m)}) for m in ([24, 6], [2, 1]))
    return [both - parent, *alone]


def k2(order):
    return N.k2_search(DATA, list(order), max_parents=2, **BDEU)


def hill_climb():
    found = N.local_search(DATA)
    assert found.parents == {"S": ("J",), "R": ("S", "J"), "J": ("L",), "L": (), "A": ("S",)}
    return found.score


def moments(posterior):
    return [posterior.mean[0], posterior.cov[0, 0]]


def diagnosis(observations):
    prior, *likelihoods = COFFEE.cpt.values()
    probs = N.naive_bayes(prior, likelihoods, observations).probs
    evidence = dict(zip("FNW", np.array(observations)[:, None], strict=True))
    np.testing.assert_allclose(N.infer(COFFEE, "C", evidence).probs[0], probs)
    return probs


def utilities(evidence=None):
    return N.best_decision(DECISION, evidence).expected_utilities


def worth(*variables):
    return [N.value_of_information(DECISION, name) for name in variables]


PATHS = ["SR", "SRJ", "SRL", "AL", "ALS", "ALJ", "ARJ"]
COMMUTE_FIGURES = {
    "chain_rule": lambda: N.joint(COMMUTE).table[1, 0, 1, 1, 1],
    "parameter_counts": lambda: [COMMUTE.n_parameters, N.joint(COMMUTE).table.size - 1],
    "marginals": lambda: [N.marginals(COMMUTE).probs[name][1] for name in "JL"],
    "explaining_away": lambda: [yes("S", {"J": 1}), yes("S", {"J": "yes", "R": "yes"})],
    "d_separation": lambda: [N.d_separated(COMMUTE, x, y, given) for x, y, *given in PATHS],
    "d_separated_count": separated_count,
    "storm_posterior": lambda: yes("S", LATE_ALERT),
    "evidence_probability": lambda: np.exp(N.infer(COMMUTE, [], LATE_ALERT).log_evidence),
    "joint_posterior": lambda: N.infer(COMMUTE, ["S", "R"], LATE_ALERT).probs,
    "posterior_gradient": lambda: jax.jit(
        jax.grad(lambda p: yes("S", LATE_ALERT, adm.problems.commute_network(p)))
    )(0.1),
    "sampler_std": sampler_std,
    "dataset_counts": lambda: np.ravel(
        N.counts(dict.fromkeys("SRJL", ()) | {"A": list("SRJL")}, DATA)["A"]
    ),
    "maximum_likelihood": lambda: entries(N.maximum_likelihood(COMMUTE.parents, DATA)),
    "posterior_mean": lambda: entries(N.dirichlet_posterior(COMMUTE, DATA).mean),
    "log_likelihood": lambda: N.log_likelihood(COMMUTE, DATA),
    "em_estimates": lambda: entries(em().network),
    "em_log_likelihood": lambda: np.asarray(em().history)[[0, 1, 2, 60]],
    "mode_imputation": lambda: entries(N.maximum_likelihood(COMMUTE, N.impute(INCOMPLETE)))[0],
    "family_scores": family_scores,
    "scores_uniform": lambda: [N.bayesian_score(graph, DATA) for graph in GRAPHS],
    "scores_bdeu": lambda: [N.bayesian_score(graph, DATA, **BDEU) for graph in GRAPHS],
    "dag_counts": lambda: [sum(1 for _ in N.all_graphs(range(n))) for n in range(1, 6)],
    "equivalence_classes": lambda: [
        len(set(map(N.equivalence_class, N.all_graphs(range(3))))),
        len(list(N.equivalence_class(COMMUTE).members())),
    ],
    "search_finds_class": lambda: [
        N.equivalence_class(found.parents) == N.equivalence_class(COMMUTE)
        for found in (N.exhaustive_search(DATA, **BDEU), k2("SRJLA"), k2("LJASR"))
    ],
    "k2_bad_order_score": lambda: k2("LJASR").score,
    "hill_climb_score": hill_climb,
}
DECISION_FIGURES = {
    "expected_utilities": utilities,
    "given_jam": lambda: utilities({"J": [0, 1]}),
    "given_alert": lambda: utilities({"A": 1}),
    "voi_jam_alert": lambda: worth("J", "A"),
    "voi_roadwork_storm": lambda: worth("R", "S"),
    "voi_alert_given_jam": lambda: N.value_of_information(DECISION, "A", {"J": 1}),
    "certainty_equivalent": lambda: N.certainty_equivalent(
        [0.5, 0.5], [0, 100], lambda x: 1 - jnp.exp(-0.01 * x)
    ),
}
COFFEE_FIGURES = {
    "posterior": lambda: diagnosis([1, 1, 0]),
    "posterior_all": lambda: diagnosis([1, 1, 1]),
    "posterior_slow_only": lambda: diagnosis([1, -1, -1]),
}
TIMES_FIGURES = {
    "evening_given_morning": lambda: moments(N.infer(TIMES, "evening", {"morning": 50})),
    "morning_given_evening": lambda: moments(N.infer(TIMES, "morning", {"evening": 30})),
    "log_density": lambda: TIMES.log_prob([50, 45]),
    "gaussian_fit": lambda: moments(N.fit_gaussian(MINUTES)),
    "kernel_density": lambda: N.kernel_density(MINUTES, 33, bandwidth=3),
}
FIGURES = {
    f"{problem}.{name}": compute
    for problem, figures in {
        "commute_network": COMMUTE_FIGURES,
        "commute_decision": DECISION_FIGURES,
        "coffee_machine": COFFEE_FIGURES,
        "commute_times": TIMES_FIGURES,
    }.items()
    for name, compute in figures.items()
}


def test_every_figure_has_a_test():
    assert sorted(FIGURES) == names("networks")


@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.thorough
def test_figure(name):
    assert_figure(name, np.asarray(FIGURES[name](), float))

"""Fitting hidden states to logs, against hmmlearn and statsmodels. Both sides use float64."""

import functools
from typing import Any

import jax
import numpy as np

import admjax as adm

from ._race import Row, race

SYMBOLS, ITERATIONS = 12, 20


def few_states() -> Row:
    return _hidden_markov(4, _lengths(), "1000 sequences of 50 to 150")


def more_states() -> Row:
    return _hidden_markov(8, _lengths(), "1000 sequences of 50 to 150")


def many_states() -> Row:
    return _hidden_markov(32, _lengths(), "1000 sequences of 50 to 150", iterations=5)


def one_long_sequence() -> Row:
    return _hidden_markov(4, np.array([80_000] + [20] * 999), "999 sequences of 20, one of 80,000")


def _lengths() -> np.ndarray:
    return np.random.default_rng(0).integers(50, 151, 1000)


def _hidden_markov(states: int, lengths: Any, data: str, iterations: int = ITERATIONS) -> Row:
    """Equal iterations from one guess. hmmlearn's "scaling" is the faster of its two methods."""
    from hmmlearn.hmm import CategoricalHMM

    draw = np.random.default_rng(1).dirichlet
    T = 0.8 * np.eye(states) + 0.2 * draw(np.ones(states), states)
    truth = adm.models.HiddenMarkovModel(T, draw(np.full(SYMBOLS, 0.3), states))
    steps = int(lengths.sum()) - 1
    run = adm.rollout(truth, adm.RandomPolicy(), key=jax.random.key(0), steps=steps, record=True)
    readings = np.asarray(run.observations[0])
    sequences = np.split(readings, lengths.cumsum()[:-1])
    T, O = (T + draw(np.ones(states), states)) / 2, draw(np.ones(SYMBOLS), states)
    guess = adm.models.HiddenMarkovModel(T, O)

    def ours() -> Any:
        return adm.filters.fit(
            guess, observations=sequences, max_iterations=iterations, throw=False
        )

    def theirs() -> Any:
        options = {"n_iter": iterations, "tol": -np.inf, "init_params": "", "n_features": SYMBOLS}
        peer = CategoricalHMM(states, implementation="scaling", **options)
        peer.startprob_, peer.transmat_, peer.emissionprob_ = np.array(guess.start), T, O
        return peer.fit(readings[:, None], lengths)

    mine, peer = race({"admjax": ours, "hmmlearn": theirs}, rounds=2).values()
    found, expected = mine.result.log_likelihood, peer.result.score(readings[:, None], lengths)
    same = mine.result.iterations == iterations and abs(found / expected - 1) < 1e-9
    name = f"Hidden Markov model, {states} states, {data}, {iterations} iterations"
    return Row(name, mine, "hmmlearn", peer, 5, _note(found, expected), bool(same))


def linear_gaussian() -> Row:
    """Each side climbs to the maximum from one guess; statsmodels does so by L-BFGS."""
    from statsmodels.tsa.statespace.mlemodel import MLEModel

    rng, count = np.random.default_rng(0), 2000
    Ts, states = np.array([[0.9, 0.2], [-0.3, 0.7]]), [np.zeros(2)]
    for noise in rng.multivariate_normal([0, 0], [[1, 0.3], [0.3, 0.5]], count - 1):
        states.append(Ts @ states[-1] + noise)
    readings = np.array(states) + rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 2]], count)
    readings[rng.random(readings.shape) < 0.1] = np.nan
    guess = adm.models.LinearGaussianPOMDP(0.5, 0, np.eye(2), 1, 1, observes_start=True)
    fixed = "Os", "start_mean", "start_cov"
    ours = functools.partial(adm.filters.fit, guess, observations=readings, fixed=fixed)

    class Peer(MLEModel):
        def update(self, params: Any, **options: Any) -> None:
            params = super().update(params, **options)
            self["transition"] = params[:4].reshape(2, 2)
            for name, (a, b, c) in ("state_cov", params[4:7]), ("obs_cov", params[7:]):
                self[name] = np.array([[a * a, a * b], [a * b, b * b + c * c]])

    def theirs() -> float:
        start = {"initial_state": np.zeros(2), "initial_state_cov": np.eye(2)}
        peer = Peer(readings, k_states=2, initialization="known", **start)
        peer["design"] = peer["selection"] = np.eye(2)
        first = np.array([0.5, 0, 0, 0.5, 1, 0, 1, 1, 0, 1])
        return peer.loglike(peer.fit(first, maxiter=500, disp=False, return_params=True))

    mine, peer = race({"admjax": ours, "statsmodels": theirs}, rounds=2).values()
    found, name = mine.result.log_likelihood, "Linear Gaussian model, 2000 readings, 10% missing"
    same = abs(found - peer.result) < 1e-3
    return Row(name, mine, "statsmodels", peer, 1, _note(found, peer.result), bool(same))


def _note(ours: Any, peer: Any) -> str:
    return f"log-likelihoods {ours:.4f} and {peer:.4f}"

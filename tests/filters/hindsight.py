"""Smoothing by brute force: every path of a finite model, and one large Gaussian."""

import itertools

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

import admjax as adm


def random_pomdp(seed, **keywords):
    """3 states, 2 actions and 3 observations. One shape for all, so that tests share programs."""
    draw = np.random.default_rng(seed).dirichlet
    T, O, start = draw(np.ones(3), (3, 2)), draw(np.ones(3), (2, 3)), draw(np.ones(3))
    return adm.DiscretePOMDP(T, np.eye(3, 2), O, 0.9, start=start, **keywords)


def paths(model, actions, observations, terminated=False):
    """The probability of each path of states, the one before the first action too.

    Of those reached, only the last may be terminal. `terminated` says whether it is, or is `None`.
    """
    terminal = np.asarray(model.terminal)
    T, O, start = (np.asarray(x, float) for x in (model.T, model.O, model.start))
    joint = np.zeros((model.n_states,) * (len(actions) + 1))
    readings = [None] * (len(actions) + 1 - len(observations)) + list(observations)
    for path in itertools.product(*map(range, joint.shape)):
        if terminal[list(path[1:-1])].any() or terminated not in (None, terminal[path[-1]]):
            continue
        moves = [T[s, a, reached] for s, a, reached in zip(path, actions, path[1:], strict=False)]
        seen = zip([0, *actions], path, readings, strict=True)
        joint[path] = start[path[0]] * np.prod(moves + [O[at] for at in seen if at[2] is not None])
    return joint


def marginal(joint, *axes):
    return np.einsum(joint / joint.sum(), range(joint.ndim), axes)


def expected_counts(model, actions, observations, terminated=None):
    """Of `T`, `O` and `start`, over several sequences."""
    T, O, start = (np.zeros(x.shape) for x in (model.T, model.O, model.start))
    terminated = terminated or [False] * len(actions)
    for taken, seen, ended in zip(actions, observations, terminated, strict=True):
        joint = paths(model, taken, seen, ended)
        start += marginal(joint, 0)
        for t, (action, reading) in enumerate(zip(taken, seen, strict=True)):
            T[:, action] += marginal(joint, t, t + 1)
            if reading is not None:
                O[action, :, reading] += marginal(joint, t + 1)
    return T, O, start


def linear_model(**changes):
    """2 states, 1 action and 2 readings, with correlated noises."""
    given = {"Ts": [[0.9, 0.3], [-0.2, 0.7]], "Ta": [[0.5], [1.0]], "Os": [[1, 0.2], [-0.4, 1]]}
    given |= {"noise_cov": [[0.5, 0.1], [0.1, 0.3]], "observation_cov": [[0.4, 0.2], [0.2, 0.6]]}
    given |= {"start_mean": [1.0, -2.0], "start_cov": [[2, 0.5], [0.5, 1]], "gamma": 0.9}
    return adm.models.LinearGaussianPOMDP(**given | {"Rs": -1, "Ra": -1} | changes)


def linear_logs(model, lengths, missing=0.15, seed=0):
    """Actions, and the readings that follow them, of which some entries are NaN."""
    rng, actions, observations = np.random.default_rng(seed), [], []
    Ts, Ta, Os = (np.asarray(x, float) for x in (model.Ts, model.Ta, model.Os))

    def noise(cov, *size):
        return rng.multivariate_normal(np.zeros(len(cov)), np.asarray(cov, float), size, "ignore")

    for length in lengths:
        taken, states = rng.normal(size=(length, 1)), [model.start_mean + noise(model.start_cov)]
        for push in taken @ Ta.T + noise(model.noise_cov, length):
            states.append(Ts @ np.asarray(states[-1]) + push)
        seen = np.reshape(states[1:], (-1, 2)) @ Os.T + noise(model.observation_cov, length)
        actions.append(taken)
        observations.append(np.where(rng.random(seen.shape) < missing, np.nan, seen))
    return {"actions": actions, "observations": observations}


def conditioned(model, actions, observations):
    """The means and covariances of the states that were read, and the log-likelihood."""
    Ts, Ta, Os = (np.asarray(x, float) for x in (model.Ts, model.Ta, model.Os))
    n, count, steps = len(Ts), len(observations), range(len(actions) + 1)
    power = np.linalg.matrix_power
    reach = np.block([[power(Ts, max(t - u, 0)) * (u <= t) for u in steps] for t in steps])
    reach = reach[-n * count :]
    mean = reach @ np.concatenate([model.start_mean, *(actions @ Ta.T)])
    cov = reach @ block_diag(model.start_cov, *[model.noise_cov] * len(actions)) @ reach.T
    seen = ~np.isnan(observations).ravel()
    sensor = np.kron(np.eye(count), Os)[seen]
    spread = sensor @ cov @ sensor.T + np.kron(np.eye(count), model.observation_cov)[seen][:, seen]
    surprise = observations.ravel()[seen] - sensor @ mean
    gain = np.linalg.solve(spread, sensor @ cov).T
    covs = np.einsum("titj->tij", (cov - gain @ sensor @ cov).reshape(count, n, count, n))
    means = (mean + gain @ surprise).reshape(count, n)
    return means, covs, multivariate_normal(cov=spread).logpdf(surprise)

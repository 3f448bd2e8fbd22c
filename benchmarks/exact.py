"""Exact solves against QuantEcon, in float64, to a certified accuracy."""

import functools

import jax
import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

import admjax as adm

from ._race import ACCURACY, Row, checked_errors, race


def garnet() -> Row:
    model = adm.problems.garnet(jax.random.key(0), 100_000, 8, 8, 0.99)
    return against_quantecon("Garnet, 1e5 states", model, sweeps=(2, 5, 10, 20), target=4)


def grid() -> Row:
    model = adm.problems.large_grid(jax.random.key(0), 316)
    return against_quantecon("Grid, 1e5 states", model, sweeps=(20, 50, 100), target=3)


def large_grid() -> Row:
    model = adm.problems.large_grid(jax.random.key(0), 1000)
    return against_quantecon("Grid, 1e6 states", model, sweeps=(20, 50), target=3)


def dense() -> Row:
    rng = np.random.default_rng(0)
    T = rng.random((1000, 10, 1000))
    model = adm.DiscreteMDP(T / T.sum(-1, keepdims=True), rng.random((1000, 10)), 0.99)
    return against_quantecon("Dense, 1000 x 10", model, sweeps=(1, 2, 5, 20), target=2.5)


def savings() -> Row:
    """QuantEcon gets the feasible pairs alone, which is its fastest form."""
    model = adm.problems.savings()
    return against_quantecon("Savings, 3500 x 500", model, sweeps=(50, 100, 200), target=3)


def savings_as_sparse() -> Row:
    """With every row written out. The first call, under Compile, finds that they repeat."""
    shared = adm.problems.savings()
    rows = shared.successors[shared.post], shared.probs[shared.post]
    model = adm.SparseMDP(*rows, shared.rewards, shared.gamma, mask=shared.mask)
    return against_quantecon("Savings, as a SparseMDP", model, sweeps=(50, 100, 200), target=3)


def many_small() -> Row:
    """Each side builds, checks and solves every model from the arrays that it takes."""
    count, gamma = 10_000, 0.9
    keys = jax.random.split(jax.random.key(0), count)
    models = jax.vmap(lambda key: adm.problems.garnet(key, 25, 6, 3, gamma))(keys)
    T, R = np.asarray(models.T), np.asarray(models.R)

    def loop(method: str, **options: float) -> np.ndarray:
        return np.array(
            [DiscreteDP(R[i], T[i], gamma).solve(method, **options).v for i in range(count)]
        )

    truth = loop("pi")
    tol = ACCURACY * abs(truth).max(1).min()

    @adm.batch
    @jax.tree_util.Partial  # A bare function would be traced on every call.
    def values(successors: jax.Array, probs: jax.Array, rewards: jax.Array) -> jax.Array:
        return adm.solve(adm.SparseMDP(successors, probs, rewards, gamma), tol=tol).U

    contenders = {
        "admjax": lambda: values(models.successors, models.probs, models.rewards),
        "PI": functools.partial(loop, "pi"),
        "MPI": functools.partial(loop, "mpi", epsilon=2 * tol),
    }
    timings = race(contenders, rounds=3)
    ours, (method, peer) = timings.pop("admjax"), min(timings.items(), key=lambda t: t[1].seconds)
    note = checked_errors(truth, ours.result, peer.result)
    return Row("10,000 small MDPs", ours, f"QuantEcon {method} loop", peer, 10, note)


def gradient() -> Row:
    """The value and its gradient in every probability, every reward and gamma."""
    model = adm.problems.large_grid(jax.random.key(0), 100)
    point = model.probs, model.rewards, model.gamma

    def value(point: tuple[jax.Array, ...]) -> jax.Array:
        probs, rewards, gamma = point
        return adm.solve(adm.replace(model, probs=probs, rewards=rewards, gamma=gamma)).U.mean()

    solve, differentiate = jax.jit(value), jax.jit(jax.value_and_grad(value))
    timings = race({"solve": lambda: solve(point), "gradient": lambda: differentiate(point)}, 10)
    ahead, behind = (solve((*point[:2], model.gamma + h)) for h in (1e-5, -1e-5))
    slope = timings["gradient"].result[1][2]
    if abs((ahead - behind) / 2e-5 / slope - 1) > 1e-4:
        raise SystemExit("The gradient in gamma disagrees with central differences.")
    # One compiled program serves any number of iterations, so its scratch memory is fixed.
    scratch = differentiate.lower(point).compile().memory_analysis().temp_size_in_bytes
    solves = timings["gradient"].seconds / timings["solve"].seconds
    note = f"{solves:.1f} solves, {scratch / 1e6:.1f} MB of scratch"
    return Row(
        "Gradient, 1e4 states", timings["gradient"], "one solve", timings["solve"], 1 / 3, note
    )


def against_quantecon(
    name: str, model: adm.FiniteProblem, sweeps: tuple[int, ...], target: float
) -> Row:
    """Models are built beforehand. QuantEcon gets its best number of evaluation sweeps."""
    peer = _as_quantecon(model)
    truth = np.asarray(adm.solve(model, tol=1e-9).U)
    if abs(peer.bellman_operator(truth) - truth).max() > 1e-8:
        raise SystemExit("QuantEcon does not accept the reference values as a fixed point.")
    tol = ACCURACY * abs(truth).max()

    def theirs(k: int) -> np.ndarray:
        # Its values are within half of epsilon.
        return peer.solve("mpi", epsilon=2 * tol, k=k, max_iter=10_000).v

    contenders = {k: functools.partial(theirs, k) for k in sweeps}
    timings = race({"admjax": lambda: adm.solve(model, tol=tol).U} | contenders)
    ours, (k, best) = timings.pop("admjax"), min(timings.items(), key=lambda t: t[1].seconds)
    note = checked_errors(truth, ours.result, best.result)
    return Row(name, ours, f"QuantEcon MPI, k={k}", best, target, note)


def _as_quantecon(model: adm.FiniteProblem) -> DiscreteDP:
    R, gamma = np.array(model.R), float(model.gamma)
    if isinstance(model, adm.DiscreteMDP):
        return DiscreteDP(R, np.array(model.T), gamma)
    model = adm.models.to_sparse(model)
    pairs = np.nonzero(model.mask)
    probs, successors = (np.asarray(table)[pairs] for table in (model.probs, model.successors))
    starts = np.arange(0, probs.size + 1, probs.shape[1])
    Q = sparse.csr_matrix((probs.ravel(), successors.ravel(), starts), (len(probs), model.n_states))
    Q.sum_duplicates()
    return DiscreteDP(R[pairs], Q, gamma, *pairs)

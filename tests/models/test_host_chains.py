"""The host's graph searches and linear solves, against dense NumPy, on each kind of structure."""

import numpy as np
import pytest
from scipy import sparse

from admjax.models._host import ChainSolver, LongRun, Rows, distances, repeatable

N = 729


def successors(kind, rng):
    states = np.arange(N)[:, None]
    if kind == "band":
        return np.clip(states + np.array([-2, -1, 0, 1]), 0, N - 1)
    if kind == "map":
        return np.clip(states + np.array([-27, -1, 1, 27]), 0, N - 1)
    anywhere = rng.integers(0, N, (N, 6))
    if kind == "acyclic":
        return anywhere % (states + 1)
    if kind == "paths":
        return np.where(rng.random((N, 1)) < 0.7, anywhere[:, :1], anywhere)
    if kind == "ring":
        return (states + 1) % N
    if kind == "blocks":  # Two large components, with small ones between and around them.
        return np.where(states % 350 < 300, states // 350 * 350 + anywhere % 300, anywhere) % N
    return anywhere[:40] % 40 if kind == "small" else anywhere


def chain_of(kind):
    rng = np.random.default_rng(0)
    reached = successors(kind, rng)
    (n, width), probs = reached.shape, rng.dirichlet(np.ones(reached.shape[1]), len(reached))
    P = sparse.csr_array((probs.ravel(), reached.ravel(), width * np.arange(n + 1)), (n, n))
    return Rows.of_matrix(P), P.toarray(), rng


KINDS = ["small", "band", "map", "acyclic", "paths", "ring", "blocks", "expander"]


@pytest.mark.parametrize("kind", KINDS)
def test_solves_and_their_transposes(kind):
    chain, P, rng = chain_of(kind)
    leaks, sides = 1e-3 * rng.random(len(P)), rng.normal(size=len(P))
    solver = ChainSolver(chain.discounted(1 - leaks, leaks))
    matrix = np.eye(len(P)) - (1 - leaks)[:, None] * P
    for transposed in False, True:
        expected = np.linalg.solve(matrix.T if transposed else matrix, sides)
        found = solver.solve(sides, transposed)
        np.testing.assert_allclose(found, expected, atol=1e-9 * abs(expected).max())


@pytest.mark.parametrize("kind", KINDS)
def test_the_long_run_solves_its_equations(kind):
    chain, P, rng = chain_of(kind)
    run, rewards, start = LongRun(chain), rng.normal(size=len(P)), rng.dirichlet(np.ones(len(P)))
    gains, shares = run.gains(rewards), run.shares(start)
    bias, passing = run.bias(rewards - gains), run.bias(start - shares, transposed=True)
    # These determine the gains and the shares, however many classes there are.
    for zero in gains - P @ gains, gains + bias - rewards - P @ bias:
        np.testing.assert_allclose(zero, 0, atol=1e-9)
    for zero in shares - shares @ P, shares + passing - start - passing @ P:
        np.testing.assert_allclose(zero, 0, atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_components_are_in_order_and_distances_are_shortest(kind):
    chain, P, _ = chain_of(kind)
    steps, labels = sparse.csgraph.shortest_path(P > 0, unweighted=True), chain.components
    assert (np.isfinite(steps + steps.T) == (labels[:, None] == labels)).all()
    assert (labels[chain.columns] <= labels[chain.sources]).all()
    origins = np.arange(len(P)) % 300 == 7
    expected = np.minimum(steps[origins].min(0), len(P))
    np.testing.assert_array_equal(distances(origins, chain.sources, chain.columns), expected)


def test_a_chain_that_outlasts_float64_is_exact_if_small_and_otherwise_refused():
    def climb(n):
        P = sparse.diags_array([np.full(n, 0.75), np.full(n, 0.25)], offsets=[-1, 1]).tolil()
        P[0, 0], P[n, n - 1 :] = 0.75, [0, 1]
        chain = Rows.of_matrix(P.tocsr(), terminal=np.arange(n + 1) == n)
        return ChainSolver(chain).solve(1.0 * (np.arange(n + 1) < n))[0]

    assert climb(100) == pytest.approx(3.0**101, rel=1e-12)
    with pytest.raises(FloatingPointError):
        climb(600)


def test_a_long_corridor_holds_no_end_component_but_its_last_state():
    n = 5000
    P = sparse.diags_array([np.full(n, 0.5)] * 2, offsets=[-1, 1]).tolil()
    P[0, 0], P[n, n - 1 :] = 0.5, [0, 1]
    inside, _ = repeatable(Rows.of_matrix(P.tocsr()), np.ones(n + 1, bool))
    assert np.flatnonzero(inside).tolist() == [n]

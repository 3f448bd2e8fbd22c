"""The stationary distribution, against powers of the chain and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Lookup
from scipy import sparse

import admjax as adm
from admjax._numerics.state_reduction import reduced_shares
from admjax.mdps import stationary_distribution
from admjax.models._mdp.overflow import Overflow
from admjax.models._operators import build

S, A, K = 9, 2, 2


def by_powers(P, start):
    """Half steps have the same limit, and no period."""
    P = (P + np.eye(len(P))) / 2
    for _ in range(40):
        P = P @ P
        P /= P.sum(1, keepdims=True)
    return start @ P


def chain_of(successors, probs, policy, terminal=np.zeros(S, bool)):  # noqa: B008
    P = np.zeros((S, S))
    np.add.at(P, (np.arange(S)[:, None, None], successors), policy[..., None] * probs)
    return np.where(terminal[:, None], np.eye(S), P)


def test_periods_classes_and_transient_states(precision):
    rng, several = np.random.default_rng(0), 0
    for _ in range(40):
        successors = rng.integers(S, size=(S, A, K))
        first = np.where(rng.random((S, A, 1)) < 0.7, 1, rng.random((S, A, 1)))
        probs, terminal = np.dstack([first, 1 - first]), rng.random(S) < 0.1
        policy = np.eye(A)[rng.integers(A, size=S)]
        policy[0], start = (0.3, 0.7), rng.dirichlet(np.ones(S))
        mdp = adm.SparseMDP(
            successors, probs, np.zeros((S, A)), 0.9, start=start, terminal=terminal
        )
        P = chain_of(successors, probs, policy, terminal)
        found = stationary_distribution(mdp, policy)
        np.testing.assert_allclose(found, by_powers(P, start), 1e-6, 1e-12)
        several += not np.allclose(found, by_powers(P, start[::-1]), atol=1e-4)
    assert several > 10


def queue(up, down):
    n = len(up)
    successors = (np.arange(n)[:, None, None] + np.array([1, -1, 0])).clip(0, n - 1)
    probs = jnp.stack([up, down, 1 - up - down], -1)[:, None]
    return adm.SparseMDP(successors, probs, np.zeros((n, 1)), 1.0, start=0)


def test_a_long_slow_queue_keeps_every_states_digits(float32):
    n, stay = 20_000, np.zeros(20_000, int)
    for up, down in (0.3, 0.3), (0.3, 0.3009), (0.3009, 0.3), (1e-12, 1.001e-12), (0.5, 0.1):
        up, down = np.float32(up), np.float32(down)
        logs = np.arange(n) * np.log(float(up) / float(down))
        truth = np.exp(logs - logs.max())
        found = stationary_distribution(queue(np.full(n, up), np.full(n, down)), stay)
        np.testing.assert_allclose(found, truth / truth.sum(), 1e-5, 1e-36)


def test_wells_that_meet_too_rarely_for_a_factorisation(float32):
    n = 20_000
    up, down = (
        np.float32(0.25 * np.exp(-np.sin(np.arange(n) * 2 * np.pi / n) / 100)),
        np.full(n, 0.25),
    )
    truth = np.exp(np.r_[0, np.cumsum(np.log(up[:-1] / down[1:]))])
    found = stationary_distribution(queue(up, down), np.zeros(n, int))
    np.testing.assert_allclose(found, truth / truth.sum(), 1e-5, 1e-36)


def test_state_reduction_on_any_structure():
    rng = np.random.default_rng(0)
    for _ in range(20):
        P = rng.random((S, S)) * (rng.random((S, S)) < 0.15) + np.eye(S)
        P, start = P / P.sum(1, keepdims=True), rng.dirichlet(np.ones(S))
        limit = by_powers(P, np.eye(S)) > 1e-12
        classes = np.unique(np.r_[0, limit.diagonal() * (1 + limit.argmax(1))], return_inverse=True)
        found = reduced_shares(sparse.csr_array(P), start, classes[1][1:])
        np.testing.assert_allclose(found, by_powers(P, start), atol=1e-12)


@pytest.mark.thorough
def test_the_derivative_of_a_slow_queue_in_float32(float32):
    n = 2000

    def length(up):
        mdp = queue(jnp.full(n, up), jnp.full(n, 0.25))
        return stationary_distribution(mdp, np.zeros(n, int)) @ jnp.arange(n)

    # Tilting the uniform distribution moves its mean by its variance.
    for differentiate in jax.grad, jax.jacfwd:
        slope = jax.jit(differentiate(length))(0.25)
        assert slope == pytest.approx((n**2 - 1) / 12 / 0.25, rel=1e-3)


RNG = np.random.default_rng(1)
# States 0 to 2 are transient, 3 to 6 alternate between two pairs, 7 is a trap and 8 is terminal.
SUCCESSORS = np.array([[1, 3], [2, 7], [0, 8], [5, 6], [5, 6], [3, 4], [3, 4], [7, 7], [0, 1]])
SUCCESSORS = np.stack([SUCCESSORS, SUCCESSORS[[1, 2, 0, 4, 3, 6, 5, 7, 8]]], 1).astype(np.int32)
TERMINAL, WEIGHTS = np.arange(S) == 8, RNG.normal(size=S)
LOGITS = [RNG.normal(size=(2, *shape)) for shape in ((S, A, K), (S, A), (S,))]


def tables_at(x, xp):
    weights = [xp.exp(base + x * tilt) for base, tilt in LOGITS]
    return [each / each.sum(-1, keepdims=True) for each in weights]


def stored(form, probs, start):
    unpaid, keywords = np.zeros((S, A)), {"start": start, "terminal": TERMINAL}
    if form == "shared":
        rows = np.arange(S * A).reshape(S, A), SUCCESSORS.reshape(-1, K), probs.reshape(-1, K)
        return adm.models.PostDecisionMDP(*rows, unpaid, 0.9, **keywords)
    if form == "listed":
        tables = SUCCESSORS, probs, 0 * probs, TERMINAL, np.ones((S, A), bool), 0.9
        return Lookup(*map(jnp.asarray, tables), S, A)
    if form == "dense":
        T = (probs[..., None] * (SUCCESSORS[..., None] == np.arange(S))).sum(2)
        return adm.DiscreteMDP(T, unpaid, 0.9, **keywords)
    more = Overflow(np.arange(S * A), SUCCESSORS[..., 1].ravel(), probs[..., 1].ravel(), None, 1)
    return adm.SparseMDP(
        SUCCESSORS[..., :1], probs[..., :1], unpaid, 0.9, overflow=more, **keywords
    )


@pytest.mark.parametrize(
    "form",
    ["dense", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("wide", "shared", "listed"))],
)
def test_derivatives_in_the_model_the_policy_and_the_start(form, monkeypatch):
    monkeypatch.setattr(build, "_MOST_TABULATED", 0)

    def score(x):
        probs, policy, start = tables_at(x, jnp)
        return stationary_distribution(stored(form, probs, start), policy) @ WEIGHTS

    def truth(x):
        probs, policy, start = tables_at(x, np)
        start = np.full(S, 1 / S) if form == "listed" else start
        return by_powers(chain_of(SUCCESSORS, probs, policy, TERMINAL), start) @ WEIGHTS

    points, h = np.array([0.0, 0.5]), 1e-4
    behind, here, ahead = (np.array([truth(x + d) for x in points]) for d in (-h, 0, h))
    both = lambda x: jax.jvp(jax.value_and_grad(score), (x,), (1.0,))  # noqa: E731
    (value, reverse), (forward, second) = jax.jit(jax.vmap(both))(points)
    np.testing.assert_allclose(value, here, 1e-10)
    np.testing.assert_allclose([reverse, forward], [(ahead - behind) / (2 * h)] * 2, 1e-6)
    np.testing.assert_allclose(second, (ahead - 2 * here + behind) / h**2, 1e-4)


def test_what_is_not_valid_is_refused(float32):
    policy, mask = np.full((S, A), 0.5), np.arange(S * A).reshape(S, A) > 0
    mdp = adm.SparseMDP(SUCCESSORS, np.full((S, A, K), 0.5), np.zeros((S, A)), 0.9, mask=mask)
    with pytest.raises(RuntimeError, match="policy is not valid at state 0"):
        stationary_distribution(mdp, policy)
    assert np.isnan(stationary_distribution(mdp, policy, throw=False)).all()
    with pytest.raises(ValueError, match="no model with a horizon"):
        stationary_distribution(adm.replace(mdp, horizon=3), np.zeros(S, int))

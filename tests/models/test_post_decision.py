"""Models whose actions share rows, and the catalogue's savings problem."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import admjax as adm
from admjax.models import PostDecisionMDP
from admjax.models._mdp import shared_rows, with_shared_rows

S, A, K = 48, 64, 3


def random_tables(seed, rows=S):
    """Actions in no order, so that a search of nearby ones is no guide."""
    rng = np.random.default_rng(seed)
    mask, terminal = rng.random((S, A)) < 0.7, np.arange(S) < seed % 3
    post = np.where(mask, rng.integers(rows, size=(S, A)), -1)
    rewards = np.where(mask, rng.normal(size=(S, A)) * 10.0 ** (seed % 4), -np.inf)
    tables = post, rng.integers(S, size=(rows, K)), rng.dirichlet(np.ones(K), rows), rewards
    return tables, {"mask": mask, "terminal": terminal, "start": np.full(S, 1 / S)}


def best_values(model):
    """Policy iteration in NumPy."""
    post, successors, probs, R = (
        np.asarray(getattr(model, name)) for name in ("post", "successors", "probs", "rewards")
    )
    W = np.zeros((len(probs), S))
    np.add.at(W, (np.arange(len(probs))[:, None], successors), probs)
    live, U = ~np.asarray(model.terminal), np.zeros(S)
    W *= float(model.gamma) / W.sum(1, keepdims=True)
    for _ in range(50):
        at = np.arange(S), np.where(model.mask, R + (W @ U)[post], -np.inf).argmax(1)
        U = np.linalg.solve(np.eye(S) - live[:, None] * W[post[at]], live * R[at])
    return U


def test_values_are_within_their_bound(precision):
    household = adm.problems.savings(S, 1, interest=0.05, gamma=0.9)
    added = (0, 0), (0, A - S)
    tables = np.pad(household.post, added), np.tile(household.successors, K), np.ones((S, K)) / K
    ordered = *tables, np.pad(household.rewards, added)
    cases = [random_tables(seed) for seed in range(6)]
    for tables, keywords in [*cases, (ordered, {"mask": np.pad(household.mask, added)})]:
        model = PostDecisionMDP(*tables, 0.95, **keywords)
        solution, truth = adm.solve(model), best_values(model)
        assert abs(solution.U - truth).max() <= solution.error_bound <= 1e-3 * abs(truth).max()


@pytest.mark.thorough
def test_it_is_the_same_model_as_its_sparse_form(key):
    (post, successors, probs, rewards), keywords = random_tables(1, rows=5)

    def models(logits):
        weights = jax.nn.softmax(logits)
        yield PostDecisionMDP(post, successors, weights, rewards, 0.9, **keywords)
        yield adm.SparseMDP(successors[post], weights[post], rewards, 0.9, **keywords)

    shared, sparse = models(np.log(probs))
    used = keywords["mask"]
    np.testing.assert_allclose(shared.T[used], sparse.T[used], atol=1e-15)
    assert adm.check(shared).ok
    best = adm.solve(shared)
    runs = adm.rollout(shared, best.policy, key=key, steps=150, episodes=4000)
    assert abs(runs.value - best.value) < 4 * runs.standard_error
    slopes = jax.jacrev(lambda x: [adm.solve(each).value for each in models(x)])(np.log(probs))
    np.testing.assert_allclose(*slopes, rtol=1e-6, atol=1e-8)


def test_faults_are_named():
    for place, value, message in (
        (0, [[0, 2]], "post has 2 at state 0, action 1"),
        (1, [[0], [1]], "successors has 1 at post-decision state 1"),
        (2, [[1], [0.5]], "at post-decision state 1 sum to 0.5"),
        (3, [[0.0]], "post and rewards must share a shape"),
    ):
        tables = [[[0, 1]], [[0], [0]], [[1.0], [1.0]], [[0.0, 0.0]]]
        tables[place] = value
        with pytest.raises(ValueError, match=message):
            PostDecisionMDP(*tables, 0.9)


def test_a_traced_fault_is_named_by_the_solver(float32):
    (post, successors, probs, rewards), keywords = random_tables(0)
    build = jax.jit(lambda *tables: PostDecisionMDP(*tables, rewards, 0.9, **keywords))
    state, action = np.argwhere(post == 7)[0]
    for tables in (
        (post, successors, probs * np.where(np.arange(S) == 7, 2, 1)[:, None]),
        (np.where(post == 7, S, post), successors, probs),
    ):
        with pytest.raises(RuntimeError, match=f"at state {state}, action {action}, the prob"):
            adm.solve(build(*tables))


def test_repeated_rows_of_a_sparse_model_are_found(float32, monkeypatch):
    monkeypatch.setattr(shared_rows, "_LEAST_OUTCOMES", 0)
    (post, successors, probs, rewards), keywords = random_tables(0)
    sparse = adm.SparseMDP(successors[post], probs[post], rewards, 0.95, **keywords)
    found, used = with_shared_rows(sparse), keywords["mask"]
    assert found.probs.shape == (S, K)
    for name in "probs", "successors":
        ours, theirs = (np.asarray(getattr(model, name)) for model in (found, sparse))
        np.testing.assert_array_equal(ours[found.post][used], theirs[used])
    np.testing.assert_allclose(adm.solve(sparse).U, best_values(found), rtol=1e-4)

    varied = adm.replace(sparse, probs=np.random.default_rng(0).dirichlet(np.ones(K), (S, A)))
    assert with_shared_rows(varied) is varied
    kept = len(shared_rows._found)
    del varied
    assert len(shared_rows._found) == kept - 1


@pytest.mark.parametrize(("aversion", "utility"), [(2.0, lambda c: -1 / c), (1.0, np.log)])
def test_savings_has_the_tables_of_its_equations(aversion, utility):
    model = adm.problems.savings(6, 5, 0.03, 1.5, aversion, 0.8, 0.2, 10.0)
    z = np.linspace(-1, 1, 5)  # Three standard deviations of 0.2 / 0.6.
    assets, edges = np.linspace(0, 10, 6), np.r_[-np.inf, (z[1:] + z[:-1]) / 2, np.inf]
    post, successors, probs = map(np.asarray, (model.post, model.successors, model.probs))
    mask, rewards = np.asarray(model.mask), np.asarray(model.rewards)
    for state, action in np.ndindex(30, 6):
        held, income = divmod(state, 5)
        spent = 1.03 * assets[held] + 1.5 * np.exp(z[income]) - assets[action]
        assert mask[state, action] == (spent > 0)
        assert rewards[state, action] == pytest.approx(utility(spent) if spent > 0 else 0)
        assert successors[post[state, action]].tolist() == list(range(5 * action, 5 * action + 5))
        moves = np.diff(norm.cdf((edges - 0.8 * z[income]) / 0.2))
        np.testing.assert_allclose(probs[post[state, action]], moves, atol=1e-15)


@pytest.mark.thorough
def test_savings_at_full_size_has_quantecons_value(float32):
    solution = adm.solve(adm.problems.savings())
    assert abs(solution.value + 50.929807) <= solution.error_bound <= 5e-3
    assert jnp.all(jnp.diff(solution.policy.reshape(500, 7)[::10], axis=0) >= 0)

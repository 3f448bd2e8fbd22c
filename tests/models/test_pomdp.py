import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pomdp_reference import kernel, random_pomdp, wide_pomdp

import admjax as adm

STAY, SEE = np.eye(2)[:, None], np.eye(2)[None]


def coin(**changes):
    labels = {"states": ("head", "tail"), "actions": ("look",), "observations": ("h", "t")}
    return adm.DiscretePOMDP(
        **{"T": STAY, "R": [[1], [0]], "O": SEE, "gamma": 0.9} | labels | changes
    )


@pytest.mark.parametrize("make", [lambda: random_pomdp(0, (4, 2, 3)), wide_pomdp])
def test_the_products_agree_with_the_dense_kernel(make):
    pomdp, rng = make(), np.random.default_rng(1)
    belief = rng.dirichlet(np.ones(pomdp.n_states))
    alphas = rng.normal(size=(pomdp.n_observations, pomdp.n_states))

    @jax.jit
    def everything(pomdp, action):
        updates = pomdp.posteriors(belief, action), pomdp.update(belief, action, 1)
        backups = pomdp.backup(action, alphas), pomdp.back_project(action, alphas)
        return pomdp.predict(belief, action), *updates, *backups, pomdp.R, pomdp._is_valid()

    for action, K in enumerate(kernel(pomdp)):
        predicted, posteriors, one, backup, projected, R, valid = jax.device_get(
            everything(pomdp, action)
        )
        weights = belief @ K
        np.testing.assert_allclose(predicted, weights.sum(0))
        np.testing.assert_allclose(posteriors.probability, weights.sum(1))
        np.testing.assert_allclose(posteriors.belief, weights / weights.sum(1, keepdims=True))
        np.testing.assert_allclose(one.belief * one.probability, weights[1])
        np.testing.assert_allclose(projected, np.einsum("ost,nt->ons", K, alphas))
        np.testing.assert_allclose(backup, R[:, action] + 0.9 * np.einsum("ost,ot->s", K, alphas))
        assert valid


def test_an_impossible_observation_has_probability_zero_and_finite_derivatives():
    @jax.jit
    @jax.jacrev
    def slopes(belief):
        return coin().update(belief, 0, 1).belief

    update = jax.jit(lambda observation: coin().update([1, 0], 0, observation))
    for observation in (1, 2, -1):
        belief, probability = update(observation)
        assert (belief.tolist(), probability.item()) == ([1, 0], 0)
    assert np.isfinite(slopes(np.array([1.0, 0]))).all()
    log_prob = jax.jit(coin().observation_log_prob)
    assert [log_prob(0, 0, observation).item() for observation in (0, 1)] == [0, -np.inf]


def test_a_rollout_reads_the_state_after_the_move(key):
    swap = coin(T=STAY[::-1], start=0)
    runs = adm.rollout(swap, lambda key, seen: 0, key=key, steps=4, record=True)
    assert runs.observations[0, 1:4].tolist() == [1, 0, 1]
    assert runs.rewards.tolist() == [[1, 0, 1, 0]]
    broken = eqx.tree_at(lambda model: model.O, swap, jnp.asarray(SEE / 2))
    assert [finding.message for finding in adm.check(broken).errors] == [
        "Probabilities do not sum to 1 in O: 0.5 at action 0 ('look'), next state 0 ('head'); "
        "0.5 at action 0 ('look'), next state 1 ('tail')."
    ]
    with pytest.raises(RuntimeError, match="not valid"):
        adm.rollout(broken, lambda key, seen: 0, key=key, steps=4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"O": [[[1, 0], [0.5, 0.4]]]},
            r"O at action 0 \('look'\), next state 1 \('tail'\) sum to 0.9",
        ),
        ({"O": [[[1, 0], [1.5, -0.5]]]}, r"-0.5 at .* observation 1 \('t'\)"),
        ({"O": STAY}, r"O must have shape .* \(1, 2, at least 1\), not \(2, 1, 2\)"),
        ({"T": STAY / 2}, r"T at state 0 \('head'\), action 0 \('look'\) sum to 0.5"),
        ({"observations": "abc"}, "observations has 3 labels"),
        ({"start": [0, 0]}, "start sum to 0"),
    ],
)
def test_bad_tables_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        coin(**changes)


def test_bad_calls_are_named():
    with pytest.raises(TypeError, match="needs T, R, O and gamma"):
        coin(gamma=None)
    with pytest.raises(ValueError, match="action must be an index from 0 to 0, not 'look'"):
        coin().predict([1, 0], "look")
    with pytest.raises(ValueError, match=r"belief must have shape \(2,\), not \(3,\)"):
        coin().predict(np.ones(3), 0)
    with pytest.raises(TypeError, match="FiniteProblem"):
        adm.mdps.value_iteration(coin())
    masked = adm.replace(adm.problems.delivery_drone(), mask=[[1, 1], [0, 1]])
    with pytest.raises(ValueError, match=r"state 1 \('low'\).* would reveal the state"):
        adm.DiscretePOMDP(mdp=masked, O=SEE.repeat(2, 0))


def test_replace_keeps_the_layout_and_validates():
    sparse = adm.DiscretePOMDP(mdp=adm.models.to_sparse(coin(start=1).mdp), O=SEE, horizon=3)
    changed = adm.replace(sparse, gamma=0.5, R=[[2], [3]], O=[[[0.333] * 3] * 2], observations=None)
    assert isinstance(changed.mdp, adm.SparseMDP)
    assert (
        repr(changed) == "DiscretePOMDP(2 states, 1 action, 3 observations, gamma=0.5, horizon=3)"
    )
    assert (changed.mdp.rewards.tolist(), changed.start.tolist()) == ([[2], [3]], [0, 1])
    np.testing.assert_allclose(changed.O, 1 / 3)
    cleared = adm.replace(sparse, horizon=None, start=None, T=STAY[::-1])
    assert (cleared.horizon, cleared.start.tolist()) == (None, [0.5, 0.5])
    assert cleared.T.tolist() == [[[0, 1]], [[1, 0]]]
    with pytest.raises(ValueError, match="gamma must be in"):
        adm.replace(sparse, gamma=2)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import admjax as adm
from admjax import policy_search as ps


def test_categorical_matches_scipy_and_hides_unavailable_actions():
    mask, logits = np.array([True, False, True]), np.array([[0.3, 9.0, -1.0], [1.0, 2.0, 0.5]])
    p, q = (scipy.special.softmax(row[mask]) for row in logits)

    def measures(logits):
        first, second = (ps.Categorical(row, mask) for row in logits)
        return jnp.stack([first.log_prob(2), first.entropy(), first.kl(second)])

    expected = np.log(p[1]), scipy.stats.entropy(p), scipy.stats.entropy(p, q)
    values, slopes = jax.jit(lambda x: (measures(x), jax.jacrev(measures)(x)))(logits)
    np.testing.assert_allclose(values, expected)
    assert np.isfinite(slopes).all() and not slopes[..., 1].any()
    first = ps.Categorical(logits[0], mask)
    assert (first.log_prob(1), first.log_prob(3), first.mode) == (-np.inf, -np.inf, 0)


def test_gaussian_matches_scipy():
    first, second = scipy.stats.norm([1, -2], [0.5, 2]), scipy.stats.norm([0, 1], [1, 3])
    ours, other = (ps.DiagonalGaussian(x.mean(), x.std()) for x in (first, second))
    grid = np.linspace(-20, 20, 4001)[:, None]
    kl = 0.01 * (first.pdf(grid) * (first.logpdf(grid) - second.logpdf(grid))).sum()
    found = jax.jit(lambda: (ours.log_prob(np.zeros(2)), ours.entropy(), ours.kl(other)))()
    np.testing.assert_allclose(found, [first.logpdf(0).sum(), first.entropy().sum(), kl])


def test_samples_follow_the_distribution(key):
    keys = jax.random.split(key, 20_000)
    table, mask = ps.TabularSoftmax(np.log([[1, 5, 3]])), np.array([True, False, True])
    linear = ps.LinearGaussian([[1, 2], [0, -1]], [0.5, -2])
    picks, actions = jax.jit(
        jax.vmap(lambda key: (table.act(key, None, 0, mask)[0], linear.sample(key, np.ones(2))))
    )(keys)
    np.testing.assert_allclose(np.bincount(picks) / len(keys), [0.25, 0, 0.75], atol=0.013)
    np.testing.assert_allclose(np.mean(actions, 0), [3, -1], atol=0.06)
    np.testing.assert_allclose(np.std(actions, 0), [0.5, 2], rtol=0.02)


def test_a_gaussian_network_spans_bounded_actions():
    space = adm.Box([0.0, -np.inf], [10.0, np.inf])
    found = ps.GaussianNetwork(lambda x: x, space).distribution(np.array([1.0, 1.0]))
    assert (found.mean.tolist(), found.sd.tolist()) == ([10, 1], [5, 1])


@pytest.mark.parametrize(
    ("rule", "gradient", "step"),
    [
        (ps.plain_step(0.1), (3, 0.5), (0.3, 0.05)),
        (ps.scaled_step(1), (3, 4), (0.6, 0.8)),
        (ps.scaled_step(1), (3e200, 4e200), (0.6, 0.8)),
        (ps.scaled_step(1, max_norm=9), (3, 4), (3, 4)),
        (ps.clipped_step(1), (3, 0.5), (1, 0.5)),
        (ps.restricted_step(0.1), (2, 1), (0.4, 0.2)),
        (optax.chain(optax.identity(), ps.restricted_step(0.1)), (0, 0), (0, 0)),
    ],
)
def test_update_rules(rule, gradient, step):
    downhill = -np.array(gradient, float)
    np.testing.assert_allclose(rule.update(downhill, rule.init(downhill))[0], step)


def test_the_random_policys_density_is_that_of_its_samples():
    box = adm.Box([1, 2, -np.inf, -np.inf], [5, np.inf, -1, np.inf])
    density = jax.jit(lambda action: adm.RandomPolicy(box).log_prob(0, action, None))
    normal, half = scipy.stats.norm, scipy.stats.halfnorm
    expected = np.log(1 / 4) + half.logpdf([0.5, 2]).sum() + normal.logpdf(0.3)
    np.testing.assert_allclose(density(np.array([2, 2.5, -3, 0.3])), expected)
    assert density(np.array([2, 1.5, -3, 0.3])) == -np.inf

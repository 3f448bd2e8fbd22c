import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figures import assert_figure, names
from scipy import integrate, stats

import admjax as adm
from admjax import bandits as B

COUNTS = [5, 1], [3, 1]
CHEAP = {
    "greedy": B.Greedy,
    "epsilon": lambda: B.EpsilonGreedy(0.1),
    "epsilon_decay": lambda: B.EpsilonGreedy(0.3, decay=0.99),
    "commit": lambda: B.ExploreThenCommit(30),
    "softmax": lambda: B.Softmax(5, factor=1.01),
    "ucb1": lambda: B.UCB1(0.5),
}


class OneOf(B.Strategy):
    """Several strategies in one compiled program."""

    choices: tuple
    index: jax.Array

    def probabilities(self, belief, available=None):
        ways = [functools.partial(each.probabilities, belief, available) for each in self.choices]
        return jax.lax.switch(self.index, ways)


def cheap(name):
    return OneOf(tuple(build() for build in CHEAP.values()), jnp.int32(list(CHEAP).index(name)))


@functools.partial(jax.jit, static_argnums=2)
def mean_regret(strategy, theta, steps):
    def one(theta, key):
        bandit = adm.problems.bernoulli_bandit(theta)
        pulls = adm.learn(bandit, strategy, key=key, steps=steps, checkpoints=1).memory.pulls[0]
        return pulls @ (theta.max() - theta)

    return jax.vmap(one)(theta, jax.random.split(jax.random.key(0), len(theta))).mean()


def random_arms(strategy):
    with jax.enable_x64(False):
        return mean_regret(strategy(), np.random.default_rng(0).random((1000, 3)), 1000)


def headline(strategy):
    with jax.enable_x64(False):
        theta = np.tile(adm.problems.headline_bandit().R, (2000, 1))
        return mean_regret(strategy(), theta, 300)


@functools.cache
def best(horizon):
    return B.BayesOptimal(2, horizon=horizon)


def exact(horizon, *others):
    return [
        B.policy_evaluation(2, each, horizon=horizon)
        for each in (best(horizon), B.Greedy(), *others)
    ]


COMPUTE = {
    "bernoulli_bandit.wins_30": lambda: [each.value for each in exact(30)],
    "bernoulli_bandit.bayes_regret_10": lambda: [each.regret for each in exact(10, B.Thompson())],
    "bernoulli_bandit.bayes_regret_50": lambda: [each.regret for each in exact(50, B.Thompson())],
    "bernoulli_bandit.q_20": lambda: jax.jit(B.BayesOptimal.scores)(best(30), B.Belief(*COUNTS)),
    "bernoulli_bandit.quantiles": lambda: B.Quantile(0.9).scores(B.Belief(*COUNTS)),
    "bernoulli_bandit.ucb1_scores": lambda: jax.jit(B.UCB1.scores)(B.UCB1(0.5), B.Belief(*COUNTS)),
    "bernoulli_bandit.thompson_first_arm": lambda: B.Thompson().probabilities(B.Belief(*COUNTS))[0],
    **{
        f"bernoulli_bandit.regret_{name}": functools.partial(random_arms, lambda n=name: cheap(n))
        for name in CHEAP
    },
    "bernoulli_bandit.regret_quantile": lambda: random_arms(lambda: B.Quantile(0.99)),
    "bernoulli_bandit.regret_thompson": lambda: random_arms(B.Thompson),
    "headline_bandit.regret_greedy": lambda: headline(B.Greedy),
    "headline_bandit.regret_ucb1": lambda: headline(B.UCB1),
    "headline_bandit.regret_thompson": lambda: headline(B.Thompson),
}
SLOW = "regret_50", "quantile", "regret_thompson", "wins_30"
SLOW += "headline_bandit.regret_greedy", "headline_bandit.regret_ucb1"


def test_every_figure_is_computed():
    assert sorted(COMPUTE) == names("bandits")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.thorough] * name.endswith(SLOW)) for name in COMPUTE],
)
def test_figure(name):
    assert_figure(name, COMPUTE[name]())


def test_quantiles_match_scipy_from_no_pulls_to_millions(precision):
    wins, losses = np.array(list(itertools.product([0, 1, 5, 30, 1000, 10**7], repeat=2))).T
    for alpha in (0.0001, 0.1, 0.5, 0.99):
        expected = stats.beta.ppf(alpha, wins + 1, losses + 1)
        np.testing.assert_allclose(B.Belief(wins, losses).quantile(alpha), expected, atol=1e-5)


@pytest.mark.parametrize("counts", [([0, 5000], [0, 3000]), ([900, 10**6], [100, 110_000])])
def test_thompson_probabilities_hold_for_beliefs_of_very_different_widths(counts):
    wide, narrow = (stats.beta(won + 1.0, lost + 1.0) for won, lost in zip(*counts, strict=True))
    expected, _ = integrate.quad(lambda x: narrow.pdf(x) * wide.sf(x), *narrow.interval(1 - 1e-12))
    assert B.Thompson().probabilities(B.Belief(*counts))[0] == pytest.approx(expected, abs=1e-7)


def test_thompson_draws_follow_its_probabilities_and_the_mask(key):
    belief, mask = B.Belief([0, 1, 4, 9], [0, 0, 2, 0]), np.array([True, True, True, False])
    rng, count = np.random.default_rng(0), 100_000
    act = jax.jit(jax.vmap(lambda key: B.Thompson().act(key, belief, 0, mask)[0]))
    arms = act(jax.random.split(key, count))
    draws = rng.beta([1, 2, 5], [1, 1, 3], (10 * count, 3))
    expected = np.bincount(draws.argmax(1), minlength=4) / len(draws)
    np.testing.assert_allclose(np.bincount(arms, minlength=4) / count, expected, atol=0.007)


def test_no_strategy_pulls_an_arm_that_is_not_available():
    strategies = [*(build() for build in CHEAP.values()), B.Thompson(), best(10)]
    belief, mask = B.Belief([9, 0], [0, 10**6]), np.array([False, True])
    probs = jax.jit(lambda *all: [each.probabilities(belief, mask) for each in all])(*strategies)
    np.testing.assert_allclose(probs, [[0, 1]] * len(strategies), atol=1e-12)


@pytest.mark.parametrize("use", ["evaluate", pytest.param("learn", marks=pytest.mark.thorough)])
def test_a_plan_for_all_arms_refuses_a_mask_that_hides_some(use, key):
    strategy = B.BayesOptimal(3, horizon=3)

    def wins(mask):
        arms = adm.DiscreteMDP([[[1]] * 3], [[1.0, 1.0, 1.0]], 1, mask=[mask])
        if use == "learn":
            return adm.learn(arms, strategy, key=key, steps=3).total_reward.item()
        return B.policy_evaluation(arms, strategy, horizon=3).value.item()

    assert [wins([True] * 3), wins([False, True, False])] == pytest.approx([3, 3])
    with pytest.raises(RuntimeError, match="planned for 3 arms, but only 2 are available"):
        wins([True, True, False])


@pytest.mark.thorough
def test_the_check_of_the_mask_leaves_the_derivative():
    strategy = B.BayesOptimal(3, horizon=2)

    def wins(theta):
        return B.policy_evaluation(adm.problems.bernoulli_bandit(theta), strategy, horizon=2).value

    # Among equal arms, raising every chance raises the wins by the number of pulls.
    assert jax.grad(wins)(np.full(3, 0.5)).sum() == pytest.approx(2)


def test_a_given_bandit_matches_recursion_and_finite_differences():
    def recursion(theta, epsilon, wins=(0, 0, 0), pulls=(0, 0, 0)):
        if sum(pulls) == 4:
            return 0
        mean = (np.array(wins) + 1) / (np.array(pulls) + 2)
        probs = epsilon / 3 + (1 - epsilon) * (mean == mean.max()) / (mean == mean.max()).sum()
        return sum(
            probs[arm] * chance * (won + recursion(theta, epsilon, wins + won * one, pulls + one))
            for arm, one in enumerate(np.eye(3, dtype=int))
            for won, chance in ((1, theta[arm]), (0, 1 - theta[arm]))
        )

    def regret(point):
        bandit, strategy = adm.problems.bernoulli_bandit(point[:3]), B.EpsilonGreedy(point[3])
        return B.policy_evaluation(bandit, strategy, horizon=4).regret

    point, direction = np.array([0.2, 0.5, 0.7, 0.3]), np.array([1, -2, 0.5, 3])
    value, gradient = jax.jit(jax.value_and_grad(regret))(point)
    low, high = (4 * x[2] - recursion(x[:3], x[3]) for x in (point, point + 1e-7 * direction))
    assert value == pytest.approx(low, abs=1e-12)
    assert gradient @ direction == pytest.approx((high - low) / 1e-7, abs=1e-5)


@pytest.mark.thorough
def test_evaluation_keeps_two_layers_and_not_all():
    value = jax.jit(lambda strategy: B.policy_evaluation(2, strategy, horizon=150).value)
    memory = value.lower(B.UCB1()).compile().memory_analysis().temp_size_in_bytes
    assert memory < 10 * 8 * math.comb(152, 3)


@pytest.mark.thorough
def test_evaluation_from_a_belief_gives_the_optimal_q():
    assert_figure(
        "bernoulli_bandit.q_20", B.policy_evaluation(B.Belief(*COUNTS), best(30), horizon=20).Q
    )


def test_rewards_in_between_count_in_proportion_and_others_are_refused(key):
    def run(rewards):
        arms = adm.DiscreteMDP([[[1], [1]]], [rewards], 1)
        return adm.learn(arms, B.EpsilonGreedy(1.0), key=key, steps=20_000)

    result = run([0.25, 0.9])
    wins, losses = (np.asarray(counts[0]) for counts in jax.tree.leaves(result.memory))
    np.testing.assert_allclose(wins / (wins + losses), [0.25, 0.9], atol=0.02)
    learned = B.Greedy().policy(B.Belief(wins, losses))
    assert [learned.act(key, None, 0, mask)[0] for mask in (None, np.array([True, False]))] == [
        1,
        0,
    ]
    with pytest.raises(RuntimeError, match=r"EpsilonGreedy assumes rewards in \[0, 1\]"):
        run([0.25, 2.0])
    with pytest.raises(RuntimeError, match="arm 1 paid -1"):
        step = adm.Transition(0, 1, -1.0, 0, None, False, False)
        B.Thompson().update(key, B.Belief(*COUNTS), step)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: adm.problems.bernoulli_bandit([0.5, 1.5]), "1.5 for arm 1"),
        (lambda: adm.problems.bernoulli_bandit(0.5), "one probability for each arm"),
        (lambda: B.Belief([1, -1], [0, 0]), r"not -1 \(arm 1\)"),
        (lambda: B.Belief([1], [0, 0]), "1 wins but 2 losses"),
        (lambda: B.EpsilonGreedy(1.5), "epsilon must be"),
        (lambda: B.Quantile(1.0), "alpha must be"),
        (lambda: B.BayesOptimal(3, horizon=300), r"1e12.0 beliefs, past the limit"),
        (
            lambda: B.policy_evaluation(10**6, B.Greedy(), horizon=1),
            "arms are past the limit of 32",
        ),
        (lambda: B.policy_evaluation([0.2, 0.5], B.Greedy(), horizon=1), "bernoulli_bandit"),
        (lambda: best(10).scores(B.Belief([0], [0])), "planned for 2 arms, not 1"),
        (
            lambda: B.policy_evaluation(adm.problems.river_swim(), B.Greedy(), horizon=2),
            "one state",
        ),
        (lambda: B.policy_evaluation(2, B.Greedy, horizon=2), "Call it"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_exact_regret_is_against_the_best_arm_on_offer():
    arms = adm.DiscreteMDP([[[1], [1]]], [[0.25, 1.0]], 1, mask=[[True, False]])
    exact = adm.bandits.policy_evaluation(arms, adm.bandits.Greedy(), horizon=4)
    assert (exact.value, exact.regret) == (1, 0)


def test_the_pulls_of_all_arms_may_pass_the_largest_integer(float32):
    belief = adm.bandits.Belief([2**30 - 1, 2**29], [2**29, 2**30 - 1])
    assert adm.bandits.ExploreThenCommit(30).probabilities(belief).tolist() == [1, 0]

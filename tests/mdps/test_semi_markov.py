"""Models whose steps have durations, against closed forms, exact arithmetic and a program."""

import itertools
from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose
from rational import _solved, exactly

import admjax as adm
from admjax.cli import main
from admjax.models import SemiMarkovMDP, from_rates

S, A = 4, 2
OWN = np.arange(S)
thorough = pytest.mark.thorough


def drawn(seed, decades, ends=0):
    """Rates over so many decades, reward rates and keywords. Every policy reaches every state."""
    rng = np.random.default_rng(seed)
    rates = 10 ** rng.uniform(0, decades, (S, A, S)) * (rng.random((S, A, S)) < 0.5)
    rates[OWN, :, (OWN + 1) % S] += 1
    rates[OWN, :, OWN] = 0
    mask = rng.random((S, A)) < 0.8
    mask[:, 1] |= ~mask.any(1)
    rewards = rng.normal(rng.choice([0, 2]), 1, (S, A)) * 10.0 ** rng.integers(-3, 4)
    return rates, rewards, {"mask": mask, "terminal": S - ends <= OWN, "start": 0}


def exact(moves, losses, rewards, keywords, average=False, policy=None):
    """Solves `losses x = rewards + moves (U' - U)` for each policy, and takes the best.

    `x` is `U`, or else the gain.
    """
    moves, losses, rewards = map(exactly, (moves, losses, rewards))
    going = np.flatnonzero(~keywords["terminal"])

    def values(weights):
        W, loss = (weights[..., None] * moves).sum(1), (weights * losses).sum(1)
        matrix = np.diag(W.sum(1) + (0 if average else loss)) - W
        if average:
            matrix[:, -1] = loss
        U = np.zeros(S)
        U[going] = _solved(matrix[going][:, going], (weights * rewards).sum(1)[going])[0]
        return U[-1] if average else U

    if policy is not None:
        return values(exactly(policy))
    policies = itertools.product(*map(np.flatnonzero, keywords["mask"]))
    return np.max([values(exactly(np.eye(A)[list(each)])) for each in policies], 0)


def assert_exact(solution, wanted, share=4e-6):
    found = solution.gain if np.ndim(wanted) == 0 else solution.U
    error, size = abs(np.asarray(found, float) - wanted).max(), abs(wanted).max()
    assert error <= solution.error_bound <= 250 * share * size and error <= share * size


@pytest.mark.parametrize("decades", [1, 7])
def test_rates_give_the_best_of_all_policies(precision, decades):
    for seed in range(8):
        rates, rewards, keywords = drawn(seed, decades)
        model, ones = from_rates(rates, rewards, 0.1, **keywords), np.ones((S, A))
        assert_exact(best := adm.solve(model), U := exact(rates, 0.1 * ones, rewards, keywords))
        chosen = np.eye(A)[np.asarray(best.policy)]
        assert_allclose(exact(rates, 0.1 * ones, rewards, keywords, policy=chosen), U, 1e-6)
        assert_exact(adm.solve(model, average=True), exact(rates, ones, rewards, keywords, True))


@pytest.mark.parametrize("gamma", [0.0, 0.9, 1.0])
def test_durations_give_the_best_of_all_policies(precision, gamma):
    for seed in range(6):
        rates, rewards, keywords = drawn(seed, 1, ends=1 if gamma == 1 else seed % 2)
        T = rates / rates.sum(-1, keepdims=True)
        durations = 10 ** np.random.default_rng(seed).uniform(-3, 3, (S, A))
        model, discounts = SemiMarkovMDP(T, rewards, durations, gamma, **keywords), gamma**durations
        losses = -np.expm1(durations * np.log(gamma)) if gamma else 1 - discounts
        U = exact(discounts[..., None] * T, losses, rewards, keywords)
        assert_exact(solution := adm.solve(model), U)
        Q = np.where(keywords["terminal"][:, None], 0, rewards + discounts * (T @ U))
        atol = float(solution.error_bound)
        assert_allclose(solution.Q, np.where(keywords["mask"], Q, -np.inf), 1e-6, atol)
        if not keywords["terminal"].any():
            gain = exact(T, durations, rewards, keywords, average=True)
            assert_exact(adm.solve(model, average=True), gain)


def test_the_gain_is_that_of_the_linear_program(float32):
    rates, rewards, keywords = drawn(0, 1)
    T, durations = rates / rates.sum(-1, keepdims=True), np.arange(1.0, 9).reshape(S, A)
    rows = np.dstack([np.eye(S)[:, None] - T, durations])[keywords["mask"]]
    least = scipy.optimize.linprog(
        np.eye(S + 1)[S], -rows, -rewards[keywords["mask"]], bounds=(None, None)
    )
    best = adm.solve(SemiMarkovMDP(T, rewards, durations, 0.9, **keywords), average=True)
    assert_exact(best, np.float64(least.fun))
    balance = rewards - float(best.gain) * durations + T @ np.asarray(best.U)
    assert_allclose(
        best.Q, np.where(keywords["mask"], balance, -np.inf), atol=1e-5 * abs(rewards).max()
    )


def queue(arrivals, service, size):
    """M/M/1, which costs 1 for each customer."""
    moves = [np.full(size - 1, arrivals), np.full(size - 1, service)]
    return from_rates([scipy.sparse.diags_array(moves, offsets=[1, -1])], -np.arange(size))


@thorough
def test_a_long_queue_has_its_closed_form(float32):
    model = queue(0.9, 1.0, 5000)
    assert_exact(adm.solve(model, average=True), np.float64(-9))
    shares = adm.mdps.occupancy(model, np.zeros(5000, int), average=True)
    assert_allclose(shares[:50, 0], 0.1 * 0.9 ** np.arange(50), 1e-4)


def flickering(x, sparse=False):
    """Two working states swap at the rate `x[0]`, and the second fails at `x[1]`.

    The first pays `x[2]`, repairs come at the rate 1, and `x[3]` is the discount rate.
    """
    rates = jnp.array([[[x[0], 0]], [[2 * x[0], x[1]]], [[1, 0]]])
    successors = np.array([[[1, 2]], [[0, 2]], [[0, 1]]])
    if not sparse:
        rates, successors = (
            (rates[..., None] * (successors[..., None] == np.arange(3)[None, None, None])).sum(2),
            None,
        )
    return from_rates(rates, jnp.array([x[2], 1, 0]), x[3], successors=successors, start=0)


def flickering_value(x, average):
    fast, failure, pay, discount = x
    generator = np.array([[-fast, fast, 0], [2 * fast, -2 * fast - failure, failure], [1, 0, -1]])
    matrix = (0 if average else discount) * np.eye(3, dtype=int) - generator
    if average:
        matrix[:, 0] = Fraction(1)
    return _solved(exactly(matrix), exactly(np.array([pay, 1, 0])))[0, 0]


@pytest.mark.parametrize(
    ("average", "sparse", "mode"),
    [
        (False, False, jax.grad),
        pytest.param(True, True, jax.jacfwd, marks=thorough),
    ],
)
def test_stiff_derivatives_are_right_in_float32_under_jit_and_vmap(float32, average, sparse, mode):
    def value(x):
        return (adm.solve(flickering(x, sparse), average=average).value,) * 2

    points = np.array([[3, 0.5, 4, 0.25], [1e6, 1, 4, 0.01], [1e4, 1e-3, -2, 1e-3]], np.float32)
    slopes, values = jax.jit(jax.vmap(mode(value, has_aux=True)))(points)
    for x, slope, found in zip(exactly(points.astype(float)), slopes, values, strict=True):
        base, step = flickering_value(x, average), Fraction(1, 10**20)
        moved = [flickering_value(x * (1 + step * unit), average) for unit in np.eye(4, dtype=int)]
        assert_allclose(found, float(base), 1e-6)
        # The changes for a relative change of each number, which have one scale.
        wanted = [float((each - base) / step) for each in moved]
        assert_allclose(slope * x.astype(float), wanted, 1e-4, 1e-6 * abs(float(base)))


@thorough
@pytest.mark.parametrize("average", [False, True])
def test_all_the_fields_have_first_and_second_derivatives(average):
    rates, rewards, _ = drawn(3, 1)
    durations, other = np.arange(1.0, 9).reshape(S, A), drawn(4, 1)[0]

    def fields(x):
        mixed = rates + x[0] * other
        T, policy = mixed / mixed.sum(-1, keepdims=True), jnp.array([[x[3], 1 - x[3]]] * S)
        model = SemiMarkovMDP(T, rewards * x[0], durations ** x[1], x[2], start=0)
        solution = adm.evaluate(model, policy, average=average)
        return jnp.append(solution.Q + solution.U[:, None], solution.value)

    x, steps, slopes = np.array([0.5, 1.1, 0.8, 0.3]), 1e-5 * np.eye(4), jax.jit(jax.jacrev(fields))
    size = abs(slopes(x)).max()
    for function, derivative in (jax.jit(fields), slopes), (slopes, jax.jacfwd(slopes)):
        differences = np.stack([function(x + h) - function(x - h) for h in steps], -1) / 2e-5
        assert_allclose(derivative(x), differences, 1e-5, 1e-6 * size)


@thorough
def test_a_machine_that_may_be_scrapped_has_a_gain_for_each_fate():
    def solved(x):
        rates = jnp.zeros((3, 1, 3)).at[0, 0, 1:].set(x)
        return adm.solve(from_rates(rates, [9.0, 1.0, 0.0], start=0), average=True)

    x = jnp.array([1.0, 3.0])
    assert_allclose(solved(x).gains, [0.25, 1, 0])
    assert_allclose(jax.grad(lambda x: solved(x).gain)(x), [3 / 16, -1 / 16])


@thorough
@pytest.mark.parametrize("kind", ["rates", "durations"])
def test_simulations_earn_what_was_solved_for(float32, key, kind):
    rates, rewards, keywords = drawn(1, 0.3)
    model = from_rates(rates, rewards, 0.3, **keywords)
    if kind == "durations":
        model = SemiMarkovMDP(model.T, rewards, model.durations, 0.7, **keywords)
    policy = keywords["mask"] / keywords["mask"].sum(1, keepdims=True)
    runs = adm.rollout(model, policy, key=key, steps=150, episodes=1000, record=True)
    assert abs(runs.value - adm.evaluate(model, policy).value) < 4 * runs.standard_error + 1e-6
    undiscounted = adm.replace(model, discount_rate=0)
    runs = adm.rollout(undiscounted, policy, key=key, steps=150, episodes=1000, record=True)
    rate = runs.returns.sum() / runs.states.time[:, -1].sum()
    assert abs(rate - adm.evaluate(model, policy, average=True).gain) < 0.01 * abs(rewards).max()


def test_every_way_to_give_the_rates_is_one_model(float32, tmp_path):
    rates, rewards, keywords = drawn(2, 6, ends=1)
    rates[1, 1] = 0
    generator = rates - np.eye(S)[:, None] * rates.sum(-1, keepdims=True)
    matrices = [scipy.sparse.csr_array(generator[:, action]) for action in range(A)]
    listed = {"successors": np.broadcast_to(OWN[::-1], rates.shape)}
    U = exact(rates, np.full((S, A), 0.5), rewards, keywords)
    for given, more in (generator, {}), (matrices, {}), (rates[..., ::-1], listed):
        model = from_rates(given, 0 * rewards, **keywords, **more)
        adm.save(tmp_path / "m.adm", adm.replace(model, reward_rates=rewards, discount_rate=0.5))
        model = adm.load(tmp_path / "m.adm")
        assert adm.check(model).ok
        assert_exact(adm.solve(model), U)


@thorough
def test_unit_durations_give_the_ordinary_model(float32):
    world = adm.problems.hex_world()
    model = SemiMarkovMDP(world, world.rewards, np.ones((25, 6)), 0.9)
    ordinary, found = adm.solve(world), adm.solve(model)
    assert_allclose(found.U, ordinary.U, atol=1e-5)
    assert np.array_equal(found.policy, ordinary.policy) and model.states == world.states
    counts = adm.mdps.occupancy(model, found.policy)
    assert_allclose(counts, adm.mdps.occupancy(world, found.policy), atol=1e-5)


def test_a_discount_near_one_keeps_its_digits(float32):
    model = SemiMarkovMDP([[[1.0]]], [[1.0]], [[1e3]], 1 - 1e-8)
    wanted = -1 / np.expm1(1e3 * np.log1p(-1e-8))
    assert_allclose(adm.solve(adm.replace(model, rewards=[[2.0]])).value, 2 * wanted, 1e-6)


def test_with_no_discount_endless_rewards_are_an_error(float32):
    rates, rewards, keywords = drawn(0, 1)
    model = from_rates(rates, 1 + abs(rewards), **keywords)
    assert [finding.kind for finding in adm.check(model).warnings] == ["cycle"]
    assert not adm.check(adm.replace(model, discount_rate=1.0)).warnings
    with pytest.raises(RuntimeError, match=r"diverge .* average=True"):
        adm.solve(model)
    assert not adm.solve(model, throw=False).converged
    with pytest.raises(RuntimeError, match="Loosen tol"):
        adm.solve(adm.replace(model, discount_rate=1.0), tol=1e-12)


def test_bad_numbers_are_named(float32):
    rates, rewards, keywords = drawn(0, 1)
    keywords |= {"mask": np.ones((S, A), bool)}
    T, ones = rates / rates.sum(-1, keepdims=True), np.ones((S, A))

    def put(table, at, number):
        (table := table.copy())[at] = number
        return table

    for build, message in [
        (lambda: SemiMarkovMDP(T, rewards, put(ones, (2, 1), 0), 0.9), "state 2, action 1 is 0"),
        (lambda: SemiMarkovMDP(T, rewards, put(ones, (2, 1), np.nan), 0.9), "action 1 is nan"),
        (lambda: SemiMarkovMDP(T, rewards, ones[0], 0.9), r"shape \(4, 2\)"),
        (lambda: SemiMarkovMDP(T, rewards, ones, 1.5), "gamma must be in"),
        (lambda: SemiMarkovMDP(rates, rewards, ones, 0.9), "state 0, action 0 sum to"),
        (lambda: from_rates(put(rates, (1, 0, 3), -1), rewards), "1, action 0, to state 3 is -1"),
        (lambda: from_rates(put(rates, (1, 0, 3), np.inf), rewards), "to state 3 is inf"),
        (lambda: from_rates(put(rates, (1, 0, 1), -99), rewards), "action 0, the rate to the"),
        (lambda: from_rates(rates, rewards, -0.1), "discount_rate must be"),
        (lambda: from_rates(rates, rewards[0]), "reward_rates must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
    model = SemiMarkovMDP(T, rewards, ones, 0.9, **keywords)
    broken = eqx.tree_at(lambda it: it.durations, model, model.durations.at[2, 1].set(-1))
    assert [(error.kind, error.states) for error in adm.check(broken).errors] == [
        ("duration", (2,))
    ]
    with pytest.raises(RuntimeError, match="at state 2, action 1, the duration"):
        adm.solve(broken)


def test_what_would_ignore_the_durations_refuses_them(key, tmp_path):
    model, policy = from_rates(*drawn(0, 1)[:2], 0.1), [0] * S
    for call in [
        lambda: adm.mdps.value_iteration(model),
        lambda: adm.mdps.soft_value_iteration(model),
        lambda: adm.mdps.lookahead(model, np.zeros(S)),
        lambda: adm.models.to_sparse(model),
        lambda: adm.models.TimeVaryingMDP([model]),
        lambda: adm.DiscretePOMDP(mdp=model, O=np.ones((A, S, 1))),
        lambda: adm.learn(model, adm.rl.QLearning(), key=key, steps=1),
        lambda: adm.planning.MCTS(model, depth=2, simulations=2),
        lambda: adm.policy_search.ppo(model, key=key),
        lambda: adm.rl.Shaped(model, jnp.sum),
        lambda: adm.validation.with_metric(model, step=jnp.add),
        lambda: adm.validation.adversarial_search(model, policy, steps=2),
    ]:
        with pytest.raises(TypeError, match="have durations"):
            call()
    with pytest.raises(TypeError, match="finite MDP"):
        adm.save(tmp_path / "model.mdp", model)
    with pytest.raises(ValueError, match="no horizon"):
        adm.solve(model, horizon=3)


@thorough
def test_dead_ends_and_cycles_with_no_discount():
    def solved(rates, reward_rates, discount_rate=0.0):
        keywords = {"terminal": [False, False, True], "start": 0}
        return adm.solve(from_rates(rates, reward_rates, discount_rate, **keywords))

    # One action leads to a state that costs for ever, and the other ends at the rate 2.
    rates = np.zeros((3, 2, 3))
    rates[0, 0, 1], rates[0, 1, 2] = 1, 2
    assert_allclose(solved(rates, [-1, -1, 0]).U, [-1 / 2, -np.inf, 0])
    assert_allclose(jax.grad(lambda rate: solved(rates, [-1, -1, 0], rate).value)(0.0), 1 / 4)
    rates[1, :, 0] = 1
    assert_allclose(solved(rates, [1, -3, 0]).U, [1 / 2, -5 / 2, 0])
    with pytest.raises(RuntimeError, match="a cycle earns reward for ever"):
        solved(rates, [3, -1, 0])


@thorough
def test_the_command_solves_a_saved_model(tmp_path, capsys):
    rates, rewards, keywords = drawn(0, 1)
    adm.save(path := tmp_path / "m.adm", from_rates(rates, rewards, 0.1, **keywords))
    assert main(["solve", str(path), "--average"]) == 0
    [line] = (line for line in capsys.readouterr().out.splitlines() if "per unit of time" in line)
    gain = exact(rates, np.ones((S, A)), rewards, keywords, average=True)
    assert_allclose(float(line.split()[1]), gain, 1e-5)

"""`solve` on a POMDP under `jit`, `vmap` and `grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orchard import orchard

import admjax as adm
from admjax import pomdps, problems
from admjax.pomdps._controllers import slopes

# Every batch has this many models of the tiger's shape, and so shares one program.
MEMBERS = 40
ACCURACIES = np.linspace(0.6, 0.99, MEMBERS, dtype=np.float32)


def tiger_optimum(accuracy, r_listen=-1.0, r_tiger=-100.0, r_escape=10.0, gamma=0.95):
    """The best of the policies that listen until one side leads by some number of hints."""
    best = r_listen / (1 - gamma)
    for lead in range(1, 30):
        n = 2 * lead - 1
        walk = accuracy * np.eye(n, k=1) + (1 - accuracy) * np.eye(n, k=-1)
        # The rewards until a door has been opened, and the discount at which it all starts again.
        paid = np.tile([r_listen, 0.0], (n, 1))
        paid[-1] += gamma * accuracy * np.array([r_escape, gamma])
        paid[0] += gamma * (1 - accuracy) * np.array([r_tiger, gamma])
        rewards, discount = np.linalg.solve(np.eye(n) - gamma * walk, paid)[lead - 1]
        best = max(best, rewards / (1 - discount))
    return best


def tiger_slope(accuracy):
    return (tiger_optimum(accuracy + 1e-7) - tiger_optimum(accuracy - 1e-7)) / 2e-7


def model_of(T, R, O, gamma, start):
    return adm.DiscretePOMDP(T, R, O, gamma, start=start)


def tables(model):
    return model.T, model.R, model.O, model.gamma, model.start


@jax.jit
@jax.vmap
def _solved(numbers):
    def value(numbers):
        solution = adm.solve(model_of(*numbers), throw=False)
        return solution.value, solution

    return jax.grad(value, has_aux=True)(numbers)[::-1]


def solved(models):
    """The solutions, and their gradients in `tables`."""
    return _solved(jax.tree.map(lambda *each: np.stack(each), *map(tables, models)))


def member(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def assert_brackets(solution, least, most=None):
    """The optimum, which is known to lie from `least` to `most`, is within the bounds."""
    value, bound = (np.asarray(x, float) for x in (solution.value, solution.error_bound))
    assert np.all(value <= (least if most is None else most)) and np.all(value + bound >= least)


def random_model(seed, n_states=2, gamma=0.95):
    rng, stay = np.random.default_rng(seed), np.eye(n_states)[:, None]
    T = 0.8 * stay + 0.2 * rng.dirichlet([0.5] * n_states, (n_states, 3))
    R, O = rng.normal(size=(n_states, 3)), rng.dirichlet([1, 1], (3, n_states))
    return model_of(T, R, O, gamma, rng.dirichlet([1] * n_states))


def test_the_tiger_has_its_value_and_slope_at_every_accuracy(float32):
    solution, (_, _, by_O, _, _) = solved(map(problems.tiger, ACCURACIES))
    assert solution.converged.all() and solution.error_bound.max() < 0.01
    gamma = float(np.float32(0.95))
    assert_brackets(solution, [tiger_optimum(float(each), gamma=gamma) for each in ACCURACIES])
    slope = (np.asarray(by_O)[:, 0] * np.array([[[1, -1], [-1, 1]]])).sum((1, 2))
    np.testing.assert_allclose(slope, [tiger_slope(float(each)) for each in ACCURACIES], rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "bound"),
    [
        ({"gamma": 0.0}, 1e-4),
        ({"gamma": float(np.float32(0.9999))}, 10),
        ({"r_tiger": -1e9}, 0.01),
        ({"r_listen": 9999.0, "r_tiger": 9900.0, "r_escape": 10010.0}, 0.5),
        ({"r_listen": 9999.0, "r_tiger": 0.0, "r_escape": 10010.0}, 1),
        ({"r_listen": -1e-20, "r_tiger": -1e-18, "r_escape": 1e-19}, 1e-22),
        ({"r_listen": -1e25, "r_tiger": -1e27, "r_escape": 1e26}, 1e23),
        ({"r_listen": 0.0, "r_tiger": 0.0, "r_escape": 0.0}, 0),
    ],
)
def test_badly_scaled_tigers_keep_true_and_close_bounds(float32, changes, bound):
    accuracies = np.linspace(0.8, 1, MEMBERS, dtype=np.float32)
    solution, _ = solved(problems.tiger(each, **changes) for each in accuracies)
    stored = {name: float(np.float32(x)) for name, x in ({"gamma": 0.95} | changes).items()}
    assert solution.converged.all() and solution.error_bound.max() <= bound
    assert_brackets(solution, [tiger_optimum(float(each), **stored) for each in accuracies])


def controller_value(numbers, policy):
    """In float64, with each row divided by its sum unless `numbers` are float64 already."""
    if np.asarray(numbers[0]).dtype != float:
        T, R, O, gamma, start = (np.asarray(x, float) for x in numbers)
        T, O, start = (x / x.sum(-1, keepdims=True) for x in (T, O, start))
    else:
        T, R, O, gamma, start = numbers
    actions, links = policy.actions, np.eye(len(policy.actions))[policy.successors]
    chain = np.einsum("sxt,xto,xoy->xsyt", T[:, actions], O[actions], links)
    rewards = R.T[actions].ravel()
    system = np.eye(len(rewards)) - gamma * chain.reshape(len(rewards), -1)
    return start @ np.linalg.solve(system, rewards)[: len(start)]


def test_the_policy_earns_the_value_and_gives_it_its_derivatives(float32):
    models = [random_model(seed) for seed in range(MEMBERS)]
    (solution, gradients), rng = solved(models), np.random.default_rng(0)
    assert solution.converged.all()
    for index, model in enumerate(models):
        own, numbers = member(solution, index), [np.asarray(x, float) for x in tables(model)]
        assert 0 <= controller_value(tables(model), own.policy) - own.value < 1e-3
        for table, gradient in enumerate(member(gradients, index) if index < 5 else ()):
            step = 1e-7 * rng.normal(size=gradient.shape)
            up, down = (
                controller_value([*numbers[:table], moved, *numbers[table + 1 :]], own.policy)
                for moved in (numbers[table] + step, numbers[table] - step)
            )
            terms = gradient * step
            assert abs(terms.sum() - (up - down) / 2) <= 1e-4 * abs(terms).sum()
    for index in range(3):
        host = adm.solve(models[index], max_iterations=12, throw=False)
        assert_brackets(member(solution, index), host.value, host.value + host.error_bound)


def test_a_bad_member_is_flagged_and_spoils_no_other(float32):
    numbers = [np.stack([x] * MEMBERS) for x in tables(problems.tiger(0.82))]
    numbers[2][1, 0, 0], numbers[3][2], numbers[1][3], numbers[1][4, 0, 0] = 0.7, 1, 3e38, np.nan
    solution, gradients = _solved(tuple(numbers))
    bad = np.isin(np.arange(MEMBERS), [1, 2, 3, 4])
    assert np.array_equal(solution.converged, ~bad) and np.isinf(solution.error_bound[bad]).all()
    assert np.isnan(solution.value[bad]).all() and np.isnan(gradients[3][bad]).all()
    np.testing.assert_allclose(solution.value[~bad], 12.11, atol=0.005)


def test_large_models_and_bad_options_are_refused_before_any_work():
    with pytest.raises(ValueError, match=r"at most 64 states, not 257.*grad still works"):
        jax.eval_shape(adm.solve, problems.rock_sample(4, 4))
    with pytest.raises(ValueError, match=r"1000000 steps.*past its limit"):
        jax.eval_shape(functools.partial(adm.solve, horizon=10**6), problems.tiger())
    with pytest.raises(ValueError, match="max_beliefs must exceed the 2 states"):
        adm.solve(problems.tiger(), max_beliefs=2)
    with pytest.raises(TypeError, match="Did you mean 'max_beliefs'"):
        jax.eval_shape(functools.partial(adm.solve, max_belief=8), problems.tiger())
    with pytest.raises(ValueError, match="gamma < 1 or horizon="):
        pomdps.compiled_search(problems.machine_replacement())


def test_the_host_search_has_derivatives(float32):
    def value(accuracy):
        solution = adm.solve(problems.tiger(accuracy))
        return solution.value, solution

    slope, solution = jax.grad(value, has_aux=True)(0.82)
    assert solution.history is not None and solution.value == value(0.82)[0]
    assert abs(slope / tiger_slope(0.82) - 1) < 1e-4


@pytest.mark.thorough
def test_the_call_of_the_manual_in_both_modes(float32):
    def value(accuracy):
        return adm.solve(problems.tiger(accuracy=accuracy)).value

    accuracies = jnp.array([0.6, 0.82])
    expected = [tiger_slope(0.6), tiger_slope(0.82)]
    np.testing.assert_allclose(jax.vmap(jax.grad(value))(accuracies), expected, rtol=1e-3)
    np.testing.assert_allclose(jax.jacfwd(value)(0.82), expected[1], rtol=1e-3)
    with pytest.raises(RuntimeError, match="not valid"):
        jax.vmap(jax.grad(value))(accuracies + 0.3).block_until_ready()


@pytest.mark.thorough
def test_an_offset_that_the_terminal_state_lacks_leaves_the_slope_right(float32):
    def value(growth, **options):
        return adm.solve(orchard(growth, n=5, offset=1e4, fatal=True), **options).value

    with jax.enable_x64():
        slope = float(value(0.201, tol=1e-3) - value(0.199, tol=1e-3)) / 0.002
    for gradient in jax.grad(value), jax.jit(jax.grad(value)):
        assert abs(gradient(0.2) / slope - 1) < 0.02


@pytest.mark.thorough
def test_a_batch_of_policies_can_be_evaluated_and_run(float32, key):
    solution, _ = solved(map(problems.tiger, ACCURACIES))

    def earned(policy, key):
        runs = adm.rollout(policy.pomdp, policy, key=key, steps=200, episodes=200)
        exact = adm.evaluate(policy.pomdp, policy).value
        return exact, runs.value, runs.standard_error, policy.action(jnp.array([1e-3, 0.999]))

    exact, mean, error, action = jax.jit(jax.vmap(earned))(
        solution.policy, jax.random.split(key, MEMBERS)
    )
    np.testing.assert_allclose(exact, solution.value, atol=2e-3)
    # The errors are pooled, since one member may never meet its tiger in so few episodes.
    assert abs((mean - exact).sum()) < 4 * np.linalg.norm(error) and (action == 1).all()


@pytest.mark.thorough
def test_a_bound_that_is_not_close_raises(float32):
    def solve(accuracy, **options):
        return adm.solve(problems.tiger(accuracy), max_beliefs=8, **options)

    with pytest.raises(RuntimeError, match=r"between .* Raise max_beliefs"):
        solve(0.6)
    assert_brackets(solve(0.99), tiger_optimum(0.99))


@pytest.mark.thorough
def test_a_horizon_gives_a_plan_and_its_derivative():
    def solve(p_break):
        return adm.solve(problems.machine_replacement(p_break), horizon=10, tol=1e-9)

    solution, change = jax.jit(lambda p: jax.jvp(solve, (p,), (1.0,)))(0.1)
    assert abs(solution.value - 6.367161) < 1e-6 and solution.error_bound <= 1e-9
    assert (
        abs(adm.evaluate(problems.machine_replacement(), solution.policy).value - solution.value)
        < 1e-9
    )
    difference = (solve(0.1 + 1e-6).value - solve(0.1 - 1e-6).value) / 2e-6
    on_host = jax.grad(lambda p: solve(p).value)(0.1)
    np.testing.assert_allclose([change.value, on_host], difference, rtol=1e-5)


def corridor(p_slip, gamma, n=12):
    """A sparse model with rewards by outcome, whose last cell ends the episode."""
    cells = np.arange(n)[:, None, None]
    successors = np.clip(cells + np.array([[-1, 0], [1, 0]]), 0, n - 1)
    probs = jnp.broadcast_to(jnp.stack([1 - p_slip, p_slip]), successors.shape)
    rewards = np.select([successors == n - 1, successors == 0], [10.0, -1.0], -0.1)
    ends, start = np.arange(n) == n - 1, (np.arange(n) < 4) / 4
    mdp = adm.SparseMDP(successors, probs, rewards, gamma, terminal=ends, start=start)
    return adm.DiscretePOMDP(mdp=mdp, O=np.tile(np.eye(2)[(np.arange(n) % 3 == 0) * 1], (2, 1, 1)))


@pytest.mark.thorough
def test_a_sparse_model_with_an_end_and_a_discount_near_one(float32):
    model = corridor(0.2, 0.9999)
    solution, host = jax.jit(adm.solve)(model), adm.solve(model, tol=1e-5)
    assert_brackets(solution, host.value, host.value + host.error_bound)
    assert solution.error_bound < 1e-3 * solution.value


@pytest.mark.thorough
@pytest.mark.parametrize(("p_slip", "horizon"), [(0.0, None), (0.2, 15)])
def test_a_large_graph_has_the_same_derivative_from_its_visited_pairs(monkeypatch, p_slip, horizon):
    def solve(p_slip):
        return adm.solve(corridor(p_slip, 0.95), horizon=horizon)

    difference = (solve(p_slip + 1e-6).value - solve(p_slip).value) / 1e-6
    monkeypatch.setattr(slopes, "_MOST_TERMS", 0)
    change = jax.jvp(solve, (p_slip,), (1.0,))[1]
    assert abs(change.value / difference - 1) < 1e-3 and np.isnan(change.alphas).all()

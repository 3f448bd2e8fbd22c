"""The choices made for an accelerator give the CPU's answers, wherever the tests run."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import optimal_values, random_case

import admjax as adm
from admjax._numerics.xla import entrywise
from admjax._numerics.xla.backend import ACCELERATOR, CPU, backend_of, for_batch, tuned_for
from admjax._numerics.xla.programs import jit

CASE = random_case(4, terminal=1)
thorough = pytest.mark.thorough


def on_both(call):
    results = []
    for backend in CPU, ACCELERATOR:
        with tuned_for(backend):
            results.append(call())
    return results


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: CASE.sparse(0.9), id="sparse"),
        pytest.param(adm.problems.hex_world, id="dense", marks=thorough),
        pytest.param(adm.problems.cart_pole, id="cart_pole", marks=thorough),
        pytest.param(adm.problems.tiger, id="tiger", marks=thorough),
    ],
)
def test_both_backends_meet_the_same_episodes(key, build):
    options = {"key": key, "steps": 23, "episodes": 99, "record": True}
    found = on_both(lambda: adm.rollout(build(), adm.RandomPolicy(), **options))
    chex.assert_trees_all_close(*found, rtol=1e-9)


@thorough
def test_both_backends_differentiate_a_path_alike(key):
    def value(gain):
        regulator = adm.problems.simple_regulator()
        return adm.rollout(regulator, lambda _, s: gain * s, key=key, steps=7, episodes=9).value

    np.testing.assert_allclose(*on_both(lambda: jax.grad(value)(-0.5)), rtol=1e-9)


@pytest.mark.parametrize(
    ("agent", "checkpoints"),
    [
        (adm.RandomPolicy(), [301, 308, 700]),
        pytest.param(adm.rl.QLearning(), [300, 600], marks=thorough),
        pytest.param(adm.rl.DynaQ(), [30, 60], marks=thorough),
    ],
)
def test_both_backends_learn_alike(key, agent, checkpoints):
    budget = {"steps": checkpoints[-1], "checkpoints": checkpoints, "runs": 2}
    found = on_both(lambda: adm.learn(CASE.sparse(0.9), agent, key=key, **budget).history)
    chex.assert_trees_all_close(*found, rtol=1e-12)
    assert found[1].steps[0].tolist() == checkpoints


@pytest.mark.parametrize("form", ["sparse", pytest.param("dense", marks=thorough)])
@pytest.mark.parametrize(
    "solver",
    [adm.mdps.modified_policy_iteration, pytest.param(adm.mdps.value_iteration, marks=thorough)],
)
def test_an_accelerator_solves_within_its_bound(form, solver):
    # A CPU fuses the written-out sweeps across their barriers. The older code generator, which
    # these tests otherwise use, then needs memory that doubles with each sweep.
    options = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}
    with tuned_for(ACCELERATOR):
        solution = jax.jit(solver, compiler_options=options)(getattr(CASE, form)(0.9))
    bound = float(solution.error_bound)
    assert abs(np.asarray(solution.U) - optimal_values(CASE, 0.9)).max() <= bound < 1e-6


def short_work(x, table, at):
    first, _, *rest = x
    square = jnp.outer(x[::2], x[::-2]).T
    parts = jnp.concatenate([*jnp.split(x, [1])[::-1], jnp.stack(rest) * jnp.arange(2)])
    chosen = jnp.where(x > first, x, -jnp.inf).max(), x[at], table[at].sum(), (x > 0).any()
    return chosen, square.sum(0), parts, jax.nn.log_softmax(x), jnp.sort(x), x.astype(int) << 1


@pytest.mark.parametrize("at", [0, 3, 9, -1])
def test_written_out_work_gives_the_same_numbers(at):
    rng = np.random.default_rng(abs(at))
    inputs = rng.normal(size=4), rng.normal(size=(5, 3)), np.int32(at)
    program = jax.make_jaxpr(short_work)(*inputs)
    found = map(entrywise.whole, entrywise.evaluate(program, *inputs))
    expected = jax.tree.leaves(jax.jit(short_work)(*inputs))
    chex.assert_trees_all_close(list(found), expected, rtol=1e-12)


def test_a_batch_that_fills_an_accelerator_reads_no_more_than_it_must():
    with tuned_for(ACCELERATOR):
        for members, probes in (4096, True), (2**20, False):
            with for_batch(members):
                assert backend_of().wide_probes == probes


@jit
def cubed_if_for_cpu(x, count):
    """`x**3` with the CPU's choices, and 0 with any others."""
    power = jax.lax.fori_loop(0, 2, lambda _, power: power * x, x)
    return power * (backend_of().platform == "cpu"), count + 1


@pytest.fixture
def claimed_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_the_default_device_decides_the_choices(claimed_gpu):
    assert not backend_of().whole_loop
    for device in "cpu", jax.devices("cpu")[0]:
        with jax.default_device(device):
            assert backend_of().whole_loop


def test_small_work_goes_to_the_cpu_unless_a_device_was_chosen(claimed_gpu):
    assert [cubed_if_for_cpu(np.ones(size), 0)[0][0] for size in (8, 10**5)] == [1, 0]
    with tuned_for(ACCELERATOR):
        assert cubed_if_for_cpu(np.ones(8), 0)[0][0] == 0


@pytest.mark.parametrize(("runs", "platform"), [(1, "cpu"), (4096, "accelerator")])
def test_a_simulation_is_placed_by_how_many_runs_it_has(claimed_gpu, key, runs, platform):
    traced_for = []

    def policy(key, state):
        traced_for.append(backend_of().platform)
        return state % 2

    adm.learn(adm.problems.river_swim(), policy, key=key, steps=4, runs=runs)
    assert traced_for[-1] == platform


def test_under_jit_the_choices_are_those_of_where_it_runs(claimed_gpu):
    def cube(x):
        return cubed_if_for_cpu(x, 0)[0]

    x = np.array([1.0, 2.0])
    ways = cube, jax.grad(cube), jax.jacfwd(cube), jax.hessian(cube), jax.grad(jax.grad(cube))
    found = jax.jit(lambda x: [jax.vmap(way)(x) for way in ways])(x)
    np.testing.assert_allclose(found, [x**3, 3 * x**2, 3 * x**2, 6 * x, 6 * x])


@pytest.mark.parametrize("call", ["learn", pytest.param("gradients", marks=thorough)])
def test_lowering_for_cuda_gives_the_accelerators_program(key, call):
    model = CASE.sparse(0.9)

    def learn(scale):
        problem = adm.replace(model, gamma=scale[0])
        return adm.learn(problem, adm.rl.QLearning(), key=key, steps=300, runs=3).total_reward

    def gradients(scale):
        def value(scale):
            return adm.solve(adm.replace(model, rewards=scale * model.rewards)).value

        return jax.vmap(jax.grad(value))(scale)

    def lowered(platform):
        traced = jax.jit({"learn": learn, "gradients": gradients}[call]).trace(np.full(2, 0.9))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    with tuned_for(ACCELERATOR):
        loops = lowered("cuda").count("stablehlo.while")
    crossed = lowered("cuda")
    assert "one_kernel" in lowered("cpu") and "one_kernel" not in crossed
    # A derivative's own copy of the solve is merged only by the compiler.
    assert crossed.count("stablehlo.while") in range(loops, 2 * loops + 1)

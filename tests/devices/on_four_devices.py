"""Tests that need four devices. `test_devices.py` runs them in a process that has them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from reference import A, S, optimal_values, policy_values, random_case
from scipy import sparse

import admjax as adm
from admjax._numerics.xla.backend import ACCELERATOR, CPU
from admjax.mdps._host import choice
from admjax.models._operators import base, build
from admjax.models._operators import listed as listing

thorough = pytest.mark.thorough
# Its 6 states leave one of four devices with none.
CASE = random_case(4, terminal=1)


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("rows", "columns"))


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    """A solve on a mesh is compared with the same method on one device, not with the host's."""
    ways = choice.Way.DEVICE, choice.Way.DEVICE_FIRST
    monkeypatch.setattr(choice, "way_for", lambda problem, average: ways[average])


@pytest.fixture
def listed(monkeypatch):
    """Treat any table-free problem as too large to tabulate, and to list at once."""
    monkeypatch.setattr(build, "_MOST_TABULATED", 0)
    monkeypatch.setattr(base, "_CHUNK_OUTCOMES", 10)
    jax.clear_caches()
    yield monkeypatch
    jax.clear_caches()


def agreed(function, mesh, rtol=1e-12):
    """The result on the mesh, once it has matched the one without."""
    shared, alone = function(mesh), function(None)
    assert jax.tree.structure(shared) == jax.tree.structure(alone)
    for ours, theirs in zip(*map(jax.tree.leaves, (shared, alone)), strict=True):
        assert (np.shape(ours), jnp.result_type(ours)) == (
            np.shape(theirs),
            jnp.result_type(theirs),
        )
        np.testing.assert_allclose(ours, theirs, rtol, atol=rtol)
    return shared


def episodes(mesh, key, policy=None, count=7):
    policy = adm.RandomPolicy() if policy is None else policy
    options = {"steps": 5, "episodes": count, "record": True, "mesh": mesh}
    return adm.rollout(CASE.sparse(0.9), policy, key=key, **options)


def test_episodes_agree_and_a_fault_names_its_place(mesh, key):
    policy = CASE.mask.argmax(1)
    runs = agreed(lambda mesh: episodes(mesh, key, policy), mesh)
    assert len(runs.returns.devices()) == 4 and np.ptp(runs.returns) > 0
    state = int(np.asarray(runs.states)[:, 0].min())
    with pytest.raises(RuntimeError, match=f"action 7 in state {state}"):
        episodes(mesh, key, np.where(np.arange(S) == state, 7, policy))


def test_runs_agree(mesh, key):
    def learned(mesh, memory=None):
        options = {"steps": 30, "runs": 3, "checkpoints": 2, "memory": memory, "mesh": mesh}
        return adm.learn(CASE.sparse(0.9), adm.rl.QLearning(), key=key, **options)

    assert np.ptp(agreed(learned, mesh).total_reward) > 0


@pytest.mark.parametrize("backend", [CPU, ACCELERATOR], ids=["cpu", "gpu"])
@pytest.mark.parametrize("count", [1, 5, 8])
def test_a_batch_is_split_and_keeps_its_order(mesh, monkeypatch, backend, count):
    monkeypatch.setattr("admjax.core._devices.batch.backend_of", lambda *_: backend)
    table = jax.device_put(np.arange(2.0 * count).reshape(2, count), jax.devices()[3])
    found = adm.batch(lambda column, x: column * x, (1, None), mesh=mesh)(table, 3.0)
    np.testing.assert_array_equal(found, 3 * np.asarray(table).T)
    assert found.addressable_shards[0].data.shape == (2 if count == 8 else count, 2)


def test_an_error_on_one_device_stops_them_all(mesh):
    def total(values):
        lookahead = lambda U: adm.mdps.lookahead(CASE.dense(0.9), U)  # noqa: E731
        return adm.batch(lookahead, mesh=mesh)(values)[:, CASE.mask].sum()

    total, values = jax.jit(total), np.zeros((5, S))
    values[4, 2] = np.nan
    with pytest.raises(RuntimeError, match="state 2"):
        total(values).block_until_ready()
    np.testing.assert_allclose(total(np.zeros((5, S))), 5 * CASE.R[CASE.mask].sum())


def test_a_sparse_solve_agrees_and_is_certified(mesh):
    solution = agreed(lambda mesh: adm.solve(CASE.sparse(0.9), mesh=mesh), mesh)
    assert abs(np.asarray(solution.U) - optimal_values(CASE, 0.9)).max() <= float(
        solution.error_bound
    )


def test_a_table_free_solve_agrees_and_a_fault_names_its_place(mesh, listed):
    case = CASE._replace(mask=np.ones((S, A), bool))
    agreed(lambda mesh: adm.solve(case.table_free(0.9), horizon=3, mesh=mesh), mesh)
    successors = case.successors.copy()
    successors[4, 1] = S
    with pytest.raises(RuntimeError, match="at state 4, action 1"):
        adm.solve(case._replace(successors=successors).table_free(0.9), horizon=3, mesh=mesh)


def test_what_cannot_be_shared_is_refused(mesh, key):
    with pytest.raises(ValueError, match="this one is dense"):
        adm.solve(CASE.dense(0.9), mesh=mesh)
    with pytest.raises(ValueError, match="Gauss-Seidel"):
        adm.mdps.gauss_seidel_value_iteration(CASE.sparse(0.9), mesh=mesh)
    with pytest.raises(TypeError, match=r"must be a jax\.sharding\.Mesh"):
        episodes(jax.devices(), key)
    with pytest.raises(ValueError, match="outermost"):
        adm.batch(adm.batch(jnp.sin, mesh=mesh), mesh=mesh)(np.ones((4, 4)))
    with jax.set_mesh(jax.make_mesh((4,), ("x",))), pytest.raises(ValueError, match="another"):
        adm.batch(jnp.sin, mesh=mesh)(np.ones(4))


def test_a_caller_with_explicit_axes_gets_explicit_results(mesh):
    x = jax.device_put(np.arange(6.0), NamedSharding(mesh, PartitionSpec("rows")))

    def shifted(x):
        return adm.batch(jnp.square, mesh=mesh)(x) + x

    with jax.set_mesh(mesh):
        eager = shifted(x)
    for found in eager, jax.jit(shifted)(x):
        np.testing.assert_array_equal(found, [0, 2, 6, 12, 20, 30])


@thorough
@pytest.mark.parametrize("form", ["sparse", "table_free"])
@pytest.mark.parametrize(
    "solve",
    [
        lambda model, **mesh: adm.solve(model(0.9), max_seconds=60, progress=True, **mesh),
        lambda model, **mesh: adm.solve(model(1.0), **mesh),
        lambda model, **mesh: adm.solve(model(0.9), average=True, **mesh),
        lambda model, **mesh: adm.mdps.backward_induction(
            model(1.0), horizon=4, trace=True, **mesh
        ),
        lambda model, **mesh: adm.mdps.soft_value_iteration(model(0.9), initial=np.ones(S), **mesh),
        lambda model, **mesh: adm.mdps.policy_iteration(model(0.9), trace=True, **mesh),
        lambda model, **mesh: adm.evaluate(model(0.9), adm.RandomPolicy(), **mesh),
        lambda model, **mesh: adm.validation.robust_dynamic_programming([model(0.9)] * 2, **mesh),
    ],
    ids=["timed", "total", "average", "horizon", "soft", "policies", "evaluate", "robust"],
)
def test_every_criterion_and_method_agrees(mesh, listed, form, solve):
    case = CASE._replace(rewards=-abs(CASE.rewards))
    assert agreed(lambda mesh: solve(getattr(case, form), mesh=mesh), mesh, 1e-9).converged


@thorough
def test_a_chain_that_is_listed_at_every_sweep(mesh, listed):
    listed.setattr(listing, "_MOST_STORED_OUTCOMES", 0)
    policy = CASE.mask.argmax(1)
    found = adm.evaluate(CASE.table_free(0.9), policy, mesh=mesh)
    assert abs(np.asarray(found.U) - policy_values(CASE, 0.9, policy)).max() <= float(
        found.error_bound
    )


@thorough
@pytest.mark.parametrize("n", [400, 401])
def test_rows_with_overflow(mesh, precision, n):
    rng = np.random.default_rng(0)
    ring = sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n)
    wide = rng.dirichlet(np.ones(n), 2)
    jump = sparse.vstack([wide[:1], sparse.eye_array(n - 2, n), wide[1:]])
    model = adm.models.from_scipy([ring, jump], rng.random((n, 2)) + np.array([[0, 1]]), 0.9)
    assert model.overflow is not None
    shared, alone = adm.solve(model, mesh=mesh), adm.solve(model)
    assert abs(shared.U - alone.U).max() <= shared.error_bound <= 2 * alone.error_bound
    assert shared.Q.addressable_shards[0].data.shape == (100 if n == 400 else n, 2)


@thorough
def test_a_lattice_is_listed(mesh):
    problem = adm.problems.collision_avoidance(h_max=20)
    shared, alone = adm.solve(problem, mesh=mesh), adm.solve(problem)
    assert abs(shared.U - alone.U).max() <= shared.error_bound + alone.error_bound < 1e-9


@thorough
@pytest.mark.parametrize("form", ["sparse", "table_free"])
def test_derivatives_and_vmap_pass_through_a_solve(mesh, listed, form):
    def value(scale, mesh):
        case = CASE._replace(rewards=CASE.rewards * scale[0])
        return adm.solve(getattr(case, form)(scale[1]), mesh=mesh).value

    scales = jnp.array([[2, 0.9], [1, 0.5]])
    agreed(lambda mesh: jax.grad(value)(scales[0], mesh), mesh, 1e-7)
    agreed(lambda mesh: jax.jit(jax.vmap(lambda scale: value(scale, mesh)))(scales), mesh)


@thorough
def test_a_sweep_of_solves_is_differentiable_and_names_a_fault(mesh):
    def total(gammas, mesh):
        return adm.batch(lambda g: adm.solve(CASE.dense(g)).value, mesh=mesh)(gammas).sum()

    agreed(lambda mesh: jax.grad(total)(jnp.array([0.3, 0.5, 0.9]), mesh), mesh)
    with pytest.raises(RuntimeError, match=r"not 1\.5"):
        jax.grad(total)(jnp.array([0.3, 1.5, 0.9]), mesh)


@thorough
def test_results_go_on_to_other_calls_and_other_meshes(mesh, key, float32):
    model, pair = CASE.sparse(0.9), Mesh(jax.devices()[2:], ("pair",))
    policy = adm.solve(model, mesh=mesh).policy
    runs = agreed(lambda mesh: episodes(mesh, key, policy, 8), pair, 1e-6)
    assert runs.states.addressable_shards[0].data.shape == (4, 6)

    def learned(mesh, memory=None):
        options = {"episodes": 3, "episode_steps": 9, "runs": 8, "memory": memory, "mesh": mesh}
        return adm.learn(model, adm.rl.QLearning(), key=key, progress=True, **options)

    agreed(lambda mesh: learned(mesh, learned(mesh).memory).policy, mesh, 1e-6)


@thorough
@pytest.mark.parametrize("max_order", [8, 9])
def test_the_memory_of_a_device_falls(mesh, max_order):
    problem = adm.problems.perishable_inventory(max_order=max_order)

    def scratch(mesh):
        solving = jax.jit(lambda: adm.solve(problem, mesh=mesh).U)
        return solving.lower().compile().memory_analysis().temp_size_in_bytes

    assert scratch(mesh) < 0.4 * scratch(None)

"""What the package asks of XLA, and how it chooses by device."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax._numerics.xla import one_kernel
from admjax._numerics.xla.backend import backend_of
from admjax._numerics.xla.batching import one_at_a_time
from admjax._numerics.xla.mesh import on_mesh
from admjax._numerics.xla.programs import filter_jit, jit
from admjax._numerics.xla.tracing import is_outermost, under_jit


def test_only_staging_counts_as_under_jit():
    seen = []

    def look(x):
        seen.append((is_outermost(), under_jit()))
        return x

    look(1.0), jax.grad(look)(1.0), jax.jit(look).trace(1.0)
    assert seen == [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize(("platform", "in_turn"), [("cpu", True), ("cuda", False)])
def test_the_lapack_guard_follows_the_platform_that_is_compiled_for(monkeypatch, platform, in_turn):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if in_turn else "cpu")
    roots = jax.jit(jax.vmap(jax.vmap(one_at_a_time(jnp.linalg.cholesky))))
    text = roots.trace(np.ones((2, 5, 3, 3))).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.while") == 2 * in_turn


def test_the_lapack_guard_keeps_shared_arguments_and_derivatives():
    rng = np.random.default_rng(0)
    matrices, side = rng.random((2, 3, 3)) + 3 * np.eye(3), rng.random(3)

    def both(solve):
        each = jax.vmap(solve, (0, None))
        return jax.jvp(lambda matrices: each(matrices, side), (matrices,), (matrices**2,))

    found = jax.jit(lambda: (both(one_at_a_time(jnp.linalg.solve)), both(jnp.linalg.solve)))()
    chex.assert_trees_all_close(*found, rtol=1e-12)


# Wide enough that work on it is not sent to the CPU for being small.
WIDE = np.ones(4096)


@pytest.fixture
def on_cpu(monkeypatch):
    """An array that is committed to the CPU, on a machine that claims a GPU as its default."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    return jax.device_put(WIDE, jax.devices("cpu")[0])


def is_traced_for_cpu(x):
    return jnp.full_like(x, backend_of().platform == "cpu")


def test_a_committed_array_or_a_mesh_decides_the_backend(on_cpu):
    with jax.default_device(jax.devices("cpu")[0]):
        loose = jnp.ones(4)
    assert backend_of(loose, WIDE, "text").platform == "accelerator"
    assert backend_of({"x": [loose, on_cpu]}).platform == "cpu"
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("devices",))
    assert on_mesh(lambda mesh: backend_of().platform, mesh) == "cpu"


def test_a_program_is_traced_once_for_each_backend(on_cpu):
    inner = jax.jit(is_traced_for_cpu)
    chex.clear_trace_counter()
    program = jit(chex.assert_max_traces(lambda x: inner(x), n=2))
    assert [program(x)[0] for x in (on_cpu, WIDE) * 2] == [1, 0, 1, 0]
    assert backend_of().platform == "accelerator"


def test_a_bare_function_and_a_batch_follow_the_data_too(on_cpu):
    apply = filter_jit(lambda function, x: function(x))
    assert [apply(is_traced_for_cpu, x)[0] for x in (on_cpu, WIDE)] == [1, 0]
    assert [adm.batch(is_traced_for_cpu)(x)[0] for x in (on_cpu, WIDE)] == [1, 0]


def test_tracers_follow_the_arrays_beside_them_but_not_constants(on_cpu):
    program = jit(lambda scale, x: scale * is_traced_for_cpu(x)[0])
    assert jax.grad(program)(1.0, on_cpu) == 1
    assert jax.jit(lambda scale: program(scale, on_cpu))(1.0) == 0


def operations_run(program, table, folder):
    """How many operations XLA's runtime dispatches in one call, by its profiler's count."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        program(table).block_until_ready()
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    return sum("fusion" in event.name for event in events)


def test_a_marked_loop_runs_as_one_kernel(tmp_path):
    def loop(table):
        def update(step, table):
            row = jax.lax.dynamic_index_in_dim(table, step % 64)
            return jax.lax.dynamic_update_index_in_dim(table, jnp.sin(row), step % 63, 0)

        return jax.lax.fori_loop(0, 100, update, table)

    # XLA marks some loops by itself.
    options = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
    table = jax.device_put(np.ones((64, 64)), jax.devices("cpu")[0])
    marked, plain = (
        jax.jit(way).lower(table).compile(options)
        for way in (lambda table: one_kernel.as_one_kernel(loop, table), loop)
    )
    attribute = re.compile(r' call\(.*xla_cpu_small_call="true"')
    assert attribute.search(marked.as_text()) and not attribute.search(plain.as_text())
    chex.assert_trees_all_close(marked(table), plain(table), rtol=1e-12)
    # An attribute that XLA does not know would survive too.
    assert operations_run(marked, table, tmp_path / "marked") == 0
    assert operations_run(plain, table, tmp_path / "plain") >= 100

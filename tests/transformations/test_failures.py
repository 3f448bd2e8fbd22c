"""Errors where a program cannot, or need not, call Python."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations.calls import CALLS

import admjax as adm
from admjax._numerics.control import run_if
from admjax._numerics.xla.callbacks import ask_host
from admjax._numerics.xla.programs import Program, jit
from admjax.core._errors import raise_if

pytestmark = pytest.mark.usefixtures("float32")


def walk(start, limit):
    """Adds 1 six times. A check in each kind of control flow refuses a total past `limit`."""

    def checked(place, total):
        raise_if(total > limit, f"{place} met {{:g}}".format, total)
        return total + 1

    def step(total, _):
        total = lax.cond(total % 2 == 0, lambda: checked("even", total), lambda: total + 1)
        return total, total

    total, totals = lax.scan(step, checked("start", start), length=3)
    more = lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, checked("while", c[1])), (0, total)
    )
    return more[1], totals


WALK = jit(walk)


@pytest.mark.parametrize(
    ("limit", "message"), [(-1, "start met 0"), (1, "even met 2"), (3, "while met 4")]
)
def test_an_outermost_call_raises_its_first_failure_on_the_host(limit, message):
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(WALK(0.0, 9))) == (6, [2, 3, 4])
    with pytest.raises(RuntimeError) as caught:
        WALK(0.0, limit)
    assert caught.value.args == (message,)
    assert isinstance(WALK, Program)
    [entry] = WALK.entries.values()
    assert "callback" not in entry.outermost.lower(None, 0.0, limit).as_text()


def test_a_failure_ends_long_work():
    @jit
    def endless(first, later):
        def trip(count):
            raise_if(count == later, lambda: "later")
            return count + 1

        raise_if(first, lambda: "first")
        return lax.while_loop(lambda count: count != 0.5, trip, 0.0)

    for arguments, message in ((True, -1.0), "first"), ((False, 9.0), "later"):
        with pytest.raises(RuntimeError, match=message):
            endless(*arguments)


def rooted(x):
    return run_if(x > 1, lambda x: ask_host(np.sqrt, x, x, optional=True), x)


def test_a_program_gets_its_callback_back_once_it_needs_it():
    program = jit(rooted)
    assert [program(np.float32(x)) for x in (0.5, 9, 16, 0.25)] == [0.5, 3, 4, 0.25]
    assert jax.export.export(jax.jit(rooted))(np.float32(9)).call(np.float32(9)) == 9


def test_callbacks_need_no_cpu_backend(monkeypatch):
    """As under `JAX_PLATFORMS=cuda`."""
    find = jax.local_devices

    def local_devices(*positional, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return find(*positional, backend=backend)

    monkeypatch.setattr("jax._src.xla_bridge.local_devices", local_devices)
    with pytest.raises(Exception, match="local CPU device"):
        jax.jit(lambda: jax.pure_callback(np.sqrt, np.float32(0), np.float32(1)))().item()
    with pytest.raises(Exception, match="even met 2"):
        jax.block_until_ready(jax.jit(jax.vmap(walk))(np.zeros(2), np.array([9, 1])))
    assert jax.jit(jax.vmap(rooted))(np.array([0.5, 9])).tolist() == [0.5, 3]


def test_an_exported_program_gives_nan_for_an_error():
    def call(start, limit):
        return jax.jvp(lambda start: WALK(start, limit)[1].sum(), (start,), (1.0,))

    run = jax.export.export(jax.jit(call))(np.float32(0), np.int32(9)).call
    assert run(np.float32(0), np.int32(9)) == (9, 3)
    for limit in -1, 1, 3:
        assert np.isnan(run(np.float32(0), np.int32(limit))).all()


@pytest.mark.thorough
def test_an_exported_solve_is_right_or_blank():
    def solve(x):
        found = CALLS["solve"](x)
        return found.value, found.policy, found.converged

    run = jax.export.export(jax.jit(solve))(np.float32(1)).call
    value, policy, converged = run(np.float32(2))
    assert value == pytest.approx(2 * 1.73 / 0.109) and policy.tolist() == [0, 1] and converged
    value, policy, converged = run(np.float32(np.inf))
    assert np.isnan(value) and policy.tolist() == [-1, -1] and not converged


def test_a_clock_cannot_be_exported():
    def solve(x):
        return adm.solve(adm.DiscreteMDP([[[1.0]]], jnp.full((1, 1), x), 0.5), max_seconds=1).value

    with pytest.raises(NotImplementedError, match="max_seconds"):
        jax.export.export(jax.jit(solve))(np.float32(1))


def test_a_public_function_is_one_object_and_pickles():
    assert adm.load is adm.io.load
    for function in adm.solve, adm.load, adm.mdps.value_iteration:
        assert pickle.loads(pickle.dumps(function)) is function

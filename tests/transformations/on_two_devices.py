"""Values and gradients on a mesh, against closed forms. `test_processes.py` runs this file."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from transformations.calls import CALLS

from admjax._numerics.xla.programs import filter_jit
from admjax.core._errors import raise_if

pytestmark = pytest.mark.usefixtures("float32")

SCALES = np.array([1, 2, 3, 4], np.float32)
# Each call is linear in the scale of its rewards, so its value at 1 is its slope too.
AT_ONE = {
    # Run while sound, and repair when broken.
    "solve": np.linalg.solve(np.eye(2) - 0.9 * np.array([[0.9, 0.1], [1, 0]]), [2, -3])[0],
    "rollout": (1 - 0.9**10) / (1 - 0.9),
    "rl.QLearning": 20,
    # (ad - bc) / (a - b - c + d), for a zero-sum game with no saddle point.
    "games.nash_equilibrium": 1 / 7,
}


def number(name):
    field = "total_reward" if name == "rl.QLearning" else "value"
    return lambda x: getattr(CALLS[name](x), field).ravel()[0]


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("d",), axis_types=(kind,))


def mapped(function, in_specs=None):
    in_specs = P("d") if in_specs is None else in_specs
    return jax.shard_map(function, mesh=mesh_of(), in_specs=in_specs, out_specs=P("d"))


def sharded_input(call):
    return jax.jit(jax.vmap(call))(jax.device_put(SCALES, NamedSharding(mesh_of(), P("d"))))


def shard_map(call):
    return jax.jit(mapped(jax.vmap(call)))(SCALES)


def explicit_axis(call):
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        return jax.jit(jax.vmap(call))(jax.device_put(SCALES, NamedSharding(mesh, P("d"))))


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        (sharded_input, "games.nash_equilibrium"),
        (sharded_input, "rl.QLearning"),
        (shard_map, "rl.QLearning"),
        (explicit_axis, "rl.QLearning"),
    ],
)
def test_values(mode, name):
    np.testing.assert_allclose(mode(number(name)), AT_ONE[name] * SCALES, rtol=1e-4)


@pytest.mark.parametrize(("mode", "name"), [(shard_map, "solve"), (explicit_axis, "rollout")])
def test_slopes(mode, name):
    value, slope = mode(jax.value_and_grad(number(name)))
    np.testing.assert_allclose(value, AT_ONE[name] * SCALES, rtol=1e-4)
    np.testing.assert_allclose(slope, AT_ONE[name], rtol=1e-4)


@filter_jit
def thrice(function, *arguments):
    """A loop whose carry starts the same on every device."""
    return lax.scan(lambda total, _: (total + function(*arguments), None), 0.0, length=3)[0]


WAYS = {
    "arguments": lambda shared, own: thrice(jnp.multiply, shared, own),
    "captures_shared": lambda shared, own: thrice(lambda x: shared * x, own),
    "captures_own": lambda shared, own: thrice(lambda x: x * own, shared),
    "captures_both": lambda shared, own: thrice(lambda: shared * own),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_of_a_shared_number_adds_up_the_devices(way):
    each = mapped(jax.vmap(WAYS[way], (None, 0)), (P(), P("d")))
    total = jax.value_and_grad(lambda *both: each(*both).sum(), (0, 1))
    value, (shared, own) = jax.jit(total)(np.float32(5), SCALES)
    assert (value, shared, own.tolist()) == (150, 30, [15] * 4)


def test_a_result_that_reads_the_device_is_known_to_vary():
    def index():
        return thrice(lambda: lax.axis_index("d").astype(float))[None]

    assert jax.jit(mapped(index, ()))().tolist() == [0, 3]
    with pytest.raises(ValueError, match="replicat"):
        jax.shard_map(index, mesh=mesh_of(), in_specs=(), out_specs=P())()


def test_shard_map_needs_no_jit():
    assert mapped(jax.vmap(lambda x: thrice(jnp.square, x)))(SCALES).tolist() == [3, 12, 27, 48]


@pytest.mark.parametrize("mode", [sharded_input, explicit_axis])
def test_the_first_member_to_fail_is_named(mode):
    def checked(x):
        raise_if(x > 2, "{} is too large".format, x)
        return x

    with pytest.raises(Exception, match=r"3\.0 is too large"):
        mode(checked).block_until_ready()

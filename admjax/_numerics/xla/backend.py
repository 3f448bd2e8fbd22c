"""The choices that depend on the kind of device. None of them changes what an answer means."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
from jax.extend.backend import backends
from jax.sharding import Mesh
from jaxtyping import PyTree

from ..arrays import is_traced
from .tracing import under_jit


class Backend(NamedTuple):
    """How to shape the work for one kind of device.

    Attributes:
        whole_loop: Compile a loop of small operations into one kernel.
        members_in_turn: Take the members of a batch one after another, with a share for each core.
        fixed_loops: Give inner loops a fixed length. An accelerator waits for the host at every
            test of any other loop.
        first_sweeps, sweeps_per_check: The sweeps of a policy before its first test for
            convergence, and between later ones. A few often do, if the chain mixes well.
        shortlists: Back a large model up over only its best actions, between full backups.
        block_size: How many states a search works on at once.
        copies_transposes: Give a matrix product a transposed copy, since its fast kernels take no
            transposed left side.
    """

    platform: str
    whole_loop: bool
    members_in_turn: bool
    fixed_loops: bool
    first_sweeps: int
    sweeps_per_check: int
    shortlists: bool
    block_size: int
    copies_transposes: bool


CPU = Backend(
    "cpu",
    whole_loop=True,
    members_in_turn=True,
    fixed_loops=False,
    first_sweeps=4,
    sweeps_per_check=8,
    shortlists=True,
    block_size=2**16,
    copies_transposes=True,
)
ACCELERATOR = Backend(
    "accelerator",
    whole_loop=False,
    members_in_turn=False,
    fixed_loops=True,
    first_sweeps=16,
    sweeps_per_check=16,
    shortlists=False,
    block_size=2**20,
    copies_transposes=False,
)


def backend_of(*data: PyTree) -> Backend:
    """The choices for the device on which JAX would compute with `data`.

    That is the device of a mesh or of a committed array, and otherwise the default one. A program
    is traced `beside` its arguments, so the code in it need pass nothing.
    """
    device = _other_device(data)
    return CPU if (device.platform if device else default_platform()) == "cpu" else ACCELERATOR


def beside(*data: PyTree) -> contextlib.AbstractContextManager[Any]:
    """A context whose default device is of the kind that `data` is on.

    The default device is in the key of all JAX's caches, so no trace serves another kind.
    """
    device = _other_device(data)
    return jax.default_device(device) if device else contextlib.nullcontext()


def default_platform() -> str:
    """JAX's name for the kind of the default device, such as "cpu" or "gpu"."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen)


def _other_device(data: PyTree) -> Any:
    """The device that `data` is tied to, if it is not of the default kind."""
    default = default_platform()
    if default == "cpu" and _has_one_platform():
        return None
    for leaf in jax.tree.leaves(data):
        if isinstance(leaf, Mesh):
            return _unless_on(default, leaf.local_devices)
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            device = _unless_on(default, leaf.sharding.addressable_devices)
            # Under `jit` a concrete array is a constant, which goes wherever the program runs.
            return None if device is None or under_jit() else device
    return None


@functools.cache
def _has_one_platform() -> bool:
    return len(backends()) == 1


def _unless_on(platform: str, devices: Any) -> Any:
    device = next(iter(devices), None)
    return device if device and device.platform != platform else None

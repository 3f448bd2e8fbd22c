"""The choices that depend on the kind of device. None of them changes what an answer means."""

import contextlib
import functools
from collections.abc import Iterator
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
        steps_per_turn: The most steps to write out in one turn of a loop.
        block_steps: The least and the most steps of a simulation whose noise is drawn at once.
        wide_probes: Search a short row by many reads at once, which saves a kernel but reads more.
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
    steps_per_turn: int
    block_steps: tuple[int, int]
    wide_probes: bool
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
    steps_per_turn=1,
    block_steps=(4, 256),
    wide_probes=False,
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
    steps_per_turn=10,
    block_steps=(10, 200),
    wide_probes=True,
    first_sweeps=16,
    sweeps_per_check=16,
    shortlists=False,
    block_size=2**20,
    copies_transposes=False,
)


# About half the threads that an H100 holds at once.
_FILLS_ACCELERATOR = 2**17

# Within `with tuned_for(backend)`, code is traced with those choices. JAX's caches know of it.
tuned_for = jax.make_user_context(None)


def backend_of(*data: PyTree) -> Backend:
    """The choices for the device on which JAX would compute with `data`.

    That is the device of a mesh or of a committed array, and otherwise the default one. A program
    is traced `beside` its arguments, so the code in it need pass nothing.
    """
    if tuned_for.value:
        return tuned_for.value
    device = _other_device(data)
    return CPU if (device.platform if device else default_platform()) == "cpu" else ACCELERATOR


def beside(*data: PyTree) -> contextlib.AbstractContextManager[Any]:
    """A context that is tuned for the kind of device that `data` is on, and has it as default."""
    if device := _other_device(data):
        return on_device(device)
    return contextlib.nullcontext() if tuned_for.value else tuned_for(backend_of())


@contextlib.contextmanager
def on_device(device: Any) -> Iterator[None]:
    """A context that is tuned for this device, and has it as default."""
    with jax.default_device(device), tuned_for(CPU if device.platform == "cpu" else ACCELERATOR):
        yield


def spare_cpu(*data: PyTree) -> Any:
    """The CPU, if the work would go to an accelerator that the user has not chosen."""
    if default_platform() == "cpu" or jax.default_device.value or "cpu" not in backends():
        return None
    is_placed = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(data))
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return None if is_placed or has_mesh else jax.local_devices(backend="cpu")[0]


def for_batch(members: int) -> contextlib.AbstractContextManager[Any]:
    """A context for tracing so many members. Once they fill a GPU, work counts and launches not."""
    backend = backend_of()
    if backend.wide_probes and members >= _FILLS_ACCELERATOR:
        return tuned_for(backend._replace(wide_probes=False))
    return contextlib.nullcontext()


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

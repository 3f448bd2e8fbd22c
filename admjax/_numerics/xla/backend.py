"""The choices that depend on the kind of device. None of them changes what an answer means."""

from typing import NamedTuple

import jax
from jaxtyping import PyTree


class Backend(NamedTuple):
    """How to shape the work for one kind of device.

    Attributes:
        whole_loop: Compile a loop of small operations into one kernel.
        members_in_turn: Take the members of a batch one after another, with a share for each core.
        fixed_loops: Give inner loops a fixed length. An accelerator waits for the host at every
            test of any other loop.
        first_sweeps, sweeps_per_check: The sweeps of a policy before its first test for
            convergence, and between later ones. A few often do, if the chain mixes well.
        shortlists: Back a large dense model up over only its best actions, between full backups.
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
    """The choices for the default device."""
    chosen = jax.default_device.value or jax.default_backend()
    return CPU if getattr(chosen, "platform", chosen) == "cpu" else ACCELERATOR

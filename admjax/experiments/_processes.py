"""Several processes on one experiment. All run the batches, and one alone sees the folder."""

import hashlib
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from ..core._devices import failing_together, first_message
from ._config import Config


def is_writer(mesh: Mesh | None) -> bool:
    """Whether this process has the mesh's first device."""
    return mesh is None or mesh.devices.flat[0].process_index == jax.process_index()


def by_the_writer(mesh: Mesh | None, action: Callable[..., object], *arguments: object) -> bool:
    """Act in one process. All get the truth of its result, or its error."""
    with failing_together(mesh):
        answer = is_writer(mesh) and bool(action(*arguments))
    if mesh is None or not mesh.is_multi_process:
        return answer
    return bool(first_message(mesh, "yes" if answer else ""))


def require_one_config(mesh: Mesh | None, config: Config) -> None:
    """Refuse to mix the work of processes that read different files."""
    if mesh is not None and mesh.is_multi_process:
        own = hashlib.sha256(repr(config).encode()).hexdigest()
        first = first_message(mesh, own)
        with failing_together(mesh):
            if own != first:
                raise ValueError(f"Process {jax.process_index()} was given another config.")

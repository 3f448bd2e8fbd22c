"""Compiling for an H100 on a machine with no GPU, and reading what the program would launch.

XLA's CUDA plugin compiles for a card that it is only told about. Nothing runs.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax.experimental import topologies

# An H100 SXM, as XLA describes a card.
_CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "13.0.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
_LAUNCHED = {"fusion", "copy", "custom-call", "sort"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_OPERATION = re.compile(r"[\]})] ([a-z-]+)\(")
_CALLED = re.compile(r"(?:branch_computations=\{[^}]*|(?:to_apply|\w+_computation)=%[\w.-]+)")


class Loop(NamedTuple):
    """A loop of a compiled program, or the program itself. The counts leave out inner loops.

    Attributes:
        turns: `None` if the host must read a test back after each.
        launches: The kernels, copies and library calls of a turn, on its longest branch.
        waits: The branches and loop tests of a turn, which the host must read back.
        source: The JAX functions that it was traced in.
    """

    turns: int | None
    launches: int
    waits: int
    inner: tuple["Loop", ...]
    source: str = ""

    def total(self, field: str) -> int:
        """The launches or waits of all its turns. A loop of unknown length counts for one."""
        each = getattr(self, field) + sum(loop.total(field) for loop in self.inner)
        return (self.turns or 1) * each

    def loops(self, depth: int = 0) -> Iterator[tuple[int, "Loop"]]:
        """It and all the loops inside it, each with its depth."""
        yield depth, self
        for loop in self.inner:
            yield from loop.loops(depth + 1)


def compiled(function: Callable[..., Any], *arguments: Any) -> str:
    """The optimised program of `function`, as text."""
    sharding = jax.sharding.SingleDeviceSharding(_card())
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    # A client that only compiles has no host to call back.
    cpu = xla_bridge.get_backend("cpu")
    with mock.patch.object(mlir.ModuleContext, "get_backend", lambda *_, **__: cpu):
        lowered: Any = jax.jit(function).lower(*placed)
    lowered._lowering.compile_args["host_callbacks"] = ()
    return lowered.compile().as_text()


def census(text: str) -> Loop:
    """The loops of a compiled program."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def count(name: str) -> Loop:
        launches, waits, inner = 0, 0, []
        for line in bodies[name].splitlines():
            kind = (match := _OPERATION.search(line)) and match[1]
            launches += kind in _LAUNCHED
            if kind == "while":
                inner.append(loop(line))
            elif kind in ("conditional", "call"):
                names = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line)))
                longest = max(map(count, names), key=lambda branch: branch.total("launches"))
                launches += longest.launches
                waits += longest.waits + (kind == "conditional")
                inner += longest.inner
        return Loop(1, launches, waits, tuple(inner))

    def loop(line: str) -> Loop:
        parts = dict(re.findall(r"(body|condition)=%([\w.-]+)", line))
        body = count(parts["body"])._replace(source="".join(re.findall(r'op_name="(.*?)"', line)))
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
            return body._replace(turns=int(known[1]))
        launches = body.launches + count(parts["condition"]).launches
        return body._replace(turns=None, launches=launches, waits=body.waits + 1)

    return count(next(name for entry, name, _ in found if entry))


@functools.cache
def _card() -> Any:
    xla_bridge._discover_and_register_pjrt_plugins()
    layout = topologies.get_topology_desc("h100", "cuda", target_config=_CARD, topology="1x1x1")
    return layout.devices[0]

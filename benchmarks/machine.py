"""The rates that bound the other benchmarks: `python -m benchmarks.machine`.

Each is the best that a plain JAX program reaches on the backend at hand, with all its cores.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS, _COLUMNS, _TRIPS = 5, 1024, 10_000


def _seconds(function: Callable[..., Any], *arguments: Any, calls: int = 1) -> float:
    """The time of one compiled call, in the best round. The first round compiles."""
    compiled, best = jax.jit(function), math.inf
    for _ in range(1 + _ROUNDS):
        began = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(compiled(*arguments))
        best = min(best, (time.perf_counter() - began) / calls)
    return best


def _repeated(step: Callable[..., Any], first: Any, *constants: Any, trips: int) -> float:
    """The time of one step in a compiled loop, which spreads the cost of the call."""

    def loop(first: Any, *constants: Any) -> Any:
        return jax.lax.fori_loop(0, trips, lambda _, last: step(last, *constants), first)

    return _seconds(loop, first, *constants) / trips


def _reading(megabytes: int) -> float:
    """Bytes a second. Each product feeds the next, so that no pass can be left out."""
    table = jnp.full((megabytes * 2**20 // (8 * _COLUMNS), _COLUMNS), 1 / _COLUMNS)
    seconds = _repeated(
        lambda v, table: v + (table @ v).min(),
        jnp.zeros(_COLUMNS),
        table,
        trips=max(2, 512 // megabytes),
    )
    return table.nbytes / seconds


def _multiplying(size: int, dtype: type) -> float:
    """Operations a second, with a multiply-add counted as two."""
    matrix = jnp.ones((size, size), dtype)
    return 2 * size**3 / _seconds(lambda A: jnp.matmul(A, A, precision="highest"), matrix)


def _mapping(size: int, dtype: type, mix: Callable[..., jax.Array]) -> float:
    """Operations a second, where `mix` does two. Eight chains keep the vector units full."""
    chains, depth = 8, 32

    def step(x: jax.Array) -> jax.Array:
        values = [x + chain for chain in range(chains)]
        for _ in range(depth):
            values = [mix(value, x) for value in values]
        return sum(values[1:], values[0]) * x

    return 2 * chains * depth * size / _repeated(step, jnp.zeros(size, dtype), trips=4)


def _gathering(size: int) -> float:
    """Reads a second, at random places in a table that fits the cache."""
    table = jnp.asarray(np.random.default_rng(0).permutation(2**15), jnp.int32)
    return size / _repeated(
        lambda places, table: table.at[places].get(mode="promise_in_bounds"),
        jnp.resize(table, (size,)),
        table,
        trips=32,
    )


def _rows() -> Iterator[tuple[str, str]]:
    on_cpu = jax.default_backend() == "cpu"
    side, length = (1536, 2**20) if on_cpu else (8192, 2**25)
    for megabytes in (1024, 32, 1) if on_cpu else (4096,):
        yield f"Reading {megabytes} MiB over and over", f"{_reading(megabytes) / 1e9:,.0f} GB/s"
    for dtype in np.float32, np.float64:
        yield f"Matrix product, {dtype.__name__}", f"{_multiplying(side, dtype) / 1e9:,.0f} GFLOP/s"
    for dtype in np.float32, np.float64:
        rate = _mapping(length, dtype, lambda value, x: value * x + 0.5)
        yield f"Elementwise multiply and add, {dtype.__name__}", f"{rate / 1e9:,.0f} GFLOP/s"
    rate = _mapping(length, np.uint32, lambda value, x: (value + x) ^ 0x1BD11BDA)
    yield "Elementwise add and xor, uint32", f"{rate / 1e9:,.0f} G operations/s"
    yield "Gather from 128 KiB", f"{_gathering(length) / 1e9:,.2f} G reads/s"
    # On a CPU, XLA compiles a loop over very little data as one kernel, and dispatches the rest.
    for size in 1, 1024:
        seconds = _repeated(lambda x: 0.5 * x + 1, jnp.zeros(size, np.float32), trips=_TRIPS)
        yield f"Loop trip, {4 * size:,} bytes of state", f"{seconds * 1e9:,.0f} ns"
    yield "Call from Python", f"{_seconds(jnp.negative, jnp.zeros(1), calls=200) * 1e6:,.0f} µs"


def main() -> None:
    """Measure each rate, and print a Markdown table."""
    jax.config.update("jax_enable_x64", True)
    print(f"| jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores | |")
    print("|---|--:|")
    for name, figure in _rows():
        print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()

"""Sweeps in place, one strong component at a time from the end backwards.

A state that is on no cycle then takes one backup, and a component is swept only until it settles.
The loop is sequential, so it is compiled for the CPU. Its arrays are padded to a few sizes, and
models of about one size share a program.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.slices import read, write
from ..._numerics.xla.one_kernel import as_one_kernel, fits_one_kernel
from ..._numerics.xla.programs import jit
from .graph import FEW_STATES, grouped, offsets, spans
from .rows import ByRow, Rows, Vector

# Once one component has failed to settle, the others get only this many sweeps.
_AFTER_FAILURE = 16
_LEAST_SIZE, _ALIGNMENT = 2**14, 64
# The cells after the states' values take what is written at any other entry than a state's last.
_WITHIN_ROW, _END_OF_ROW = -1, -2


class _Tape(NamedTuple):
    """The entries in the order of a sweep.

    Attributes:
        cells: Where to write after each entry.
        stretches: Where each stretch of entries begins. The odd ones are components with cycles.
    """

    columns: Int[Any, " entry"]
    weights: Float[Any, " entry"]
    cells: Int[Any, " entry"]
    stretches: Int[Any, " s"]
    n_stretches: Int[Any, ""]


class Sweeper:
    """Repeats `U[s] = max((rewards + sum(weights * U[columns])) / rates)`, for rates above 0.

    A small model is swept all at once in NumPy, which compiles nothing.

    Args:
        components: Labels that no move raises, if they are known.
        ranks: The order within a component. By default it runs against most of the moves.
        may_compile: Whether JAX may be called, as it may not be from inside a callback.
    """

    def __init__(
        self, rows: Rows, components: Any = None, ranks: Any = None, may_compile: bool = True
    ) -> None:
        self.rows, self._components, self._ranks = rows, components, ranks
        self.in_place = may_compile and rows.n_states > FEW_STATES and _has_kernel()

    @property
    def cyclic_share(self) -> float:
        """The share of the entries that may need more than one sweep."""
        if not self.in_place:
            return 1.0
        tape = self._layout[0]
        return np.diff(tape.stretches[: tape.n_stretches + 1])[1::2].sum() / len(self.rows.owners)

    def __call__(
        self, rewards: ByRow, U: Vector, most: int, share: float = 0.0, amount: float = np.inf
    ) -> tuple[Vector, bool]:
        """The values after at most so many sweeps, and whether they have settled.

        They have if a sweep changes none by more than `share` of itself, or more than `amount`.
        """
        rows = self.rows
        if not self.in_place:
            for done in range(1, most + 1):
                before, U = U, rows.best((rewards + rows.expect(U)) / rows.rates)
                if done % 4 == 0 and (abs(U - before) <= np.minimum(share * abs(U), amount)).all():
                    return U, True
            return U, False
        tape, last_entries = self._layout
        paid, values = _room(len(tape.columns), float), _room(len(tape.stretches), float)
        paid[: len(rows.owners)] = -np.inf
        paid[last_entries], values[: len(U)] = rewards / rows.rates, U
        limits = np.int32(min(most, 2**30)), np.float64(share), np.float64(amount)
        with jax.enable_x64(True), jax.default_device(_cpu()), jax.disable_jit(False):
            values, settled = _compiled(tape, paid, values, *limits)
        return np.asarray(values)[: len(U)], bool(settled)

    @functools.cached_property
    def _layout(self) -> tuple[_Tape, Int[np.ndarray, " row"]]:
        """The tape, and the place on it of each row's last entry."""
        rows, n = self.rows, self.rows.n_states
        labels = rows.components if self._components is None else self._components
        order, bounds = self._order(labels)
        first = offsets(rows.sources, n)
        at, owners = spans(first[order], first[order + 1])
        ends = np.append(0, np.cumsum(np.diff(first)[order]))
        shifts = np.empty(n, np.intp)
        shifts[order] = ends[:-1] - first[order]
        last_entries = rows.starts[1:] - 1 + shifts[rows.states]

        size, cells = _size_class(len(owners)), _size_class(n + 3)
        kinds = (size, np.int32), (size, float), (size, np.int32), (cells, np.int32)
        tape = _Tape(*(_room(*kind) for kind in kinds), np.int32(len(bounds) + 1))
        tape.columns[: len(at)] = rows.columns[at]
        tape.weights[: len(at)] = (rows.weights / rows.rates[rows.owners])[at]
        tape.cells[: len(at)] = cells + _WITHIN_ROW
        tape.cells[last_entries], tape.cells[ends[1:] - 1] = cells + _END_OF_ROW, order
        tape.stretches[: len(bounds) + 2] = np.concatenate([[0], ends[bounds], ends[-1:]])
        return tape, last_entries

    def _order(self, labels: Int[np.ndarray, " s"]) -> tuple[np.ndarray, np.ndarray]:
        """The states in turn, and where each component with a cycle begins and ends."""
        rows, n = self.rows, self.rows.n_states
        if labels.max() == n - 1:
            order = np.empty(n, np.intp)
            order[labels] = np.arange(n)
            return order, order[:0]
        if self._ranks is not None:
            within = grouped(self._ranks, n + 1)[0]
        else:
            rising = np.sign(rows.columns - rows.sources).sum() > 0
            within = np.arange(n)[:: -1 if rising else 1]
        order, starts = grouped(labels[within], n)
        cyclic = np.flatnonzero(np.diff(starts) > 1)
        return within[order], np.column_stack([starts[cyclic], starts[cyclic + 1]]).ravel()


def _sweep(tape: _Tape, paid: Array, U: Array, most: Array, share: Array, amount: Array) -> Any:
    spare, nothing = len(U) + _WITHIN_ROW, jnp.full((), -jnp.inf, U.dtype)

    def entry(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        at, U, cell, total, best, moved = carry
        # A write waits for the next trip. XLA would copy `U` if anything read it beside a write.
        U = write(U, (cell,), best)
        total = lax.select(cell == spare, total, jnp.zeros_like(total))
        best = lax.select(cell < len(U) + _END_OF_ROW, nothing, best)
        total += read(tape.weights, at) * read(U, read(tape.columns, at))
        value, cell = total + read(paid, at), read(tape.cells, at)
        best = lax.select(value > best, value, best)
        change = abs(best - read(U, cell))
        moves = (cell < len(U) + _END_OF_ROW) & ((change > share * abs(best)) | (change > amount))
        return at + 1, U, cell, total, best, moved | moves

    def stretch(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (U, settled), begin, end = carry, *(read(tape.stretches, index + i) for i in (0, 1))
        limit = lax.select(settled, most, lax.min(most, jnp.int32(_AFTER_FAILURE)))

        def once(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            first = begin, carry[0], jnp.int32(spare), jnp.zeros_like(nothing), nothing, False
            _, U, cell, _, best, moved = lax.while_loop(lambda x: x[0] < end, entry, first)
            return write(U, (cell,), best), moved & (index & 1 == 1), carry[2] + 1

        first = U, jnp.bool_(True), jnp.int32(0)
        U, moved, _ = lax.while_loop(lambda x: x[1] & (x[2] < limit), once, first)
        return U, settled & ~moved

    return lax.fori_loop(jnp.int32(0), tape.n_stretches, stretch, (U, jnp.bool_(True)))


@jit
def _compiled(*arguments: Any) -> Any:
    return as_one_kernel(_sweep, *arguments)


@functools.cache
def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


@functools.cache
def _has_kernel() -> bool:
    """Whether loops can be compiled whole for a CPU. Otherwise they would be far slower."""
    return _cpu() is not None and fits_one_kernel(lambda x: x, 0)


def _size_class(size: int) -> int:
    return max(4 ** -(-(size - 1).bit_length() // 2), _LEAST_SIZE)


def _room(size: int, dtype: Any) -> np.ndarray:
    """An array that XLA can read where it lies. Memory that stays unused is never touched."""
    length = size * np.dtype(dtype).itemsize
    room = np.empty(length + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:length].view(dtype)

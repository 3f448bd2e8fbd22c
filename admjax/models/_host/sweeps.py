"""Sweeps in place, one strong component at a time from the end backwards.

A state that is on no cycle then takes one backup, and a component is swept only until it settles.
The loop is sequential, so it is compiled for the CPU. Its arrays are padded to a few sizes, and
models of about one size share a program.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.slices import item
from ..._numerics.xla.one_kernel import as_one_kernel, fits_one_kernel
from ..._numerics.xla.programs import jit
from .graph import FEW_STATES, grouped, runs, spans
from .rows import ByRow, Rows, Vector

# Once one component has failed to settle, the others get an eighth of its sweeps, or this many.
_AFTER_FAILURE = 16
_LEAST_SIZE, _ALIGNMENT = 2**14, 64
# The last cells, after the states' values, hold 0, a row's sum so far, and minus infinity.
_ZERO, _SUM, _NOTHING = -3, -2, -1
# An entry's code is the cell that it writes, and two flags: it adds to the sum, it has a rival.
_ADDS, _RIVALS, _FLAG_BITS = 1, 2, 2
_BARRED = -1e300


class _Tape(NamedTuple):
    """The entries in the order of a sweep. Each is one load, one product and one store.

    Attributes:
        order: The states.
        first_entries, first_states: Where each stretch begins. The odd ones have cycles.
    """

    columns: Int[Any, " entry"]
    weights: Float[Any, " entry"]
    codes: Int[Any, " entry"]
    order: Int[Any, " s"]
    first_entries: Int[Any, " s"]
    first_states: Int[Any, " s"]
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
        lengths = np.diff(tape.first_entries[: tape.n_stretches + 1])
        return lengths[1::2].sum() / lengths.sum()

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
        paid, values = _room(len(tape.columns), float), _room(len(tape.order), float)
        paid[: len(rows.owners)] = 0
        paid[last_entries] = np.maximum(rewards / rows.rates, _BARRED)
        values[: len(U)], values[_ZERO:] = U, (0, 0, -np.inf)
        limits = np.uint32(most), np.float64(share), np.float64(amount)
        with _plain_settings():
            values, settled = _compiled(tape, paid, values, *limits)
        return np.asarray(values)[: len(U)], bool(settled)

    @functools.cached_property
    def _layout(self) -> tuple[_Tape, Int[np.ndarray, " row"]]:
        """The tape, and the place on it of each row's last entry."""
        rows, n = self.rows, self.rows.n_states
        labels = rows.components if self._components is None else self._components
        order, bounds = self._order(labels)
        first = rows.starts[runs(rows.states)]
        begins, ends = first[order], first[1:][order]
        at, _ = spans(begins, ends)
        places, shifts = np.append(0, np.cumsum(ends - begins)), np.empty(n, np.intp)
        shifts[order] = places[:-1] - begins
        firsts = rows.starts[:-1] + shifts[rows.states]
        lasts = firsts + rows.counts - 1

        size, cells = _size_class(len(at)), _size_class(n - _ZERO)
        kinds = [(size, np.uint32), (size, float), (size, np.uint32)] + [(cells, np.uint32)] * 3
        tape = _Tape._make([*(_room(*kind) for kind in kinds), np.uint32(len(bounds) + 1)])
        tape.columns[: len(at)] = rows.columns[at]
        tape.weights[: len(at)] = (rows.weights / rows.rates[rows.owners])[at]
        tape.codes[: len(at)] = (cells + _SUM) << _FLAG_BITS | _ADDS
        tape.codes[firsts] = (cells + _SUM) << _FLAG_BITS
        codes = rows.states.astype(np.uint32) << _FLAG_BITS | (rows.counts > 1)
        codes[1:] |= np.uint8(_RIVALS) * (rows.states[1:] == rows.states[:-1])
        tape.codes[lasts] = codes
        bounds = np.concatenate([[0], bounds, [n]])
        tape.order[:n], tape.first_states[: len(bounds)] = order, bounds
        tape.first_entries[: len(bounds)] = places[bounds]
        return tape, lasts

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
    """No loop both writes an array and carries what it read there, or XLA would copy the array."""
    zero, one = jnp.uint32(0), jnp.uint32(1)

    def entry(at: Array, U: Array) -> Array:
        code = item(tape.codes, at)
        cell = code >> _FLAG_BITS
        total = item(paid, at) + item(tape.weights, at) * item(U, item(tape.columns, at))
        total += item(U, len(U) + _ZERO + (code & _ADDS))
        rival = item(U, lax.select(code & _RIVALS > 0, cell, jnp.uint32(len(U) + _NOTHING)))
        return _stored(U, cell, lax.select(total > rival, total, rival))

    def stretch(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        entries, (first, last) = (
            [item(firsts, index + i) for i in (zero, one)]
            for firsts in (tape.first_entries, tape.first_states)
        )
        is_cyclic, settled = index & 1 == 1, carry[2]
        fewer = lax.min(most, lax.max(most >> 3, jnp.uint32(_AFTER_FAILURE)))
        limit = lax.select(is_cyclic, lax.select(settled, most, fewer), one)

        def once(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            U, before, _, done = carry
            # Every second sweep is measured.
            measured = done & 1 == 1
            end = lax.select(measured, last, first)
            state = functools.partial(item, tape.order)

            def note(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                return carry[0] + 1, _stored(carry[1], carry[0], item(U, state(carry[0])))

            noted, before = lax.while_loop(lambda x: x[0] < end, note, (first, before))
            # The sweep must be seen to wait for that loop, although `noted - end` is 0.
            after = lax.fori_loop(entries[0] + (noted - end), entries[1], entry, U)

            def is_quiet(at: Array) -> Array:
                value = item(after, state(at))
                return abs(value - item(before, at)) <= lax.min(share * abs(value), amount)

            reached = lax.while_loop(lambda at: (at < end) & is_quiet(at), lambda at: at + 1, first)
            return after, before, reached == last, done + 1

        start = *carry[:2], jnp.bool_(False), zero
        U, before, quiet, _ = lax.while_loop(lambda x: ~x[2] & (x[3] < limit), once, start)
        return U, before, settled & (quiet | ~is_cyclic)

    U, _, settled = lax.fori_loop(
        zero, tape.n_stretches, stretch, (U, jnp.zeros_like(U), jnp.bool_(True))
    )
    return U, settled


def _stored(array: Array, at: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, at, 0, allow_negative_indices=False)


@jit
def _compiled(*arguments: Any) -> Any:
    return as_one_kernel(_sweep, *arguments)


@contextlib.contextmanager
def _plain_settings() -> Iterator[None]:
    """The loop is the host's own arithmetic, so the user's settings for JAX do not apply to it."""
    with (
        jax.enable_x64(True),
        jax.default_device(_cpu()),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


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

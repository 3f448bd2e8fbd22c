"""A row of a fixed table for each state that a search meets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree, UInt32

from ...core._simulation import StepsLeft
from .dynamics import SearchDynamics, entry, with_entry

# The bits of the state in each row, after a word that is 1 once the row is taken.
Keys = UInt32[Array, "row word"] | None


class StateIndex:
    """Gives rows to up to `capacity` states. Before a horizon, the steps left count as state.

    A finite model that is small enough numbers its own rows. Any other is hashed, and its states
    are compared bit for bit, so two never share a row.
    """

    def __init__(self, dynamics: SearchDynamics, capacity: int, timed: bool) -> None:
        hashed_size = 1 << (2 * capacity - 1).bit_length()
        self.direct = not timed and (dynamics.n_states or np.inf) <= hashed_size
        self.size: int = dynamics.n_states if self.direct else hashed_size  # pyright: ignore[reportAttributeAccessIssue]
        parts = jax.tree.leaves(dynamics.state_type)
        self._words = 1 + timed + sum(part.size * -(-part.dtype.itemsize // 4) for part in parts)

    @property
    def row_bytes(self) -> int:
        """The memory that a row's key takes."""
        return 0 if self.direct else 4 * self._words

    def empty(self) -> Keys:
        """The keys before any row is taken."""
        return None if self.direct else jnp.zeros((self.size, self._words), jnp.uint32)

    def find(self, keys: Keys, state: PyTree, left: StepsLeft) -> Int[Array, ""]:
        """The state's row or, if it has none, the free one that it would take."""
        if keys is None:
            return state
        key = _key(state, left)
        salts = mix_bits(np.arange(1, len(key) + 1, dtype=np.uint32))
        first = mix_bits(mix_bits(key ^ salts).sum(dtype=jnp.uint32)) % np.uint32(self.size)

        def holds_another(row: Array) -> Array:
            held = entry(keys, row)
            return (held[0] != 0) & (held != key).any()

        # At least half of the rows are free, so the probe soon ends.
        return lax.while_loop(
            holds_another, lambda row: (row + 1) & (self.size - 1), first.astype(jnp.int32)
        )

    def take(self, keys: Keys, row: Array, state: PyTree, left: StepsLeft) -> Keys:
        """Give a state the row that `find` chose."""
        return None if keys is None else with_entry(keys, row, _key(state, left))


def mix_bits(word: Any) -> Any:
    """A bijection of words in which each bit affects all others (MurmurHash3's last step)."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _key(state: PyTree, left: StepsLeft) -> UInt32[Array, " word"]:
    parts = jax.tree.leaves((jnp.uint32(1), state, left))
    return jnp.concatenate([as_words(part).ravel() for part in parts])


def as_words(part: Array) -> UInt32[Array, "..."]:
    """The bits of an array of any type."""
    if jnp.issubdtype(part.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(part)
    if part.dtype.itemsize < 4:
        part = part.astype(jnp.float32)
    return lax.bitcast_convert_type(part, jnp.uint32)

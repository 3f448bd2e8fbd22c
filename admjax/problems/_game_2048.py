"""The sliding-tile game 2048.

Moves work on lines: four integers with a byte to a cell, the lowest at the side that is moved to.
A flag for each cell is then one bit in its byte.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from .._numerics.arrays import is_traced
from .._numerics.xla.programs import jit
from ..core import Box, Discrete, Problem, Step, Uniform
from ..core._pytrees import stored_as
from ..models._checks import refuse
from ._build import Number, store_numbers

Board = Int[Array, "4 4"]
_Lines = UInt32[Array, "4"]

# No game can pass the tile 2**17.
_LARGEST_EXPONENT = 17
_CELLS = np.arange(16, dtype=np.int32).reshape(4, 4)
_EACH_BYTE = np.uint32(0x01010101)
_LEFT = 0


@stored_as("problems.Game2048")
class Game2048(Problem):
    """What `game_2048` returns."""

    p_two: Float[Array, ""]
    illegal_reward: Float[Array, ""]
    gamma: Float[Array, ""]

    actions = ("left", "down", "right", "up")
    action_space = Discrete(4)
    # One number places a new tile, and one chooses its value.
    noise = Uniform(2)  # pyright: ignore[reportAssignmentType]
    reset_noise = Uniform((2, 2))  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        store_numbers(self)

    @property
    def observation_space(self) -> Box:
        return Box(*np.array([0, _LARGEST_EXPONENT], self.gamma.dtype), shape=(4, 4))

    def available(self, state: Int[ArrayLike, "4 4"]) -> Bool[Array, "4"]:
        return _can_move(_packed(state, _LEFT))

    def is_terminal(self, state: Int[ArrayLike, "4 4"]) -> Bool[Array, ""]:
        return ~self.available(state).any()

    def initial(self, noise: Float[Array, "2 2"]) -> Board:
        lines = self._with_tile(jnp.zeros(4, jnp.uint32), noise[0])
        return _unpacked(self._with_tile(lines, noise[1]), _LEFT)

    def transition(self, state: Int[ArrayLike, "4 4"], action: Any, noise: Array) -> Step:
        lines, reward, moved = self._move(state, action)
        lines = jnp.where(moved, self._with_tile(lines, noise), lines)
        return Step(_unpacked(lines, action), reward, ~_can_move(lines).any())

    def outcomes(
        self, state: Int[ArrayLike, "4 4"], action: Any
    ) -> tuple[Float[Array, "32"], Int[Array, "32 4 4"], Float[Array, "32"]]:
        """The probability, board and reward of a new 2 in each cell, then of a new 4."""
        lines, reward, moved = self._move(state, action)
        board = _unpacked(lines, action)
        free = (board == 0).ravel() & moved
        shares = jnp.where(moved, free / jnp.maximum(free.sum(), 1), _CELLS.ravel() == 0)
        tiles = jnp.diag(free.astype(jnp.int32)).reshape(16, 4, 4)
        probs = jnp.outer(jnp.stack([self.p_two, 1 - self.p_two]), shares.astype(reward.dtype))
        return probs.ravel(), board[None] + jnp.vstack([tiles, 2 * tiles]), jnp.full(32, reward)

    def _move(self, state: Any, action: Any) -> tuple[_Lines, Array, Array]:
        """The lines before the new tile, the reward, and whether anything moved."""
        before = _packed(state, action)
        lines, score = _slide(before)
        moved, idle = (lines != before).any(), _can_move(before).any() * self.illegal_reward
        reward = jnp.where(moved, score.astype(self.gamma.dtype), idle)
        # A traced probability or board that is not valid gives NaN, which the loop reports.
        valid = jnp.asarray(state).astype(jnp.uint32).max() <= _LARGEST_EXPONENT
        valid &= (self.p_two >= 0) & (self.p_two <= 1)
        return lines, jnp.where(valid, reward, jnp.nan), moved

    def _with_tile(self, lines: _Lines, noise: Float[Array, "2"]) -> _Lines:
        empty = _filled(lines) ^ _EACH_BYTE
        counts = lax.population_count(empty)
        earlier = jnp.where(np.tri(4, k=-1, dtype=bool), counts[None], 0).sum(1, jnp.uint32)
        # The product is a running sum, which numbers the empty cells from 1.
        ranks = (empty + earlier) * _EACH_BYTE
        chosen = 1 + (noise[0] * (earlier[3] + counts[3])).astype(jnp.uint32)
        cell = empty & ~_filled(ranks ^ chosen * _EACH_BYTE)
        return lines + jnp.where(noise[1] < self.p_two, cell, 2 * cell)


def _layout(action: Any) -> tuple[Any, UInt32[Array, "4 4"]]:
    """Whether an action's lines are columns, and each cell's first bit in its line."""
    vertical, backwards = action % 2 == 1, (action == 1) | (action == 2)
    places = jnp.where(vertical, _CELLS // 4, _CELLS % 4)
    return vertical, 8 * jnp.where(backwards, 3 - places, places).astype(jnp.uint32)


def _packed(state: Any, action: Any) -> _Lines:
    board = jnp.asarray(state).astype(jnp.uint32)
    if board.shape != (4, 4):
        raise ValueError(f"A board is a 4 x 4 array of exponents, not of shape {board.shape}.")
    if not is_traced(state):
        cells = np.asarray(state)
        refuse(
            (cells < 0) | (cells > _LARGEST_EXPONENT),
            lambda i, j: f"Cell ({i}, {j}) holds {cells[i, j]}, but a board holds exponents.",
        )
    vertical, shifts = _layout(action)
    return jnp.where(vertical, *((board << shifts).sum(axis, jnp.uint32) for axis in (0, 1)))


def _unpacked(lines: _Lines, action: Any) -> Board:
    vertical, shifts = _layout(action)
    return (jnp.where(vertical, lines[None, :], lines[:, None]) >> shifts & 255).astype(jnp.int32)


def _filled(lines: Array) -> Array:
    """1 in each byte that is not 0."""
    return (lines + 127 * _EACH_BYTE) >> 7 & _EACH_BYTE


@jit
def _can_move(rows: _Lines) -> Bool[Array, "4"]:
    """Whether some tile has a gap or its equal beside it, on each side."""

    def slides(cells: Array, onto: Array) -> Array:
        return (_filled(cells) & ~(_filled(onto) & _filled(cells ^ onto))).any()

    lefts, rights, uppers, lowers = rows & 0xFFFFFF, rows >> 8, rows[:-1], rows[1:]
    pairs = (rights, lefts), (uppers, lowers), (lefts, rights), (lowers, uppers)
    return jnp.stack([slides(*pair) for pair in pairs])


@jit
def _slide(lines: _Lines) -> tuple[_Lines, UInt32[Array, ""]]:
    """The lines with their gaps closed and their pairs merged, and the score."""

    def cell(lines: Array, place: Any) -> Array:
        return (lines >> 8 * place) & 255

    def without(lines: Array, place: Any) -> Array:
        kept = (jnp.uint32(1) << 8 * place) - 1
        return (lines & kept) | ((lines >> 8) & ~kept)

    def merge(place: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        lines, score = carry
        tile = cell(lines, place)
        merges = (tile != 0) & (tile == cell(lines, place + 1))
        merged = without(lines, place) + (1 << 8 * place)
        return jnp.where(merges, merged, lines), score + jnp.where(merges, 2 << tile, 0)

    for place in 2, 1, 0:
        lines = jnp.where(cell(lines, place) == 0, without(lines, place), lines)
    # The loop keeps XLA from repeating all of this for each cell that is read.
    first = lines, jnp.zeros_like(lines)
    lines, scores = lax.fori_loop(jnp.uint32(0), jnp.uint32(3), merge, first)
    return lines, scores.sum()


def game_2048(p_two: Number = 0.8, illegal_reward: Number = 0.0, gamma: Number = 1.0) -> Game2048:
    """Slide tiles on a 4 x 4 board so that equal ones merge (book, appendix F).

    The state is an integer array of exponents: 0 is an empty cell, and `e` the tile `2**e`. The
    actions are left, down, right and up, and one is available if it changes the board. It pays
    the values of the tiles that it makes, and then a new tile appears in an empty cell. A game
    starts with two tiles and ends when no move is left. `outcomes(state, action)` lists the boards
    that may follow, so every planner applies.

    Args:
        p_two: The chance that a new tile is a 2, and not a 4.
        illegal_reward: What `step` pays for a move that changes nothing. The loops refuse one.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> adm.problems.game_2048().available([[1, 2, 0, 0]] + [[0] * 4] * 3).tolist()
        [False, True, True, False]
    """
    numbers: Any = p_two, illegal_reward, gamma
    return Game2048(*numbers)

"""One view of simple and Markov games, in which a simple game has one state and no future."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.arrays import dot, is_traced, stop_gradients
from ..._numerics.shapes import chex
from ..._numerics.ties import tie_share
from ...core._errors import is_distribution
from ...models import MarkovGame, SimpleGame

Game = SimpleGame | MarkovGame
# Each player's probabilities, by `[s, a]` or, in one stage game, by `[a]`.
Profile = tuple[Float[Array, "*s a"], ...]
Payoffs = Float[Array, " player *actions"]


class Tables(NamedTuple):
    """A game's arrays, with the state first. A simple game has no `T`.

    Attributes:
        anchors: For each player, a state whose value is small, from which the others are counted.
    """

    R: Float[Array, " s player *actions"]
    T: Float[Array, " s *actions s"] | None = None
    gamma: Float[Array, ""] | float = 0.0
    start: Float[Array, " s"] | None = None
    anchors: Int[Array, " player"] | None = None

    @property
    def n_actions(self) -> tuple[int, ...]:
        return self.R.shape[2:]

    def stages(self, U: Float[Array, "s player"]) -> Float[Array, " s player *actions"]:
        """The simple game at each state, if the next state is worth `U`."""
        return jax.vmap(stage, (0, 0, None, None))(self.R, self.T, self.gamma, U)

    def less(self, level: Float[Array, " player"]) -> "Tables":
        """The game with a constant taken from each player's rewards, which changes no response."""
        return self._replace(R=self.R - level.reshape(1, -1, *[1] * len(self.n_actions)))

    def anchored(self, U: Float[Array, "s player"]) -> "Tables":
        """The game anchored where `U` is least in size. Counting from there swamps no value."""
        return self._replace(anchors=abs(stop_gradients(U)).argmin(0))

    def level(self, U: Float[Array, "s player"]) -> Float[Array, "1 player"]:
        """Each player's value at its anchor."""
        return U[:1] if self.anchors is None else jnp.take_along_axis(U, self.anchors[None], 0)

    def uniform(self) -> Profile:
        return tuple(jnp.full((len(self.R), n), 1 / n, self.R.dtype) for n in self.n_actions)

    def split(self, joined: Float[Array, "*s actions"]) -> Profile:
        """A profile from all the players' probabilities side by side."""
        return tuple(jnp.split(joined, np.cumsum(self.n_actions)[:-1].tolist(), -1))

    def is_valid(self) -> Bool[Array, ""]:
        """The constructor's checks, for numbers that were traced."""
        valid = jnp.isfinite(self.R).all()
        if self.T is None or self.start is None:
            return valid
        valid &= is_distribution(self.T).all() & is_distribution(self.start)
        return valid & (self.gamma >= 0) & (self.gamma <= 1)


def can_widen(tables: Tables, *options: PyTree) -> bool:
    """Whether a game is in float32, and concrete enough for `in_float64`."""
    return tables.R.dtype == np.float32 and not is_traced(stop_gradients((tables, options)))


def in_float64(search: Callable[..., PyTree], tables: Tables, *options: PyTree) -> PyTree:
    """`search(tables, *options)` with more precision, rounded back to float32."""

    def cast(tree: PyTree, dtype: type) -> PyTree:
        arrays = jax.tree.map(np.asarray, stop_gradients(tree))
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, arrays)

    wide, options = cast((tables, options), float)
    if wide.T is not None:
        # The rows sum to 1 only within float32's rounding.
        wide = wide._replace(T=wide.T / wide.T.sum(-1, keepdims=True))
    with jax.enable_x64(True):
        return cast(search(wide, *options), np.float32)


def stage(R: Payoffs, T: Array | None, gamma: Any, U: Float[Array, "s player"]) -> Payoffs:
    """One state's rewards, plus the discounted value of where each joint action leads."""
    return R if T is None else R + gamma * jnp.moveaxis(dot(T, U), -1, 0)


def against(table: Array, profile: Sequence[Array], player: int | None) -> Array:
    """Average the leading axes of `table`, one per player, over all but `player`'s actions."""
    for other in reversed(range(len(profile))):
        if other != player:
            rest = [axis for axis in range(table.ndim) if axis != other]
            table = (table * lax.expand_dims(profile[other], rest)).sum(other)
    return table


def averaged(table: Any, profile: Profile, player: int | None) -> Array:
    """`against` at every state."""
    return jax.vmap(functools.partial(against, player=player))(table, profile)


def stage_values(stages: Array, profile: Profile) -> Float[Array, "s player"]:
    """What each player earns in the stage game of each state."""
    return averaged(jnp.moveaxis(stages, 1, -1), profile, None)


def action_values(payoffs: Payoffs, profile: Profile) -> Profile:
    """What each action of each player earns against the others in one stage game."""
    return tuple(against(own, profile, player) for player, own in enumerate(payoffs))


def losses(payoffs: Any) -> Any:
    """What each player forgoes against its best reply to the others' actions.

    Their negatives make a game with the same equilibria, whatever was added to the payoffs. They
    are never negative, so their averages keep their relative accuracy.
    """
    rows = [own.max(player, keepdims=True) - own for player, own in enumerate(payoffs)]
    return (np if isinstance(payoffs, np.ndarray) else jnp).stack(rows)


def unit_scaled(table: Any) -> Any:
    """Each player's part of a table, scaled so that its largest magnitude is 1 or 0."""
    largest = abs(table).max(tuple(range(1, table.ndim)), keepdims=True)
    return table / (largest + (largest == 0))


def tie_tolerance(size: Any) -> Any:
    """How far apart two sums of terms of this size may be, and still count as equal.

    It is the shared rule, but past 1e-9 only rounding counts, so that no offset hides a real gain.
    """
    xp = np if isinstance(size, np.ndarray) else jnp
    shared = xp.minimum(tie_share(size.dtype) * size, 1e-9)
    return xp.maximum(4 * xp.finfo(size.dtype).eps * size, shared)


def best_reply(Q: Float[Array, "*s a"], sizes: Float[Array, "*s a"]) -> Int[Array, "*s"]:
    """The lowest action that ties with the best, given the size of the terms in each value."""
    chex.assert_equal_shape([Q, sizes])
    return first_or_last(Q.max(-1, keepdims=True) - tie_tolerance(sizes) <= Q)


def first_or_last(flags: Bool[Array, "*rows n"]) -> Int[Array, "*rows"]:
    """The first flagged index, or else the last. `first_true`'s test for none slows every pivot."""
    indices = lax.broadcasted_iota(jnp.int32, flags.shape, flags.ndim - 1)
    return jnp.where(flags, indices, flags.shape[-1] - 1).min(-1)

"""The one loop over the steps of an episode. A `fold` decides what is kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.control import select
from ..._numerics.shapes import chex
from ..._numerics.xla import unrolling
from .._interfaces.agent import Transition
from .._iteration.status import Status
from .._pytrees.carry import like
from .interaction import Draws, Episode, Interaction, Position


class Visit(NamedTuple):
    """One step, as a fold sees it.

    Attributes:
        before: Where it was taken from.
        after: Where the episode stands after it, before any restart.
        discount: `gamma**time`, for the step's entry in `times`.
        taken: Whether it counts. One after the episode's end does not.
        status: That of the steps before it.
    """

    before: Episode
    transition: Transition
    after: Episode
    discount: Float[Array, ""]
    taken: Bool[Array, ""]
    status: Status


def add_reward(total: Array, visit: Visit) -> tuple[Array, None]:
    """The fold that keeps only the discounted return."""
    return total + visit.discount * visit.transition.reward, None


def collect(
    loop: Interaction,
    start: Position,
    noise: Draws,
    times: Int[Array, " step"],
    *,
    cap: Any,
    total: PyTree = None,
    fold: Callable[[Any, Visit], tuple[Any, Any]] = add_reward,
    resets: bool = False,
    idle_from: Episode | None = None,
) -> tuple[Position, Any, Any]:
    """Take a step at each of `times`, and give the last position, the total and the records.

    It is one `scan` over one stream, so callers `vmap` it and may differentiate it.

    Args:
        noise: Has a row for each step.
        cap: The episode is cut by the step at time `cap - 1`. With `resets`, each episode is cut
            once it is this long.
        total: What `fold` starts from.
        fold: `(total, visit) -> (total, record)`. A step that is not taken leaves the total alone.
        resets: Whether a new episode follows each end. If not, the position stays as it is after
            a termination or a cut. A failure is only noted, as stopping for it slows every step.
        idle_from: Where steps after the end are tried from. They are discarded, but one from the
            last state could put NaN in a gradient.
    """
    chex.assert_tree_shape_prefix(noise, times.shape)
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(idle_from))):
        idle_from = None  # Whole numbers have no gradient.

    def moved(old: Position, episode: Episode, noise: Draws, cut: Array) -> tuple[Position, Any]:
        episode, memory, transition, status = loop.step(noise, episode, old.memory, cut)
        status = old.status.or_else(like(status, old.status))
        return like(Position(episode, memory, status, transition.terminated), old), transition

    def within_episode(carry: tuple[Position, Any], inputs: Any) -> tuple[Any, Any]:
        (old, total), (noise, discount, allowed, cut) = carry, inputs
        taken = ~old.terminated & allowed
        before = old.episode if idle_from is None else select(taken, old.episode, idle_from)
        new, transition = moved(old, before, noise, cut)
        new = select(taken, new, old)
        visit = Visit(before, transition, new.episode, discount, taken, old.status)
        more, record = fold(total, visit)
        return (new, select(taken, like(more, total), total)), record

    def across_episodes(carry: tuple[Position, Any], inputs: Any) -> tuple[Any, Any]:
        (old, total), (noise, discount, *_) = carry, inputs
        new, transition = moved(old, old.episode, noise, old.episode.time + 1 >= cap)
        visit = Visit(old.episode, transition, new.episode, discount, jnp.bool_(True), old.status)
        more, record = fold(total, visit)
        fresh = Position(*loop.restart(noise, new.memory), new.status, jnp.bool_(False))
        new = select(transition.terminated | transition.truncated, fresh, new)
        return like((new, more), carry), record

    step = across_episodes if resets else within_episode
    inputs = noise, loop.gamma**times, times < cap, times == cap - 1
    (last, total), records = unrolling.scan(step, (start, total), inputs)
    return last, total, records

"""Expectation-maximisation from each of several starts, for any family of models."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.control import select
from ..._numerics.random.threefry import Words
from ..._numerics.xla.programs import filter_jit
from ...core import Uniform
from ...core._interfaces import draw
from ...core._iteration import CONVERGED, FIRST_FAILURE, Budget, Point, Squarem, Status, iterate
from .faults import Fault, no_fault
from .sequences import Steps

Parameters = dict[str, Any]

# A later start must gain this much log-likelihood to win, so that a tie keeps the guess's states.
_MARGIN = 0.02
# The random starts that are added while the best model is stuck on a symmetry.
_ESCAPES = 3


class Family(eqx.Module):
    """The models that differ from `guess` only in the entries that are `free`.

    Attributes:
        rescaled: The guess in the units of the data. If it differs, it gets a climb of its own.
    """

    guess: Parameters
    free: Parameters
    rescaled: Parameters | None

    @abc.abstractmethod
    def em_step(self, steps: Steps, parameters: Parameters) -> Point:
        """One iteration. The objective is a total, and the notes are a `Status`.

        A parameter has the weight 0 if it is fixed or the data say nothing of it.
        """

    @abc.abstractmethod
    def repaired(self, ahead: Parameters, last: Point) -> Parameters:
        """Extrapolated parameters made valid, or else with a NaN."""

    @abc.abstractmethod
    def scattered(self, guess: Parameters, noise: Parameters, movable: Parameters) -> Parameters:
        """A random start around a guess, from uniform noise."""

    @abc.abstractmethod
    def is_symmetric(self, parameters: Parameters) -> Bool[Array, ""]:
        """Whether some states cannot be told apart, so that iterating may never part them."""


class Climb(NamedTuple):
    """Where one start led. The `score` ranks it among the others."""

    parameters: Parameters
    weights: Parameters
    score: Float[Array, ""]
    history: Float[Array, " rows"]
    iterations: Int[Array, ""]
    status: Status


@filter_jit
def best_climb(
    steps: Steps, family: Family, budget: Budget, key: Words, starts: Array, room: int
) -> tuple[Climb, Float[Array, " room"]]:
    """The best climb, and each start's last log-likelihood, in an array with `room` for all."""
    steps, family = _without_derivative((steps, family))
    flat, unflatten = ravel_pytree(family.guess)
    rescaled = family.guess if family.rescaled is None else family.rescaled
    # The guess and its rescaled form both count as start 0.
    first = -(ravel_pytree(rescaled)[0] != flat).any().astype(jnp.int32)

    def proceed(carry: Any) -> Bool[Array, ""]:
        done, best, _ = carry
        stuck = best.status.converged & family.is_symmetric(best.parameters)
        return (done < starts + _ESCAPES * stuck) & (best.status.code < Fault.UNDERFLOW)

    def attempt(carry: Any) -> Any:
        done, best, ends = carry
        noise = draw(Uniform(len(flat)), key, done, flat.dtype)
        movable = jax.tree.map(lambda weight: weight > 0, best.weights)
        centre = jax.tree.map(jnp.where, movable, rescaled, family.guess)
        start = select(done == 0, centre, family.scattered(centre, unflatten(noise), movable))
        new = _climb(steps, family, budget, select(done == first, family.guess, start))
        wins = (done == first) | (new.score > best.score + _MARGIN)
        best = select(wins | (new.status.code == Fault.UNDERFLOW), new, best)
        own = select(done <= 0, best, new)
        end = jnp.where(own.status.code < FIRST_FAILURE, own.history[-1], jnp.nan)
        return done + 1, best, ends.at[jnp.maximum(done, 0)].set(end, mode="drop")

    zero, history = jnp.int32(0), jnp.zeros(budget.trace, flat.dtype)
    nothing = Climb(family.guess, family.guess, history[0], history, zero, no_fault())
    return lax.while_loop(proceed, attempt, (first, nothing, jnp.zeros(room, flat.dtype)))[1:]


def _climb(steps: Steps, family: Family, budget: Budget, start: Parameters) -> Climb:
    records = (steps.real & ~steps.first).sum() + 1

    def em_step(parameters: Parameters) -> Point:
        point = family.em_step(steps, parameters)
        return point._replace(
            objective=jnp.where(point.notes.running, point.objective / records, jnp.nan)
        )

    def step(old: Squarem, status: Status, iteration: Array) -> tuple[Squarem, Status]:
        new, converged = old.step(em_step, family.repaired, budget.tol)
        status = new.point.notes.unless_decided(converged, CONVERGED)
        return select(new.point.notes.running | (iteration == 1), new, old), status

    def row(state: Squarem) -> Array:
        return state.point.log_likelihood

    # The loop's first turn scores the start itself, so the passes are compiled only once.
    lowest = jnp.full((), -jnp.inf, budget.tol.dtype)
    before = Point(start, start, lowest, lowest, jnp.bool_(True), start, no_fault())
    last, status, stats = iterate(step, Squarem.start(before), budget, status=no_fault(), row=row)
    point = last.point
    score = point.objective * records + 2 * _MARGIN * status.converged
    score = jnp.where(status.code < FIRST_FAILURE, score, -jnp.inf).astype(lowest.dtype)
    return Climb(point.parameters, point.weights, score, stats.trace, stats.iterations - 1, status)


@jax.custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError("fit has no derivative. Differentiate the log-likelihood of run or smooth.")

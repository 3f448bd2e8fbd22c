"""One step of any problem from a set of states: what approximate solvers know of it."""

import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype, is_traced, to_device, unit_roundoff
from ..._numerics.random.threefry import key_words
from ..._numerics.ties import first_true
from ..._numerics.xla.programs import filter_jit
from ...core import Discrete, FiniteProblem, Problem
from ...core._errors import as_count
from ...core._interfaces import Available, horizon_reward, require_problem, state_type
from ...core._iteration import FIRST_FAILURE, OUT_OF_ITERATIONS, Status
from ...core._pytrees import overrides, stored_as
from ...core._simulation import Dynamics, Successors, draws_steps, lists_outcomes, outcome_count
from ...models._checks import as_array, refuse
from .approximator import Approximator, refuse_huge

_DEFAULT_SAMPLES, _STARTS = 16, 1024
# A grid of whole numbers may be off by this many roundings of its largest.
_GRID_ROUNDINGS = 16


class Failure(enum.IntEnum):
    """Why an approximate solve has no answer."""

    BAD_GAMMA = FIRST_FAILURE
    NO_ACTION = enum.auto()
    BAD_STEP = enum.auto()
    NOT_A_STATE = enum.auto()
    DIVERGED = enum.auto()


_MESSAGES = {
    Failure.BAD_GAMMA: "The model is not valid: gamma must be in [0, 1].",
    Failure.NO_ACTION: (
        "The model is not valid: point {point} has no available action and is not terminal."
    ),
    Failure.BAD_STEP: (
        "The model is not valid: a step from point {point} has a reward or a next state that is "
        "not finite, or probabilities that are no distribution."
    ),
    Failure.NOT_A_STATE: (
        "The approximator's point {point} is no state of the problem. Where states are whole "
        "numbers, a grid must keep to their range and have a whole spacing."
    ),
    Failure.DIVERGED: (
        "The values diverge: after {sweeps} sweeps they are far beyond what the rewards could add "
        "up to, as the fit amplifies its errors. Use other features or more points, or an "
        "interpolation, which cannot do that."
    ),
    OUT_OF_ITERATIONS: (
        "Not converged: the residual is still {residual:.3g} after {sweeps} sweeps. At gamma=1 the "
        "values drift if some points never lead to an end, and a network never quite settles. "
        "Raise max_iterations, or pass iterations= for a fixed number of sweeps."
    ),
}


@stored_as("mdps.Sampled")
class Sampled(eqx.Module):
    """A problem, the actions to try on it, and how many successors to draw for each.

    Attributes:
        samples: `None` where the outcomes are listed.
        candidates: The actions, if they are taken from a `Box`.
    """

    problem: Problem
    candidates: Float[Array, "a ..."] | None
    samples: int | None = eqx.field(static=True)

    @property
    def actions(self) -> Array:
        space = self.problem.action_space
        if isinstance(space, Discrete):
            return jnp.arange(space.n, dtype=jnp.int32)
        return jnp.asarray(self.candidates)

    @property
    def gamma(self) -> Float[Array, ""]:
        return jnp.asarray(self.problem.gamma, float_dtype(self.problem.gamma))

    def allowed(self, available: Available) -> Bool[Array, " a"]:
        """Which of `actions` may be taken, given the problem's mask."""
        everything = jnp.ones(len(self.actions), bool)
        return everything if available is None else everything & jnp.asarray(available, bool)

    def branch(self, key: PRNGKeyArray, state: PyTree) -> Successors:
        """The successors by `[action, k]`. The actions share their draws."""
        outcomes = Dynamics(self.problem).outcomes
        return jax.vmap(lambda a: outcomes(state, a, key=key, samples=self.samples))(self.actions)

    def tables(self, key: PRNGKeyArray, points: PyTree) -> tuple[Successors, Array, Status]:
        """Successors by `[point, action, k]`, the mask, and the first point's failure, if any.

        From a terminal state, or by an action that is not allowed, the episode ends unpaid.
        """

        def row(key: PRNGKeyArray, state: PyTree) -> tuple[Successors, Array, Array]:
            probs, states, rewards, terminated = self.branch(key, state)
            over = jnp.asarray(self.problem.is_terminal(state), bool)
            mask = self.allowed(self.problem.available(state)) | over
            idle = (over | ~mask)[:, None]
            rewards, terminated = jnp.where(idle, 0, rewards), terminated | idle
            lost = _not_finite(states) & ~terminated & (probs != 0)
            # What a problem lists there need not be a distribution.
            probs = jnp.where(idle, 1 / probs.shape[1], probs)
            valid = jnp.isfinite(rewards).all() & ~lost.any()
            return Successors(probs, states, rewards, terminated), mask, valid

        states, foreign = self._as_states(points)
        tables, mask, valid = jax.vmap(row)(jax.random.split(key, count_of(points)), states)
        point = first_true(foreign | ~mask.any(1) | ~valid)
        status = (
            Status.start(point=point)
            .unless_decided(~((self.gamma >= 0) & (self.gamma <= 1)), Failure.BAD_GAMMA)
            .unless_decided(foreign[point], Failure.NOT_A_STATE)
            .unless_decided(~mask[point].any(), Failure.NO_ACTION)
            .unless_decided(~valid[point], Failure.BAD_STEP)
        )
        return tables, mask, status

    def starts(self, key: PRNGKeyArray) -> tuple[PyTree, Bool[Array, " start"]]:
        """A sample of first states, and which of them are terminal."""
        states = jax.vmap(self.problem.reset)(jax.random.split(key, _STARTS))
        return states, jax.vmap(self.problem.is_terminal)(states).astype(bool)

    def finals(self, states: PyTree) -> Float[Array, "row k"]:
        """The final rewards of successors."""
        return jax.vmap(jax.vmap(lambda state: horizon_reward(self.problem, state, True)))(states)

    def _as_states(self, points: PyTree) -> tuple[PyTree, Bool[Array, " point"]]:
        """The points in the types of the problem's states, and which of them are no states."""
        kinds, structure = jax.tree.flatten(state_type(self.problem))
        parts, foreign = [], jnp.zeros(count_of(points), bool)
        given = jax.tree.leaves(points)
        if jax.tree.structure(points) != structure:
            columns = jnp.split(given[0], np.cumsum([kind.size for kind in kinds])[:-1], 1)
            given = [x.reshape(-1, *kind.shape) for x, kind in zip(columns, kinds, strict=True)]
        for part, kind in zip(given, kinds, strict=True):
            if eqx.is_inexact_array(part) and not jnp.issubdtype(kind.dtype, jnp.inexact):
                whole, size = jnp.round(part).astype(kind.dtype), abs(part).max(0, keepdims=True)
                slack = jnp.minimum(_GRID_ROUNDINGS * unit_roundoff(part.dtype) * size, 0.25)
                foreign |= (abs(part - whole) > slack).reshape(len(part), -1).any(1)
                part = whole
            parts.append(part.astype(kind.dtype))
        if isinstance(self.problem, FiniteProblem):
            foreign |= (parts[0] < 0) | (parts[0] >= self.problem.n_states)
        return structure.unflatten(parts), foreign


def sampled(
    problem: Problem,
    approximator: Approximator,
    key: PRNGKeyArray | None,
    samples: int | None,
    actions: ArrayLike | None,
) -> tuple[Sampled, PRNGKeyArray]:
    """Check the options that the approximate solvers share. A key is needed only for draws."""
    require_problem(problem)
    if overrides(problem, Problem, "observe"):
        raise ValueError("Approximate values need a problem whose state is seen as it is.")
    candidates = _as_candidates(problem, actions)
    state, points = state_type(problem), eqx.filter_eval_shape(_points_of, approximator)
    size = sum(x.size for x in jax.tree.leaves(state))
    given = jax.tree.map(lambda x: x.shape[1:], points)
    wanted = jax.tree.map(lambda x: x.shape, state)
    # A vector stands for the leaves of a pytree, one after another.
    flat = isinstance(points, jax.ShapeDtypeStruct) and not isinstance(state, jax.ShapeDtypeStruct)
    if given != ((size,) if flat else wanted):
        raise ValueError(f"Each point has shape {given}, but a state has shape {wanted}.")

    if samples is None and lists_outcomes(problem):
        width = outcome_count(problem)
    else:
        random = draws_steps(problem)
        if random and key is None:
            raise ValueError("The problem's steps are random, so drawing them needs key=.")
        samples = as_count("samples", _DEFAULT_SAMPLES if samples is None else samples)
        width = samples = samples if random else 1
    n_actions = problem.action_space.n if candidates is None else len(candidates)  # pyright: ignore[reportAttributeAccessIssue]
    refuse_huge("The points' successors", count_of(points) * n_actions * width * size)
    key = jax.random.key(0) if key is None else key
    eqx.filter_eval_shape(key_words, key)  # This names what is wrong with anything but one key.
    return Sampled(problem, candidates, samples), key


def describe(status: Status) -> str:
    """The message of a failure."""
    return _MESSAGES[int(status.code)].format(**status.details)


def count_of(points: PyTree) -> int:
    """The number of points."""
    return len(jax.tree.leaves(points)[0])


def _not_finite(states: PyTree) -> Bool[Array, "a k"]:
    parts = [~jnp.isfinite(x).reshape(*x.shape[:2], -1) for x in jax.tree.leaves(states)]
    return jnp.concatenate(parts, -1).any(-1)


@filter_jit
def _points_of(approximator: Approximator) -> PyTree:
    return approximator.points


def _as_candidates(problem: Problem, actions: Any) -> Float[Array, "a ..."] | None:
    space = problem.action_space
    if isinstance(space, Discrete):
        if actions is not None:
            raise ValueError("actions= is for a Box of actions; discrete ones are all tried.")
        return None
    if actions is None:
        raise ValueError("The actions are continuous, so pass those to try as actions=.")
    array = as_array("actions", actions)
    if array.ndim == 0 or array.shape[1:] != space.shape or not array.size:
        raise ValueError(
            f"actions must hold actions of shape {space.shape} along a first axis: {array.shape}."
        )
    candidates = to_device(array, float_dtype(problem.gamma))
    if not is_traced(candidates, space):
        rows, low, high = (np.asarray(x) for x in (candidates, space.low, space.high))
        inside = np.isfinite(rows) & (rows >= low) & (rows <= high)
        refuse(~inside, lambda at, *_: f"actions[{at}] is {array[at]}, outside the action space.")
    return candidates

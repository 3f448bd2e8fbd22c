"""Demonstrations in any form, as checked steps on the device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.arrays import array_module, float_dtype, is_traced, to_device
from .._numerics.bins import paired_sums_by_index
from .._numerics.xla.programs import filter_jit
from ..core import Discrete, FiniteProblem, Problem, Rollouts
from ..core._errors import as_count, raise_if, suggestion
from ..core._interfaces import Space, require_one_agent, require_problem, settled_outcomes
from ..core._pytrees import overrides
from ..models._checks import HARMLESS, as_array, refuse, refuse_rounding, rounding
from ..models._labels import from_numbers
from ..rl._analysis import Log, Logs


class Examples(NamedTuple):
    """Actions to imitate, in one flat axis. Those that were not `taken` are padding."""

    observation: Array
    action: Array
    available: Bool[Array, "step a"] | None
    taken: Bool[Array, " step"]


class Demonstrations(NamedTuple):
    """Examples, with their place in their episodes.

    Attributes:
        reached: The next observation, where it is `known`.
        last: Whether the step is its episode's last.
        ended: The chance that the episode terminated with the step.
        episodes: The number of episodes.
    """

    examples: Examples
    time: Int[Array, " step"]
    reached: Array
    known: Bool[Array, " step"]
    last: Bool[Array, " step"]
    ended: Float[Array, " step"]
    episodes: Float[Array, ""]

    def weights(self, gamma: Array, horizon: int | None) -> Float[Array, " step"]:
        """Each step's share in the discounted sum over a mean episode."""
        counted = self.examples.taken & (horizon is None or self.time < horizon)
        return jnp.where(counted, gamma**self.time, 0) / self.episodes

    def counts(
        self, gamma: Array, horizon: int | None, shape: tuple[int, ...]
    ) -> Float[Array, "t s a"]:
        """The weights, summed by time, state and action. The last time stands for all later."""
        cells = jnp.ravel_multi_index((self.time, *self.examples[:2]), shape, mode="clip")
        weights = self.weights(gamma, horizon)
        return paired_sums_by_index(cells, weights, math.prod(shape)).reshape(shape)


def read(problem: Problem, given: Logs) -> Demonstrations:
    """The one conversion. It refuses a step that the problem does not allow."""
    require_one_agent(problem, "Imitation")
    spaces, dtype = (problem.observation_space, problem.action_space), float_dtype(problem.gamma)
    if any(map(np.ma.is_masked, jax.tree.leaves(given))):
        raise ValueError(
            "The demonstrations have masked entries. Leave those steps out, and give a list of "
            "episodes of any lengths."
        )
    log = Log(given, ("observations", "actions"), len(spaces[1].shape))

    place = _namer(log)
    # What the library returns holds indices, whatever the labels are.
    holds_indices = (
        is_traced(given)
        or all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given))
        or isinstance(given, Rollouts)
    )
    members = functools.partial(_members, log, holds_indices, dtype)
    hidden = overrides(problem, Problem, "observe")
    seen = spaces[0], getattr(problem, "observations" if hidden else "states", None)
    reached, known = log.following("observations")
    # As one column, the two cannot be read in different ways.
    both = array_module(reached).concatenate([log.column("observations"), reached])
    both = members("observation", both, *seen)
    observations, reached = both[: len(known)], both[len(known) :]
    actions = members("action", log.column("actions"), spaces[1], getattr(problem, "actions", None))

    last = log.time + 1 == log.lengths[log.episode]
    states, stated = None, None
    if isinstance(given, Rollouts):
        stated = given.terminated
        if hidden and overrides(problem, Problem, "available"):
            states = jax.tree.map(functools.partial(log.column, "states"), given.states)
    ends = last & (log.lengths < log.lengths.max() if stated is None else stated)[log.episode]
    examples = Examples(observations, actions, None, to_device(log.taken, bool))
    partial = Demonstrations(
        examples,
        to_device(log.time, jnp.int32),
        reached,
        to_device(known, bool),
        to_device(last, bool),
        to_device(ends, dtype),
        to_device(len(log.widths), dtype),
    )
    steps, allowed = _completed(problem, partial, states, stated is not None)
    _require(allowed, lambda at: f"The action at {place(at)} is not available there.")
    taken = steps.examples.taken
    _require(
        jnp.append(True, taken[:-1]) | ~taken | (steps.time == 0),
        lambda at: f"The step at {place(at)} follows a terminal state. Give each episode apart.",
    )
    _require(taken.any()[None], lambda _: "Every step is from a terminal state.")
    return steps


def _namer(log: Log) -> Callable[[Any], str]:
    """Names a row. A traced program keeps it, so it holds none of the log's traced columns."""
    episode, time = log.episode, log.time

    def place(at: Any) -> str:
        later, at = divmod(int(at), len(time))
        return f"episode {episode[at]}, step {time[at] + later}"

    return place


def _from_text(log: Log, name: str, given: np.ndarray, labels: Any) -> np.ndarray:
    index = {str(label): at for at, label in enumerate(labels)}
    words, found = np.unique(given.astype(str), return_inverse=True)
    found = np.array([index.get(word, -1) for word in words.tolist()])[found]
    for at in np.flatnonzero(found < 0)[:1]:
        word, place = str(given[at]), _namer(log)
        hint = suggestion(word, index, labels=True)
        raise ValueError(f"The {name} at {place(at)} is {word!r}. {hint}")
    return found


def _members(
    log: Log, holds_indices: bool, dtype: Any, name: str, values: Any, space: Space, labels: Any
) -> Array:
    """A column of the log as checked members of a space, on the device."""
    if labels is not None and values.ndim == 1 and _is_text(values):
        values = _from_text(log, name, values, labels)
    elif labels is not None and values.ndim == 1 and not holds_indices:
        values = from_numbers(name, labels, as_array(f"The demonstrated {name}", values))
    values = as_array(f"The demonstrated {name}", values)
    if values.shape[1:] != space.shape:
        raise ValueError(f"Each {name} must have shape {space.shape}, not {values.shape[1:]}.")
    if isinstance(space, Discrete):
        wanted = f"a whole number from 0 to {space.n - 1}"
        fits = (values >= 0) & (values < space.n) & (values == values.round())
    else:
        wanted, fits = "finite", (abs(values) < np.inf).reshape(len(values), -1).all(1)
    idle = array_module(log.taken).resize(~log.taken, len(fits))
    place = _namer(log)
    _require(fits | idle, lambda at: f"The {name} at {place(at)} must be {wanted}.")
    if not isinstance(space, Discrete) and not is_traced(values, idle) and not idle.all():
        seen = np.asarray(values, float)[~idle].reshape((~idle).sum(), -1)
        # An entry that is all but constant, as the cosine of a small angle is, loses nothing.
        varies = seen.std(0) > 1e-3
        ruined = varies & (abs(rounding(seen, dtype)).max(0) > HARMLESS * seen.std(0))
        refuse_rounding(ruined, dtype, lambda at: f"entry {at} of the demonstrated {name}")
    return to_device(values, jnp.int32 if isinstance(space, Discrete) else dtype)


def _is_text(values: Any) -> bool:
    return values.dtype.kind == "U" or (values.dtype == object and isinstance(values[0], str))


@filter_jit
def _completed(
    problem: Problem, steps: Demonstrations, states: PyTree, ends_are_stated: bool
) -> tuple[Demonstrations, Bool[Array, " step"]]:
    """Add the masks and endings that the problem can tell, and say which actions it allows."""
    seen, action, _, taken = steps.examples
    space, visible = problem.action_space, not overrides(problem, Problem, "observe")
    states = seen if visible else states
    if visible and not ends_are_stated:

        def chance_of_end(state: Array, action: Array) -> Array:
            probs, reached, _ = settled_outcomes(problem, state, action)  # pyright: ignore[reportArgumentType]
            return (probs * jax.vmap(problem.is_terminal)(reached)).sum()

        ended = steps.ended
        if isinstance(problem, FiniteProblem):
            ended = jax.vmap(chance_of_end)(seen, action)
        if overrides(problem, Problem, "is_terminal"):
            ended = jnp.where(steps.known, jax.vmap(problem.is_terminal)(steps.reached), ended)
        steps = steps._replace(ended=jnp.where(steps.last, ended, 0).astype(steps.ended.dtype))
    if problem.horizon is not None:
        timed_out = steps.last & (steps.time + 1 >= problem.horizon)
        steps = steps._replace(ended=jnp.where(timed_out, 1, steps.ended))
    if not isinstance(space, Discrete):
        return steps, jnp.ones_like(taken)

    mask = None if states is None else jax.vmap(problem.available)(states)
    mask = jnp.ones((len(taken), space.n), bool) if mask is None else jnp.asarray(mask, bool)
    if visible:
        # A log may well repeat its terminal state, where no action means anything.
        taken &= ~jax.vmap(lambda state: jnp.asarray(problem.is_terminal(state), bool))(seen)
    allowed = mask[jnp.arange(len(action)), action] | ~taken
    return steps._replace(examples=Examples(seen, action, mask, taken)), allowed


def _require(holds: Any, describe: Any) -> None:
    if is_traced(holds):
        raise_if(~holds.all(), describe, jnp.argmin(holds))
    else:
        refuse(~np.asarray(holds), describe)


def empirical_occupancy(
    mdp: FiniteProblem, demonstrations: Logs, *, horizon: int | None = None
) -> Float[Array, "s a"]:
    """The mean discounted number of times that the demonstrations take each action.

    It is on the scale of `mdps.occupancy`. With `features[s, a, f]`, the feature counts are
    `jnp.tensordot(occupancy, features)`.

    Args:
        mdp: Gives the sizes and the discount.
        demonstrations: As in `behavioral_cloning`.
        horizon: How many steps of each to count; by default all.

    Example:
        >>> import admjax as adm
        >>> chain = adm.DiscreteMDP([[[0, 1]], [[0, 1]]], [[0], [0]], 0.5, start=0)
        >>> adm.imitation.empirical_occupancy(chain, ([0, 1, 1], [0, 0, 0])).tolist()
        [[1.0], [0.75]]
    """
    require_visible(mdp)
    horizon = mdp.horizon if horizon is None else as_count("horizon", horizon)
    return occupancy_of(mdp, read(mdp, demonstrations), horizon)


@filter_jit
def occupancy_of(
    mdp: FiniteProblem, steps: Demonstrations, horizon: int | None
) -> Float[Array, "s a"]:
    """`empirical_occupancy` of steps that have been read."""
    return steps.counts(jnp.asarray(mdp.gamma), horizon, (1, mdp.n_states, mdp.n_actions))[0]


def require_visible(mdp: Any) -> None:
    """Refuse anything but a finite problem whose agents see its state."""
    require_problem(mdp, FiniteProblem)
    if overrides(mdp, Problem, "observe"):
        raise ValueError("This method needs a problem whose state is observed. Use gail or dagger.")

"""What all filters share: their interface, and how they report a failure."""

import abc
import enum
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.random import sampling
from ..._numerics.xla.programs import filter_jit
from ...core import Box, Discrete, Problem, Uniform
from ...core._errors import as_count, name_of
from ...core._interfaces import Key as KeyNoise
from ...core._interfaces import Space, choice_noise, from_key, require_problem, require_spaces
from ...core._iteration import FIRST_FAILURE, Status
from ...core._pytrees import Module, summary
from .inputs import as_members, narrowed

Belief = PyTree
Key = PRNGKeyArray | None


class Update(NamedTuple):
    """The result of one reading.

    Attributes:
        belief: The belief after it.
        log_likelihood: Its log probability or density under the belief before it.
    """

    belief: Belief
    log_likelihood: Float[Array, ""]

    __repr__ = summary


# It takes a key, a belief, an action and an observation.
Corrector = Callable[[Any, Belief, Any, Array], Update]


class Failure(enum.IntEnum):
    """Why a step has no posterior. After the first, the prediction may stand in for one."""

    IMPOSSIBLE = FIRST_FAILURE
    BAD_ACTION = enum.auto()
    BAD_OBSERVATION = enum.auto()
    NOT_VALID = enum.auto()
    STALLED = enum.auto()


class Filter(Module):
    """The base of the filters, which turn actions and observations into beliefs (chapter 19).

    A filter holds a model and no belief, so every method is a pure function that works under
    `jit`, `vmap` and `grad`. One that draws nothing takes `None` for a key.

    Example:
        >>> import admjax as adm
        >>> exact = adm.filters.Discrete(adm.problems.crying_baby())
        >>> belief, log_likelihood = exact.update(None, [0.8, 0.2], 2, 0)
        >>> round(float(belief[1]), 4)
        0.7568
    """

    model: Problem

    _is_random: ClassVar[bool] = False
    _remedy: ClassVar[str] = ""

    def __post_init__(self) -> None:
        require_problem(self.model)
        require_spaces(self.model)

    def init(self, key: Key = None) -> Belief:
        """The belief about the first state, before any reading of it."""
        belief, status = _started(self, self._key(key))
        self._raise_if_failed(status)
        return belief

    def predict(self, key: Key, belief: Belief, action: Any) -> Belief:
        """The belief after an action, with no reading."""
        return self._call(key, belief, action, None, moves=True, throw=True).belief

    def correct(
        self, key: Key, belief: Belief, action: Any, observation: Any, *, throw: bool = True
    ) -> Update:
        """Take in a reading of the state that `action` reached, or `None` for the first state."""
        return self._call(key, belief, action, observation, moves=False, throw=throw)

    def update(
        self, key: Key, belief: Belief, action: Any, observation: Any, *, throw: bool = True
    ) -> Update:
        """`predict`, then `correct`.

        Raises:
            RuntimeError: If the observation is impossible, or the action, belief or model is not
                valid, also under `jit`. With `throw=False` the log-likelihood tells instead: an
                impossible observation gives minus infinity and leaves the predicted belief, and
                the others give NaN.
        """
        return self._call(key, belief, action, observation, moves=True, throw=throw)

    def sample(
        self, key: PRNGKeyArray, belief: Belief, samples: int, *, stratified: bool = False
    ) -> PyTree:
        """States drawn from a belief, along a first axis.

        They are independent unless `stratified`, which gives each discrete state or particle its
        share of the draws, up to rounding.
        """
        return self._sample(key, self._as_belief(belief), as_count("samples", samples), stratified)

    @abc.abstractmethod
    def _start(self, key: Any) -> Belief:
        """`init`, unchecked."""

    @abc.abstractmethod
    def _as_belief(self, given: Any) -> Belief:
        """A user's belief in the filter's own form and types."""

    @abc.abstractmethod
    def _is_valid_belief(self, belief: Belief) -> Bool[Array, ""]:
        """Whether a belief is a distribution."""

    @abc.abstractmethod
    def _sample(self, key: PRNGKeyArray, belief: Belief, count: int, stratified: bool) -> PyTree:
        """`sample`, unchecked."""

    @abc.abstractmethod
    def _predict(self, key: Any, belief: Belief, action: Array) -> Belief:
        """`predict`, unchecked."""

    @abc.abstractmethod
    def _stepper(self, *, moves: bool) -> Corrector:
        """`update` or, with no move, `correct`, unchecked and on the form of `_to_carried`.

        Ask for it outside a loop, as it may work something out first. An impossible observation
        leaves the predicted belief.
        """

    def _updater(self, *, moves: bool = True) -> Corrector:
        """The same on plain beliefs."""
        stepper = self._stepper(moves=moves)

        def step(key: Any, belief: Belief, action: Any, observation: Array) -> Update:
            carried, log_likelihood = stepper(key, self._to_carried(belief), action, observation)
            return Update(self._from_carried(carried), log_likelihood)

        return step

    def _belief_space(self) -> Space:
        """An empty box, for beliefs that are pytrees."""
        return Box(*np.array([0, 1], float_dtype(self.model.gamma)), shape=(0,))

    def _needs_float64(self, observations: Any) -> bool:
        """Whether `run` should take these concrete readings in float64."""
        return False

    def _has_stalled(self, first: Belief, last: Belief, actions: Array) -> Bool[Array, ""] | bool:
        """Whether a run went on after rounding had stopped its belief from learning."""
        return False

    def _to_carried(self, belief: Belief) -> PyTree:
        """A belief in the form that `run` carries, which may keep more digits."""
        return belief

    def _from_carried(self, carried: PyTree) -> Belief:
        """The inverse of `_to_carried`."""
        return carried

    def _checked(self, update: Update, action: Any, observation: Any) -> tuple[Update, Status]:
        """The update, with a log-likelihood of NaN if it is not valid, and its status."""
        status, space = Status.start(), self.model.observation_space
        if action is not None:
            fits = _fits(self.model.action_space, action)
            status = status.unless_decided(jnp.logical_not(fits), Failure.BAD_ACTION)
        if observation is not None and isinstance(space, Discrete):
            fits = space.contains(observation)
            status = status.unless_decided(jnp.logical_not(fits), Failure.BAD_OBSERVATION)
        valid = self._is_valid_belief(update.belief) & (update.log_likelihood < jnp.inf)
        status = status.unless_decided(~valid, Failure.NOT_VALID)
        update = Update(update.belief, jnp.where(status.running, update.log_likelihood, jnp.nan))
        return update, status.unless_decided(update.log_likelihood == -jnp.inf, Failure.IMPOSSIBLE)

    def _can_start(self, belief: Belief) -> Bool[Array, ""]:
        """Whether the belief is valid, and the model too, whose numbers may have been traced."""
        return self._is_valid_belief(belief) & getattr(self.model, "_is_valid", lambda: True)()

    def _key(self, key: Key) -> Key:
        if key is None and self._is_random:
            raise TypeError(f"{type(self).__name__} draws at random, so it needs a key.")
        return key if self._is_random else None

    def _raise_if_failed(self, status: Status, least: int = FIRST_FAILURE) -> None:
        """The message may name the status's details called action, observation and reading."""
        labels = (getattr(self.model, name, None) for name in ("actions", "observations"))
        labels = (each if hasattr(each, "__len__") else range(0) for each in labels)
        describe = functools.partial(_describe, type(self).__name__, self._remedy, *labels)
        status.raise_if_failed(describe, least=least)

    def _call(
        self, key: Key, belief: Belief, action: Any, observation: Any, *, moves: bool, throw: bool
    ) -> Update:
        model = self.model
        if isinstance(belief, Update):
            raise TypeError("This is the pair (belief, log_likelihood). Pass its .belief.")
        if moves or action is not None:
            action = as_members("action", action, model)
        if observation is not None or not moves:
            observation = as_members("observation", observation, model)
        action, observation = narrowed(model, action, observation)
        belief = self._as_belief(belief)
        update, status = _stepped(self, self._key(key), belief, action, observation, moves)
        if throw:
            self._raise_if_failed(
                Status(status.code, {"action": action, "observation": observation})
            )
        return update


def split(key: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """Independent keys, by the cipher that XLA can vectorise."""
    return from_key(KeyNoise(count), key)


def draw_indices(
    key: PRNGKeyArray, weights: Float[Array, " k"], count: int, stratified: bool, used: Any = None
) -> Int[Array, " n"]:
    """Indices by weight: independent, or evenly spaced from one random offset.

    If only the first few will be `used`, it is those that are evenly spaced.
    """
    dtype, used = weights.dtype, count if used is None else used
    if not stratified:
        noise = from_key(choice_noise(len(weights), count), key, dtype)
        return jax.vmap(sampling.sampler(weights))(noise)
    offset = from_key(Uniform(), key, dtype)
    spaced = (jnp.arange(count, dtype=dtype) + offset) / jnp.maximum(used, 1)
    positions = jnp.minimum(spaced, 1 - jnp.finfo(dtype).epsneg).astype(dtype)
    return jax.vmap(sampling.quantile_function(weights))(positions)


@filter_jit
def _started(filter: Filter, key: Key) -> tuple[Belief, Status]:
    belief = filter._start(key)
    return belief, Status.start().unless_decided(~filter._can_start(belief), Failure.NOT_VALID)


@filter_jit
def _stepped(
    filter: Filter, key: Key, belief: Belief, action: Any, observation: Any, moves: bool
) -> tuple[Update, Status]:
    if observation is None:
        update = Update(filter._predict(key, belief, action), 0 * filter.model.gamma)
    else:
        update = filter._updater(moves=moves)(key, belief, action, observation)
    log_likelihood = jnp.where(filter._is_valid_belief(belief), update.log_likelihood, jnp.nan)
    return filter._checked(Update(update.belief, log_likelihood), action, observation)


def _fits(space: Space, action: Array) -> Bool[Array, ""]:
    return space.contains(action) if isinstance(space, Discrete) else jnp.isfinite(action).all()


def _describe(filter: str, remedy: str, actions: Any, observations: Any, status: Status) -> str:
    def name(kind: str, labels: Any, value: Any) -> str:
        indexed = np.asarray(value).dtype.kind == "i"
        return name_of(kind, labels, value) if indexed else f"{kind} {value}"

    action, observation, step = map(status.details.get, ("action", "observation", "reading"))
    moved = action is not None and status.details.get("moved", True)
    taken, seen = name("action", actions, action), name("observation", observations, observation)
    cause = {
        Failure.IMPOSSIBLE: (
            f"{seen} is impossible{f' after {taken}' if moved else ''}, given the belief."
            f"{remedy} With throw=False, the belief stays at its prediction"
        ),
        Failure.BAD_ACTION: f"the model cannot take {taken}",
        Failure.BAD_OBSERVATION: f"the model has no {seen}",
        Failure.NOT_VALID: (
            "the belief or the model is not valid. Look for probabilities that are no "
            "distribution, a negative variance, an unavailable action, a value that is not "
            "finite, or an observation_log_prob that is no logarithm"
        ),
        Failure.STALLED: (
            "each reading changes a variance by less than float32's precision. Call run outside "
            "jit, vmap and grad, where it computes in float64, or set JAX_ENABLE_X64=1"
        ),
    }[Failure(int(status.code))]
    return f"The {filter} filter failed{'' if step is None else f' at reading {step}'}: {cause}."

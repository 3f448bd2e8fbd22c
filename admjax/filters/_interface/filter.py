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

from ..._numerics.random import sampling
from ..._numerics.xla.programs import filter_jit
from ...core import Discrete, Problem, Uniform
from ...core._errors import as_count, name_of, raise_if
from ...core._interfaces import Key as KeyNoise
from ...core._interfaces import Space, choice_noise, from_key, require_problem, require_spaces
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


# These take a key, a belief and an action. A corrector takes an observation too.
Predictor = Callable[[Any, Belief, Array], Belief]
Corrector = Callable[[Any, Belief, Any, Array], Update]


class Fault(enum.IntEnum):
    """Why a step has no posterior."""

    NONE = 0
    IMPOSSIBLE = enum.auto()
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
        belief, invalid = _started(self, self._key(key))
        raise_if(invalid, functools.partial(self._describer(), Fault.NOT_VALID, None, None))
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
    def _is_sound(self, belief: Belief) -> Bool[Array, ""]:
        """Whether a belief is a distribution."""

    @abc.abstractmethod
    def _sample(self, key: PRNGKeyArray, belief: Belief, count: int, stratified: bool) -> PyTree:
        """`sample`, unchecked."""

    @abc.abstractmethod
    def _predictor(self) -> Predictor:
        """`predict`, unchecked. Ask for it outside a loop, as it may work something out first."""

    @abc.abstractmethod
    def _corrector(self) -> Corrector:
        """Likewise `correct`, which leaves the belief as it is after an impossible observation."""

    def _updater(self) -> Corrector:
        predict, correct = self._predictor(), self._corrector()

        def update(key: Any, belief: Belief, action: Array, observation: Array) -> Update:
            first, second = split(key, 2) if self._is_random else (None, None)
            return correct(second, predict(first, belief, action), action, observation)

        return update

    def _widens(self, observations: Any) -> bool:
        """Whether `run` should take these concrete readings in float64."""
        return False

    def _has_stalled(self, first: Belief, last: Belief, actions: Array) -> Bool[Array, ""] | bool:
        """Whether a run went on after rounding had stopped its belief from learning."""
        return False

    def _carried(self, belief: Belief) -> PyTree:
        """A belief in the form that `run` carries, which may keep more digits."""
        return belief

    def _shown(self, carried: PyTree) -> Belief:
        """The inverse of `_carried`."""
        return carried

    def _stepper(self, *, moves: bool) -> Corrector:
        """`update`, or with no move `correct`, on that form."""
        return self._updater() if moves else self._corrector()

    def _on_beliefs(self, stepper: Corrector) -> Corrector:
        def step(key: Any, belief: Belief, action: Any, observation: Array) -> Update:
            carried, log_likelihood = stepper(key, self._carried(belief), action, observation)
            return Update(self._shown(carried), log_likelihood)

        return step

    def _judged(self, update: Update, action: Any, observation: Any) -> tuple[Update, Array]:
        """The update, with a log-likelihood of NaN if it is not valid, and its `Fault`."""
        checks = {
            Fault.BAD_ACTION: action is None or _fits(self.model.action_space, action),
            Fault.BAD_OBSERVATION: observation is None
            or not isinstance(self.model.observation_space, Discrete)
            or self.model.observation_space.contains(observation),
            Fault.NOT_VALID: self._is_sound(update.belief) & (update.log_likelihood < jnp.inf),
        }
        fault = jnp.where(update.log_likelihood == -jnp.inf, Fault.IMPOSSIBLE, Fault.NONE)
        for kind, passed in reversed(checks.items()):
            fault = jnp.where(passed, fault, kind)
        log_likelihood = jnp.where(fault > Fault.IMPOSSIBLE, jnp.nan, update.log_likelihood)
        return Update(update.belief, log_likelihood), fault.astype(jnp.int32)

    def _can_start(self, belief: Belief) -> Bool[Array, ""]:
        """Whether the belief is valid, and the model too, whose numbers may have been traced."""
        return self._is_sound(belief) & getattr(self.model, "_is_valid", lambda: True)()

    def _key(self, key: Key) -> Key:
        if key is None and self._is_random:
            raise TypeError(f"{type(self).__name__} draws at random, so it needs a key.")
        return key if self._is_random else None

    def _describer(self) -> Callable[..., str]:
        """What puts a fault into words, given the action, the observation and any step."""
        labels = (getattr(self.model, name, None) for name in ("actions", "observations"))
        labels = (each if hasattr(each, "__len__") else range(0) for each in labels)
        return functools.partial(_describe, type(self).__name__, self._remedy, *labels)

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
        update, fault, failed = _stepped(self, self._key(key), belief, action, observation, moves)
        if throw:
            raise_if(failed, self._describer(), fault, action, observation)
        return update


def split(key: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """Independent keys, by the cipher that XLA can vectorise."""
    return from_key(KeyNoise(count), key)


def drawn(
    key: PRNGKeyArray, weights: Float[Array, " k"], count: int, stratified: bool
) -> Int[Array, " n"]:
    """Indices by weight: independent, or evenly spaced from one random offset."""
    if stratified:
        positions = evenly(from_key(Uniform(), key, weights.dtype), count, count)
        return jax.vmap(sampling.quantile_function(weights))(positions)
    noise = from_key(choice_noise(len(weights), count), key, weights.dtype)
    return jax.vmap(sampling.sampler(weights))(noise)


def evenly(offset: Float[Array, ""], count: int, used: Int[Array, ""] | int) -> Float[Array, " n"]:
    """`count` numbers below 1, of which the first `used` are evenly spaced on [0, 1)."""
    spaced = (jnp.arange(count, dtype=offset.dtype) + offset) / jnp.maximum(used, 1)
    return jnp.minimum(spaced, 1 - jnp.finfo(offset.dtype).epsneg).astype(offset.dtype)


@filter_jit
def _started(filter: Filter, key: Key) -> tuple[Belief, Bool[Array, ""]]:
    belief = filter._start(key)
    return belief, ~filter._can_start(belief)


@filter_jit
def _stepped(
    filter: Filter, key: Key, belief: Belief, action: Any, observation: Any, moves: bool
) -> tuple[Update, Int[Array, ""], Bool[Array, ""]]:
    if observation is None:
        update = Update(filter._predictor()(key, belief, action), 0 * filter.model.gamma)
    else:
        step = filter._updater() if moves else filter._corrector()
        update = step(key, belief, action, observation)
    log_likelihood = jnp.where(filter._is_sound(belief), update.log_likelihood, jnp.nan)
    update, fault = filter._judged(Update(update.belief, log_likelihood), action, observation)
    return update, fault, fault != Fault.NONE


def _fits(space: Space, action: Array) -> Bool[Array, ""]:
    return space.contains(action) if isinstance(space, Discrete) else jnp.isfinite(action).all()


def _describe(
    filter: str,
    remedy: str,
    actions: Any,
    observations: Any,
    fault: Any,
    action: Any,
    observation: Any,
    step: Any = None,
) -> str:
    def name(kind: str, labels: Any, value: Any) -> str:
        indexed = np.asarray(value).dtype.kind == "i"
        return name_of(kind, labels, value) if indexed else f"{kind} {value}"

    taken, seen = name("action", actions, action), name("observation", observations, observation)
    cause = {
        Fault.IMPOSSIBLE: (
            f"{seen} is impossible{'' if action is None else f' after {taken}'}, given the belief."
            f"{remedy} With throw=False, the belief stays at its prediction"
        ),
        Fault.BAD_ACTION: f"the model cannot take {taken}",
        Fault.BAD_OBSERVATION: f"the model has no {seen}",
        Fault.NOT_VALID: (
            "the belief or the model is not valid. Look for probabilities that are no "
            "distribution, a negative variance, an unavailable action, a value that is not "
            "finite, or an observation_log_prob that is no logarithm"
        ),
        Fault.STALLED: (
            "each reading changes a variance by less than float32's precision. Call run outside "
            "jit, vmap and grad, where it computes in float64, or set JAX_ENABLE_X64=1"
        ),
    }[Fault(int(fault))]
    return f"The {filter} filter failed{'' if step is None else f' at reading {step}'}: {cause}."

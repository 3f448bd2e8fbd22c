"""The finite MDP whose steps take different lengths of time."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._numerics.arrays import array_module, float_dtype, is_traced, take, to_device
from ..._numerics.summation import absorbed
from ...core import Step, Uniform, replace
from ...core._errors import as_real, check_keywords, counted, is_distribution
from ...core._pytrees import default, outline
from .._checks import validation
from .._checks.validation import Table
from .._mdp.convert import tabulated
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import is_stored
from .._mdp.matrices import from_scipy, holds_sparse
from .._mdp.sparse import SparseMDP
from .._mdp.tabular import TabularMDP
from .clocked import Clocked, Moment

KEYWORDS = "start", "terminal", "mask", "states", "actions", "grid"
# It stands for a `gamma` of 0, since an infinite rate would make every derivative NaN.
_FASTEST_DISCOUNT = 1e18


class Sojourns(NamedTuple):
    """What the wait for the next decision earns and discounts, in the mean.

    Attributes:
        losses: `1 - discounts`, with the digits that a short wait would lose.
    """

    rewards: Float[Array, "s a"]
    discounts: Float[Array, "s a"]
    losses: Float[Array, "s a"]


class SemiMarkovMDP(Clocked):
    """A finite MDP in which action `a` takes `durations[s, a]` (Puterman, chapter 11).

        U(s) = max_a R(s, a) + gamma ** durations(s, a) sum_s' T(s' | s, a) U(s')

    The reward is paid at the decision. With `average=True`, `solve` maximises the reward per unit
    of time, and the durations may be means.

    In a simulation, the state has the fields `state` and `time`, and an agent sees only the first.

    Args:
        T: Transition probabilities: an array `[s, a, s']`, SciPy matrices as for `from_scipy`, or
            a `DiscreteMDP` or `SparseMDP`, which also gives the keywords that are not passed.
        rewards: By `[s, a]`, or by outcome.
        durations: Positive, by `[s, a]`.
        gamma: The discount for one unit of time, from 0 to 1.
        discount_rate: `-log(gamma)`, to give in its place.
        successors: As for `SparseMDP`, with `T` as the `probs`.
        **keywords: `start`, `terminal`, `mask`, `states`, `actions` and `grid`, as for
            `DiscreteMDP`.

    Example:
        >>> import admjax as adm
        >>> # A short job pays 2 and takes 1 hour. A long one pays 5 and takes 3.
        >>> jobs = adm.models.SemiMarkovMDP([[[1], [1]]], [[2, 5]], [[1, 3]], 0.5)
        >>> float(adm.solve(jobs, average=True).gain), adm.solve(jobs).policy.tolist()
        (2.0, [1])
    """

    durations: Float[Array, "s a"]
    discount_rate: Float[Array, ""]

    _has_durations: ClassVar[bool] = True
    _from_rates: ClassVar[bool] = False
    noise = default(lambda self: Uniform())

    def __init__(
        self,
        T: Any,
        rewards: Table,
        durations: Table,
        gamma: Table | None = None,
        *,
        discount_rate: Table | None = None,
        successors: Table | None = None,
        **keywords: Any,
    ) -> None:
        check_keywords(keywords, KEYWORDS)
        if (gamma is None) == (discount_rate is None):
            raise TypeError("SemiMarkovMDP needs either gamma or discount_rate=.")
        self._tables = _moves(T, rewards, successors, keywords)
        self._init_times(durations, discount_rate if gamma is None else _rate_of(gamma))

    @property
    def gamma(self) -> Float[Array, ""]:
        """The discount for one unit of time."""
        rate = self.discount_rate
        return to_device(array_module(rate).exp(-_widened(rate)), rate.dtype)

    @property
    def start(self) -> Float[Array, " s"]:
        return self._tables.start

    @property
    def terminal(self) -> Bool[Array, " s"]:
        return self._tables.terminal

    @property
    def mask(self) -> Bool[Array, "s a"]:
        """Which actions each state offers."""
        return self._tables.mask

    @property
    def T(self) -> Float[Array, "s a s"]:
        """Where the next decision is made. A sparse model builds this dense table on request."""
        return self._tables.T  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def R(self) -> Float[Array, "s a"]:
        """The expected reward from one decision to the next; 0 at terminal states."""
        rate = self.discount_rate[..., None, None]
        return self._sojourns(self._tables.R, self.durations, rate).rewards

    def is_terminal(self, state: Moment) -> Bool[Array, ""]:
        return self.terminal[self._moment(state).state]

    def available(self, state: Moment) -> Bool[Array, " a"]:
        return self._tables.available(self._moment(state).state)

    def transition(self, state: Moment, action: ArrayLike, noise: PyTree) -> Step:
        return self._step(self._tables.transition, self._moment(state), jnp.asarray(action), noise)

    def __repr__(self) -> str:
        return outline(self, counted(self.n_states, "state"), counted(self.n_actions, "action"))

    @staticmethod
    def _sojourns(R: Any, durations: Any, rate: Any) -> Sojourns:
        """From the tables' expected rewards and a discount rate, in NumPy or in JAX."""
        xp = np if isinstance(durations, np.ndarray) else jnp
        return Sojourns(R, xp.exp(-rate * durations), -xp.expm1(-rate * durations))

    def _wait(self, duration: Array, paid: Array, noise: PyTree) -> tuple[Array, Array]:
        """How long a step lasts and what it earns, from the tables' entries."""
        return duration, paid

    def _step(self, move: Callable[..., Step], now: Moment, action: Array, noise: PyTree) -> Step:
        reached, paid, ended = move(now.state, action, noise[0] if noise.ndim else noise)
        row = now.state * self.n_actions + jnp.clip(action, 0, self.n_actions - 1)
        mean = take(self.durations.ravel(), row)
        duration, reward = self._wait(mean, paid, noise)
        duration = jnp.where(self.terminal[now.state], 0, duration)
        assert now.remainder is not None
        then = Moment(reached, *absorbed(now.time, now.remainder + duration))
        return Step(then, jnp.where((mean > 0) & (mean < jnp.inf), reward, jnp.nan), ended)

    def _at_start(self, state: Int[Array, ""]) -> Moment:
        zero = jnp.zeros((), self.durations.dtype)
        return Moment(state, zero, zero)

    def _discount(self, state: Moment) -> Float[Array, ""]:
        return jnp.exp(-self.discount_rate * state.time)

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        move, valid = self._tables._prepared_transition(), is_distribution(self.start)

        def transition(now: Moment, action: Array, noise: PyTree) -> Step:
            step = self._step(move, now, action, noise)
            return step._replace(reward=jnp.where(valid, step.reward, jnp.nan))

        return transition

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, for `replace` to update with `changes`."""
        rate = None if "gamma" in changes else self.discount_rate
        tables = {"T": self._tables, "rewards": self._tables.rewards, "durations": self.durations}
        return tables | {"gamma": None, "discount_rate": rate} | self._keywords()

    def _keywords(self) -> dict[str, Any]:
        keywords = self._tables._keywords()
        return {name: keywords[name] for name in KEYWORDS} | {"successors": None}

    def _init_times(self, durations: Table, discount_rate: Any) -> None:
        tables, times = self._tables, validation.as_array("durations", durations)
        dtype, shape = tables.gamma.dtype, (self.n_states, self.n_actions)
        if times.shape != shape:
            raise ValueError(f"durations must have shape {shape}, not {times.shape}.")
        mask = True if tables._mask is None else tables._mask
        xp, limits = array_module(times, tables.terminal, mask), jnp.finfo(dtype)
        faults = ~((times >= limits.tiny) & (times <= limits.max))
        unused = xp.asarray(tables.terminal)[:, None] | ~xp.asarray(mask)
        validation.refuse(
            faults & ~unused,
            lambda *at: (
                f"The duration at {tables._pair(*at)} is {times[at]:g}, but it must be positive "
                f"and finite in {dtype}."
            ),
        )
        self.durations = to_device(xp.where(faults & unused, 1, times), dtype)
        self.discount_rate = to_device(as_real("discount_rate", discount_rate, least=0), dtype)


def _moves(T: Any, rewards: Any, successors: Any, keywords: dict[str, Any]) -> TabularMDP:
    """The model of where each decision leads and what it pays, with no discount."""
    if successors is not None:
        return SparseMDP(successors, T, rewards, 1.0, **keywords)
    if not isinstance(T, TabularMDP):
        return (from_scipy if holds_sparse(T) else DiscreteMDP)(T, rewards, 1.0, **keywords)
    if T.horizon is not None:
        raise ValueError("A SemiMarkovMDP has no horizon, so the model given as T cannot have one.")
    return replace(T if is_stored(T) else tabulated(T), rewards=rewards, gamma=1.0, **keywords)


def _rate_of(gamma: Any) -> Any:
    """A Python number keeps its distance from 1, which float32 would round."""
    gamma = _widened(validation.checked_discount(gamma))
    xp = array_module(gamma)
    return xp.where(gamma == 0, _FASTEST_DISCOUNT, 0 - xp.log(xp.where(gamma == 0, 1, gamma)))


def _widened(number: Any) -> Any:
    return number.astype(float_dtype(number)) if is_traced(number) else np.asarray(number, float)

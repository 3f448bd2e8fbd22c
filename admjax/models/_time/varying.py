"""The finite MDP whose tables change with the step."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._numerics.arrays import array_module, is_traced, take, to_device
from ..._numerics.random import sampling
from ...core import FiniteProblem, Step, Uniform, replace
from ...core._errors import as_count, counted, is_distribution, name_of
from ...core._interfaces import require_problem
from ...core._pytrees import default, outline
from .._checks import validation
from .._checks.validation import Table
from .._mdp.convert import final_table, tabulated
from .._mdp.dense import DiscreteMDP
from .._mdp.entries import is_stored
from .._mdp.sparse import SparseMDP
from .clocked import Clocked, Moment
from .stacking import end_to_end, member, refuse_huge_stack, stacked

# A function of the step is called this many times at most.
MOST_STEPS = 10**6


class TimeVaryingMDP(Clocked):
    """One finite MDP for each step of a horizon (Puterman, chapter 4).

        U_H = final_reward,    U_t(s) = max_a R_t(s, a) + gamma sum_s' T_t(s' | s, a) U_{t+1}(s')

    The stages may differ in their probabilities, rewards and masks, and may be dense or sparse.
    They share their states, actions, terminal states and `gamma`. A stage that is given several
    times as the same object is stored once. `solve` gives a `TimedPolicy`.

    In a simulation, the state has the fields `state` and `time`, and an agent sees only the first.

    Args:
        stages: The model of step 0, of step 1 and so on, or a function that gives the model of a
            step. It is called once with each step, as a Python integer. A stage's own horizon
            plays no part.
        final_reward: What each state is worth after the last step, unless it is terminal.
        horizon: The number of steps, which a function needs.
        gamma: The discount, if it is not the stages' own.
        start: As for `DiscreteMDP`. By default it is that of the first stage.

    Example:
        >>> import admjax as adm
        >>> # Keep a crop or sell it. The price changes, and what is left at the end fetches 2.
        >>> T = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
        >>> market = lambda price: adm.DiscreteMDP(T, [[0, price], [0, 0]], 1.0, start=0)
        >>> year = adm.models.TimeVaryingMDP(map(market, [1, 3, 1]), final_reward=[2, 0])
        >>> solution = adm.solve(year)
        >>> float(solution.value), solution.policy.table[:, 0].tolist()
        (3.0, [0, 1, 0])
    """

    # `_tables` holds the different stages along a first axis, and this says which each step has.
    _order: Int[Array, " t"]
    final_reward: Float[Array, " s"]
    horizon: int = eqx.field(static=True)

    noise = default(lambda self: Uniform())

    def __init__(
        self,
        stages: Iterable[FiniteProblem] | Callable[[int], FiniteProblem],
        final_reward: Table | None = None,
        *,
        horizon: int | None = None,
        gamma: Table | None = None,
        start: Any = None,
    ) -> None:
        distinct, order = list[Any](), list[int]()
        # Each stage is kept beside its place, so that no later one is given its id.
        seen: dict[int, tuple[int, Any]] = {}
        for step, stage in enumerate(_each(stages, horizon)):
            if id(stage) not in seen:
                seen[id(stage)] = len(distinct), stage
                distinct.append(_as_stage(step, stage, gamma, None if step else start))
                _require_alike(step, distinct[0], distinct[-1])
                last = distinct[-1]
                table = last.T if isinstance(last, DiscreteMDP) else last.probs
                refuse_huge_stack(len(distinct), table.shape)
            order.append(seen[id(stage)][0])
        if not order:
            raise ValueError("stages is empty.")
        if horizon is not None and len(order) != as_count("horizon", horizon):
            raise ValueError(f"horizon is {horizon}, but there are {len(order)} stages.")
        self.horizon, self._order = len(order), to_device(order, jnp.int32)
        self._tables = stacked(distinct, self.horizon)
        final = np.zeros(self.n_states) if final_reward is None else final_reward
        self.final_reward = to_device(distinct[0]._final_table(final), self._tables.gamma.dtype)  # pyright: ignore[reportIncompatibleMethodOverride]

    @property
    def gamma(self) -> Float[Array, ""]:
        return self._tables.gamma[..., 0]

    @property
    def start(self) -> Float[Array, " s"]:
        return self._tables.start[..., 0, :]

    @property
    def terminal(self) -> Bool[Array, " s"]:
        return self._tables.terminal[..., 0, :]

    def stage(self, step: ArrayLike) -> DiscreteMDP | SparseMDP:
        """The model of a step, counted from 0."""
        if not is_traced(step) and as_count("step", step, least=0) >= self.horizon:
            raise ValueError(f"step {step} is outside 0 to {self.horizon - 1}.")
        return member(self._tables, self._order[step])

    def is_terminal(self, state: Moment) -> Bool[Array, ""]:
        now = self._moment(state)
        return self.terminal[now.state] | (now.time >= self.horizon)

    def available(self, state: Moment) -> Bool[Array, " a"]:
        return end_to_end(self._tables).available(self._row(self._moment(state)))

    def outcomes(self, state: Moment, action: ArrayLike) -> tuple[Array, Moment, Array]:
        """Each outcome's probability, next state and reward. The last step pays `final_reward`."""
        now = self._moment(state)
        probs, *rest = end_to_end(self._tables).outcomes(self._row(now), jnp.asarray(action))
        steps = jax.vmap(functools.partial(self._step, now, self._is_valid()))(*rest)
        return probs, steps.state, steps.reward

    def transition(self, state: Moment, action: ArrayLike, noise: Float[Array, ""]) -> Step:
        now, action = self._moment(state), jnp.asarray(action)
        probs, reached, rewards = end_to_end(self._tables).outcomes(self._row(now), action)
        drawn = sampling.pick(probs, noise)
        valid = self._is_valid() & is_distribution(probs) & self.available(now)[action]
        valid &= self.action_space.contains(action)
        for index in now.state, reached[drawn]:
            valid &= self.observation_space.contains(index)
        return self._step(now, valid, reached[drawn], rewards[drawn])

    def __repr__(self) -> str:
        return outline(self, counted(self.n_states, "state"), counted(self.n_actions, "action"))

    def _at_start(self, state: Int[Array, ""]) -> Moment:
        return Moment(state, jnp.int32(0))

    def _row(self, now: Moment) -> Int[Array, ""]:
        stage = take(self._order, jnp.clip(now.time, 0, self.horizon - 1))
        return stage * self.n_states + now.state

    def _step(self, now: Moment, valid: Array, reached: Array, reward: Array) -> Step:
        """The step that reaches this state, unless the episode is over already."""
        over = self.is_terminal(now)
        then = Moment(jnp.where(over, now.state, reached), now.time + ~over)
        is_paid = (then.time == self.horizon) & ~self.terminal[reached]
        reward += jnp.where(is_paid, self.gamma * self.final_reward[reached], 0)
        reward = jnp.where(over, 0, jnp.where(valid, reward, jnp.nan))
        return Step(then, reward, self.is_terminal(then))

    def _unlike(self) -> Bool[Array, " stage"]:
        """Which of the different stages do not share the first one's discount and ends."""
        gamma, terminal = self._tables.gamma, self._tables.terminal
        return (gamma != gamma[0]) | (terminal != terminal[:1]).any(1)

    def _is_valid(self) -> Bool[Array, ""]:
        return ~self._unlike().any() & is_distribution(self.start)

    def _prepared_transition(self) -> Callable[[Any, Any, PyTree], Step]:
        sample, valid = end_to_end(self._tables)._row_sampler(), self._is_valid()

        def transition(now: Moment, action: Array, noise: Float[Array, ""]) -> Step:
            # The loop reports an action out of range; this only keeps the read in bounds.
            row = self._row(now) * self.n_actions + jnp.clip(action, 0, self.n_actions - 1)
            return self._step(now, valid, *sample(row, noise))

        return transition

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, for `replace` to update with `changes`."""
        kept = {"final_reward": self.final_reward, "gamma": None, "start": None, "horizon": None}
        if "stages" in changes:
            horizon = self.horizon if callable(changes["stages"]) else None
            return kept | {"stages": None, "horizon": horizon}
        if is_traced(self._order):
            return kept | {"stages": map(self.stage, range(self.horizon))}
        distinct = [member(self._tables, index) for index in range(len(self._tables.gamma))]
        return kept | {"stages": [distinct[index] for index in np.asarray(self._order)]}


def _each(stages: Any, horizon: int | None) -> Iterator[Any]:
    if not callable(stages):
        if not isinstance(stages, Iterable):
            raise TypeError(
                "stages must be a list of finite MDPs or a function of the step, not "
                f"{type(stages).__name__}."
            )
        yield from stages
        return
    if horizon is None:
        raise ValueError("A function of the step needs horizon=, the number of steps.")
    if (count := as_count("horizon", horizon)) > MOST_STEPS:
        raise ValueError(f"horizon is {count}, past the limit of {MOST_STEPS:.0e} stages.")
    for step in range(count):
        try:
            stage = stages(step)
        except ValueError as error:
            raise ValueError(f"At step {step}: {error}") from error
        yield stage


def _as_stage(step: int, stage: Any, gamma: Any, start: Any) -> DiscreteMDP | SparseMDP:
    try:
        require_problem(stage, FiniteProblem)
    except TypeError as error:
        raise TypeError(f"At step {step}: {error}") from None
    if (final := final_table(stage)) is not None and (is_stored(stage) or not is_traced(final)):
        raise ValueError(
            f"The stage of step {step} has a final reward of its own, which would never be paid. "
            "Give it to TimeVaryingMDP as final_reward=."
        )
    model = stage if is_stored(stage) else tabulated(stage)
    changes = {"gamma": gamma, "start": start}
    changes = {name: value for name, value in changes.items() if value is not None}
    return replace(model, **changes) if changes else model


def _require_alike(step: int, first: Any, stage: Any) -> None:
    for name in "states", "actions":
        own, wanted = getattr(stage, name), getattr(first, name)
        if len(own) != len(wanted):
            raise ValueError(f"Step {step} has {len(own)} {name}, but step 0 has {len(wanted)}.")
        # A stage with no labels takes those of the first.
        if own is not wanted and not isinstance(own, range) and not isinstance(wanted, range):
            validation.refuse(
                np.array([a != b for a, b in zip(own, wanted, strict=True)]),
                lambda at, name=name, own=own, wanted=wanted: (
                    f"The stages must list their {name} in one order, but number {at} is "
                    f"{own[at]!r} at step {step} and {wanted[at]!r} at step 0."
                ),
            )
    xp = array_module(first.gamma, stage.gamma)
    validation.refuse(
        xp.asarray(stage.gamma) != xp.asarray(first.gamma),
        lambda: (
            f"The stages must share gamma, but it is {np.asarray(stage.gamma)!s} at step {step} "
            f"and {np.asarray(first.gamma)!s} at step 0. To override theirs, pass gamma=."
        ),
    )
    xp = array_module(first.terminal, stage.terminal)
    validation.refuse(
        xp.asarray(stage.terminal) != xp.asarray(first.terminal),
        lambda at: (
            f"The stages must share their terminal states, but step {step} and step 0 differ at "
            f"{name_of('state', first.states, at)}."
        ),
    )

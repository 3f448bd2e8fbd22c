"""Upper bounds on a team's value, from letting its players share what they know."""

import math
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import to_device
from ...core._errors import suggestion
from ...models import DecPOMDP
from .._plans.host_game import HUGE, HostGame, distinct, keys_of, plan_horizon, require_size
from . import bayesian_game as bayesian

Beliefs = Float[np.ndarray, "n s"]
Bounds = Float[np.ndarray, "n a"]

_CHUNK_NUMBERS = 2**18
_MOST_SPREAD = 2 * 10**7
_MOST_CACHED_BYTES = 2 * 10**8
# The work of handling one belief in Python, and one level, in units of one array entry.
_BELIEF_WORK, _LEVEL_WORK = 50, 5000
_MOST_SWEEPS = 2000
# An endless future is followed for this many steps before the state is revealed.
_ENDLESS_STEPS = 100

_SHARING = ("delayed", "observations", "state")
_MOST_WORK = 2e8


def shared_information_bound(
    team: DecPOMDP,
    *,
    horizon: int | None = None,
    sharing: Literal["delayed", "observations", "state"] = "observations",
) -> Float[Array, ""]:
    """The optimum over `horizon` steps if the players shared more. It runs on the host.

    Args:
        team: The model.
        horizon: The number of steps; by default the model's own. With none, solve `centralized`.
        sharing: From the tightest bound to the loosest: each player learns the others'
            observations one step late (`"delayed"`) or at once (`"observations"`), or all see the
            `"state"`, even at the first step.

    Example:
        >>> import admjax as adm
        >>> hiker = adm.problems.lost_hiker()
        >>> round(float(adm.games.shared_information_bound(hiker, horizon=2)), 2)
        8.8
    """
    horizon = plan_horizon(team, horizon, " For an endless task, solve games.centralized(team).")
    if sharing not in _SHARING:
        raise ValueError(f"There is no sharing {sharing!r}. {suggestion(str(sharing), _SHARING)}")
    tables = HostGame(team, DecPOMDP)
    bounds = SharingBound(tables, horizon, "delayed" if sharing == "delayed" else "observations")
    if sharing == "state":
        return to_device(tables.start @ bounds.seen[horizon].max(1), tables.dtype)
    bound = bounds(tables.start[None], horizon, _MOST_WORK).max()
    if bounds.cut:
        raise ValueError(
            f"Following up to {tables.O[:, 0].size:,} beliefs from each one for {horizon} steps is "
            f"past the limit of {_MOST_WORK:.0e} operations. Shorten the horizon, or share more."
        )
    return to_device(bound, tables.dtype)


class _Level(NamedTuple):
    """The distinct beliefs at one depth. `values` is filled in, and `new` flags what is left."""

    keys: list[bytes]
    copies: Int[np.ndarray, " copy"]
    values: Bounds
    new: Bool[np.ndarray, " n"]
    beliefs: Beliefs


class SharingBound:
    """Bounds on the value of each joint action at a joint belief.

    It follows every belief that the team could reach as deep as a budget allows, and from there on
    lets the team see the state. Until then the players share their observations, at once or one
    step late (Oliehoek, Spaan and Vlassis's QBG).

    Attributes:
        cut: Whether a looser bound ever stood in for work that was too large.
    """

    def __init__(
        self,
        tables: HostGame,
        horizon: int,
        sharing: Literal["observations", "delayed"] = "delayed",
        final: Float[np.ndarray, " s"] | None = None,
    ) -> None:
        self.tables, self.delayed, self.cut = tables, sharing == "delayed", False
        require_size(horizon * tables.R[0].size, f"A horizon of {horizon:,}", "Shorten it.")
        # The values when the state is seen, by the number of steps left.
        self.seen = [np.zeros((tables.n_states, 1)) if final is None else final[:, None]]
        for _ in range(horizon):
            self.seen.append(_backup(tables, self.seen[-1].max(1)))
        self._exact: dict[tuple[int, bytes], np.ndarray] = {}
        self._rough: dict[tuple[int, bytes], np.ndarray] = {}
        self._cached_bytes = 0
        joint_actions, _, joint_observations = tables.O.shape
        self._branches = joint_actions * joint_observations
        rules = bayesian.enumeration_size(tables.n_observations, tables.n_actions)
        # The size of one step's enumeration, or 0 if a bound takes its place.
        self._enumerated = rules if self.delayed and rules <= _CHUNK_NUMBERS else 0

    def __call__(self, beliefs: Beliefs, left: int, budget: float) -> Bounds:
        """The bounds with `left` steps to go, for about `budget` array entries of work."""
        if left == 1:
            return beliefs @ self.seen[1]
        levels, chances, exact = [self._level(beliefs, left, self._rough)], [], True
        while len(beliefs := levels[-1].beliefs):
            steps = left - len(chances)
            budget -= len(beliefs) * self._work(steps) + _LEVEL_WORK
            if steps > 2 and beliefs.size * self._branches > _MOST_SPREAD:
                budget = -1
            if budget < 0 or steps == 2:
                exact = budget >= 0
                last = self._two_steps(beliefs) if exact else beliefs @ self.seen[steps]
                levels[-1].values[levels[-1].new] = last
                break
            mass = self._spread(beliefs)
            chances.append(chance := mass.sum(-1))
            levels.append(self._level(mass[chance > 0] / chance[chance > 0, None], steps - 1, {}))

        for level, chance, below in reversed(list(zip(levels, chances, levels[1:], strict=False))):
            later = np.zeros((*chance.shape, below.values.shape[1]))
            later[chance > 0] = below.values[below.copies] * chance[chance > 0, None]
            level.values[level.new] = self._backed_up(level.beliefs, later)
        self.cut |= not exact or (self.delayed and not self._enumerated)
        for depth, level in enumerate(levels if exact else levels[:1]):
            self._remember(level, left - depth, self._exact if exact else self._rough)
        return levels[0].values[levels[0].copies]

    def _work(self, steps: int) -> int:
        """The cost of looking one step past a belief."""
        actions, states, _ = self.tables.O.shape
        each_branch = states + actions + (_BELIEF_WORK if steps > 2 else 0)
        return self._branches * each_branch + actions * self._enumerated

    def _level(self, beliefs: Beliefs, left: int, rough: dict[tuple[int, bytes], Bounds]) -> _Level:
        copies, firsts = distinct(keys := keys_of(beliefs))
        keys = [keys[first] for first in firsts.tolist()]
        values, new = np.empty((len(keys), len(self.tables.T))), np.ones(len(keys), bool)
        for place, key in enumerate(keys):
            if (known := self._exact.get((left, key), rough.get((left, key)))) is not None:
                values[place], new[place] = known, False
        return _Level(keys, copies, values, new, beliefs[firsts[new]])

    def _remember(self, level: _Level, left: int, cache: dict[tuple[int, bytes], Bounds]) -> None:
        size = len(level.beliefs) * (len(level.keys[0]) + level.values[0].nbytes + 300)
        if self._cached_bytes + size <= _MOST_CACHED_BYTES:
            self._cached_bytes += size
            for place in np.flatnonzero(level.new):
                cache[left, level.keys[place]] = level.values[place]

    def _spread(self, beliefs: Beliefs) -> Float[np.ndarray, "n a o s"]:
        return np.stack([self.tables.forward(a, beliefs) for a in range(len(self.tables.T))], 1)

    def _two_steps(self, beliefs: Beliefs) -> Bounds:
        """The last step is linear in the belief, so its beliefs need not be told apart."""
        chunks = math.ceil(len(beliefs) * self._branches * beliefs.shape[1] / _CHUNK_NUMBERS)
        parts = np.array_split(beliefs, min(chunks, len(beliefs)))
        return np.concatenate([self._backed_up(b, self._spread(b) @ self.seen[1]) for b in parts])

    def _backed_up(self, beliefs: Beliefs, later: Float[np.ndarray, "n a o next_a"]) -> Bounds:
        tables = self.tables
        if self.delayed:
            games = later.reshape(-1, *tables.n_observations, *tables.n_actions)
            solve = bayesian.optimum if self._enumerated else bayesian.relaxed_value
            chunks = math.ceil(len(games) * max(self._enumerated, 1) / _CHUNK_NUMBERS)
            best = [
                solve(bayesian.interleaved(part, tables.n_players), tables.n_players)
                for part in np.array_split(games, chunks)
            ]
            future = np.concatenate(best).reshape(later.shape[:2])
        else:
            future = later.max(-1).sum(-1)
        return beliefs @ tables.R[0] + tables.gamma * future


def upper_bound(tables: HostGame, horizon: int | None, budget: float = 2e6) -> float:
    """A quick bound on what any joint policy earns from the start, rounding included."""
    steps, final = horizon or _ENDLESS_STEPS, None if horizon else _endless_ceiling(tables)
    bound = float(SharingBound(tables, steps, final=final)(tables.start[None], steps, budget).max())
    return bound + tables.rounding(steps, bound, horizon or math.inf)


def _backup(tables: HostGame, U: Float[np.ndarray, " s"]) -> Float[np.ndarray, "s a"]:
    return tables.R[0] + tables.gamma * np.stack([matrix @ U for matrix in tables.T], 1)


def _endless_ceiling(tables: HostGame) -> Float[np.ndarray, " s"]:
    """MacQueen's upper bound on the discounted values when the state is seen."""
    U = change = np.zeros(tables.n_states)
    for _ in range(_MOST_SWEEPS):
        U = U + (change := _backup(tables, U).max(1) - U)
        if np.ptp(change) <= 1e-6 * min(tables.scale(1), HUGE * tables.least[0]):
            break
    return U + change.max() * tables.gamma / (1 - tables.gamma)

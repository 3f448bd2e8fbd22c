"""RockSample (Smith and Simmons, 2004)."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics.arrays import array_module
from .._numerics.random import sampling
from ..core import Discrete, Problem, Step, Uniform
from ..core._errors import as_count
from ..core._interfaces import from_key
from ..core._pytrees import stored_as
from ..models import DiscretePOMDP, SparseMDP
from ..models._labels import Labels
from ..models._mdp import MOST_PAIRS
from ._build import Number, store_numbers

Cell = tuple[int, int]
# The rover's `x` and `y`, then 1 for each rock that is good.
State = Int[Array, " entries"]

_MOVES = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0), "sample": (0, 0)}
_SAMPLE, _FIRST_CHECK = len(_MOVES) - 1, len(_MOVES)
_OBSERVATIONS = ("none", "good", "bad")
# The layouts of the published benchmarks, as the `x` and the `y` of each rock.
_LAYOUTS = {
    (7, 8): ((2, 0, 3, 6, 2, 3, 5, 1), (0, 1, 1, 3, 4, 4, 5, 6)),
    (11, 11): ((0, 0, 1, 2, 3, 3, 4, 5, 6, 9, 9), (3, 7, 8, 4, 3, 8, 3, 8, 1, 3, 9)),
}
_MOST_ROCKS = 10**5


def rock_sample(
    n: int = 7,
    rocks: int | Sequence[Cell] = 8,
    half_distance: Number = 20.0,
    r_good: Number = 10.0,
    r_bad: Number = -10.0,
    r_exit: Number = 10.0,
    gamma: Number = 0.95,
    *,
    seed: int = 0,
    tabular: bool = True,
) -> "DiscretePOMDP | RockSample":
    """Find and sample the good rocks on an `n` by `n` grid, then leave it to the east.

    The rover starts at `(0, n // 2)` and always knows where it is. Each rock is good with
    probability 1/2, and is bad once sampled. A check from distance `d` is right with probability
    `(1 + 2**(-d / half_distance)) / 2`. Driving off another edge or sampling bare ground does
    nothing.

    Args:
        n: The side of the grid.
        rocks: The `(x, y)` of each rock, or how many there are. Sizes (7, 8) and (11, 11) have
            the usual benchmark layouts.
        seed: Decides the layout at any other size.
        tabular: Whether to build a sparse `DiscretePOMDP`, with `n**2 * 2**rocks + 1` states.
            If not, it is a `Problem` of any size that can only be simulated, for the planners.

    Example:
        >>> import admjax as adm
        >>> adm.problems.rock_sample(4, 4)
        DiscretePOMDP(257 states, 9 actions, 3 observations, gamma=0.95)
    """
    n = as_count("n", n)
    cells = _layout(n, rocks, as_count("seed", seed, least=0))
    fields: Any = n, cells, half_distance, r_good, r_bad, r_exit, gamma
    problem = RockSample(*fields)
    return _tabulated(problem) if tabular else problem


@stored_as("problems.RockSample")
class RockSample(Problem):
    """`rock_sample` with no tables. A state is `x`, `y`, and 1 for each rock that is good."""

    n: int = eqx.field(static=True)
    rocks: tuple[Cell, ...] = eqx.field(static=True)
    half_distance: Float[Array, ""]
    r_good: Float[Array, ""]
    r_bad: Float[Array, ""]
    r_exit: Float[Array, ""]
    gamma: Float[Array, ""]

    observation_space = Discrete(len(_OBSERVATIONS))

    def __post_init__(self) -> None:
        store_numbers(self, positive=["half_distance"])

    @property
    def action_space(self) -> Discrete:
        return Discrete(_FIRST_CHECK + len(self.rocks))

    @property
    def observes_start(self) -> bool:
        return False

    @property
    def reset_noise(self) -> Uniform:
        return Uniform(len(self.rocks))

    def initial(self, noise: Float[Array, " rocks"]) -> State:
        return jnp.concatenate([jnp.array([0, self.n // 2]), noise < 0.5]).astype(jnp.int32)

    def is_terminal(self, state: State) -> Bool[Array, ""]:
        return state[0] == self.n

    def transition(self, state: State, action: Int[Array, ""], noise: None) -> Step:
        reached, event = self._move(jnp, state, action)
        return Step(reached, self._rewards(jnp)[event], self.is_terminal(reached))

    def observe(self, key: PRNGKeyArray, state: State, action: Any = None) -> Int[Array, ""]:
        if action is None:
            return jnp.int32(0)
        noise = from_key(Uniform(), key, self.gamma.dtype)
        return sampling.pick(self._readings(jnp, *self._view(jnp, state, action)), noise)

    def observation_log_prob(self, state: State, action: Any, observation: Any) -> Float[Array, ""]:
        """The log-probability of a reading, given the state reached."""
        chance = self._readings(jnp, *self._view(jnp, state, action))[observation]
        possible = (chance > 0) & self.observation_space.contains(observation)
        return jnp.where(possible, jnp.log(jnp.where(possible, chance, 1)), -jnp.inf)

    # These take NumPy or JAX as `xp`, and any number of states, so that tables compile nothing.

    def _move(self, xp: Any, states: Any, action: Any) -> tuple[Any, Any]:
        """The states reached, and which of `_rewards` is paid."""
        cells, good, ended = states[..., :2], states[..., 2:], states[..., :1] == self.n
        move = xp.array(list(_MOVES.values()))[xp.minimum(action, _SAMPLE)]
        moved = xp.maximum(cells + xp.broadcast_to(move, cells.shape), 0)
        x, y = moved[..., :1], xp.minimum(moved[..., 1:], self.n - 1)
        across, up = self._offsets(xp, states)
        sampled = (action == _SAMPLE) & (across == 0) & (up == 0)
        reached = xp.concatenate([x, y, xp.where(sampled, 0, good)], -1)
        event = xp.where(x == self.n, 3, (sampled * (1 + good)).sum(-1, keepdims=True))
        return xp.where(ended, states, reached).astype(xp.int32), xp.where(ended, 0, event)[..., 0]

    def _rewards(self, xp: Any) -> Any:
        return xp.array([0, self.r_bad, self.r_good, self.r_exit], self.gamma.dtype)

    def _offsets(self, xp: Any, states: Any) -> list[Any]:
        rocks = xp.array(self.rocks, xp.int32).T.reshape(2, *[1] * (states.ndim - 1), -1)
        return [rocks[axis] - states[..., axis, None] for axis in (0, 1)]

    def _view(self, xp: Any, states: Any, action: Any) -> tuple[Any, Any]:
        """How far the checked rock is, and whether it is good (1), bad (-1) or there is none."""
        rock = xp.maximum(action - _FIRST_CHECK, 0)
        across, up = (d[..., rock].astype(self.gamma.dtype) for d in self._offsets(xp, states))
        checks = (action >= _FIRST_CHECK) & (states[..., 0] < self.n)
        quality = checks * (2 * states[..., 2 + rock] - 1)
        return xp.hypot(across, up), quality.astype(self.gamma.dtype)

    def _readings(self, xp: Any, distance: Any, quality: Any) -> Any:
        signal, checks = quality * 2 ** (-distance / xp.asarray(self.half_distance)), abs(quality)
        return xp.stack([1 - checks, (checks + signal) / 2, (checks - signal) / 2], -1)


def _layout(n: int, rocks: int | Sequence[Cell], seed: int) -> tuple[Cell, ...]:
    if np.ndim(rocks) == 0:
        if (count := as_count("rocks", rocks)) > min(n * n, _MOST_ROCKS):
            raise ValueError(f"rocks must be at most {min(n * n, _MOST_ROCKS)}, not {count}.")
        drawn = np.divmod(np.random.default_rng(seed).choice(n * n, count, replace=False), n)
        cells = np.transpose(_LAYOUTS.get((n, count), drawn))
    else:
        cells = np.asarray(rocks)
    whole_pairs = cells.shape[1:] == (2,) and cells.dtype.kind in "iu"
    fits = whole_pairs and ((cells >= 0) & (cells < n)).all()
    if not fits or len(np.unique(cells, axis=0)) < len(cells):
        raise ValueError(f"rocks must be different (x, y) cells from 0 to {n - 1}, not {rocks}.")
    return tuple(map(tuple, cells.tolist()))


def _tabulated(problem: RockSample) -> DiscretePOMDP:
    n, k = problem.n, len(problem.rocks)
    n_states = n * n * 2**k + 1
    if n_states * problem.action_space.n > MOST_PAIRS:
        raise ValueError(
            f"A grid of side {n} with {k} rocks is past the limit of {MOST_PAIRS:.0e} pairs of "
            "state and action for tables. Pass tabular=False, and use a planner."
        )
    successors, rewards, O = _tables(problem)
    qualities = ["".join(marks) for marks in itertools.product("BG", repeat=k)]
    names = (f"x{x}y{y}-{marks}" for x in range(n) for y in range(n) for marks in qualities)
    mdp = SparseMDP(
        successors[..., None],
        np.ones((*successors.shape, 1), rewards.dtype),
        rewards,
        problem.gamma,
        start=(np.arange(n_states) >> k == n // 2) / 2**k,
        terminal=np.arange(n_states) == n_states - 1,
        states=Labels([*names, "done"]),
        actions=(*_MOVES, *(f"check-{rock}" for rock in range(k))),
    )
    return DiscretePOMDP(mdp=mdp, O=O, observations=_OBSERVATIONS)


def _tables(problem: RockSample) -> tuple[Any, Any, Any]:
    """A state's index is `(x * n + y) * 2**k` plus its rocks in binary. All exits are the last."""
    n, k, xp = problem.n, len(problem.rocks), array_module(problem)
    indices = np.arange(n * n * 2**k + 1, dtype=np.int32)
    shifts = np.arange(k, dtype=np.int32)[::-1]
    states = np.column_stack([*np.divmod(indices >> k, n), indices[:, None] >> shifts & 1])
    places = np.append([n << k, 1 << k], 1 << shifts)

    def column(action: int) -> tuple[Any, ...]:
        reached, events = problem._move(np, states, action)
        return np.minimum(reached @ places, indices[-1]), events, *problem._view(np, states, action)

    columns = map(column, range(_FIRST_CHECK + k))
    successors, events, *view = map(np.array, zip(*columns, strict=True))
    return successors.T, problem._rewards(xp)[events.T], problem._readings(xp, *view)

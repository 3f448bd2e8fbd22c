"""A batch of episodes that another library's loop steps from the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree, UInt32

from .._numerics.control import select
from .._numerics.random.threefry import to_key
from .._numerics.xla.captures import holds_bare_function
from .._numerics.xla.programs import filter_jit
from ..core import Discrete, Problem
from ..core._errors import as_count, as_real, name_of
from ..core._simulation import Reward, TimeStep, begin, move
from ..models._labels import sketch


class Episodes:
    """`now` holds NumPy arrays, with the episode as their first axis."""

    def __init__(
        self, problem: Problem, count: int, cap: int | None, unavailable_reward: float | None
    ) -> None:
        if unavailable_reward is not None:
            unavailable_reward = float(as_real("unavailable_reward", unavailable_reward))
        self.problem, self.count, self.unavailable_reward = problem, count, unavailable_reward
        self.cap = None if cap is None else as_count("max_episode_steps", cap)
        self._now: TimeStep | None = None
        self._begin, self._move = _bound(_begin, problem), _bound(_move, problem)

    @property
    def now(self) -> TimeStep:
        if self._now is None:
            raise RuntimeError("Call reset first.")
        return self._now

    @property
    def truncated(self) -> Bool[np.ndarray, " episode"]:
        return np.asarray(self.now.time) >= (self.cap or np.inf)

    def reset(self, generator: np.random.Generator, chosen: Any = None) -> None:
        """Start every episode anew, or just the `chosen` ones."""
        if chosen is not None and np.shape(chosen) != (self.count,):
            raise ValueError(f"reset_mask needs a flag for each of {self.count} episodes.")
        first = _to_host(self._begin(_words(generator), self.count))
        self._now = first if chosen is None else _where(chosen, first, self.now)

    def step(self, generator: np.random.Generator, action: PyTree, restart: Any = False) -> Reward:
        """Act in each episode, but for those that `restart`. An error changes nothing."""
        restart = np.broadcast_to(restart, self.count)
        action, refused = self._checked(action, ~restart)
        arguments = _words(generator), self.now, action, refused, restart
        then, paid = _to_host(self._move(*arguments))
        paid = jax.tree.map(lambda reward: _where(restart, 0, reward), paid)
        if refused.any():
            paid = jax.tree.map(lambda r: _where(refused, self.unavailable_reward, r), paid)
        for episode in np.argwhere(~np.isfinite(paid.reward))[:1, 0]:
            raise RuntimeError(
                f"The model is not valid: a step paid {paid.reward[episode]}. {self.text(episode)}"
            )
        self._now = then
        return paid

    def state(self, episode: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[episode], self.now.state)

    def text(self, episode: int) -> str:
        return sketch(self.problem, self.state(episode))[-1]

    def _checked(self, action: PyTree, acting: np.ndarray) -> tuple[PyTree, np.ndarray]:
        """The actions in their spaces' types, and the episodes in which one is not available."""
        spaces: Any = self.problem.action_space
        if not isinstance(spaces, tuple):
            return self._one_player(spaces, action, self.now.available, acting)
        players = zip(spaces, action, self.now.available, strict=True)
        actions, refused = zip(*(self._one_player(*each, acting) for each in players), strict=True)
        return actions, np.any(refused, 0)

    def _one_player(
        self, space: Any, given: Any, available: Any, acting: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        action = np.asarray(given)
        if action.shape != (self.count, *space.shape):
            raise ValueError(
                f"Expected {self.count} action(s) of shape {space.shape}, but got {given!r}."
            )
        if not isinstance(space, Discrete):
            if action.dtype.kind not in "iuf" or not np.isfinite(action[acting]).all():
                raise ValueError(f"An action is made of finite numbers, not {action}.")
            return action.astype(space.low.dtype), np.zeros(self.count, bool)
        if action.dtype.kind not in "iu" or ((action < 0) | (action >= space.n)).any():
            raise ValueError(f"An action is an integer from 0 to {space.n - 1}, not {action}.")
        # An episode may start in a terminal state, which need not offer any action.
        refused = acting & ~self.now.terminated & ~available[np.arange(self.count), action]
        if refused.any() and self.unavailable_reward is None:
            episode = int(refused.argmax())
            alone = not isinstance(self.problem.action_space, tuple)
            labels = getattr(self.problem, "actions", ()) if alone else ()
            raise ValueError(
                f"{self.text(episode)} does not offer {name_of('action', labels, action[episode])}."
                f" Follow info['action_mask']{', or pass unavailable_reward=' if alone else ''}."
            )
        return action.astype(np.int32), refused


def _bound(program: Callable[..., Any], problem: Problem) -> Callable[..., Any]:
    """A problem's bare functions are traced once for each environment, and not at every step."""
    bound = functools.partial(program, problem)
    return filter_jit(lambda *rest: bound(*rest)) if holds_bare_function(problem) else bound


def _words(generator: np.random.Generator) -> UInt32[np.ndarray, " 2"]:
    return generator.integers(2**32, size=2, dtype=np.uint32)


def _keys(words: UInt32[ArrayLike, " 2"], count: int) -> PRNGKeyArray:
    return jax.random.split(to_key(jnp.unstack(words)), count)  # pyright: ignore[reportArgumentType]


def _to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if _is_key(leaf) else np.asarray(leaf), tree)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _where(chosen: Any, new: PyTree, old: PyTree) -> PyTree:
    def pick(new: Any, old: Any) -> Any:
        where: Callable[..., Any] = jnp.where if _is_key(old) else np.where
        return where(np.reshape(chosen, (-1,) + (1,) * (old.ndim - 1)), new, old)

    return jax.tree.map(pick, new, old)


@filter_jit
def _begin(problem: Problem, words: ArrayLike, count: int) -> TimeStep:
    return jax.vmap(lambda key: begin(problem, key))(_keys(words, count))


@filter_jit
def _move(
    problem: Problem, words: ArrayLike, now: TimeStep, action: PyTree, refused: Any, restart: Any
) -> tuple[TimeStep, Reward]:
    def one(
        key: PRNGKeyArray, now: TimeStep, action: PyTree, refused: Array, restart: Array
    ) -> Any:
        then, paid = move(problem, key, now, action)
        expired = problem.horizon is not None and then.time >= problem.horizon
        waited = now._replace(time=then.time, terminated=now.terminated | expired)
        return select(restart, begin(problem, key), select(refused, waited, then)), paid

    return jax.vmap(one)(_keys(words, len(restart)), now, action, refused, restart)

"""An agent that asks at the terminal."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from .._numerics.xla.callbacks import from_host
from ..core import Agent, Box, Discrete, Problem, Spec, Transition
from ..core._errors import counted, name_of, suggestion
from ..core._interfaces import Available, Space, require_one_agent
from ..core._pytrees import overrides, stored_as

_MOST_LISTED = 20


@stored_as("rl.Turn")
class Turn(NamedTuple):
    """Whether an episode is under way, since loops idle on after its end, and has just begun."""

    playing: Bool[Array, ""]
    first: Bool[Array, ""]


class Human(Agent):
    """Print each observation, read the action from standard input, and print the reward.

    An answer is an action's label, the start of one, or its index; for a `Box`, its numbers. A
    wrong one is asked again. The end of input is an error. Run one episode or one run at a time.

    Args:
        problem: Gives the actions, and the labels of states and actions if it has them.
        show: A function from an observation, as a NumPy array, to the text that describes it.
    """

    _space: Space
    _hidden: bool = eqx.field(static=True)
    _observes_start: bool = eqx.field(static=True)
    _observations: Sequence[Hashable] | None = eqx.field(static=True)
    _actions: Sequence[Hashable] = eqx.field(static=True)
    _show: Callable[[Any], str] | None = eqx.field(static=True)

    _runs_in_turn: ClassVar[bool] = True

    def __init__(self, problem: Problem, *, show: Callable[[Any], str] | None = None) -> None:
        require_one_agent(problem, "A human")
        self._space, self._show = problem.action_space, show
        self._hidden = overrides(problem, Problem, "observe")
        self._observes_start = bool(problem.observes_start)
        self._observations = _labels(problem, "observations" if self._hidden else "states", None)
        count = self._space.n if isinstance(self._space, Discrete) else 0
        self._actions = _labels(problem, "actions", range(count))

    def init(self, key: PRNGKeyArray, spec: Spec) -> Turn:
        return self.begin(key, None, None)

    def begin(self, key: PRNGKeyArray, memory: PyTree, observation: PyTree) -> Turn:
        return Turn(jnp.bool_(True), jnp.bool_(True))

    def act(
        self, key: PRNGKeyArray, memory: Turn, observation: PyTree, available: Available
    ) -> tuple[Array, Turn]:
        dtype = self._space.low.dtype if isinstance(self._space, Box) else jnp.int32
        blank = np.zeros(self._space.shape, dtype)

        def ask(turn: Turn, space: Space, observation: PyTree, available: Any) -> np.ndarray:
            if not turn.playing:
                return blank
            blind = turn.first and not self._observes_start
            print("Nothing is observed yet." if blind else self._describe(observation))
            return np.asarray(_read_action(space, self._actions, available), dtype)

        action = from_host(ask, blank, memory, self._space, observation, available)
        return action, memory._replace(first=jnp.bool_(False))

    def update(self, key: PRNGKeyArray, memory: Turn, transition: Transition) -> Turn:
        def tell(playing: Any, reward: Any, ended: Any) -> np.ndarray:
            if playing:
                print(f"Reward {float(reward):g}.{' The episode is over.' if ended else ''}")
            return np.asarray(bool(playing) and not ended)

        ended = transition.terminated | transition.truncated
        playing = from_host(tell, np.asarray(True), memory.playing, transition.reward, ended)
        return memory._replace(playing=playing)

    def _describe(self, observation: PyTree) -> str:
        observation = jax.tree.map(np.asarray, observation)
        if self._show is not None:
            return self._show(observation)
        kind = "Observation" if self._hidden else "State"
        if self._observations is not None and np.ndim(observation) == 0:
            return name_of(kind, self._observations, observation)
        with np.printoptions(precision=4, suppress=True):
            return ("\n" if np.ndim(observation) > 1 else " ").join([kind, str(observation)])


def _labels(problem: Problem, name: str, default: Any) -> Any:
    labels = getattr(problem, name, None)
    if not isinstance(labels, Sequence):
        return default
    return labels if isinstance(labels, Hashable) else tuple(labels)


def _read_action(space: Space, labels: Sequence[Hashable], available: Any) -> Any:
    if isinstance(space, Box):
        low, high = np.asarray(space.low), np.asarray(space.high)
        prompt, parse = f"from {low} to {high}", lambda text: _as_numbers(text, low, high)
    else:
        names = [str(label) for label in labels]
        names = [name if name.isprintable() else repr(name) for name in names]
        offered = np.arange(space.n) if available is None else np.flatnonzero(available)
        prompt, parse = _menu(names, offered), lambda text: _as_index(text, names, offered)
    while True:
        answer = input(f"Action [{prompt}]: ").strip()
        try:
            return parse(answer)
        except ValueError as error:
            print(error)


def _menu(names: list[str], offered: np.ndarray) -> str:
    # Beside labels that are numbers, indices would be a trap.
    numbered = not any(map(str.isdecimal, names))
    items = [f"{at} {names[at]}" if numbered else names[at] for at in offered]
    return ", ".join(items if len(items) <= _MOST_LISTED else [*items[:3], "...", items[-1]])


def _as_index(text: str, names: list[str], offered: np.ndarray) -> int:
    if not text:
        raise ValueError("Type an action.")
    rules: list[Callable[[int, str], bool]] = [
        lambda at, name: name == text,
        lambda at, name: name.lower() == text.lower(),
        lambda at, name: str(at) == text and not any(map(str.isdecimal, names)),
        lambda at, name: name.lower().startswith(text.lower()) and not text.isdecimal(),
    ]
    for rule in rules:
        matches = [at for at, name in enumerate(names) if rule(at, name)]
        usable = [at for at in matches if at in offered]
        if len(usable) == 1:
            return usable[0]
        if usable:
            raise ValueError(f"That could be {' or '.join(names[at] for at in usable)}.")
        if matches:
            raise ValueError(f"{names[matches[0]]} is not available here.")
    hint = suggestion(text, (names[at] for at in offered), labels=True)
    raise ValueError(f"There is no action {text!r}. {hint}")


def _as_numbers(text: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    with contextlib.suppress(ValueError):
        numbers = [float(word) for word in text.strip("[]()").replace(",", " ").split()]
        action = np.array(numbers).reshape(low.shape)
        # The bounds are printed to about this precision.
        inside, slack = action.clip(low, high), 1e-6 * abs(action)
        if np.isfinite(action).all() and np.all(abs(action - inside) <= slack):
            return inside
    raise ValueError(f"Type {counted(low.size, 'number')} from {low} to {high}.")

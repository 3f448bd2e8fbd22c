"""`admjax play`: one episode, with a person as the agent."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._front import solve
from .._numerics.xla.programs import filter_jit
from ..core import FiniteProblem, Problem
from ..core._errors import as_count
from ..core._interfaces import require_one_agent
from ..core._pytrees import overrides
from ..core._simulation import begin, move
from ..experiments._models import build
from ..models import DiscretePOMDP
from ..models._labels import FLOOR, sketch
from ..problems._game_2048 import Game2048
from ..rl import Human
from ._arguments import Play
from ._output import Page, counted

_SOLVING_SECONDS = 10.0
_INTERRUPTED = 130

_begin, _move = filter_jit(begin), filter_jit(move)


def play(command: Play) -> int:
    """Ask for each action, then compare the return with the best. Gives the exit status.

    It prints as it goes, and sees Ctrl-C only on the main thread.
    """
    problem = build(command.model, command.settings())
    require_one_agent(problem, "play")
    cap = None if command.steps is None else as_count("steps", command.steps)
    seed = secrets.randbelow(2**31) if command.seed is None else command.seed
    key = jax.random.key(as_count("seed", seed, least=0))
    human = Human(problem, show=_picture(problem))

    first = now = _begin(problem, jax.random.fold_in(key, 0))
    turn, rewards, status = human.begin(key, None, now.observation), [], 0
    print(f"Playing {command.model} with --seed {seed}. Ctrl-D stops.")
    try:
        while not now.terminated and len(rewards) != cap:
            print(f"\nStep {len(rewards) + 1}")
            action, turn = human.act(key, turn, now.observation, now.available)
            now, paid = _move(problem, jax.random.fold_in(key, len(rewards) + 1), now, action)
            if not jnp.isfinite(paid.reward):
                raise RuntimeError(f"The model is not valid: that step paid {paid.reward}.")
            rewards.append(float(paid.reward))
            print(f"Reward {rewards[-1]:g}.")
        print(f"\n{human._describe(now.observation)}")
    except (EOFError, KeyboardInterrupt) as stop:
        status = _INTERRUPTED if isinstance(stop, KeyboardInterrupt) else 0
        print()

    ended = bool(now.terminated)
    gamma, steps = float(problem.gamma), counted(len(rewards), "step")
    total = sum(gamma**time * reward for time, reward in enumerate(rewards))
    print(f"\n{'The episode ended' if ended else 'You stopped'} after {steps}.")
    if rewards:
        print(f"Your {'discounted ' * (gamma < 1)}return is {total:.4g}.", flush=True)
        if (best := _optimum(problem, first.state, None if ended else len(rewards))) is not None:
            within = "" if ended else f" in {steps}"
            print(f"From your start, the best policy expects {best:.4g}{within}.")
    return status


def _optimum(problem: Problem, start: Any, steps: int | None) -> float | None:
    """The best expected return of one who sees what the player saw, if it is quick to find."""
    hidden = overrides(problem, Problem, "observe")
    if not isinstance(problem, DiscretePOMDP if hidden else FiniteProblem):
        return None
    if steps is not None and problem._has_final_reward():
        return None  # a shorter horizon would pay it, and stopping early does not
    try:
        solution: Any = solve(problem, horizon=steps, max_seconds=_SOLVING_SECONDS, throw=False)
    except ValueError:  # too large
        return None
    if not solution.converged:
        return None
    return float(solution.value if hidden else solution.U[start]) + 0.0


def _picture(problem: Problem) -> Callable[[Any], str] | None:
    """The way to draw this problem's state, if it has a better one than its name."""
    if isinstance(problem, Game2048):
        return functools.partial(_tiles, Page())
    grid = None if overrides(problem, Problem, "observe") else getattr(problem, "grid", None)
    return grid and functools.partial(_drawn, Page(), problem)


def _tiles(page: Page, exponents: Any) -> str:
    rows = [[str(2**power) if power else FLOOR for power in row] for row in exponents.tolist()]
    width = max(len(tile) for row in rows for tile in row)
    return page.picture("\n".join(" ".join(tile.rjust(width) for tile in row) for row in rows))


def _drawn(page: Page, problem: Problem, state: Any) -> str:
    """The map around the player, and the name of the state."""
    *lines, name = sketch(problem, state)
    return "\n".join([*map(page.picture, lines), page.text(name).plain])

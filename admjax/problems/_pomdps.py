"""Small problems with a hidden state."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import array_module, is_traced
from .._numerics.xla.programs import filter_jit
from ..core._errors import as_count
from ..models import DiscretePOMDP
from ..models._checks import Table, as_array, checked_probabilities, refuse, row_scales
from ..models._mdp import refuse_huge_sparse
from ._build import Number, as_numbers, require_range, tabulate, vector, where

_SIDES = ("left", "right")
# Exact in float32. JAX keeps a float64 array in the precision under which it first traced it.
_KEEP, _FORGET = np.eye(2, dtype=np.float32), np.full((2, 2), 0.5, np.float32)


def crying_baby(
    r_hungry: Number = -10.0,
    r_feed: Number = -5.0,
    r_sing: Number = -0.5,
    p_become_hungry: Number = 0.1,
    p_cry_hungry: Number = 0.8,
    p_cry_sated: Number = 0.1,
    p_cry_hungry_sing: Number = 0.9,
    p_cry_sated_sing: Number = 0.0,
    gamma: Number = 0.9,
) -> DiscretePOMDP:
    """Feed, sing to or ignore a baby whose crying only hints at hunger.

    Feeding always sates it. Otherwise a sated baby may become hungry, and a hungry one stays so.
    Singing makes the crying a better signal.

    Example:
        >>> import admjax as adm
        >>> baby = adm.problems.crying_baby()
        >>> round(baby.update([0.8, 0.2], 2, 0).belief[1].item(), 4)
        0.7568
    """
    r_hungry, r_feed, r_sing, gamma, hunger, *cries = as_numbers(
        r_hungry=r_hungry,
        r_feed=r_feed,
        r_sing=r_sing,
        gamma=gamma,
        p_become_hungry=p_become_hungry,
        p_cry_sated=p_cry_sated,
        p_cry_hungry=p_cry_hungry,
        p_cry_sated_sing=p_cry_sated_sing,
        p_cry_hungry_sing=p_cry_hungry_sing,
    )
    fed, unfed = [(1, 0), (1, 0)], [(1 - hunger, hunger), (0, 1)]
    costs = vector(r_feed, r_sing, 0)
    return _model(
        [fed, unfed, unfed],
        [costs, costs + r_hungry],
        _either(vector(cries[:2], cries[2:], cries[:2])),
        gamma,
        states=("sated", "hungry"),
        actions=("feed", "sing", "ignore"),
        observations=("crying", "quiet"),
    )


def fork(
    accuracy: Number = 0.85,
    r_ask: Number = -1.0,
    r_correct: Number = 10.0,
    r_wrong: Number = -50.0,
    r_wait: Number = 0.0,
    gamma: Number = 0.95,
) -> DiscretePOMDP:
    """Wait at a fork, pay for unreliable directions, or go left or right to the next fork.

    The best policy asks until one answer leads by two. Methods that ignore the value of
    information wait for ever.

    Example:
        >>> import admjax as adm
        >>> adm.problems.fork().R[0].tolist()
        [0.0, -1.0, 10.0, -50.0]
    """
    rewards = {"r_wait": r_wait, "r_ask": r_ask, "r_correct": r_correct, "r_wrong": r_wrong}
    wait, ask, correct, wrong, heard, gamma = as_numbers(**rewards, accuracy=accuracy, gamma=gamma)
    return _model(
        [_KEEP, _KEEP, _FORGET, _FORGET],
        [(wait, ask, correct, wrong), (wait, ask, wrong, correct)],
        [_FORGET, _noisy_reading(heard), _FORGET, _FORGET],
        gamma,
        states=("home-left", "home-right"),
        actions=("wait", "ask", "go-left", "go-right"),
        observations=_SIDES,
    )


def tiger(
    accuracy: Number = 0.85,
    r_listen: Number = -1.0,
    r_tiger: Number = -100.0,
    r_escape: Number = 10.0,
    gamma: Number = 0.95,
) -> DiscretePOMDP:
    """Listen for the tiger behind one of two doors, then open the other.

    Opening either door hides the tiger anew (Cassandra, Kaelbling and Littman).

    Example:
        >>> import admjax as adm
        >>> adm.problems.tiger()
        DiscretePOMDP(2 states, 3 actions, 2 observations, gamma=0.95)
    """
    rewards = {"r_listen": r_listen, "r_tiger": r_tiger, "r_escape": r_escape}
    listen, eaten, escape, accuracy, gamma = as_numbers(**rewards, accuracy=accuracy, gamma=gamma)
    return _model(
        [_KEEP, _FORGET, _FORGET],
        [(listen, eaten, escape), (listen, escape, eaten)],
        [_noisy_reading(accuracy), _FORGET, _FORGET],
        gamma,
        states=("tiger-left", "tiger-right"),
        actions=("listen", "open-left", "open-right"),
        observations=_SIDES,
    )


def machine_replacement(
    p_break: Number = 0.1,
    p_defect: Number = 0.5,
    c_examine: Number = 0.25,
    c_inspect: Number = 0.5,
    c_part: Number = 1.0,
    gamma: Number = 1.0,
) -> DiscretePOMDP:
    """Run, examine, inspect or renew a machine with two parts that fail unseen.

    The state counts the faulty parts, and each one spoils a product with probability `p_defect`. A
    good product pays 1. At `gamma=1`, solve it with a horizon (after Smallwood and Sondik).

    Example:
        >>> import admjax as adm
        >>> adm.problems.machine_replacement().R[2].tolist()
        [0.25, 0.0, -2.5, -2.0]
    """
    costs = {"c_examine": c_examine, "c_inspect": c_inspect, "c_part": c_part}
    examine, inspect, part, p, p_defect, gamma = as_numbers(
        **costs, p_break=p_break, p_defect=p_defect, gamma=gamma
    )
    wear = vector(((1 - p) ** 2, 2 * p * (1 - p), p**2), (0, 1 - p, p), (0, 0, 1))
    good, renew = vector(1, 1 - p_defect, (1 - p_defect) ** 2), [(1, 0, 0)] * 3
    made, silent = (wear * good[None]).sum(1), [(1, 0)] * 3
    return _model(
        [wear, wear, renew, renew],
        [(made[s], made[s] - examine, -inspect - s * part, -2 * part) for s in range(3)],
        [silent, _either(good), silent, silent],
        gamma,
        start=0,
        actions=("manufacture", "examine", "interrupt", "replace"),
        observations=("nondefective", "defective"),
    )


def catch(
    proficiencies: Table = (20.0, 40.0, 60.0, 80.0),
    distances: Table = tuple(10.0 * step for step in range(1, 11)),
    scale: Number = 15.0,
    gamma: Number = 0.9,
) -> DiscretePOMDP:
    """Choose how far to throw a ball to a child whose skill is unknown.

    A state indexes `proficiencies` and an action `distances`. A throw is caught with probability
    `1 / (1 + exp((distance - proficiency) / scale))`, and pays the expected distance caught.
    Tuples and lists name the states and actions, as in `"throw 40"`. Arrays leave them numbered,
    so that new values compile nothing.

    Example:
        >>> import admjax as adm
        >>> adm.problems.catch().R[1, 3].item()
        20.0
    """
    lists = {"proficiencies": proficiencies, "distances": distances}
    shapes = {name: (max(as_array(name, values).size, 1),) for name, values in lists.items()}
    skills, throws, width, gamma = as_numbers(shapes, **lists, scale=scale, gamma=gamma)
    refuse(width <= 0, lambda: f"scale must be positive, not {scale}.")
    margin = (skills[None] - throws[:, None]) / width
    caught = jax.nn.sigmoid(margin) if is_traced(margin) else np.exp(-np.logaddexp(0, -margin))
    stay = np.indices((len(skills), len(throws), 1))[0]
    states, actions = _by_value("skill", proficiencies), _by_value("throw", distances)
    mdp = tabulate(stay, 1, (throws[:, None] * caught).T, gamma, states=states, actions=actions)
    return DiscretePOMDP(mdp=mdp, O=_either(caught), observations=("catch", "drop"))


def _by_value(word: str, values: Any) -> list[str] | None:
    if not isinstance(values, tuple | list) or is_traced(values):
        return None
    labels = [f"{word} {float(value):g}" for value in values]
    return labels if len(set(labels)) == len(labels) else None


def tram_loop(
    n: int = 12,
    tunnels: Sequence[int] = (2, 3, 4, 8, 10),
    p_move: Table = (0.1, 0.8, 0.1),
    p_dark_tunnel: Number = 0.9,
    p_dark_open: Number = 0.2,
    gamma: Number = 1.0,
) -> DiscretePOMDP:
    """Find a tram on a loop of `n` stops from whether it is dark outside.

    It is a problem for filters, with one action and no reward. The tram advances `k` stops with
    probability `p_move[k]`, and the stops in `tunnels` are more often dark.

    Example:
        >>> import admjax as adm
        >>> adm.problems.tram_loop().observations
        ('light', 'dark')
    """
    n, shapes = as_count("n", n), {"p_move": (max(as_array("p_move", p_move).size, 1),)}
    refuse_huge_sparse(n, shapes["p_move"][0])
    if strays := [stop for stop in tunnels if stop not in range(n)]:
        raise ValueError(f"tunnels must be stops from 0 to {n - 1}, not {strays[0]!r}.")
    moves, tunnel, outside, gamma = as_numbers(
        shapes, p_move=p_move, p_dark_tunnel=p_dark_tunnel, p_dark_open=p_dark_open, gamma=gamma
    )
    moves = checked_probabilities("p_move", moves, lambda k: f"{k} stops")
    row_scales("p_move", moves.sum(), moves.dtype, str)
    stop, _, advance = np.indices((n, 1, len(moves)))
    mdp = tabulate((stop + advance) % n, moves, 0, gamma, actions=("drive",))
    dark = where(np.isin(np.arange(n), list(tunnels)), tunnel, outside)
    return DiscretePOMDP(mdp=mdp, O=_either(1 - dark)[None], observations=("light", "dark"))


def _noisy_reading(accuracy: Any) -> Any:
    """`O[state, observation]` for a reading of which of two states holds."""
    require_range("accuracy", accuracy)
    return _either(vector(accuracy, 1 - accuracy))


def _either(first: Any) -> Any:
    """Rows of two probabilities, given the first of each."""
    return array_module(first).stack([first, 1 - first], -1)


def _model(T_by_action: Any, R: Any, O: Any, gamma: Any, **keywords: Any) -> DiscretePOMDP:
    """A model from nested lists, in the type of `gamma`."""
    # Outside `jit`, `grad` would compile each of the constructors' operations on its own.
    build = _compiled if is_traced(T_by_action, R, O, gamma) else _built
    return build(T_by_action, R, O, gamma, keywords)


def _built(T: Any, R: Any, O: Any, gamma: Any, keywords: Any) -> DiscretePOMDP:
    T, R, O = (array_module(table).asarray(table, gamma.dtype) for table in (T, R, O))
    return DiscretePOMDP(T.swapaxes(0, 1), R, O, gamma, **keywords)


_compiled = filter_jit(_built)

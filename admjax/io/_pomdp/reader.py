"""Reading Cassandra's `.pomdp` and `.mdp` formats."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from ...core._errors import ROW_TOLERANCE
from ...models import DiscreteMDP, DiscretePOMDP, Grid, SparseMDP
from ...models._mdp import Entries, from_entries
from .._text.notes import Notes, declared
from .statements import MOST_ENTRIES, Statements
from .tables import in_full, read_tables

# A larger `T` stays sparse unless a good share of it is filled.
_MOST_DENSE_ENTRIES = 2**21
_DENSE_SHARE = 1 / 3


def suits_dense(n_states: int, n_actions: int, n_outcomes: int) -> bool:
    """Whether a file that does not say gives a dense model."""
    return n_states**2 * n_actions <= max(_MOST_DENSE_ENTRIES, n_outcomes / _DENSE_SHARE)


def read_pomdp(text: str, keywords: dict[str, Any]) -> DiscretePOMDP | DiscreteMDP | SparseMDP:
    """A POMDP if the file declares observations, and an MDP if not."""
    file, notes = Statements(text), Notes(text, "#")
    states, actions = file.labels["state"], file.labels["action"]
    labels = {kind: notes.labels([kind], names) for kind, names in file.labels.items()}
    start = _start(file, notes)
    uniform = np.broadcast_to(1 / len(states), len(states))
    file.tables["T"].reset = uniform if start is None else start
    entries, sensor = read_tables(file)

    given = {"gamma": file.gamma, "start": start, "horizon": notes.horizon()}
    given |= {"terminal": _terminal(notes, states, entries), "grid": _grid(notes, states, actions)}
    given |= {"states": labels["state"], "actions": labels["action"]} | keywords
    shape = len(states), len(actions)
    dense = _is_dense(notes, *shape, len(entries.probs))
    notes.finish()
    if dense:
        R = entries.rewards
        R = in_full(entries, R, *shape) if R.ndim == 1 else R
        mdp = DiscreteMDP(in_full(entries, entries.probs, *shape), R, **given)
    else:
        mdp = from_entries(entries, shape, **given)
    if sensor is None:
        return mdp
    return DiscretePOMDP(mdp=mdp, O=sensor, observations=labels["observation"])


def _start(file: Statements, notes: Notes) -> np.ndarray | None:
    """The body's start, or that of the notes: the grammar starts an MDP only in a single state."""
    states = file.labels["state"]

    def checked(shares: Any) -> np.ndarray:
        if file.has_start:
            raise ValueError("The file has a start too.")
        if not isinstance(shares, tuple) or not all(
            isinstance(share, tuple) and list(map(type, share)) in ([str, float], [str, int])
            for share in shares
        ):
            raise ValueError("The start is not a list of states with their probabilities.")
        probs = [probability for _, probability in shares]
        if not all(0 <= p <= 1 for p in probs) or abs(math.fsum(probs) - 1) > ROW_TOLERANCE:
            raise ValueError("The start is not a distribution.")
        start = np.zeros(len(states))
        np.add.at(start, [declared(name, states) for name, _ in shares], probs)
        return start

    noted = notes.take("start", check=checked)
    return file.start if noted is None else noted


def _terminal(notes: Notes, states: Sequence[Hashable], entries: Entries) -> Bool[np.ndarray, " s"]:
    """The states that the notes call terminal. The body must still say as much."""
    paid = entries.rewards != 0
    active = paid.any(1) if paid.ndim == 2 else np.bincount(entries.states, paid) > 0
    active[entries.states[entries.states != entries.successors]] = True

    def checked(state: int, flag: Any) -> bool:
        if flag is True and active[state]:
            raise ValueError(
                "A terminal state loops and pays nothing, but this one no longer does."
            )
        return _flag(flag)

    terminal, flags = np.zeros(len(states), bool), notes.each(["terminal"], states, checked)
    terminal[list(flags)] = list(flags.values())
    return terminal


def _grid(notes: Notes, states: Sequence[Hashable], actions: Sequence[Hashable]) -> Grid | None:
    def cell(_: int, at: Any) -> Any:
        if not isinstance(at, tuple) or list(map(type, at)) != [int, int]:
            raise ValueError("A cell is a row and a column.")
        return at

    def grid(hexagonal: Any) -> Grid:
        if len(arrows) < len(actions):
            raise ValueError("The grid needs a note with an arrow for every action.")
        in_order = [arrows[action] for action in range(len(actions))]
        return Grid(list(map(cells.get, range(len(states)))), in_order, _flag(hexagonal))

    cells = notes.each(["cell"], states, cell)
    arrows = notes.each(["arrow"], actions, lambda _, arrow: str(arrow))
    return notes.take("grid", "hexagonal", check=grid)


def _is_dense(notes: Notes, n_states: int, n_actions: int, n_outcomes: int) -> bool:
    def checked(dense: Any) -> bool:
        if _flag(dense) and n_states**2 * n_actions > MOST_ENTRIES:
            raise ValueError(f"A dense T is past the limit of {MOST_ENTRIES:.0e} entries.")
        return dense

    dense = notes.take("dense", check=checked)
    return suits_dense(n_states, n_actions, n_outcomes) if dense is None else dense


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("The note takes true or false.")
    return value

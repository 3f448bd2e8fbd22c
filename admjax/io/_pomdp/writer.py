"""Writing Cassandra's `.pomdp`, `.mdp` and `.alpha` formats."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ...core import FiniteProblem
from ...models import DiscreteMDP, DiscretePOMDP, SparseMDP, to_sparse
from ...models._mdp import Entries, is_stored, to_entries
from .._text.notes import NoteWriter
from .._text.writing import decimals, require_at_most, require_kind, require_valid
from .reader import suits_dense
from .statements import MOST_ENTRIES, MOST_SENSOR_ENTRIES

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
# The words of pomdp-solve's and MADP's grammars. Our reader takes most in any letter case.
_RESERVED = re.compile(
    "[TOR]|(?i:agents|discount|values|states|actions|observations|start|include|exclude|uniform"
    "|identity|reset|reward|cost)"
)


def pomdp_lines(pomdp: Any) -> Iterator[str]:
    """The file of a `DiscretePOMDP`."""
    hint = "For an MDP, use .mdp." * isinstance(pomdp, FiniteProblem)
    require_kind(".pomdp", pomdp, isinstance(pomdp, DiscretePOMDP), "a DiscretePOMDP", hint)
    if pomdp.observes_start:
        raise ValueError("A .pomdp file has no reading of the first state. Use .adm.")
    require_valid(pomdp)
    require_at_most(MOST_SENSOR_ENTRIES, pomdp.O.size, "entries in O")
    return _lines(pomdp.mdp, pomdp)


def mdp_lines(problem: Any) -> Iterator[str]:
    """The file of a finite MDP."""
    hint = "Use .pomdp, or write its .mdp." * isinstance(problem, DiscretePOMDP)
    require_kind(".mdp", problem, isinstance(problem, FiniteProblem), "a finite MDP", hint)
    require_at_most(MOST_ENTRIES, problem.n_states * problem.n_actions, "pairs of state and action")
    require_valid(problem)
    return _lines(problem if isinstance(problem, DiscreteMDP) else to_sparse(problem), None)


def alpha_lines(solution: Any) -> Iterator[str]:
    """Each vector of a solution, a bound or a policy: its action, then its values."""
    fits = hasattr(solution, "alphas") and hasattr(solution, "actions")
    require_kind(".alpha", solution, fits, "a POMDP's Solution, Bound or AlphaVectorPolicy")
    alphas, actions = np.asarray(solution.alphas), np.asarray(solution.actions)
    if alphas.ndim != 2 or not np.isfinite(alphas).all():
        raise ValueError("A .alpha file holds one set of vectors, and they must be finite.")
    for action, alpha in zip(actions, decimals(alphas), strict=True):
        yield from (str(action), " ".join(alpha), "")


def declare(
    notes: NoteWriter, subject: Sequence[str], labels: Sequence[Hashable]
) -> tuple[str, np.ndarray]:
    """What declares these labels, a count or their names, and the word for each in a statement."""
    if isinstance(labels, range):
        return str(len(labels)), np.array(list(map(str, labels)), object)
    names = notes.names(
        subject, labels, lambda x: _NAME.fullmatch(x) and not _RESERVED.fullmatch(x)
    )
    return " ".join(names), np.array(names, object)


def statements(form: str, names: Sequence[np.ndarray], table: Any) -> Iterator[str]:
    """A line for each entry of a table that is not 0. `names` has the words of each axis."""
    at = (table := np.asarray(table)).nonzero()
    words = (own[indices] for own, indices in zip(names, at, strict=True))
    return map(form.format, *words, decimals(table[at]))


def _lines(mdp: DiscreteMDP | SparseMDP, pomdp: DiscretePOMDP | None) -> Iterator[str]:
    _require_tables(mdp)
    entries, notes = _merged(to_entries(mdp), mdp), NoteWriter()
    sets = {"state": mdp.states, "action": mdp.actions}
    sets |= {"observation": pomdp.observations} if pomdp else {}
    declared = {kind: declare(notes, [kind], labels) for kind, labels in sets.items()}
    states, actions, *observations = (names for _, names in declared.values())
    start = _start(notes, np.asarray(mdp.start), states, pomdp is not None)
    _note_the_rest(notes, mdp, states, actions, len(entries.probs))

    yield from notes.lines("# ")
    yield from (f"discount: {decimals([mdp.gamma])[0]}", "values: reward")
    yield from (f"{kind}s: {declaration}" for kind, (declaration, _) in declared.items())
    yield from (*start, "")
    outcomes = actions[entries.actions], states[entries.states], states[entries.successors]
    yield from map("T: {} : {} : {} {}".format, *outcomes, decimals(entries.probs))
    if pomdp:
        yield ""
        yield from statements("O: {} : {} : {} {}", [actions, states, *observations], pomdp.O)
    yield ""
    ended, tail = np.asarray(mdp.terminal), " : * {}" if pomdp else " {}"
    if entries.rewards.ndim == 1:
        paid = (entries.rewards != 0) & ~ended[entries.states]
        columns = (*(words[paid] for words in outcomes), decimals(entries.rewards[paid]))
        yield from map(("R: {} : {} : {}" + tail).format, *columns)
    else:
        paid = np.where(ended[:, None], 0, entries.rewards).T
        yield from statements("R: {} : {} : *" + tail, [actions, states], paid)


def _require_tables(mdp: DiscreteMDP | SparseMDP) -> None:
    if mdp.horizon is not None and mdp._has_final_reward():
        raise ValueError("The format has no final_reward, but the model has one. Save it as .adm.")
    if not is_stored(mdp):
        raise ValueError(
            f"The format holds only tables, but {type(mdp).__name__} adds rules of its own. "
            "Save it as .adm."
        )
    for at in np.argwhere(~np.asarray(mdp._mask))[:1] if mdp._mask is not None else ():
        raise ValueError(
            f"The format has no unavailable actions, but the model has one at {mdp._pair(*at)}. "
            "Save it as .adm."
        )


def _start(notes: NoteWriter, start: np.ndarray, states: np.ndarray, hidden: bool) -> list[str]:
    """The line that gives the start. The grammar lets an MDP have only a single state there."""
    if hidden:
        return [f"start: {' '.join(decimals(start))}"]
    if np.count_nonzero(start) == 1:
        return [f"start: {states[start.argmax()]}"]
    if (start != start.dtype.type(1 / len(start))).any():
        shares = map(float, decimals(start[start > 0]))
        notes.add("start", list(zip(states[start > 0], shares, strict=True)))
    return []


def _note_the_rest(
    notes: NoteWriter,
    mdp: DiscreteMDP | SparseMDP,
    states: np.ndarray,
    actions: np.ndarray,
    n_outcomes: int,
) -> None:
    if mdp.horizon is not None:
        notes.add("horizon", mdp.horizon)
    for state in states[np.asarray(mdp.terminal)]:
        notes.add("terminal", state, True)
    dense = isinstance(mdp, DiscreteMDP)
    too_large = dense and mdp.T.size > MOST_ENTRIES
    if dense != suits_dense(mdp.n_states, mdp.n_actions, n_outcomes) and not too_large:
        notes.add("dense", dense)
    if mdp.grid is not None:
        notes.add("grid", "hexagonal", bool(mdp.grid.hexagonal))
        for action, arrow in zip(actions, mdp.grid.arrows, strict=True):
            notes.add("arrow", action, arrow)
        for state, cell in zip(states, mdp.grid.cells, strict=True):
            if cell is not None:
                notes.add("cell", state, list(map(int, cell)))


def _merged(entries: Entries, mdp: DiscreteMDP | SparseMDP) -> Entries:
    """One entry for each action, state and next state, since a second would override the first."""
    shape = mdp.n_actions, mdp.n_states, mdp.n_states
    keys = np.ravel_multi_index((entries.actions, entries.states, entries.successors), shape)
    keys, first, group = np.unique(keys, return_index=True, return_inverse=True)
    # A sum may pass 1 by its rounding, which the grammar does not allow.
    probs, rewards = np.bincount(group, entries.probs).clip(0, 1), entries.rewards
    if rewards.ndim == 1:
        differ = (rewards != rewards[first][group]) & ~np.asarray(mdp.terminal)[entries.states]
        for at in np.flatnonzero(differ)[:1]:
            raise ValueError(
                "The format has one reward for each next state, but the model has several at "
                f"{mdp._pair(entries.states[at], entries.actions[at])}. Save it as .adm, or write "
                "replace(model, rewards=model.R), which pays their mean."
            )
        rewards = rewards[first]
    actions, states, successors = np.unravel_index(keys, shape)
    return Entries(states, actions, successors, probs.astype(entries.probs.dtype), rewards)

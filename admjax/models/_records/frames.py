"""Models and solutions as data frames, and models from them."""

import importlib
import importlib.util
import os
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Int

from ...core import FiniteProblem, TimedPolicy
from ...core._errors import require_extra, suggestion
from ...core._interfaces import require_problem
from .._labels.labels import GAP
from .._labels.records import Records, by_field
from .._mdp.convert import final_table
from .._mdp.entries import Entries, state_flags
from .._mdp.sparse import SparseMDP
from .._time.clocked import Clocked
from .columns import frame_columns
from .outcomes import from_outcomes
from .tables import offered_outcomes, plain_tables, require_single

_LIBRARIES = "pandas", "polars", "dict"


class Column(NamedTuple):
    """A column of labels: the distinct ones, and which of them each row has, or `GAP`."""

    labels: Sequence[Hashable]
    indices: Int[np.ndarray, " n"]


def to_frame(
    mdp: Any, solution: Any = None, *, library: Literal["pandas", "polars", "dict"] | None = None
) -> Any:
    """A finite MDP with a row for each outcome, or a solution with one for each state.

    A model has the columns `state`, `action`, `next_state`, `probability` and `reward`. States that
    are records take a column for each field, such as `state.age` and `next_state.age`. Further
    columns hold the order of the labels, and whatever the model has of a start, terminal states, a
    horizon and a final reward. `from_frame` reads them all. It runs on the host.

    A solution has the fields of the state, or else `state`, and then `U` and `action`. With a
    horizon these are for the first step, and `action_1`, `action_2`, ... follow. A random policy
    gives its likeliest action, and a column such as `probability.repair` for each action.

    Args:
        mdp: A finite MDP. With a solution, it may also be time-varying or semi-Markov.
        solution: What a solver or `evaluate` returned.
        library: `"pandas"`, `"polars"`, or `"dict"` for a dict of NumPy arrays. By default it is
            pandas or, if that is not installed, Polars.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> table = adm.models.to_frame(drone, adm.solve(drone), library="dict")
        >>> list(table), table["state"].tolist()
        (['state', 'U', 'action'], ['high', 'low'])
    """
    if library is None:
        installed = (name for name in _LIBRARIES[:2] if importlib.util.find_spec(name))
        library = next(installed, "pandas")  # pyright: ignore[reportAssignmentType]
    if library not in _LIBRARIES:
        raise ValueError(f"There is no library {library!r}. {suggestion(str(library), _LIBRARIES)}")
    if library != "dict":
        require_extra(library, library)
    columns = outcome_columns(mdp) if solution is None else _solution_columns(mdp, solution)
    arrays = {name: _array(cells) for name, cells in columns.items()}
    if library == "dict":
        return arrays
    module = importlib.import_module(library)
    if library == "polars":
        for name, cells in arrays.items():
            if cells.dtype == object:
                is_text = set(map(type, cells)) <= {str, type(None)}
                kind = module.String if is_text else module.Object
                arrays[name] = module.Series(name, cells.tolist(), kind)
    return module.DataFrame(arrays)


def from_frame(
    frame: Any,
    gamma: ArrayLike,
    *,
    start: Any = None,
    terminal: Any = None,
    horizon: int | None = None,
) -> SparseMDP:
    """The model in a table with a row for each outcome. Runs on the host.

    What `to_frame` wrote comes back with the same labels in the same order, however its rows were
    sorted. Any other table is read as `admjax.load` reads a CSV file: an action with no row is
    unavailable, and a state with no row is terminal.

    Args:
        frame: A data frame of pandas or Polars, or a mapping from headings to columns. It has
            `state`, `action`, `next_state`, `probability` and `reward`.
        gamma: The discount, from 0 to 1.
        start: A state's label, or `{label: probability}`, in place of the frame's.
        terminal: The labels of further states that end an episode.
        horizon: The number of steps after which every episode ends, in place of the frame's.

    Raises:
        ValueError: If a cell is missing or not valid. The message names its row.

    Example:
        >>> import admjax as adm
        >>> table = adm.models.to_frame(adm.problems.delivery_drone(), library="dict")
        >>> adm.models.from_frame(table, 0.9).states
        ('high', 'low')
    """
    if isinstance(frame, str | os.PathLike):
        raise TypeError("from_frame takes a data frame. To read a file, use admjax.load.")
    columns = frame_columns(frame)
    if "probability" not in columns:
        raise ValueError(
            f"There is no column named probability, only {list(columns.headings)}. If the rows "
            "are a log of steps, read them with admjax.models.from_log."
        )
    given = {"gamma": gamma, "start": start, "terminal": terminal, "horizon": horizon}
    return from_outcomes(columns, {name: x for name, x in given.items() if x is not None})


def outcome_columns(problem: Any) -> dict[str, Column | np.ndarray]:
    """The whole table of a model, but for its discount."""
    mdp = plain_tables(problem, "A table")
    entries, start = offered_outcomes(mdp), np.asarray(mdp.start)
    # An action that no state offers needs a row too, or those after it would change their indices.
    count, absent = len(entries.states), np.setdiff1d(np.arange(mdp.n_actions), entries.actions)
    fillers = (
        np.full(len(absent), x, part.dtype)
        for x, part in zip((0, 0, 0, 1, 0), entries, strict=True)
    )
    entries = Entries(*map(np.append, entries, Entries(*fillers)._replace(actions=absent)))
    states, actions, reached, probs, rewards = entries

    # Only a tuple equals the record that is read back from its fields.
    are_tuples = isinstance(mdp.states, Records) or all(hasattr(x, "_fields") for x in mdp.states)
    fields = by_field(mdp.states) if are_tuples else {}

    def named(heading: str, indices: np.ndarray) -> dict[str, Column]:
        parts = {f"{heading}.{name}": Column(x, at[indices]) for name, (x, at) in fields.items()}
        return parts or {heading: Column(mdp.states, indices)}

    columns: dict[str, Any] = named("state", states) | {"action": Column(mdp.actions, actions)}
    columns |= named("next_state", reached) | {"probability": probs, "reward": rewards}
    if (terminal := np.asarray(mdp.terminal)).any():
        columns["terminated"] = terminal[reached]
    if len(absent):
        columns["available"] = np.arange(len(states)) < count
    if (start != start[0]).any():
        columns["start"] = start[states]
    if mdp.horizon is not None:
        columns["horizon"] = np.full(len(states), mdp.horizon)
    if (final := final_table(mdp)) is not None:
        columns["final_reward"] = np.asarray(final)[states]
    return columns | {"state_order": states, "action_order": actions}


def _solution_columns(mdp: Any, solution: Any) -> dict[str, Column | np.ndarray]:
    if not isinstance(mdp, Clocked):
        require_problem(mdp, FiniteProblem)
    if not hasattr(solution, "policy") or callable(solution.policy):
        raise TypeError(f"Expected what a solver returned, not {type(solution).__name__}.")
    require_single(mdp, solution)
    numbers = {"U": getattr(solution, "U", None), "gain": getattr(solution, "gains", None)}
    columns: dict[str, Any] = {name: np.array(x) for name, x in numbers.items() if x is not None}
    timed = isinstance(solution.policy, TimedPolicy)
    tables = np.array(solution.policy.table if timed else [solution.policy])
    shape = (mdp.n_states, mdp.n_actions)[: 1 + (tables.dtype.kind == "f")]
    if tables.shape[1:] != shape or (len(shape) == 1 and tables.max() >= mdp.n_actions):
        raise ValueError(
            f"The solution is not one of this model, which has {mdp.n_states} states and "
            f"{mdp.n_actions} actions. Its policy has shape {tables.shape[not timed :]}."
        )
    for step, table in enumerate(tables):
        suffix, random = f"_{step}" * bool(step), table.ndim == 2
        columns[f"action{suffix}"] = Column(mdp.actions, table.argmax(1) if random else table)
        for at, name in enumerate(_distinct_texts(mdp.actions) if random else ()):
            columns[f"probability{suffix}.{name}"] = table[:, at]
    terminal = getattr(mdp, "terminal", None)
    if (terminal := np.array(state_flags(mdp)[0] if terminal is None else terminal)).any():  # pyright: ignore[reportArgumentType]
        columns["terminal"] = terminal

    fields = by_field(mdp.states)
    labels = {f"state.{x}" if x in columns else x: Column(*field) for x, field in fields.items()}
    if not fields or any((places == GAP).any() for _, places in fields.values()):
        heading = "label" if "state" in labels else "state"
        labels = {heading: Column(mdp.states, np.arange(mdp.n_states))} | labels
    return labels | columns


def _distinct_texts(labels: Sequence[Hashable]) -> list[str]:
    texts = list(map(str, labels))
    return texts if len(set(texts)) == len(texts) else list(map(repr, labels))


def _array(cells: Column | np.ndarray) -> np.ndarray:
    """Numbers where all the labels are of one such type, and otherwise the labels themselves."""
    if not isinstance(cells, Column):
        return cells
    labels = [label.item() if isinstance(label, np.number) else label for label in cells.labels]
    labels += [None] * bool((cells.indices == GAP).any())
    kinds = set(map(type, labels))
    native = kinds in ({float}, {bool}) or (kinds == {int} and max(map(abs, labels)) < 2**63)  # pyright: ignore
    return np.fromiter(labels, kinds.pop() if native else object, len(labels))[cells.indices]

"""Logs as users hold them, laid end to end as one array of steps.

One loop then serves sequences of any lengths, in time and memory that follow their sum.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from ..._numerics.arrays import array_module, is_traced
from ...models import DiscretePOMDP
from ...models._checks import refuse
from ...models._labels import GAP, Labels, as_indices, is_series
from .._interface.inputs import as_members
from .endings import GOES_ON, UNKNOWN, Model, forbid, read_endings, read_lengths

# Arrays grow by this many steps or by a sixteenth, so that similar logs share a program.
_LEAST_STEPS, _KEPT_BITS = 256, 5


class Steps(NamedTuple):
    """One entry for each hidden state that the logs pass through.

    Attributes:
        action: What led to the state; 0 at the first of a sequence.
        observation: What was read of it; `GAP` or NaN if nothing.
        first: Whether it begins a sequence.
        real: False for padding, each step of which is an empty sequence.
        ending: What the log says of whether the state is terminal.
    """

    action: Any
    observation: Any
    first: Bool[Any, " step"]
    real: Bool[Any, " step"]
    ending: Int[Any, " step"]


class Layout(NamedTuple):
    """The step that holds each sequence's first reading, and how many readings it has."""

    offsets: Int[np.ndarray, " sequence"]
    lengths: Int[np.ndarray, " sequence"]
    many: bool
    has_endings: bool

    def place(self, step: Any) -> str:
        """A step, as the user would count it."""
        sequence = np.searchsorted(self.offsets + self.lengths, step, "right")
        sequence = min(int(sequence), len(self.offsets) - 1)
        reading = max(step - self.offsets[sequence], 0)
        return f"reading {reading}" + f" of sequence {sequence}" * self.many


def read_steps(
    model: Model, observations: Any, actions: Any, lengths: Any, terminated: Any, many: bool
) -> tuple[Steps, Layout]:
    """Sequences or, unless `many`, one sequence, with the timing of `run`."""
    seen, readings = _joined("observation", model, observations, many)
    if actions is not None:
        taken, moves = _joined("action", model, actions, many)
    else:
        _allow_no_actions(model, lengths)
        moves = np.maximum(readings - model.observes_start, 0)
        taken = np.zeros((moves.sum(), *model.action_space.shape), np.int32)
    if len(moves) != len(readings):
        raise ValueError(
            f"There are {len(readings)} sequences of observations, but {len(moves)} of actions."
        )
    extra = readings - moves
    refuse(
        (extra != 0) & (extra != 1),
        lambda at: (
            f"{f'In sequence {at}, ' * many}{moves[at]} actions need {moves[at]} observations, or "
            f"one more for the first state, not {readings[at]}."
        ),
    )
    made = moves if lengths is None else read_lengths(lengths, moves, many)
    is_rectangle = _is_array(observations) or (len(moves) > 1 and not np.ptp(moves))
    endings = read_endings(model, terminated, made, many, is_rectangle and lengths is None)

    # Traced lengths cannot set a shape, so the steps beyond them stay, as padding.
    kept = moves if is_traced(made) else made
    count, firsts = int((kept + 1).sum()), np.cumsum(kept + 1) - kept - 1
    unit = max(_LEAST_STEPS, 1 << max(count.bit_length() - _KEPT_BITS, 0))
    spare = 0 if is_traced(model, seen, taken, endings) else -count % unit
    owner = np.pad(np.repeat(np.arange(len(kept)), kept + 1), (0, spare), constant_values=-1)
    time, last = np.arange(len(owner)) - firsts[owner], made[owner]
    real = time <= last
    moved = real & (time > 0)
    # Unless the model observes its start, a reading of the first state is a placeholder.
    is_read = moved | ((time == 0) & (extra == 1)[owner] & model.observes_start)
    gap = GAP if isinstance(model, DiscretePOMDP) else np.nan
    taken = _picked(taken, (np.cumsum(moves) - moves - 1)[owner] + time, moved, 0)
    seen = _picked(seen, (np.cumsum(readings) - moves - 1)[owner] + time, is_read, gap)
    # `rollout` takes one step even from a terminal state, so an action says nothing of the first.
    xp = array_module(endings)
    ending = xp.where(time == last, endings[owner], xp.where(moved, GOES_ON, UNKNOWN))
    steps = Steps(taken, seen, ~moved, real, ending.astype(np.int32))
    layout = Layout(firsts + 1 - extra, kept + extra, many, terminated is not None)
    _check_values(model, steps, layout)
    return steps, layout


def holds_many(model: Model, observations: Any) -> bool:
    """Whether these are several sequences, and not the readings of one."""
    if hasattr(observations, "columns"):
        return False
    rows: Any = observations if _is_array(observations) else _items("observations", observations)
    if isinstance(model, DiscretePOMDP):
        return len(rows) > 0 and _is_sequence(rows[0]) and not _is_label(model, rows[0])
    size = len(model.observation_cov)
    if _is_array(rows):
        return rows.ndim > 2 or (rows.ndim == 2 and size == 1 != rows.shape[1])
    rows = list(filter(_is_sequence, rows))
    if size == 1 and any(len(row) != 1 for row in rows):
        return True
    return any(np.ndim(row) > 1 if _is_array(row) else any(map(_is_sequence, row)) for row in rows)


def _joined(kind: str, model: Model, given: Any, many: bool) -> tuple[Any, np.ndarray]:
    """All the actions or observations in one array, and how many each sequence has."""
    name, read = f"{kind}s", _indices if isinstance(model, DiscretePOMDP) else _vectors
    if not many:
        values = read(kind, model, [_as_sequence(name, given)])
        return values, np.array([len(values)])
    if _is_array(given) and given.ndim > 1:
        parts, lengths = [given.reshape(-1, *given.shape[2:])], [given.shape[1]] * len(given)
    else:
        given = parts = [_as_sequence(f"Each of {name}", each) for each in _items(name, given)]
        lengths = list(map(len, parts))
    try:
        return read(kind, model, parts), np.array(lengths, int)
    except ValueError as error:
        for at, part in enumerate(given):
            try:
                read(kind, model, [part])
            except ValueError as own:
                raise ValueError(f"In sequence {at}: {own}") from None
        raise error


def _indices(kind: str, model: Any, parts: Sequence[Any]) -> Any:
    """Sequences of one type are read together, so their integers are all labels or all indices."""
    name, labels = f"{kind}s", getattr(model, f"{kind}s")
    labels = labels if isinstance(labels, range) else Labels(labels)
    if any(_is_array(part) and part.ndim != 1 for part in parts):
        raise ValueError(f"A sequence of {name} must have one axis.")
    if all(isinstance(part, list | tuple) for part in parts) and not is_traced(parts):
        return as_indices(name, labels, np.fromiter(itertools.chain(*parts), object))
    if all(type(part) is np.ndarray and part.dtype == parts[0].dtype for part in parts):
        return as_indices(name, labels, np.concatenate(parts))
    found = [as_indices(name, labels, part) for part in parts]
    return array_module(found).concatenate(found)


def _vectors(kind: str, model: Any, parts: Sequence[Any]) -> Any:
    shape = getattr(model, f"{kind}_space").shape

    def vectors(part: Any) -> Any:
        if is_series(part):
            part = np.asarray(part, float)
        return as_members(kind, part, model, many=True) if len(part) else np.zeros((0, *shape))

    found = list(map(vectors, parts))
    return array_module(found).concatenate(found)


def _allow_no_actions(model: Model, lengths: Any) -> None:
    if lengths is not None:
        raise ValueError("lengths counts actions, so it needs actions=, even if they are all 0.")
    if not isinstance(model, DiscretePOMDP):
        advice = "The model's Ta is not 0, so it needs actions=. If none were taken, set Ta to 0."
        forbid(array_module(model.Ta).asarray(model.Ta).any()[None], lambda _: advice)
    elif model.n_actions > 1:
        raise ValueError(f"The model has {model.n_actions} actions, so it needs actions=.")


def _picked(values: Any, places: np.ndarray, kept: Any, fill: Any) -> Any:
    """The `values` at these `places`, and `fill` wherever they are not `kept`."""
    xp, blank = array_module(values, kept), np.full((1, *values.shape[1:]), fill)
    blank = blank.astype(values.dtype if values.dtype.kind == "f" or fill == fill else float)
    return xp.concatenate([blank, values])[array_module(kept).where(kept, places + 1, 0)]


def _check_values(model: Model, steps: Steps, layout: Layout) -> None:
    def require(holds: Any, message: str) -> None:
        forbid(~holds, lambda at: message.format(layout.place(at)))

    taken, seen = steps.action, steps.observation
    if isinstance(model, DiscretePOMDP):
        can_take = (taken >= 0) & (taken < model.n_actions)
        can_see = (seen >= GAP) & (seen < model.n_observations)
    else:
        can_take, can_see = (array_module(x).isfinite(x) for x in (taken, seen))
        can_take, can_see = can_take.all(1), (can_see | (seen != seen)).all(1)
    require(can_take, "The action before {} is missing, or is none of the model's.")
    require(can_see, "The model cannot give {}. Mark a missing one with None.")


def _items(name: str, given: Any) -> list[Any]:
    if isinstance(given, dict) or not hasattr(given, "__len__"):
        raise TypeError(f"{name} must be a list or an array, not {type(given).__name__}.")
    return list(given)


def _as_sequence(name: str, given: Any) -> Any:
    if not (_is_sequence(given) or isinstance(given, str)):
        raise ValueError(f"{name} must be a sequence, such as a list or an array, not {given!r}.")
    return given if _is_array(given) or is_series(given) else list(given)


def _is_array(given: Any) -> bool:
    """Whether it is a rectangular array, and not an array of sequences."""
    if isinstance(given, np.ndarray) and given.dtype == object and given.size:
        return not _is_sequence(given.flat[0])
    return isinstance(given, np.ndarray | jax.Array)


def _is_sequence(given: Any) -> bool:
    return (
        hasattr(given, "__len__") and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    )


def _is_label(model: DiscretePOMDP, given: Any) -> bool:
    return isinstance(given, tuple) and given in model.observations

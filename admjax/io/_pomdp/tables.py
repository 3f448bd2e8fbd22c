"""From the statements of a `.pomdp`, `.mdp` or `.dpomdp` file to checked tables.

Entries are known by their flat index, so a team's joint actions and observations are one axis each.
"""

import math

import numpy as np
from jaxtyping import Float

from ..._numerics.arrays import float_dtype
from ...core._errors import ROW_TOLERANCE
from ...models._labels import place
from ...models._mdp import Entries
from .rules import Keys
from .statements import MOST_ENTRIES, Statements

_BLOCK_ENTRIES = 2**22

Vector = Float[np.ndarray, " n"]
Sensor = Float[np.ndarray, "a s o"]


def read_tables(file: Statements) -> tuple[Entries, Sensor | None]:
    """The outcomes, and `O` if the file declares observations."""
    n_actions, n_states = math.prod(file.tables["T"].shape[:-2]), file.tables["T"].shape[-1]
    # A table with too few entries is reported before the other one is laid out.
    if "O" in file.tables and file.tables["O"].size() < n_actions * n_states:
        _distributions(file, "O" if file.tables["T"].size() else "T")
    outcomes, probs = _distributions(file, "T")
    sensor = None
    if "O" in file.tables:
        keys, chances = _distributions(file, "O")
        sensor = np.zeros(math.prod(file.tables["O"].shape))
        sensor[keys] = chances
        sensor = sensor.reshape(n_actions, n_states, -1)
    rewards = file.sign * _rewards(file, outcomes, sensor) + 0.0
    actions, states, successors = np.unravel_index(outcomes, (n_actions, n_states, n_states))
    return Entries(states, actions, successors, probs, rewards), sensor


def in_full(entries: Entries, values: Vector, n_states: int, n_actions: int) -> np.ndarray:
    """A number for each outcome, as a table by `[s, a, s']`."""
    table = np.zeros((n_states, n_actions, n_states))
    table[entries.states, entries.actions, entries.successors] = values
    return table


def _distributions(file: Statements, name: str) -> tuple[Keys, Vector]:
    """The nonzeros of `T` or `O`, once every row has proved to be a distribution."""
    rules, error = file.tables[name], file.tokens.error
    for rule in np.flatnonzero((rules.values < 0) | (rules.values > 1 + ROW_TOLERANCE))[:1]:
        raise error(f"{name} has the probability {rules.values[rule]:g}.", rules.position(rule))
    if (size := rules.size()) > MOST_ENTRIES:
        message = f"{name} fills {size:.3g} entries by here, past the limit of {MOST_ENTRIES:.0e}."
        raise error(message, rules.position(-1))
    n_rows = math.prod(given := file.tables["T"].shape[:-1])
    width = math.prod(rules.shape[len(given) :])
    if size > _BLOCK_ENTRIES:
        # A few wildcards can set a vast table. Its first and last rows show most mistakes at once.
        for row in 0, 1 % n_rows, n_rows - 1:
            if rules.last_rule(*map(int, np.unravel_index(row, given))) is None:
                _require_sum(file, name, row, 0)
            elif width <= _BLOCK_ENTRIES:
                _require_sum(file, name, row, rules.at(row * width + np.arange(width)).sum())
    keys, probs = rules.nonzeros()
    # One row past the last that has an entry is enough to find the first that has none.
    n_rows = min(n_rows, len(probs) + 1)
    sums = np.bincount((keys // width).clip(max=n_rows), probs, n_rows)[:n_rows]
    for row in np.flatnonzero(abs(sums - 1) > ROW_TOLERANCE)[:1]:
        _require_sum(file, name, int(row), float(sums[row]))
    return keys, probs


def _require_sum(file: Statements, name: str, row: int, total: float) -> None:
    """Blame a row that does not sum to 1 on the last statement that set part of it."""
    if abs(total - 1) <= ROW_TOLERANCE:
        return
    rules, error = file.tables[name], file.tokens.error
    at = tuple(map(int, np.unravel_index(row, file.tables["T"].shape[:-1])))
    where = place(file.axes[name], *at)
    message = f"The probabilities in {name} at {where} sum to {total:.6g}, not 1."
    if (rule := rules.last_rule(*at)) is None:
        raise error(f"{message} No statement up to the end of the file gives them.")
    raise error(message, rules.position(rule))


def _rewards(file: Statements, outcomes: Keys, sensor: Sensor | None) -> np.ndarray:
    """By `[s, a]` if the file tells no outcomes apart, and else for each outcome."""
    rules, (*given, n_states) = file.tables["R"], file.tables["T"].shape
    for rule in np.flatnonzero(abs(rules.values) > float(np.finfo(float_dtype()).max))[:1]:
        message = f"The reward {rules.values[rule]:g} is not finite in {float_dtype()}."
        raise file.tokens.error(message, rules.position(rule))
    width = 1 if sensor is None else sensor.shape[-1]
    if sensor is not None and any(map(rules.depends_on, range(len(given) + 1, len(rules.shape)))):
        return _over_observations(file, outcomes, sensor)
    if rules.depends_on(len(given)):
        return rules.at(outcomes * width)
    return rules.at(np.arange(math.prod(given)) * n_states * width).reshape(-1, n_states).T


def _over_observations(file: Statements, outcomes: Keys, sensor: Sensor) -> Vector:
    """The mean reward of each outcome, over the observations that can follow it."""
    rules, (_, n_states, width) = file.tables["R"], sensor.shape
    counts = np.count_nonzero(sensor, -1).ravel()
    firsts = counts.cumsum() - counts
    observations, chances = sensor.nonzero()[2], sensor[sensor != 0]

    def sensor_rows(outcomes: Keys) -> Keys:
        return outcomes // n_states**2 * n_states + outcomes % n_states

    if (size := int(counts[sensor_rows(outcomes)].sum())) > MOST_ENTRIES:
        raise file.tokens.error(
            f"R depends on the observation in {size:.3g} possible cases, past the limit of "
            f"{MOST_ENTRIES:.0e}.",
            rules.position(-1),
        )

    def means(outcomes: Keys) -> Vector:
        widths = counts[rows := sensor_rows(outcomes)]
        starts = widths.cumsum() - widths
        entries = np.repeat(firsts[rows] - starts, widths) + np.arange(widths.sum())
        # The difference of two halves cannot overflow.
        halves = rules.at(np.repeat(outcomes * width, widths) + observations[entries]) / 2
        # Averaging the differences returns equal rewards exactly.
        shares = chances[entries] / np.repeat(np.add.reduceat(chances[entries], starts), widths)
        excess = np.add.reduceat(shares * (halves - np.repeat(halves[starts], widths)), starts)
        return 2 * (halves[starts] + excess)

    blocks = np.array_split(outcomes, min(size // _BLOCK_ENTRIES + 1, len(outcomes)))
    return np.concatenate(list(map(means, blocks)))

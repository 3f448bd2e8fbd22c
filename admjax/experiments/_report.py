"""What an experiment reports: a tidy table, and a figure for each of its main measures."""

import csv
import importlib.util
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..io._atomic import draft_of
from ..plot._style import GREY, LITERAL, wrapped
from ._config import Config
from ._jobs import Trial
from ._trial import Series

# The main measures, which are drawn and printed.
MEASURES = {
    "value": "Value",
    "gain": "Reward per step",
    "probs": "Probability",
    "history_value": "Value during training",
    "history_lower": "Lower bound",
    "history_upper": "Upper bound",
    "total_reward": "Total reward",
    "regret": "Regret",
    "rollout_value": "Simulated value",
    "exact_value": "Exact value",
}
# More lines than colours cannot be told apart, so the rest are left to the table.
_MOST_LINES = 8


class Record(NamedTuple):
    """A finished trial."""

    label: str
    trial: Trial
    metrics: dict[str, Series]


def write_table(path: Path, axes: Iterable[str], records: Iterable[Record]) -> None:
    """One row for each number."""
    with draft_of(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        header = ["method", "point", *axes, "seed", "metric", "step", "index", "value"]
        writer.writerow(map(_cell, header))
        for label, (point, settings, seed), metrics in records:
            head = [_cell(label), point, *(_cell(settings.get(axis, "")) for axis in axes), seed]
            for name, series in sorted(metrics.items()):
                writer.writerows([*head, _cell(name), *row] for row in _rows(series))


def _cell(value: Any) -> Any:
    """A value as a spreadsheet shows it. An apostrophe keeps text from being run as a formula.

    Text that starts with one gets another, so dropping the first always gives the text back.
    """
    if isinstance(value, str):
        first = unicodedata.normalize("NFKC", value).lstrip()[:1]
        return f"'{value}" if first in tuple("=+-@'") else value
    return value if type(value) in (int, float) else json.dumps(value, default=str)


def _rows(series: Series) -> Iterator[tuple[Any, ...]]:
    values = np.asarray(series.values)
    values = values.astype(int) if values.dtype == bool else values
    if series.steps is None:
        by_step = [(None, values)]
    else:
        by_step = zip(np.asarray(series.steps).tolist(), values, strict=True)
    for step, entries in by_step:
        for index, value in enumerate(entries.ravel().tolist()):
            yield step, index if entries.ndim else None, value


def write_figures(folder: Path, config: Config, records: Sequence[Record]) -> None:
    """Draws nothing if matplotlib is not installed."""
    if importlib.util.find_spec("matplotlib") is None:
        return
    from matplotlib.figure import Figure

    for metric, name in MEASURES.items():
        if measured := [record for record in records if metric in record.metrics]:
            figure = Figure(figsize=(7, 4.2), layout="constrained")
            _draw(figure.subplots(), config, metric, name, measured)
            folder.mkdir(exist_ok=True)
            with draft_of(folder / f"{metric}.png") as draft:
                figure.savefig(draft, dpi=150)


def _draw(ax: Any, config: Config, metric: str, name: str, records: Sequence[Record]) -> None:
    from .. import plot

    # A learner's regret is a curve, and a solver's one number. They cannot share axes.
    stepped = [record for record in records if record.metrics[metric].steps is not None]
    over_steps, records = bool(stepped), stepped or records
    axis = None if over_steps else _axis(config, records)
    # By line, then by position along the x axis: the value for each seed.
    lines: dict[str, dict[Any, list[float]]] = {}
    for label, (_, settings, _), metrics in records:
        values, steps = metrics[metric]
        places = np.asarray(steps).tolist() if over_steps else [axis and settings[axis]]
        columns = np.reshape(values, (len(places), -1)).T
        swept = [_short(n.partition(".")[2], value) for n, value in settings.items() if n != axis]
        for index, column in enumerate(columns.tolist()):
            entry = [f"{metric}[{index}]"] if len(columns) > 1 else []
            parts = [*swept, *entry]
            parts = parts if parts and len(config["methods"]) == 1 else [label, *parts]
            line = lines.setdefault(", ".join(parts), {})
            for place, value in zip(places, column, strict=True):
                line.setdefault(place, []).append(value)
    limit = _MOST_LINES if over_steps or axis else 4 * _MOST_LINES
    shown = dict(list(lines.items())[:limit])
    if over_steps or axis:
        curves = {label: _stacked(line) for label, line in shown.items()}
        plot.curves(curves, xlabel=axis or step_name(config, metric), ylabel=name, ax=ax)
        title = f"{name} by {axis or step_name(config, metric).lower()}"
    else:
        plot.intervals({label: line[None] for label, line in shown.items()}, xlabel=name, ax=ax)
        title = name
    # The config's title speaks of the whole experiment, and a figure may show a small part of it.
    methods = dict.fromkeys(record.label for record in records)
    title += f", for {', '.join(methods)} only" if len(methods) < len(config["methods"]) else ""
    title += f" (the first {limit} of {len(lines)})" if len(lines) > limit else ""
    ax.set_title(wrapped(title, 64), **LITERAL)
    heading = wrapped(f"Experiment: {config['title']}", 90)
    ax.figure.suptitle(heading, x=0.01, ha="left", size=9, color=GREY, **LITERAL)


def _axis(config: Config, records: Sequence[Record]) -> str | None:
    """The longest numeric sweep that every record has."""
    sweeps = config["sweep"]
    numeric = (
        name
        for name, values in sweeps.items()
        if all(type(value) in (int, float) and math.isfinite(value) for value in values)
        and all(name in record.trial.settings for record in records)
    )
    return max(numeric, key=lambda name: len(sweeps[name]), default=None)


def described(value: Any) -> str:
    """A setting in a few words."""
    match value:
        case {"make": made, **arguments}:
            shown = ", ".join(_short(*argument) for argument in arguments.items())
            return f"{made.rpartition('.')[2]} ({shown})".removesuffix(" ()")
        case {"use": used}:
            return used.rpartition(".")[2]
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _short(name: str, value: Any) -> str:
    is_named = isinstance(value, dict) and value.keys() & {"make", "use"}
    return described(value) if is_named else f"{name}={described(value)}"


def _stacked(line: dict[Any, list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """The positions that every seed reached, and the values by `[seed, position]`."""
    seeds = max(map(len, line.values()))
    places = sorted(place for place, values in line.items() if len(values) == seeds)
    return np.array(places), np.array([line[place] for place in places]).T


def step_name(config: Config, metric: str) -> str:
    """What the steps of a metric's curve count."""
    if metric.startswith("history_"):
        return "Iteration"
    return "Step" if "steps" in config["learn"] else "Episode"

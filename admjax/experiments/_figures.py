"""A figure for each of an experiment's main measures."""

import importlib.util
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..io._atomic import draft_of
from ..plot._style import LITERAL, wrapped
from ._config import Config
from ._table import Record

_DRAWN = {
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


def write_figures(folder: Path, config: Config, records: Sequence[Record]) -> None:
    """Draws nothing if matplotlib is not installed."""
    if importlib.util.find_spec("matplotlib") is None:
        return
    from matplotlib.figure import Figure

    for metric, name in _DRAWN.items():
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
        for index, column in enumerate(columns.tolist()):
            entry = [f"{metric}[{index}]"] if len(columns) > 1 else []
            parts = [*_named(settings, axis), *entry]
            parts = parts if parts and len(config["methods"]) == 1 else [label, *parts]
            line = lines.setdefault(", ".join(parts), {})
            for place, value in zip(places, column, strict=True):
                line.setdefault(place, []).append(value)
    limit = _MOST_LINES if over_steps or axis else 4 * _MOST_LINES
    shown = dict(list(lines.items())[:limit])
    if over_steps or axis:
        curves = {label: _stacked(line) for label, line in shown.items()}
        xlabel = axis or _step_name(config, metric)
        plot.curves(curves, xlabel=xlabel, ylabel=name, ax=ax)
    else:
        plot.intervals({label: line[None] for label, line in shown.items()}, xlabel=name, ax=ax)
    rest = f" (the first {limit} of {len(lines)})" if len(lines) > limit else ""
    ax.set_title(wrapped(config["title"] + rest, 64), **LITERAL)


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


def _named(settings: dict[str, Any], axis: str | None) -> Iterable[str]:
    return (_short(name.partition(".")[2], v) for name, v in settings.items() if name != axis)


def _short(name: str, value: Any) -> str:
    match value:
        case {"make": made, **arguments}:
            shown = ", ".join(_short(*argument) for argument in arguments.items())
            return f"{made.rpartition('.')[2]} ({shown})".removesuffix(" ()")
        case {"use": used}:
            return used.rpartition(".")[2]
    return f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"


def _stacked(line: dict[Any, list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """The positions that every seed reached, and the values by `[seed, position]`."""
    seeds = max(map(len, line.values()))
    places = sorted(place for place, values in line.items() if len(values) == seeds)
    return np.array(places), np.array([line[place] for place in places]).T


def _step_name(config: Config, metric: str) -> str:
    if metric.startswith("history_"):
        return "Iteration"
    return "Step" if "steps" in config["learn"] else "Episode"

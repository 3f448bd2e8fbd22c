"""The main measures of a finished experiment, averaged over seeds. It reads only the folder."""

import csv
import itertools
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ._config import Config, axes_of
from ._report import MEASURES, described, step_name

# The method, its point of the sweep, and the index into a vector.
_Row = tuple[str, int, str]
# By the metric and whether it is a curve, then by row, then by seed.
_Numbers = dict[tuple[str, bool], dict[_Row, dict[str, float]]]

# A solver's last bounds repeat its value and error bound.
_REPEATS = {"history_lower", "history_upper"}
# With one seed, a method's own standard error stands in for that over seeds.
_OWN_ERRORS = {
    "value": "standard_error",
    "probs": "standard_error",
    "rollout_value": "rollout_standard_error",
}
_BOUNDED = {"value", "gain"}
# A method with more rows than the first number shows as many as the second from each end.
_MOST_ROWS, _END_ROWS = 20, 5


class Section(NamedTuple):
    """One measure's table, as text. The first `n_labels` columns say what a row is about."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    n_labels: int


class Summary(NamedTuple):
    """`unconverged` counts, by method, the trials that stopped short of their tolerance."""

    title: str
    sections: list[Section]
    unconverged: dict[str, int]


def summarize(out: Path) -> Summary:
    """A section for each main measure or, for a method that has none, for each of its numbers."""
    config, numbers = tomllib.loads((out / "config.toml").read_text("utf-8")), _read(out)
    keys = [key for name in MEASURES for key in numbers if key[0] == name and name not in _REPEATS]
    sections = [_section(config, numbers, key, list(numbers[key])) for key in keys]
    covered = {method for key in keys for method, _, _ in numbers[key]}
    for key, by_row in numbers.items():
        if rest := [row for row in by_row if row[0] not in covered]:
            sections.append(_section(config, numbers, key, rest))
    unconverged: dict[str, int] = defaultdict(int)
    for (method, _, _), flags in numbers.get(("converged", False), {}).items():
        unconverged[method] += list(flags.values()).count(0)
    return Summary(config["title"], sections, {m: n for m, n in unconverged.items() if n})


def _read(out: Path) -> _Numbers:
    """Of a curve, only the last number is kept."""
    numbers: _Numbers = {}
    with (out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        for cells in csv.DictReader(file, restval=""):
            by_row = numbers.setdefault((cells["metric"], bool(cells["step"])), {})
            by_seed = by_row.setdefault((cells["method"], int(cells["point"]), cells["index"]), {})
            by_seed[cells["seed"]] = float(cells["value"])
    return numbers


def _section(config: Config, numbers: _Numbers, key: tuple[str, bool], rows: list[_Row]) -> Section:
    metric, is_curve = key
    labels = ["method", *config["sweep"], "index"]
    table: list[dict[str, str]] = []
    for method, group in itertools.groupby(rows, lambda row: row[0]):
        axes, own = axes_of(config, method), list(group)
        points = list(itertools.product(*axes.values()))
        is_long = len(own) > _MOST_ROWS
        for row in [*own[:_END_ROWS], None, *own[-_END_ROWS:]] if is_long else own:
            if row is None:
                table.append({"method": f"({len(own) - 2 * _END_ROWS:,} more)"})
                continue
            settings = dict(zip(axes, map(described, points[row[1]]), strict=True))
            about = {"method": method, **settings, "index": row[2]}
            table.append(about | _statistics(numbers, key, row))
    columns = [*labels, "seeds", "mean", "standard error", "error bound"]
    columns = [name for name in columns if any(row.get(name) for row in table)]
    headings = ["value" if name == "mean" and "seeds" not in columns else name for name in columns]
    when = f" at the last {step_name(config, metric).lower()}" if is_curve else ""
    return Section(
        f"{MEASURES.get(metric, metric)}{when}",
        headings,
        [[row.get(name, "") for name in columns] for row in table],
        len(set(labels) & set(columns)),
    )


@np.errstate(all="ignore")  # a value may be infinite
def _statistics(numbers: _Numbers, key: tuple[str, bool], row: _Row) -> dict[str, str]:
    def beside(metric: str | None) -> list[float]:
        return list(numbers.get((metric or "", False), {}).get(row, {}).values())

    metric, values = key[0], np.array(list(numbers[key][row].values()))
    cells = {"mean": f"{values.mean():z.6g}"}
    if len(values) > 1:
        error = values.std(ddof=1) / len(values) ** 0.5
        cells |= {"seeds": f"{len(values):,}", "standard error": _rough(error)}
    elif own := beside(_OWN_ERRORS.get(metric)):
        cells["standard error"] = _rough(own[0])
    if metric in _BOUNDED and (bounds := beside("error_bound")):
        cells["error bound"] = _rough(max(bounds))
    return cells


def _rough(error: float) -> str:
    """Two digits, and 120 in place of 1.2e+02."""
    return f"{float(f'{error:.2g}'):g}"

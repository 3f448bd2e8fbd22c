"""Reading a config, and checking all of its names before any work is done."""

import inspect
import math
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._front import evaluate
from .._spelling import nearest
from ..core import learn, rollout
from ..core._errors import as_count, as_real, suggestion
from ._calls import check_keys, completed, completed_value, parameters, resolve
from ._models import model_parameters

# With every default filled in and every sweep listed. It is itself a valid config.
Config = dict[str, Any]
# A point of the sweep: a value for each name such as `problem.gamma`.
Settings = dict[str, Any]

MOST_RUNS = 10**6
# Room for the longest sweep, once it is written out.
_MOST_BYTES = 5 * 10**7
# tomllib's time is quadratic in the parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]{0,99}"|'[^'\n]{0,99}')[ \t]*+){100}""")
_STAGES = "learn", "rollout", "evaluate"
_TOP_KEYS = "title", "seeds", "save_policies"
_KEYS = [*_TOP_KEYS, "problem", "methods", "sweep", *_STAGES]


def read_config(path: Path) -> Config:
    """The resolved config. A model file's path becomes absolute."""
    given = _parsed(path)
    check_keys("The config", given, _KEYS)
    sweep = _sweep(_table(given, "sweep", {}))
    first = {name: values[0] for name, values in sweep.items()}
    methods = _table(given, "methods")
    if not all(isinstance(each, dict) for each in methods.values()):
        raise ValueError("Each method needs a table with a label, such as [methods.exact].")
    owners = ["problem", *methods]
    for name in sweep:
        owner, _, argument = name.partition(".")
        if owner not in owners or argument in ("", "name", "file", "solver", "agent"):
            hint = suggestion(owner, owners, labels=True) if owner not in owners else ""
            raise ValueError(f"sweep takes problem.ARGUMENT or METHOD.ARGUMENT, not {name}. {hint}")
    config = {
        "title": _typed("title", given.get("title", path.stem), str),
        "seeds": _seeds(given.get("seeds", 1)),
        "save_policies": _typed("save_policies", given.get("save_policies", True), bool),
        "problem": _problem(arguments_of("problem", _table(given, "problem"), first), path.parent),
        "methods": {
            label: _method(label, arguments_of(label, _table(methods, label), first))
            for label in methods
        },
        "sweep": sweep,
    } | {stage: _stage(stage, _table(given, stage)) for stage in _STAGES if stage in given}
    _check_whole(config)
    return config


def _parsed(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"A config is limited to {_MOST_BYTES:,} bytes.")
    try:
        text = path.read_text("utf-8-sig")
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ValueError("This is not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise ValueError("The config is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f'{error}. In TOML, values look like 0.5, true and "text", and a path takes / in '
            "place of a backslash."
        ) from None


def _typed(place: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        wanted = {str: "text", bool: "true or false", dict: "a table"}[kind]
        raise ValueError(f"{place} must be {wanted}, not {value!r}.")
    return value


def _table(parent: dict[str, Any], name: str, default: Any = None) -> dict[str, Any]:
    if name not in parent and default is None:
        raise ValueError(f"The config needs a table [{name}].")
    table = _typed(name, parent.get(name, default), dict)
    for key in _TOP_KEYS:
        if not isinstance(table.get(key, {}), dict):
            raise ValueError(f"{key} must come before the first [table].")
    return table


def _sweep(table: dict[str, Any]) -> dict[str, list[Any]]:
    sweep, total = {}, 0
    for name, given in _dotted(table):
        sweep[name] = values = _values(name, given)
        # Each value after a sweep's first adds a run, so the rest need not be spelt out.
        if (total := total + len(values) - 1) >= MOST_RUNS:
            raise ValueError(f"The sweeps ask for more runs than the limit of {MOST_RUNS:,}.")
        if len(set(map(repr, values))) < len(values):
            raise ValueError(f"sweep.{name} has a value twice.")
        if any(value != value for value in values):
            raise ValueError(f"sweep.{name} has a nan.")
    return sweep


def _dotted(sweep: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `problem.gamma` as a nested table, and `"problem.gamma"` as one key."""
    for name, value in sweep.items():
        if "." in name or not isinstance(value, dict):
            yield name, value
        else:
            yield from ((f"{name}.{inner}", values) for inner, values in value.items())


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, dict):
        needed = dict.fromkeys(["from", "to", "count"], inspect.Parameter.empty)
        ends = completed(f"sweep.{name}", needed | {"log": False}, given)
        count = as_count(f"sweep.{name}.count", ends["count"])
        if count > MOST_RUNS:
            raise ValueError(f"sweep.{name} has {count:,} values, past the limit of {MOST_RUNS:,}.")
        limits = {"above": 0} if _typed(f"sweep.{name}.log", ends["log"], bool) else {}
        for end in "from", "to":
            as_real(f"sweep.{name}.{end}", ends[end], **limits)
        spaced = (np.geomspace if limits else np.linspace)(ends["from"], ends["to"], count)
        return [float(f"{value:.15g}") for value in spaced]
    if not isinstance(given, list) or not given:
        raise ValueError(f"sweep.{name} must be a list of values, or {{from, to, count}}.")
    if {type(value) for value in given} == {int, float}:
        return [float(value) for value in given]
    return [completed_value(f"sweep.{name}", value) for value in given]


def _seeds(given: Any) -> list[int]:
    if not isinstance(given, list):
        if (count := as_count("seeds", given)) > MOST_RUNS:
            raise ValueError(f"seeds is {count:,}, past the limit of {MOST_RUNS:,}.")
        return list(range(count))
    seeds = [as_count("A seed", seed, least=0) for seed in given]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("seeds must be a count, or a list with no repeats.")
    return seeds


def _one_of(place: str, table: dict[str, Any], *kinds: str) -> tuple[str, Any, dict[str, Any]]:
    """Which of two keys the table has, its value, and the other keys."""
    present = [kind for kind in kinds if kind in table]
    if len(present) != 1:
        hints = (f" Is {name!r} misspelt?" for name in table if nearest(name, kinds))
        hint = "" if present else next(hints, "")
        raise ValueError(f"{place} needs either {' or '.join(kinds)}.{hint}")
    return present[0], table[present[0]], {n: v for n, v in table.items() if n not in kinds}


def _problem(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    kind, model, arguments = _one_of("problem", table, "name", "file")
    _typed(f"problem.{kind}", model, str)
    if any(character < " " for character in model):
        raise ValueError(f"problem.{kind} is {model!r}. Write / in place of a backslash.")
    model = str((folder / model).resolve()) if kind == "file" else model
    if kind == "name" and Path(model).stem != model:
        raise ValueError(f"problem.name is from the catalogue. Use file = {model!r} for a file.")
    return {kind: model} | completed("problem", model_parameters(model), arguments)


def _method(label: str, table: dict[str, Any]) -> dict[str, Any]:
    # A label becomes a file name and a cell of a spreadsheet.
    if not re.fullmatch(r"\w[\w-]{0,63}", label) or label == "problem":
        raise ValueError(
            f"A method cannot be called {label!r}. Use up to 64 letters, digits, _ and -, but not "
            "'problem'."
        )
    place = f"methods.{label}"
    kind, name, arguments = _one_of(place, table, "solver", "agent")
    if kind == "agent" and isinstance(name, list):
        check_keys(place, arguments, ["agent"])
        players = [each if isinstance(each, dict) else {"make": each} for each in name]
        return {kind: completed_value(f"{place}.agent", players)}
    function = resolve(name)
    if kind == "solver" and isinstance(function, type):
        raise ValueError(f"{name!r} is not a solver. If it is an agent, write agent = {name!r}.")
    return {kind: name} | completed(place, parameters(function), arguments)


def _stage(stage: str, table: dict[str, Any]) -> dict[str, Any]:
    if stage == "evaluate":
        return completed(stage, parameters(evaluate, "policy"), table)
    if stage == "rollout":
        return completed(stage, parameters(rollout, "policy", "record"), table)
    known = parameters(learn, "agent", "runs", "memory") | {"regret": False}
    options = completed(stage, known, table)
    if ("steps" in options) == ("episodes" in options):
        raise ValueError("learn needs either steps or episodes.")
    return options


def _check_whole(config: Config) -> None:
    methods = config["methods"]
    if not methods:
        raise ValueError(
            "The config needs a method, such as [methods.exact] with solver = 'solve'."
        )
    if len({label.casefold() for label in methods}) < len(methods):
        raise ValueError("Two methods differ only in letter case, so their files would collide.")
    agents = any("agent" in each for each in methods.values())
    if agents and not config.keys() & set(_STAGES):
        raise ValueError("An agent needs [learn], [rollout] or [evaluate] to be run.")
    if not agents and "learn" in config:
        raise ValueError("[learn] is for agents. A solver's budget goes in its own table.")
    runs = len(config["seeds"]) * sum(
        math.prod(map(len, axes_of(config, label).values())) for label in methods
    )
    if runs > MOST_RUNS:
        raise ValueError(f"The config asks for {runs:,} runs, past the limit of {MOST_RUNS:,}.")


def arguments_of(owner: str, table: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """One table of the config, at a point of the sweep."""
    pairs = ((*name.partition("."), value) for name, value in settings.items())
    return table | {name: value for prefix, _, name, value in pairs if prefix == owner}


def axes_of(config: Config, label: str) -> dict[str, list[Any]]:
    """The sweeps that bear on one method."""
    sweep = config["sweep"].items()
    return {name: each for name, each in sweep if name.partition(".")[0] in ("problem", label)}

"""The types and functions that a saved file may name. Nothing else is ever looked up."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...core._pytrees import STORED_NAMES

_PACKAGE = __name__.partition(".")[0]
# The packages that a file may cause to be imported. None needs an extra.
_SAVED_PACKAGES = {"core", "models", "problems", "mdps", "networks", "filters", "bandits", "pomdps"}
_SAVED_PACKAGES |= {"planning", "policy_search", "validation", "rl", "games", "imitation"}
_ACTIVATIONS = "celu elu gelu identity leaky_relu mish relu relu6 selu sigmoid silu softplus"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(jax.nn, name) for name in _ACTIVATIONS.split()
} | {"tanh": jnp.tanh, "sin": jnp.sin}

Fields = dict[str, Any]
_METRIC_FIELDS = "problem", "step_metric", "final_metric", "gamma", "horizon"
_RENAMED = [
    ("filters._ByAction", "rule", "filters.ByAction"),
    ("games._Ascent", "Q policy steps", "games.Ascent"),
    ("games._Counts", "Q U counts", "games.Counts"),
    ("games._Regrets", "played regrets", "games.Regrets"),
    ("games._Seated", "seats", "games.Seated"),
    ("games._Stages", "Q U counts gamma policy", "games.Stages"),
    ("planning._Clock", "horizon left", "planning.Clock"),
    ("problems._Distance", "beacon", "problems.Distance"),
    ("problems._Drive", "", "problems.Drive"),
    ("rl.Memory", "Q U ends fresh model own starts", "rl.AverageMemory"),
    ("rl.Memory", "Q clock gamma own updates visits", "rl.TemporalMemory"),
    ("rl.Memory", "Q gamma horizon left model", "rl.AdaptiveMemory"),
    ("rl.Memory", "buffer clock fixed gamma moments parameters target", "rl.GradientMemory"),
    ("rl._FiniteAugmented", "first problem size update", "rl.FiniteAugmented"),
    ("rl._FiniteShaped", "potential problem", "rl.FiniteShaped"),
    ("rl._FirstVisits", "latest places stretches", "rl.FirstVisits"),
    ("rl._HiddenAugmented", "first problem size update", "rl.HiddenAugmented"),
    ("rl._HiddenShaped", "potential problem", "rl.HiddenShaped"),
    ("rl._OfSteps", "function per", "rl.OfSteps"),
    ("rl._Predecessors", "after before", "rl.Predecessors"),
    ("rl._Priorities", "largest sums", "rl.Priorities"),
    ("rl._Rewards", "counts values", "rl.Rewards"),
    ("rl._Stretch", "action discount reward state", "rl.Stretch"),
    ("rl._Waiting", "actions fresh rewards size states traces", "rl.Waiting"),
    ("validation._Entries", "table", "validation.MetricTable"),
    (
        "validation._Finite",
        "final_metric gamma horizon problem step_metric",
        "validation.FiniteMeasured",
    ),
    (
        "validation._Observed",
        "final_metric gamma horizon problem step_metric",
        "validation.HiddenMeasured",
    ),
]
# Stored names and fields are the format. This leads from each form that is no longer written to the
# present name, and to a function that rearranges the JSON of the fields.
FORMER: dict[tuple[str, frozenset[str]], tuple[str, Callable[[Fields], Fields]]] = {
    (f"admjax.{old}", frozenset(fields.split())): (f"admjax.{new}", dict)
    for old, fields, new in _RENAMED
} | {
    (f"admjax.validation.{old}", frozenset([*_METRIC_FIELDS, "trace"])): (
        f"admjax.validation.{new}Measured",
        lambda fields: {each: fields[each] for each in _METRIC_FIELDS},
    )
    for old, new in (("Measured", ""), ("_Finite", "Finite"), ("_Observed", "Hidden"))
}


def field_names(kind: type) -> tuple[str, ...] | None:
    """The fields of a dataclass or a named tuple; `None` for any other type."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def type_name(kind: type) -> str:
    """Such as `admjax.models.DiscreteMDP`. It leaves out private modules, which may move."""
    if kind in STORED_NAMES:
        return STORED_NAMES[kind]
    parts = kind.__module__.split(".")
    return ".".join([*parts[: 2 if parts[0] == _PACKAGE else 1], kind.__name__])


def is_ours(name: str) -> bool:
    """Whether this or a later release finds a stored name by itself. Adapters need `like`."""
    return name.startswith(f"{_PACKAGE}.") and not name.startswith(f"{_PACKAGE}.interop.")


def known_type(name: str, fields: Fields) -> tuple[type, Fields] | None:
    """The type, ours or one of optax's states, that was stored so, and its present fields."""
    present, upgrade = FORMER.get((name, frozenset(fields)), (name, dict))
    fields = upgrade(fields)
    for kind in _record_types(present.rpartition(".")[0]):
        if type_name(kind) == present and set(field_names(kind) or ()) == set(fields):
            return kind, fields
    return None


@functools.cache
def _record_types(package: str) -> tuple[type, ...]:
    if package == "optax":
        modules = [importlib.import_module("optax")]
    elif is_ours(package) and package.partition(".")[2] in _SAVED_PACKAGES:
        inside = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        modules = [importlib.import_module(found.name) for found in inside]
    else:
        return ()
    members = (member for module in modules for member in vars(module).values())
    return tuple(m for m in members if isinstance(m, type) and field_names(m) is not None)

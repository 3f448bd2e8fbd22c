"""From the forms in which earlier releases stored a type to its present one."""

from collections.abc import Callable
from typing import Any, NamedTuple

# The JSON of each field, by name.
Fields = dict[str, Any]


class Migration(NamedTuple):
    """The name that came next, and a function that gives the fields that came next."""

    name: str
    convert: Callable[[Fields], Fields] = dict


def _replacing(old: str, **new: Any) -> Callable[[Fields], Fields]:
    return lambda fields: {name: node for name, node in fields.items() if name != old} | new


# The old and the present names of types whose fields stayed the same.
RENAMED = {
    "filters._ByAction": "filters.ByAction",
    "planning._Clock": "planning.Clock",
    "validation._Entries": "validation.MetricTable",
    "validation._Finite": "validation.FiniteMeasured",
    "validation._Observed": "validation.HiddenMeasured",
} | {
    f"{package}._{name}": f"{package}.{name}"
    for package, names in {
        "games": "Ascent Counts Regrets Seated Stages",
        "problems": "Distance Drive",
        "rl": "FiniteAugmented FiniteShaped FirstVisits HiddenAugmented HiddenShaped OfSteps "
        "Predecessors Priorities Rewards Stretch Waiting",
    }.items()
    for name in names.split()
}

# Each key is a name and its fields in sorted order. One migration may lead to another.
FORMER = {
    "rl.Memory Q U ends fresh model own starts": Migration("rl.AverageMemory"),
    "rl.Memory Q clock gamma own updates visits": Migration("rl.TemporalMemory"),
    "rl.Memory Q gamma horizon left model": Migration("rl.AdaptiveMemory"),
    "rl.Memory buffer clock fixed gamma moments parameters target": Migration("rl.GradientMemory"),
    "policy_search.GradientEstimate _mishap _score gradient standard_error value": Migration(
        "policy_search.GradientEstimate", _replacing("_mishap", _status=None)
    ),
    "policy_search.Training converged critic failed history iterations policy": Migration(
        "policy_search.Training", lambda fields: fields | {"evaluations": None, "_memory": None}
    ),
} | {
    f"{name} final_metric gamma horizon problem step_metric trace": Migration(
        name, _replacing("trace")
    )
    for name in ("validation.Measured", "validation.FiniteMeasured", "validation.HiddenMeasured")
}
# The fields that the tabular models shared before they had a final reward.
_TABULAR = {"_mask", "actions", "gamma", "grid", "rewards", "start", "states", "terminal"}


def with_added_fields(fields: Fields) -> Fields:
    """With the fields that a base class has gained, which a user's own subclass inherits too."""
    return {"_final": None} | fields if fields.keys() >= _TABULAR else fields


def migrated(stored: str, fields: Fields) -> tuple[str, Fields]:
    """The present name and fields of one of our types."""
    name = stored.removeprefix("admjax.")
    name = RENAMED.get(name, name)
    while migration := FORMER.get(" ".join([name, *sorted(fields)])):
        name, fields = migration.name, migration.convert(fields)
    return f"admjax.{name}", with_added_fields(fields)

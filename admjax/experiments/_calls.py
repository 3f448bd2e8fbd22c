"""The functions and classes that a config may name, and calling them. Nothing else is reached."""

import functools
import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable, Mapping
from typing import Any

from .._front import evaluate, solve
from .._spelling import nearest, suggestion
from ..core import RandomPolicy
from ..mdps import Options

_PACKAGES = "bandits filters games mdps networks planning policy_search pomdps rl"
# It would wait for a person.
_LEFT_OUT = {"rl.Human"}
_MODEL_NAMES = {"problem", "model", "mdp", "pomdp", "game", "team", "bandit", "network"}
_SUPPLIED = {*_MODEL_NAMES, "key", "space", "progress", "mesh"}
# Among `**options`, whose defaults no signature shows.
_FLAGS = {"average", "record", "throw", "trace"}

Arguments = Mapping[str, Any]


@functools.cache
def _names() -> list[str]:
    packages = {name: importlib.import_module(f"admjax.{name}") for name in _PACKAGES.split()}
    public = (f"{name}.{each}" for name, package in packages.items() for each in package.__all__)
    return ["solve", "RandomPolicy", *(name for name in public if name not in _LEFT_OUT)]


def resolve(name: Any) -> Callable[..., Any]:
    """What a name such as `rl.QLearning` stands for."""
    if not isinstance(name, str):
        raise ValueError(f"A name is text, such as 'solve' or 'rl.QLearning', not {name!r}.")
    if name not in _names():
        example = "Names look like 'solve' or 'rl.QLearning'."
        hint = suggestion(name, _names()) if nearest(name, _names()) else example
        raise ValueError(f"There is no {name!r} to use. {hint}")
    return pkgutil.resolve_name(f"admjax:{name}")


def parameters(function: Callable[..., Any], *supplied: str) -> dict[str, Any]:
    """Each argument that a config may give, with its default or `inspect.Parameter.empty`."""
    found: dict[str, Any] = {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is not each.VAR_KEYWORD:
            found[name] = each.default
        elif (bare := inspect.unwrap(function)) in (solve, evaluate):
            # What some kind of model takes. Each solver refuses those that it has no use for.
            found |= dict.fromkeys(["horizon", "average", *Options.__annotations__])
            found |= {"evidence": None} if bare is solve else {}
        else:
            for options in typing.get_args(each.annotation):
                found |= dict.fromkeys(options.__annotations__)
    return {name: default for name, default in found.items() if name not in {*_SUPPLIED, *supplied}}


def takes_key(function: Callable[..., Any]) -> bool:
    """Whether it draws random numbers."""
    return "key" in inspect.signature(function).parameters


def check_keys(place: str, given: Arguments, known: Mapping[str, Any] | list[str]) -> None:
    """Refuse a key that is not known, and name the nearest that is."""
    for name in given:
        if name not in known:
            hint = suggestion(name, known) if known else "It takes none."
            raise ValueError(f"{place} has no key {name!r}. {hint}")


def completed(place: str, known: Mapping[str, Any], given: Arguments) -> dict[str, Any]:
    """The arguments, checked by name, with every default that TOML can hold."""
    check_keys(place, given, known)
    for name, default in known.items():
        if default is inspect.Parameter.empty and name not in given:
            raise ValueError(f"{place} needs {name}.")
        # Python would take "false" for true, and true for 1.
        kind = type(given.get(name))
        if (type(default) is bool or name in _FLAGS) and kind in (str, int, float):
            raise ValueError(f"{place}.{name} must be true or false, not {given[name]!r}.")
        if type(default) in (int, float) and kind is bool:
            raise ValueError(f"{place}.{name} must be a number, not true or false.")
    defaults = {name: d for name, d in known.items() if type(d) in (bool, int, float, str)}
    return defaults | {name: completed_value(f"{place}.{name}", v) for name, v in given.items()}


def completed_value(place: str, value: Any) -> Any:
    """A value with the arguments of each `{make = ...}` in it completed."""
    match value:
        case {"make": name, **rest}:
            return {"make": name} | completed(place, parameters(resolve(name)), rest)
        case {"use": name, **rest}:
            check_keys(place, rest, ["use"])
            resolve(name)
        case list():
            return [completed_value(place, item) for item in value]
    return value


def call(name: str, arguments: Arguments, problem: Any, key: Any) -> Any:
    """Call by name. The problem, its space and the key go to whatever takes them."""
    function = resolve(name)
    taken = inspect.signature(function).parameters
    supplied = dict.fromkeys(taken.keys() & _MODEL_NAMES, problem)
    supplied |= {"key": key} if "key" in taken else {}
    # A random policy finds its own player's actions. Features and grids are over what is seen.
    if "space" in taken and function is not RandomPolicy:
        acts = name == "policy_search.GaussianNetwork"
        supplied["space"] = problem.action_space if acts else problem.observation_space
    return function(**supplied, **{n: built(value, problem, key) for n, value in arguments.items()})


def built(value: Any, problem: Any, key: Any) -> Any:
    """A value with each `{make = ...}` called, and each `{use = ...}` looked up."""
    match value:
        case {"make": name, **rest}:
            return call(name, rest, problem, key)
        case {"use": name}:
            return resolve(name)
        case list():
            return [built(item, problem, key) for item in value]
    return value


def needs_key(value: Any) -> bool:
    """Whether building a value takes the key."""
    match value:
        case {"make": name} if takes_key(resolve(name)):
            return True
        case dict():
            return any(map(needs_key, value.values()))
    return isinstance(value, list) and any(map(needs_key, value))

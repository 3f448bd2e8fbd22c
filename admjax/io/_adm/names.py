"""The types and functions that a saved file may name. Nothing else is ever looked up.

The types are our public ones, those marked with `stored_as`, and optax's states.
"""

import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ...core._pytrees import STORED_NAMES

_ROOT = Path(__file__).parents[2]
# The packages that have public types. None needs an extra.
_PACKAGES = {"core", "models", "problems", "mdps", "networks", "filters", "bandits", "pomdps"}
_PACKAGES |= {"planning", "policy_search", "validation", "rl", "games", "imitation"}
_MARK = re.compile(r'^@stored_as\("(.+)"\)', re.MULTILINE)
_ACTIVATIONS = "celu elu gelu identity leaky_relu mish relu relu6 selu sigmoid silu softplus"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(jax.nn, name) for name in _ACTIVATIONS.split()
} | {"tanh": jnp.tanh, "sin": jnp.sin}


def field_names(kind: type) -> tuple[str, ...] | None:
    """The fields of a dataclass or a named tuple; `None` for any other type."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def type_name(kind: type) -> str:
    """Such as `admjax.models.DiscreteMDP`. It leaves out private modules, which may move."""
    parts = kind.__module__.split(".")
    home = parts[: 2 if parts[0] == "admjax" else 1]
    return STORED_NAMES.get(kind) or ".".join([*home, kind.__name__])


def is_ours(name: str) -> bool:
    """Whether a stored name is of a type of this or another release."""
    return name.startswith("admjax.")


def is_internal(kind: type) -> bool:
    """Whether a type is ours, but has no name by which a later release is bound to know it."""
    name = type_name(kind)
    return is_ours(name) and kind not in STORED_NAMES and _public_type(name) is not kind


def find_type(name: str) -> type | None:
    """The type that is stored under this name. Only its own module is imported."""
    if name.rpartition(".")[0] == "optax":
        return _optax_types().get(name)
    return (_public_type(name) or _marked_type(name)) if is_ours(name) else None


@functools.cache
def _optax_types() -> dict[str, type]:
    """The records that optax defines. Many states, such as those of `contrib`, it does not list."""
    public = importlib.import_module("optax")
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("optax.")]
    members = (member for module in (*modules, public) for member in vars(module).values())
    records = (m for m in members if inspect.isclass(m) and field_names(m) is not None)
    return {type_name(kind): kind for kind in records}


def _public_type(name: str) -> type | None:
    package, _, member = name.removeprefix("admjax.").partition(".")
    if package not in _PACKAGES:
        return None
    module = importlib.import_module(f"admjax.{package}")
    kind = getattr(module, member) if member in module.__all__ else None
    return kind if isinstance(kind, type) else None


def _marked_type(name: str) -> type | None:
    if name not in STORED_NAMES.values() and (module := marked_modules().get(name)):
        importlib.import_module(module)
    return next((kind for kind, stored in STORED_NAMES.copy().items() if stored == name), None)


@functools.cache
def marked_modules() -> dict[str, str]:
    """The module of each mark. Reading the source takes far less time than importing it."""
    return {
        f"admjax.{name}": ".".join(["admjax", *path.relative_to(_ROOT).with_suffix("").parts])
        for path in _ROOT.rglob("*.py")
        for name in _MARK.findall(path.read_text("utf-8"))
    }

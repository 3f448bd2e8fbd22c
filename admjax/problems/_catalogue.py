"""The problems by name, for configs, the command line and Gymnasium."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax

from ..core._errors import as_count

_PACKAGE = importlib.import_module("admjax.problems")
NAMES: list[str] = sorted(_PACKAGE.__all__)


def constructor_of(name: str) -> Callable[..., Any]:
    """The constructor of one of `NAMES`."""
    return getattr(_PACKAGE, name)


def with_key(constructor: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with `seed` (0 by default) as a `key`, which plain text cannot hold."""
    if "key" in arguments or "key" not in inspect.signature(constructor).parameters:
        return arguments
    rest = dict(arguments)
    key = jax.random.key(as_count("seed", rest.pop("seed", 0), least=0))
    return rest | {"key": key}

"""Configs and Gymnasium's specs hold plain numbers, so they give a seed in place of a key."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from ..core._errors import as_count


def with_key(constructor: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with `seed` (0 by default) as a `key` if the constructor needs one."""
    if "key" in arguments or "key" not in inspect.signature(constructor).parameters:
        return arguments
    rest = dict(arguments)
    key = jax.random.key(as_count("seed", rest.pop("seed", 0), least=0))
    return rest | {"key": key}

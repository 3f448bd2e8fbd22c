"""The public names of a package, which load on first use. Importing this does not import JAX."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import lazy_loader

# One wrapper for each function, however many packages export it.
_entry_points: dict[Any, Any] = {}


def attach(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], Any], list[str]]:
    """`__getattr__`, `__dir__` and `__all__` from the stub. Functions become entry points."""
    load, listing, names = lazy_loader.attach_stub(package, file)

    @functools.cache
    def public(name: str) -> Any:
        from_stub = load(name)
        if not inspect.isfunction(from_stub):
            return from_stub
        from .xla.boundary import entry_point

        vars(sys.modules[package]).pop(name, None)  # The loader may have left the bare one there.
        wrapper = entry_point(from_stub)
        wrapper.__module__, wrapper.__qualname__ = package, name  # where pickle looks for it
        wrapper = _entry_points.setdefault(from_stub, wrapper)
        return _entry_points.setdefault(wrapper, wrapper)

    return public, listing, names

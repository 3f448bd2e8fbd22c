"""The names under which private types are saved, which stay when a class is renamed or moved."""

from collections.abc import Callable
from typing import TypeVar

_Kind = TypeVar("_Kind", bound=type)

STORED_NAMES: dict[type, str] = {}


def stored_as(name: str) -> Callable[[_Kind], _Kind]:
    """Register a private type that a saved file may hold. Its name and fields are the format."""

    def register(kind: _Kind) -> _Kind:
        STORED_NAMES[kind] = f"admjax.{name}"
        return kind

    return register

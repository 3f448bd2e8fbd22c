"""What Gymnasium calls to make an environment from a registered id."""

import inspect
from typing import Any

from ..problems._catalogue import constructor_of, with_key
from ._exports import to_gymnasium
from ._gymnasium import Environment


def from_catalogue(catalogue_name: str, **arguments: Any) -> Any:
    """The arguments are those of the problem's constructor and of `to_gymnasium`."""
    constructor = constructor_of(catalogue_name)
    options = {
        option: arguments.pop(option)
        for option in arguments.keys() & inspect.signature(to_gymnasium).parameters
    }
    return to_gymnasium(constructor(**with_key(constructor, arguments)), **options)


# `gymnasium.make` reads the render modes from here.
from_catalogue.metadata = Environment.metadata  # pyright: ignore[reportFunctionMemberAccess]

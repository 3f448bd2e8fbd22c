"""From a catalogue name or a file, and settings, to a model."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core._errors import suggestion
from ..problems._catalogue import NAMES, constructor_of, with_key


def model_parameters(model: str) -> dict[str, Any]:
    """Each setting that `build` takes, with its default or `inspect.Parameter.empty`."""
    taken = inspect.signature(_constructor(model)).parameters
    defaults = {name: each.default for name, each in taken.items() if name not in ("key", "like")}
    return defaults | ({"seed": 0} if "key" in taken else {})


def build(model: str, settings: dict[str, Any]) -> Any:
    """The model that `model` names, with these arguments for its constructor or for `load`."""
    constructor, known = _constructor(model), model_parameters(model)
    for name in settings:
        if name not in known:
            hint = suggestion(name, known) if known else "It takes none."
            raise ValueError(f"{model} has no parameter {name!r}. {hint}")
    required = (name for name, default in known.items() if default is inspect.Parameter.empty)
    if missing := [f"--set {name}=VALUE" for name in required if name not in settings]:
        raise ValueError(f"{model} needs {' '.join(missing)}.")

    arguments = with_key(constructor, settings)
    try:
        return constructor(**arguments)
    except (TypeError, AttributeError, LookupError) as error:
        # A value of the wrong type fails somewhere inside, with no word of which it was.
        given = ", ".join(f"{name} = {value!r}" for name, value in settings.items())
        raise ValueError(f"{model} cannot be built with {given or 'defaults'}: {error}") from None


def _constructor(model: str) -> Callable[..., Any]:
    if Path(model).stem != model:  # no catalogue name has a suffix or a folder
        from ..io import load  # The readers would slow the start of every command.

        return functools.partial(load, model)
    if model not in NAMES:
        raise ValueError(f"There is no model {model!r}. {suggestion(model, NAMES)}")
    return constructor_of(model)

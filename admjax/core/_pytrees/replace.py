"""Copying a model with some of its arguments changed."""

import inspect
from typing import Any, TypeVar

from ..._spelling import suggestion

_Model = TypeVar("_Model")


def replace(model: _Model, /, **changes: Any) -> _Model:
    """A copy of `model`, built and validated by its constructor with these arguments changed.

    It works on any problem or agent that keeps each constructor argument under the same name.

    Example:
        >>> import admjax as adm
        >>> adm.replace(adm.problems.hex_world(), horizon=5).horizon
        5
    """
    kind = type(model)
    if hasattr(model, "_arguments"):
        arguments = model._arguments(changes)  # pyright: ignore[reportAttributeAccessIssue]
        names = list(arguments)
    else:
        names = list(inspect.signature(kind).parameters)
        arguments = {name: getattr(model, name) for name in names if hasattr(model, name)}
    for name in changes.keys() - names:
        hint = suggestion(name, names)
        if isinstance(getattr(kind, name, None), int | float):
            hint = "It belongs to the class. Annotate it to make it a field."
        raise ValueError(f"{kind.__name__} has no argument {name!r}. {hint}")
    for name in set(names) - arguments.keys() - changes.keys():
        raise ValueError(f"{kind.__name__} does not keep its argument {name!r}, so pass it too.")
    return kind(**arguments | changes)

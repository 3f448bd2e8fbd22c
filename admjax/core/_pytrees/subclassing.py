"""Base-class members that stay out of the way of a subclass's own fields.

A dataclass takes whatever its base holds under a field's name as that field's default, and a
property blocks the assignment. These members cannot be read from the class, so neither happens.
"""

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class default(Generic[_Value]):
    """A property that a subclass may replace with a field, a class attribute or a property."""

    # Type checkers would have a subclass replace it with another `default` and nothing else.
    if TYPE_CHECKING:

        def __new__(cls, compute: Callable[[Any], _Value]) -> Any: ...

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            raise AttributeError("This default belongs to instances.")
        return self.compute(instance)


def hook(function: _Function) -> _Function:
    """A method whose name, such as `initial`, a subclass may want for a field."""
    member = default(lambda instance: types.MethodType(function, instance))
    member.__doc__ = function.__doc__
    return cast(_Function, member)


def method(instance: object, name: str) -> Callable[..., Any]:
    """The method of this name, even if a field hides it."""
    return _definition(type(instance), name).__get__(instance, type(instance))


def overrides(instance: object, base: type, *methods: str) -> bool:
    """Whether the class of `instance` replaces any of these methods of `base`."""
    return any(_definition(type(instance), name) is not _definition(base, name) for name in methods)


def _definition(kind: type, name: str) -> Any:
    members = (vars(parent).get(name) for parent in kind.__mro__)
    return next(m for m in members if hasattr(m, "__get__") and not isinstance(m, property))

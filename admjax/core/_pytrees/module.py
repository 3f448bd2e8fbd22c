"""The base of the classes that users construct and subclass."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx

from .._errors.arguments import suggestion
from .subclassing import lenient_hash
from .summaries import summary


class Module(eqx.Module):
    """An Equinox module that shows its numbers, and says how to call it and its methods."""

    # The methods that a subclass may replace, and the arguments that the library gives each.
    _signatures: ClassVar[dict[str, str]] = {}

    __repr__ = summary
    __hash__ = lenient_hash

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name, arguments in cls._signatures.items():
            if inspect.isfunction(function := vars(cls).get(name)):
                try:
                    inspect.signature(function).bind(cls, *arguments.split(", "))
                except TypeError:
                    raise TypeError(
                        f"{cls.__name__}.{name} must take (self, {arguments}), "
                        f"not {_outline(function)}."
                    ) from None

    # Type checkers would take this for the constructor's signature.
    if not TYPE_CHECKING:

        def __new__(cls, /, *positional: Any, **keywords: Any) -> Any:
            _check_call(cls, positional, keywords)
            return super().__new__(cls)


def _check_call(kind: type, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    try:
        _signature(kind.__init__).bind_partial(kind, *positional, **keywords)
    except TypeError as error:
        known = list(_signature(kind.__init__).parameters)[1:]
        for name in (name for name in keywords if name not in known):
            hint = suggestion(name, known)
            raise TypeError(f"{kind.__name__} has no argument {name!r}. {hint}") from None
        form = f"{kind.__name__}{_outline(kind.__init__, skip=1)}"
        raise TypeError(f"{str(error).capitalize()} for {form}.") from None


_signature = functools.lru_cache(256)(inspect.signature)


def _outline(function: Callable[..., Any], skip: int = 0) -> str:
    """A function's parameters, without their types and defaults."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([inspect.Parameter(p.name, p.kind) for p in parameters]))

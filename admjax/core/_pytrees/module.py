"""The base of the classes that users construct and subclass."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from ..._numerics.arrays import is_traced
from ..._numerics.xla.boundary import entry_point
from ..._spelling import suggestion
from .summaries import summary

# Type checkers would no longer see the constructors that Equinox writes.
if TYPE_CHECKING:
    _Base = eqx.Module
else:

    class _Constructing(type(eqx.Module)):
        __call__ = entry_point(type(eqx.Module).__call__)

    class _Base(eqx.Module, metaclass=_Constructing):
        """Its constructor is an entry point."""


class Module(_Base):
    """An Equinox module that shows its numbers, and says how to call it and its methods."""

    # The methods that a subclass may replace, and the arguments that the library gives each.
    _signatures: ClassVar[dict[str, str]] = {}

    __repr__ = summary

    def __hash__(self) -> int:
        """Of the type, the static fields and the arrays' shapes, so equal modules hash alike."""
        fields = (getattr(self, field.name, None) for field in dataclasses.fields(self))
        return hash((type(self), *map(_hash_of, fields)))

    def __eq__(self, other: object) -> Any:
        # JAX's caches compare their keys while it traces, where the answer would be a tracer.
        with jax.ensure_compile_time_eval():
            return self is other or eqx.tree_equal(self, other)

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

        def __getattribute__(self, name: str, /) -> Any:
            member = object.__getattribute__(self, name)
            if type(member) is types.MethodType and member.__self__ is self and name[:2] != "__":
                return BoundMethod(member.__func__, self)
            return member


class _Plain(eqx.Module):
    def method(self) -> None:
        """Equinox does not export the type that this has on an instance."""


_EquinoxMethod: Any = type(_Plain().method)


class BoundMethod(_EquinoxMethod):
    """A method that equals another only if their modules hold the very same arrays.

    JAX looks up the traces of `jit(model.step)` and `scan(model.body, ...)` by equality. By value,
    a model that is being differentiated would equal a concrete one, and get its constants.
    """

    # Saved files know a type by its package and name, and must not tell this one from its base.
    __module__ = _EquinoxMethod.__module__

    __call__ = entry_point(_EquinoxMethod.__call__)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__func__.__name__)

    def __hash__(self) -> int:
        return hash((self.__func__, *(id(x) for x in jax.tree.leaves(self) if eqx.is_array(x))))

    def __eq__(self, other: object) -> bool:
        def identity(method: object) -> Any:
            leaves, structure = jax.tree.flatten(method)
            return structure, [id(x) if eqx.is_array(x) else (type(x), x) for x in leaves]

        return identity(self) == identity(other)


def _hash_of(value: Any) -> int:
    if isinstance(value, tuple) and any(map(callable, value)):
        return hash(tuple(map(_hash_of, value)))
    # A NumPy scalar equals an array, and a `Partial` equals its copy, but their hashes differ.
    if not isinstance(value, np.generic | jax.tree_util.Partial):
        with contextlib.suppress(TypeError):
            return hash(value)
    arrays = filter(eqx.is_array, jax.tree.leaves(value))
    # A tracer may equal a concrete array, but no cache should take one for the other.
    return hash(tuple(id(x) if is_traced(x) else (x.shape, x.dtype) for x in arrays))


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

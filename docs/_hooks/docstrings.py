"""What Griffe cannot tell from the source alone."""

import inspect
import pkgutil
import re
from types import ModuleType
from typing import Any

import equinox as eqx
import griffe

import admjax

EXPORTS = (getattr(admjax, name) for name in admjax.__all__)
# Where each class is described. `admjax` comes last, since its page wins.
PUBLIC = {
    kind: f"{package.__name__}.{name}"
    for package in (*(each for each in EXPORTS if isinstance(each, ModuleType)), admjax)
    for name in package.__all__
    if isinstance(kind := getattr(package, name), type)
}


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Only under the plural heading is a doctest shown as code."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """`**options` would be listed with the default `{}`."""
        for parameter in func.parameters:
            if parameter.kind is griffe.ParameterKind.var_keyword:
                parameter.default = None

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if not cls.parent or not cls.parent.is_module:
            return
        kind = pkgutil.resolve_name(cls.path)
        # The fields and methods that it inherits are described with the base.
        base = next((PUBLIC[each] for each in kind.__mro__[1:] if each in PUBLIC), None)
        if base and cls.docstring:
            cls.docstring.value += f"\n\nIt extends [`{base.removeprefix('admjax.')}`][{base}]."
        # An Equinox module's constructor is made from its fields when the class is created.
        if "__init__" not in cls.members and issubclass(kind, eqx.Module):
            parameters = map(described, inspect.signature(kind.__init__).parameters.values())
            constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
            cls.set_member("__init__", constructor)


def described(parameter: inspect.Parameter) -> griffe.Parameter:
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return griffe.Parameter(
        parameter.name,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default="..." if default and default.startswith("<") else default,
    )

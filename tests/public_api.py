"""Lists the public names, signatures and command-line flags, one to a line.

After adding to them, run `python tests/public_api.py > tests/public_api.txt`.
"""

import dataclasses
import inspect
import typing
from collections.abc import Mapping

import admjax as adm
from admjax.cli._arguments import Command


def lines():
    yield from _package("adm", adm, {})
    for command in typing.get_args(Command):
        hints = typing.get_type_hints(command, include_extras=True)
        for field in dataclasses.fields(command):
            marks = {str(mark) for mark in typing.get_args(hints[field.name])}
            if "Suppress" not in marks:
                flag = field.name.upper() if "Positional" in marks else f"--{field.name}"
                yield f"admjax {command.__name__.lower()} {flag.replace('_', '-')}"
        yield f"admjax {command.__name__.lower()}"


def _package(path, package, seen):
    members = {name: getattr(package, name) for name in sorted(package.__all__)}
    for name, member in sorted(members.items(), key=lambda item: inspect.ismodule(item[1])):
        full = f"{path}.{name}"
        if inspect.ismodule(member):
            yield from _package(full, member, seen)
        elif seen.setdefault(id(member), full) != full:
            yield f"{full} is {seen[id(member)]}"
        elif typing.is_typeddict(member):
            yield from (f"{full}[{key!r}]" for key in sorted(member.__annotations__))
        else:
            yield full + _signature(member)
            if inspect.isclass(member):
                yield from _attributes(full, member)


def _attributes(path, kind):
    """Those of the class and its private bases. A public base has lines of its own."""
    bases = [base for base in kind.__mro__[1:] if _is_public(base)]
    if bases:
        yield f"{path} extends {bases[0].__name__}"
    inherited = {each for base in bases for each in base.__mro__}
    own = [c for c in kind.__mro__ if c.__module__.startswith("admjax") and c not in inherited]
    names = {name for each in own for name in (*vars(each), *inspect.get_annotations(each))}
    for name in sorted(names - {name for base in bases for name in _names(base)}):
        if not name.startswith("_") or name == "__call__":
            member = getattr(kind, name, None)
            yield f"{path}.{name}{_signature(member) if inspect.isroutine(member) else ''}"


def _names(kind):
    return {*vars(kind), *inspect.get_annotations(kind)}


def _is_public(kind):
    top, _, rest = kind.__module__.partition(".")
    homes = adm, getattr(adm, rest.partition(".")[0], None)
    return top == "admjax" and any(
        kind.__name__ in home.__all__ for home in homes if home and home.__name__ != "admjax.core"
    )


def _signature(function):
    bare = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(bare))


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    """A default, in a form that does not depend on the versions of Python and JAX."""
    if isinstance(value, Mapping):
        return dict(value)
    if value is not inspect.Parameter.empty and hasattr(value, "__name__"):
        return _Text(value.__name__)
    return value


if __name__ == "__main__":
    print(*lines(), sep="\n")

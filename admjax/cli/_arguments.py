"""The commands and their flags. Nothing here imports JAX, so help comes at once."""

import ast
import contextlib
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Annotated, Any

import tyro
from tyro.conf import Positional, UseAppendAction, arg


class UsageError(ValueError):
    """The command line itself is malformed."""


@dataclasses.dataclass(frozen=True)
class List:
    """List the problems in the catalogue."""


@dataclasses.dataclass(frozen=True)
class _ModelCommand:
    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A name from `admjax list`, or a model file."""
    set: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="NAME=VALUE")] = ()
    """Set a parameter of the model, such as gamma=0.9."""
    json: bool = False
    """Print one JSON object in place of text."""

    def settings(self) -> dict[str, Any]:
        """The values of `--set` by name. The last of a name counts."""
        pairs = [setting.partition("=") for setting in self.set]
        for name, equals, value in pairs:
            if not (name.strip() and value.strip()):
                raise UsageError(f"--set takes NAME=VALUE, not {name + equals + value!r}.")
        return {name.strip().replace("-", "_"): _value(text.strip()) for name, _, text in pairs}


@dataclasses.dataclass(frozen=True)
class Check(_ModelCommand):
    """Look for faults in a model. The exit status is 1 if it has errors."""


@dataclasses.dataclass(frozen=True)
class Solve(_ModelCommand):
    """Find a model's optimal values and policy."""

    horizon: Annotated[int | None, arg(metavar="H")] = None
    """Plan for this many steps."""
    average: bool = False
    """Maximise the long-run reward per step."""
    tol: Annotated[float | None, arg(metavar="T")] = None
    """The largest error allowed in any value."""
    max_seconds: Annotated[float | None, arg(metavar="S")] = None
    """Stop after about this long, and print the answer so far."""


Command = List | Check | Solve


def parse(argv: Sequence[str]) -> Command:
    """The command that `argv` asks for. Help is printed, and raises `SystemExit`."""
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            return tyro.cli(
                Command,  # pyright: ignore
                prog="admjax",
                description="Decision making under uncertainty in JAX.",
                args=argv or ["--help"],
                config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
            )
        except SystemExit as stop:
            if not stop.code:
                raise
    raise UsageError(_unboxed(complaint.getvalue()))


def _unboxed(box: str) -> str:
    """The gist of tyro's framed complaint: its first paragraph, and any flag that it suggests."""
    # Where standard output is not UTF-8, the frame is drawn in spaces and hyphens.
    body = re.sub(r"\x1b\[[\d;]*m|[│╭╮╰╯]", "", box).partition("\n")[2].lstrip(" -")
    # A paragraph ends at a rule, a blank line, or the deeply indented help of a flag.
    gist = " ".join(re.split(r"─|-{4}|\n {8}", body)[0].split()).rstrip(".")
    nearest = re.search(r"Perhaps you meant:\s+(\S+)", body)
    if nearest and nearest[1] not in gist.split():
        return f"{gist}. Did you mean {nearest[1]}?"
    return f"{gist}. See admjax --help."


def _value(text: str) -> Any:
    """A Python literal, `true`, `false` or a fraction such as `1/3`. Anything else is text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    above, _, below = text.partition("/")
    with contextlib.suppress(ValueError, ZeroDivisionError):
        return float(above) / float(below)
    return text

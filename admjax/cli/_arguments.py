"""The commands and their flags. Nothing here imports JAX, so help comes at once."""

import ast
import contextlib
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Annotated, Any, get_args

import tyro
from tyro.conf import Positional, Suppress, UseAppendAction, arg

from .._spelling import nearest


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
        pairs = _pairs(self.set, "--set takes NAME=VALUE")
        return {name.replace("-", "_"): _value(text) for name, text in pairs}


@dataclasses.dataclass(frozen=True)
class _EvidenceCommand(_ModelCommand):
    given: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="NAME=LABEL")] = ()
    """Observe a variable of a network."""

    def evidence(self) -> dict[str, str]:
        """The text of `--given` by variable."""
        evidence: dict[str, str] = {}
        for name, text in _pairs(self.given, "--given takes NAME=LABEL"):
            if evidence.setdefault(name, text) != text:
                raise UsageError(f"--given sets {name} to both {evidence[name]} and {text}.")
        return evidence


@dataclasses.dataclass(frozen=True)
class Check(_ModelCommand):
    """Look for faults in a model. The exit status is 1 if it has errors."""


@dataclasses.dataclass(frozen=True)
class Infer(_EvidenceCommand):
    """Find the posterior of some of a network's variables."""

    variables: Annotated[
        Positional[tuple[str, ...]], arg(metavar="[VARIABLE ...]", help_behavior_hint="")
    ] = ()
    """The variables to ask about together. With none, each is shown on its own."""


@dataclasses.dataclass(frozen=True)
class Solve(_EvidenceCommand):
    """Find a model's optimal values and policy, or its best decision."""

    horizon: Annotated[int | None, arg(metavar="H")] = None
    """Plan for this many steps."""
    average: bool = False
    """Maximise the long-run reward per step."""
    tol: Annotated[float | None, arg(metavar="T")] = None
    """The largest error allowed in any value."""
    max_seconds: Annotated[float | None, arg(metavar="S")] = None
    """Stop after about this long, and print the answer so far."""
    plot: Annotated[str | None, arg(metavar="FILE")] = None
    """Draw the solution in a .png, .pdf or .svg file."""
    out: Annotated[str | None, arg(metavar="FILE")] = None
    """Save the solution in an .adm file, or a POMDP's vectors in an .alpha file."""

    def allow(self, *flags: str) -> None:
        """Refuse every option but these, which are all that this kind of model has a use for."""
        common = {"plot", "out", *(field.name for field in dataclasses.fields(_ModelCommand))}
        for field in dataclasses.fields(self):
            if field.name not in {*common, *flags} and getattr(self, field.name) != field.default:
                flag = field.name.replace("_", "-")
                raise ValueError(f"--{flag} does not apply to {self.model}.")


@dataclasses.dataclass(frozen=True)
class Play(_ModelCommand):
    """Play one episode yourself. Ctrl-D or Ctrl-C stops it."""

    json: Suppress[bool] = False
    steps: Annotated[int | None, arg(metavar="N")] = None
    """Stop after this many steps."""
    seed: Annotated[int | None, arg(metavar="K")] = None
    """Meet the same chances again. By default they are new each time."""


@dataclasses.dataclass(frozen=True)
class Run:
    """Run the experiment in a TOML file, or finish one that was cut short."""

    config: Annotated[Positional[str], arg(metavar="CONFIG")]
    """The file."""
    out: Annotated[str, arg(metavar="DIR")]
    """The folder for the results."""
    distributed: bool = False
    """Join the other processes of a cluster that JAX can detect, such as Slurm's."""
    coordinator: Annotated[str | None, arg(metavar="HOST:PORT")] = None
    """Join other processes without detection: where process 0 listens."""
    processes: int | None = None
    """How many processes there are."""
    process_id: int | None = None
    """Which one this is, from 0."""


Command = List | Check | Solve | Infer | Play | Run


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
    meant = " or ".join(_meant(argv))
    hint = f"Did you mean {meant}?" if meant else "See admjax --help."
    raise UsageError(f"{_unboxed(complaint.getvalue())}. {hint}")


def _unboxed(box: str) -> str:
    """The gist of tyro's framed complaint, which is its first paragraph."""
    # Where standard output is not UTF-8, the frame is drawn in spaces and hyphens.
    body = re.sub(r"\x1b\[[\d;]*m|[│╭╮╰╯]", "", box).partition("\n")[2].lstrip(" -")
    # A paragraph ends at a rule, a blank line, or the deeply indented help of a flag.
    return " ".join(re.split(r"─|-{4}|\n {8}", body)[0].split()).rstrip(".")


def _meant(argv: Sequence[str]) -> list[str]:
    """What an unknown command, or else an unknown flag of this command, may stand for."""
    commands = {kind.__name__.lower(): kind for kind in get_args(Command)}
    if argv[0] not in commands:
        return nearest(argv[0], commands)
    no_flag = get_args(Positional[str])[1], get_args(Suppress[str])[1]
    fields = dataclasses.fields(commands[argv[0]])
    flags = [each.name for each in fields if not any(m in get_args(each.type) for m in no_flag)]
    for typed in (word.partition("=")[0] for word in argv if word.startswith("-")):
        name = typed.removeprefix("--").replace("-", "_")
        if name not in flags and (near := nearest(name, [*flags, "help"])):
            return [f"--{flag.replace('_', '-')}" for flag in near]
    return []


def _pairs(arguments: Sequence[str], usage: str) -> list[tuple[str, str]]:
    """Each argument's two sides of its first equals sign."""
    pairs = [argument.partition("=") for argument in arguments]
    for name, equals, value in pairs:
        if not (name.strip() and value.strip()):
            raise UsageError(f"{usage}, not {name + equals + value!r}.")
    return [(name.strip(), value.strip()) for name, _, value in pairs]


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

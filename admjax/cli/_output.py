"""Results as text for whatever standard output is, or as strict JSON."""

import dataclasses
import json
import math
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..core import TimedPolicy
from ..models._labels import FLOOR, TERMINAL, WALL
from ._terminal import printable

# Lines in a pipe are never wrapped, so that each holds a whole row for `grep`.
_PIPE_WIDTH = 10_000
_ASCII = str.maketrans(
    dict(zip("←↑→↓↖↗↘↙", ["<", "^", ">", "v", "NW", "NE", "SE", "SW"], strict=True))
    | {TERMINAL: "*", FLOOR: ".", WALL: "#"}
)


class Page:
    """Renders to a string that fits the width, colours and encoding of standard output."""

    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else _PIPE_WIDTH
        self.console = Console(width=width, markup=False, emoji=False, highlight=False)

    def text(self, value: object, style: str = "") -> Text:
        """A value as literal text: no markup or terminal escape in it takes effect."""
        return Text(printable(value, self.console.encoding), style)

    def picture(self, drawn: str) -> str:
        """A drawing, with its symbols in ASCII if standard output needs that."""
        return drawn.translate(_ASCII) if self.console.options.ascii_only else drawn

    def table(
        self,
        headings: Iterable[object],
        rows: Iterable[Iterable[Any]],
        numeric: Container[int] = (),
    ) -> Table:
        """Columns with no rules. Those whose indices are `numeric` align on the right."""
        table = Table(box=None, pad_edge=False)
        for index, heading in enumerate(headings):
            justify = "right" if index in numeric else "left"
            table.add_column(self.text(heading), justify=justify, overflow="fold")
        for row in rows:
            table.add_row(*(cell if isinstance(cell, Text) else self.text(cell) for cell in row))
        return table

    def summary(self, rows: Mapping[str, object], converged: object = None) -> Table:
        """A row for each name and value, and a last one on convergence if that is given."""
        table = Table.grid(padding=(0, 2))
        for name, value in rows.items():
            table.add_row(name, self.text(value))
        if converged is not None:
            unfinished = Text("NO: this is only the answer so far", "bold red")
            table.add_row("converged", "yes" if converged else unfinished)
        return table

    def render(self, *blocks: RenderableType) -> str:
        """The blocks, one under another."""
        with self.console.capture() as captured:
            for block in blocks:
                self.console.print(block)
        return "".join(line.rstrip() + "\n" for line in captured.get().rstrip().splitlines())


def counted(number: int, noun: str) -> str:
    """Such as `1 state` or `1,000 states`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def aligned(values: Float[np.ndarray, " n"], digits: int, *, keep: int = 0) -> list[str]:
    """Numbers with the same decimal places, enough to give the largest `digits` digits.

    A number that would be left with fewer than `keep` digits is written with that many.

    Example:
        >>> aligned(np.array([12.345, -0.5, -1e-9]), digits=3)
        ['12.3', '-0.5', '0.0']
        >>> aligned(np.array([-1e6, -0.5, 0]), digits=3, keep=2)
        ['-1000000', '-0.5', '0']
    """
    largest = abs(values[np.isfinite(values)]).max(initial=0)
    magnitude = math.floor(math.log10(largest or 1))
    style = f".{max(digits - 1 - magnitude, 0)}f" if -4 <= magnitude < 12 else f".{digits - 1}e"
    small = 10.0 ** min(magnitude - digits + keep, keep - 1) if keep and "f" in style else 0
    return [format(x, f".{keep}g" if 0 < abs(x) < small else f"z{style}") for x in values.tolist()]


def to_json(fields: Mapping[str, Any]) -> str:
    """One line of ASCII. Numbers that are not finite become `null`, and absent fields go.

    Example:
        >>> to_json({"Q": np.array([1.5, -np.inf]), "states": [(0, 1), "end"], "trace": None})
        '{"Q": [1.5, null], "states": [[0, 1], "end"]}\\n'
    """
    return json.dumps(_plain(fields), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    match value:
        case str() | int():
            return value
        case TimedPolicy():
            return _plain(value.table)
        case float() | np.generic() | np.ndarray() | jax.Array():
            array: Any = np.asarray(value)
            if array.dtype.kind == "f":
                array = np.where(np.isfinite(array), array, None)  # pyright: ignore
            return array.tolist()
        case Mapping():
            return {name: _plain(field) for name, field in value.items() if field is not None}
        case Sequence():
            return [_plain(item) for item in value]
        case _:
            return _plain(vars(value)) if dataclasses.is_dataclass(value) else str(value)

"""Laying out text for whatever standard output is."""

import math
import sys
from collections.abc import Container, Mapping

import numpy as np
from jaxtyping import Float
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ._terminal import printable

# Lines in a pipe are never wrapped, so that each holds a whole row for `grep`.
_PIPE_WIDTH = 10_000


class Page:
    """Renders to a string that fits the width, colours and encoding of standard output."""

    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else _PIPE_WIDTH
        self.console = Console(width=width, markup=False, emoji=False, highlight=False)

    def text(self, value: object, style: str = "") -> Text:
        """A value as literal text: no markup or terminal escape in it takes effect."""
        return Text(printable(value, self.console.encoding), style)

    def table(self, *headings: object, numeric: Container[int] = ()) -> Table:
        """Columns with no rules. Those whose indices are `numeric` align on the right."""
        table = Table(box=None, pad_edge=False)
        for index, heading in enumerate(headings):
            justify = "right" if index in numeric else "left"
            table.add_column(self.text(heading), justify=justify, overflow="fold")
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

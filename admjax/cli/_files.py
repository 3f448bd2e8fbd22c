"""The files that `admjax solve` writes."""

import errno
import os
from pathlib import Path
from typing import Any

from .. import io, plot
from ..core._errors import require_extra
from ..io._atomic import draft_of, require_place
from ..models import DiscretePOMDP
from ._arguments import Solve

_PICTURES = (".png", ".pdf", ".svg")


def check(command: Solve, model: Any) -> None:
    """Refuse now what would fail after a long solve."""
    solutions = (".adm", ".alpha") if isinstance(model, DiscretePOMDP) else (".adm",)
    wanted = ("--plot", command.plot, _PICTURES), ("--out", command.out, solutions)
    for flag, name, suffixes in wanted:
        if name is None:
            continue
        path = Path(name)
        if path.suffix.lower() not in suffixes:
            endings = " or ".join(suffixes)
            raise ValueError(f"{flag} takes a file ending in {endings}, not {name!r}.")
        require_place(path)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "Cannot write in this folder", str(path.parent))
        if path.resolve() == Path(command.model).resolve():
            raise ValueError(f"{flag} would overwrite the model. Choose another name.")
    if command.plot is not None:
        require_extra("matplotlib", "plot")


def write(command: Solve, model: Any, solution: Any) -> None:
    """The solution first, since it is the dearer of the two to make again."""
    if command.out is not None:
        io.save(command.out, solution)
    if command.plot is not None:
        from ..plot._style import LITERAL, detached

        figure: Any = plot.solution(model, solution, ax=detached(layout="compressed")).figure
        unfinished = "" if getattr(solution, "converged", True) else " (not converged)"
        figure.suptitle(Path(command.model).name + unfinished, **LITERAL)
        figure.set_figheight(figure.get_figheight() + 0.35)
        with draft_of(command.plot) as draft:
            figure.savefig(draft, dpi=150, bbox_inches="tight")

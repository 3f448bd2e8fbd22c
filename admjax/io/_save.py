"""One entry for writing every file format."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ._adm.file import write_adm
from ._formats import suffix_of
from ._games.dpomdp import dpomdp_lines
from ._games.nfg import nfg_lines
from ._networks.bif_writer import bif_lines
from ._pomdp.writer import alpha_lines, mdp_lines, pomdp_lines
from ._text.words import write_text

_TEXT_WRITERS: dict[str, Callable[[Any], Iterable[str]]] = {
    ".pomdp": pomdp_lines,
    ".mdp": mdp_lines,
    ".alpha": alpha_lines,
    ".dpomdp": dpomdp_lines,
    ".nfg": nfg_lines,
    ".bif": bif_lines,
}


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a file, whose suffix gives the format. It appears whole or not at all.

    - `.adm` holds a model, a solution, a policy, a learner's memory, or any tuple, list or dict of
      them, exactly. `load` gives it back, in this and in every later release.
    - `.pomdp`, `.mdp`, `.dpomdp`, `.nfg` and `.bif` hold a model for other programs, with every
      digit. What a format has no place for, such as a horizon or a label that it cannot spell,
      goes in comments from which `load` restores it.
    - `.alpha` holds alpha vectors for other programs.

    A text format may have `.gz` after its suffix.

    Raises:
        TypeError: If the format is not for this type.
        ValueError: If the format cannot hold this model, `value` is traced, or no format has the
            suffix.
        OSError: If the file cannot be written. Any older file of that name stays as it was.

    Example:
        >>> import pathlib, tempfile, admjax as adm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "drone.adm")
        ...     adm.save(path, adm.problems.delivery_drone())
        ...     adm.load(path).states
        ('high', 'low')
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first, not a {type(path).__name__}.")
    path = Path(path)
    if (suffix := suffix_of(path, [".adm", *_TEXT_WRITERS], "write")) == ".adm":
        write_adm(path, value)
    else:
        write_text(path, _TEXT_WRITERS[suffix](value))

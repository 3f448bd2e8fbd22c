"""`load` and `save`, which choose a format by the file's name."""

import functools
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from ..core._errors import suggestion
from ..models._records import is_gzipped, read_text
from ._adm.file import read_adm, write_adm
from ._games.dpomdp import dpomdp_lines, read_dpomdp
from ._games.nfg import nfg_lines, read_nfg
from ._networks.bif import bif_lines, read_bif
from ._pomdp.reader import read_pomdp
from ._pomdp.writer import alpha_lines, mdp_lines, pomdp_lines
from ._tables.csv import csv_lines, read_csv
from ._tables.npz import read_npz
from ._text.writing import write_text

# These take the text, and the keywords that the caller gave.
_TEXT_READERS: dict[str, Callable[[str, dict[str, Any]], Any]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".txt": read_csv,
    ".pomdp": read_pomdp,
    ".mdp": read_pomdp,
    ".dpomdp": read_dpomdp,
    ".nfg": read_nfg,
    ".bif": read_bif,
}
_TEXT_WRITERS: dict[str, Callable[[Any], Iterable[str]]] = {
    ".csv": csv_lines,
    ".tsv": functools.partial(csv_lines, delimiter="\t"),
    ".pomdp": pomdp_lines,
    ".mdp": mdp_lines,
    ".alpha": alpha_lines,
    ".dpomdp": dpomdp_lines,
    ".nfg": nfg_lines,
    ".bif": bif_lines,
}
_BINARY = ".adm", ".npz"
_TEXT = ".csv", ".tsv", ".txt", ".pomdp", ".mdp", ".alpha", ".dpomdp", ".nfg", ".bif", ".drn"


def load(
    path: str | os.PathLike[str],
    *,
    gamma: Any = None,
    start: Any = None,
    terminal: Any = None,
    horizon: int | None = None,
    encoding: str = "utf-8-sig",
    like: Any = None,
    target: str | None = None,
    reward: str | None = None,
    minimize: bool | None = None,
) -> Any:
    """Read a file, whose suffix gives the format. Runs on the host.

    - `.adm`: whatever `save` stored.
    - `.csv`, `.tsv`, `.txt`: a row of `state, action, next_state, probability, reward` for each
      outcome, as a spreadsheet saves it. An action with no row is unavailable, and a state with
      no row is terminal. With no probabilities, the rows are a log, as for `models.from_log`.
      The result is a labelled `SparseMDP`.
    - `.npz`: the arguments of `DiscreteMDP` or `SparseMDP`, each under its own name.
    - `.pomdp`, `.mdp`: Cassandra's format. The result is a `DiscretePOMDP` if the file declares
      observations, and else an MDP.
    - `.drn`: a DTMC, an MDP or a POMDP that the Storm model checker exported. The result is a
      `SparseMDP` or a `DiscretePOMDP` whose best value is the chance of reaching `target`, or the
      total `reward` on the way. As in Storm, a policy that may miss the target has an infinite
      total.
    - `.dpomdp`: a `DecPOMDP`.
    - `.nfg`: a `SimpleGame`, in either of Gambit's forms.
    - `.bif`: a `BayesNet` in the Bayesian Interchange Format. It takes only `encoding`.

    A text format may have `.gz` after its suffix. The keywords override what the file says, and
    supply what it lacks.

    Args:
        path: The file.
        gamma: The discount. If the file has none either it is 1: the problem as written.
        start: As for the constructors, but in a CSV an integer is always a label.
        terminal: As for the constructors. A CSV also takes a label or a list of labels, and its
            states with no row stay terminal.
        horizon: The number of steps after which every episode ends.
        encoding: The encoding of a text file.
        like: For an `.adm` file that holds types or functions of your own, an object of the same
            form. It supplies those, and the file supplies every number.
        target: For a `.drn` file, the label of the states to reach, or a formula of labels such
            as `"finished & !agree"`.
        reward: For a `.drn` file, the reward model to add up.
        minimize: For a `.drn` file, whether to seek the least chance or total. Values are then
            minus that, since solvers maximise.

    Raises:
        ValueError: If the file is not a valid model. The message names the file, and the line
            or the array.

    Example:
        >>> import pathlib, tempfile, admjax as adm
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "coin.csv")
        ...     _ = path.write_text("play,toss,play,1/2,1\\nplay,toss,over,1/2,0")
        ...     mdp = adm.load(path, gamma=0.9, start="play")
        >>> mdp.states, mdp.terminal.tolist()
        (('play', 'over'), [False, True])
    """
    path = Path(path)
    given = {"gamma": gamma, "start": start, "terminal": terminal, "horizon": horizon}
    asked = {"target": target, "reward": reward, "minimize": minimize}
    keywords = {name: value for name, value in (given | asked).items() if value is not None}
    try:
        suffix = _suffix_of(path, [".adm", ".npz", *_TEXT_READERS, ".drn"], "read")
        if suffix != ".drn" and (unused := [name for name in asked if name in keywords]):
            raise ValueError(f"{unused[0]} applies only to .drn files.")
        if suffix == ".adm":
            return read_adm(path, like, keywords)
        if like is not None:
            raise ValueError("like applies only to .adm files.")
        if suffix == ".npz":
            return read_npz(path, encoding, keywords)
        if suffix == ".drn":
            from ._drn.reader import read_drn  # It loads SciPy.

            return read_drn(read_text(path, encoding), **keywords)
        return _TEXT_READERS[suffix](read_text(path, encoding), keywords)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a file, whose suffix gives the format. It appears whole or not at all.

    - `.adm` holds a model, a solution, a policy, a learner's memory, or any tuple, list or dict of
      them, exactly. `load` gives it back, in this and in every later release.
    - `.csv` and `.tsv` hold a finite MDP with a row for each outcome, which `load` gives back, or
      a data frame such as `models.to_frame(mdp, solution)`. Labels stay text in a spreadsheet.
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
    if (suffix := _suffix_of(path, [".adm", *_TEXT_WRITERS], "write")) == ".adm":
        write_adm(path, value)
    else:
        write_text(path, _TEXT_WRITERS[suffix](value))


def _suffix_of(path: Path, handled: Collection[str], verb: str) -> str:
    """The suffix that gives the format, in lower case. A text format may have `.gz` after it."""
    suffix = Path(path.stem).suffix if is_gzipped(path) else path.suffix
    if is_gzipped(path) and suffix.lower() not in _TEXT:
        raise ValueError(f"Only a text format may be gzipped: {', '.join(_TEXT)}.")
    if suffix.lower() not in _BINARY + _TEXT:
        raise ValueError(f"No format has the suffix {suffix!r}. {suggestion(suffix, handled)}")
    if suffix.lower() not in handled:
        raise ValueError(f"admjax does not {verb} {suffix} files, only {', '.join(handled)}.")
    return suffix.lower()

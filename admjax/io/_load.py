"""One entry for every file format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..models._records import read_text
from ._adm.file import read_adm
from ._formats import suffix_of
from ._games.dpomdp import read_dpomdp
from ._games.nfg import read_nfg
from ._networks.bif_reader import read_bif
from ._pomdp.reader import read_pomdp
from ._tables.csv import read_csv
from ._tables.npz import read_npz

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


def load(
    path: str | os.PathLike[str],
    *,
    gamma: Any = None,
    start: Any = None,
    terminal: Any = None,
    horizon: int | None = None,
    encoding: str = "utf-8-sig",
    like: Any = None,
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
    keywords = {name: value for name, value in given.items() if value is not None}
    try:
        suffix = suffix_of(path, [".adm", ".npz", *_TEXT_READERS], "read")
        if suffix == ".adm":
            return read_adm(path, like, keywords)
        if like is not None:
            raise ValueError("like applies only to .adm files.")
        if suffix == ".npz":
            return read_npz(path, encoding, keywords)
        return _TEXT_READERS[suffix](read_text(path, encoding), keywords)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

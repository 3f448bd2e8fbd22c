"""Choosing a format by a file's name."""

from collections.abc import Collection
from pathlib import Path

from ..core._errors import suggestion
from ..models._records import is_gzipped

_BINARY = ".adm", ".npz"
_TEXT = ".csv", ".tsv", ".txt", ".pomdp", ".mdp", ".alpha", ".dpomdp", ".nfg", ".bif"


def suffix_of(path: Path, handled: Collection[str], verb: str) -> str:
    """The suffix that gives the format, in lower case. A text format may have `.gz` after it."""
    suffix = Path(path.stem).suffix if is_gzipped(path) else path.suffix
    if is_gzipped(path) and suffix.lower() not in _TEXT:
        raise ValueError(f"Only a text format may be gzipped: {', '.join(_TEXT)}.")
    if suffix.lower() not in _BINARY + _TEXT:
        raise ValueError(f"No format has the suffix {suffix!r}. {suggestion(suffix, handled)}")
    if suffix.lower() not in handled:
        raise ValueError(f"admjax does not {verb} {suffix} files, only {', '.join(handled)}.")
    return suffix.lower()

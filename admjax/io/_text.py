"""What the text formats share."""

import gzip
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..models._labels import offer
from ..models._records import LONGEST_QUOTE, is_gzipped, quoted, require_size, require_unpacked_size
from ._atomic import draft_of

_MOST_DIGITS = 18


def write_text(path: Path, lines: Iterable[str]) -> None:
    """Write the lines, unless `read_text` would refuse them."""
    content = "\n".join([*lines, ""]).encode()
    require_size(len(content), " Save the model as .adm.")
    if is_gzipped(path):
        require_unpacked_size(len(content), "Save it without .gz.")
        content = gzip.compress(content, mtime=0)
    with draft_of(path) as draft:
        draft.write_bytes(content)


def decimals(numbers: Any) -> np.ndarray:
    """The shortest texts that read back the same, with a digit on each side of the point."""
    # Adding 0 drops the sign of -0.0, which the grammars refuse in a probability.
    distinct, which = np.unique(np.asarray(numbers) + 0, return_inverse=True)
    texts = [np.format_float_positional(number, trim="0") for number in distinct]
    return np.array(texts, object)[which]


def is_integer(word: str) -> bool:
    """Whether a word could be a count or an index."""
    return word.isdecimal() and len(word) <= _MOST_DIGITS


def expected(wanted: str, token: str) -> str:
    """The message for a token that the grammar does not allow; nothing stands for the end."""
    return f"Expected {wanted}, but {f'found {quoted(token)}' if token else 'the file ends'}."


def nearest(name: str, names: Sequence[Hashable]) -> str:
    """A hint for an unknown name. Comparing long texts takes quadratic time, so they are cut."""
    return offer(name[:LONGEST_QUOTE], [str(each)[:LONGEST_QUOTE] for each in names[:10_000]])

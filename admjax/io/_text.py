"""What the text formats share."""

import gzip
import io
import reprlib
import zlib
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..models._structure import offer
from ._atomic import draft_of

# Parsing takes up to 25 times a text's size in memory.
MOST_TEXT_BYTES = 5 * 10**8
# A small file can unpack to this much, and that must be quick to find out.
MOST_UNPACKED_BYTES = 10**8
_MOST_DIGITS = 18
_LONGEST_QUOTE = 60


def is_gzipped(path: Path) -> bool:
    """Whether the name says that the file is compressed."""
    return path.suffix.lower() == ".gz"


def read_text(path: Path, encoding: str) -> str:
    """The text of a file, with every kind of line end as a newline."""
    _require_size(path.stat().st_size)
    content = _unpacked(path) if is_gzipped(path) else path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"There is no text encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        raise line_error(
            len(error.object[: error.start + 1].splitlines()),
            f"This is not {error.encoding} text. Save the file as UTF-8, or name its encoding, "
            "such as encoding='cp1252' or encoding='utf-16'.",
        ) from None


def write_text(path: Path, lines: Iterable[str]) -> None:
    """Write the lines, unless `read_text` would refuse them."""
    content = "\n".join([*lines, ""]).encode()
    _require_size(len(content), " Save the model as .adm.")
    if is_gzipped(path):
        _require_unpacked_size(len(content), "Save it without .gz.")
        content = gzip.compress(content, mtime=0)
    with draft_of(path) as draft:
        draft.write_bytes(content)


def _require_size(size: int, remedy: str = "") -> None:
    if size > MOST_TEXT_BYTES:
        raise ValueError(
            f"The file has {size:,} bytes, past the limit of {MOST_TEXT_BYTES:,} for text.{remedy}"
        )


def _require_unpacked_size(size: int, remedy: str) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise ValueError(
            f"The file unpacks past the limit of {MOST_UNPACKED_BYTES:,} bytes for .gz. {remedy}"
        )


def _unpacked(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            content = file.read(MOST_UNPACKED_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"This is not a whole gzip file: {error}.") from None
    _require_unpacked_size(len(content), "Unpack it first.")
    return content


def decimals(numbers: Any) -> np.ndarray:
    """The shortest texts that read back the same, with a digit on each side of the point."""
    # Adding 0 drops the sign of -0.0, which the grammars refuse in a probability.
    distinct, which = np.unique(np.asarray(numbers) + 0, return_inverse=True)
    texts = [np.format_float_positional(number, trim="0") for number in distinct]
    return np.array(texts, object)[which]


def is_integer(word: str) -> bool:
    """Whether a word could be a count or an index."""
    return word.isdecimal() and len(word) <= _MOST_DIGITS


def line_error(line: int, message: str) -> ValueError:
    """An error about one line. `load` adds the file's name."""
    return ValueError(f"line {line}: {message}")


def expected(wanted: str, token: str) -> str:
    """The message for a token that the grammar does not allow; nothing stands for the end."""
    return f"Expected {wanted}, but {f'found {quoted(token)}' if token else 'the file ends'}."


def nearest(name: str, names: Sequence[Hashable]) -> str:
    """A hint for an unknown name. Comparing long texts takes quadratic time, so they are cut."""
    return offer(name[:_LONGEST_QUOTE], [str(each)[:_LONGEST_QUOTE] for each in names[:10_000]])


_short = reprlib.Repr()
_short.maxstring = _short.maxother = _LONGEST_QUOTE
# Quotes a value from a file, cut short and with control characters escaped.
quoted = _short.repr

"""Reading a text file, and naming a place in it."""

import gzip
import io
import reprlib
import zlib
from pathlib import Path

# Parsing takes up to 25 times a text's size in memory.
MOST_TEXT_BYTES = 5 * 10**8
# A small file can unpack to this much, and that must be quick to find out.
MOST_UNPACKED_BYTES = 10**8
LONGEST_QUOTE = 60


def is_gzipped(path: Path) -> bool:
    """Whether the name says that the file is compressed."""
    return path.suffix.lower() == ".gz"


def read_text(path: Path, encoding: str) -> str:
    """The text of a file, with every kind of line end as a newline."""
    require_size(path.stat().st_size)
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


def require_size(size: int, remedy: str = "") -> None:
    if size > MOST_TEXT_BYTES:
        raise ValueError(
            f"The file has {size:,} bytes, past the limit of {MOST_TEXT_BYTES:,} for text.{remedy}"
        )


def require_unpacked_size(size: int, remedy: str) -> None:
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
    require_unpacked_size(len(content), "Unpack it first.")
    return content


def line_error(line: int, message: str) -> ValueError:
    """An error about one line. `load` adds the file's name."""
    return ValueError(f"line {line}: {message}")


_short = reprlib.Repr()
_short.maxstring = _short.maxother = LONGEST_QUOTE
# Quotes a value from a file, cut short and with control characters escaped.
quoted = _short.repr

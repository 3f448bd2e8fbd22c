"""Writing a file so that it appears whole or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

DRAFT_PREFIX = ".draft-"


def require_place(path: Path) -> None:
    """Refuse a path at which there can be no file."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder", str(path))


@contextlib.contextmanager
def draft_of(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A place to write, which takes the place of `path` only if the block succeeds."""
    path = Path(path).resolve()
    require_place(path)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as folder:
            draft = Path(folder, path.name)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)  # A private file stays private.
            draft.replace(path)
    except OSError as error:
        # The draft's name would mean nothing to the caller, and a full disk names no file at all.
        if error.errno is not None and DRAFT_PREFIX in str(error.filename or DRAFT_PREFIX):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise

"""The library's own format: a safetensors file of arrays, with the rest as JSON."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import save_file

from ...core import Problem, replace
from ...models._records import quoted
from .._atomic import draft_of
from .decoding import decode
from .encoding import encode

_FORMAT = "admjax"
VERSION = 1


def write_adm(path: Path, value: Any) -> None:
    """Store any object that `encode` takes."""
    tree, arrays = encode(value)
    text = json.dumps(tree, allow_nan=False, separators=(",", ":"))
    # The header of a safetensors file is limited to 100 MB, which labels could pass.
    tensors = {"tree": np.frombuffer(text.encode(), np.uint8)}
    tensors |= {str(index): array for index, array in enumerate(arrays)}
    metadata = {"format": _FORMAT, "version": str(VERSION), "sha256": _digest(tensors)}
    with draft_of(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            found = re.search(r"os error (\d+)|code: (\d+)", str(error))
            code = int(found[1] or found[2]) if found else errno.EIO
            raise OSError(code, os.strerror(code) if found else str(error)) from None
        draft.chmod(mode)  # safetensors makes a file that only its owner can read


def read_adm(path: Path, like: Any, changes: dict[str, Any]) -> Any:
    """The object that was stored. `changes` are to a problem's fields."""
    value = _stored(path, like)
    if changes and not isinstance(value, Problem):
        raise ValueError(f"The file holds a {type(value).__name__}, which has no {min(changes)}.")
    return replace(value, **changes) if changes else value


def _stored(path: Path, like: Any) -> Any:
    path.open("rb").close()  # for the usual errors, with the file's name
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require_version(metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    # The others come from NumPy, for a type or a shape that it does not have.
    except (safetensors.SafetensorError, AttributeError, TypeError, OverflowError) as error:
        raise ValueError(f"The file is damaged, or was not written by save: {error}.") from None
    if _digest(tensors) != metadata.get("sha256"):
        raise ValueError("The file is damaged: its contents do not match its checksum.")
    try:
        tree = json.loads(tensors.pop("tree").tobytes())
        return decode(tree, [tensors[str(index)] for index in range(len(tensors))], like)
    except (LookupError, TypeError, RecursionError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"The file does not follow the format: {quoted(error)}.") from None


def _require_version(metadata: Mapping[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != _FORMAT or not re.fullmatch(r"[1-9]\d{0,17}", version):
        raise ValueError("The file is damaged, or was not written by save.")
    if int(version) > VERSION:
        raise ValueError(
            f"The file has format version {version}, but this admjax reads up to {VERSION}. "
            "Upgrade admjax."
        )


def _digest(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()

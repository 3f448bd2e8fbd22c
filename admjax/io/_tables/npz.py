"""A model's arrays in a NumPy archive."""

import contextlib
import io
import math
import zipfile
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ...core._errors import suggestion
from ...models import DiscreteMDP, SparseMDP
from ...models._records import quoted

# Zeros compress a thousandfold, so the size of the file says little about that of its arrays.
MOST_ARRAY_BYTES = 2**31

# NumPy refuses a header of more than 10,000 bytes, but only after it has unpacked all of it.
_MOST_HEADER_BYTES = 2**14
_MOST_LABEL_PARTS = 1000

_TABLES = ("T", "successors", "probs", "rewards", "R")
_KEYS = (*_TABLES, "gamma", "start", "terminal", "mask", "states", "actions", "horizon")
_KEYS += ("final_reward",)


def read_npz(path: Path, encoding: str, keywords: dict[str, Any]) -> DiscreteMDP | SparseMDP:
    """The model whose constructor's arguments the archive holds by name."""
    with path.open("rb") as file:
        with _reading("The file"):
            archive = zipfile.ZipFile(file)
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        _check_keys(members)
        _check_headers(archive, members)
        arguments: dict[str, Any] = {}
        for key, member in members.items():
            with _reading(f"The array {key!r}"), archive.open(member) as stream:
                array = npy.read_array(stream, allow_pickle=False)
            arguments["rewards" if key == "R" else key] = _native(array)
    for key in arguments.keys() & {"states", "actions"}:
        arguments[key] = _labels(key, arguments[key], encoding)
    if "horizon" in arguments:
        arguments["horizon"] = arguments["horizon"].tolist()
    arguments = {"gamma": 1.0} | arguments | keywords
    return (DiscreteMDP if "T" in arguments else SparseMDP)(**arguments)


@contextlib.contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    # Damage surfaces as a dozen kinds of error, from zipfile, its decompressors and NumPy.
    except Exception as error:
        raise ValueError(
            f"{subject} is damaged, or was not written by numpy.savez: {quoted(str(error))}."
        ) from None


def _check_keys(keys: Collection[str]) -> None:
    for key in keys:
        if key not in _KEYS:
            raise ValueError(f"The key {quoted(key)} is not known. {suggestion(key, _KEYS)}")
    tables = [key for key in _TABLES if key in keys]
    if tables[:-1] not in (["T"], ["successors", "probs"]) or tables[-1] not in ("rewards", "R"):
        raise ValueError(
            "A model needs either 'T' or both 'successors' and 'probs', and either 'rewards' or "
            f"'R'. Of these the file has {', '.join(map(repr, tables)) or 'none'}."
        )


def _check_headers(archive: zipfile.ZipFile, members: dict[str, str]) -> None:
    """Refuse pickles and giant arrays before anything is allocated."""
    total, shapes = 0, {}
    for key, member in members.items():
        # zipfile unpacks the other kinds of compression with no bound on their size.
        if archive.getinfo(member).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"The array {key!r} is not compressed as numpy.savez_compressed does.")
        with _reading(f"The array {key!r}"), archive.open(member) as whole:
            stream = io.BytesIO(whole.read(_MOST_HEADER_BYTES))
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError(
                f"The array {key!r} holds pickled Python objects, which are not safe to load. "
                "Save it as an array of numbers or strings, or leave it out if it is None."
            )
        # Narrow types are widened on loading, and even empty rows become labels.
        total += math.prod(max(length, 1) for length in shape) * max(dtype.itemsize, 8)
        if total > MOST_ARRAY_BYTES:
            raise ValueError(
                f"The array {key!r}, of shape {shape}, takes the model past the limit of "
                f"{MOST_ARRAY_BYTES / 2**30:g} GiB."
            )
        shapes[key] = shape
    _check_shapes(shapes)


def _check_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse an array that could only be a mistake, however large it is."""
    table = "T" if "T" in shapes else "probs"
    if len(whole := shapes[table]) != 3 or (table == "T" and whole[0] != whole[2]):
        last = "next state" if table == "T" else "outcome"
        raise ValueError(f"{table} must have shape [state, action, {last}], not {whole}.")
    allowed = dict.fromkeys(_TABLES, (whole,)) | dict.fromkeys(("R", "rewards"), (whole[:2], whole))
    allowed |= {"gamma": ((),), "horizon": ((),), "start": ((), whole[:1])}
    allowed |= {"terminal": (whole[:1],), "final_reward": (whole[:1],), "mask": (whole[:2],)}
    for key, count in ("states", whole[0]), ("actions", whole[1]):
        shape = shapes.get(key, (count,))
        if shape[:1] != (count,) or math.prod(shape[1:]) > _MOST_LABEL_PARTS or len(shape) > 2:
            raise ValueError(
                f"{key} must be a list of {count} labels, each of up to {_MOST_LABEL_PARTS} "
                f"parts, not an array of shape {shape}."
            )
    for key, shape in shapes.items():
        if shape not in allowed.get(key, (shape,)):
            wanted = " or ".join(map(str, allowed[key]))
            raise ValueError(f"Beside this {table}, {key} must have shape {wanted}, not {shape}.")


def _native(array: np.ndarray) -> np.ndarray:
    """The array in a type that JAX has: this machine's byte order, and floats of 32 or 64 bits."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f":
        dtype = np.float32 if dtype.itemsize <= 4 else np.float64
    with np.errstate(over="ignore"):  # The constructors refuse what becomes infinite.
        return array.astype(dtype, copy=False)


def _labels(key: str, array: np.ndarray, encoding: str) -> list[Hashable]:
    """One label for each item. NumPy saves tuples as the rows of a matrix."""
    try:
        labels = (np.strings.decode(array, encoding) if array.dtype.kind == "S" else array).tolist()
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"The labels in {key} are not {encoding} text: {error}.") from None
    return labels if array.ndim == 1 else [tuple(label) for label in labels]

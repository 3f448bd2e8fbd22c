"""A model's arrays in a NumPy archive."""

import contextlib
import math
import zipfile
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..core._errors import suggestion
from ..models import DiscreteMDP, SparseMDP
from ._text import quoted

# Zeros compress a thousandfold, so the size of the file says little about that of its arrays.
MOST_ARRAY_BYTES = 2**31

_TABLES = ("T", "successors", "probs", "rewards", "R")
_KEYS = (*_TABLES, "gamma", "start", "terminal", "mask", "states", "actions", "horizon")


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
                arguments["rewards" if key == "R" else key] = npy.read_array(
                    stream, allow_pickle=False
                )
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
    total = 0
    for key, member in members.items():
        with _reading(f"The array {key!r}"), archive.open(member) as stream:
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


def _labels(key: str, array: np.ndarray, encoding: str) -> list[Hashable]:
    """One label for each item. NumPy saves tuples as the rows of a matrix."""
    if array.ndim not in (1, 2):
        raise ValueError(f"{key} must be a list of labels, not an array of shape {array.shape}.")
    labels = (np.strings.decode(array, encoding) if array.dtype.kind == "S" else array).tolist()
    return labels if array.ndim == 1 else [tuple(label) for label in labels]

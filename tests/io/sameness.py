"""What the tests of files share."""

import dataclasses

import jax
import numpy as np
from safetensors.numpy import save_file

from admjax.io._adm import file as _adm


def assert_same(loaded, saved):
    """Equal in every number, and in the type of every part: `==` takes 1 for True and for 1.0."""
    assert type(loaded) is type(saved)
    if dataclasses.is_dataclass(saved):
        for field in dataclasses.fields(saved):
            assert_same(getattr(loaded, field.name), getattr(saved, field.name))
    elif isinstance(saved, dict):
        assert_same(list(loaded.items()), list(saved.items()))
    elif isinstance(saved, tuple | list):
        for ours, theirs in zip(loaded, saved, strict=True):
            assert_same(ours, theirs)
    elif isinstance(saved, jax.Array | np.ndarray):
        assert getattr(loaded, "weak_type", None) == getattr(saved, "weak_type", None)
        np.testing.assert_array_equal(loaded, saved, strict=True)
    elif isinstance(saved, jax.tree_util.Partial):
        assert_same((loaded.func, loaded.args), (saved.func, saved.args))
    else:
        assert loaded == saved


def forged(path, tree, arrays=(), version="1"):
    """An .adm file with any JSON, and the checksum to match."""
    tensors = {"tree": np.frombuffer(tree.encode(), np.uint8)}
    tensors |= {str(index): array for index, array in enumerate(arrays)}
    metadata = {"format": "admjax", "version": version, "sha256": _adm._digest(tensors)}
    save_file(tensors, path, metadata)

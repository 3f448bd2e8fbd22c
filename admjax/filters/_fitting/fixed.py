"""The option `fixed`: which parts of a guess are known."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ...core._errors import suggestion

Fixed = str | Collection[str] | Mapping[str, Any]


def as_masks(fixed: Fixed) -> Mapping[str, Any]:
    """A mask for each name, where `True` stands for the whole part."""
    if isinstance(fixed, Mapping):
        return fixed
    return dict.fromkeys([fixed] if isinstance(fixed, str) else fixed, True)


def free_entries(fixed: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """For each part, the entries that may be fitted."""
    for name in fixed.keys() - shapes.keys():
        raise ValueError(f"fit has no part {name!r} to hold fixed. {suggestion(str(name), shapes)}")
    free = {}
    for name, shape in shapes.items():
        mask = np.asarray(fixed.get(name, False))
        fits = mask.ndim in (0, len(shape)) and all(
            own in (1, size) for own, size in zip(mask.shape, shape, strict=False)
        )
        if mask.dtype != bool or not fits:
            raise ValueError(
                f"fixed[{name!r}] must be True, or a Boolean array of shape {tuple(shape)} in "
                f"which any axis may have length 1, not {mask.dtype} of shape {mask.shape}. The "
                "values themselves go in the guess."
            )
        free[name] = np.broadcast_to(~mask, shape)
    return free

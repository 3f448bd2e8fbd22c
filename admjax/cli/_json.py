"""Results as strict JSON."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..core import TimedPolicy


def to_json(fields: Mapping[str, Any]) -> str:
    """One line of ASCII. Numbers that are not finite become `null`, and absent fields go.

    Example:
        >>> to_json({"Q": np.array([1.5, -np.inf]), "states": [(0, 1), "end"], "trace": None})
        '{"Q": [1.5, null], "states": [[0, 1], "end"]}\\n'
    """
    return json.dumps(_plain(fields), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    match value:
        case str() | int():
            return value
        case TimedPolicy():
            return _plain(value.table)
        case float() | np.generic() | np.ndarray() | jax.Array():
            array: Any = np.asarray(value)
            if array.dtype.kind == "f":
                array = np.where(np.isfinite(array), array, None)  # pyright: ignore
            return array.tolist()
        case Mapping():
            return {name: _plain(field) for name, field in value.items() if field is not None}
        case Sequence():
            return [_plain(item) for item in value]
        case _:
            return _plain(vars(value)) if dataclasses.is_dataclass(value) else str(value)

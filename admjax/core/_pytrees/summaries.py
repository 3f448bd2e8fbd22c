"""A short `repr` that shows numbers where Equinox's shows only shapes."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..._numerics.arrays import is_traced

_WIDTH, _MOST_NUMBERS, _MOST_ITEMS, _MOST_SCANNED = 88, 8, 6, 10**6
_MOST_NESTED = 72


def summary(self: Any) -> str:
    """A record's public fields, single numbers first. Set `__repr__ = summary`.

    Small arrays show their entries, a long vector its range, and the rest, like anything traced,
    their type and shape. It runs in NumPy, so it compiles nothing.
    """
    names = getattr(type(self), "_fields", None)
    names = names or (field.name for field in dataclasses.fields(self) if field.repr)
    fields = {name: getattr(self, name, None) for name in names if not name.startswith("_")}
    ordered = sorted(fields.items(), key=lambda field: not _is_single(field[1]))
    parts = [f"{name}={brief(value)}" for name, value in ordered if not _is_empty(value)]
    if len(whole := f"{type(self).__name__}({', '.join(parts)})") <= _WIDTH:
        return whole
    lines = [" "]
    for part in parts:
        if lines[-1].strip() and len(lines[-1]) + len(part) + 2 > _WIDTH:
            lines.append(" ")
        lines[-1] += f" {part},"
    return "\n".join([f"{type(self).__name__}(", *lines, ")"])


def outline(model: Any, *sizes: str) -> str:
    """The `repr` of a model whose tables are too large to show."""
    parts = list(sizes)
    if _is_at_hand(model.gamma) and model.gamma.shape == ():
        parts.append(f"gamma={float(model.gamma):g}")
    if model.horizon is not None:
        parts.append(f"horizon={model.horizon}")
    return f"{type(model).__name__}({', '.join(parts)})"


def brief(value: Any) -> str:
    """Any value, on one line."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _short(summary(value), value)
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return _array(value)
    if isinstance(value, float):
        return f"{value:z.6g}"
    if isinstance(value, Mapping | tuple | list):
        if keyed := isinstance(value, Mapping):
            items = (f"{key!r}: {brief(item)}" for key, item in value.items())
        else:
            items = map(brief, value)
        shown = [*itertools.islice(items, _MOST_ITEMS), *["..."] * (len(value) > _MOST_ITEMS)]
        return ("{%s}" if keyed else "(%s,)" if len(value) == 1 else "(%s)") % ", ".join(shown)
    if dataclasses.is_dataclass(value):
        return _short(repr(value), value)
    if callable(value):
        return getattr(value, "__name__", f"{type(value).__name__}(...)")
    text = " ".join(repr(value).splitlines())
    return text if len(text) <= 64 else f"{text[:61]}..."


def _short(text: str, record: Any) -> str:
    fits = len(text) <= _MOST_NESTED and "\n" not in text
    return text if fits else f"{type(record).__name__}(...)"


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) is tuple and not value)


def _is_single(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _array(array: Any) -> str:
    kind = getattr(array.dtype, "kind", "?")
    name = f"{kind}{8 * array.dtype.itemsize}" if kind in "fiu" else str(array.dtype)
    form = f"{name}[{','.join(map(str, array.shape))}]"
    if kind not in "fiub" or not _is_at_hand(array) or not 0 < array.size <= _MOST_SCANNED:
        return form
    if array.size <= _MOST_NUMBERS:
        return _entries(np.asarray(array).tolist(), 6 if array.size == 1 else 4)
    if array.ndim > 1:
        return form
    values = np.asarray(array)
    if kind == "b":
        return f"{form} {values.sum()} true"
    least, most = (_entries(end.item(), 4) for end in (values.min(), values.max()))
    if least == "nan":
        return f"{form} with NaN"
    return f"{form} all {least}" if least == most else f"{form} from {least} to {most}"


def _is_at_hand(array: Any) -> bool:
    """Whether this process can read the entries."""
    if isinstance(array, jax.Array) and not is_traced(array):
        return not array.is_deleted() and array.is_fully_addressable
    return isinstance(array, np.ndarray | np.generic)


def _entries(value: Any, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_entries(item, digits) for item in value)}]"
    return f"{value:z.{digits}g}" if isinstance(value, float) else str(value)

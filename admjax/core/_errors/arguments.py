"""Checking arguments and optional libraries, and naming things in messages."""

import importlib.util
import math
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from ..._numerics.arrays import AnyArray, float_dtype, is_traced, to_device
from ..._spelling import suggestion

# A row of probabilities this close to 1 was rounded (0.333 three times); any other is a mistake.
ROW_TOLERANCE = 1.001e-3

_LARGEST_COUNT = 2**31 - 1
_MOST_BYTES = 2**32


def as_count(name: str, value: Any, *, least: int = 1) -> int:
    """`value` as a Python integer. Whole floats such as `1e5` are accepted."""
    whole: Any = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        count = operator.index(whole)
    except TypeError:
        raise ValueError(
            f"{name} must be a whole number known before tracing: {value!r}."
        ) from None
    if isinstance(value, bool) or not least <= count <= _LARGEST_COUNT:
        raise ValueError(f"{name} must be from {least} to {_LARGEST_COUNT}, not {value!r}.")
    return count


def as_real(
    name: str,
    value: Any,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    above: float = -math.inf,
) -> Float[Array, ""]:
    """A real option as an array, so that a new one compiles nothing. It may be traced."""
    number = value if is_traced(value) else np.asarray(value)
    if np.shape(number) != () or not jnp.isdtype(number.dtype, ("integral", "real floating")):
        raise ValueError(f"{name} must be one real number, not {value!r}.")
    if not is_traced(number) and not (least <= number <= most and above < number < math.inf):
        bounds = {"at least": least, "above": above, "at most": most}
        rules = [f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound)]
        raise ValueError(f"{name} must be {' and '.join(['finite', *rules])}, not {value}.")
    return to_device(value, float_dtype(value))


def as_factor(name: str, value: ArrayLike, **bounds: float) -> Float[Array, ""]:
    """`as_real` for a number that is raised to large powers, and so must not round to 1."""
    factor = as_real(name, value, **bounds)
    if not is_traced(factor) and np.asarray(factor) == 1 != np.asarray(value):
        raise ValueError(
            f"{name}={value} rounds to 1 in {factor.dtype}, so nothing would ever change. "
            "Switch on jax_enable_x64, or take one further from 1."
        )
    return factor


def refuse_large(what: str, size: int, remedy: str = "") -> None:
    """Refuse a setting under which a search or a filter would hold `size` bytes."""
    if size > _MOST_BYTES:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, past the limit of "
            f"{_MOST_BYTES // 2**30} GiB. {remedy}".strip()
        )


def require_extra(library: str, extra: str) -> None:
    """Name the install command, if a library is missing."""
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"This needs {library}. Install it with: pip install 'admjax[{extra}]'", name=library
        )


def is_distribution(probs: Float[AnyArray, "*rows k"]) -> Bool[AnyArray, "*rows"]:
    """Whether each row is non-negative and sums to 1, up to rounding."""
    return (probs.min(-1) >= 0) & (abs(probs.sum(-1) - 1) <= ROW_TOLERANCE)  # pyright: ignore[reportReturnType]


def name_of(kind: str, labels: Sequence[Hashable], index: Any) -> str:
    """`state 3`, or `state 3 ('low')` where the label says more than the index."""
    index = int(index)
    if isinstance(labels, range) or not 0 <= index < len(labels) or labels[index] == index:
        return f"{kind} {index}"
    label = repr(labels[index])
    return f"{kind} {index} {label if label.startswith('(') else f'({label})'}"


def name_of_pair(
    states: Sequence[Hashable], actions: Sequence[Hashable], state: Any, action: Any
) -> str:
    """`state 3, action 1`, with labels where there are any."""
    return f"{name_of('state', states, state)}, {name_of('action', actions, action)}"


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that is not among the `known` options, as Python would."""
    for name in set(given) - set(known):
        raise TypeError(f"Unexpected keyword {name!r}. {suggestion(name, known)}")


def counted(count: int, noun: str) -> str:
    """`1 state` or `2 states`."""
    return f"{count} {noun}{'s' * (count != 1)}"

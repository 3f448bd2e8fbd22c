"""Checks that constructors run on concrete input. Traced input is left to the solvers."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import ArrayLike

from ..._numerics.arrays import array_module, is_traced
from ...core._errors import ROW_TOLERANCE, name_of
from .._labels.labels import Labels, LazyLabels, position, refuse_two_readings
from .hidden_nan import guarded
from .underflow import encode_underflow

# Anything that NumPy reads as an array, or a traced JAX array.
Table = ArrayLike | Sequence[Any]
# A distribution, as a vector or by label, or else one state's index or label.
Start = Table | Mapping[Any, ArrayLike] | Hashable
# Names the place of an entry from its indices, such as "state 3, action 1".
Namer = Callable[..., str]
# Rounding by less than this share of a standard deviation changes no conclusion.
HARMLESS = 0.05
# Large rewards that differ by less are taken for equal ones, computed in different ways.
_VISIBLE_ERROR = 0.005
# The roundoffs by which a constructor lets a row miss 1, beyond those of adding it up.
CHECKED_MISS = 33
# JAX arrays never change, so a table that is still the same object needs no second check.
_checked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def remember_as_checked(table: Any) -> None:
    """Note that every row of a concrete table is a distribution to working precision."""
    if not is_traced(table):
        _checked[id(table)] = table


def was_checked(table: Any) -> bool:
    """Whether `table` is the very array that a constructor checked."""
    return _checked.get(id(table)) is table


def as_array(name: str, value: Any) -> Any:
    """A NumPy array of real numbers, or a JAX one if `value` is traced."""
    if hasattr(value, "tocoo"):
        raise ValueError(f"{name} is a SciPy sparse matrix; use admjax.models.from_scipy.")
    parts = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    if any(np.ma.is_masked(part) for part in parts if isinstance(part, np.ma.MaskedArray)):
        raise ValueError(
            f"{name} has masked entries, but every entry needs a number. Give them one with "
            ".filled(). To forbid an action, use mask=."
        )
    try:
        array = array_module(value).asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        found = repr(value) if array.ndim == 0 else array.dtype
        raise ValueError(f"{name} must hold real numbers, not {found}.")
    return array


def as_flags(name: str, value: Any, shape: tuple[int, ...], hint: str = "") -> Any:
    """A Boolean array of exactly `shape`."""
    flags = as_array(name, value)
    if flags.shape != shape:
        raise ValueError(
            f"{name} must be a Boolean array of shape {shape}, not {flags.shape}.{hint}"
        )
    if not is_traced(flags) and not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name} must hold only True and False, not indices or weights.{hint}")
    return flags.astype(bool)


def refuse(faults: Any, describe: Callable[..., str]) -> None:
    """Raise `describe(*index)` for the first true entry of `faults`, unless they are traced."""
    if is_traced(faults) or not np.any(faults):
        return
    index = np.unravel_index(np.argmax(faults), np.shape(faults))
    others = np.count_nonzero(faults) - 1
    raise ValueError(describe(*index) + (f" There are {others} more like it." if others else ""))


def checked_fraction(name: str, value: Any) -> Any:
    """`value` as a scalar in [0, 1]."""
    value = as_array(name, value)
    if value.shape != ():
        raise ValueError(f"{name} must be one number, not an array of shape {value.shape}.")
    refuse(~((value >= 0) & (value <= 1)), lambda: f"{name} must be in [0, 1], not {value}.")
    return value


def checked_discount(gamma: Any) -> Any:
    """`gamma` as a scalar in [0, 1]."""
    return checked_fraction("gamma", gamma)


def rows_to_replace(probs: Any, at_end: Any, unavailable: Any, spilled: Any = 0) -> Any:
    """Rows that become self-loops: all at terminal states, and unavailable ones left unfilled."""
    if not is_traced(unavailable) and not unavailable.any():
        return at_end
    filled = (probs.min(-1) >= 0) & (abs(row_sums(probs) + spilled - 1) <= ROW_TOLERANCE)
    return at_end | (unavailable & ~filled)


def checked_rows(name: str, table: Any, dtype: Any, place: Namer, axes: int = 1) -> Any:
    """Distributions over the last `axes`, with rounded ones renormalised.

    `place` names an entry or, given fewer indices, a row. A sound table comes back as it is.
    """
    table = checked_probabilities(name, table, place)
    scales = row_scales(name, row_sums(table.reshape(*table.shape[:-axes], -1)), dtype, place)
    if is_traced(scales) or np.any(scales != 1):
        return table / scales[..., *[None] * axes]
    return table


def checked_probabilities(name: str, probs: Any, place: Namer) -> Any:
    """Refuse negative and non-finite entries. Those below 0 only by rounding become 0."""
    xp = array_module(probs)
    if xp is np and probs.min(initial=0) == 0 and np.isfinite(probs.max(initial=0)):
        return probs
    # 1 - 0.9 - 0.1 is a little below 0.
    slack = 4 * float(jnp.finfo(probs.dtype).eps) if probs.dtype.kind == "f" else 0
    refuse(
        ~xp.isfinite(probs) | (probs < -slack),
        lambda *at: f"{name} has the probability {probs[at]:g} at {place(*at)}.",
    )
    dust = xp.where((probs < 0) & (probs >= -slack), probs, 0)
    return probs - (dust if xp is np else lax.stop_gradient(dust))


def row_scales(name: str, sums: Any, dtype: Any, place: Namer) -> Any:
    """What to divide rounded rows by; other rows that miss 1 are refused.

    The scale carries no derivative, so gradients treat the entries as free. It is exactly 1 for a
    row that is right to working precision, so building a model twice changes nothing.
    """
    xp = array_module(sums)
    miss = abs(sums - 1)
    refuse(
        miss > ROW_TOLERANCE,
        lambda *at: (
            f"The probabilities in {name}{f' at {place(*at)}' if at else ''} "
            f"sum to {sums[at]:.6g}, not 1."
        ),
    )
    exact = max(float(jnp.finfo(dtype).eps), 16 * np.finfo(float).eps)
    scales = xp.where((miss > exact) & (miss <= ROW_TOLERANCE), sums, 1)
    return scales if xp is np else lax.stop_gradient(scales)


def row_sums(probs: Any) -> Any:
    """Sums over the last axis, in float64 on the host."""
    # Rows that are never used may hold anything, such as both infinities.
    with np.errstate(invalid="ignore", over="ignore"):
        return probs.sum(-1) if is_traced(probs) else probs.sum(-1, dtype=np.float64)


def checked_start(start: Any, states: Sequence[Hashable], dtype: Any) -> Any:
    """The start distribution, from probabilities, one state, `{state: probability}` or nothing."""
    count = len(states)
    if start is None:
        return np.full(count, 1 / count)
    start = _start_by_index(start, states)
    start = as_array("start", start)
    if start.shape == () and start.dtype.kind in "iu":
        refuse(
            (start < 0) | (start >= count),
            lambda: f"start is state {start}, outside 0 to {count - 1}.",
        )
        return array_module(start).arange(count) == start
    if start.shape != (count,):
        raise ValueError(
            f"start must be a state's index or {count} probabilities, "
            f"not an array of shape {start.shape} and type {start.dtype}."
        )
    start = checked_rows("start", start, dtype, lambda at: name_of("state", states, at))
    return start if is_traced(start) else encode_underflow(start, dtype)


def _start_by_index(start: Any, states: Sequence[Hashable]) -> Any:
    """The start with its labels looked up: an index, or a probability for each state."""
    # A pandas Series is a mapping, unless its index only counts its rows.
    if hasattr(start, "items") and (
        isinstance(start, Mapping) or list(start.keys()) != list(range(len(states)))
    ):
        shares: list[Any] = [0] * len(states)
        for label, share in start.items():
            shares[position("state", states, label)] += share
        return shares
    if isinstance(start, np.ndarray | np.generic) and start.ndim == 0:
        start = start.item()
    if type(start) is int:
        refuse_two_readings("start", states, start, f"{{{start}: 1}}")
    if isinstance(start, str):
        return position("state", states, start)
    named = isinstance(states, Labels | LazyLabels)
    if not named or isinstance(start, bool) or start not in states:
        return start
    index = position("state", states, start)
    if isinstance(start, tuple) and len(start) == len(states):
        could_be_shares = all(isinstance(x, int | float) and x >= 0 for x in start)
        if could_be_shares and abs(sum(start) - 1) <= ROW_TOLERANCE and start[index] != 1:
            raise ValueError(
                f"The start {start} could be that label, or probabilities. Pass {{{start}: 1}} "
                f"for the label, or {list(start)} for the probabilities."
            )
    return index


def checked_rewards(rewards: Any, unused: Any, dtype: Any, place: Namer) -> Any:
    """Refuse rewards that are not finite, but turn those that are never paid into 0."""
    xp = array_module(rewards, unused)
    if is_traced(rewards):
        rewards = guarded(rewards, unused, place)
    faults = ~(abs(rewards) <= jnp.finfo(dtype).max)
    if xp is np and not faults.any():
        return refuse_rounded_rewards(rewards, dtype, unused)
    refuse(
        faults & ~unused,
        lambda *at: (
            f"The reward at {place(*at)} is {rewards[at]:g}, which is not finite in "
            f"{np.dtype(dtype)}. To forbid an action, use mask=."
        ),
    )
    rewards = xp.where(faults & unused, 0, rewards)
    return refuse_rounded_rewards(rewards, dtype, unused)


def refuse_rounded_rewards(rewards: Any, dtype: Any, unused: Any = False) -> Any:
    """The rewards, unless rounding to `dtype` would leave little to tell them apart."""
    if is_traced(rewards, unused) or rewards.dtype == dtype:
        return rewards
    limits, size = np.finfo(dtype), max(float(rewards.max()), -float(rewards.min()))
    advice = "or switch on jax_enable_x64."
    if 0 < size < float(limits.tiny):
        raise ValueError(
            f"The rewards are at most {size:.3g} in size, which is 0 in {limits.dtype}. Scale them "
            f"up, {advice}"
        )
    if size * float(limits.eps) < _VISIBLE_ERROR:
        return rewards
    paid = rewards[~np.broadcast_to(unused, rewards.shape) & (rewards != 0)].astype(float)
    spread, error = np.ptp(paid) if paid.size else 0, abs(paid.astype(dtype) - paid).max(initial=0)
    if spread > _VISIBLE_ERROR and error > spread / 10:
        raise ValueError(
            f"The rewards lie within {spread:.3g} of each other, near {paid[0]:.3g}, where "
            f"{limits.dtype} rounds them by up to {error:.3g}. Subtract what they share, {advice}"
        )
    return rewards


def rounding(values: Any, dtype: Any) -> np.ndarray:
    """What each finite number gains when it is stored as `dtype`; 0 if it is traced."""
    if is_traced(values):
        return np.zeros(np.shape(values))
    values = np.asarray(values, float)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(np.isfinite(values), values.astype(dtype) - values, 0)


def refuse_rounding(ruined: Any, dtype: Any, place: Namer) -> None:
    """Raise for the first true entry of `ruined`, which `place(*index)` names."""
    refuse(
        ruined,
        lambda *at: (
            f"{np.dtype(dtype)} lacks the precision for {place(*at)}: rounding would take a good "
            "part of the spread. Measure from a nearer origin, or use float64, with "
            "JAX_ENABLE_X64=1."
        ),
    )

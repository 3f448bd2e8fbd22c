"""Tabular models of one size as a single model, whose arrays have one more axis in front."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._numerics.arrays import array_module, to_device
from .._mdp.convert import to_sparse
from .._mdp.dense import DiscreteMDP
from .._mdp.overflow import Overflow
from .._mdp.sparse import SparseMDP
from .._mdp.tabular import MOST_DENSE_ENTRIES, TabularMDP


def stacked(models: Sequence[Any], horizon: int | None) -> TabularMDP:
    """It is dense if they all are. Each is padded to what the widest needs."""
    dense = all(isinstance(model, DiscreteMDP) for model in models)
    models = models if dense else [to_sparse(model) for model in models]
    first, dtype = models[0], jnp.result_type(*{model.gamma.dtype for model in models})
    width = first.n_states if dense else max(model.probs.shape[2] for model in models)
    refuse_huge_stack(len(models), (first.n_states, first.n_actions, width))
    by_outcome = any(model._pays_by_outcome for model in models)
    masked = any(model._mask is not None for model in models)
    spilled = 0 if dense else max(len(m.overflow.rows) if m.overflow else 0 for m in models)

    def arrays(model: Any) -> dict[str, Any]:
        pairs, rewards = (model.n_states, model.n_actions), _array(model.rewards)
        if by_outcome:
            rewards = _widened(rewards.reshape(*pairs, -1), width, "edge")
        mask = np.ones(pairs, bool) if masked and model._mask is None else model._mask
        fields = {name: getattr(model, name) for name in ("gamma", "start", "terminal")}
        fields |= {"rewards": rewards, "_mask": mask}
        if dense:
            return fields | {"T": model.T}
        fields |= {name: _widened(getattr(model, name), width) for name in ("successors", "probs")}
        return fields | {"overflow": _lengthened(model, spilled, by_outcome) if spilled else None}

    def stack(*parts: Any) -> Any:
        whole = array_module(parts).stack(parts)
        return to_device(whole, dtype if whole.dtype.kind == "f" else whole.dtype)

    fields = jax.tree.map(stack, *map(arrays, models))
    if spilled:
        widest = max(model.overflow.width if model.overflow else 0 for model in models)
        padding = math.ceil(spilled / (first.n_states * first.n_actions))
        fields["overflow"] = Overflow(*fields["overflow"], widest + padding)  # pyright: ignore[reportCallIssue]
    fields |= {name: getattr(first, name) for name in ("states", "actions", "grid")}
    return _assembled(DiscreteMDP if dense else SparseMDP, **fields, horizon=horizon, _final=None)


def refuse_huge_stack(count: int, shape: tuple[int, ...]) -> None:
    """Refuse so many tables of this shape, if they could not reasonably fit."""
    if (entries := count * math.prod(shape)) > MOST_DENSE_ENTRIES:
        raise ValueError(
            f"{count} different stages of shape {shape} have {entries:.3g} entries, past the limit "
            f"of {MOST_DENSE_ENTRIES:.0e}. Keep them sparse, or give the same object for the "
            "stages that repeat."
        )


def member(stack: TabularMDP, index: Any) -> Any:
    """One of the models, with no horizon."""
    return _changed(jax.tree.map(lambda array: array[index], stack), horizon=None)


def end_to_end(stack: Any) -> TabularMDP:
    """For sampling only: row `i * n_states + s` is that of state `s` in model `i`."""
    names = ("T",) if isinstance(stack, DiscreteMDP) else ("successors", "probs", "overflow")
    fields = {name: getattr(stack, name) for name in (*names, "rewards", "terminal", "_mask")}
    if more := fields.get("overflow"):
        firsts = jnp.arange(len(more.rows), dtype=jnp.int32) * stack.n_states * stack.n_actions
        fields["overflow"] = dataclasses.replace(more, rows=more.rows + firsts[:, None])
    return _changed(stack, **jax.tree.map(lambda array: lax.collapse(array, 0, 2), fields))


def _assembled(kind: type, **fields: Any) -> Any:
    """The parts were checked one by one, and the constructor would refuse their shapes."""
    model = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(model, name, value)
    return model


def _changed(model: TabularMDP, **changes: Any) -> Any:
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    return _assembled(type(model), **fields | changes)


def _array(value: Any) -> Any:
    return array_module(value).asarray(value)


def _widened(table: Any, width: int, mode: Any = "constant") -> Any:
    return array_module(table).pad(table, ((0, 0), (0, 0), (0, width - table.shape[2])), mode)


def _lengthened(model: SparseMDP, count: int, by_outcome: bool) -> tuple[Any, ...]:
    """The fields of its overflow, with outcomes of probability 0 spread evenly over the rows."""
    none = np.zeros(0, np.int32)
    more = model.overflow or Overflow(none, none, none.astype(model.probs.dtype), None, 0)  # pyright: ignore[reportArgumentType]
    extra = np.arange(count - len(more.rows), dtype=np.int32) % (model.n_states * model.n_actions)
    xp = array_module(more, model.rewards)
    rows, rewards = xp.append(more.rows, extra), more.rewards
    if by_outcome and rewards is None:
        rewards = xp.asarray(model.rewards).ravel()[xp.asarray(more.rows)]
    order = xp.argsort(rows, stable=True)
    parts = more.successors, more.probs, rewards
    return rows[order], *jax.tree.map(lambda part: xp.pad(part, (0, len(extra)))[order], parts)

"""Going on with a training run from where it stopped."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._numerics.xla.programs import filter_jit
from .beliefs import BeliefPolicy
from .results import Training


def restored(
    earlier: Training, policy: Any, critic: Any, memory: PyTree, *, record: bool
) -> tuple[Any, Any, PyTree]:
    """The policy, critic and memory with which a run ended, given those of a new one like it."""
    if not isinstance(earlier, Training):
        raise TypeError(f"resume must be a whole Training, not {type(earlier).__name__}.")
    if earlier._memory is None:
        raise ValueError(
            "This run was saved without its optimiser's state, so it cannot be resumed. Pass its "
            "policy and critic to start a new one from them."
        )
    if earlier.history.value.ndim > 1:
        raise ValueError("resume is a stack of runs. Map over it with jax.vmap, or take one.")
    if record != (earlier.history.policy is not None):
        raise ValueError(f"The run to resume had record={not record}, so this call must too.")
    last = earlier.policy.agent if isinstance(earlier.policy, BeliefPolicy) else earlier.policy
    parts = {
        "policy": (last, policy),
        "critic": (earlier.critic, critic),
        "optimiser or batch": (earlier._memory, memory),
    }
    for name, (old, new) in parts.items():
        if _outline(old) != _outline(new):
            raise ValueError(
                f"The run to resume has another {name} than this call would make, or another "
                "precision. Repeat the call that began it, with the same method and arguments."
            )
    arrays, static = eqx.partition(memory, eqx.is_array)
    arrays = jax.tree.structure(arrays).unflatten(earlier._memory)
    return last, earlier.critic, eqx.combine(arrays, static)


def continued(earlier: Training, later: Training) -> Training:
    """The later run, with the rows of the earlier one before its own."""
    history = _history(earlier.history, later.history, later.iterations)
    tests = [run.evaluations for run in (earlier, later) if run.evaluations is not None]
    evaluations = _joined(*tests) if tests else None
    return dataclasses.replace(later, history=history, evaluations=evaluations)


def _outline(tree: PyTree) -> list[tuple[Any, ...]]:
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]


@filter_jit
def _joined(*parts: PyTree) -> Any:
    return jax.tree.map(lambda *x: jnp.concatenate(x) if eqx.is_array(x[0]) else x[0], *parts)


@filter_jit
def _history(earlier: PyTree, later: PyTree, completed: Int[Array, ""]) -> Any:
    """Both histories as one, in which the row of a failure repeats."""
    arrays, static = eqx.partition(_joined(earlier, later), eqx.is_array)
    rows = jnp.minimum(jnp.arange(len(arrays.value)), completed)
    return eqx.combine(jax.tree.map(lambda leaf: leaf[rows], arrays), static)

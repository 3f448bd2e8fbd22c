"""Concrete input is worked on in float64, and traced input in the model's precision."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._numerics.arrays import is_traced
from ..._numerics.xla.tracing import is_outermost
from ...models import DiscretePOMDP
from .._interface.inputs import narrowed
from .endings import Model
from .sequences import Steps

_Result = TypeVar("_Result")


def computed(program: Callable[..., _Result], model: Model, steps: Steps, *rest: Any) -> _Result:
    """`program(steps, *rest)`. With nothing traced, its results are float64 NumPy arrays."""
    is_real = not isinstance(model, DiscretePOMDP)
    if is_traced(steps, rest):
        action, observation = narrowed(model, steps.action, steps.observation, many=True)
        steps = steps._replace(action=action, observation=observation)
        return program(steps, *_floats_as(rest, jnp, model.gamma.dtype))
    steps = steps._replace(action=np.asarray(steps.action, float)) if is_real else steps
    # JAX cannot transform float64 steps in a float32 program, so these stay out of any trace.
    untraced = contextlib.nullcontext() if is_outermost() else jax.ensure_compile_time_eval()
    with untraced, jax.enable_x64(True):
        return jax.device_get(program(*_floats_as((steps, *rest), np, float)))


def _floats_as(tree: Any, xp: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: xp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)

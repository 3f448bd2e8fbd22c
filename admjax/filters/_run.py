"""Filtering a whole sequence."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._numerics.arrays import is_traced, to_device
from .._numerics.summation import accurate_sum
from .._numerics.ties import first_true
from .._numerics.xla.programs import filter_jit
from ..core import Discrete
from ..core._iteration import RUNNING, Status
from ..core._pytrees import like, summary
from ..models._checks import Table
from ._factors import semidefinite
from ._interface.filter import Belief, Corrector, Failure, Filter, Key, Update, split
from ._interface.inputs import as_members, lost_to_rounding, narrowed
from ._interface.particles import take_states


class Track(eqx.Module):
    """What a filter made of a sequence.

    Attributes:
        belief: The last belief.
        beliefs: The belief after each reading, along a first axis; `None` with `record=False`.
        log_likelihood: The log probability or density of all the readings, given the actions.
        log_likelihoods: That of each reading, given the earlier ones too.
    """

    belief: Belief
    beliefs: Belief
    log_likelihood: Float[Array, ""]
    log_likelihoods: Float[Array, " reading"]

    __repr__ = summary


def run(
    filter: Filter,
    *,
    observations: Table,
    actions: Table | None = None,
    key: Key = None,
    belief: Belief = None,
    record: bool = True,
    throw: bool = True,
) -> Track:
    """Update a belief with each action and the observation that followed it.

    It works under `jit` and `vmap`, and the result is differentiable in the model. With
    nothing traced, the Gaussian filters compute in float64 wherever that could matter.

    Like an agent's filter, it is not told whether the episode has ended, so a terminal state stays
    in the belief. `smooth` takes that evidence too.

    Args:
        filter: Any filter.
        observations: One for each action, along the first axis. With one more, as `rollout`
            records them, the first is a reading of the first state. It is taken for a placeholder
            and skipped unless the model `observes_start`. Discrete ones may be labels. A real one
            that is `None` or masked is missing, as NaN is.
        actions: By default all are 0, and the first observation is of the first state if the
            model `observes_start`.
        key: The source of a particle filter's randomness.
        belief: Where to start; by default `filter.init(key)`.
        record: Whether to keep every belief.
        throw: Whether a failure raises a `RuntimeError` that names the reading. Otherwise the
            log-likelihoods tell, as in `Filter.update`.

    Example:
        >>> import admjax as adm
        >>> kalman = adm.filters.Kalman(adm.problems.kayak())
        >>> track = adm.filters.run(kalman, actions=[2, 2, 2], observations=[3.5, 2.9, 7.4])
        >>> track.beliefs.mean.shape, round(float(track.log_likelihood), 3)
        ((3, 1), -6.597)
    """
    if not isinstance(filter, Filter):
        raise TypeError(f"run needs a filter, such as Kalman(model), not {type(filter).__name__}.")
    model, space = filter.model, filter.model.action_space
    seen = as_members("observation", observations, model, many=True)
    if actions is None:
        if isinstance(space, Discrete) and space.n > 1:
            raise ValueError(f"The model has {space.n} actions, so run needs actions=.")
        taken = np.zeros((max(len(seen) - model.observes_start, 0), *space.shape), np.int32)
    else:
        taken = as_members("action", actions, model, many=True)
    if len(seen) - len(taken) not in (0, 1):
        raise ValueError(
            f"{len(taken)} actions need {len(taken)} observations, or one more for the first "
            f"state, not {len(seen)}."
        )
    if not is_traced(filter, belief, taken, seen) and filter._needs_float64(seen):
        track, status = _in_float64(filter, belief, taken, seen, bool(record))
    else:
        belief = None if belief is None else filter._as_belief(belief)
        taken, seen = narrowed(model, taken, seen, many=True)
        track, status = _run(filter, filter._key(key), belief, taken, seen, bool(record))
    if throw:
        filter._raise_if_failed(status)
    return track


def _in_float64(
    filter: Filter, belief: Belief, actions: Any, observations: Any, record: bool
) -> tuple[Track, Status]:
    """`_run` in float64, rounded to the model's precision unless the readings need more."""
    dtype, keep = filter.model.gamma.dtype, np.any(lost_to_rounding(filter.model, observations))
    observations = np.asarray(observations, float)
    if not isinstance(filter.model.action_space, Discrete):
        actions = np.asarray(actions, float)
    # JAX cannot transform float64 steps in a float32 program, so these stay out of any trace.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        filter = eqx.tree_at(_covariances, jax.tree.map(_widened, filter), replace_fn=semidefinite)
        belief = None if belief is None else filter._as_belief(belief)
        track, status = jax.device_get(_run(filter, None, belief, actions, observations, record))
    return track if keep else jax.tree.map(lambda leaf: to_device(leaf, dtype), track), status


def _covariances(filter: Any) -> tuple[Any, Any]:
    return filter.model.noise_cov, filter.model.start_cov


def _widened(leaf: Any) -> Any:
    return np.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf


@filter_jit
def _run(
    filter: Filter, key: Key, belief: Belief, actions: Array, observations: Array, record: bool
) -> tuple[Track, Status]:
    extra = len(observations) - len(actions)
    keys = None if key is None else split(key, len(observations) + 1)
    keys_at = partial(take_states, keys)

    def advance(step: Corrector | None, old: Any, inputs: Any) -> tuple[Any, Any]:
        if step is None:
            new, log_likelihood, status = old, 0 * filter.model.gamma, Status.start()
        else:
            new, log_likelihood = step(inputs[0], old, *inputs[1:])
            update = Update(filter._from_carried(new), log_likelihood)
            update, status = filter._checked(update, *inputs[1:])
            new, log_likelihood = like(new, old), update.log_likelihood
        return new, (filter._from_carried(new) if record else None, log_likelihood, status.code)

    belief = filter._start(keys_at(-1)) if belief is None else belief
    valid, carried, first = filter._can_start(belief), filter._to_carried(belief), None
    if extra:
        correct = filter._stepper(moves=False) if filter.model.observes_start else None
        carried, first = advance(correct, carried, (keys_at(0), None, observations[0]))
    inputs = keys_at(slice(extra, -1)), actions, observations[extra:]
    carried, path = lax.scan(partial(advance, filter._stepper(moves=True)), carried, inputs)
    if extra:
        path = jax.tree.map(lambda a, b: jnp.concatenate([jnp.asarray(a)[None], b]), first, path)

    beliefs, log_likelihoods, codes = path
    last = filter._from_carried(carried)
    if (stalled := filter._has_stalled(belief, last, actions)) is not False:
        codes = codes.at[-1].max(stalled * jnp.int32(Failure.STALLED))
        log_likelihoods = log_likelihoods.at[-1].add(jnp.where(stalled, jnp.nan, 0))
    log_likelihoods = jnp.where(valid, log_likelihoods, jnp.nan)
    track = Track(last, beliefs, accurate_sum(log_likelihoods), log_likelihoods)
    # The padding gives an empty sequence something to read.
    codes, actions, observations = (
        jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1)) for x in (codes, actions, observations)
    )
    codes = jnp.where(valid, codes, Failure.NOT_VALID)
    at = first_true(codes != RUNNING)
    details = {"action": actions[at - extra], "observation": observations[at], "reading": at}
    return track, Status(codes[at], details | {"moved": at >= extra})

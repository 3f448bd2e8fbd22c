"""Value iteration at sample states."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import (
    array_module,
    floats_as_arrays,
    stop_gradients,
    to_device,
    unit_roundoff,
)
from ..._numerics.control import in_blocks, run_if
from ..._numerics.reductions import magnitude
from ..._numerics.xla.programs import filter_jit
from ...core import Agent, Problem
from ...core._errors import as_count
from ...core._iteration import (
    CONVERGED,
    FIRST_FAILURE,
    OUT_OF_ITERATIONS,
    Budget,
    Status,
    close_progress,
    iterate,
    positive,
    show_progress,
)
from ...core._pytrees import overrides, summary
from .approximator import Approximator, refuse_huge, weighted_sum
from .greedy import GreedyPolicy, TimedGreedyPolicy
from .local import Local
from .sampled import Failure, Sampled, describe, sampled

_DEFAULT_ITERATIONS = 10_000
# This many times `1 / (1 - gamma)` sweeps leave nothing but rounding.
_TIME_CONSTANTS = 64
# The default residual, as a share of the size of a point's own backup.
_DEFAULT_RESIDUAL = 1e-9
# Convergence and divergence are tested once in this many sweeps.
_BLOCK = 16
# Over a block, rounding moves a value at most this many times as far as in one sweep.
_NOISY_DRIFT = 2
_NEAR = 1e-3
# Values have diverged once they are this many times what the rewards so far could add up to.
_DIVERGED = 10


class ApproximateSolution(eqx.Module):
    """Fitted values and their greedy policy. No bound on their error is known.

    Attributes:
        U: The fitted approximator, which is a function `state -> value`. With a horizon, it is
            that of the first step, and `policy` holds the others.
        policy: The agent that looks one step ahead on `U`.
        value: The mean of `U` over 1024 first states. Use `rollout` for what `policy` earns.
        residual: The largest change that the last sweep made at a point.
        fit_error: The largest gap, at a point, between `U` and the backup that it was fitted to.
        iterations: The sweeps made.
        converged: Whether `residual` met its tolerance or, with a horizon, nothing failed.
        diverged: Whether the values ran away.
    """

    U: Approximator
    policy: Agent
    value: Float[Array, ""]
    residual: Float[Array, ""]
    fit_error: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    diverged: Bool[Array, ""]

    __repr__ = summary


class _Sweep(NamedTuple):
    arrays: Approximator
    targets: Float[Array, " point"]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]


def approximate_value_iteration(
    problem: Problem,
    approximator: Approximator,
    *,
    key: PRNGKeyArray | None = None,
    samples: int | None = None,
    actions: ArrayLike | None = None,
    iterations: int | None = None,
    residual_tol: ArrayLike | None = None,
    max_iterations: int | None = None,
    progress: bool = False,
    throw: bool = True,
) -> ApproximateSolution:
    """Back up the values at the approximator's points, refit it, and repeat (book, section 8.1).

    The target is `max_a E[r + gamma U(s')]`, with 0 for `U(s')` once the episode has ended, and 0
    at a terminal point. Successors are drawn once, so every sweep solves the same problem. A
    problem with a horizon gets one sweep for each step, back from its `final_reward`.

    Args:
        problem: Any fully observed problem.
        approximator: Gives the points, and the values to start from.
        key: Draws the successors, if the problem is random and does not list them.
        samples: The draws for each point and action, and for each action that the policy weighs;
            16 by default. Unless this is given, a problem that lists `outcomes` needs no draws.
        actions: The actions to try, along a first axis, if the problem has a `Box` of them.
        iterations: Make exactly this many sweeps. Then only divergence is a failure.
        residual_tol: Otherwise stop once no target changes by more, which is tested every 16
            sweeps. By default each point must settle on its own scale: to about 1e-9 of it in a
            sweep, or as far as the precision allows.
        max_iterations: A cap on the sweeps; by default 10,000, or `64 / (1 - gamma)` if more.
        progress: Whether to show a progress bar.
        throw: Whether a failure raises. If not, read `.converged` and `.diverged`.

    Raises:
        RuntimeError: If the model is not valid, or the values diverge or do not settle.

    Example:
        >>> import jax, admjax as adm
        >>> car = adm.problems.mountain_car()
        >>> grid = adm.mdps.MultilinearInterpolation(car.observation_space, 41)
        >>> found = adm.mdps.approximate_value_iteration(car, grid)
        >>> round(float(found.value))
        -113
    """
    if not isinstance(approximator, Approximator):
        raise TypeError(f"Expected an Approximator, not {type(approximator).__name__}.")
    approximator = floats_as_arrays(approximator)
    model, key = sampled(problem, approximator, key, samples, actions)
    if problem.horizon is not None:
        if any(option is not None for option in (iterations, residual_tol, max_iterations)):
            raise ValueError(
                f"The problem's horizon of {problem.horizon} sets the number of sweeps, so leave "
                "out iterations, residual_tol and max_iterations."
            )
        size = sum(x.size for x in jax.tree.leaves(eqx.filter(approximator, eqx.is_array)))
        refuse_huge("An approximator for each step", problem.horizon * size)
        fixed, (found, status) = True, _backward_induction(model, approximator, key, bool(progress))
    else:
        if iterations is not None and max_iterations is not None:
            raise ValueError("Give iterations or max_iterations, not both.")
        fixed = iterations is not None
        name, limit = ("iterations", iterations) if fixed else ("max_iterations", max_iterations)
        limit = _enough_sweeps(problem.gamma) if limit is None else as_count(name, limit)
        tol, limit = positive("residual_tol", residual_tol), to_device(limit, np.int32)
        budget = Budget(tol, limit, progress=bool(progress))
        found, status = _value_iteration(model, approximator, key, budget, np.bool_(fixed))
    if throw:
        details = status.details | {"residual": found.residual, "sweeps": found.iterations}
        least = FIRST_FAILURE if fixed else OUT_OF_ITERATIONS
        Status(status.code, details).raise_if_failed(describe, least=least)
    return found


def _averages(approximator: Approximator) -> bool:
    """Whether its values are weighted means of the targets, so that sweeps contract."""
    return isinstance(approximator, Local) and not overrides(approximator, Local, "__call__", "fit")


def _enough_sweeps(gamma: Any) -> Any:
    xp, gamma = array_module(gamma), stop_gradients(gamma)
    needed = xp.where(gamma < 1, _TIME_CONSTANTS / xp.maximum(1 - gamma, 1e-6), 0)
    return xp.maximum(needed, _DEFAULT_ITERATIONS).astype(np.int32)


class _Backups:
    """One solve, while it is traced. Loops carry only the arrays of an approximator."""

    def __init__(self, model: Sampled, first: Approximator, key: PRNGKeyArray) -> None:
        self.model, self.points = model, first.points
        step_key, self.start_key = jax.random.split(key)
        tables, mask, self.status = model.tables(step_key, self.points)
        # With the action first, each action's rows lie together.
        probs, self.states, rewards, terminated = jax.tree.map(
            lambda table: lax.collapse(table.swapaxes(0, 1), 0, 2), tables
        )
        R = (probs * rewards).sum(-1).reshape(mask.T.shape)
        self.largest_reward, self.R = magnitude(R), jnp.where(mask.T, R, -jnp.inf)
        self.weights = model.gamma * probs * ~terminated
        self._expectation = first._prepared_expectation(self.states, self.weights)
        self._fit = first._prepared_fit()
        self.first, self._static = eqx.partition(first, eqx.is_array)

    def whole(self, arrays: Approximator) -> Approximator:
        return eqx.combine(arrays, self._static)

    def values(self, arrays: Approximator, states: PyTree) -> Float[Array, " state"]:
        U = self.whole(arrays)
        return in_blocks(U, getattr(U, "_work", 64), states).astype(self.R.dtype)

    def expect(self, arrays: Approximator) -> Float[Array, " row"]:
        """The discounted value of what follows each action at each point."""
        return self._expectation(self.whole(arrays))

    def sweep(self, arrays: Approximator, later: Array) -> tuple[Approximator, Array]:
        """The refitted arrays, and their targets."""
        Q = self.R + later.reshape(self.R.shape)
        targets = functools.reduce(jnp.maximum, Q).astype(self.R.dtype)
        new = eqx.filter(self._fit(self.whole(arrays), targets), eqx.is_array)
        return jax.tree.map(lambda a, b: a.astype(b.dtype), new, self.first), targets

    def has_settled(self, old: _Sweep, new: _Sweep, before: Array) -> Bool[Array, ""]:
        """Whether a block of sweeps left each point where it was, on the scale of its backup."""
        targets, u = new.targets, unit_roundoff(new.targets.dtype)
        share, U = max(_DEFAULT_RESIDUAL, u) * _BLOCK, self.whole(new.arrays)
        step, drift = abs(targets - before), abs(targets - old.targets)
        best = (self.R + self.expect(new.arrays).reshape(self.R.shape)).argmax(0)[None]
        later = self._expectation(U.fit(abs(targets)) if _averages(U) else U)
        sizes = jnp.take_along_axis(abs(self.R) + abs(later).reshape(self.R.shape), best, 0)[0]
        moving = jnp.maximum(step, drift) > share * sizes
        if _averages(U):
            # Rounding can cycle for ever, and a value can fall towards 0.
            return ~moving.any() | (self.model.gamma**new.iterations <= share * u)
        # A fit spreads the rounding of its largest target. Unlike progress, that does not add up.
        step, drift = (jnp.where(moving, change, 0).max() for change in (step, drift))
        return (step <= share * magnitude(targets)) & (drift <= _NOISY_DRIFT * step)

    def has_diverged(self, targets: Array, initial: Array, sweeps: ArrayLike) -> Bool[Array, ""]:
        # At `gamma=1` a sum of discounts is the number of sweeps.
        reach = jnp.minimum(sweeps, 1 / (1 - self.model.gamma))
        earnable = magnitude(initial) + self.largest_reward * reach
        return ~(jnp.isfinite(targets).all() & (magnitude(targets) <= _DIVERGED * earnable))

    def solution(self, last: _Sweep, status: Status, policy: Agent) -> ApproximateSolution:
        starts, over = self.model.starts(self.start_key)
        gaps = self.values(last.arrays, self.points) - last.targets
        return ApproximateSolution(
            U=self.whole(last.arrays),
            policy=policy.policy(None),
            value=weighted_sum(~over, self.values(last.arrays, starts)) / len(over),
            residual=stop_gradients(last.residual),
            fit_error=magnitude(stop_gradients(gaps)),
            iterations=last.iterations,
            converged=status.converged,
            diverged=status.code == Failure.DIVERGED,
        )


@filter_jit
def _value_iteration(
    model: Sampled,
    first: Approximator,
    key: PRNGKeyArray,
    budget: Budget,
    fixed: Bool[ArrayLike, ""],
) -> tuple[ApproximateSolution, Status]:
    """Sweep in blocks. A `fixed` number of sweeps is tested for convergence only at its end."""
    backups, limit = _Backups(model, first, key), budget.max_iterations
    initial, is_local = backups.values(backups.first, backups.points), isinstance(first, Local)

    def sweep(_: Any, carry: tuple[Approximator, Array, Array]) -> Any:
        return *backups.sweep(carry[0], backups.expect(carry[0])), carry[1]

    def block(old: _Sweep, status: Status, _: Array) -> tuple[_Sweep, Status]:
        count = jnp.minimum(_BLOCK, limit - old.iterations)
        # Only the last two sweeps' targets matter, and copying them rivals a local sweep's work.
        early, new = jnp.maximum(count - 2, 0) * is_local, old.arrays
        if is_local:
            new = lax.fori_loop(0, early, lambda _, U: backups.sweep(U, backups.expect(U))[0], new)
        new, targets, before = lax.fori_loop(early, count, sweep, (new, old.targets, old.targets))
        last = _Sweep(new, targets, magnitude(targets - before), old.iterations + count)
        diverged = backups.has_diverged(targets, initial, last.iterations)
        status = status.unless_decided(diverged, Failure.DIVERGED)
        may_stop = status.running & (jnp.logical_not(fixed) | (last.iterations == limit))
        if budget.tol is not None:
            return last, status.unless_decided(may_stop & (last.residual <= budget.tol), CONVERGED)

        def tested(carry: tuple[_Sweep, Status]) -> tuple[_Sweep, Status]:
            settled = backups.has_settled(*stop_gradients((old, carry[0], before)))
            return carry[0], carry[1].unless_decided(settled, CONVERGED)

        # The test costs two sweeps, so it waits until the largest values are near their end.
        near = last.residual <= _NEAR * jnp.maximum(magnitude(targets), backups.largest_reward)
        return run_if(may_stop & near, tested, (last, status))

    start = _Sweep(backups.first, initial, jnp.asarray(jnp.inf, initial.dtype), jnp.int32(0))
    blocks = Budget(max_iterations=(limit - 1) // _BLOCK + 1, progress=budget.progress)
    last, status, _ = iterate(block, start, blocks, status=backups.status)
    return backups.solution(last, status, GreedyPolicy(model, backups.whole(last.arrays))), status


@filter_jit
def _backward_induction(
    model: Sampled, first: Approximator, key: PRNGKeyArray, progress: bool
) -> tuple[ApproximateSolution, Status]:
    """Backward induction from the final reward, which is taken as it is and not fitted."""
    backups, horizon = _Backups(model, first, key), model.problem.horizon or 0
    final = weighted_sum(backups.weights, model.finals(backups.states))

    def sweep(carry: tuple[Approximator, Array, Array], done: Array) -> Any:
        if progress:
            show_progress("solve", done / horizon, (done + 1) / horizon)
        later = jnp.where(done == 0, final, backups.expect(carry[0]))
        return (*backups.sweep(carry[0], later), carry[1]), carry[0]

    zeros = jnp.zeros_like(backups.R[0])
    (new, targets, before), each = lax.scan(
        sweep, (backups.first, zeros, zeros), jnp.arange(horizon)
    )
    if progress:
        close_progress(targets[0])
    diverged = backups.has_diverged(targets, final, horizon)
    status = backups.status.unless_decided(diverged, Failure.DIVERGED)
    status = status.unless_decided(True, CONVERGED)
    last = _Sweep(new, targets, magnitude(targets - before), jnp.int32(horizon))
    return backups.solution(last, status, TimedGreedyPolicy(model, backups.whole(each))), status

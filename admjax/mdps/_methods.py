"""How each solver moves from one Bellman backup to the next, and how it picks actions."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._numerics.arrays import unit_roundoff
from .._numerics.control import run_if
from .._numerics.linear import factorise_dominant
from .._numerics.xla.barriers import prevent_hoisting
from ._kernels import Actions, Dense, Scalar, Table, Values
from ._process import Process
from ._sweeps import Relaxation, relax, relax_fully, sweep_times

# Modified policy iteration sweeps a policy until its changes have shrunk this much, within a cap.
_SHRINK, _MOST_SWEEPS = 10, 96
_MOST_EXACT_SWEEPS = 10**5
# Up to the first size a linear solve beats sweeps outright; up to the second, slow sweeps.
_ALWAYS_FACTORISE, MOST_FACTORISED = 64, 4096


class Method(eqx.Module):
    """Value iteration: the next input is the last output. Subclasses do more in between."""

    # Whether the iterates are the book's, and so are never shifted.
    textbook: ClassVar[bool] = True
    # Whether the iterate that a user sees is the input of the last backup, not its output.
    shows_input: ClassVar[bool] = False

    def combine(self, Q: Table, process: Process) -> Values:
        """State values from action values."""
        return Q.max(1)

    def policy(self, Q: Table, slack: Scalar | Values) -> Actions | Table:
        """The lowest action within `slack` of the best."""
        return first_true(near_best(Q, slack))

    def extra_rounding(self, process: Process, size: Scalar) -> Scalar | float:
        """The rounding error of `combine`."""
        return 0.0

    def bonus(self, process: Process) -> Values | float:
        """The most that `combine` adds to the best action's value."""
        return 0.0


class Soft(Method):
    """Value iteration with an entropy bonus."""

    temperature: Scalar

    def combine(self, Q: Table, process: Process) -> Values:
        best, weights = self._weights(Q)
        return jnp.where(process.terminal, 0, best + self.temperature * jnp.log(weights.sum(1)))

    def policy(self, Q: Table, slack: Any = None) -> Table:
        _, weights = self._weights(Q)
        return weights / weights.sum(1, keepdims=True)

    def extra_rounding(self, process: Process, size: Scalar) -> Scalar:
        # Where no state has a choice, every logarithm is exactly 0.
        has_choice = ((~jnp.isneginf(process.R)).sum(1) > 1) & ~process.terminal
        bonus = has_choice.any() * self.temperature * 4 * (process.R.shape[1] + 2)
        return unit_roundoff(size.dtype) * (3 * size + bonus)

    def bonus(self, process: Process) -> Values:
        choices = jnp.where(process.terminal, 1, process.available.sum(1))
        return self.temperature * jnp.log(choices.astype(process.R.dtype))

    def _weights(self, Q: Table) -> tuple[Values, Table]:
        best, available = lax.stop_gradient(Q.max(1)), ~jnp.isneginf(Q)
        # Dividing minus infinity would make the temperature's derivative NaN.
        gaps = jnp.where(available, Q - best[:, None], 0) / self.temperature
        return best, jnp.where(available, jnp.exp(gaps), 0)


class GaussSeidel(Method):
    """Sweeps in place. The backup that follows each sweep only certifies it."""

    shows_input = True

    def sweep(self, process: Process, U: Values, floor: Values) -> Values:
        """Update the states in order, to no less than `floor`."""

        def update(state: Array, U: Values) -> Values:
            Q = process.R[state] + process.gamma * process.kernel.expect_from(U, state)
            best = jnp.maximum(Q.max(), floor[state])
            return U.at[state].set(jnp.where(process.terminal[state], 0, best))

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(U)), update, U)


class Modified(Method):
    """Sweeps the greedy policy between backups: `sweeps` times, or adaptively if `None`."""

    sweeps: Int[Array, ""] | None = None
    textbook = False

    def evaluate(
        self,
        follow: Callable[[], Process],
        U: Values,
        span: Scalar,
        goal: Scalar,
        slow: Bool[Array, ""],
        relax: Relaxation = relax,
    ) -> tuple[Values, Int[Array, ""]]:
        """Move `U` towards the chain's values. Also returns the work, in sweeps.

        Args:
            follow: Makes the chain. A rare linear solve has its own, so that sweeps need only a
                float32 copy.
            span: The spread of the last backup's changes.
            goal: The spread at which the solve will stop.
            slow: Whether sweeps have made little headway.
            relax: How to sweep adaptively.
        """
        chain = follow()
        if self.sweeps is not None:
            return sweep_times(chain, U, self.sweeps), self.sweeps
        if can_factorise(chain) and _is_tiny(chain):
            return _direct(chain, U), jnp.int32(_MOST_EXACT_SWEEPS)
        U, sweeps = relax(chain, U, jnp.maximum(span / _SHRINK, goal / 2), _MOST_SWEEPS)
        if can_factorise(chain):
            U = run_if(
                slow & is_slow(sweeps), lambda U: _direct(prevent_hoisting(follow(), U), U), U
            )
        return U, sweeps

    def may_skip(self, process: Process) -> bool:
        """Whether to try backups alone first: wide rows often mix at once, and are slow to copy."""
        return self.sweeps is None and isinstance(process.kernel, Dense) and not _is_tiny(process)


class Exact(Modified):
    """Policy iteration: evaluates each policy in full."""

    shows_input = True

    def may_skip(self, process: Process) -> bool:
        return False

    def evaluate(
        self,
        follow: Callable[[], Process],
        U: Values,
        span: Scalar,
        goal: Scalar,
        slow: Bool[Array, ""],
        relax: Relaxation = relax,
    ) -> tuple[Values, Int[Array, ""]]:
        chain = follow()
        if can_factorise(chain):
            return _direct(chain, U), jnp.int32(_MOST_EXACT_SWEEPS)
        return relax_fully(chain, U, _MOST_EXACT_SWEEPS), jnp.int32(_MOST_EXACT_SWEEPS)


def is_slow(work: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether an adaptive evaluation used all its sweeps."""
    return work >= _MOST_SWEEPS


def can_factorise(process: Process) -> bool:
    """Whether linear solves are direct. A sparse model is never made dense for them."""
    return isinstance(process.kernel, Dense) and len(process.R) <= MOST_FACTORISED


def factorise(chain: Process) -> Callable[[Values, bool], Values]:
    """A function of `b` and `transposed` that solves `(I - gamma T) x = b` for a dense chain."""
    assert isinstance(chain.kernel, Dense)
    T = jnp.where(chain.terminal[:, None], 0, chain.kernel.rows)
    return factorise_dominant(jnp.eye(len(T), dtype=T.dtype) - chain.gamma * T)


def tie_share(dtype: Any) -> float:
    """Values that differ by at most this share of their size tie, under every criterion."""
    return max(4 * unit_roundoff(dtype), 1e-11)


def near_best(Q: Table, slack: Scalar | Values) -> Bool[Array, "s a"]:
    """The actions that tie for best."""
    return (Q.max(1) - slack)[:, None] <= Q


def first_true(flags: Bool[Array, "s a"]) -> Actions:
    """The lowest flagged action of each state."""
    return lax.argmax(flags, 1, jnp.int32)


def best_actions(Q: Table) -> Actions:
    """The strictly best action of each state."""
    return lax.argmax(Q, 1, jnp.int32)


def _is_tiny(process: Process) -> bool:
    return len(process.R) <= _ALWAYS_FACTORISE


def _direct(chain: Process, U: Values) -> Values:
    """Solving for the correction refines whatever accuracy `U` already has."""
    solve, discounted = factorise(chain), chain.gamma < 1

    def refine(_: Array, U: Values) -> Values:
        return jnp.where(chain.terminal, 0, U + solve(chain.sweep(U) - U, False))

    # With no discount, a free cycle would keep for good the rounding of a far larger `U`.
    return lax.fori_loop(0, jnp.where(discounted, 1, 2), refine, jnp.where(discounted, U, 0))

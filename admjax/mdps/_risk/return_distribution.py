"""The distribution of a policy's return, by distributional dynamic programming."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import array_module, is_traced, stop_gradients, to_device
from ..._numerics.control import select
from ..._numerics.ties import tie_share
from ..._numerics.xla.batching import in_any_member
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem, TimedPolicy
from ...core._errors import as_count, raise_if, refuse_large
from ...core._interfaces import Policy
from ...core._pytrees import summary
from ...models import DiscreteMDP, to_sparse
from ...models._checks import Table, as_array, refuse
from ...models._mdp import require_finite
from .._methods.policy_evaluation import policy_evaluation
from .._model.policies import as_table
from .._model.reading import final_values
from .._solve.options import horizon_of
from .atoms import Atoms, Moves, back_up
from .chain import MOST_STEPS, Chain, places_of, steps_needed

# By default the states have this many atoms in all, within limits for each.
_ALL_ATOMS, _LEAST_ATOMS, _MOST_ATOMS = 2**16, 256, 4096
# With no horizon, a derivative can go through this many steps.
_MOST_DIFFERENTIATED = 2**14


class ReturnDistribution(eqx.Module):
    """The returns that a policy may earn from the start, and their probabilities.

    Its methods take one number or an array of them.

    Attributes:
        returns: In rising order. Under `jit`, `vmap` or `grad`, some have probability 0.
        value: The mean return, as `evaluate` gives it.
        error_bound: The furthest that a true return is from the one that stands for it. So it
            bounds the error of every quantile and CVaR, and of `value`. The probabilities have
            their own rounding, so at a level where the quantile jumps, either side may be given.
    """

    returns: Float[Array, " atom"]
    probs: Float[Array, " atom"]
    value: Float[Array, ""]
    error_bound: Float[Array, ""]

    __repr__ = summary

    def cdf(self, amount: Any) -> Float[Array, "..."]:
        """The chance of a return of at most `amount`."""
        xp, returns, probs, amount = self._with("amount", amount)
        chance = xp.where(returns <= amount[..., None], probs, 0).sum(-1)
        return to_device(xp.where(xp.isnan(amount), np.nan, chance), self.probs.dtype)

    def quantile(self, level: Any) -> Float[Array, "..."]:
        """The least return that is not exceeded with a chance of `level`: the value at risk."""
        xp, returns, probs, level = self._with("level", level)
        found = xp.take_along_axis(returns, self._atom_at(xp, probs, level), -1)[..., 0]
        return to_device(found, self.probs.dtype)

    def cvar(self, level: Any) -> Float[Array, "..."]:
        """The conditional value at risk: the mean of the worst `level` of the returns.

        At 0.05 that is the worst twentieth, and at 1 all of them.
        """
        xp, returns, probs, level = self._with("level", level)
        at = self._atom_at(xp, probs, level)
        worse = xp.where(xp.indices(probs.shape)[-1] < at, probs, 0)
        last, chance = (xp.take_along_axis(x, at, -1)[..., 0] for x in (returns, probs))
        chance = xp.where(level < 1, level - worse.sum(-1), chance)
        mean = ((worse * returns).sum(-1) + chance * last) / xp.where(level > 0, level, 1)
        return to_device(xp.where(worse.any(-1), mean, last), self.probs.dtype)

    def _atom_at(self, xp: Any, probs: Any, level: Any) -> Int[Array, "... 1"]:
        """The first possible atom that brings the total to `level`, or else the last."""
        possible, level = probs > 0, level[..., None]
        reaches = probs.cumsum(-1) >= level * (1 - tie_share(self.probs.dtype))
        reaches &= possible & (level < 1)
        last = probs.shape[-1] - 1 - possible[..., ::-1].argmax(-1)
        return xp.where(reaches.any(-1), reaches.argmax(-1), last)[..., None]

    def _with(self, name: str, given: Table) -> tuple[Any, ...]:
        """NumPy or JAX, the atoms with an axis in front for each of `given`'s, and `given`."""
        if self.probs.ndim != 1:
            raise ValueError("This holds a batch of distributions. Call its methods under vmap.")
        array, xp = as_array(name, given), array_module(self, given)
        if name == "level":
            outside = ~((array >= 0) & (array <= 1))
            refuse(outside, lambda *at: f"level must be from 0 to 1, not {array[at]:g}.")
            raise_if(outside.any(), lambda: "level must be from 0 to 1.")
        # An amount is rounded as the returns were, so that it can equal one.
        numbers = self.returns, self.probs, array.astype(self.probs.dtype)
        returns, probs, array = (xp.asarray(x, float if xp is np else None) for x in numbers)
        shape = *array.shape, len(probs)
        return xp, xp.broadcast_to(returns, shape), xp.broadcast_to(probs, shape), array


def return_distribution(
    mdp: FiniteProblem, policy: Policy, *, horizon: int | None = None, atoms: int | None = None
) -> ReturnDistribution:
    """The distribution of a policy's discounted return, `Z(s) = r + gamma Z(s')`, from the start.

    It is what the `.returns` of `rollout` are drawn from, with `r` the reward of each outcome. The
    returns from each state are kept on an even grid over their range, and those in one cell merge
    at their mean. While no two share a cell, the answer is exact. With no horizon, episodes are
    followed until the discount makes the rest negligible, or until all but 1e-10 of them have
    ended; the bound does not cover those. Quantiles and CVaR are differentiable in the model and in
    the policy's probabilities.

    Args:
        policy: As for `policy_evaluation`.
        horizon: The number of steps; by default the problem's own, or else a `TimedPolicy`'s.
        atoms: The cells of each grid; by default 256 to 4096, and more for fewer states. Twice as
            many take twice as long, and about halve `error_bound`.

    Example:
        >>> import admjax as adm
        >>> coin = adm.problems.bernoulli_bandit([0.5])
        >>> heads = adm.mdps.return_distribution(coin, [0], horizon=3)
        >>> heads.returns.tolist(), heads.probs.tolist(), float(heads.cvar(0.5))
        ([0.0, 1.0, 2.0, 3.0], [0.125, 0.375, 0.375, 0.125], 0.75)
    """
    require_finite(mdp)
    default = min(max(_ALL_ATOMS // mdp.n_states, _LEAST_ATOMS), _MOST_ATOMS)
    atoms = default if atoms is None else as_count("atoms", atoms, least=2)
    table, horizon = as_table(mdp, policy), horizon_of(mdp, horizon)
    horizon = horizon or (table.horizon if isinstance(table, TimedPolicy) else None)
    model = mdp if isinstance(mdp, DiscreteMDP) else to_sparse(mdp)
    places = places_of(model, table)
    size = 6 * len(places) * atoms * model.gamma.dtype.itemsize
    refuse_large(f"{atoms} atoms for each of {len(places):,} outcomes", size, "Lower atoms.")

    # The evaluation checks the model and the policy, and that the returns do not diverge.
    exact = policy_evaluation(model, table, horizon=horizon)
    found, steps = _compiled(model, table, places, exact, horizon, atoms)
    raise_if(
        (horizon is None) & (array_module(steps).asarray(steps) > MOST_STEPS),
        lambda: (
            f"The returns still change after {MOST_STEPS:,} steps. Give horizon=, or lower gamma."
        ),
    )
    if is_traced(found):
        return found
    returns, probs = np.asarray(found.returns), np.asarray(found.probs)
    returns, probs = (to_device(x[probs > 0], probs.dtype) for x in (returns, probs))
    return ReturnDistribution(returns, probs, found.value, found.error_bound)


@filter_jit
def _compiled(
    model: Any, policy: Any, places: Any, exact: Any, horizon: int | None, atoms: int
) -> tuple[ReturnDistribution, Int[Array, ""]]:
    if horizon is None:
        # Beginning with the values keeps the mean exact. A dead end is never reached.
        chain = Chain(model, policy, places, jnp.where(jnp.isfinite(exact.U), exact.U, 0))
        steps, tail = steps_needed(stop_gradients(chain), atoms)
        taken = jnp.where(steps > MOST_STEPS, 0, steps)
    else:
        chain, tail = Chain(model, policy, places, final_values(model).astype(exact.U.dtype)), 0
        steps = taken = jnp.int32(horizon)
    first = _from_start(chain, taken, atoms=atoms, most=horizon or _MOST_DIFFERENTIATED)
    bound = lax.stop_gradient(jnp.maximum(first.moved()[0] + tail, exact.error_bound))
    return ReturnDistribution(first.means[0], first.probs[0], exact.value, bound), steps


def _backed_up(chain: Chain, steps: Array, atoms: int, loop: Callable[..., Atoms]) -> Atoms:
    model, timed = chain.model, isinstance(chain.policy, TimedPolicy)
    moves = None if timed else chain.moves()

    def step(done: Array, later: Atoms) -> Atoms:
        return back_up(later, moves or chain.moves(steps - 1 - done), model.gamma, model.n_states)

    by_state = loop(steps, step, Atoms.certain(chain.final, atoms))
    states = jnp.arange(model.n_states, dtype=jnp.int32)
    starts = Moves(jnp.zeros_like(states), states, model.start, jnp.zeros_like(model.start))
    return back_up(by_state, starts, jnp.ones_like(model.gamma), 1)


@eqx.filter_custom_jvp
def _from_start(chain: Chain, steps: Array, *, atoms: int, most: int) -> Atoms:
    return _backed_up(chain, steps, atoms, functools.partial(lax.fori_loop, 0))


@_from_start.def_jvp
def _from_start_jvp(primals: Any, tangents: Any, *, atoms: int, most: int) -> tuple[Atoms, Atoms]:
    """The grids move from step to step, so there is no fixed point to differentiate."""
    chain, steps = primals
    raise_if(steps > most, lambda: f"A derivative can follow {most:,} steps. Give horizon=.")
    loop = functools.partial(_reversible_loop, math.isqrt(most - 1) + 1)
    return eqx.filter_jvp(lambda x: _backed_up(x, steps, atoms, loop), (chain,), (tangents[0],))


def _reversible_loop(side: int, steps: Array, step: Callable[..., Atoms], first: Atoms) -> Atoms:
    """Up to `side ** 2` steps. Reverse mode keeps the atoms of only `2 * side` of them."""

    def repeated(body: Callable[..., Atoms], stride: int) -> Callable[..., Atoms]:
        @jax.checkpoint
        def if_due(atoms: Atoms, done: Array) -> tuple[Atoms, None]:
            def run(atoms: Atoms) -> Atoms:
                return select(done < steps, body(done, atoms), atoms)

            return lax.cond(in_any_member(done < steps), run, lambda same: same, atoms), None

        offsets = stride * jnp.arange(side, dtype=jnp.int32)
        return lambda done, atoms: lax.scan(if_due, atoms, done + offsets)[0]

    return repeated(repeated(step, 1), side)(0, first)

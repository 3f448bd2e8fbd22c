"""The passes of a finite model over the steps: forward-backward, and Viterbi's."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.arrays import is_traced, take
from ..._numerics.bins import sums_by_index
from ..._numerics.control import select
from ..._numerics.slices import increment, item, write
from ..._numerics.summation import absorbed
from ..._numerics.ties import first_best
from ..._numerics.wide import LOWEST, Wide, widened
from ..._numerics.xla.one_kernel import as_one_kernel
from ..._numerics.xla.programs import jit
from ...core import replace
from ...core._errors import refuse_large
from ...models import DiscreteMDP, DiscretePOMDP, SparseMDP
from ...models._checks import decode_underflow
from ...models._pomdp import corrected
from .endings import ENDINGS, allowed_states
from .sequences import Steps

# `T` by `[s, a, k]`, where `k` is the next state or a slot of a sparse row; `O`; and `start`.
Tables = dict[str, Any]
Successors = Int[Array, "s a k"] | None

# The quick pass adds `_FLOOR` to each prediction, and may owe this much of the likelihood to it.
_FLOOR, _MOST_OWED = 1e-150, 1e-8


class Chain(NamedTuple):
    """A model's tables, arranged so that a step reads one block of each.

    Attributes:
        sensor: The chance of each `row` from each state. A row is an action, a reading and an
            ending. A missing reading has the chance 1.
    """

    probs: Float[Array, "a s k"]
    successors: Int[Array, "a s k"] | None
    sensor: Float[Array, "row s"]
    start: Float[Array, " s"]

    @classmethod
    def of(cls, tables: Tables, successors: Successors, terminal: Bool[Array, " s"]) -> "Chain":
        sensor = jnp.pad(tables["O"].mT, [(0, 0), (1, 0), (0, 0)], constant_values=1)
        sensor = jnp.where(allowed_states(terminal)[None, None], sensor[:, :, None], 0)
        probs, successors = jax.tree.map(lambda x: x.swapaxes(0, 1), (tables["T"], successors))
        return cls(probs, successors, lax.collapse(sensor, 0, 3), tables["start"])

    def row(self, step: Steps) -> Int[Array, "..."]:
        first = step.action * (len(self.sensor) // len(self.probs))
        return first + (step.observation + 1) * len(ENDINGS) + step.ending

    def at_targets(self, action: Array, values: Array) -> Array:
        """For each of an action's outcomes, the value of the state that it reaches."""
        if self.successors is None:
            return values[None]
        return take(values, item(self.successors, action))

    def into_targets(self, action: Array, values: Array, *, largest: bool = False) -> Array:
        """The sum, or the largest, of the values of the outcomes that reach each state."""
        if self.successors is None:
            return values.max(0) if largest else values.sum(0)
        combine = jax.ops.segment_max if largest else jax.ops.segment_sum
        return combine(values.ravel(), item(self.successors, action).ravel(), len(values))

    def as_tables(self, moves: Array, readings: Array, starts: Array) -> Tables:
        """Numbers in the shapes of `probs`, `sensor` and `start`, in those of the model."""
        readings = readings.reshape(len(self.probs), -1, len(ENDINGS), len(starts))[:, 1:].sum(2).mT
        return {"T": moves.swapaxes(0, 1), "O": readings, "start": starts}


def stored_mdp(model: DiscretePOMDP) -> DiscreteMDP | SparseMDP:
    """The model's MDP, with any overflow of a sparse one moved into its rows."""
    mdp = model.mdp
    if isinstance(mdp, DiscreteMDP) or mdp.overflow is None:
        return mdp
    size = mdp.R.size * (mdp.probs.shape[-1] + mdp.overflow.width)
    refuse_large("Padding the model's rows to the widest", 16 * size)
    with jax.ensure_compile_time_eval():
        probs, reached, paid = _all_outcomes(mdp)
    paid = paid if mdp._pays_by_outcome else mdp.rewards
    return replace(mdp, successors=reached, probs=probs, rewards=paid, overflow=None)


def tables_of(model: DiscretePOMDP) -> tuple[Tables, Successors, Bool[Array, " s"]]:
    """The arguments of `Chain.of`."""
    mdp, start = stored_mdp(model), model.start
    if not is_traced(start):
        start = np.asarray(start)
        if ((start > 0) & (start < 2 * np.finfo(start.dtype).tiny)).any():
            with jax.ensure_compile_time_eval():
                mantissa, exponent = jax.device_get(decode_underflow(jnp.asarray(start)))
            start = np.ldexp(mantissa.astype(float), exponent)
    probs, successors = (
        (mdp.T, None) if isinstance(mdp, DiscreteMDP) else (mdp.probs, mdp.successors)
    )
    return {"T": probs, "O": model.O, "start": start}, successors, model.terminal


def quick_counts(chain: Chain, steps: Steps) -> tuple[Tables, Array, Bool[Array, ""]]:
    """Expected counts in plain float64, the log-likelihood, and whether they are right.

    A state whose probability underflowed could not be brought back by later evidence. So the
    forward pass keeps a floor under every state, and can only overstate the likelihood. The
    backward pass has no floor and can only understate it. If they agree, both are right.
    """

    def passes(chain: Chain, steps: Steps, rows: Array, arriving: Array | None) -> Any:
        def forward(belief: Array, inputs: Any) -> tuple[Array, Any]:
            action, row, first = inputs
            moved = chain.into_targets(action, belief[:, None] * item(chain.probs, action))
            joint = (jnp.where(first, chain.start, moved) + _FLOOR) * item(chain.sensor, row)
            scale = 1 / joint.sum()
            return joint * scale, (joint * scale, scale)

        def backward(carry: Any, inputs: Any) -> tuple[Any, None]:
            (later, moves, readings, starts), (at, action, row, first, real) = carry, inputs
            ahead = later * item(chain.sensor, row) * item(scales, at)
            before = jnp.where(first, 0, item(beliefs, jnp.maximum(at - 1, 0)))
            moves = increment(moves, action, by=before[:, None] * chain.at_targets(action, ahead))
            readings = increment(readings, row, by=later * item(beliefs, at))
            starts += jnp.where(first & real, ahead, 0)
            if arriving is None:
                later = (item(chain.probs, action) * chain.at_targets(action, ahead)).sum(1)
            else:
                later = (ahead[:, None] * item(arriving, action)).sum(0)
            return (jnp.where(first, 1, later), moves, readings, starts), None

        inputs = steps.action, rows, steps.first
        beliefs, scales = lax.scan(forward, chain.start, inputs)[1]
        zeros = map(jnp.zeros_like, (chain.probs, chain.sensor, chain.start))
        inputs = jnp.arange(len(rows), dtype=jnp.int32), *inputs, steps.real
        last = jnp.ones_like(chain.start), *zeros
        return lax.scan(backward, last, inputs, reverse=True)[0][1:], scales

    # A sum over the first axis is the one that XLA vectorises.
    arriving = chain.probs.mT if chain.successors is None else None
    sums, scales = as_one_kernel(passes, chain, steps, chain.row(steps), arriving)
    counts = chain.as_tables(sums[0] * chain.probs, sums[1], sums[2] * chain.start)
    owed = (steps.first & steps.real).sum() - counts["start"].sum()
    agree = abs(owed) < _MOST_OWED + len(scales) * 1e-13
    log_likelihood = -_log_product(jnp.where(steps.real, scales, 1))
    return counts, log_likelihood, agree & (scales < 1 / _FLOOR).all()


def careful_counts(chain: Chain, steps: Steps) -> tuple[Tables, Array]:
    """Expected counts and each step's log-likelihood, in any precision and whatever underflows."""
    beliefs, log_likelihoods, moves = smoothed(chain, steps, counting=True)
    readings = sums_by_index(chain.row(steps), beliefs, len(chain.sensor))
    starts = sums_by_index((steps.first & steps.real).astype(jnp.int32), beliefs, 2)[1]
    counts = chain.as_tables(moves, readings, starts)
    return jax.tree.map(lambda count: jnp.maximum(count, 0), counts), log_likelihoods


def smoothed(
    chain: Chain, steps: Steps, *, counting: bool = False
) -> tuple[Float[Array, "step s"], Float[Array, " step"], Any]:
    """Each state given all the readings, the log-likelihoods, and the expected moves if asked.

    The forward pass gives each probability an exponent of its own, as the filter does. The backward
    pass needs only `P(s | s', readings so far)`, and what underflows there cannot matter.
    """

    def passes(chain: Chain, steps: Steps) -> Any:
        def forward(belief: Wide, step: Steps) -> tuple[Wide, Any]:
            moved = select(
                step.first, widened(chain.start), widened(*_flows(chain, belief, step)[1:])
            )
            new, chance = corrected(moved, item(chain.sensor, chain.row(step)))
            return new, (belief, chance)

        def backward(carry: Any, inputs: Any) -> tuple[Any, Array]:
            (after, tally), (step, belief) = carry, inputs
            flows, totals, _ = _flows(chain, belief, step)
            shares = flows / chain.at_targets(step.action, jnp.where(totals > 0, totals, 1))
            pairs = jnp.where(step.first, 0, shares * chain.at_targets(step.action, after))
            if tally:
                total, pending = (item(part, step.action) for part in tally)
                sums = zip(tally, absorbed(total, pending + pairs), strict=True)
                tally = [write(part, (step.action,), new) for part, new in sums]
            before = jnp.where(step.first, belief.at_scale(0), pairs.sum(1))
            return (before / before.sum(), tally), after

        last, (beliefs, chances) = lax.scan(forward, widened(chain.start), steps)
        carry = last.at_scale(0), [jnp.zeros_like(chain.probs)] * 2 * counting
        (_, tally), beliefs = lax.scan(backward, carry, (steps, beliefs), reverse=True)
        return beliefs, chances, tally

    beliefs, chances, tally = as_one_kernel(passes, chain, steps)
    return beliefs, jnp.where(steps.real, chances.log(), 0), tally[0] if counting else None


def viterbi(chain: Chain, steps: Steps, skipped: int) -> tuple[Int[Array, " step"], Array]:
    """The likeliest states of one sequence, and what each step adds to their log probability.

    If the first state is `skipped`, it is summed over, and the path begins at the second.
    """
    if skipped and len(steps.first) > 1:
        action = steps.action[1]
        start = chain.into_targets(action, chain.start[:, None] * item(chain.probs, action))
        chain, steps = (
            chain._replace(start=start),
            steps._replace(first=steps.first.at[1].set(True)),
        )
    probs = chain.probs
    if chain.successors is not None:
        # A row may list a state twice.
        same = chain.successors[..., None] == chain.successors[..., None, :]
        probs = (same * probs[..., None, :]).sum(-1)
    logs = Chain(jnp.log(probs), chain.successors, jnp.log(chain.sensor), jnp.log(chain.start))

    def passes(logs: Chain, steps: Steps) -> Any:
        def forward(scores: Array, step: Steps) -> tuple[Array, Any]:
            moves = scores[:, None] + item(logs.probs, step.action)
            moved = logs.into_targets(step.action, moves, largest=True)
            new = jnp.where(step.first, logs.start, moved) + item(logs.sensor, logs.row(step))
            return new - new.max(), (scores, new.max())

        def backward(state: Array, inputs: Any) -> tuple[Array, Array]:
            step, scores = inputs
            leads = logs.at_targets(step.action, jnp.arange(len(scores)) == state)
            moves = jnp.where(leads, item(logs.probs, step.action), -jnp.inf).max(1)
            return first_best(scores + jnp.where(step.first, 0, moves)), state

        last, (scores, gains) = lax.scan(forward, logs.start, steps)
        return lax.scan(backward, first_best(last), (steps, scores), reverse=True)[1], gains

    return as_one_kernel(passes, logs, steps)


def _log_product(factors: Float[Array, " n"]) -> Float[Array, ""]:
    """The sum of their logarithms, with one logarithm for each block of them."""
    mantissas, exponents = widened(factors)
    blocks = jnp.pad(mantissas, (0, -len(factors) % 16), constant_values=1).reshape(16, -1)
    return jnp.log(math.prod(jnp.unstack(blocks))).sum() + math.log(2) * exponents.sum(dtype=float)


def _flows(chain: Chain, belief: Wide, step: Steps) -> tuple[Array, Array, Array]:
    """The chance of each outcome, their sums by next state, and the exponents of those sums."""
    probs, column = item(chain.probs, step.action), Wide(*(part[:, None] for part in belief))
    ranks = jnp.where(probs != 0, column.rank(), 2 * LOWEST)
    top = chain.into_targets(step.action, ranks, largest=True)
    top = jnp.where(top < LOWEST, 0, top)
    flows = probs * column.at_scale(chain.at_targets(step.action, top))
    return flows, chain.into_targets(step.action, flows), top


@jit
def _all_outcomes(mdp: SparseMDP) -> Any:
    return jax.vmap(jax.vmap(mdp.outcomes))(*jnp.indices(mdp.R.shape, jnp.int32))

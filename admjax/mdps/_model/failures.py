"""The ways in which a solve can fail, and the error that says so."""

import enum
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from ...core import FiniteProblem
from ...core._errors import name_of
from ...core._iteration import (
    CONVERGED,
    FIRST_FAILURE,
    OUT_OF_ITERATIONS,
    OUT_OF_TIME,
    RUNNING,
    Status,
)
from ...models._operators import Scalar


class Code(enum.IntEnum):
    """In order: fine, short of the tolerance, no finite answer, and not a valid question."""

    RUNNING = RUNNING
    CONVERGED = CONVERGED
    OUT_OF_ITERATIONS = OUT_OF_ITERATIONS
    OUT_OF_TIME = OUT_OF_TIME
    IMPRECISE = FIRST_FAILURE
    COARSE_GAIN = enum.auto()
    OVERFLOW = enum.auto()
    TOO_LONG = enum.auto()
    ENDLESS = enum.auto()
    UNBOUNDED = enum.auto()
    RUNAWAY = enum.auto()
    IGNORED_DEAD_END = enum.auto()
    UNEARNED = enum.auto()
    BAD_GAMMA = enum.auto()
    BAD_START = enum.auto()
    BAD_ROW = enum.auto()
    BAD_REWARD = enum.auto()
    NO_ACTION = enum.auto()
    BAD_FINAL = enum.auto()
    UNLIKE_MODELS = enum.auto()
    BAD_POLICY = enum.auto()
    BAD_VALUES = enum.auto()
    BAD_OPTION = enum.auto()
    UNLIKE_STAGES = enum.auto()
    BAD_DURATION = enum.auto()
    BAD_RADIUS = enum.auto()
    BAD_INTERVALS = enum.auto()


_OTHER_CRITERIA = (
    "Use average=True for the reward per step, horizon= for a fixed number of steps, or gamma < 1."
)
_MESSAGES = {
    Code.OUT_OF_ITERATIONS: "Not converged: the residual is still {number:.3g} after the last "
    "iteration. Raise max_iterations, or pass throw=False and read .converged.",
    Code.IMPRECISE: "Not converged: rounding in {dtype} keeps the error from being certified "
    "below {number:.3g}. Loosen tol{wider}.",
    Code.COARSE_GAIN: "Not converged: rounding in {dtype} leaves the gain uncertain by "
    "{number:.3g}, because the chain mixes slowly or its rewards differ widely in size. Solve it "
    "outside jit and vmap, where linear solves take over{wider}.",
    Code.OVERFLOW: "The values are too large for {dtype}. Scale the rewards down{wider}.",
    Code.TOO_LONG: "The episodes last too long to add up in {dtype}. Use gamma < 1{wider}.",
    Code.ENDLESS: "The values diverge at gamma=1: from {state} the episode never ends and "
    "rewards never stop, at least by some chance. If the start can avoid a dead end that only "
    f"costs, give that start as start=. {_OTHER_CRITERIA}",
    Code.UNBOUNDED: "The values diverge at gamma=1: from {state} a cycle earns reward for ever. "
    f"{_OTHER_CRITERIA}",
    Code.RUNAWAY: "The values diverge at gamma=1: from {state}, long episodes weigh so much that "
    "the total has no limit. Use an aversion nearer 0 or milder models, horizon=, or gamma < 1.",
    Code.IGNORED_DEAD_END: "At gamma=1, {state} may lead to a dead end that costs for ever, which "
    "an agent that seeks risk would not avoid. Use horizon=, or gamma < 1.",
    Code.UNEARNED: "At gamma=1 the sweeps settled on values that no policy earns, held up by a "
    "cycle through {state}. Use solve or policy_iteration, which approach from below.",
    Code.BAD_GAMMA: "The model is not valid: gamma must be in [0, 1], not {number:g}.",
    Code.BAD_START: "The model is not valid: start must be non-negative and sum to 1.",
    Code.BAD_ROW: "The model is not valid: at {state}, {action}, the probabilities must be "
    "non-negative, sum to 1 and lead to states that exist, even those of probability 0. "
    "admjax.check(problem) says which.",
    Code.BAD_REWARD: "The model is not valid: the reward at {state}, {action} is not finite.",
    Code.NO_ACTION: "The model is not valid: {state} has no available action and is not terminal.",
    Code.BAD_FINAL: "The model is not valid: the final reward of {state} is not finite.",
    Code.UNLIKE_MODELS: "The models must share gamma, terminal states and available actions, but "
    "model {number:.0f} differs from model 0.",
    Code.UNLIKE_STAGES: "The stage must have the gamma and the terminal states of step 0.",
    Code.BAD_DURATION: "The model is not valid: at {state}, {action}, the duration must be "
    "positive and finite, and no rate may be negative.",
    Code.BAD_POLICY: "The policy is not valid at {state}: it must choose among the available "
    "actions, with probabilities that sum to 1.",
    Code.BAD_RADIUS: "radius must be at least 0, but is not at {state}, {action}.",
    Code.BAD_INTERVALS: "No probabilities fit the bounds at {state}, {action}: lower must not be "
    "above upper, and 1 must lie between their sums.",
    Code.BAD_VALUES: "The value given for {state} is not finite.",
    Code.BAD_OPTION: "tol, residual_tol and temperature must be positive, and the other options "
    "finite.",
}


def new_status(code: Code = Code.RUNNING, number: Any = 0) -> Status:
    """A status with the details that the messages name."""
    details = {"state": jnp.int32(0), "action": jnp.int32(0), "number": jnp.float32(number)}
    return Status(jnp.int32(code.value), details)


@np.errstate(over="ignore")
def host_status(code: Code, number: float = 0, state: int = 0) -> Status:
    """The same in NumPy, which compiles nothing."""
    details: Any = {"state": np.int32(state), "action": np.int32(0), "number": np.float32(number)}
    return Status(np.int32(code.value), details)  # pyright: ignore[reportArgumentType]


def blank_if_invalid(status: Status, arrays: PyTree) -> PyTree:
    """NaN in place of the answers to a question that was not valid."""
    invalid = status.code >= Code.BAD_GAMMA.value
    return jax.tree.map(lambda x: jnp.where(invalid, jnp.nan, x), arrays)


def bound_or_infinity(status: Status, bound: Scalar) -> Scalar:
    """`bound`, or infinity if there is no finite answer to bound."""
    return jnp.where((status.code >= Code.OVERFLOW.value) | jnp.isnan(bound), jnp.inf, bound)


def raise_failure(
    problem: FiniteProblem,
    status: Status,
    dtype: Any,
    anytime: bool = False,
    mesh: Mesh | None = None,
) -> None:
    """Raise unless the solve converged or, if it is `anytime`, merely fell short."""
    least = Code.OVERFLOW if anytime else Code.OUT_OF_ITERATIONS
    describe = functools.partial(_describe, problem.states, problem.actions, jnp.dtype(dtype).name)
    status.raise_if_failed(describe, least=least, mesh=mesh)


def _describe(
    states: Sequence[Hashable], actions: Sequence[Hashable], dtype: str, status: Status
) -> str:
    step, model = (int(status.details.get(name, -1)) for name in ("step", "model"))
    place = f"At step {step}: " * (step >= 0) + f"In model {model}: " * (model >= 0)
    return place + _MESSAGES[Code(int(status.code))].format(
        state=name_of("state", states, status.details["state"]),
        action=name_of("action", actions, status.details["action"]),
        number=float(status.details["number"]),
        dtype=dtype,
        wider=" or switch on jax_enable_x64" if dtype == "float32" else "",
    )

"""The rules of `check_contract`, and how it reports a broken one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree, UInt32

from ..._numerics.xla.programs import filter_jit
from .._errors.arguments import name_of_pair
from .._interfaces.finite import FiniteProblem
from .._interfaces.problem import Problem

# The chance of a false alarm in each of five comparisons: observations, and steps and starts by
# two paths.
FALSE_ALARM = 1e-6 / 5


class Rule(NamedTuple):
    """What must hold, and what to do if it does not."""

    statement: str
    remedy: str


FIELDS = Rule(
    "A problem must have two spaces and a discount",
    "Use adm.Discrete or adm.Box for the spaces (in a game, tuples with one per player), and "
    "one number in [0, 1] for gamma.",
)
COMPILES_ONCE = Rule(
    "New numbers must not compile again",
    "Declare numbers with eqx.field(converter=jnp.asarray), and write methods, not closures.",
)
TRACES = Rule(
    "The methods must run under jit and vmap",
    "Use jax.numpy and jnp.where on states, actions and fields, not NumPy, if, int or float.",
)
PURE = Rule(
    "The same key must give the same result",
    "Take all randomness from the key or the declared noise, and keep no state outside the state.",
)
AGREES = Rule(
    "Calls under jit and vmap must agree with plain calls",
    "Do not depend on whether a value is traced, or on Python state that tracing freezes.",
)
SPACES = Rule(
    "Observations must lie in observation_space",
    "Widen the space, bound the state, or define observe to return one array in the space.",
)
SENSOR = Rule(
    "observation_log_prob must be the logarithm of the chance that observe gives an observation",
    "Compute both from one method that gives the probabilities.",
)
MASKS = Rule(
    "available must flag each discrete action, and offer one unless the state is terminal",
    "Return a Boolean vector with one flag for each action, or None for a Box.",
)
STEPS = Rule(
    "step must return a state, one finite reward per player and one Boolean flag",
    "Return (state, reward, terminated) for one instance; callers vmap.",
)
TYPES = Rule(
    "States and observations must keep their structure, shapes and types",
    "Give the arrays from reset and from step the same explicit dtypes.",
)
TERMINATED = Rule(
    "terminated must agree with is_terminal",
    "Return self.is_terminal(next_state) as the flag.",
)
ABSORBS = Rule(
    "A terminal state must absorb and pay 0",
    "Where the state is terminal, return (state, 0, True) with jnp.where; loops do the resetting.",
)
GRADIENTS = Rule(
    "The gradient of step must be finite",
    "Guard the inputs of sqrt, log and division with jnp.where, and use scan, not while_loop.",
)
OUTCOMES = Rule(
    "outcomes must give probabilities that sum to 1, states in range and finite rewards",
    "Correct outcomes, or rule the case out with available or is_terminal.",
)
START = Rule(
    "start must be a distribution over the states",
    "Give n_states probabilities that sum to 1.",
)
SAMPLES = Rule(
    "Samples must follow outcomes and start",
    "Inherit reset and step from FiniteProblem, so that the dynamics have one definition.",
)


def require(holds: Any, rule: Rule, fault: str) -> None:
    """Raise unless `holds`."""
    if not holds:
        raise broken(rule, fault)


def require_each(holds: Any, rule: Rule, describe: Callable[..., str]) -> None:
    """Raise with `describe(*index)` for the first false entry of `holds`."""
    if not np.all(holds):
        raise broken(rule, describe(*np.unravel_index(np.argmin(holds), np.shape(holds))))


@functools.cache
def compiled(rule: Rule, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `jit`, where any error of the problem's own code breaks `rule`."""
    # These programs run once, so tuning them costs more than it saves.
    jitted = filter_jit(function, compiler_options={"xla_backend_optimization_level": 0})

    def run(*arguments: Any) -> Any:
        try:
            return jitted(*arguments)
        except AssertionError:
            raise
        except Exception as error:
            summary = str(error).partition("\n")[0].rstrip(".")
            raise broken(rule, f"tracing raises {type(error).__name__} ({summary})") from error

    return run


def place(problem: Problem, state: PyTree, action: Any) -> str:
    """A state and an action in words, with labels where there are any."""
    if isinstance(problem, FiniteProblem):
        return name_of_pair(problem.states, problem.actions, state, action)
    if isinstance(action, tuple):
        action = tuple(own.tolist() for own in action)
    return f"state {jax.tree.map(lambda leaf: leaf.tolist(), state)}, action {action}"


def random_words(rng: np.random.Generator, *shape: int) -> UInt32[np.ndarray, "*shape 2"]:
    """The bits of independent keys. Drawing them on the host compiles nothing."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(words: UInt32[Any, "*shape 2"]) -> PRNGKeyArray:
    """Keys made of these bits."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def broken(rule: Rule, fault: str) -> AssertionError:
    """The error for a rule, given what went wrong and where."""
    return AssertionError(f"{rule.statement}, but {fault}. {rule.remedy}")

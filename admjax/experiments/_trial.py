"""One method at one point of the sweep with one seed, and what is measured of it."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .. import rl
from .._front import evaluate, solve
from ..core import Agent, learn, rollout
from ..core._interfaces import require_problem
from ..models import DiscretePOMDP
from . import _calls
from ._config import Config, Settings, arguments_of, axes_of
from ._models import build

# Vectors that are worth a row for each entry. Others, such as a value for each state, are not.
_VECTORS = {"value", "standard_error", "probs", "expected_utilities", "total_reward"}
# The same config must give the same numbers.
_TIMINGS = {"seconds"}


class Series(NamedTuple):
    """A measure by step, if it has steps, and then by index."""

    values: Array
    steps: Array | None = None


class Outcome(NamedTuple):
    """What a trial leaves."""

    metrics: dict[str, Series]
    policy: Any


def problem_at(config: Config, settings: Settings) -> Any:
    """The model, whose settings may be traced."""
    arguments = arguments_of("problem", config["problem"], settings)
    return build(arguments.pop("name", None) or arguments.pop("file"), arguments)


def is_seeded(config: Config, label: str) -> bool:
    """Whether the method's numbers depend on the seed."""
    method = config["methods"][label]
    if "rollout" in config or _calls.needs_key([method, axes_of(config, label)]):
        return True
    if "agent" in method:
        return "learn" in config
    return _calls.takes_key(_calls.resolve(method["solver"]))


def agent_at(config: Config, label: str, settings: Settings, problem: Any, key: Any) -> Any:
    """The method's agent or, in a game, one for each player."""
    require_problem(problem)
    arguments = arguments_of(label, config["methods"][label], settings)
    if isinstance(name := arguments.pop("agent"), list):
        return tuple(_calls.built(name, problem, key))
    agent, spaces = _calls.call(name, arguments, problem, key), problem.action_space
    if not isinstance(agent, Agent):
        raise ValueError(f"{name!r} is not an agent. If it is a solver, write solver = {name!r}.")
    return (agent,) * len(spaces) if isinstance(spaces, tuple) else agent


def trial(
    config: Config, label: str, settings: Settings, problem: Any, key: PRNGKeyArray
) -> Outcome:
    """Solve or learn, then judge the policy. It can be traced wherever the method can."""
    metrics: dict[str, Series] = {}
    if "solver" in (method := config["methods"][label]):
        arguments = arguments_of(label, method, settings)
        solver = arguments.pop("solver")
        if inspect.unwrap(_calls.resolve(solver)) is solve and isinstance(problem, DiscretePOMDP):
            solver = "pomdps.anytime_search"  # so that its reach does not depend on the sweep
        result = _calls.call(solver, arguments, problem, key)
        metrics, policy = _measured(result), getattr(result, "policy", None)
    else:
        policy = agent_at(config, label, settings, problem, key)
        if "learn" in config:
            metrics, policy = _learned(problem, policy, key, **config["learn"])
    if config.keys() & {"rollout", "evaluate"}:
        if policy is None:
            raise ValueError("The solver gives no policy for [rollout] or [evaluate].")
        if "rollout" in config:
            runs = rollout(problem, policy, key=jax.random.fold_in(key, 1), **config["rollout"])
            metrics["rollout_value"] = Series(runs.value)
            metrics["rollout_standard_error"] = Series(runs.standard_error)
        if "evaluate" in config:
            metrics["exact_value"] = Series(evaluate(problem, policy, **config["evaluate"]).value)
    if not metrics:
        raise ValueError("The solver's result has no number to report.")
    return Outcome(metrics, policy if config["save_policies"] else None)


def _learned(problem: Any, agent: Any, key: PRNGKeyArray, regret: bool, **options: Any) -> Outcome:
    result = learn(problem, agent, key=key, **options)
    history = result.history
    curves = {"total_reward": history.total_reward}
    curves |= {"regret": rl.regret(problem, result)} if regret else {}
    steps = (history.steps if "steps" in options else history.episodes)[0]
    policy = jax.tree.map(lambda leaf: leaf[0] if eqx.is_array(leaf) else leaf, result.policy)
    return Outcome({name: Series(curve[0], steps) for name, curve in curves.items()}, policy)


def _measured(result: Any) -> dict[str, Series]:
    """A result's single numbers and chosen vectors, and the curves of its history."""
    if not (fields := _numbers(result)) and _is_number(result):
        fields = {"value": result}
    metrics = {
        name: Series(value)
        for name, value in fields.items()
        if np.ndim(value) == 0 or name in _VECTORS
    }
    for name, curve in _numbers(getattr(result, "history", None)).items():
        if np.ndim(curve) == 1:
            metrics[f"history_{name}"] = Series(curve, np.arange(len(curve)))  # pyright: ignore[reportArgumentType]
    return metrics


def _numbers(record: Any) -> dict[str, Any]:
    names = getattr(record, "_fields", ())
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
    fields = {name: getattr(record, name) for name in names if name[0] != "_"}
    return {n: value for n, value in fields.items() if _is_number(value) and n not in _TIMINGS}


def _is_number(value: Any) -> bool:
    return eqx.is_array(value) or isinstance(value, int | float)

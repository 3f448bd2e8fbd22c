"""Grouping trials into jobs, each of which is one compiled batch where the method allows."""

import contextlib
import hashlib
import itertools
import json
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from .._numerics.xla.programs import jit
from ..core import batch
from ._config import Config, Settings, axes_of
from ._trial import Outcome, is_seeded, problem_at, trial

# A killed run loses at most one batch.
_MOST_TRIALS = 4096


class Trial(NamedTuple):
    """`point` numbers the method's settings. `seed` is `None` if nothing is random."""

    point: int
    settings: Settings
    seed: int | None


class Job(NamedTuple):
    """Trials of one method that differ only in their seeds and real numbers.

    `name`, and each trial's entry in `parts`, stand for all that decides its numbers. So stored
    work outlives a change to the rest of the config.
    """

    name: str
    label: str
    trials: Sequence[Trial]
    parts: Sequence[str]
    batched: Sequence[str]


def jobs_of(config: Config) -> list[Job]:
    """All of the work, in an order that the config alone decides."""
    return [job for label in config["methods"] for job in _jobs(config, label)]


def _jobs(config: Config, label: str) -> Iterator[Job]:
    axes = axes_of(config, label)
    batched = [name for name, each in axes.items() if all(type(value) is float for value in each)]
    seeds = config["seeds"] if is_seeded(config, label) else [None]
    groups: dict[str, list[Trial]] = {}
    for point, values in enumerate(itertools.product(*axes.values())):
        settings = dict(zip(axes, values, strict=True))
        fixed = repr([value for name, value in settings.items() if name not in batched])
        groups.setdefault(fixed, []).extend(Trial(point, settings, seed) for seed in seeds)
    shared = _unswept(config, label)
    for trials in groups.values():
        for first in range(0, len(trials), _MOST_TRIALS):
            chunk = trials[first : first + _MOST_TRIALS]
            parts = [_name(label, [shared, one.settings, one.seed]) for one in chunk]
            yield Job(_name(label, parts), label, chunk, parts, batched)


def _unswept(config: Config, label: str) -> str:
    """A name for what all of a method's trials share. The folder checks a model file's content."""
    tables = {"problem": config["problem"] | {"file": None}, label: config["methods"][label]}
    fixed = {f"{owner}.{n}": value for owner, table in tables.items() for n, value in table.items()}
    fixed = {name: value for name, value in fixed.items() if name not in config["sweep"]}
    learning = config.get("learn") if "agent" in tables[label] else None
    judging = [config.get(key) for key in ("rollout", "evaluate", "save_policies")]
    return _name(label, [fixed, learning, judging])


def _name(label: str, content: Any) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return f"{label}.{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def run_one(config: Config, label: str, one: Trial) -> Outcome:
    """A trial on its own, with concrete numbers."""
    problem, key = problem_at(config, one.settings), jax.random.key(one.seed or 0)
    with _ending_on_interrupt():
        return trial(config, label, one.settings, problem, key)


@contextlib.contextmanager
def _ending_on_interrupt() -> Iterator[None]:
    """A POMDP's search answers Ctrl-C with its best so far, which must not pass for finished."""
    handler, heard = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def note(*details: Any) -> None:
        try:
            handler(*details)
        except KeyboardInterrupt as interrupt:
            heard.append(interrupt)
            raise

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if heard:
        raise heard[0]


def as_batch(config: Config, job: Job, mesh: Mesh | None = None) -> Callable[[], Outcome] | None:
    """A call that gives the job's outcomes along a first axis; `None` if it needs the host."""
    if len(job.trials) == 1:
        return None
    first = job.trials[0].settings
    varies = any(name.startswith("problem.") for name in job.batched)
    shared, rest = eqx.partition(None if varies else problem_at(config, first), eqx.is_array)

    # The trace that shows whether it can be traced is kept for the batch.
    @jit
    def one(numbers: Settings, seed: Any, shared: Any) -> Outcome:
        settings = first | numbers
        problem = problem_at(config, settings) if varies else eqx.combine(shared, rest)
        return trial(config, job.label, settings, problem, jax.random.key(seed))

    numbers = {name: np.array([each.settings[name] for each in job.trials]) for name in job.batched}
    seeds = np.array([each.seed or 0 for each in job.trials])
    example = jax.tree.map(lambda column: column[0], (numbers, seeds))
    try:
        jax.eval_shape(lambda *each: one(*each), *example, shared)
    except (TypeError, ValueError):
        # A fault of the config's own comes up again, with its numbers, in the first lone trial.
        return None
    return lambda: batch(lambda *each: one(*each), (0, 0, None), mesh=mesh)(numbers, seeds, shared)

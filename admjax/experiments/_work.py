"""Finished jobs on disk, until all are done. Only the release that stored them reads them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from ..io import load, save
from ._jobs import Job
from ._trial import Outcome, Series


def pieces_of(jobs: list[Job]) -> set[str]:
    """The name of every file that these jobs may store."""
    names = [name for job in jobs for name in (job.name, *job.parts)]
    return {name + suffix for name in names for suffix in (".adm", ".policy.adm")}


def is_stored(work: Path, name: str) -> bool:
    """Whether a whole job, or a part of one, is done."""
    return (work / f"{name}.adm").exists()


def store_part(work: Path, part: str, outcome: Outcome) -> None:
    """A policy has a file of its own, since not every one can be loaded without `like`."""
    if outcome.policy is not None:
        save(work / f"{part}.policy.adm", outcome.policy)
    save(work / f"{part}.adm", {name: tuple(series) for name, series in outcome.metrics.items()})


def store_batch(work: Path, job: Job, outcomes: Outcome) -> None:
    """The outcomes of all of a job's trials, along a first axis."""
    if outcomes.policy is not None:
        policies = _mapped(jax.device_get, outcomes.policy)
        for at, part in enumerate(job.parts):
            policy = _mapped(lambda leaf, at=at: jax.device_put(leaf[at]), policies)
            save(work / f"{part}.policy.adm", policy)
    store_part(work, job.name, outcomes._replace(policy=None))


def stored_metrics(work: Path, job: Job) -> Iterator[dict[str, Series]]:
    """Those of each trial, on the host."""
    if not is_stored(work, job.name):
        return (_loaded_metrics(work, part) for part in job.parts)
    metrics = _loaded_metrics(work, job.name)
    return (_mapped(lambda leaf, at=at: leaf[at], metrics) for at in range(len(job.parts)))


def move_policy(work: Path, part: str, path: Path) -> None:
    """There is none if the trial gave none, or if a run that was cut short has moved it."""
    if (stored := work / f"{part}.policy.adm").exists():
        path.parent.mkdir(exist_ok=True)
        stored.replace(path)


def _loaded_metrics(work: Path, name: str) -> dict[str, Series]:
    stored = jax.device_get(load(work / f"{name}.adm"))
    return {metric: Series(*series) for metric, series in stored.items()}


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: function(leaf) if eqx.is_array(leaf) else leaf, tree)

"""Running a config: each finished piece of work is stored before the next begins.

With several processes, all run the batches, and one alone sees the folder.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from .._numerics.xla.mesh import as_automatic
from ..core._devices import failing_together, first_message
from ..core._errors import message_of
from . import _work
from ._config import Config, read_config
from ._folder import WORK, claim, clear_work, is_finished, require_claim
from ._jobs import Job, Trial, as_batch, jobs_of, run_one
from ._report import Record, write_figures, write_table
from ._trial import agent_at, problem_at


def run(
    config: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    progress: bool = False,
    mesh: Mesh | None = None,
) -> Path:
    """Run the experiment in a TOML file, or finish it, and give the path of its table.

    It runs on the host, in JAX's present precision. The manual's Experiments page has the keys.

    Args:
        config: The file.
        out: The folder for the results: a new one, or one that this config was run into before.
        progress: Whether to show a progress bar.
        mesh: Devices to share each batch among. If they belong to several processes, all make this
            call, and the one with the first device writes the folder.

    Raises:
        ValueError: If the config is not valid, or `out` holds something else.
        RuntimeError: If a method fails. Finished work is kept.
    """
    path, out, mesh = Path(config), Path(out), None if mesh is None else as_automatic(mesh)
    with failing_together(mesh):
        try:
            resolved = read_config(path)
            jobs = jobs_of(resolved)
            _check_constructors(resolved, jobs)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from None
    _require_one_config(mesh, resolved)
    work, pieces = out / WORK, _work.pieces_of(jobs)
    _by_the_writer(mesh, claim, out, resolved, pieces)
    if not _by_the_writer(mesh, is_finished, out):
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        hidden = not (progress and is_writer(mesh))
        display = {"console": Console(stderr=True), "transient": True, "disable": hidden}
        with Progress(*columns, redirect_stdout=False, **display) as bar:
            task = bar.add_task("", total=sum(len(job.trials) for job in jobs))
            for job in jobs:
                bar.update(task, description=job.label)
                _run_job(resolved, job, work, lambda count: bar.advance(task, count), mesh)
        _by_the_writer(mesh, _write_results, resolved, jobs, out)
    _by_the_writer(mesh, clear_work, out, pieces)
    return out / "results.csv"


def _check_constructors(config: Config, jobs: list[Job]) -> None:
    """Build the models and agents with concrete numbers, which their constructors check."""
    key = jax.random.key(0)
    for job in jobs:
        # The valid range of a real number is an interval, so the ends of a sweep stand for it.
        points = [each.settings for each in job.trials]
        ends = [pick(points, key=lambda s, n=n: s[n]) for n in job.batched for pick in (min, max)]
        for settings in ends or points[:1]:
            problem = problem_at(config, settings)
            if "agent" in config["methods"][job.label]:
                agent_at(config, job.label, settings, problem, key)


def _run_job(
    config: Config, job: Job, work: Path, advance: Callable[[int], None], mesh: Mesh | None
) -> None:
    def alone(part: str, one: Trial) -> None:
        if not _work.is_stored(work, part):
            with _locating_errors(job.label, one):
                _work.store_part(work, part, run_one(config, job.label, one))

    if _by_the_writer(mesh, _work.is_stored, work, job.name):
        return advance(len(job.trials))
    if not _by_the_writer(mesh, _work.is_stored, work, job.parts[0]):
        with _locating_errors(job.label):
            if together := as_batch(config, job, mesh):
                _by_the_writer(mesh, _work.store_batch, work, job, together())
                return advance(len(job.trials))
    for part, one in zip(job.parts, job.trials, strict=True):
        _by_the_writer(mesh, alone, part, one)
        advance(1)


@contextlib.contextmanager
def _locating_errors(label: str, one: Trial | None = None) -> Iterator[None]:
    """Say which method failed and, outside a batch, at which settings."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        settings = {} if one is None else one.settings | {"seed": one.seed}
        place = ", ".join(f"{name} = {v!r}" for name, v in settings.items() if v is not None)
        where = f" at {place}" if place else ""
        raise RuntimeError(f"methods.{label} failed{where}: {message_of(error)}") from error


def _write_results(config: Config, jobs: list[Job], out: Path) -> None:
    require_claim(out, config)
    records = []
    for job in jobs:
        measured = _work.stored_metrics(out / WORK, job)
        for one, part, metrics in zip(job.trials, job.parts, measured, strict=True):
            records.append(Record(job.label, one, metrics))
            seed = "" if one.seed is None else f".seed{one.seed}"
            point = f".point{one.point}" if one.settings else ""
            _work.move_policy(out / WORK, part, out / "policies" / f"{job.label}{point}{seed}.adm")
    order = list(config["methods"])
    records.sort(key=lambda record: (order.index(record.label), record.trial.point))
    write_figures(out / "figures", config, records)
    write_table(out / "results.csv", config["sweep"], records)


def is_writer(mesh: Mesh | None) -> bool:
    """Whether this process has the mesh's first device."""
    return mesh is None or mesh.devices.flat[0].process_index == jax.process_index()


def _by_the_writer(mesh: Mesh | None, action: Callable[..., object], *arguments: object) -> bool:
    """Act in one process. All get the truth of its result, or its error."""
    with failing_together(mesh):
        answer = is_writer(mesh) and bool(action(*arguments))
    if mesh is None or not mesh.is_multi_process:
        return answer
    return bool(first_message(mesh, "yes" if answer else ""))


def _require_one_config(mesh: Mesh | None, config: Config) -> None:
    """Refuse to mix the work of processes that read different files."""
    if mesh is not None and mesh.is_multi_process:
        own = hashlib.sha256(repr(config).encode()).hexdigest()
        first = first_message(mesh, own)
        with failing_together(mesh):
            if own != first:
                raise ValueError(f"Process {jax.process_index()} was given another config.")

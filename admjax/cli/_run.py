"""`admjax run`, on every device of one process or of a cluster."""

import csv
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh
from rich.console import RenderableType

from .. import experiments
from ..experiments._folder import is_finished
from ..experiments._run import is_writer
from ..experiments._summary import summarize
from ._arguments import Run, UsageError
from ._output import Page, counted


def experiment(command: Run) -> str:
    """Run the config. Only the process that writes the folder has anything to say."""
    _join_cluster(command)
    mesh = Mesh(jax.devices(), ("devices",)) if jax.device_count() > 1 else None
    before = is_finished(Path(command.out))
    table = experiments.run(
        command.config, out=command.out, progress=sys.stderr.isatty(), mesh=mesh
    )
    if not is_writer(mesh):
        return ""
    lines = [f"{'Nothing was run: the' if before else 'The'} results are in {table}."]
    if importlib.util.find_spec("matplotlib") is None and not before:
        lines.append("No figures were drawn. For them: pip install 'admjax[plot]'")
    page = Page()
    return page.render(*_tables(page, table.parent), "", *map(page.text, lines))


def _tables(page: Page, out: Path) -> Iterator[RenderableType]:
    try:
        summary = summarize(out)
    except (LookupError, ValueError, csv.Error):  # as after a spreadsheet has saved it
        yield "results.csv has been changed since the run, so it cannot be summarised."
        return
    yield page.text(summary.title, "bold")
    for title, headings, rows, n_labels in summary.sections:
        yield from ("", page.text(title, "bold"))
        yield page.table(headings, rows, range(n_labels, len(headings)))
    for method, count in summary.unconverged.items():
        warning = f"{counted(count, 'trial')} of {method} did NOT converge."
        yield from ("", page.text(warning, "bold red"))


def _join_cluster(command: Run) -> None:
    address, count, index = given = command.coordinator, command.processes, command.process_id
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise UsageError(f"--coordinator takes HOST:PORT, not {address!r}.")
    if count is not None and index is not None and not 0 <= index < count:
        raise UsageError(f"--process-id must be from 0 to below --processes {count}, not {index}.")
    if command.distributed:
        try:
            jax.distributed.initialize(*given)
        except ValueError as error:
            raise ValueError(
                f"No cluster was detected: {error} Give --coordinator, --processes and "
                "--process-id."
            ) from None
    elif None not in given:
        jax.distributed.initialize(*given, cluster_detection_method="deactivate")
    elif given != (None, None, None):
        raise UsageError(
            "Give all of --coordinator, --processes and --process-id, or add --distributed to "
            "detect the rest."
        )

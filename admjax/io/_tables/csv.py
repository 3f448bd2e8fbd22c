"""A table of outcomes, or a log of transitions, in delimited text."""

from typing import Any

from ...models import SparseMDP
from ...models._records import fit_log, from_outcomes, quoted, read_sheet


def read_csv(text: str, keywords: dict[str, Any]) -> SparseMDP:
    """The model in a file. With no column of probabilities, each row is a step that was seen."""
    columns = read_sheet(text)
    if "probability" in columns:
        return from_outcomes(columns, keywords)
    # Counting the rows of a table whose probabilities have some other heading would be wrong.
    doubtful = [columns.roles["step"]] if "step" in columns and "episode" not in columns else []
    for at in columns.unknown + doubtful:
        heading = quoted(columns.headings[at])
        raise columns.header_error(
            f"The header has no column named probability. If that is {heading}, rename it. If the "
            "rows are a log of steps, read them with admjax.models.from_log."
        )
    return fit_log(columns, keywords)

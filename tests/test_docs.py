"""The examples in the manual run as written."""

import re
from pathlib import Path

import pytest
from sweeps import thorough_but

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


@pytest.mark.parametrize(
    "page",
    thorough_but([page for page in PAGES if blocks(page, "python")], ["README.md", "solvers.md"]),
)
def test_the_examples_run(page, float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("drone.csv").write_text(blocks(page, "csv"))
    names = {"__name__": __name__}
    exec(compile(blocks(page, "python"), page, "exec"), names)
    assert "adm" in names

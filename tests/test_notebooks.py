"""The notebooks are stored ready to read. `.ci/run` executes them."""

import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
MACHINE_PATH = re.compile(r"(?<![\w.:/)])/[a-zA-Z][\w.-]+/[\w.-]+|\b[A-Z]:\\\\\w|site-packages")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_holds_one_clean_run(path):
    assert path.stat().st_size <= 300_000
    notebook = json.loads(path.read_text("utf-8"))
    assert set(notebook["metadata"]) == {"kernelspec", "language_info"}

    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell["metadata"] for cell in cells), "It holds timestamps."

    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    figures = [o["data"].pop("image/png") for o in outputs if "image/png" in o.get("data", {})]
    assert figures
    assert not MACHINE_PATH.findall(json.dumps(cells).replace("\\n", " "))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_listed_and_its_links_lead_somewhere(path):
    assert f"]({path.name})" in (FOLDER / "README.md").read_text("utf-8")
    links = re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))", path.read_text("utf-8"))
    assert [link for link in links if not (FOLDER / link).exists()] == []

"""The examples in the manual run as written, and print what it shows."""

import pytest
from examples import EXAMPLE, PAGES, agrees, run
from sweeps import thorough_but

WITH_EXAMPLES = {page.name: page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))}


@pytest.mark.parametrize("page", thorough_but(list(WITH_EXAMPLES), ["README.md"]))
def test_the_examples_print_what_is_shown(page, float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example, printed in run(WITH_EXAMPLES[page]):
        shown = example["shown"] or ""
        assert agrees(shown, printed, figures=not example["varies"]), f"{shown}\n!=\n{printed}"


def test_an_outdated_output_is_noticed():
    assert agrees("value 1.24, bound 2e-06", "value  1.25, bound 7e-06")
    assert not agrees("value 1.24", "value 1.27")
    assert not agrees("3 states", "4 states")
    assert not agrees("bound 2e-06", "bound 0.01")
    assert agrees("return 480", "return 500", figures=False)
    assert not agrees("listen 1", "open 1", figures=False)

"""The manual's examples: run them, renew the outputs shown, or hand them to a type checker.

python tests/examples.py renew docs/tutorial.md
python tests/examples.py extract FOLDER [PAGE ...]
"""

import contextlib
import io
import math
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The figures of "one run" depend on the machine, as those of training do.
EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```\n"
    r'(?:\n```text title="Output(?P<varies> of one run)?"\n(?P<shown>.*?)```\n)?',
    re.DOTALL,
)
NUMBER = re.compile(r"-?\d+(?:\.(\d*))?(e[-+]\d+)?")


def run(page):
    """Each example of a page with what it printed. They share their names, and write files here."""
    text, names = page.read_text("utf-8"), {"__name__": __name__}
    for name, body in re.findall(r'```\w+ title="(\w+\.\w+)"\n(.*?)```', text, re.DOTALL):
        Path(name).write_text(body, "utf-8")
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start("code"))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(lines_before + example["code"], str(page), "exec"), names)
        yield example, printed.getvalue()


def agrees(shown, printed, *, figures=True):
    """Whether the words are the same, and the numbers too but for rounding."""
    words = ["".join(NUMBER.sub("#", text).split()) for text in (shown, printed)]
    pairs = zip(NUMBER.finditer(shown), NUMBER.finditer(printed), strict=True)
    return words[0] == words[1] and (not figures or all(_is_close(*pair) for pair in pairs))


def _is_close(shown, printed):
    first, second = float(shown[0]), float(printed[0])
    if shown[2] and abs(first) < 1e-3:  # an error or a bound, whose size is what it shows
        return abs(second) <= 10 * abs(first) + 1e-12
    last_place = 10.0 ** -len(shown[1]) if shown[1] else 0
    return math.isclose(first, second, rel_tol=1e-3, abs_tol=1.01 * last_place)


def renew(page):
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list(run(page))
    for example, printed in reversed(results):
        output = f'\n```text title="Output{example["varies"] or ""}"\n{printed}```\n'
        end = example.end("code") + len("```\n")
        text = text[:end] + (output if printed else "") + text[example.end() :]
    page.write_text(text, "utf-8")


def extract(page, folder):
    """Write a page's examples as a script, each on the lines that it has in the page."""
    text, script = page.read_text("utf-8"), ""
    for example in EXAMPLE.finditer(text):
        gap = text.count("\n", 0, example.start("code")) - script.count("\n")
        script += "\n" * gap + example["code"]
    folder.mkdir(exist_ok=True)
    (folder / f"page_{page.stem.replace('-', '_')}.py").write_text(script, "utf-8")


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    paths = [Path(path).resolve() for path in paths]
    if command == "renew":
        for page in paths:
            renew(page)
    else:
        for page in paths[1:] or PAGES:
            extract(page, paths[0])

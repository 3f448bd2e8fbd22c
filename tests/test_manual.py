"""The manual names only what exists, and its catalogue is whole."""

import operator
import re
from pathlib import Path

import pytest

import admjax as adm

DOCS = Path(__file__).parent.parent / "docs"


def rows(page):
    lines = (DOCS / page).read_text("utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]


def test_the_map_of_the_book_has_every_chapter_and_only_names_that_exist():
    chapters = []
    by_chapter = (row for row in rows("book.md") if len(row) == 3 and row[1].startswith("`"))
    for chapter, package, names in by_chapter:
        chapters += map(int, chapter.split()[:1])
        exported = getattr(adm, package.strip("`")).__all__
        assert {name.strip("`") for name in names.split(", ")} <= set(exported)
    assert chapters == list(range(2, 28))


@pytest.mark.parametrize("page", sorted(page.name for page in DOCS.glob("*.md")))
def test_qualified_names_exist(page):
    text = (DOCS / page).read_text("utf-8")
    packages = "|".join(path.parent.name for path in DOCS.parent.glob("admjax/[a-z]*/*.pyi"))
    for name in re.findall(rf"`(?:adm\.|(?=(?:{packages})\.))(\w+(?:\.\w+)?)", text):
        operator.attrgetter(name)(adm)


def test_the_catalogue_lists_each_problem_once():
    tables = (DOCS / "problems.md").read_text("utf-8").split("## Conventions")[0]
    assert sorted(re.findall(r"(?m)^\| `(\w+)` \|", tables)) == sorted(adm.problems.__all__)

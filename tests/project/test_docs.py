"""Every page's examples run, in order, and print what the page shows."""

import re

import pytest

from tests.support.examples import HAS_COMPILER, ROOT
from tests.support.pages import BLOCK, run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_examples(page, tmp_path, capsys):
    if page.name == "ascend-c.md" and not HAS_COMPILER:
        pytest.skip("there is no C++ compiler")
    run_examples(page.read_text(encoding="utf-8"), page, capsys, tmp_path)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if path.suffix == ".md" else []
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose)
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [(path, anchor) for path, anchor in targets if not path.exists() or anchor not in anchors(path)] == []


def test_the_index_lists_every_page():
    index = (ROOT / "docs" / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES if page.name != "README.md" and f"({page.name})" not in index] == []

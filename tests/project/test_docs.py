"""Every page's examples run, in order, and print what the page shows."""

import re

import pytest

from tests.support.examples import HAS_COMPILER, ROOT
from tests.support.pages import BLOCK, run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, capsys):
    if page.name == "ascend-c.md" and not HAS_COMPILER:
        pytest.skip("there is no C++ compiler")
    run_examples(page.read_text(encoding="utf-8"), page, capsys, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

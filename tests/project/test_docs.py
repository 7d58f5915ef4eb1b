"""Every page's examples run, in order, and print what the page shows.

A `python` block is executed, and so is each `$ npusim` line of a `console` block, where `...` stands for any text.
A block opened with `file=NAME` is saved under that name. Other blocks are only for reading.
"""

import re
import shlex
import shutil

import pytest

from npusim.cli import main
from tests.support.examples import HAS_COMPILER, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def shows(shown, printed):
    pieces = [re.escape(" ".join(piece.split())) for piece in shown.split("...")]
    return re.fullmatch(".*?".join(pieces), " ".join(printed.split())) is not None


def run_command(command, shown, capsys, folder):
    words = shlex.split(command, comments=True)
    redirect = words[-1] if words[-2:-1] == [">"] else None
    assert words[0] == "npusim", command
    capsys.readouterr()
    status = main(words[1 : -2 if redirect else None])
    out, err = capsys.readouterr()
    if redirect:
        (folder / redirect).write_text(out, encoding="utf-8")
        out = ""
    assert status == 0 or "error" in shown, f"{command}\n{out}{err}"
    assert not shown.strip() or shows(shown, out + err), f"{command}\n{out}{err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    if page.name == "ascend-c.md" and not HAS_COMPILER:
        pytest.skip("there is no C++ compiler")
    for folder in ("programs", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__docs__"}
    for block in BLOCK.finditer(text):
        language, name, body = block.groups()
        if name:
            (tmp_path / name).write_text(body, encoding="utf-8")
        elif language == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(3)) + body, str(page), "exec"), namespace)
        elif language == "console":
            for session in re.split(r"^\$ ", body.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, _, shown = session.partition("\n")
                run_command(command, shown, capsys, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []

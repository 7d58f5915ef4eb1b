"""Running the examples in a page of the manual.

A `python` block is executed, and so is each `$ npusim` line of a `console` block, where `...` stands for any text.
A block opened with `file=NAME` is saved under that name. Other blocks are only for reading.
"""

import re
import shlex
import shutil
from contextlib import chdir

from npusim.cli import main
from tests.support.examples import ROOT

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


def run_examples(text, origin, capsys, folder):
    for shipped in ("programs", "configs"):
        shutil.copytree(ROOT / shipped, folder / shipped)
    namespace = {"__name__": "__docs__"}
    with chdir(folder):
        for block in BLOCK.finditer(text):
            language, name, body = block.groups()
            if name:
                (folder / name).write_text(body, encoding="utf-8")
            elif language == "python":
                exec(compile("\n" * text.count("\n", 0, block.start(3)) + body, str(origin), "exec"), namespace)
            elif language == "console":
                for session in re.split(r"^\$ ", body.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                    command, _, shown = session.partition("\n")
                    run_command(command, shown, capsys, folder)

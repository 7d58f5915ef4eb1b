"""The bundled example programs, for `list` and `copy`."""

import re
from pathlib import Path

from npusim.files.bundled import PROGRAMS
from npusim.files.documents import load_yaml
from npusim.files.reading import read_text
from npusim.runner.paths import files_of

_IMPORT = re.compile(r"^(?:from|import) (\w+)", re.MULTILINE)


def examples() -> dict[str, Path]:
    """Each run file by its name, such as `matmul` or `large/matmul_4096`."""
    found = {path.relative_to(PROGRAMS).with_suffix("").as_posix(): path for path in PROGRAMS.rglob("*.yaml")}
    return {name: found[name] for name in sorted(found, key=lambda name: (name.rpartition("/")[0], name))}


def example_name(written: str) -> str:
    """The name in `Matmul` or `programs/matmul.yaml`."""
    return written.lower().removeprefix("programs/").removesuffix(".yaml")


def headline(path: Path) -> str:
    """The first sentence of the comment that opens a file."""
    comment = re.match(r"(#.*\n)*", read_text(path))
    text = " ".join(line.lstrip("# ") for line in comment[0].splitlines()) if comment else ""
    return re.split(r"(?<=\.) (?=[A-Z0-9`])", text)[0].removesuffix(".")


def needed_by(example: Path) -> list[Path]:
    """A run file, followed by the files that it names and the neighbours that its kernels import."""
    needed = list(dict.fromkeys(file.resolve() for file in files_of(load_yaml(example))))
    for path in needed:  # which grows as it goes
        if path.suffix == ".py":
            neighbours = (path.with_name(f"{module}.py") for module in _IMPORT.findall(read_text(path)))
            needed.extend(file for file in neighbours if file.is_file() and file not in needed)
    return needed

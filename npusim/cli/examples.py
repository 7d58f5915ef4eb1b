"""The bundled example programs, for `list` and `copy`."""

import re
from collections.abc import Iterator
from pathlib import Path

from npusim.files.bundled import PROGRAMS
from npusim.files.documents import load_yaml
from npusim.files.reading import read_text

_IMPORT = re.compile(r"^(?:from|import) (\w+)", re.MULTILINE)
_FILE_NAME = re.compile(r"(.+\.(?:py|pto|npy|yaml))(?::\w+)?")


def examples() -> dict[str, Path]:
    """Each run file by its name, such as `matmul` or `large/matmul_4096`."""
    found = {path.relative_to(PROGRAMS).with_suffix("").as_posix(): path for path in PROGRAMS.rglob("*.yaml")}
    return {name: found[name] for name in sorted(found, key=lambda name: (name.rpartition("/")[0], name))}


def headline(path: Path) -> str:
    """The first sentence of the comment that opens a file."""
    comment = re.match(r"(#.*\n)*", read_text(path))
    text = " ".join(line.lstrip("# ") for line in comment[0].splitlines()) if comment else ""
    return re.split(r"(?<=\.) (?=[A-Z0-9`])", text)[0].removesuffix(".")


def files_of(example: Path) -> list[Path]:
    """A run file, followed by the kernels, arrays and hardware files that it needs."""
    needed = [example.resolve()]
    for path in needed:  # which grows as it goes
        if path.suffix == ".yaml":
            names = list(_file_names(load_yaml(path).data))
        else:
            names = [f"{module}.py" for module in _IMPORT.findall(read_text(path))] if path.suffix == ".py" else []
        for name in names:
            file = (path.parent / name).resolve()
            if file.is_file() and file not in needed:
                needed.append(file)
    return needed


def _file_names(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _file_names(member)
    elif isinstance(value, str) and (match := _FILE_NAME.fullmatch(value)):
        yield match[1]

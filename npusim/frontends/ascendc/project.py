"""The files around a kernel, where the vendor's build finds its shared headers and its tiling structs."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

_MOST_LEVELS = 6
_MARKS_OF_ROOT = ("build.sh", ".git")
_SOURCES = (".h", ".hpp", ".inc", ".cpp", ".cc")
_NOT_BUILT = re.compile(r"\..*|tests?|build(_out)?|examples|docs|op_api|arch3[5-9]")
_REGISTERED = re.compile(rb"REGISTER_TILING_DATA_CLASS\s*\(\s*(\w+)\s*,\s*(\w+)")


class Project:
    """An operator has the folders `op_kernel` and `op_host`, and a repository may hold many operators."""

    def __init__(self, kernel: Path, includes: list[Path]) -> None:
        self.folders = [kernel.parent, *includes]
        self._home = Path(os.path.abspath(kernel.parent))

    @cached_property
    def _own(self) -> list[Path]:
        beside = [file for folder in self.folders for file in sorted(folder.iterdir()) if _is_source(file)]
        return sorted([*beside, *_walk(self._home.parent / "op_host")], key=lambda file: file.suffix[1] == "c")

    @cached_property
    def _all(self) -> list[Path]:
        """The repository's files, nearest first."""
        above = self._home.parents[:_MOST_LEVELS] if "op_kernel" in self._home.parts[-2:] else ()
        root = next((each for each in above if any((each / mark).exists() for mark in _MARKS_OF_ROOT)), None)
        return sorted(_walk(root), key=self._distance) if root else []

    def _distance(self, file: Path) -> int:
        return len(self._home.parts) - len(Path(os.path.commonpath([file, self._home])).parts)

    def header(self, name: str) -> Path | None:
        """The build installs every `op_kernel` side by side under its operator's name, and the common headers too."""
        wanted = _installed(Path(name))
        found = [file for file in self._all if file.name == wanted[-1] and "op_host" not in file.parts[-3:]]
        found = [file for file in found if _installed(file)[-len(wanted) :] == wanted]
        found = [file for file in found if len(wanted) > 1 or "common" in file.parts[-5:]] or found
        nearest = [file for file in found if self._distance(file) == self._distance(found[0])]
        return nearest[0] if len(nearest) == 1 else None

    def defining(self, struct: str) -> Path | None:
        """The file that defines a struct: one of this operator's, or else another's."""
        defines = re.compile(rf"BEGIN_TILING_DATA_DEF\s*\(\s*{struct}\s*\)|struct\s+{struct}\s*\{{".encode())
        return next((file for file in chain(self._own, self._of_hosts()) if defines.search(file.read_bytes())), None)

    @cached_property
    def tilings(self) -> set[str]:
        """The structs that the build generates for the kernel."""
        pattern = re.compile(rb"BEGIN_TILING_DATA_DEF\s*\(\s*(\w+)")
        return {name.decode() for file in self._own for name in pattern.findall(file.read_bytes())}

    def registered(self, entry: str, key: str) -> str | None:
        """The struct that the host registers for an entry, under this tiling key or else under all."""

        def plain(name: str) -> str:
            return name.replace("_", "").lower()

        for files in (self._own, self._of_hosts()):
            pairs = (pair for file in files for pair in _REGISTERED.findall(file.read_bytes()))
            structs = {plain(operator.decode()): struct.decode() for operator, struct in pairs}
            if found := structs.get(plain(entry + key)) or structs.get(plain(entry)):
                return found
        return None

    def _of_hosts(self) -> Iterator[Path]:
        yield from (file for file in self._all if "op_host" in file.parts)


def _installed(file: Path) -> tuple[str, ...]:
    return tuple(part for part in file.parts if part not in ("..", "op_kernel"))


def _is_source(file: Path) -> bool:
    return file.suffix in _SOURCES and file.is_file()


def _walk(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if not _NOT_BUILT.fullmatch(name))
        yield from filter(_is_source, (Path(folder, name) for name in sorted(names)))

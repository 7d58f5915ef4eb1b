"""Running kernel authors' Python: loading their file, and telling their exceptions by their own frames."""

import builtins
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from npusim.errors import NpusimError, Site, error, suggest
from npusim.files.reading import read_text
from npusim.isa.views import View
from npusim.lang.core import Core

_PACKAGE = Path(__file__).parent.parent
_MAX_FRAMES = 8
_PRIVATE = "npusim_user_"
"""How the name of each package starts that stands for a folder of users' files."""
_VIEWS = (
    "A view is a place on the chip, and holds no values while the kernel's Python runs. "
    "Work on it with the core's calls, such as core.add(dst, a, b), core.fill(dst, 0) or core.copy(dst, src)."
)


def load_module(path: Path, where: Site) -> ModuleType:
    """Run a user's Python file. It and the neighbours that it imports are read afresh, and nobody else sees them."""
    text, folder = read_text(path, where), path.resolve().parent
    if (nul := text.find("\0")) >= 0:  # Python's own error names no file
        raise error("input", "this line holds a NUL character", Site(str(path), text.count("\n", 0, nul) + 1))
    package = f"{_PRIVATE}{crc32(bytes(folder)):08x}"
    if _NeighbourFinder not in sys.meta_path:
        sys.meta_path.insert(0, _NeighbourFinder)
    for name in [name for name in sys.modules if name.startswith(package)]:
        del sys.modules[name]
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    module = ModuleType(f"{package}.{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # pydantic and dataclasses look a class's module up
    with guarded(where):
        _execute(module, text)
    return module


def _execute(module: ModuleType, source: str | bytes) -> None:
    own_import = partial(_import, module.__name__.partition(".")[0])
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": own_import}
    exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))


def _import(
    package: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """`__import__` for the files of one folder."""
    top = name.partition(".")[0]
    if level or not _is_neighbour(package, top):
        return __import__(name, globals, locals, fromlist, level)
    module = __import__(f"{package}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{package}.{top}"]


def _is_neighbour(package: str, name: str) -> bool:
    """A neighbour never hides npusim or a library in use, and a folder with no `__init__.py` hides nothing."""
    spec = _NeighbourFinder.find_spec(f"{package}.{name}", sys.modules[package].__path__)
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if spec is None or name in ("npusim", *sys.builtin_module_names) or (loaded and _in_library(loaded)):
        return False
    return spec.has_location or not getattr(find_spec(name), "origin", None)


class _NeighbourFinder:
    """Finds the modules of those packages, past Python's caches of folders and of bytecode."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not (name.startswith(_PRIVATE) and path):
            return None
        return FileFinder(path[0], (ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceLoader, [".py"])).find_spec(name)


class _SourceLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        _execute(module, self.get_data(self.path))


@contextmanager
def guarded(where: Site, lead: bool = False) -> Iterator[None]:
    """Turn whatever a kernel's code raises into an error with a place.

    An error that has no place gets the author's line, or else `where`. With `lead`, `where` always comes first:
    the line that a user of a built-in kernel can change is in the run file.
    """
    try:
        yield
    except NpusimError as refusal:
        frames = _authors_frames(refusal)
        found = []
        for each in refusal.diagnostics:
            places = each.where or (str(frames[-1][0] if frames else where),)
            found.append(replace(each, where=tuple(dict.fromkeys((str(where), *places))) if lead else places))
        raise type(refusal)(*found) from None
    except SyntaxError as failure:
        site = Site(failure.filename, failure.lineno or 0) if failure.filename else where
        raise error("input", f"{type(failure).__name__}: {failure.msg}", site) from None
    except MemoryError:
        raise
    except (Exception, SystemExit) as failure:
        frames = [frame for frame, _ in groupby(_authors_frames(failure))][-_MAX_FRAMES:]  # a recursion shows once
        lines = [f"{type(failure).__name__}: {failure}", *(f"  {site}  {text}" for site, text in frames)]
        lines += [f"  {advice}"] if (advice := _hint(failure)) else []
        raise error("input", "\n".join(lines), where if lead or not frames else frames[-1][0]) from None


def _authors_frames(failure: BaseException) -> list[tuple[Site, str]]:
    """The frames that are in neither the simulator nor an installed library, outermost first."""
    from traceback import extract_tb

    examples = [_PACKAGE / "kernels", _PACKAGE / "programs"]
    return [
        (Site(frame.filename, frame.lineno or 0), f"in {frame.name}: {frame.line or ''}".rstrip(": "))
        for frame in extract_tb(failure.__traceback__)
        if any(map(Path(frame.filename).is_relative_to, examples))
        or not (frame.filename.startswith("<frozen") or _in_library(frame.filename))
    ]


def _in_library(file: str) -> bool:
    libraries = [_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]
    return any(map(Path(file).is_relative_to, libraries))


def _hint(failure: BaseException) -> str | None:
    """Advice for the exceptions that follow from writing a kernel as if it were NumPy."""
    if isinstance(failure, AttributeError):
        if isinstance(failure.obj, Core):
            return suggest(failure.name, (name for name in dir(failure.obj) if not name.startswith("_")))
        return _VIEWS if isinstance(failure.obj, View) else None
    names_a_view = f"'{View.__name__}'" in str(failure) or f"type {View.__name__} " in str(failure)
    return _VIEWS if isinstance(failure, TypeError) and names_a_view else None

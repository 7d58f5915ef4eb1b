"""Running kernel authors' Python: loading their file, and telling their exceptions by their own frames."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from zlib import crc32

from npusim.errors import NpusimError, Site, error, suggest
from npusim.files.reading import read_text
from npusim.frontends.misuse import hint
from npusim.lang.kernel import Kernel

_PACKAGE = Path(__file__).parent.parent
_MAX_FRAMES = 8
_neighbours: set[str] = set()
"""The modules that the last kernel file imported from its own folder. The next may have others of the same names."""


def load_kernel(path: Path, function: str, where: Site) -> Kernel:
    """Run a Python file and take a kernel from it. The file may import its neighbours."""
    text = read_text(path, where)
    module = ModuleType(f"npusim_user_{crc32(bytes(path.resolve())):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # pydantic and dataclasses look a class's module up
    with _importing_from(path.resolve().parent), guarded(where):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    kernels = {name: value for name, value in vars(module).items() if isinstance(value, Kernel)}
    if function in kernels:
        return kernels[function]
    if callable(vars(module).get(function)):
        raise error("input", f"'{function}' in {path.name} is not a kernel. Put @npu.kernel above it", where)
    advice = suggest(function, kernels) if kernels else "It has no function marked @npu.kernel."
    problem = f"{path.name} has no kernel '{function}'" if function else f"name a kernel, as {path.name}:function"
    raise error("input", f"{problem}. {advice}", where)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    while _neighbours:
        sys.modules.pop(_neighbours.pop(), None)
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            package = name.partition(".")[0]
            if package not in before and ((folder / package).is_dir() or (folder / f"{package}.py").is_file()):
                _neighbours.add(name)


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
        lines += [f"  {advice}"] if (advice := hint(failure)) else []
        raise error("input", "\n".join(lines), where if lead or not frames else frames[-1][0]) from None


def _authors_frames(failure: BaseException) -> list[tuple[Site, str]]:
    """The frames that are in neither the simulator nor an installed library, outermost first."""
    libraries = [_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]
    examples = [_PACKAGE / "kernels", _PACKAGE / "programs"]
    return [
        (Site(frame.filename, frame.lineno or 0), f"in {frame.name}: {frame.line or ''}".rstrip(": "))
        for frame in extract_tb(failure.__traceback__)
        if any(map(Path(frame.filename).is_relative_to, examples))
        or not (frame.filename.startswith("<frozen") or any(map(Path(frame.filename).is_relative_to, libraries)))
    ]

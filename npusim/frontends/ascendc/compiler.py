"""Running the C++ compiler: to preprocess a kernel, and to build it. Builds are cached by their content."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory, gettempdir
from typing import NamedTuple

from npusim.errors import Site, error
from npusim.frontends.ascendc.project import Project

INCLUDE = Path(__file__).with_name("include")
MOST_CACHED = 256
MOST_SECONDS = 600

_TOOLKIT = re.compile(
    r"""(\w+ | (std\w+|assert|math|string|limits|float|inttypes|time|errno|fcntl|unistd|dlfcn|securec|malloc)\.h
    | (kernel_|acl|asc_|ascendc_|tikicpu|cpu_debug|tiling_api|matmul_intf|error_log|op_log)\w*\.h
    | (acl|aclnn|aclnnop|lib|adv_api|basic_api|impl|interface|include|tiling|kernel_tiling|register|graph|exe_graph|ge
      |platform|runtime|experiment|ascendc|utils|log|err|hccl|sys|torch|torch_npu|ATen|c10|pybind11|op_kernel|op_common
      |catlass|act|pto|atvoss|simt_api|c_api|tensor_api|micro_api|reg_compute|dav_\w+)(/\w[\w.-]*)+)""",
    re.VERBOSE | re.ASCII,
)
"""The headers of the vendor's toolkit and of the host's libraries. They stand empty: ours replaces them."""
_SUPPLIED = "supplied/1/2/3/4/5/6"
_RELATIVE = re.compile(r"(\./)?(\.\./){0,6}(\w[\w.-]*/)*\w[\w.-]*", re.ASCII)
"""A header's name that stays within the folder of stand-ins."""
_FAULT = re.compile(
    r"^(.+?):(\d+):(?:\d+:)? +(?:fatal )?(error|note|required from|in .* expansion|warning):? ?(.*)", re.M
)


class Compiler(NamedTuple):
    command: tuple[str, ...]
    linker: tuple[str, ...]
    version: str

    @property
    def flags(self) -> list[str]:
        # Thread instrumentation calls runtime.cpp at each use of a pointer. Its own library is not linked.
        common = ["-std=c++20", "-w", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fwrapv"]
        if "clang" not in self.version:
            return [*common, "-fpermissive", "-Wno-narrowing", "-fmax-errors=30", "-g1", "-funsigned-char"]
        lenient = ["-Wno-c++11-narrowing", "-Wno-address-of-temporary", "-fno-sanitize=undefined", "-funsigned-char"]
        return [*common, *lenient, "-gline-tables-only"]

    @property
    def instrumented(self) -> list[str]:
        common = ["-O0", "-fno-builtin", "-fsanitize=thread"]
        if "clang" in self.version:
            return [*common, "-mllvm", "-tsan-instrument-read-before-write"]
        release = re.search(r"\) (\d+)\.\d", self.version)
        marks_unset = release is not None and int(release[1]) >= 12
        return [*common, "-fsanitize=bounds", *["-ftrivial-auto-var-init=pattern"] * marks_unset]


class CompileError(Exception):
    """`faults` holds each error's message, and the places that the compiler gives for it."""

    def __init__(self, output: str) -> None:
        self.output, self.faults = output, list[tuple[str, list[tuple[str, int]]]]()
        context: list[tuple[str, int]] = []
        for file, line, kind, message in _FAULT.findall(output):
            place = (file, int(line))
            if kind == "error":
                self.faults.append((message, [place, *context]))
                context = []
            elif kind == "note" and self.faults:
                self.faults[-1][1].append(place)
            else:
                context.append(place)


def _run(command: Sequence[str | Path], folder: Path | str) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
        try:
            output, complaints = (part.decode(errors="replace") for part in process.communicate(timeout=MOST_SECONDS))
        except subprocess.TimeoutExpired:
            raise error("input", f"the compiler did not finish in {MOST_SECONDS} seconds") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the programs that it has started
    if process.returncode:
        raise CompileError(complaints)
    return output


def find_compiler() -> Compiler:
    """`$CXX`, or the system's, or the one that the `ziglang` package brings."""
    if os.name != "posix":
        raise error("input", "Ascend C kernels run on Linux and macOS. On Windows, use WSL")
    if named := os.environ.get("CXX", "").strip():
        return _probe(tuple(shlex.split(named)))
    if found := next(filter(None, map(which, ("c++", "g++", "clang++"))), None):
        return _probe((found,))
    if find_spec("ziglang"):
        return _probe((sys.executable, "-m", "ziglang", "c++"))
    raise error("input", "an Ascend C kernel needs a C++ compiler. Install g++, or run: pip install 'npusim[ascendc]'")


@cache
def _probe(command: tuple[str, ...]) -> Compiler:
    try:
        version = _run([*command, "--version"], gettempdir())
    except (OSError, CompileError):
        raise error("input", f"cannot run the C++ compiler '{shlex.join(command)}'. Check $CXX") from None
    # No C++ library is needed, and zig would first build its own.
    is_zig = len(command) > 1 and command[-1] == "c++" and "zig" in command[-2]
    return Compiler(command, (*command[:-1], "cc") if is_zig else command, version)


def preprocess(
    file: Path, project: Project, macros: Mapping[str, str], ending: str = "", for_host: bool = False
) -> str:
    """The file's text and then the `ending`, with macros expanded. `for_host` lets any header be missing."""
    compiler = find_compiler()
    with TemporaryDirectory() as work:
        stubs = Path(work, "stubs")
        stubs.mkdir()
        (stubs / "kernel_operator.h").touch()
        Path(work, "unit.cpp").write_text(ending, encoding="utf-8")
        command: list[str | Path] = [*compiler.command, "-std=c++20", "-w", "-nostdinc", "-nostdinc++", "-Istubs"]
        command += [f"-I{folder.absolute()}" for folder in project.folders]
        command += [f"-D{name}={value}" for name, value in macros.items()]
        command += [part for each in (INCLUDE / "macros.h", file) for part in ("-include", each.absolute())]
        command.append(f"-I{_SUPPLIED}")
        Path(work, _SUPPLIED).mkdir(parents=True)
        with suppress(CompileError):  # the next run says it again
            while True:
                names = _run([*command, "-M", "-MG", "unit.cpp"], work).split()[2:]
                if not sum(_supply(name, Path(work), project, for_host) for name in names):
                    break
        try:
            return _run([*command, "-E", "unit.cpp"], work)
        except CompileError as failure:
            message, ((place, line), *_) = failure.faults[0] if failure.faults else (failure.output.strip(), [("", 0)])
            if missing := re.match(r"(.*): No such file|'(.*)' file not found", message):
                message = f"cannot find the header '{missing[1] or missing[2]}'. List its folder under 'include'"
            raise error("input", message, Site(place, line) if os.path.isfile(place) else None) from None


def _supply(name: str, work: Path, project: Project, for_host: bool) -> bool:
    """Write a stand-in for a header that is missing. Say whether it leads to another file, which may include more."""
    stand_in = Path(os.path.normpath(work / _SUPPLIED / name))
    if not _RELATIVE.fullmatch(name) or name.startswith(("stubs/", "supplied/")) or stand_in.exists():
        return False
    is_empty = for_host or _TOOLKIT.fullmatch(name)
    found = None if is_empty else project.header(name)
    if is_empty or (found and '"' not in str(found) and str(found).isprintable()):
        with suppress(OSError):
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.write_text(f'#include "{found}"\n' if found else "", encoding="utf-8")
            return bool(found)
    return False


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "npusim")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder.absolute() if os.access(folder, os.W_OK) else Path(_private_folder().name)


@cache
def _private_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


@cache
def _fingerprint(compiler: Compiler) -> bytes:
    parts = [repr((compiler, compiler.flags)).encode(), *(file.read_bytes() for file in sorted(INCLUDE.iterdir()))]
    return sha256(b"".join(parts)).digest()


def build(text: str) -> Path:
    """The program for a translation unit."""
    compiler, folder = find_compiler(), _cache_folder()
    program = folder / f"kernel-{sha256(_fingerprint(compiler) + text.encode()).hexdigest()[:32]}"
    runtime = folder / f"runtime-{_fingerprint(compiler).hex()[:32]}.o"
    with suppress(FileNotFoundError):
        os.utime(program)
        return program
    with TemporaryDirectory(dir=folder) as work:
        command = [*compiler.command, *compiler.flags, f"-I{INCLUDE}", "-c"]
        Path(work, "unit.cpp").write_text(text, encoding="utf-8")
        _run([*command, *compiler.instrumented, "unit.cpp", "-o", "unit.o"], work)
        if not runtime.exists():
            _run([*command, "-O1", "-g0", INCLUDE / "runtime.cpp", "-o", "runtime.o"], work)
            os.replace(Path(work, "runtime.o"), runtime)
        _run([*compiler.linker, "unit.o", runtime, "-lm", "-o", "kernel"], work)
        os.replace(Path(work, "kernel"), program)
    with suppress(OSError):  # another run may be doing the same
        for old in sorted(folder.glob("kernel-*"), key=os.path.getmtime)[:-MOST_CACHED]:
            old.unlink()
    return program


@cache
def line_of_code(program: Path, offset: int) -> tuple[int, int] | None:
    """The file's number and the line of the code at this distance from `npusim::run`, where binutils can tell."""
    with suppress(OSError, CompileError):
        if symbol := re.search(r"^(\w+) T _?_ZN6npusim3runEv$", _run(["nm", program], program.parent), re.MULTILINE):
            place = _run(["addr2line", "-e", program, hex(int(symbol[1], 16) + offset - 1)], program.parent)
            if found := re.match(r"(?:.*/)?(\d+):(\d+)", place):
                return int(found[1]), int(found[2])
    return None

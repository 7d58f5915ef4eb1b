"""Run a folder of `.pto` files, and report how many parse, run and come out clean, and why the rest do not.

    python benchmarks/pto_corpus.py FOLDER [--a5] [--all] [--timing-only] [--verbose]

It takes the A2/A3 kernels that both load and store: files with `pto.tload` and `pto.tstore`, and with no "a5" in
their path below FOLDER or in their text. With --a5 it takes the model kernels for the 950: those in a folder whose name
ends in A5, less those that communicate between chips. A file runs if each of its kernels finishes on one block, and is
clean if none has an error, such as a race or a read of unwritten bytes.

The files carry no inputs, so each of GUESSES is tried in turn, until the kernel finishes having stored something.
Tensors are random, in the sizes that the kernel's views give, and float scalars are 1.
"""

import argparse
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import npusim
from npusim.errors import NpusimError
from npusim.files.reading import read_text
from npusim.frontends.pto.analysis import StaticAnalysis
from npusim.frontends.pto.job import load_module
from npusim.frontends.pto.module import IDENTITY, Entry, Module
from npusim.frontends.pto.syntax import parse
from npusim.frontends.pto.types import ScalarType, WindowType
from npusim.runner import load_plan


class Guess(NamedTuple):
    """Values for a kernel's integers."""

    extents: int  # scalars that give the size of a view
    first: int  # the first of the other scalars
    rest: int  # the remaining scalars
    tables: int  # tensors that the Scalar unit reads; above 1, every int32 or int64 input, since they may be indices


GUESSES = [
    *(Guess(value, value, value, value) for value in (1, 0, 16, 128)),
    *(Guess(extents, 16, 0, tables) for extents, tables in ((128, 3), (128, 127), (16384, 0))),
    *(Guess(16384, 0, 0, tables) for tables in (0, 127)),
]
UNKNOWN_SIZE = 1 << 16
"""Elements for a pointer whose extent the kernel does not give."""
CHIPS = {False: "ascend910b2", True: "ascend950pr"}
STAGES = ("unparsed", "refused", "idle", "faulty", "clean")


class Outcome(NamedTuple):
    stage: str
    reason: str = ""


def selected(folder: Path, everything: bool, a5: bool = False) -> list[Path]:
    def wanted(path: Path) -> bool:
        text = path.read_bytes().lower()
        if a5:
            return any(part.endswith("A5") for part in path.parent.parts) and b"pto.comm." not in text
        for_a5 = b"a5" in text or "a5" in str(path.relative_to(folder)).lower()
        return b"pto.tload" in text and b"pto.tstore" in text and not for_a5

    return [path for path in sorted(folder.rglob("*.pto")) if everything or wanted(path)]


def arguments(module: Module, entry: Entry, guess: Guess) -> list[Any]:
    scalars: list[Any] = [None] * len(entry.parameters)
    integers = []
    for at, (name, kind) in enumerate(entry.parameters):
        if isinstance(kind, ScalarType) and not name.startswith(IDENTITY):
            scalars[at] = min(guess.rest, 1) if kind.name == "i1" else 1
            integers += [at] * (kind.name != "i1" and "f" not in kind.name)

    def unsized(values: list[Any]) -> int:
        return sum(use.shape() is None for use in StaticAnalysis(module, entry, values).buffers.values())

    extents = [at for at in integers if unsized([*scalars[:at], None, *scalars[at + 1 :]]) > unsized(scalars)]
    others = [at for at in integers if at not in extents]
    for at in integers:
        scalars[at] = guess.extents if at in extents else guess.first if at == others[0] else guess.rest
    found: list[Any] = list(scalars)
    for at, use in StaticAnalysis(module, entry, scalars).buffers.items():
        kind = entry.parameters[at].type
        shape = use.shape() or ((256,) * len(kind.shape) if isinstance(kind, WindowType) else (UNKNOWN_SIZE,))
        found[at] = {"name": f"arg{at}"}
        if not kind.dtype.is_float and (use.indexes or (use.read and guess.tables > 1 and kind.dtype.bits >= 32)):
            found[at]["file"] = np.full(shape, min(guess.tables, np.iinfo(kind.dtype.codes).max), kind.dtype.codes)
        elif not use.shape() and not use.pipe:
            found[at] |= {"shape": shape, "init": "random"}
    return found


def attempt(path: Path, module: Module, entry: Entry, guess: Guess, timing_only: bool, chip: str) -> Outcome:
    try:
        run_file = {
            "kernel": f"{path}:{entry.name}",
            "hardware": chip,
            "cores": 1,
            "args": arguments(module, entry, guess),
        }
        program = load_plan(run_file).trace()  # far cheaper than making a model's weights for a useless guess
        if not any(view.space == "gm" for step in program.launches for i in step.instructions for view in i.writes):
            return Outcome("idle", "finishes without storing anything")
        result = npusim.run(run_file, timing_only=timing_only)
    except NpusimError as refusal:
        return Outcome("refused", _reason(refusal.diagnostics))
    errors = [diagnostic for diagnostic in result.diagnostics if diagnostic.severity == "error"]
    return Outcome("faulty", _reason(errors)) if errors else Outcome("clean")


def _reason(diagnostics: Any) -> str:
    first = diagnostics[0]
    return f"{first.kind}: {first.message.splitlines()[0]} [{', '.join(first.where[:1])}]"


def judge(path: Path, timing_only: bool, chip: str) -> Outcome:
    try:
        parse(read_text(path), str(path))
    except NpusimError as refusal:
        return Outcome("unparsed", _reason(refusal.diagnostics))
    try:
        module = load_module(path)
        entries = module.entries() or [module.entry(None)]
    except NpusimError as refusal:
        return Outcome("refused", _reason(refusal.diagnostics))
    outcomes = []
    for entry in entries:
        tried = []
        for guess in GUESSES:
            tried.append(attempt(path, module, entry, guess, timing_only, chip))
            if tried[-1].stage in ("faulty", "clean"):
                break
        outcomes.append(max(tried, key=lambda outcome: STAGES.index(outcome.stage)))
    # A file with several kernels has done some work if any one of them has.
    working = [outcome for outcome in outcomes if outcome.stage != "idle"] or outcomes
    return min(working, key=lambda outcome: STAGES.index(outcome.stage))


def report(outcomes: dict[Path, Outcome], timing_only: bool) -> str:
    counts = Counter(outcome.stage for outcome in outcomes.values())
    total = len(outcomes)
    figures = {"parse": total - counts["unparsed"], "run": counts["faulty"] + counts["clean"]}
    if not timing_only:
        figures["clean"] = counts["clean"]
    lines = [f"files  {total:4}", *(f"{name:6} {n:4}  {n / max(1, total):.1%}" for name, n in figures.items())]
    titles = ("Do not parse", "Do not run", "Do no work, and are not counted as running", "Run, with errors")
    for stage, title in zip(STAGES, titles, strict=False):
        groups: dict[str, list[str]] = defaultdict(list)
        for path, outcome in outcomes.items():
            if outcome.stage == stage:
                groups[_without_particulars(outcome.reason)].append(path.name)
        lines += ["", f"{title}:"] * bool(groups)
        for reason, names in sorted(groups.items(), key=lambda group: -len(group[1])):
            lines.append(f"{len(names):4}  {reason}\n      {', '.join(names[:3])}{', ...' * (len(names) > 3)}")
    return "\n".join(lines)


def _without_particulars(reason: str) -> str:
    reason = re.sub(r" \[[^\[]*\]$| \(also on .*|\. (Did you mean|Choose from).*", "", reason)
    if "unknown" in reason:
        return reason
    return re.sub(
        r"(?<![A-Za-z\d])\d[\d,]*", "N", re.sub(r"'[^']*'( \([^)]*\))?|%[\w.]+|\(tensors? [^)]*\)", "_", reason)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--a5", action="store_true", help=f"run on {CHIPS[True]}")
    parser.add_argument("--all", action="store_true", help="take every .pto file")
    parser.add_argument("--timing-only", action="store_true", help="skip values and hazard analysis")
    parser.add_argument("--verbose", action="store_true", help="print each file's outcome as it is known")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"'{args.folder}' is not a folder")
    outcomes = {}
    for path in selected(args.folder, args.all, args.a5):
        outcomes[path] = judge(path, args.timing_only, CHIPS[args.a5])
        if args.verbose:
            print(f"{path.relative_to(args.folder)}: {' '.join(outcomes[path])}", flush=True)
    print(report(outcomes, args.timing_only))


if __name__ == "__main__":
    main()

"""`npusim dump`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from npusim.cli import options
from npusim.cli.output import prints_to_stderr
from npusim.files.writing import atomic_write
from npusim.frontends.streams.dump import dump_program, flow, section
from npusim.hardware.loading import as_spec
from npusim.isa.program import Program
from npusim.lang.operands import Input
from npusim.runner import Plan
from npusim.runner.memory import RunMemory
from npusim.runner.paths import relative_path

MAX_INLINE_ELEMENTS = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="write this file, in place of printing")


def execute(args: argparse.Namespace) -> int:
    with prints_to_stderr():
        lines = dump(Plan(options.load_document(args, args.out)), args.out)
    with atomic_write(args.out) if args.out else nullcontext(sys.stdout) as file:
        file.writelines(f"{line}\n" for line in lines)
    return 0


def dump(plan: Plan, out: Path | None = None) -> Iterator[str]:
    """The lines of the stream file `out` for a run. All of the kernels' code has run by the time this returns."""
    # A dump is checked later in its kernel's place, so no call of `core.repeat` may be taken on trust.
    launches = list(plan.launches(RunMemory(plan.hardware, plan.host, sparing=False)))
    program = Program(list(plan.tensors.values()), launches)
    instructions = [each for launch in program.launches for each in launch.instructions]
    # A compiler may add a workspace of its own.
    program.tensors = list(dict.fromkeys([*program.tensors, *(each.gm.tensor for each in instructions if each.gm)]))
    inits, inputs, lost = {}, {}, []
    for tensor in program.tensors:
        if plan.host.has_values(tensor.name):
            source = _first_values(plan, tensor.name, out)
            if source in ("random", "zeros", None):
                inits[tensor.name] = source or "random"
                lost += [tensor.name] * (source is None)
            else:
                inputs[tensor.name] = source
        elif tensor.role == "workspace":
            inits[tensor.name] = "workspace"
    head = [f"# {program.instruction_count:,} instructions, written by npusim dump."]
    if any(step.job.suggestions for step in plan.steps):
        head.append("# To read only: a stream file has no op for a compiler's routines, and no overfull buffers.")
    if lost:
        head.append(f"# Random values stand in for those of {', '.join(map(flow, lost))}. The cycles are the same.")
    head += ["format_version: 1", f"hardware: {flow(as_spec(plan.hardware))}"]
    settings = plan.file.model_dump(include={"l2", "seed", "limits"}, exclude_defaults=True)
    head += [f"{key}: {flow(value)}" for key, value in settings.items()]
    expect = {}
    for name, keys in (plan.file.expect or {}).items():
        source = _path(plan, name, keys.file, out) or plan.expected[name].values
        expect[name] = {"file": source, **keys.model_dump(exclude={"file"}, exclude_none=True)}
    tail = []
    for key, entries in (("inputs", inputs), ("expect", expect)):
        tail += section(key, [f"  {flow(name)}: {flow(entry)}" for name, entry in entries.items()])
    return (line for part in (head, dump_program(program, inits, bool(plan.file.steps)), tail) for line in part)


def _first_values(plan: Plan, name: str, out: Path | None) -> Any:
    """How a stream file can give what a tensor starts with: an `init`, a path, or a list. None if it cannot."""
    shared = plan.shared[name]
    operand = shared.operand
    if isinstance(operand, Input) and shared.given is None and operand.random is None:
        return "random"
    if operand.initial is not None and not np.any(operand.initial):
        return "zeros"
    if path := _path(plan, name, plan.input_files.get(name), out):
        return path
    return plan.host.values(name).tolist() if prod(shared.shape) <= MAX_INLINE_ELEMENTS else None


def _path(plan: Plan, name: str, file: object, out: Path | None) -> str | None:
    """A tensor's file, as seen from the dump. A printed dump may be saved anywhere, so it holds small arrays itself."""
    if not isinstance(file, str) or (out is None and prod(plan.shared[name].shape) <= MAX_INLINE_ELEMENTS):
        return None
    return relative_path(plan.document.folder / file, out.parent if out else Path())

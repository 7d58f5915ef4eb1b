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
from npusim.frontends.streams.dump import dump_program, flow
from npusim.hardware.changes import as_spec
from npusim.lang.operands import Input
from npusim.runner import Plan

MAX_INLINE_ELEMENTS = 16384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_file(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="write this file, in place of printing")


def execute(args: argparse.Namespace) -> int:
    with prints_to_stderr():
        lines = dump(Plan(options.load_document(args, args.out)))
    with atomic_write(args.out) if args.out else nullcontext(sys.stdout) as file:
        file.writelines(f"{line}\n" for line in lines)
    return 0


def dump(plan: Plan) -> Iterator[str]:
    """The lines of a stream file for a run. All of the kernels' code has run by the time this returns."""
    program = plan.trace()
    inits, inputs, lost = {}, {}, []
    for tensor in program.tensors:
        if plan.host.has_values(tensor.name):
            source = _first_values(plan, tensor.name)
            if source in ("random", "zeros", None):
                inits[tensor.name] = source or "random"
                lost += [tensor.name] * (source is None)
            else:
                inputs[tensor.name] = source
        elif tensor.role == "workspace":
            inits[tensor.name] = "workspace"
    head = [f"# {program.instruction_count:,} instructions, written by npusim dump."]
    if lost:
        head.append(f"# Random values stand in for those of {', '.join(map(flow, lost))}. The cycles are the same.")
    head += ["format_version: 1", f"hardware: {flow(as_spec(plan.hardware))}"]
    settings = plan.file.model_dump(include={"l2", "seed", "limits"}, exclude_defaults=True)
    head += [f"{key}: {flow(value)}" for key, value in settings.items()]
    tail = ["inputs:", *(f"  {flow(name)}: {flow(source)}" for name, source in inputs.items())] if inputs else []
    return (line for part in (head, dump_program(program, inits, bool(plan.file.steps)), tail) for line in part)


def _first_values(plan: Plan, name: str) -> Any:
    """How a stream file can give what a tensor starts with: an `init`, a path, or a list. None if it cannot."""
    shared = plan.shared[name]
    operand, given = shared.operand, (plan.file.inputs or {}).get(name)
    if isinstance(given, str):
        return str((plan.document.folder / given).resolve())
    if isinstance(operand, Input) and shared.given is None and operand.random is None:
        return "random"
    if operand.initial is not None and not np.any(operand.initial):
        return "zeros"
    return plan.host.values(name).tolist() if prod(shared.shape) <= MAX_INLINE_ELEMENTS else None

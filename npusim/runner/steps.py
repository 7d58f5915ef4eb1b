"""The steps of a chain: their names, their repeats, and the reuse of one's trace for an equal one."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from npusim.files.documents import Document
from npusim.files.schema import Count, Key
from npusim.frontends.args import split_kernel
from npusim.isa.program import Launch
from npusim.isa.views import View
from npusim.lang.job import Job

KeyPath = tuple[Key, ...]

MOST_REPEATED = 10_000
_COUNTER = re.compile(r"\{ *i *(?:([+-]) *([0-9]{1,9}) *)?\}")
_UNSTEERED = ("matmul", "conv2d")
"""Built-in kernels whose instructions follow from their parameters and shapes alone, never from values."""


def step_name(name: object, kernel: object, taken: Counter[str]) -> str:
    """A step's own name, or else its kernel's with a number from the second on. `taken` keeps the count."""
    file, function = split_kernel(str(getattr(kernel, "name", kernel or "streams")))
    base = unique = Path(function or file).stem if name in (None, "") else str(name)
    while unique in taken:
        taken[base] += 1
        unique = f"{base}{taken[base]}"
    taken[unique] = 1
    return unique


def unrolled(document: Document) -> list[tuple[KeyPath, int]]:
    """Each launch of a chain in turn: where its step is written, and which repeat it is. The keys may be invalid."""
    launches: list[tuple[KeyPath, int]] = []
    for position, entry in enumerate(document.data.get("steps") or ()):
        path, inner, repeats = ("steps", position), entry.get("steps"), 1
        grouped = isinstance(inner, list | tuple) and all(isinstance(step, Mapping) for step in inner)
        paths = [(*path, "steps", number) for number in range(len(inner))] if grouped else [path]
        with suppress(ValueError):  # the run refuses it
            repeats = TypeAdapter(Count).validate_python(entry["repeat"]) if "repeat" in entry else 1
        if repeats > 1 and len(launches) + repeats * len(paths) > MOST_REPEATED:
            raise document.error(f"repeat may bring a chain to at most {MOST_REPEATED:,} launches", *path, "repeat")
        launches += [(each, turn) for turn in range(repeats) for each in paths]
    return launches


def written_at(document: Document, path: KeyPath) -> Mapping[str, Any]:
    """The keys of the step at `path`."""
    return reduce(getitem, path, document.data)  # type: ignore[arg-type]


def prefixes(document: Document) -> list[str]:
    """What the dotted keys of each launch start with. The repeats of a step share theirs."""
    return ["".join(f"{key}." for key in path) for path, _ in unrolled(document)] or [""]


def numbered(name: str, turn: int) -> str:
    """A tensor's name with {i}, {i+1} and the like worked out."""
    return _COUNTER.sub(lambda match: str(turn + int(f"{match[1] or ''}{match[2] or 0}")), name)


def trace_key(job: Job, views: Mapping[str, View]) -> Hashable | None:
    """Equal for steps of a built-in kernel whose launches differ only in their GM tensors. None if that is unknown."""
    if job.name not in _UNSTEERED:
        return None
    tensors = [view.tensor for view in views.values()]
    forms = [(name, view.shape, view.strides, view.dtype, view.layout) for name, view in views.items()]
    stored = [(tensors.index(tensor), tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors]
    return job.name, repr(job.params), job.fixed, job.sync, *job.cores, *forms, *stored


def on_other_tensors(launch: Launch, name: str, old: Mapping[str, View], new: Mapping[str, View]) -> Launch:
    """The launch that tracing would give with the `new` views in the place of the `old`."""
    tensors = {view.tensor: new[local].tensor for local, view in old.items()}

    def moved(view: View) -> View:
        if view.space != "gm":
            return view
        return tensors[view.tensor].window(view.offset, view.shape, view.strides, view.dtype, view.layout)

    instructions = [each if each.gm is None else each.mapped(View, moved) for each in launch.instructions]
    streams = {core: replace(each, places=list(map(moved, each.places))) for core, each in launch.streams.items()}
    return replace(launch, name=name, instructions=instructions, streams=streams)

"""The folder that `Result.save` writes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from npusim.errors import NpusimError
from npusim.files.reading import load_npy
from npusim.files.writing import Batch, check_outputs, safe_name
from npusim.report.pictures import render
from npusim.report.profiler import profile_files
from npusim.report.timeline import plot
from npusim.report.trace import trace_events

if TYPE_CHECKING:
    from npusim.runner.record import Record

_DPI = 110


def save(result: "Record", folder: Path) -> None:
    inputs = result.files
    with Batch() as batch:
        for name, path in _tensor_files(result, folder):
            values = result.tensors[name]
            if not _is_input_holding(path, values, inputs):
                check_outputs([path], inputs)
                with batch.open(path, "wb") as file:
                    np.save(file, values, allow_pickle=False)
        for name, content in _reports(result):
            check_outputs([folder / name], inputs)
            with batch.open(folder / name, "wb") as file:
                file.write(content)


def _tensor_files(result: "Record", folder: Path) -> Iterator[tuple[str, Path]]:
    taken: set[str] = set()
    for name in result.tensors:
        stem = safe_name(name)
        while stem.lower() in taken:  # some file systems ignore letter case
            stem += "_"
        taken.add(stem.lower())
        yield name, folder / f"{stem}.npy"


def _is_input_holding(path: Path, values: np.ndarray, inputs: list[Path]) -> bool:
    """Whether the run read this file, and it holds these very values, so that it can stay as it is."""
    with suppress(OSError, NpusimError):
        return any(map(path.samefile, inputs)) and np.array_equal(load_npy(path), values, equal_nan=True)
    return False


def _reports(result: "Record") -> Iterator[tuple[str, bytes]]:
    timing = result.timing
    yield "result.json", (json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n").encode()
    yield "timeline.png", render(plot(result), dpi=_DPI)
    yield "trace.json", json.dumps(trace_events(timing), separators=(",", ":")).encode()
    for number, launch in enumerate(timing.launches, 1):
        own = f"{number}-{safe_name(launch.launch.name)}/" if len(timing.launches) > 1 else ""
        for name, text in profile_files(timing, launch):
            yield f"profile/{own}{name}", text.encode()

"""The folder that `Result.save` writes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from npusim.files.folders import Content, SavedFolder, array_files, json_file
from npusim.files.writing import safe_name
from npusim.report.pictures import render
from npusim.report.profiler import profile_files
from npusim.report.timeline import plot
from npusim.report.trace import trace_events

if TYPE_CHECKING:
    from npusim.runner.record import Record

_DPI = 110


def save(result: "Record", folder: Path) -> None:
    SavedFolder(folder, result.files).save(_contents(result))


def _contents(result: "Record") -> Iterator[tuple[str, Content]]:
    for file, tensor in array_files(result.tensors).items():
        yield file, result.tensors[tensor]
    timing = result.timing
    yield "result.json", json_file(result.to_dict())
    yield "timeline.png", render(plot(result), dpi=_DPI)
    yield "trace.json", json.dumps(trace_events(timing), separators=(",", ":")).encode()
    for number, launch in enumerate(timing.launches, 1):
        own = f"{number}-{safe_name(launch.launch.name)}/" if len(timing.launches) > 1 else ""
        for name, text in profile_files(launch):
            yield f"profile/{own}{name}", text.encode()

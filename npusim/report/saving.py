"""The folder that `Result.save` writes."""

import csv
import json
from collections.abc import Iterator
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

from npusim.files.folders import Content, SavedFolder, array_files, json_file
from npusim.files.writing import csv_cell, safe_name
from npusim.report.pictures import render
from npusim.report.profiler import profile_files
from npusim.report.timeline import plot
from npusim.report.trace import trace_events

if TYPE_CHECKING:
    from npusim.runner.record import Record

_DPI = 110
_STEP_COLUMNS = ("name", "kernel", "cycles", "time_us", "cube_utilisation", "hbm_bytes", "bound", "energy_uj")
_RATE_COLUMNS = {"cube": "cube_tops", "vector": "vector_gops", "gm": "gm_gbps", "hbm": "hbm_gbps"}


def save(result: "Record", folder: Path) -> None:
    SavedFolder(folder, result.files).save(_contents(result))


def _contents(result: "Record") -> Iterator[tuple[str, Content]]:
    for file, tensor in array_files(result.tensors).items():
        yield file, result.tensors[tensor]
    timing = result.timing
    yield "result.json", json_file(result.to_dict())
    if result.is_chain:
        yield "steps.csv", _steps_csv(result).encode()
    yield "timeline.png", render(plot(result), dpi=_DPI)
    yield "trace.json", json.dumps(trace_events(timing), separators=(",", ":")).encode()
    for number, launch in enumerate(timing.launches, 1):
        own = f"{number}-{safe_name(launch.launch.name)}/" if len(timing.launches) > 1 else ""
        for name, text in profile_files(launch):
            yield f"profile/{own}{name}", text.encode()


def _steps_csv(result: "Record") -> str:
    """A row for each step, with its rates and its bytes over each path."""
    text, paths = StringIO(), list(result.traffic)
    writer = csv.writer(text)
    writer.writerow([*_STEP_COLUMNS, *_RATE_COLUMNS.values(), *(f"{path}_bytes" for path in paths)])
    for step in result.steps:
        figures = [csv_cell(getattr(step, name)) for name in _STEP_COLUMNS]
        rates = [step.rates[name].achieved if name in step.rates else None for name in _RATE_COLUMNS]
        writer.writerow([*figures, *rates, *(step.traffic.get(path, 0) for path in paths)])
    return text.getvalue()

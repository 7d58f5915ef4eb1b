"""The pictures and traces that `Result.save` writes beside the values."""

from __future__ import annotations

import json
from base64 import b64encode
from html import escape
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from npusim.files.safe import atomic_write, safe_name
from npusim.report.profiler import write_profile
from npusim.report.timeline import plot
from npusim.report.trace import trace_events

if TYPE_CHECKING:
    from npusim.runner import Result

_DPI = 110


def save_reports(result: Result, folder: Path) -> None:
    timing = result._timing
    with atomic_write(folder / "timeline.png", "wb") as file:
        plot(result).savefig(file, format="png", dpi=_DPI)
    with atomic_write(folder / "trace.json") as file:
        file.write(json.dumps(trace_events(timing), separators=(",", ":")))
    for number, launch in enumerate(timing.launches, 1):
        own = f"{number}-{safe_name(launch.launch.name)}" if len(timing.launches) > 1 else ""
        write_profile(timing, launch, folder / "profile" / own)


def notebook_html(result: Result) -> str:
    picture = BytesIO()
    plot(result).savefig(picture, format="png", dpi=_DPI * 0.8)
    image = f'<img alt="timeline" src="data:image/png;base64,{b64encode(picture.getvalue()).decode()}">'
    return f"<pre>{escape(result.summary())}</pre>{image}"

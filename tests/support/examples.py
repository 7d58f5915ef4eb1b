"""The run files in programs/."""

from functools import cache
from pathlib import Path

import npusim

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "programs"
ALL = sorted(path.relative_to(PROGRAMS).as_posix() for path in PROGRAMS.rglob("*.yaml"))
SOUND = [name for name in ALL if not name.startswith("faults/")]
SMALL = [name for name in SOUND if not name.startswith("large/")]


@cache
def timed(name):
    return npusim.run(PROGRAMS / name, timing_only=True)

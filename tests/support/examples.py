"""The run files in programs/."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import npusim

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "programs"
LISTED = sorted(path.relative_to(PROGRAMS).as_posix() for path in PROGRAMS.rglob("*.yaml"))
HAS_COMPILER = bool(os.environ.get("CXX") or any(map(which, ("c++", "g++", "clang++"))) or find_spec("ziglang"))
ALL = [name for name in LISTED if HAS_COMPILER or not name.startswith("ascendc/")]
SOUND = [name for name in ALL if not name.startswith(("faults/", "ascendc/race"))]
SMALL = [name for name in SOUND if not name.startswith("large/")]


@cache
def timed(name):
    return npusim.run(PROGRAMS / name, timing_only=True)

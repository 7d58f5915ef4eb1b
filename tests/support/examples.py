"""The run files in programs/, and their recorded cycles. `python -m tests.support.examples` records them again."""

import json
from functools import cache
from pathlib import Path

import npusim

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "programs"
RECORD = ROOT / "tests" / "project" / "cycles.json"
ALL = sorted(path.relative_to(PROGRAMS).as_posix() for path in PROGRAMS.rglob("*.yaml"))
SOUND = [name for name in ALL if not name.startswith("faults/")]
SMALL = [name for name in SOUND if not name.startswith("large/")]


@cache
def timed(name):
    return npusim.run(PROGRAMS / name, timing_only=True)


def outcome(name):
    """The cycles, or the kind of fault that stops the run."""
    try:
        return npusim.run(PROGRAMS / name, timing_only=True).cycles
    except npusim.ProgramError as fault:
        return fault.diagnostics[0].kind


def record_again():
    old, new = json.loads(RECORD.read_text()), {name: outcome(name) for name in ALL}
    changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    for name in changed:
        before, after = old.get(name), new.get(name)
        change = f"  {after / before - 1:+.1%}" if isinstance(before, int) and isinstance(after, int) and before else ""
        print(f"{name:45} {before!s:>12} -> {after!s:>12}{change}")
    print(f"{len(changed)} of {len(new)} changed")
    RECORD.write_text(json.dumps(new, indent=1) + "\n")


if __name__ == "__main__":
    record_again()

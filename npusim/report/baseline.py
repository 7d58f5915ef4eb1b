"""A run against a saved result: whether it is slower, and what changed."""

import json
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from typing import Any, Self

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from npusim.errors import Site, error
from npusim.files.reading import read_text
from npusim.report.text import first_rows, paragraphs, yaml_value
from npusim.runner.record import Record

DEFAULT_TOLERANCE = 0.02
_ROWS = 8


class _Step(BaseModel):
    name: str
    cycles: NonNegativeInt


class _Pipe(BaseModel):
    busy: float


class Baseline(BaseModel):
    """The keys of `result.json` that a comparison needs. Release 1.0.0 saved no version, and no changes to the chip."""

    version: str = "1.0.0"
    hardware: str
    hardware_changes: dict[str, Any] | None = None
    cycles: NonNegativeInt
    time_us: NonNegativeFloat
    steps: list[_Step] = []
    pipes: dict[str, _Pipe] = {}

    @classmethod
    def of(cls, record: Record) -> Self:
        if not isinstance(record, Record):
            raise error("input", f"a baseline holds the Result of npusim.run, and not a {type(record).__name__}")
        return cls.model_validate(record.to_dict())

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        try:
            return cls.model_validate(json.loads(read_text(path)))
        except json.JSONDecodeError as failure:
            cause, line = f"it is not JSON ({failure.msg})", failure.lineno
        except ValidationError as failure:
            key = ".".join(map(str, failure.errors()[0]["loc"])) or "cycles"
            cause, line = f"it has no valid '{key}'", 0
        message = f"this is not the result of a finished run: {cause}. 'npusim run --save DIR' writes DIR/result.json"
        raise error("input", message, Site(str(path), line))

    def text(self) -> str:
        """JSON with a line for each key, which reads well in a diff."""
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in self.model_dump().items())
        return "{\n" + ",\n".join(lines) + "\n}\n"


def as_tolerance(value: str | float) -> float:
    """A share, from `2%` or `0.02`. A bare 2 could be either, and is refused."""
    text = str(value).strip()
    with suppress(ValueError):
        number = float(text.removesuffix("%"))
        if 0 <= number < (float("inf") if text.endswith("%") else 1):
            return number / 100 if text.endswith("%") else number
    raise error("input", f"a tolerance is a percentage such as 2%, or a share below 1 such as 0.02, but got '{value}'")


class Regression:
    """`change` is the share by which the run is slower: in cycles, or in time if the chip is another."""

    def __init__(self, before: Baseline, now: Baseline, tolerance: float) -> None:
        self.before, self.now, self.tolerance = before, now, tolerance
        same_chip = not self._chip_changes()
        old, new = (before.cycles, now.cycles) if same_chip else (before.time_us, now.time_us)
        self.change = (new - old) / old if old else float("inf") if new else 0.0
        self.passed = self.change <= tolerance

    def to_dict(self) -> dict[str, Any]:
        verdict = {"change": self.change, "tolerance": self.tolerance, "passed": self.passed}
        return {"cycles": self.before.cycles, **verdict, "message": str(self)}

    def __str__(self) -> str:
        before, now = self.before, self.now
        how = (
            f"{abs(self.change):.2%} {'slower' if self.change > 0 else 'faster'} than" if self.change else "the same as"
        )
        verdict = f"{'within' if self.passed else 'FAILED: more than'} the tolerance of {100 * self.tolerance:g}%"
        head = [f"baseline: {how} the saved run ({now.cycles:,} cycles against {before.cycles:,}), {verdict}"]
        if changes := self._chip_changes():
            head.append(f"The chip changed, so times are compared: {'; '.join(changes[:_ROWS])}.")
        if before.version != now.version:
            head.append(f"npusim's version changed from {before.version} to {now.version}, and its model may have.")
        steps = [{step.name: step.cycles for step in run.steps} for run in (before, now)]
        busy = [{name: pipe.busy for name, pipe in run.pipes.items()} for run in (before, now)]
        return paragraphs([head, _changes("step", *steps), _changes("busy pipe", *busy)])

    def _chip_changes(self) -> list[str]:
        before, now = self.before, self.now
        found = [f"it was {before.hardware}, and is {now.hardware}"] * (before.hardware != now.hardware)
        if before.hardware_changes is not None:
            old, new = before.hardware_changes, now.hardware_changes or {}
            for key in {**old, **new}:
                was, became = (yaml_value(keys[key]) if key in keys else "the preset's" for keys in (old, new))
                found += [f"{key} was {was}, and is {became}"] * (was != became)
        elif before.time_us and now.time_us:
            was_mhz, mhz = (round(run.cycles / run.time_us) for run in (before, now))
            found += [f"clock_mhz was {was_mhz}, and is {mhz}"] * (was_mhz != mhz)
        return found


def _changes(heading: str, old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
    change = {name: round(new.get(name, 0) - old.get(name, 0)) for name in {**old, **new}}
    names = sorted(filter(change.get, change), key=lambda name: -abs(change[name]))
    rows = [
        (f"  {name}", *(f"{run[name]:,.0f}" if name in run else "-" for run in (old, new)), f"{change[name]:+,}")
        for name in names
    ]
    return first_rows((heading, "saved", "now", "change"), rows, "<>>>", _ROWS)

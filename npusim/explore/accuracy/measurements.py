"""Measured times, each with the run that rebuilds it: one row of a CSV file."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from os.path import abspath, isfile
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, model_validator

from npusim.errors import NpusimError, Site, error, suggest
from npusim.files.documents import Document, load_yaml, parse_value
from npusim.files.reading import read_text
from npusim.files.schema import Count, Model, validate
from npusim.hardware import DEFAULT_PRESET, load_hardware, preset_names
from npusim.models.network import COLLECTIVES
from npusim.runner.paths import files_of

PUBLISHED = Path(__file__).with_name("published.csv")
_YAML_COLUMNS = ("params", "busy_us")
_LABELS = ("id", "set", "group", "source", "reference", "note")


class Columns(Model):
    """What a row may say. An empty cell is left to its default."""

    id: str
    time_us: PositiveFloat
    run: str | None = Field(None, description="A run file, which the other columns override")
    kernel: str | None = None
    model: str | None = Field(None, description="A language model's config.json, whose options `params` holds")
    params: dict[str, Any] = Field({})
    hardware: str | None = None
    clock_mhz: PositiveFloat | None = None
    cores: Count | None = None
    l2: Literal["cold", "warm", "running"] | None = None
    busy_us: dict[str, PositiveFloat] = Field({}, description="By pipe, as in {cube.mte2: 3552}")
    with_launch: bool = Field(True, description="Whether time_us includes the launch overhead")
    complete: bool = Field(True, description="Whether the measured kernel made no choices that the row leaves out")
    fit: bool = Field(True, description="Whether calibrate may use the row; if not, it is only predicted")
    skip: str | None = Field(None, description="Why the row cannot be run")
    set: str = "all"
    group: str = "all"
    source: str = "own"
    reference: str = ""
    note: str = ""

    @model_validator(mode="after")
    def _names_a_run(self) -> "Columns":
        if not (self.run or self.kernel or self.model or self.skip):
            raise ValueError("a row needs a 'kernel' or a 'run' file, or a 'model'")
        if self.model or self.kernel in COLLECTIVES:
            unused: dict[str, object] = {name: getattr(self, name) for name in ("run", "cores", "l2", "busy_us")}
            unused |= {"kernel": self.model and self.kernel, "with_launch": not self.with_launch}
            if given := [name for name, value in unused.items() if value]:
                raise ValueError(f"a row of a model or a collective takes no {given[0]}. Leave that cell empty")
        return self


class Measurement(Columns):
    """A row, and where it was written. Paths in it are relative to that file."""

    file: Path
    line: int

    @property
    def site(self) -> Site:
        return Site(str(self.file), self.line)

    @property
    def chip(self) -> str | None:
        """The row's own `hardware`, as `chip_name` spells it."""
        return self.hardware and chip_name(self.hardware, self.file.parent)

    def run_file(self) -> Document:
        return load_yaml(self.file.parent / self.run, self.site) if self.run else Document.from_dict({})

    def files(self) -> set[Path]:
        """Every file that the row depends on, down to the bases of its chip."""
        found = files_of(Document({"kernel": self.kernel, "hardware": self.chip, "model": self.model}, self.file))
        with suppress(NpusimError):  # a file that cannot be read is reported when the row is run
            found += files_of(self.run_file())
        return {file.resolve() for file in found}

    def runs_on(self) -> str | None:
        """Its own chip, its run file's or the default. None if the run file describes one in place."""
        if self.chip:
            return self.chip
        document = self.run_file()
        spec = document.data.get("hardware", DEFAULT_PRESET)
        return chip_name(spec, document.folder) if isinstance(spec, str) else None


def chip_name(spec: str, folder: Path) -> str:
    """One spelling for each chip: a preset's name, or a path that holds in any working directory."""
    if (name := spec.strip().lower()) in preset_names():
        return name
    path = abspath(folder / spec)
    return path if isfile(path) or Path(spec).suffix else spec


def read_measurements(path: str | Path = PUBLISHED, hardware: str | None = None) -> list[Measurement]:
    """The rows of a CSV file. `hardware` is a chip in place of each row's own."""
    if hardware:
        load_hardware(hardware)  # so that a bad one is reported once, not for each row
    rows: dict[str, Measurement] = {}
    for line, cells in _records(Path(path)):
        site = Site(str(path), line)
        for column in cells.keys() & _YAML_COLUMNS:
            cells[column] = parse_value(cells[column], f"{site}, column {column}")
        cells |= {"hardware": chip_name(hardware, Path())} if hardware else {}
        if isinstance(busy := cells.get("busy_us"), dict):
            cells["busy_us"] = {str(pipe).lower(): time for pipe, time in busy.items()}
        columns = validate(Columns, {"id": f"line {line}", **cells}, lambda *keys, site=site: site)
        if columns.id in rows:
            raise error("input", f"two rows have the id '{columns.id}'", rows[columns.id].site, site)
        rows[columns.id] = Measurement.model_construct(**dict(columns), file=Path(path), line=line)
    if not rows:
        raise error("input", "there are no measurements below the header", Site(str(path), 1))
    return list(rows.values())


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's line, and its cells that are not empty. Columns that npusim does not know are left out."""
    (first, header), *rows = _table(path)
    site, unknown = Site(str(path), first), [name for name in header if name and name not in Columns.model_fields]
    for name in header:
        if name in Columns.model_fields and header.count(name) > 1:
            raise error("input", f"the column '{name}' is given twice", site)
    for name in unknown:  # a misspelt column, left out, would time another run than the one that was measured
        if near := get_close_matches(name, Columns.model_fields.keys() - {*header, *_LABELS}, 1, 0.7):
            raise error("input", f"unknown column '{name}'. Did you mean '{near[0]}'? If not, rename it", site)
    if unknown:
        print(f"note: {site}: these columns are not read: {', '.join(unknown)}", file=sys.stderr)
    for line, row in rows:
        cells = {name: cell for name, cell in zip(header, row, strict=False) if cell and name in Columns.model_fields}
        if not cells or (row[0].startswith("#") and not re.match(r"[\d.]", cells.get("time_us", ""))):
            continue
        if any(row[len(header) :]):
            message = f"this row has more than {len(header)} cells. Put double quotes round a cell that holds commas"
            raise error("input", message, Site(str(path), line))
        for name in cells.keys() & {"time_us", "clock_mhz"}:
            if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cells[name]):
                message = f"{name} is '{cells[name]}'. Write it with a decimal point, and no mark between thousands"
                raise error("input", message, Site(str(path), line))
            cells[name] = cells[name].replace(",", ".")
        yield line, cells


def _table(path: Path) -> list[tuple[int, list[str]]]:
    """Lines and cells from the header on. It is the first row with a cell `time_us`, and so shows the delimiter."""
    lines = io.StringIO(read_text(path)).readlines()
    for above, line in enumerate(lines):
        if found := re.search(r"""(?i)(?:^|([,;\t|]))[ "]*time[ _]us[ "]*(?:([,;\t|])|$)""", line):
            if re.match(r"#.*:|# ", line):
                continue
            reader = csv.reader(lines[above:], delimiter=found[1] or found[2] or ",", skipinitialspace=True)
            try:
                rows = [(above + reader.line_num, [cell.strip() for cell in row]) for row in reader]
            except csv.Error as problem:
                raise error("input", f"this is not CSV: {problem}", Site(str(path), above + reader.line_num)) from None
            header = [name.lower().replace(" ", "_") for name in rows[0][1]]
            while not header[-1]:
                header.pop()
            return [(above + 1, header), *rows[1:]]
    raise error("input", "there are no measurements: no line names a column 'time_us'", Site(str(path), 1))


def select(rows: list[Measurement], names: list[str]) -> list[Measurement]:
    """The rows whose id, group, set or source starts with one of the names. With no names, all."""
    labels = [[label.lower() for label in (row.id, row.group, row.set, row.source)] for row in rows]
    for name in names:
        if not any(label.startswith(name.lower()) for own in labels for label in own):
            groups = sorted({label for own in labels for label in own[1:]})
            raise error("input", f"no measurement is named '{name}'. {suggest(name, groups)}")
    prefixes = tuple(map(str.lower, names)) or ("",)
    return [row for row, own in zip(rows, labels, strict=True) if any(label.startswith(prefixes) for label in own)]

"""Finished points, appended to a file as they come, so that interrupted work can be resumed."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import IO

from npusim import __version__
from npusim.errors import NpusimError
from npusim.explore.points import Point, Trial, measure
from npusim.explore.pool import Failure, Pool
from npusim.files.writing import explained, plain
from npusim.hardware import load_hardware
from npusim.runner.paths import files_of


class Journal:
    """Gives each trial's point: from the file if it is there and nothing has changed since, else from the pool."""

    def __init__(self, pool: Pool, file: IO[str] | None = None) -> None:
        self.pool, self.file = pool, file
        self.known: dict[str, Point] = {}
        self.resumed = 0
        if file:
            file.seek(0)
            for line in file:
                with suppress(ValueError, TypeError):  # a line that a crash cut short
                    key, fields = json.loads(line)
                    self.known[key] = Point(**fields | {"where": tuple(fields["where"])})

    def measure(self, trials: Sequence[Trial]) -> Iterator[tuple[int, Point]]:
        """Each trial's position and point, in the order of finishing."""
        keys = [_fingerprint(trial) if self.file else "" for trial in trials]
        missing = [position for position, key in enumerate(keys) if key not in self.known]
        for position, key in enumerate(keys):
            if key in self.known:
                self.resumed += 1
                yield position, self.known[key]
        for index, point in self.pool.run(measure, [trials[position] for position in missing]):
            if isinstance(point, Failure):  # not recorded, as it may go better next time
                point = Point(point.kind, message=point.message, where=point.where)
            elif self.file:
                self.file.write("\n" + json.dumps([keys[missing[index]], asdict(point)]))
                self.file.flush()
            yield missing[index], point


@contextmanager
def open_journal(pool: Pool, path: Path) -> Iterator[Journal]:
    """The file is removed once the work is done, and kept if the work is cut short."""
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+", encoding="ascii", errors="replace")
    with file:
        yield Journal(pool, file)
    path.unlink(missing_ok=True)


def _fingerprint(trial: Trial) -> str:
    """Changes with the run file, the chip, every file that they name, and a kernel's neighbouring modules."""
    document = trial.document
    files = [file for file in files_of(document) if file != document.path]
    files += [module for file in files if file.suffix == ".py" for module in sorted(file.parent.glob("*.py"))]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    chip = None
    with suppress(NpusimError):  # the trial itself reports it
        chip = load_hardware(document.data.get("hardware"), document).model_dump_json()
    facts = [__version__, plain(document.data), chip, stamps, trial.values, trial.cutoff]
    return sha256(json.dumps(facts).encode()).hexdigest()[:32]

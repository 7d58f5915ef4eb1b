"""Count the repeats of each fault, and word only the first."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from npusim.errors import Diagnostic, Kind, Site
from npusim.isa.program import CoreId, list_cores

Severity = Literal["error", "warning"]
MOST_REPORTED = 50


class Text(NamedTuple):
    """A fault in words: a title and the lines under it."""

    kind: Kind
    lines: list[str]
    where: list[Site | None]


@dataclass
class _Fault:
    severity: Severity
    describe: Callable[[], Text]
    count: int = 0
    cores: dict[CoreId, None] = field(default_factory=dict)

    def diagnostic(self) -> Diagnostic:
        kind, lines, where = self.describe()
        if self.count > 1:
            lines.append(f"This happens {self.count:,} times, on {list_cores(sorted(self.cores))}.")
        places = tuple(dict.fromkeys(str(site) for site in where if site))
        return Diagnostic(kind, "\n  ".join(lines), places, self.severity, self.count)


class Findings:
    """Faults by a key, which is the same for all iterations and cores."""

    def __init__(self) -> None:
        self._faults: dict[Hashable, _Fault] = {}

    def add(
        self,
        key: Hashable,
        severity: Severity,
        describe: Callable[[], Text],
        cores: Iterable[CoreId] = (),
        count: int = 1,
    ) -> None:
        if key not in self._faults:
            self._faults[key] = _Fault(severity, describe)
        fault = self._faults[key]
        fault.count += count
        fault.cores.update(dict.fromkeys(cores))

    @property
    def has_errors(self) -> bool:
        return any(fault.severity == "error" for fault in self._faults.values())

    def counts(self) -> dict[Hashable, int]:
        return {key: fault.count for key, fault in self._faults.items()}

    def diagnostics(self) -> list[Diagnostic]:
        """Errors first. In a file with one line for each instruction every repeat is a fault, so the list is cut."""
        faults = sorted(self._faults.values(), key=lambda fault: fault.severity != "error")
        shown = [fault.diagnostic() for fault in faults[:MOST_REPORTED]]
        if rest := faults[MOST_REPORTED:]:
            message = f"{len(rest):,} more not shown. Mend those above, and run again."
            count = sum(fault.count for fault in rest)
            shown.append(Diagnostic(rest[0].describe().kind, message, (), rest[0].severity, count))
        return shown

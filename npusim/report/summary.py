"""A result as text for the terminal."""

from typing import TYPE_CHECKING

from npusim.errors import counted, listed
from npusim.report.text import figure, paragraphs, table, yaml_value
from npusim.runner.compare import Check
from npusim.runner.record import Record

if TYPE_CHECKING:
    from npusim.runner.watching import Watched

_MOST_CHANGES = 4
_WIDTH = 100
_BAR = 20
_RATE_NAMES = {"cube": "Cube", "vector": "Vector", "gm": "GM"}


def summarise(result: Record) -> str:
    sections = [_settings(result), _headline(result), _steps(result), _pipes(result), _usage(result), remarks(result)]
    return paragraphs(sections)


def title(result: Record) -> str:
    """What ran, and on which chip."""
    what = counted(len(result.steps), "step") if len(result.steps) > 1 else result.steps[0].name
    return f"{what} on {result.hardware.name}"


def _settings(result: Record) -> list[str]:
    if result.is_chain:
        return [f"{counted(len(result.steps), 'step')} on {result.hardware.name}, {result.l2} L2"]
    kinds = [core.kind for core in result.timing.launches[0].cores]
    cores = [counted(kinds.count(kind), kind if kind == "core" else f"{kind} core") for kind in dict.fromkeys(kinds)]
    lines = [f"{title(result)}, {' and '.join(cores)}"]
    lines[0] += {"warm": ", warm L2", "running": ", within a running model"}.get(result.l2, "")
    for name, value in result.params.items():
        if value is not None:
            setting = f"{name}={yaml_value(value)}"
            if len(lines) == 1 or len(lines[-1]) + len(setting) >= _WIDTH:
                lines.append(" ")
            lines[-1] += f" {setting}"
    return lines


def _headline(result: Record) -> list[str]:
    busiest = max(result.pipes, key=lambda name: result.pipes[name].busy, default=None)
    others = "".join(f"; {time:,.3f} µs if {l2}" for l2, time in result.time_us_by_l2.items() if l2 != result.l2)
    rows = [
        ("cycles", f"{result.cycles:,}"),
        ("time", f"{result.time_us:,.3f} µs at {result.hardware.clock_mhz:g} MHz{others}"),
        *likely_range(result),
        ("instructions", f"{result.instructions:,}"),
        ("check", verdict(result)),
        ("pipeline efficiency", f"{result.pipeline_efficiency:.1%}" + (f" ({busiest})" if busiest else "")),
        *((label, f"{value:.4g}") for label, value in result.metrics.items()),
    ]
    figures = {"µJ": result.energy_uj, "W": result.power_w, "mm²": result.area_mm2}
    if known := [f"{figure(value)} {unit}" for unit, value in figures.items() if value is not None]:
        rows.append(("estimates", f"{', '.join(known)}, for comparing designs"))
    return table(rows, "<<")


def likely_range(result: Record) -> list[tuple[str, str]]:
    if not result.time_range_us:
        return []
    whose = "with the tiles of the vendor's library or compiler" if result.tiled_by_library else "as it is written"
    return [("on a real chip", f"likely {' to '.join(map(figure, result.time_range_us))} µs, {whose}")]


def _steps(result: Record) -> list[str]:
    if not result.is_chain:
        return []
    rows: list[tuple[str, ...]] = [
        ("step", "kernel", "cycles", "µs", "share", "bound", "Cube", "GM GB/s", "HBM bytes", "µJ", "check")
    ]
    for step in result.steps:
        figures = "".join(f"; {label} {value:.4g}" for label, value in step.metrics.items())
        share, check = step.cycles / max(1, result.cycles), _step_verdict(step.check, result.timing_only) + figures
        time = f"{step.cycles:,}", f"{step.time_us:,.3f}", f"{share:.1%}"
        rates = f"{step.cube_utilisation:.1%}", figure(step.rates["gm"].achieved) if "gm" in step.rates else "0"
        energy = "" if step.energy_uj is None else figure(step.energy_uj)
        rows.append((step.name, step.kernel, *time, step.bound, *rates, f"{step.hbm_bytes:,}", energy, check))
    return table(rows, "<<>>><>>>><")


def _pipes(result: Record) -> list[str]:
    rows = [("pipe", "busy", "stalled", "idle", "# busy, - stalled")]
    for name, pipe in result.pipes.items():
        busy, active = (
            round(_BAR * cycles / max(1, result.cycles)) for cycles in (pipe.busy, pipe.busy + pipe.stalled)
        )
        bar = ("#" * busy).ljust(active, "-").ljust(_BAR, ".")
        # Rounding the running totals keeps the three figures adding up.
        first, second = round(pipe.busy), round(pipe.busy + pipe.stalled)
        rows.append((name, f"{first:,}", f"{second - first:,}", f"{result.cycles - second:,}", bar))
    return table(rows, "<>>><") if result.pipes else []


def _usage(result: Record) -> list[str]:
    rows = []
    for name, rate in result.rates.items():
        against = (f"of a peak of {figure(rate.peak)}", f"{rate.achieved / rate.peak:.1%}") if rate.peak else ("", "")
        rows.append((_RATE_NAMES.get(name, name.upper()), figure(rate.achieved), rate.unit, *against))
    for space, use in result.buffers.items():
        rows.append((space.upper(), f"{use.used:,}", "bytes", f"of {use.size:,}", f"{use.used / use.size:.1%}"))
    return table(rows, "<><<>")


def remarks(result: Record) -> list[str]:
    """The notes and diagnostics that go with any text about a run."""
    return [*(f"note: {note}" for note in notes(result)), *map(str, result.diagnostics)]


def notes(result: Record) -> list[str]:
    notes, name, changes = list(result.notes), result.hardware.name, result.hardware_changes
    if changes:
        shown = listed((f"{key}={yaml_value(value)}" for key, value in changes.items()), _MOST_CHANGES)
        notes.append(f"the chip is {result.hardware_base} with {shown}")
        name = f"this variant of {name}" if name == result.hardware_base else name
    if not result.measured:
        notes.append(f"{name} has not been compared with measurements of a real chip")
    elif not result.time_range_us:
        notes.append(f"{name} has no time_range for this kind of run, so the error of its time is not known")
    return notes


def verdict(result: Record) -> str:
    """Whether a run's values are right, as far as they were checked."""
    if result.timing_only:
        return "skipped (timing only): neither values nor races were looked at"
    text = _step_verdict(result.check, timing_only=False)
    if result.check and result.check.passed is None:
        return f"{text}; nothing checks {', '.join(result.checked['unchecked'])}"
    return text


def _step_verdict(check: Check | None, timing_only: bool) -> str:
    if check is None:
        return "skipped (timing only)" if timing_only else "none (no reference)"
    word = {True: "passed", False: "FAILED", None: "partly checked"}[check.passed]
    return f"{word}, {_error(check)}"


def _error(check: Check) -> str:
    return f"max abs error {check.max_abs_error:.3g}" if check.max_abs_error else "exact"


def show_trail(trail: "list[Watched]") -> str:
    rows = [("watch", "value", "from", "line", "core", "")]
    for row in trail:
        value = "" if row.value is None else f"{row.value:.7g}" if isinstance(row.value, float) else str(row.value)
        rows.append(("  " * (row.depth + 1) + row.element, value, row.op, row.where, row.core, row.remark))
    return "\n".join(table(rows, "<><<<<"))

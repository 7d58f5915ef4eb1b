"""A result as text for the terminal."""

from npusim.errors import counted
from npusim.report.text import paragraphs, table, yaml_value
from npusim.runner.compare import Check
from npusim.runner.record import Record

_MOST_CHANGES = 4
_WIDTH = 100
_BAR = 20
_RATE_NAMES = {"cube": "Cube", "vector": "Vector", "gm": "GM"}


def summarise(result: Record) -> str:
    sections = [_title(result), _headline(result), _steps(result), _pipes(result), _usage(result), remarks(result)]
    return paragraphs(sections)


def _title(result: Record) -> list[str]:
    if result.is_chain:
        return [f"{counted(len(result.steps), 'step')} on {result.hardware.name}, {result.l2} L2"]
    kinds = [core.kind for core in result.timing.launches[0].cores]
    cores = [counted(kinds.count(kind), kind if kind == "core" else f"{kind} core") for kind in dict.fromkeys(kinds)]
    lines = [f"{result.steps[0].name} on {result.hardware.name}, {' and '.join(cores)}"]
    lines[0] += ", warm L2" * (result.l2 == "warm")
    for name, value in result.params.items():
        if value is not None:
            setting = f"{name}={yaml_value(value)}"
            if len(lines) == 1 or len(lines[-1]) + len(setting) >= _WIDTH:
                lines.append(" ")
            lines[-1] += f" {setting}"
    return lines


def _headline(result: Record) -> list[str]:
    busiest = max(result.pipes, key=lambda name: result.pipes[name].busy, default=None)
    rows = [
        ("cycles", f"{result.cycles:,}"),
        ("time", f"{result.time_us:,.3f} µs at {result.hardware.clock_mhz:g} MHz"),
        ("instructions", f"{result.instructions:,}"),
        ("check", verdict(result)),
        ("pipeline efficiency", f"{result.pipeline_efficiency:.1%}" + (f" ({busiest})" if busiest else "")),
        *((label, f"{value:.4g}") for label, value in result.metrics.items()),
    ]
    return table(rows, "<<")


def _steps(result: Record) -> list[str]:
    if not result.is_chain:
        return []
    rows = [("step", "kernel", "cycles", "µs", "share", "check")]
    for step in result.steps:
        figures = "".join(f"; {label} {value:.4g}" for label, value in step.metrics.items())
        share, check = step.cycles / max(1, result.cycles), _step_verdict(step.check, result.timing_only) + figures
        rows.append((step.name, step.kernel, f"{step.cycles:,}", f"{step.time_us:,.3f}", f"{share:.1%}", check))
    return table(rows, "<<>>><")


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
        against = (f"of a peak of {_figure(rate.peak)}", f"{rate.achieved / rate.peak:.1%}") if rate.peak else ("", "")
        rows.append((_RATE_NAMES.get(name, name.upper()), _figure(rate.achieved), rate.unit, *against))
    for space, use in result.buffers.items():
        rows.append((space.upper(), f"{use.used:,}", "bytes", f"of {use.size:,}", f"{use.used / use.size:.1%}"))
    return table(rows, "<><<>")


def remarks(result: Record) -> list[str]:
    """The notes and diagnostics that go with any text about a run."""
    notes, name, changes = list(result.notes), result.hardware.name, result.hardware_changes
    if changes:
        shown = [f"{key}={yaml_value(value)}" for key, value in changes.items()][:_MOST_CHANGES]
        more = f" and {len(changes) - len(shown)} more" * (len(changes) > len(shown))
        notes.append(f"the chip is {result.hardware_base} with {', '.join(shown)}{more}")
        name = f"this variant of {name}" if name == result.hardware_base else name
    if not result.measured:
        notes.append(f"{name} has not been compared with measurements of a real chip")
    return [*(f"note: {note}" for note in notes), *map(str, result.diagnostics)]


def verdict(result: Record) -> str:
    """Whether a run's values are right, as far as they were checked."""
    if result.timing_only:
        return "skipped (timing only): neither values nor races were looked at"
    if result.check and result.check.passed and (unchecked := result.checked["unchecked"]):
        return f"partly checked, {_error(result.check)}; nothing checks {', '.join(unchecked)}"
    return _step_verdict(result.check, timing_only=False)


def _step_verdict(check: Check | None, timing_only: bool) -> str:
    if check is None:
        return "skipped (timing only)" if timing_only else "none (no reference)"
    return f"{'passed' if check.passed else 'FAILED'}, {_error(check)}"


def _error(check: Check) -> str:
    return f"max abs error {check.max_abs_error:.3g}" if check.max_abs_error else "exact"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

"""A result as text for the terminal."""

from typing import TYPE_CHECKING

from npusim.errors import counted
from npusim.hardware import load_hardware, preset_names
from npusim.report.text import paragraphs, table, yaml_value

if TYPE_CHECKING:
    from npusim.runner.compare import Check
    from npusim.runner.record import Record

_WIDTH = 100
_BAR = 20
_RATE_NAMES = {"cube": "Cube", "vector": "Vector", "gm": "GM"}


def summarise(result: "Record") -> str:
    sections = [_title(result), _headline(result), _steps(result), _pipes(result), _usage(result), _remarks(result)]
    return paragraphs(sections)


def _title(result: "Record") -> list[str]:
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


def _headline(result: "Record") -> list[str]:
    busiest = max(result.pipes, key=lambda name: result.pipes[name].busy, default=None)
    rows = [
        ("cycles", f"{result.cycles:,}"),
        ("time", f"{result.time_us:,.3f} µs at {result.hardware.clock_mhz:g} MHz"),
        ("instructions", f"{result.instructions:,}"),
        ("check", _verdict(result.check, result.timing_only)),
        ("pipeline efficiency", f"{result.pipeline_efficiency:.1%}" + (f" ({busiest})" if busiest else "")),
        *((label, f"{value:.4g}") for label, value in result.metrics.items()),
    ]
    return table(rows, "<<")


def _steps(result: "Record") -> list[str]:
    if not result.is_chain:
        return []
    rows = [("step", "kernel", "cycles", "µs", "share", "check")]
    for step in result.steps:
        figures = "".join(f"; {label} {value:.4g}" for label, value in step.metrics.items())
        share, verdict = step.cycles / max(1, result.cycles), _verdict(step.check, result.timing_only) + figures
        rows.append((step.name, step.kernel, f"{step.cycles:,}", f"{step.time_us:,.3f}", f"{share:.1%}", verdict))
    return table(rows, "<<>>><")


def _pipes(result: "Record") -> list[str]:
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


def _usage(result: "Record") -> list[str]:
    rows = []
    for name, rate in result.rates.items():
        against = (f"of a peak of {_figure(rate.peak)}", f"{rate.achieved / rate.peak:.1%}") if rate.peak else ("", "")
        rows.append((_RATE_NAMES.get(name, name.upper()), _figure(rate.achieved), rate.unit, *against))
    for space, use in result.buffers.items():
        rows.append((space.upper(), f"{use.used:,}", "bytes", f"of {use.size:,}", f"{use.used / use.size:.1%}"))
    return table(rows, "<><<>")


def _remarks(result: "Record") -> list[str]:
    notes = list(result.notes)
    if not result.hardware.measured:
        name = result.hardware.name
        if name in preset_names() and load_hardware(name).measured:
            name = f"this variant of {name}"
        notes.append(f"{name} has not been compared with measurements of a real chip")
    return [*(f"note: {note}" for note in notes), *map(str, result.diagnostics)]


def _verdict(check: "Check | None", timing_only: bool) -> str:
    if check is None:
        return "skipped (timing only)" if timing_only else "none (no reference)"
    error = f"max abs error {check.max_abs_error:.3g}" if check.max_abs_error else "exact"
    return f"{'passed' if check.passed else 'FAILED'}, {error}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

"""A result as text for the terminal."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

from npusim.errors import Site, counted, error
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
        shown = [f"{key}={yaml_value(value)}" for key, value in changes.items()][:_MOST_CHANGES]
        more = f" and {len(changes) - len(shown)} more" * (len(changes) > len(shown))
        notes.append(f"the chip is {result.hardware_base} with {', '.join(shown)}{more}")
        name = f"this variant of {name}" if name == result.hardware_base else name
    if not result.measured:
        notes.append(f"{name} has not been compared with measurements of a real chip")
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


class LoweredLine(NamedTuple):
    """One line of the file, summed over all cores. `automatic` counts the flags and barriers placed for it."""

    where: str
    op: str
    runs: int
    instructions: dict[str, int]
    automatic: int


def lowering(result: Record) -> list[LoweredLine]:
    program, runs = result.program, Counter[Site]()
    names: dict[Site, dict[str, None]] = defaultdict(dict)
    became: dict[Site, Counter[str | None]] = defaultdict(Counter)
    for ops, launch in zip(result.source_ops, program.launches, strict=True):
        if ops is not None:
            for (site, name), count in ops.items():
                runs[site] += count
                names[site][name] = None
            for instruction, count in zip(launch.instructions, launch.counts.tolist(), strict=True):
                if count:
                    became[instruction.site][None if instruction.automatic else instruction.op] += count
    if all(ops is None for ops in result.source_ops):
        raise error(
            "input",
            "only an imported kernel has a lowering to show. `npusim dump` lists any run's instructions",
        )
    return [
        LoweredLine(
            str(site), ", ".join(names[site]), runs[site], {op: n for op, n in counts.items() if op}, counts[None]
        )
        for site, counts in sorted(became.items())
    ]


def show_lowering(lines: list[LoweredLine]) -> str:
    rows = [("line", "op", "runs", "instructions", "each", "auto sync", "made of")]
    for line in lines:
        total = sum(line.instructions.values())
        parts = ", ".join(f"{count:,} {op}" for op, count in line.instructions.items())
        each = f"{total / line.runs:,.1f}".removesuffix(".0") if line.runs else ""
        rows.append((line.where, line.op, f"{line.runs:,}", f"{total:,}", each, f"{line.automatic:,}", parts))
    runs, automatic = sum(line.runs for line in lines), sum(line.automatic for line in lines)
    total = sum(sum(line.instructions.values()) for line in lines)
    rows.append(("total", "", f"{runs:,}", f"{total:,}", f"{total / max(1, runs):,.1f}", f"{automatic:,}", ""))
    return "\n".join(table(rows, "<<>>>><"))

"""What each op of an imported kernel became, for `--lowering`."""

from collections import Counter, defaultdict
from typing import NamedTuple

from npusim.errors import Site, error
from npusim.report.text import table
from npusim.runner.record import Record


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

"""`npusim mirror`: the simulator and the Triton mirror, side by side."""

import argparse
import atexit
import gc
from dataclasses import asdict

from npusim.cli.options import add_json, add_run_file, overrides
from npusim.cli.output import progress_bar
from npusim.gpu.mirror import Agreement, Mirroring, Speed, mirror
from npusim.report.text import table
from npusim.runner import load_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_file(parser)
    add_json(parser)


def execute(args: argparse.Namespace) -> int:
    atexit.unregister(gc.freeze)  # or Triton's bindings report what is frozen as leaked
    with progress_bar() as progress:
        both = mirror(load_plan(args.file, overrides(args)), progress)
    if args.json:
        args.reply(
            {
                "passed": all(output.passed for output in both.outputs.values()),
                "outputs": {name: asdict(output) for name, output in both.outputs.items()},
                "unit": both.unit,
                "npu": {"device": both.result.hardware.name, "cycles": both.result.cycles, **asdict(both.on_npu)},
                "gpu": both.on_gpu and {"device": both.device, **asdict(both.on_gpu)},
                "diagnostics": [asdict(diagnostic) for diagnostic in both.diagnostics],
            }
        )
    else:
        print("\n".join(_report(both)))
    return int(any(diagnostic.severity == "error" for diagnostic in both.diagnostics))


def _report(both: Mirroring) -> list[str]:
    rows = [
        ["", "time", "rate", "peak", "share"],
        [f"{both.result.hardware.name} (simulated)", *_figures(both.on_npu, both.unit)],
        [both.device or "Triton's interpreter", *_figures(both.on_gpu, both.unit)],
    ]
    footnote = (
        "The GPU's peak was measured just now, on a large copy or library matmul."
        if both.on_gpu
        else "No GPU was used: the interpreter compared values and timed nothing."
    )
    verdicts = [f"{name}: {_verdict(output)}" for name, output in both.outputs.items()]
    return [*both.result.notes, *verdicts, "", *table(rows, "<>>>>"), "", footnote, *map(str, both.diagnostics)]


def _verdict(output: Agreement) -> str:
    if output.identical:
        return "identical on both"
    return f"{'equal within rounding' if output.passed else 'DIFFERENT'}, by at most {output.max_abs_error:.3g}"


def _figures(speed: Speed | None, unit: str) -> list[str]:
    if speed is None:
        return ["-"] * 4
    of_peak = [f"{speed.peak:,.1f} {unit}", f"{speed.rate / speed.peak:.1%}"] if speed.peak else ["unlimited", "-"]
    return [f"{speed.time_us:,.2f} µs", f"{speed.rate:,.1f} {unit}", *of_peak]

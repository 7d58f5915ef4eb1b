"""One run file on the simulator and on the Triton mirror: their values, times and shares of peak."""

import os
from dataclasses import dataclass
from math import prod

import numpy as np

from npusim import gpu
from npusim.errors import Diagnostic, error
from npusim.lang.operands import Expect
from npusim.runner import Plan, Record, execute
from npusim.runner.compare import compare
from npusim.runner.execution import Progress

MATMULS = ("matmul", "quant_matmul")
KERNELS = ("quantize", "quantize_transpose", "dequantize", "transpose", *MATMULS)
_FLOATS = ("fp16", "bf16", "fp32")
_FP8 = ("fp8_e4m3", "fp8_e5m2")
_MATMUL_SETTINGS = {
    "dtype": (*_FLOATS, "int8", *_FP8),
    "relu": (False,),
    "epilogue": ("none",),
    "out_scale": (None,),
    "scaling": ("per_tensor", "per_token"),
    "zero_points": ("none",),
}
"""The values that the mirror takes for each parameter that changes the result. Tiles and policies do not."""


@dataclass(frozen=True)
class Speed:
    """`rate` and `peak` are in the Mirroring's unit. A peak of None is unlimited."""

    time_us: float
    rate: float
    peak: float | None


@dataclass(frozen=True)
class Agreement:
    """How one output compares."""

    identical: bool
    passed: bool
    max_abs_error: float


@dataclass(frozen=True)
class Mirroring:
    """`device` and `on_gpu` are None where Triton's interpreter stood in for a GPU."""

    result: Record
    outputs: dict[str, Agreement]
    diagnostics: list[Diagnostic]
    unit: str
    on_npu: Speed
    device: str | None
    on_gpu: Speed | None


def mirror(plan: Plan, progress: Progress | None = None) -> Mirroring:
    """Runs both on the same inputs."""
    _check_mirrored(plan)
    _start_triton()
    from npusim.gpu import twins

    job, result = plan.steps[0].job, execute(plan, progress=progress)
    twin = twins.Twin(job, result.tensors)
    outputs, diagnostics = {}, list(result.diagnostics)
    for name, values in twin.outputs().items():
        simulated = result.tensors[name]
        check, mismatch = compare(
            name, values, job.tensors[name].dtype, _tolerance(plan, result, name), plan.steps[0].site
        )
        outputs[name] = Agreement(
            np.array_equal(values, simulated, equal_nan=True), bool(check.passed), check.max_abs_error
        )
        if mismatch:
            message = f"the mirror differs from the simulator: {mismatch.message}"
            diagnostics.append(Diagnostic("mismatch", message, mismatch.where))

    work, unit, peak = _work(plan)
    on_npu, on_gpu = Speed(result.time_us, work / result.time_us, peak), None
    if twins.device_name():
        time_us = twins.microseconds(twin.run)
        best = twins.matmul_peak(job.params["dtype"]) if job.name in MATMULS else twins.copy_peak()
        on_gpu = Speed(time_us, work / time_us, best)
    return Mirroring(result, outputs, diagnostics, unit, on_npu, twins.device_name(), on_gpu)


def _check_mirrored(plan: Plan) -> None:
    step, where = plan.steps[0], plan.document.where
    if plan.file.steps or not step.built_in or step.job.name not in KERNELS:
        subject = "a chain of steps" if plan.file.steps else f"'{plan.file.kernel or 'streams'}'"
        raise error("input", f"{subject} has no mirror. These kernels have: {', '.join(KERNELS)}", where("kernel"))
    params = step.job.params
    settings: dict[str, tuple[object, ...]] = {} if step.job.name == "transpose" else {"dtype": _FLOATS}
    if step.job.name in MATMULS:
        exact = step.job.name == "matmul" and params["dtype"] == "int8"
        partners = _FP8 if params["dtype"] in _FP8 else (params["dtype"],)
        settings = {**_MATMUL_SETTINGS, "dtype_b": partners, "out_dtype": _FLOATS + ("int32",) * exact}
    for name, allowed in settings.items():
        if name in params and params[name] not in allowed:
            message = f"the mirror of {step.job.name} takes {name} {' or '.join(map(str, allowed))}, not {params[name]}"
            raise error("input", message, where("params", name))
    for name in step.job.tensors.keys() & {"zero_a", "zero_b"}:
        raise error("input", "the mirror of quant_matmul takes no zero points", where("inputs", name))


def _start_triton() -> None:
    """Triton chooses between a GPU and its interpreter when it is imported, so that comes second."""
    try:
        if not gpu.require("torch").cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
        gpu.require("triton")
    except ModuleNotFoundError as missing:
        raise error("input", str(missing)) from None


def _tolerance(plan: Plan, result: Record, name: str) -> Expect:
    """None at all, except that each side of a matmul may be as far from the true product as its reference allows."""
    job = plan.steps[0].job
    allowed = job.reference(result.tensors)[name] if job.reference and job.name in MATMULS else None
    if isinstance(allowed, Expect):
        # Tensor cores truncate their sums, so that error grows as K, where the reference allows for √K.
        factor = 2 + job.params["k"] ** 0.5 / 16 * (job.params["dtype"] in ("fp16", "bf16", *_FP8))
        return Expect(result.tensors[name], np.multiply(allowed.atol, factor), np.multiply(allowed.rtol, 2))
    return Expect(result.tensors[name])


def _work(plan: Plan) -> tuple[float, str, float | None]:
    """The useful work, scaled so that dividing by microseconds gives the unit; that unit; and the chip's peak."""
    job, chip = plan.steps[0].job, plan.hardware
    if job.name in MATMULS:
        dtype = job.params["dtype"]
        peak = 2 * chip.cube.m * chip.cube.n * chip.cube.k_per_cycle[dtype] * chip.cube_cores * chip.clock_mhz / 1e6
        return 2 * prod(job.params[size] for size in "mnk") / 1e6, "TOPS" if dtype == "int8" else "TFLOPS", peak
    moved = sum(each.dtype.nbytes(prod(each.shape)) for each in job.tensors.values() if each.role != "workspace")
    return moved / 1e3, "GB/s", chip.memory.hbm_gbps

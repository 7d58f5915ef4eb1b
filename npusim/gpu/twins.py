"""The GPU's side of a mirrored run: the simulator's arrays as torch tensors, the matching call, and its timing."""

from collections.abc import Mapping

import numpy as np
import torch

from npusim import gpu
from npusim.dtypes import as_dtype
from npusim.gpu.launch import INTERPRETED, microseconds
from npusim.isa import formats
from npusim.lang.job import Job
from npusim.lang.operands import Input

DEVICE = "cpu" if INTERPRETED else "cuda"
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "int32": torch.int32}
TYPES |= {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
PEAK_COPY_BYTES = 2**28
PEAK_MATMUL_SIDE = 8192


class Twin:
    """A built-in kernel's counterpart, with its inputs already on the device."""

    def __init__(self, job: Job, arrays: Mapping[str, np.ndarray]) -> None:
        self.job = job
        self.inputs = {
            name: self._place(name, arrays[name]) for name, each in job.tensors.items() if isinstance(each, Input)
        }

    def run(self) -> dict[str, torch.Tensor]:
        kernel, params, inputs = self.job.name, self.job.params, self.inputs
        if kernel == "transpose":
            return {"y": gpu.transpose(inputs["x"])}
        if kernel == "dequantize":
            dtype, columns = TYPES[params["dtype"]], self.job.tensors["x"].shape[-1]
            return {"x": gpu.dequantize_global(inputs["q"], inputs["absmax"], dtype=dtype, columns=columns)}
        if kernel in ("quantize", "quantize_transpose"):
            quantizer = gpu.quantize_global if kernel == "quantize" else gpu.quantize_global_transpose
            return dict(zip(("q", "absmax"), quantizer(inputs["x"], params["bits"]), strict=True))
        return {"c": gpu.matmul(**inputs, out_dtype=TYPES[params["out_dtype"]])}

    def outputs(self) -> dict[str, np.ndarray]:
        """In the form of the simulator's tensors: one value to an element, in a type that NumPy has."""
        return {name: self._fetch(name, tensor) for name, tensor in self.run().items()}

    def _place(self, name: str, values: np.ndarray) -> torch.Tensor:
        operand = self.job.tensors[name]
        if self.job.name == "transpose":
            return torch.tensor(formats.encode(values, operand.dtype), device=DEVICE)
        if operand.dtype is as_dtype("int4"):
            return torch.tensor(formats.pack(values, 4), device=DEVICE)
        tensor = torch.tensor(values, dtype=TYPES.get(operand.dtype.name), device=DEVICE)
        return tensor.mT.contiguous().mT if operand.layout == "col" else tensor.contiguous()

    def _fetch(self, name: str, tensor: torch.Tensor) -> np.ndarray:
        operand = self.job.tensors[name]
        values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
        if self.job.name == "transpose":
            return formats.decode(values, operand.dtype)
        if operand.dtype is as_dtype("int4"):
            return formats.decode(formats.unpack(values, 4, operand.shape[-1]), "int4")
        return values


def device_name() -> str | None:
    return None if INTERPRETED else torch.cuda.get_device_name()


def copy_peak() -> float:
    """The GB/s, read and written, of a large copy."""
    source = torch.randint(256, (PEAK_COPY_BYTES,), dtype=torch.uint8, device=DEVICE)
    return 2 * PEAK_COPY_BYTES / microseconds(source.clone) / 1e3


def matmul_peak(dtype: str) -> float:
    """The TFLOPS or TOPS of a large product in the vendor's library."""
    a = torch.randn((PEAK_MATMUL_SIDE, PEAK_MATMUL_SIDE), device=DEVICE).to(
        TYPES["fp16" if dtype.startswith("fp8") else dtype]
    )
    multiply = torch._int_mm if dtype == "int8" else torch.mm
    return 2 * PEAK_MATMUL_SIDE**3 / microseconds(lambda: multiply(a, a.T)) / 1e6

"""One function of one or two tensors, element by element."""

from collections.abc import Callable
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator

import npusim as npu
from npusim import Hardware, as_dtype, spans
from npusim.kernels.activations import ACTIVATIONS
from npusim.kernels.formats import HOST_CHUNK, epsilon, is_mx, round_to, smallest
from npusim.kernels.tiles import Candidates, Count, TiledParams, require_size, stream, tile_choices, tile_sizes

_STEPS = 8
"""About the instructions of an activation."""


class Operation(NamedTuple):
    """`tile(core, dst, *sources)` runs on the chip. It may need one `instruction` alone, or else works in fp32."""

    inputs: int
    reference: Callable[..., np.ndarray]
    tile: Callable[..., None]
    instruction: str | None = None
    exact: bool = False


def _instruction(name: str, inputs: int, reference: Callable[..., np.ndarray], exact: bool = True) -> Operation:
    return Operation(inputs, reference, lambda core, *operands: getattr(core, name)(*operands), name, exact)


def _activation(name: str) -> Operation:
    tile, reference = ACTIVATIONS[name]
    return Operation(1, reference, lambda core, dst, src: tile(core, dst, src, dst))


def _sigmoid(core: npu.Core, dst: npu.View, src: npu.View) -> None:
    core.mul(dst, src, -1.0)
    core.exp(dst, dst)
    core.add(dst, dst, 1.0)
    core.div(dst, 1.0, dst)


OPERATIONS = {
    "add": _instruction("add", 2, np.add),
    "sub": _instruction("sub", 2, np.subtract),
    "mul": _instruction("mul", 2, np.multiply),
    "div": _instruction("div", 2, np.divide),
    "max": _instruction("max", 2, np.maximum),
    "min": _instruction("min", 2, np.minimum),
    "copy": _instruction("copy", 1, np.positive),
    "neg": Operation(1, np.negative, lambda core, dst, src: core.mul(dst, src, -1), "mul", exact=True),
    "abs": _instruction("abs", 1, np.abs),
    "relu": _instruction("relu", 1, lambda x: np.maximum(x, 0)),
    "exp": _instruction("exp", 1, np.exp, exact=False),
    "ln": _instruction("ln", 1, np.log, exact=False),
    "sqrt": _instruction("sqrt", 1, np.sqrt, exact=False),
    "gelu": _activation("gelu"),
    "silu": _activation("silu"),
    "sigmoid": Operation(1, lambda x: 0.5 + 0.5 * np.tanh(0.5 * x), _sigmoid),
}


class ElementwiseParams(TiledParams):
    op: Literal[tuple(OPERATIONS)] = Field("add", description="The operation")  # type: ignore[valid-type]
    size: Count | None = Field(None, description="Elements in each tensor")
    shape: npu.Shape | None = Field(None, description="In place of size")
    dtype: npu.TypeName = Field("fp16", description="Of x, y and z")
    l2_bypass: bool = Field(False, description="Whether the inputs are read without passing through L2")

    @model_validator(mode="after")
    def _consistent(self) -> "ElementwiseParams":
        require_size(self.size, self.shape)
        if is_mx(self.dtype):
            raise ValueError(f"elementwise takes plain types, not {self.dtype}")
        dtype = as_dtype(self.dtype)
        row = self.shape[-1] if self.shape and len(self.shape) > 1 else None
        for name, count in (("a row", row), ("a tile", self.tile)):
            if count and count % (unit := dtype.per_whole_bytes):
                raise ValueError(f"{name} of {dtype} fills whole bytes only at multiples of {unit}, not {count}")
        if not dtype.is_float and (self.op == "div" or not OPERATIONS[self.op].exact):
            raise ValueError(f"{self.op} needs a float type, not {self.dtype}")
        return self


def _working_type(operation: Operation, dtype: npu.DType, chip: Hardware) -> npu.DType:
    """The tensors' own type if the vector unit has the instruction for it, and otherwise fp32 for floats."""
    entry = chip.vector.ops.get(operation.instruction or "")
    direct = entry and (dtype.name in entry.cycles or "any" in entry.cycles)
    return dtype if direct or not dtype.is_float else as_dtype("fp32")


@npu.kernel(params=ElementwiseParams)
def elementwise(core: npu.Core, x: npu.View, y: npu.View | None, z: npu.View, params: Any) -> None:
    """z = op(x) or op(x, y)."""
    operation, z = OPERATIONS[params.op], z.reshape(-1)
    inputs = {name: view.reshape(-1) for name, view in (("x", x), ("y", y)) if view}
    rings = {name: core.ub.ring(params.stages, params.tile, z.dtype, name=name) for name in (*inputs, "z")}
    working = _working_type(operation, z.dtype, core.chip)
    wide = [core.ub.alloc(params.tile, working, name=f"wide_{name}") for name in rings if working is not z.dtype]
    for part in core.my_tiles(z.size, params.tile):
        *sources, result = (ring.next(part) for ring in rings.values())
        for source, tensor in zip(sources, inputs.values(), strict=True):
            core.copy(source, tensor[part], bypass=params.l2_bypass)
        if wide:
            *wide_sources, wide_result = (buffer[: result.size] for buffer in wide)
            for wide_source, source in zip(wide_sources, sources, strict=True):
                core.cast(wide_source, source)
            operation.tile(core, wide_result, *wide_sources)
            core.cast(result, wide_result)
        else:
            operation.tile(core, result, *sources)
        core.copy(z[part], result)


@elementwise.infer
def _infer(x: Any, y: Any, size: Any) -> dict[str, Any]:
    first = x or y
    if first is None:
        return {}
    return {"dtype": first.dtype, "shape": first.shape if size in (None, first.size) else None}


@elementwise.candidates
def _candidates(params: ElementwiseParams, chip: Hardware, cores: int) -> Candidates:
    operation, dtype, size = OPERATIONS[params.op], as_dtype(params.dtype), params.size or prod(params.shape or ())
    working, each = _working_type(operation, dtype, chip), dtype.bits / 8
    casts = (operation.inputs + 1) * (working is not dtype)
    passes = [working.bits / 8] * (casts + (1 if operation.instruction else _STEPS))
    room = (operation.inputs + 1) * params.stages * each + casts * working.bits / 8
    for tile in tile_sizes(params.tile, size, room, chip):
        sketch = stream(npu.Sketch(chip, cores), size, tile, params.stages, [each] * operation.inputs, passes, [each])
        yield {"size": size, "tile": tile}, sketch


@elementwise.tensors
def _tensors(op: str, size: int, shape: tuple[int, ...] | None, dtype: str) -> dict[str, Any]:
    positive = (lambda rng, shape: 4 - 4 * rng.random(shape, np.float32)) if op in ("ln", "sqrt") else None
    return {
        "x": npu.Input(shape or size, dtype, random=positive),
        "y": npu.Input(shape or size, dtype) if OPERATIONS[op].inputs == 2 else None,
        "z": npu.Output(shape or size, dtype),
    }


@elementwise.reference
def _reference(x: np.ndarray, y: np.ndarray | None, op: str, dtype: str) -> dict[str, npu.Expect]:
    operation, inputs = OPERATIONS[op], [values.reshape(-1) for values in (x, y) if values is not None]
    if not as_dtype(dtype).is_float:
        return {"z": npu.Expect(operation.reference(*inputs).reshape(x.shape))}
    z = np.empty(x.size, np.float32)
    for part in spans(x.size, HOST_CHUNK):
        wide = operation.reference(*(values[part].astype(np.float64) for values in inputs))
        z[part] = round_to(wide.astype(np.float32), dtype) if operation.exact else wide
    if operation.exact:
        return {"z": npu.Expect(z.reshape(x.shape))}
    # An ulp of the result, and some for the steps in fp32. Far out, an activation's exp magnifies its argument's error.
    atol = smallest(dtype) + (0 if operation.instruction else epsilon("fp32"))
    return {"z": npu.Expect(z.reshape(x.shape), atol, epsilon(dtype) + 4 * epsilon("fp32"))}


@elementwise.tunable
def _choices(tile: int) -> dict[str, Any]:
    return {**tile_choices(tile), "l2_bypass": [False, True]}

"""The compiler's raw vector and copy intrinsics. Each is a basic call on pointers, under the mask that is set."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.table import Operand, as_struct, call, choose, lacks


def _as(name: str, kernel: Kernel, *args: Any) -> None:
    """The calls that take a mask ignore it, as they do when `isSetMask` is false."""
    form, taken = choose(name, args)
    kernel.word, kernel.templates = name, [False]
    form.handler(kernel, *taken)


def _elementwise(name: str, count: int, kernel: Kernel, *args: Any) -> None:
    operands, (repeats, *strides) = args[:count], args[count:]
    struct = "BinaryRepeatParams" if len(strides) == 6 else "UnaryRepeatParams"
    _as(name, kernel, *operands, 0, repeats, as_struct(struct, strides))


def _cast(mode: int, kernel: Kernel, dst: Operand, src: Operand, *args: Any) -> None:
    _elementwise("Cast", 3, kernel, dst, src, mode, *args)


def _whole(name: str, kernel: Kernel, dst: Operand, src: Operand, *args: Any) -> None:
    if name == "WholeReduceSum" and args[4]:
        raise lacks("vcadd into the accumulator")
    _as(name, kernel, dst, src, 0, *args)


def _blocks(name: str, kernel: Kernel, dst: Operand, src: Operand, repeats: int, *strides: int) -> None:
    _as(name, kernel, dst, src, repeats, 0, *strides)


def _register(pairs: str, signature: str, handler: Callable[..., None], *given: Any) -> None:
    for intrinsic, name in (each.split("=") for each in pairs.split()):
        call(intrinsic, signature)(partial(handler, name, *given))


_register("vadd=Add vsub=Sub vmul=Mul vdiv=Div vmax=Max vmin=Min", "L L L n n n n n n n", _elementwise, 3)
_register("vand=And vor=Or vmla=MulAddDst vmadd=FusedMulAdd", "L L L n n n n n n n", _elementwise, 3)
_register("vadds=Adds vmuls=Muls vmaxs=Maxs vmins=Mins vaxpy=Axpy", "L L n n n n n n", _elementwise, 3)
_register("vexp=Exp vln=Ln vabs=Abs vrec=Reciprocal vsqrt=Sqrt", "L L n n n n n", _elementwise, 2)
_register("vrsqrt=Rsqrt vnot=Not vrelu=Relu", "L L n n n n n", _elementwise, 2)
_register("vcadd=WholeReduceSum vcmax=WholeReduceMax vcmin=WholeReduceMin", "L L n n n n n", _whole)
_register("vcgadd=BlockReduceSum vcgmax=BlockReduceMax vcgmin=BlockReduceMin", "L L n n n n", _blocks)
for _pair in ("f162f32", "f322f16", "bf162f32", "f322bf16", "f322s32", "s322f32", "f162s8", "s82f16", "u82f16"):
    for _mode, _letter in enumerate(("", *"rfcazo")):  # in RoundMode's order
        call(f"vconv_{_pair}{_letter}", "L L n n n n n")(partial(_cast, _mode))


@call("TransDataTo5HDImpl DataCopyPadUB2GMImpl DataCopyGM2UBImpl DataCopyUB2GMImpl", "any any any")
@call("DataCopyPadGm2UBImpl", "any any any any")
def within_library(kernel: Kernel, *args: Any) -> None:
    _as(re.sub(r"(?i)(GM2UB|UB2GM)?Impl", "", kernel.word), kernel, *args)


@call("vector_dup", "L n n n n n n")
def duplicate(kernel: Kernel, dst: Operand, value: float, repeats: int, *strides: int) -> None:
    _as("Duplicate", kernel, dst, value, 0, repeats, strides[0], strides[2])


@call("vbrcb", "L L n n n")
def broadcast_blocks(kernel: Kernel, dst: Operand, src: Operand, block: int, repeat: int, repeats: int) -> None:
    _as("Brcb", kernel, dst, src, repeats, [block, repeat])


@call("copy_gm_to_ubuf copy_ubuf_to_gm copy_ubuf_to_ubuf", "X X n n n n n")
def copy_blocks(kernel: Kernel, dst: Operand, src: Operand, _: int, *bursts: int) -> None:
    _as("DataCopy", kernel, dst.of("uint8"), src.of("uint8"), list(bursts))


@call(
    " ".join(f"copy_{way}_align_b{bits}" for way in ("gm_to_ubuf", "ubuf_to_gm") for bits in (8, 16, 32)),
    "X X n n n n n n n",
)
def copy_bytes(kernel: Kernel, dst: Operand, src: Operand, _: int, *args: int) -> None:
    (count, length, left, right, *gaps), bits = args, int(kernel.word.rpartition("b")[2])
    dst, src = dst.of(f"uint{bits}"), src.of(f"uint{bits}")
    padding = [as_struct("DataCopyPadExtParams", [False, left, right])] * (src.space == "gm")
    _as("DataCopyPad", kernel, dst, src, as_struct("DataCopyExtParams", [count, length, *gaps]), *padding)

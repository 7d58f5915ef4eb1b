"""What the kernels that compute in fp32 share."""

from math import lcm
from typing import Annotated

from pydantic import AfterValidator, Field

import npusim as npu
from npusim.dtypes import as_dtype
from npusim.hardware import Hardware
from npusim.isa.formats import largest
from npusim.isa.layouts import ceil_div, round_up

FP32 = as_dtype("fp32")
BLOCK_LANES = FP32.per_block
SMALLEST_NORMAL = 2.0**-126
LOWEST = -largest(FP32)
"""Where a running maximum starts. From -inf, a run of -inf values would give NaN as their difference from it."""


def _float_type(name: str) -> str:
    if name not in ("fp32", "fp16", "bf16"):
        raise ValueError(f"the type is fp32, fp16 or bf16, not {name}")
    return name


FloatType = Annotated[npu.TypeName, AfterValidator(_float_type), Field(description="fp32, fp16 or bf16")]


def repeat_lanes(chip: Hardware) -> int:
    return chip.vector.bytes_per_repeat // FP32.nbytes(1)


def bank_period(chip: Hardware) -> int:
    """The fp32 elements after which addresses return to the same bank group."""
    return BLOCK_LANES * (chip.vector.banks.groups if chip.vector.banks else 1)


def folded_width(chip: Hardware, columns: int) -> int:
    """What is left of a row after a reduction's first fold."""
    step = lcm(repeat_lanes(chip), BLOCK_LANES**2)  # whole repeats, which also reduce by blocks to whole blocks
    return columns if columns <= step else round_up(ceil_div(columns, 2), step)


def reduction_room(chip: Hardware, columns: int) -> int:
    """Scratch elements for each row, so that a reduction of rows up to this long can take its quickest way."""
    half, lanes = round_up(folded_width(chip, columns), BLOCK_LANES), repeat_lanes(chip)
    return half + (max(lanes, round_up(half // 7, BLOCK_LANES)) if columns > lanes else 0) + BLOCK_LANES

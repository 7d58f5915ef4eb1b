"""Instructions that a chip only approximates. npusim computes them exactly, and can run them again as roughly."""

import numpy as np

from npusim.hardware.model import Hardware
from npusim.isa.instruction import Instruction
from npusim.isa.vector import VectorInstruction
from npusim.values.machine import CoreMemory

_SIGN_FROM_BIT = 15
"""A bit of an fp32 result that changes often, and that fp16 has too: equal results then err alike, as from a table."""


def relative_error(chip: Hardware, instruction: Instruction) -> float:
    return chip.vector.ops[instruction.rate_name].error if isinstance(instruction, VectorInstruction) else 0


def execute_roughly(instruction: Instruction, memory: CoreMemory) -> None:
    """Compute the values, and put them off by the chip's whole error, some up and some down."""
    instruction.execute(memory)
    if error := relative_error(memory.chip, instruction):
        for view in instruction.writes:
            values = memory.read(view).astype(np.float32)
            memory.write(view, values * np.where(values.view(np.uint32) >> _SIGN_FROM_BIT & 1, 1 + error, 1 - error))

"""The kernel language: the Cube."""

from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad
from npusim.isa.instruction import Instruction
from npusim.isa.views import View
from npusim.lang.emitter import Emitter


def _lower_mmad(
    chip: Hardware, dst: View, a: View, b: View, accumulate: bool, bias: View | None, unit_flag: int
) -> list[Instruction]:
    return [Mmad(dst, a, b, bool(accumulate), bias, unit_flag)] if a.size and b.size else []


class CubeOps(Emitter):
    """Matrix products from L0A and L0B into L0C."""

    def mmad(
        self, dst: View, a: View, b: View, accumulate: bool = False, *, bias: View | None = None, unit_flag: int = 0
    ) -> None:
        """dst = a @ b, added to dst if `accumulate`, or else to a row of `bias` in the bias table.

        With `unit_flag` 2 on every K step but the last, and 3 on the last and on the copy out, FixPipe drains dst
        block by block, with no flags between the two pipes.
        """
        self._emit((_lower_mmad, dst, a, b, accumulate, bias, unit_flag))

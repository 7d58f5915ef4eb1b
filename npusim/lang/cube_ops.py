"""The kernel language: the Cube."""

from typing import Any

from npusim.hardware.model import Hardware
from npusim.isa.cube import Mmad
from npusim.isa.instruction import Instruction, require_space
from npusim.isa.operand_loads import LoadMx, LoadSparse, SideLoad
from npusim.isa.views import View
from npusim.lang.emitter import Emitter


def _lower_mmad(chip: Hardware, dst: View, a: View, b: View, accumulate: bool, *options: Any) -> list[Instruction]:
    for view, space in ((dst, "l0c"), (a, "l0a"), (b, "l0b")):
        require_space(view, (space,), "this operand of mmad")
    return [Mmad(dst, a, b, bool(accumulate), *options)] if a.size and b.size else []


def _lower_load(chip: Hardware, kind: type[SideLoad], dst: View, src: View, side: View) -> list[Instruction]:
    return [kind(dst, src, side=side)]


class CubeOps(Emitter):
    """Matrix products from L0A and L0B into L0C."""

    def mmad(
        self,
        dst: View,
        a: View,
        b: View,
        accumulate: bool = False,
        *,
        bias: View | None = None,
        unit_flag: int = 0,
        scaled: bool = False,
        sparse: bool = False,
    ) -> None:
        """dst = a @ b, added to dst if `accumulate`, or else to a row of `bias` in the bias table.

        With `unit_flag` 2 on every K step but the last, and 3 on the last and on the copy out, FixPipe drains dst
        block by block, with no flags between the two pipes. `scaled` applies the scales that `load_mx` brought, and
        `sparse` takes b as `load_sparse` brought it. An `a` of one row in row layout is the matrix-vector mode.
        """
        self._emit((_lower_mmad, dst, a, b, accumulate, bias, unit_flag, scaled, sparse))

    def load_mx(self, dst: View, src: View, scales: View) -> None:
        """Copy from L1 to L0A or L0B, with e8m0 `scales`: [m, k/32] in ZZ layout, or [k/32, n] in NN layout."""
        self._emit((_lower_load, LoadMx, dst, src, scales))

    def load_sparse(self, dst: View, src: View, index: View) -> None:
        """Copy the kept values [k/2, n] of 2-in-4 weights from L1 to L0B, with their `index`, [k/8, n] uint8."""
        self._emit((_lower_load, LoadSparse, dst, src, index))

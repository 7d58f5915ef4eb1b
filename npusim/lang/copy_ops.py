"""The kernel language: copies."""

from typing import Any

from npusim.errors import error
from npusim.isa.views import View
from npusim.lang.emitter import Emitter
from npusim.lang.lower_copy import lower_copy
from npusim.lang.scalar_ops import Number, operand


class CopyOps(Emitter):
    """Transfers between any two spaces that the chip joins."""

    def copy(
        self,
        dst: View,
        src: View,
        *,
        atomic: str | None = None,
        bypass: bool = False,
        peer: int | None = None,
        pad: float | None = None,
        blocks: bool = False,
        scale: View | Number | None = None,
        offset: int = 0,
        relu: bool = False,
        unit_flag: int = 0,
    ) -> None:
        """dst = src. The two spaces choose the pipe, and the two layouts the rearrangement.

        With GM: `atomic` is add, max or min, and `bypass` keeps the data out of L2. Into UB: `pad` fills each row's
        last block, and `blocks` is the form that moves whole 32-byte blocks only. Out of L0C: `relu`, then `scale`
        (a number, or one for each column in FB), then `offset` and the cast to dst's type. From a cube core to UB:
        `peer` is the vector core.
        """
        try:
            call: tuple[Any, ...] = (lower_copy, dst.form, src.form)
        except AttributeError:
            raise error("input", f"copy takes two tensors or slices of them, not {dst!r} and {src!r}") from None
        if atomic or bypass or blocks or offset or relu or unit_flag or not (peer is pad is scale is None):
            switches = {"atomic": atomic, "bypass": bypass, "blocks": blocks, "relu": relu}
            switches |= {"offset": offset, "unit_flag": unit_flag}  # type: ignore[dict-item]
            values = {"peer": peer, "pad": pad, "scale": operand(scale)}
            call += (*(item for item in switches.items() if item[1]), *(i for i in values.items() if i[1] is not None))
        self._emit(call, dst.gm_offset + src.gm_offset)

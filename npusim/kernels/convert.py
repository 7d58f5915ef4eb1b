"""Casts in UB between types that the chip may not convert directly."""

import npusim as npu
from npusim.dtypes import as_dtype
from npusim.hardware import Hardware


def stops(chip: Hardware, source: npu.DType, target: npu.DType) -> list[npu.DType]:
    """The types to pass through. None of them rounds a value that the target holds, so it is rounded once."""
    route, at = [], source.name
    for via in ("fp16", "fp32") if target.is_float else ("int32", "fp16"):
        exact = via != "fp16" or not target.is_float or (source.bits <= 8 and not source.is_float)
        if target.name not in (at, *chip.vector.casts.get(at, ())) and via not in (at, target.name) and exact:
            route.append(as_dtype(via))
            at = via
    return route


class Converter:
    """Casts tiles of up to `shape` from one type to another."""

    def __init__(self, core: npu.Core, shape: tuple[int, int], source: npu.DType, target: npu.DType) -> None:
        self._core = core
        self._stops = [core.ub.ring(1, shape, via, name=f"as_{via}") for via in stops(core.chip, source, target)]

    def __call__(self, dst: npu.View, src: npu.View) -> None:
        for stop in self._stops:
            tile = stop.next(src)
            self._core.cast(tile, src)
            src = tile
        self._core.cast(dst, src)

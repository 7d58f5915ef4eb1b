"""Small kernels that exercise one path or unit, as the published microbenchmarks do. Their values mean nothing."""

from itertools import product
from typing import Any

import npusim as npu
from npusim.isa.layouts import FRACTAL, ceil_div


def _units(into: str) -> str:
    return "vector" if into == "ub" else "cube"


@npu.kernel(units=_units, sync="manual")
def probe_load(
    core: npu.Core,
    x: npu.View,
    tile: Any,
    into: str = "ub",
    order: str = "split",
    slices: int = 1,
    passes: int = 1,
    bypass: bool = False,
) -> None:
    """Loads tiles of a matrix with no waits. Each of `slices` bands of rows is read `passes` times.

    The cores `split` a band's rows, or each reads all of them: in the `same` order, or `rotated` to start apart.
    """
    target = getattr(core, into).alloc(tuple(tile), x.dtype, name="tile")
    for band in core.tiles(x.shape[0], x.shape[0] // slices):
        part = x[band]
        rows = core.tiles(part.shape[0], tile[0])
        first, last = (len(rows) * index // core.count for index in (core.index, core.index + 1))
        mine = {"split": rows[first:last], "same": rows, "rotated": rows[first:] + rows[:first]}[order]
        for _, down, across in product(range(passes), mine, core.tiles(x.shape[1], tile[1])):
            source = part[down, across]
            core.copy(target[: source.shape[0], : source.shape[1]], source, bypass=bypass)


@probe_load.tensors
def _matrix(shape: tuple[int, ...]) -> dict[str, Any]:
    return {"x": npu.Input(shape, "fp16")}


@npu.kernel(units=_units, sync="manual")
def probe_stream(core: npu.Core, x: npu.View, y: npu.View | None, tile: int, into: str = "ub", passes: int = 1) -> None:
    """Each core copies in its own run of plain bytes, one tile at a time. From UB it copies as much out meanwhile."""
    target, share = getattr(core, into).alloc(tile, x.dtype, name="tile"), x.size // core.count
    for _, start in product(range(passes), range(core.index * share, (core.index + 1) * share, tile)):
        core.copy(target, x[start : start + tile])
        core.barrier("mte2")
        if y:
            core.copy(y[start : start + tile], target)
            core.barrier("mte3")


@probe_stream.tensors
def _runs(size: int, into: str) -> dict[str, Any]:
    return {"x": npu.Input(size, "fp16"), "y": npu.Output(size, "fp16") if into == "ub" else None}


@npu.kernel
def probe_nd_to_nz(core: npu.Core, x: npu.View, y: npu.View, tile: Any, grid: Any, block_stride: int) -> None:
    """Rewrites a matrix as NZ on the vector cores. In UB, a tile's columns of fractals lie `block_stride` apart."""
    height, width = (ceil_div(extent, cores) for extent, cores in zip(x.shape, grid, strict=True))
    top, left = core.index // grid[1] * height, core.index % grid[1] * width
    block, strips = x[top : min(top + height, x.shape[0]), left : left + width], tile[1] // FRACTAL
    plain, fractals = core.ub.ring(2, tuple(tile), x.dtype), core.ub.ring(2, (strips, block_stride, FRACTAL), x.dtype)
    for rows, columns in core.tiles(block.shape, tuple(tile)):
        source = plain.next(rows, columns)
        result = fractals.next()[:, : source.shape[0]]
        core.copy(source, block[rows, columns])
        core.copy(result.transpose(1, 0, 2), source.reshape(-1, strips, FRACTAL))
        strip = (left + columns.start) // FRACTAL
        core.copy(y[strip : strip + strips, top + rows.start : top + rows.stop], result)


@probe_nd_to_nz.tensors
def _both_layouts(shape: tuple[int, ...]) -> dict[str, Any]:
    return {"x": npu.Input(shape, "fp16"), "y": npu.Output((shape[1] // FRACTAL, shape[0], FRACTAL), "fp16")}


@npu.kernel
def probe_vector(core: npu.Core, x: npu.View, y: npu.View, ops: Any, count: int) -> None:
    """Runs `ops` on packed tensors in UB, `count` times over and always into the same one."""
    a, b, result = (core.ub.alloc(x.size, x.dtype, addr=slot * x.tensor.nbytes) for slot in range(3))
    core.copy(a, x)
    core.copy(b, x)
    for _, op in product(range(count), ops):
        getattr(core, op)(result, *((a, b) if op in ("add", "mul", "max", "min") else (a,)))
    core.copy(y, result)


@npu.kernel
def probe_scalar(core: npu.Core, y: npu.View, count: int) -> None:
    """A chain of scalar multiplies and adds."""
    value = core.compute("float", 1)
    for _ in range(count):
        value = value * 0.5 + 1.0
    core.store(y[0], value)


@npu.kernel
def probe_scalar_add(core: npu.Core, x: npu.View, y: npu.View, tile: int) -> None:
    """Adds two tensors an element at a time, on the Scalar unit, which computes in fp32."""
    a, b, result = (core.ub.alloc(tile, x.dtype) for _ in range(3))
    elements = list(zip(a, b, result, strict=True))
    for part in core.my_tiles(x.size, tile):
        core.copy(a, x[part])
        core.copy(b, x[part])
        for first, second, total in elements:
            wide = core.compute("float", core.load(first)) + core.compute("float", core.load(second))
            core.store(total, core.compute("float", wide))
        core.copy(y[part], result)


@probe_vector.tensors
@probe_scalar.tensors
@probe_scalar_add.tensors
def _in_and_out(size: int) -> dict[str, Any]:
    return {"x": npu.Input(size, "fp16"), "y": npu.Output(size, "fp16")}


def _tiles(core: npu.Core, tile: Any) -> list[npu.View]:
    m, n, k = tile
    buffers = (core.l1, core.l1, core.l0a, core.l0b)
    operands = [buffer.alloc(shape, "fp16") for buffer, shape in zip(buffers, [(m, k), (k, n)] * 2, strict=True)]
    return [*operands, core.l0c.alloc((m, n), "fp32")]


@npu.kernel(units="cube", sync="manual")
def probe_cube_path(core: npu.Core, c: npu.View, tile: Any, path: str, count: int) -> None:
    """Repeats one copy of a cube core, `l1_to_l0a` or `l0c_to_gm`, with no waits."""
    a_l1, _, a_l0, _, total = _tiles(core, tile)
    for _ in range(count):
        core.copy(*{"l1_to_l0a": (a_l0, a_l1), "l0c_to_gm": (c, total)}[path])


@npu.kernel(units="mixed")
def probe_handoff(core: npu.Core, a: npu.View, b: npu.View, c: npu.View, tile: Any, count: int) -> None:
    """Multiplies and stores `count` tiles through single buffers. After a barrier, a vector core adds two rows."""
    if core.has_cube:
        a_l1, b_l1, a_l0, b_l0, total = _tiles(core, tile)
        for _ in range(count):
            for dst, src in ((a_l1, a), (b_l1, b), (a_l0, a_l1), (b_l0, b_l1)):
                core.copy(dst, src)
            core.mmad(total, a_l0, b_l0)
            core.copy(c, total)
    core.sync_all()
    if core.has_vector and core.lane == 0:
        rows = core.ub.alloc((2, tile[1]), c.dtype)
        core.copy(rows, c[:2])
        core.add(rows, rows, rows)
        core.copy(c[:2], rows)


@probe_cube_path.tensors
@probe_handoff.tensors
def _operands(tile: Any) -> dict[str, Any]:
    m, n, k = tile
    return {"a": npu.Input((m, k), "fp16"), "b": npu.Input((k, n), "fp16"), "c": npu.Output((m, n), "fp32")}


PROBES = {name: kernel for name, kernel in dict(globals()).items() if name.startswith("probe_")}

"""The Matmul class. Its tiles are those of its TCubeTiling, and the schedule that computes them is ours.

On a vector core each call becomes a request, which the core's cube core serves. They tell each other through GM.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from npusim.dtypes import TYPES, DType
from npusim.errors import Site, error
from npusim.frontends.ascendc.kernel import Kernel
from npusim.frontends.ascendc.matmul_engine import SIDE_BYTES, Engine, Product, Result, handshake
from npusim.frontends.ascendc.table import Operand, Params, call, lacks
from npusim.isa.layouts import FRACTAL, round_up, spans
from npusim.isa.program import CoreId
from npusim.isa.views import View

MAIL_BYTES = 3 * 192 * 1024
"""For each vector core: room for A, B and C as large as its UB."""
_ND, _NZ, _ND_ALIGN, _VECTOR, _COLUMN_MAJOR = 0, 1, 5, 7, 8
_BSNGD, _SBNGD = 1, 2
_ATOMICS = (None, "add", "max", "min")


class Request(NamedTuple):
    order: tuple[int, ...]
    site: Site
    word: str
    products: list[Product]


class Client:
    """A core's Matmul objects, and on a vector core its requests. None among those ends a block."""

    def __init__(self, kernel: Kernel) -> None:
        self.objects: list[Matmul] = []
        self.requests: deque[Request | None] = deque()
        self.unanswered, self.last = False, (0, 0)


@dataclass
class Matmul:
    kernel: Kernel
    formats: list[int]
    layouts: list[int]
    tiling: Params
    whole: list[int]  # M, N, Ka, Kb, and the pitch of C
    single: list[int]
    config: Params
    operands: dict[str, tuple[Operand, bool]] = field(default_factory=dict)
    bias: Operand | None = None
    scales: Operand | int | None = None
    workspace: Operand | None = None
    hf32: bool = False
    batches: tuple[int, int] | None = None
    tiles: Iterator[tuple[Product, slice, slice]] | None = None
    current: tuple[Product, slice, slice] | None = None
    ahead: deque[tuple[Product, slice, slice]] = field(default_factory=deque)

    def view(self, side: str, batch: int = 0, stride: int = 0) -> View:
        """A as [m, k], or B as [k, n]. `stride` is between batches, if they do not follow from the layout."""
        if side not in self.operands:
            limit = ", with a tensor in GM or UB: npusim lacks TSCM on a vector core" * (self.kernel.kind == "vector")
            raise error("uninitialised", f"Matmul has no {side}. Call SetTensor{side} first{limit}")
        (operand, turned), at, (m, n, k) = self.operands[side], "AB".index(side), self.single
        operand = operand.of("hf32") if self.hf32 and operand.dtype.name == "fp32" else operand
        turned ^= self.formats[at] == _COLUMN_MAJOR
        shape, whole = ((m, k), (k, n))[at], ((self.whole[0], self.whole[2]), (self.whole[3], self.whole[1]))[at]
        (rows, columns), (height, pitch) = (
            each[:: -1 if turned else 1] for each in (shape, shape if operand.space != "gm" else whole)
        )
        if self.formats[at] == _NZ or operand.space == "l1":
            width, height = operand.dtype.per_block, round_up(height, FRACTAL)
            start = operand.past(batch * (stride or height * round_up(pitch, width)))
            view = start.view((rows, columns), (FRACTAL * width, height * width), "nz")
        else:
            pitch, step = self.steps(
                side, rows, columns, round_up(pitch, operand.dtype.per_block) if operand.space == "ub" else pitch
            )
            view = operand.past(batch * (stride or step)).rows(rows, columns, pitch)
        return view.T if turned else view

    def steps(self, side: str, rows: int, columns: int, pitch: int) -> tuple[int, int]:
        """The elements between a matrix's rows, and between batches."""
        layout = self.layouts["ABC".index(side)]
        if layout not in (_BSNGD, _SBNGD):
            return (columns if layout else pitch), rows * columns
        b, n, g, d = (
            getattr(self.tiling, f"{side}LayoutInfo{axis}") for axis in ("B", "N", "G", "S2" if side == "C" else "D")
        )
        return n * g * d * (b if layout == _SBNGD else 1), d

    def product(self, a: View, b: View, batch: int = 0) -> Product:
        tiling, n = self.tiling, b.shape[1]
        base = (tiling.baseM or 128, tiling.baseN or 256, tiling.baseK or 64)
        _require_fit(self.kernel, (*a.shape, n), tiling, a.dtype)
        bias = self.bias and self._in_gm(self.bias.past(batch * n * self.config.isBiasBatch).flat(n), 2)
        scales = self.scales.flat(n) if isinstance(self.scales, Operand) else self.scales
        bypass = self.operands["A"][0].bypass, self.operands["B"][0].bypass
        pair = self._in_gm(a, 0), self._in_gm(b, 1)
        return Product(
            [pair], base, base[2] * (max(tiling.stepKa, tiling.stepKb) or 4), bias, scales, bypass, self.config.relu
        )

    def _mail(self, part: int) -> Operand:
        """This core's room for A, for B, or for C with the bias behind it."""
        if self.kernel.shared.mail is None:
            raise lacks("Matmul with a tensor in UB, in a kernel with no vector cores")
        return Operand(
            self.kernel.shared.mail, self.kernel.core.index * MAIL_BYTES + part * MAIL_BYTES // 3, TYPES["uint8"], 0
        )

    def _in_gm(self, view: View, part: int) -> View:
        if view.space != "ub":
            if view.space == "l1" and self.kernel.kind == "vector":
                raise lacks("Matmul on a vector core with a tensor in TSCM")
            return view
        await_answer(self.kernel)
        room, size = self._mail(part).past((MAIL_BYTES // 3 - SIDE_BYTES * 4) * (part == 2)), view.pattern.span
        handshake(self.kernel, "v", "mte3")
        self.kernel.core.copy(room.flat(size), view.tensor.window(view.offset, (size,), (1,), room.dtype))
        handshake(self.kernel, "mte3", "v")
        return room.tensor.window(room.offset, view.shape, view.strides, view.dtype, view.layout)

    def result(self, dst: Operand, rows: int, columns: int, is_packed: bool) -> Result:
        """With `is_packed` it holds just so many rows and columns, and else a part of all of C."""
        splits, is_local = self.config.splits and dst.dtype.name == "fp32", dst.space != "gm"
        if dst.space not in ("gm", "ub", "l1") or (dst.space == "l1" and self.kernel.kind == "vector"):
            raise lacks(f"Matmul with its result in {dst.space.upper()}")
        if self.formats[2] == _NZ:
            height = rows if is_packed else self.single[0] if is_local else self.whole[0]
            height = round_up(height, FRACTAL) if is_local or (not is_packed and splits) else height
            return Result(
                dst, height * (dst.dtype.per_block if splits else max(FRACTAL, dst.dtype.per_block)), False, splits
            )
        pitch = columns if is_packed else self.whole[4] or self.whole[1]
        pads = self.formats[2] == _ND_ALIGN
        pitch = round_up(pitch, dst.dtype.per_block) if pads else pitch
        return Result(dst, self.steps("C", rows, columns, pitch)[0] if not is_packed else pitch, True, pads=pads)

    def submit(self, products: list[Product], waits: bool = True) -> None:
        """Have the Cube compute. A result in UB comes through GM."""
        kernel, core = self.kernel, self.kernel.core
        if kernel.kind == "cube":
            for each in products:
                kernel.part(Engine).run(each)
            return
        client, local = (
            kernel.part(Client),
            [each for each in products if each.result and each.result.start.space == "ub"],
        )
        places = [_extent(each) for each in local]
        for each in local:
            assert each.result
            each.result = each.result._replace(
                start=self._mail(2).past(each.result.start.offset - places[0].offset).of(each.result.start.dtype)
            )
        await_answer(kernel)
        client.last = (kernel.phase, client.last[1] + 1 if client.last[0] == kernel.phase else 0)
        client.requests.append(Request((*client.last, core.lane), kernel.site, kernel.word, products))
        if local:
            handshake(kernel, "v", "mte3")
        core.signal(0, "mte3", "mail", core.lane)
        client.unanswered = True
        if waits or local:
            await_answer(kernel)
        if local:
            handshake(kernel, "v", "mte2")
            for each, place in zip(local, places, strict=True):
                core.copy(place, _extent(each))
            handshake(kernel, "mte2", "v")


def _require_fit(kernel: Kernel, sizes: tuple[int, ...], tiling: Params, dtype: DType) -> None:
    """Our schedule would cut such tiles further, and the vendor's does not."""
    m, k, n = map(min, sizes, (tiling.baseM, tiling.baseK, tiling.baseN))
    buffers = kernel.core.chip.buffers
    for space, room, names, size in (
        ("L0A", buffers["l0a"], "baseM × baseK", dtype.nbytes(m * k)),
        ("L0B", buffers["l0b"], "baseK × baseN", dtype.nbytes(k * n)),
        ("L0C", buffers["l0c"], "baseM × baseN", 4 * m * n),
    ):
        if size > room:
            raise error("capacity", f"{space} overflows: the tiling's {names} takes {size:,} B of its {room:,}")


def _extent(job: Product) -> View:
    """The elements that a product writes, as rows."""
    assert job.result
    start, pitch, in_rows, *_ = job.result
    rows, columns = job.pairs[0][0].shape[0], job.result.width(job.pairs[0][1].shape[1])
    if in_rows:
        return start.flat(rows * columns) if pitch == columns else start.rows(rows, columns, pitch)
    return start.rows(-(-columns // FRACTAL), rows * FRACTAL, pitch)


def await_answer(kernel: Kernel) -> None:
    if (client := kernel.part(Client)).unanswered:
        client.unanswered = False
        kernel.core.wait(0, "s", "mail", kernel.core.lane)


def finish(kernel: Kernel) -> None:
    """End a block."""
    if Engine in kernel.parts:
        kernel.part(Engine).settle()
    if kernel.kind == "vector" and kernel.shared.mail:
        await_answer(kernel)
        kernel.part(Client).requests.append(None)


@call("REGIST_MATMUL_OBJ", live=True)
def serve(kernel: Kernel) -> None:
    """Serve this block's vector cores in turn, until they end."""
    core, shared = kernel.core, kernel.shared
    serving = [CoreId("vector", core.index * core.lanes + lane) for lane in range(core.lanes)]
    serving = [each for each in serving if each in shared.launch.cores]
    while serving:
        kernel.builder.pause()
        waiting = []
        for each in [each for each in serving if each in shared.kernels]:
            requests = shared.kernels[each].part(Client).requests
            while requests and each in serving:
                if request := requests.popleft():
                    waiting.append(request)
                else:
                    serving.remove(each)
        for (_, _, lane), site, word, products in sorted(waiting, key=lambda request: request.order):
            kernel.begin(word, site)
            core.wait(0, "s", "mail", lane)
            for job in products:
                kernel.part(Engine).run(job)
            core.signal(0, "fix", "mail", lane)


@call("Matmul.Init", "n list list n TCubeTiling", live=True)
def init(kernel: Kernel, is_client: int, types: list[Any], config: list[Any], is_custom: int, tiling: Params) -> int:
    single, base, order, *switches, is_unusual = config
    if is_custom or is_unusual:
        raise lacks("Matmul with callbacks, a triangular policy, intraBlockPartSum or enableMixDualMaster")
    for names, values in ((("singleCoreM", "singleCoreN", "singleCoreK"), single), (("baseM", "baseN", "baseK"), base)):
        vars(tiling).update({name: value for name, value in zip(names, values, strict=True) if value})
    sizes = [tiling.singleCoreM, tiling.singleCoreN, tiling.singleCoreK]
    whole = [tiling.M or sizes[0], tiling.N or sizes[1], tiling.Ka or sizes[2], tiling.Kb or tiling.Ka or sizes[2], 0]
    keys = ("isBiasBatch", "is_partial", "splits", "relu")
    settings = Params(
        **dict(zip(keys, switches, strict=True)), n_first=(tiling.iterateOrder if order == 2 else order) == 1
    )
    is_second = types[0][3] and types[1][3] and kernel.kind == "vector" and kernel.core.lane  # A and B are shared
    settings.is_idle = kernel.kind == "vector" and (not is_client or is_second)
    settings.may_turn, objects = {"A": types[0][4], "B": types[1][4]}, kernel.part(Client).objects
    objects.append(
        Matmul(kernel, [each[0] for each in types], [each[2] for each in types], tiling, whole, sizes, settings)
    )
    return len(objects) - 1


def method(names: str, *signatures: str) -> Any:
    """Register a member function, whose handler takes the object. One of MatmulImpl does nothing on a vector core."""

    def register(handler: Any) -> Any:
        def run(kernel: Kernel, number: int, *args: Any) -> int | None:
            if number < 0 and not (
                kernel.kind == "vector" and kernel.shared.is_mixed and not kernel.part(Client).objects
            ):
                raise error(
                    "uninitialised", "this Matmul has no tiling yet. Give it to REGIST_MATMUL_OBJ, or call Init"
                )
            if number < 0 or (matmul := kernel.part(Client).objects[number]).config.is_idle:
                return 0 if kernel.word == "Matmul.Iterate" else None
            return handler(matmul, *args)

        forms = [f"n {each}" for each in signatures or [""]]
        return call(" ".join(f"Matmul.{name}" for name in names.split()), *forms, live=True)(run)

    return register


@method("SetLocalWorkspace SetSelfDefineData SetUserDefInfo", "...")
def nothing(matmul: Matmul, *args: Any) -> None:
    """Our schedule needs none of these."""


@method("SetWorkspace", "G n?")
def set_workspace(matmul: Matmul, workspace: Operand, size: int | None) -> None:
    matmul.workspace = workspace


@method("SetOrgShape", "i32 i32 i32 i32? i32?")
def set_whole(matmul: Matmul, m: int, n: int, ka: int, kb: int | None, kc: int | None) -> None:
    matmul.whole = [m, n, ka, ka if kb is None else kb, kc or 0]


@method("SetSingleShape SetTail", "i32? i32? i32?")
def set_single(matmul: Matmul, *sizes: int | None) -> None:
    matmul.single = [old if new is None or new < 0 else new for old, new in zip(matmul.single, sizes, strict=True)]
    matmul.tiles = None


@method("SetTensorA SetTensorB", "X n?")
def set_tensor(matmul: Matmul, operand: Operand, turned: int | None) -> None:
    side = matmul.kernel.word[-1]
    if turned and not matmul.config.may_turn[side]:
        problem = f"SetTensor{side} is told to transpose, which gives wrong values unless its MatmulType has ISTRANS"
        matmul.kernel.note("input", f"{problem}. Make that type's fourth argument true", True)
    matmul.operands[side], matmul.tiles = (operand, bool(turned)), None


@method("SetBias DisableBias ClearBias", "X?")
def set_bias(matmul: Matmul, bias: Operand | None) -> None:
    if bias and not matmul.tiling.isBias:
        matmul.kernel.note("input", "SetBias needs a tiling with isBias: 1, or the vendor's Matmul has no room for it")
    matmul.bias = bias


@method("SetQuantScalar SetQuantVector", "u64", "G")
def set_scales(matmul: Matmul, scales: Operand | int) -> None:
    matmul.scales = scales


@method("SetHF32", "n? n?")
def set_hf32(matmul: Matmul, on: int | None, rounding: int | None) -> None:
    matmul.hf32 = bool(on)


@method("SetBatchNum", "i32 i32")
def set_batches(matmul: Matmul, *counts: int) -> None:
    matmul.batches = counts  # type: ignore[assignment]


@method("End WaitIterateAll WaitIterateBatch")
def end(matmul: Matmul) -> None:
    await_answer(matmul.kernel)


@method("IterateAll", "X n? n? n? n?")
def iterate_all(
    matmul: Matmul, dst: Operand, atomic: int | None, is_packed: int | None, _: Any, is_fake: int | None
) -> None:
    if is_packed:
        raise lacks("IterateAll with enSequentialWrite")
    if all(matmul.single) and not is_fake:
        job = matmul.product(matmul.view("A"), matmul.view("B"))
        job.result, job.atomic = matmul.result(dst, matmul.single[0], matmul.single[1], False), _ATOMICS[atomic or 0]
        matmul.submit([job], waits=matmul.kernel.switches(True)[0])


@method("Iterate", "n?")
def iterate(matmul: Matmul, adds: int | None) -> int:
    """Move on to the next tile. It is computed when GetTensorC says where it goes."""
    (m, n, k), config = matmul.single, matmul.config
    if not (m and n and k):
        return 0
    job = matmul.product(matmul.view("A"), matmul.view("B")) if matmul.tiles is None else None
    if job:
        down, across = spans(m, job.base[0]), spans(n, job.base[1])
        corners = (
            product(down, across) if config.n_first else ((rows, columns) for columns, rows in product(across, down))
        )
        depths = spans(k, job.base[2] if config.is_partial else k)
        matmul.tiles = iter([_tile(job, *corner, depth) for corner in corners for depth in depths])
    assert matmul.tiles is not None
    tile = next(matmul.tiles, None)
    if tile is None:
        matmul.tiles = None
        return 0
    if adds and matmul.current:
        tile = (replace(tile[0], pairs=matmul.current[0].pairs + tile[0].pairs, bias=matmul.current[0].bias), *tile[1:])
    matmul.current = tile
    if not matmul.kernel.switches(True)[0]:  # it may be called once for all of the tiles
        matmul.ahead = deque([tile, *matmul.tiles])
        matmul.tiles = iter(list(matmul.ahead)[1:])
    return 1


def _tile(job: Product, rows: slice, columns: slice, depth: slice) -> tuple[Product, slice, slice]:
    (a, b), scales = job.pairs[0], job.scales[columns] if isinstance(job.scales, View) else job.scales
    bias = job.bias[columns] if job.bias and not depth.start else None
    return replace(job, pairs=[(a[rows, depth], b[depth, columns])], bias=bias, scales=scales), rows, columns


@method("GetTensorC", "X n? n?")
def get_tile(matmul: Matmul, dst: Operand, atomic: int | None, is_packed: int | None) -> None:
    if not (tile := matmul.ahead.popleft() if matmul.ahead else matmul.current):
        raise error("uninitialised", "GetTensorC has no tile to give. Call Iterate first")
    job, rows, columns = tile
    is_packed = is_packed or (dst.space == "ub" and not matmul.kernel.switches(True)[0])
    result = matmul.result(dst, rows.stop - rows.start, columns.stop - columns.start, bool(is_packed))
    result = result if is_packed else result._replace(start=result.at(rows.start, columns.start))
    matmul.submit([replace(job, result=result, atomic=_ATOMICS[atomic or 0])])


def _batch(
    matmul: Matmul, dst: Operand, counts: tuple[int, int], is_packed: Any, strides: tuple[Any, ...], first: int = 0
) -> list[Product]:
    """A side with fewer matrices repeats each of them."""
    (m, n, _), total, jobs = matmul.single, max(counts), []
    for batch in range(first * total, (first + 1) * total):
        a, b = (
            matmul.view(side, batch * count // total, stride or 0)
            for side, count, stride in zip("AB", counts, strides, strict=False)
        )
        jobs.append(job := matmul.product(a, b, batch))
        result = matmul.result(dst, m, n, bool(is_packed) or dst.space == "ub")
        step = m * n if is_packed or dst.space == "ub" else matmul.steps("C", m, n, n)[1]
        job.result = result._replace(start=dst.past(batch * (strides[2] or step)))
    return jobs


@method("IterateBatch", "X n n n n? n? n? n? n?")
def iterate_batch(matmul: Matmul, dst: Operand, first: int, second: int, is_packed: int, *rest: Any) -> None:
    """On a vector core the two numbers count A's and B's matrices. On a cube core they ask for a sum and an atomic."""
    on_cube, tiling = matmul.kernel.kind == "cube", matmul.tiling
    stated = [
        getattr(tiling, f"{side}LayoutInfoN") * getattr(tiling, f"{side}LayoutInfoG") or tiling.BatchNum
        for side in "AB"
    ]
    counts = (
        matmul.batches or tuple(each * tiling.BatchNum // max(stated) or each for each in stated)
        if on_cube
        else (first, second)
    )
    adds, atomic = (first, second) if on_cube else rest[3:]
    if adds or not all(counts):
        raise lacks("IterateBatch with enPartialSum, or with no batches in its tiling")
    jobs = _batch(matmul, dst, counts, is_packed, rest[:3])
    matmul.submit([replace(job, atomic=_ATOMICS[atomic or 0]) for job in jobs], waits=matmul.kernel.switches(True)[0])


@method("IterateNBatch", "n n n n n? n? n?")
def iterate_batches(matmul: Matmul, rounds: int, first: int, second: int, is_packed: int, *strides: Any) -> None:
    if not (dst := matmul.workspace):
        raise error("uninitialised", "IterateNBatch writes to the workspace. Call SetWorkspace first")
    jobs = [job for each in range(rounds) for job in _batch(matmul, dst, (first, second), is_packed, strides, each)]
    matmul.submit(jobs, waits=matmul.kernel.switches(True)[0])

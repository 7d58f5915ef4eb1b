"""A few rows of floats times integer weights, on the vector cores, so that the widened weights never leave UB."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import npusim as npu
from npusim import DType, as_dtype, ceil_div, error, round_up, spans
from npusim.kernels.matmul.spec import Spec
from npusim.kernels.tiles import BLOCK, BLOCK_LANES, FP32, apart, largest_fitting, matrix

_FP16 = as_dtype("fp16")
_MOST_ROWS = 8
_BURST = 512
"""Bytes along a row of GM that one load takes."""
_DEPTH = 128
"""Of a step, where B is in columns."""
_LANES = BLOCK_LANES**2
"""Running sums for each column there, which two reductions by blocks make one."""
_MOST_PARTS = 8
_SPARE_BYTES = 8192
_LEAST_UB = 128 * 1024

Entries = dict[int, dict[str, npu.View]]
"""By group, its rows of the tables of scales and zero points."""


def is_offered(spec: Spec, own_parts: bool) -> bool:
    """Whether this way is a candidate. It is none once the user has said anything about the Cube's."""
    params, names = spec.params, list(type(spec.params).model_fields)
    schedule = names[names.index("l1_tile") : names.index("handover_stages") + 1]
    possible = not own_parts and _suits(spec)
    if params.on_vector and not possible:
        operands = f"up to {_MOST_ROWS} rows of fp16 or bf16 in rows, and one integer B in rows or columns"
        raise error("input", f"on_vector takes {operands}, with no more than scales, zero_b and a bias")
    if params.on_vector is None and not params.model_fields_set.isdisjoint(schedule):
        return False
    return possible and params.on_vector is not False


def _suits(spec: Spec) -> bool:
    """Whether the vector cores alone can compute this product."""
    params, quant, casts = spec.params, spec.quant, spec.chip.vector.casts
    plain = params.epilogue == "none" and not (params.relu or params.out_scale or params.sparse)
    layouts = (spec.layout_a, params.layout_c) == ("row", "row") and spec.layout_b in ("row", "col")
    scales = not quant or (quant.scaling != "per_block" and quant.zero_points in ("none", "b"))
    types = "fp16" in casts.get(spec.stored_b.name, ()) and "fp32" in casts.get(spec.a.name, ()) and spec.out.bits >= 16
    few = params.problems == "one" and params.rows[0] <= _MOST_ROWS
    aligned = spec.groups == 1 or spec.stored_b.nbytes(spec.group) % BLOCK == 0
    roomy = spec.chip.buffers["ub"] >= _LEAST_UB and spec.chip.vector.ops.keys() >= {"fma", "block_sum"}
    return all((spec.widens_b, plain, layouts, scales, types, spec.out.is_float, few, aligned, roomy))


class Cut(NamedTuple):
    """A task is `width` columns of C over one of the `parts` of K. It is loaded, and widened, so deep at a time."""

    width: int
    loaded: int
    widened: int
    parts: list[slice]

    @classmethod
    def of(cls, spec: Spec) -> "Cut":
        params, b, ub = spec.params, spec.stored_b, spec.chip.buffers["ub"] - _SPARE_BYTES
        m, burst = params.rows[0], _BURST * 8 // b.bits
        if params.layout_b == "col":
            widened = min(_DEPTH, round_up(spec.group, b.per_block))
            loaded = min(round_up(spec.k, widened), max(1, burst // 2 // widened) * widened)
            each = 2 * b.nbytes(loaded) + 2 * widened + FP32.nbytes(_LANES) * (m + (spec.a is not _FP16)) + 12 * m + 48
            each += 16 * _group_ends(spec, loaded)
            width = max(16, (ub - 12 * m * loaded) // each // 16 * 16)
            width = min(round_up(params.n, 16), 1 << width.bit_length() - 1)
        else:
            width = min(round_up(params.n, 64), burst)
            tables = 8 * _group_ends(spec, 128) * (1 + (getattr(params, "zero_points", None) == "b"))
            each = 2 + 4 * (spec.a is not _FP16) + 4 * m
            rows = largest_fitting(64, lambda k: width * (k * each + 2 * b.nbytes(2 * k) + 12 * m + 8 + tables) <= ub)
            widened = 1 << max(1, rows).bit_length() - 1
            loaded = 2 * widened
        step = spec.group if spec.groups > 1 else round_up(loaded, 64)
        bands, cores = ceil_div(params.n, width), spec.cores * max(1, spec.chip.vector_cores_per_cube)
        ways = [spans(spec.k, round_up(ceil_div(spec.k, count), step)) for count in range(1, 1 + _most(bands, cores))]
        parts = min(ways, key=lambda way: ceil_div(bands * len(way), cores) * (way[0].stop + 2 * len(way)))
        return cls(width, loaded, widened, parts)


def _group_ends(spec: Spec, depth: int) -> int:
    """The most groups that end within one load."""
    nested = depth % spec.group == 0 or spec.group % depth == 0
    return 1 if spec.groups == 1 else ceil_div(depth, spec.group) + (not nested)


def _most(bands: int, cores: int) -> int:
    return max(_MOST_PARTS, cores // bands)


def workspaces(spec: Spec) -> dict[str, Any]:
    parts = len(Cut.of(spec).parts)
    return {"partial": npu.Workspace((parts, *spec.params.rows, spec.params.n), FP32)} if parts > 1 else {}


def sketch(spec: Spec) -> npu.Sketch:
    cut, params, b = Cut.of(spec), spec.params, spec.stored_b
    lanes, m, depth = max(1, spec.chip.vector_cores_per_cube), params.rows[0], cut.parts[0].stop
    tasks, width = ceil_div(params.n, cut.width) * len(cut.parts), min(cut.width, params.n)
    found = npu.Sketch(spec.chip, spec.cores, "mixed")
    found.loop(tasks / lanes)
    by_columns, loaded = params.layout_b == "col", min(depth, cut.loaded)
    along, across, pitch = (loaded, width, spec.k) if by_columns else (width, loaded, params.n)
    load = found.copy("gm", "ub", b.nbytes(along), across, pitch=b.nbytes(pitch), times=depth / loaded, weight=True)
    sums = 2.2 * min(1, _DEPTH / spec.group) * (2 if by_columns else 1)
    each = 2.5 + 4.5 * (spec.a is not _FP16) + (8.5 + sums) * m  # bytes that pass through the unit, for an element
    steps = ceil_div(depth, cut.widened)
    work = found.vector(each * width * depth / steps, 1 + (4 if by_columns else 2) * m, times=steps)
    found.ring(2, load, work, turns=depth / loaded)
    found.copy("ub", "gm", FP32.nbytes(width), m)
    if len(cut.parts) > 1:
        found.loop(1)
        found.copy("gm", "ub", _BURST, len(cut.parts), distinct=0)
        found.copy("ub", "gm", _BURST)
    return found


class _Rows:
    """B in rows: each row of a tile, times its element of A, is added to a running sum of its own."""

    def __init__(self, core: npu.Core, cut: Cut, m: int, dtype: DType) -> None:
        self.core, self.dtype, size = core, _FP16 if dtype is _FP16 else FP32, cut.widened * cut.width
        self._sums = [core.ub.alloc((cut.widened, cut.width), FP32, name="sums") for _ in range(m)]
        self._wide = apart(core, self._sums[0], size, "wide") if self.dtype is FP32 else None
        self._blocks = core.ub.alloc((m, cut.loaded, self.dtype.per_block), self.dtype, name="blocks")
        self._used = 0

    def take(self, a: npu.View) -> None:
        for blocks, row in zip(self._blocks, a, strict=True):
            self.core.broadcast(blocks[: row.size], row)

    def add(self, weights: npu.View, depth: slice) -> None:
        rows, columns = weights.shape
        if self._wide:
            self.core.cast(wide := matrix(self._wide, rows, columns), weights)
            weights = wide
        for sums, blocks in zip(self._sums, self._blocks, strict=True):
            if rows > self._used:
                self.core.fill(sums[self._used : rows, :columns], 0)
            self.core.fma(sums[:rows, :columns], weights, blocks[depth])
        self._used = max(self._used, rows)

    def collect(self, result: npu.View) -> None:
        for row, sums in zip(result, self._sums, strict=True):
            self.core.reduce_sum(row, used := sums[: self._used, : row.size], used, axis=0)
        self._used = 0


class _Columns:
    """B in columns: each row of a tile is one of them. Its products with A are added to a repeat of running sums."""

    def __init__(self, core: npu.Core, cut: Cut, m: int, dtype: DType) -> None:
        self.core, self.dtype = core, _FP16 if dtype is _FP16 else FP32
        self._sums = [core.ub.alloc((cut.width, _LANES), FP32, name="sums") for _ in range(m)]
        self._blocks = core.ub.alloc((cut.width, BLOCK_LANES), FP32, name="blocks")
        self._wide = core.ub.alloc((cut.width, _LANES), FP32, name="wide") if self.dtype is FP32 else None
        self._begun = False

    def take(self, a: npu.View) -> None:
        self._a = a

    def add(self, weights: npu.View, depth: slice) -> None:
        core, count = self.core, len(weights)
        for part in spans(weights.shape[1], _LANES):
            strip = weights[:, part]
            if self._wide:
                core.cast(wide := self._wide[:count, : strip.shape[1]], strip)
                strip = wide
            starts = not self._begun and strip.dtype is FP32 and strip.shape[1] == _LANES
            for a, sums in zip(self._a, self._sums, strict=True):
                if not (self._begun or starts):
                    core.fill(sums[:count], 0)
                (core.mul if starts else core.fma)(sums[:count, : strip.shape[1]], strip, a[depth][part])
            self._begun = True

    def collect(self, result: npu.View) -> None:
        for row, sums in zip(result, self._sums, strict=True):
            self.core.block_sum(blocks := self._blocks[: row.size].reshape(-1), sums[: row.size].reshape(-1))
            self.core.block_sum(row, blocks)
        self._begun = False


class ThinProduct:
    """One vector core's tasks. The sums over each group of K are scaled, and added to a total."""

    def __init__(self, core: npu.Core, spec: Spec, tensors: Mapping[str, npu.View]) -> None:
        self.core, self.spec, self.tensors, self.cut = core, spec, tensors, Cut.of(spec)
        cut, m, ub, self._by_columns = self.cut, spec.params.rows[0], core.ub, spec.params.layout_b == "col"
        self._products = (_Columns if self._by_columns else _Rows)(core, cut, m, spec.a)
        shape = (cut.width, cut.loaded) if self._by_columns else (cut.loaded, cut.width)
        self._raw, self._a = ub.ring(2, shape, spec.stored_b, name="b"), ub.ring(2, (m, cut.loaded), spec.a, name="a")
        self._narrow, self._wide_a = ub.alloc(cut.width * cut.widened, _FP16), ub.alloc((m, cut.loaded), FP32)
        self._sums, self._total = (ub.alloc((m, cut.width), FP32, name=name) for name in ("sums", "total"))
        ends, tables = _group_ends(spec, cut.loaded), [name for name in ("zero_b", "scale_b") if name in tensors]
        self._tables = {name: ub.ring(2 * ends, cut.width, tensors[name].dtype, name=name) for name in tables}
        self._fetched, self._result = ub.ring(2, cut.width, FP32), ub.alloc((m, cut.width), spec.out)
        self._a_sums, self._spare = ub.alloc((2, m), FP32), ub.alloc((m, max(cut.loaded, BLOCK_LANES)), FP32)

    def run(self) -> None:
        core, spec, tensors, partial = self.core, self.spec, self.tensors, self.tensors.get("partial")
        core.expect_instructions(2 * spec.k * spec.params.n // (self.cut.width * self.cut.widened))
        for (columns, part, depth), (raw, a, entries) in core.prefetch(self._loads(), self._load):
            total, first = self._total[:, : columns.stop - columns.start], self.cut.parts[part].start
            if depth.start == first:
                core.fill(total, 0)
            self._multiply(raw, a, entries, depth, self.cut.parts[part])
            if depth.stop == self.cut.parts[part].stop:
                if partial:
                    core.copy(partial[part][:, columns], total)
                else:
                    self._finish(total, slice(None), columns)
        if partial:
            core.sync_all(among="vector")
            width = min(self.cut.width, round_up(ceil_div(spec.params.n, core.count), 128))
            for row, columns in core.my_tiles(tensors["c"].shape, (1, width)):
                total = self._total[:1, : columns.stop - columns.start]
                core.fill(total, 0)
                for sums in partial:
                    core.add(total, total, self._fetch(sums[row.start, columns]))
                self._finish(total, row, columns)

    def _loads(self) -> Iterator[tuple[slice, int, slice]]:
        cut = self.cut
        for part, columns in self.core.my_tiles((len(cut.parts), self.spec.params.n), (1, cut.width)):
            depth = cut.parts[part.start]
            for first in range(depth.start, depth.stop, cut.loaded):
                yield columns, part.start, slice(first, min(first + cut.loaded, depth.stop))

    def _load(self, step: tuple[slice, int, slice]) -> tuple[npu.View, npu.View, Entries]:
        """The entries of the groups that end here come first, so that they never wait behind the next weights."""
        (columns, part, depth), group = step, self.spec.group
        stop = ceil_div(depth.stop, group) if depth.stop == self.cut.parts[part].stop else depth.stop // group
        entries = {
            number: {name: self._entries_of(name, number, columns) for name in self._tables}
            for number in range(depth.start // group, stop)
        }
        source, rows = self.tensors["b"][depth, columns], self.tensors["a"][:, depth]
        source = source.T if self._by_columns else source
        self.core.copy(a := self._a.next(rows), rows)
        self.core.copy(raw := self._raw.next(source), source)
        return raw, a, entries

    def _entries_of(self, name: str, group: int, columns: slice) -> npu.View:
        """A table's value for each column."""
        table, entries = self.tensors[name], self._tables[name].next(columns)
        table = table[group] if table.ndim == 2 else table
        if table.size == self.spec.params.n:
            self.core.copy(entries, table[columns])
        else:
            self.core.fill(entries, self.core.load(table[0]))
        return entries

    def _multiply(self, raw: npu.View, a: npu.View, entries: Entries, depth: slice, part: slice) -> None:
        core, products, group, top = self.core, self._products, self.spec.group, depth.start
        wide_a, zeros = self._wide_a[:, : a.shape[1]], "zero_b" in self._tables
        if zeros or products.dtype is FP32:
            core.cast(wide_a, a)
        products.take(wide_a if products.dtype is FP32 else a)
        for number in range(top // group, ceil_div(depth.stop, group)):
            first, stop = max(top, number * group), min(depth.stop, number * group + group)
            for start in range(first - top, stop - top, self.cut.widened):
                step = slice(start, min(start + self.cut.widened, stop - top))
                source = raw[:, step] if self._by_columns else raw[step]
                core.cast(weights := matrix(self._narrow, *source.shape), source)
                products.add(weights, step)
            if zeros:
                total, more = self._a_sums
                begins = first in (part.start, number * group)
                core.reduce_sum(total if begins else more, wide_a[:, first - top : stop - top], self._spare)
                if not begins:
                    core.add(total, total, more)
            if number in entries:
                self._add_group(number, raw.shape[not self._by_columns], entries[number])

    def _add_group(self, group: int, width: int, entries: dict[str, npu.View]) -> None:
        core, sums, total = self.core, self._sums[:, :width], self._total[:, :width]
        self._products.collect(sums)
        if "zero_b" in entries:
            core.cast(zeros := entries["zero_b"].reinterpret(FP32), entries["zero_b"])
            for number, row in enumerate(sums):
                core.fma(row, zeros, core.load(self._a_sums[0, number]) * -1.0)
        if table := self.tensors.get("scale_a"):
            for number, row in enumerate(sums):
                core.mul(row, row, core.load(table[(number % len(table), group)[: table.ndim]]))
        if "scale_b" in entries:
            core.fma(total, sums, entries["scale_b"])
        else:
            core.add(total, total, sums)

    def _fetch(self, source: npu.View) -> npu.View:
        self.core.copy(values := self._fetched.next(source), source)
        return values

    def _finish(self, total: npu.View, rows: slice, columns: slice) -> None:
        if bias := self.tensors.get("bias"):
            self.core.add(total, total, self._fetch(bias[columns]))
        if self.spec.out is not FP32:
            self.core.cast(result := self._result[: len(total), : total.shape[1]], total)
            total = result
        self.core.copy(self.tensors["c"][rows, columns], total)

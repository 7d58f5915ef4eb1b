"""A set of tiles and buffer counts: the bytes it needs, and the nearest set that fits when it does not."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from npusim import ceil_div, error, round_up
from npusim.kernels.formats import MX_GROUP
from npusim.kernels.matmul.spec import INDEX_DEPTH, PAIRED_DEPTH, Spec
from npusim.kernels.tiles import FRACTAL

_BUFFERING = {1: "single buffered", 2: "double buffered"}


class Allocation(NamedTuple):
    """`stages` buffers of `rows` × `columns` elements of `bits`."""

    space: Any
    label: str
    stages: int
    rows: int
    columns: int
    bits: int

    @property
    def nbytes(self) -> int:
        return self.stages * self.rows * self.columns * self.bits // 8

    def __str__(self) -> str:
        sizes = f"{self.stages} × {self.rows} × {self.columns} × {self.bits / 8:g} B"
        return f"{self.label}: {sizes} = {_in_kb(self.nbytes)}"


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    k_b: int
    k_scale: int
    m0: int
    n0: int
    k0: int
    l1_stages: int
    l0_stages: int
    l0b_stages: int
    l0c_stages: int

    @staticmethod
    def of(spec: Spec) -> "Tiling":
        """The tiling of parameters whose defaults have been chosen."""
        p = spec.params
        assert p.l1_tile and p.l0_tile and p.l1_k_b and p.l1_stages and p.l0_stages and p.l0b_stages and p.l0c_stages
        stages = p.l1_stages, p.l0_stages, p.l0b_stages, p.l0c_stages
        return Tiling(*p.l1_tile, p.l1_k_b, p.l1_k_scale or p.l1_tile[2], *p.l0_tile, *stages)

    def params(self, spec: Spec) -> dict[str, object]:
        return {
            "l1_tile": [self.m, self.n, self.k],
            "l0_tile": [self.m0, self.n0, self.k0],
            "l1_k_b": self.k_b,
            **({"l1_k_scale": self.k_scale} if spec.block_scaled else {}),
            **{name: getattr(self, name) for name in ("l1_stages", "l0_stages", "l0b_stages", "l0c_stages")},
        }

    def held(self, spec: Spec, operand: str) -> tuple[int, int]:
        """The depth and the number of an operand's buffers in L1."""
        if spec.params.full_load == operand:
            return round_up(spec.k, spec.k_multiple), 1
        return self.k if operand == "a" else self.k_b, self.l1_stages

    def step(self, spec: Spec) -> int:
        """The K in which work is shuffled and split: that of the deeper operand among those that stream."""
        return {"a": self.k_b, "b": self.k, "none": max(self.k, self.k_b)}[spec.params.full_load]

    def rows_per_vector_core(self, spec: Spec) -> int:
        return round_up(ceil_div(self.m, max(1, spec.chip.vector_cores_per_cube)), FRACTAL)

    def needs(self, spec: Spec) -> Iterator[Allocation]:
        params, bits_a, bits_b = spec.params, spec.bits_on_chip(spec.a), spec.bits_on_chip(spec.b)
        (depth_a, stages_a), (depth_b, stages_b) = self.held(spec, "a"), self.held(spec, "b")
        m, n = round_up(self.m, spec.multiples[0]), round_up(self.n, spec.multiples[1])
        yield Allocation("l1", "A", stages_a, m, depth_a, bits_a)
        yield Allocation("l1", "B", stages_b, depth_b // spec.compression, n, bits_b)
        yield Allocation("l0a", "A", self.l0_stages, self.m0, self.k0, bits_a)
        yield Allocation("l0b", "B", self.l0b_stages, self.k0 // spec.compression, self.n0, bits_b)
        padded = round_up(self.m, self.m0), round_up(self.n, self.n0)
        yield Allocation("l0c", "the accumulator of an L1 tile", self.l0c_stages, *padded, 32)
        if params.sparse:
            yield Allocation("l1", "B's index", stages_b, round_up(depth_b // INDEX_DEPTH, FRACTAL), n, 8)
        if spec.block_scaled:
            yield Allocation("l1", "MX scales", self.l1_stages, self.m + self.n, self.k_scale // MX_GROUP, 8)
        if spec.bias_in_cube:
            yield Allocation("l1", "bias", self.l1_stages, 1, self.n, 32)
            yield Allocation("bt", "bias", 1, 1, self.n, 32)
        if spec.scales_in_fixpipe:
            yield Allocation("l1", "scale_c", self.l1_stages, 1, self.n, 32)
            yield Allocation("fb", "scale_c", 1, 1, self.n, 8 * spec.chip.fixpipe.scale_bytes)
        if spec.groups > 1:
            yield Allocation("ub", "the sum over groups", 1, self.rows_per_vector_core(spec), self.n, 32)
        if params.handover == "ub" and spec.hands_over:
            yield Allocation(
                "ub", "handed over", params.handover_stages or 1, self.rows_per_vector_core(spec), self.n, 32
            )

    def overflows(self, spec: Spec) -> dict[Any, int]:
        """The bytes needed in each buffer that is too small."""
        totals: dict[Any, int] = {}
        for need in self.needs(spec):
            totals[need.space] = totals.get(need.space, 0) + need.nbytes
        return {space: total for space, total in totals.items() if total > _room(spec, space)}

    def fits(self, spec: Spec) -> bool:
        return not self.overflows(spec) and max(self.m0, self.n0, self.k0) <= spec.chip.cube.max_extent

    def check(self, spec: Spec) -> None:
        """Refuse tiles that are not whole fractals, that do not nest, or that do not fit."""
        extents = {"l1_tile": (self.m, self.n, self.k), "l0_tile": (self.m0, self.n0, self.k0)}
        checks = [
            (f"{axis} of {name}", size, multiple)
            for name, sizes in extents.items()
            for axis, size, multiple in zip("mnk", sizes, (FRACTAL, FRACTAL, spec.k_multiple), strict=True)
        ]
        checks += [("l1_k_b", self.k_b, spec.k_multiple), ("l1_k_scale", self.k_scale, spec.k_multiple)]
        if "nz" in (spec.layout_b, spec.params.layout_c) and self.n < spec.params.n:
            checks.append(("n of l1_tile", self.n, spec.multiples[1]))
        for name, size, multiple in checks:
            if size % multiple:
                advice = f"the nearest is {max(multiple, round(size / multiple) * multiple)}"
                message = f"{name} is {size}, but whole fractals of {spec.params.dtype} need a multiple of {multiple}"
                raise error("alignment", f"{message}; {advice}")
        if self.m0 > self.m or self.n0 > self.n or self.k0 > max(self.k, self.k_b):
            inner, outer = list(extents["l0_tile"]), list(extents["l1_tile"])
            raise error("input", f"l0_tile {inner} is cut from l1_tile {outer}, so it cannot be larger")
        for axis, inner_size, size, multiple in zip(
            "mn", (self.m0, self.n0), (self.m, self.n), spec.multiples, strict=True
        ):
            if inner_size < size and inner_size % multiple:
                message = f"{axis} of l0_tile is {inner_size}, but in this layout it cuts L1 at multiples of {multiple}"
                raise error("alignment", message)
        if overflows := self.overflows(spec):
            lines = [line for space, total in overflows.items() for line in self._arithmetic(spec, space, total)]
            raise error("capacity", "\n".join([*lines, self._advice(spec)]))

    def nearest_fit(self, spec: Spec) -> "Tiling | None":
        """Shrinks, one size at a time, whatever most reduces the overflow. K goes first, as it costs least."""

        def excess(tiling: Tiling) -> float:
            return sum(total / max(1, _room(spec, space)) - 1 for space, total in tiling.overflows(spec).items())

        tiling = self
        while left := excess(tiling):
            tiling = min(tiling._smaller(spec), key=excess, default=tiling)
            if excess(tiling) >= left:
                return None
        return tiling

    def _smaller(self, spec: Spec) -> Iterator["Tiling"]:
        if k0 := _size_below(self.k0, spec.k_multiple):
            yield self._replace(k0=k0)
        deepest = max(self.k, self.k_b)
        if k := _size_below(deepest, spec.k_multiple):
            k_scale = min(self.k_scale, k) if self.k_scale <= deepest else self.k_scale
            yield self._replace(k=min(self.k, k), k_b=min(self.k_b, k), k0=min(self.k0, k), k_scale=k_scale)
        if k_scale := _size_below(self.k_scale, PAIRED_DEPTH):
            yield self._replace(k_scale=k_scale)
        for name in ("l1_stages", "l0_stages", "l0b_stages", "l0c_stages"):
            if (stages := getattr(self, name)) > (1 if name == "l0c_stages" else 2):
                yield self._replace(**{name: stages - 1})
        if m := _size_below(self.m, FRACTAL):
            yield self._replace(m=m, m0=m if self.m0 > m or m % self.m0 else self.m0)
        if n := _size_below(self.n, FRACTAL):
            yield self._replace(n=n, n0=n if self.n0 > n or n % self.n0 else self.n0)

    def _arithmetic(self, spec: Spec, space: Any, total: int) -> list[str]:
        needs = [need for need in self.needs(spec) if need.space == space]
        inner = space in ("l0a", "l0b")
        name, sizes = ("l0_tile", (self.m0, self.n0, self.k0)) if inner else ("l1_tile", (self.m, self.n, self.k))
        stages = max(need.stages for need in needs)
        tile = (
            f"{name} {'×'.join(map(str, sizes))} {spec.params.dtype}, {_BUFFERING.get(stages, f'in {stages} stages')}"
        )
        room = f"a {_in_kb(spec.chip.buffers[space])} {space.upper()}"
        spare = ", a third of which the epilogue takes" if space == "ub" else ""
        return [f"{tile}, needs {_in_kb(total)} of {room}{spare}", *(f"  {need}" for need in needs)]

    def _advice(self, spec: Spec) -> str:
        nearest = self.nearest_fit(spec)
        if nearest is None:
            return "No tile fits" + (" with full_load" if spec.params.full_load != "none" else " this chip's buffers")
        before, given = self.params(spec), spec.params.model_fields_set
        changes = {name: value for name, value in nearest.params(spec).items() if value != before[name]}
        shown = {name: value for name, value in changes.items() if name in given} or changes
        return "The nearest that fits is " + ", ".join(f"{name}: {value}" for name, value in shown.items())


def round_sizes(multiple: int, limit: int) -> list[int]:
    """`multiple` times 1, 2, 3, 4, 6, 8, 12 and so on, up to `limit`."""
    factors = sorted(base << shift for base in (1, 3) for shift in range((limit // multiple).bit_length()))
    return [factor * multiple for factor in factors if factor * multiple <= limit]


def _size_below(size: int, multiple: int) -> int:
    return max(round_sizes(multiple, size - 1), default=0)


def _room(spec: Spec, space: Any) -> int:
    size = spec.chip.buffers[space]
    return size * 2 // 3 if space == "ub" else size


def _in_kb(nbytes: int) -> str:
    return f"{nbytes / 1024:,.6g} KB"

"""Holding the Cube's matrices as arrays must never show: a memory of plain bytes gives the same."""

from collections import defaultdict

import numpy as np
import pytest

import npusim
from npusim.dtypes import as_dtype
from npusim.hardware import load_hardware
from npusim.isa import formats
from npusim.isa.views import Tensor
from npusim.values.machine import ArrayForm, CoreMemory
from npusim.values.tiles import SPACES, Tiles


def memory_with(tiles):
    buffers = defaultdict(lambda: np.full(1 << 16, 0xFF, np.uint8))
    return CoreMemory(load_hardware(), ArrayForm, lambda view, peer: buffers[view.space], tiles)


def some_slice(rng, view):
    steps = (1, view.fractal[1]) if view.layout == "nz" else (view.fractal[0], 1)
    starts = [rng.integers(extent) // step * step for extent, step in zip(view.shape, steps, strict=True)]
    stops = [rng.integers(start, extent) + 1 for start, extent in zip(starts, view.shape, strict=True)]
    return view[tuple(map(slice, map(int, starts), map(int, stops)))]


@pytest.mark.parametrize("name", ["fp16", "fp32", "int8", "int4", "fp6_e2m3"])
def test_tiles_hold_what_bytes_would(name):
    rng, dtype = np.random.default_rng(0), as_dtype(name)
    held, plain = memory_with(tiles := {space: Tiles() for space in SPACES}), memory_with({})
    places = [((48, 128), "nz", 0), ((40, 100), "nz", 0), ((128, 48), "zn", 0), ((32, 128), "nz", 1536)]
    places += [((70, 33), "zn", 30720), ((48, 128), "nz", 49152 // dtype.bits * 2)]
    matrices = [Tensor("m", "l1", shape, dtype, layout, addr).view for shape, layout, addr in places]
    slices = [[whole, *(some_slice(rng, whole) for _ in range(4))] for whole in matrices]
    shared = 0
    for _ in range(150):
        which = rng.integers(len(matrices))
        view = slices[which][rng.integers(5) * (rng.random() < 0.3)]
        values = rng.integers(-7, 8, view.shape)
        held.write(view, values), plain.write(view, values)
        for _ in range(3):
            src = slices[which if rng.random() < 0.7 else rng.integers(len(matrices))][rng.integers(5)]
            src = src.T if rng.random() < 0.3 else src
            dst, wanted = Tensor("operand", "l0b", src.shape, dtype, "zn").view, plain.read(src)
            shared += tiles["l1"].slice_of(src) is not None
            held.copy(dst, src)
            assert held.read(dst).tobytes() == wanted.tobytes()
            np.testing.assert_array_equal(held.read_wide(dst), formats.encode(wanted, "fp32"))
    assert 100 < shared < 400


@pytest.mark.parametrize("kept", [0, 600, 2**23])
def test_loads_share_a_tile_only_if_the_place_is_the_same_and_unchanged(monkeypatch, kept):
    monkeypatch.setattr("npusim.values.tiles._MOST_RECENT", kept)
    rng, tops = np.random.default_rng(0), [0, 0, 16, 0, 16, 16]
    x = rng.integers(-9, 9, (16, 16)).astype(float)
    w = np.vstack([np.eye(16)[rng.permutation(16)] * scale for scale in (2, -1)])
    buffers = {"x1": ("l1", "nz"), "w1": ("l1", "nz"), "x0": ("l0a", "zz"), "w0": ("l0b", "zn"), "sum": ("l0c", "nz")}
    tensors = {name: {"space": "gm", "shape": [rows, 16], "dtype": "fp16"} for name, rows in (("x", 16), ("w", 32))}
    for name, (space, layout) in buffers.items():
        dtype = "fp32" if space == "l0c" else "fp16"
        tensors[name] = {"space": space, "shape": [16, 16], "dtype": dtype, "layout": layout}
    stream, wanted = [], x
    for top in tops:
        loads = {"x1": "x", "w1": f"w[{top}:{top + 16}]", "x0": "x1", "w0": "w1"}
        stream += [{"op": "copy", "dst": dst, "src": src} for dst, src in loads.items()]
        stream += [{"op": "mmad", "dst": "sum", "a": "x0", "b": "w0"}, {"op": "copy", "dst": "x", "src": "sum"}]
        wanted = wanted @ w[top : top + 16]
    result = npusim.run({"tensors": tensors, "streams": {"cube0": stream}, "sync": "auto", "inputs": {"x": x, "w": w}})
    np.testing.assert_array_equal(result.tensors["x"], wanted)

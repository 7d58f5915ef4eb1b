"""Builds small `.pto` kernels around a few statements."""

import re
from dataclasses import dataclass

import numpy as np

import npusim

ELEMENTS = {"float32": "f32", "float16": "f16", "int32": "i32", "int16": "i16", "int8": "i8", "uint8": "ui8"}
BY_COLUMNS = "blayout=col_major"
NZ = "blayout=col_major, slayout=row_major"
ZZ = "blayout=row_major, slayout=row_major"
ZN = "blayout=row_major, slayout=col_major"


@dataclass
class Tile:
    """A tile that holds `values` at the start, or must hold them at the end. `size` is its static shape."""

    values: np.ndarray
    size: tuple | None = None
    options: str = ""
    loc: str = "vec"
    element: str | None = None

    def __post_init__(self):
        self.element = self.element or ELEMENTS[self.values.dtype.name]
        self.size = self.size or self.values.shape
        if self.size[1] == 1 and not self.options:
            self.options = BY_COLUMNS

    @property
    def type(self):
        valid = "valid={}x{}".format(*self.values.shape)
        return tile_type(self.loc, self.size, self.element, ", ".join(filter(None, [valid, self.options])))


def tile_type(loc, size, element, options=""):
    return f"!pto.tile_buf<{loc}, {size[0]}x{size[1]}x{element}{', ' * bool(options)}{options}>"


def function(parameters, body, attributes=""):
    """`%c12` is defined as that index, `%i12` as that i32 and `%f12` as that f32. They share the second line."""
    kinds = {"c": "{} : index", "i": "{} : i32", "f": "{}.0 : f32"}
    names = sorted(set(re.findall(r"%([cif])(\d+)\b", body)))
    constants = " ".join(f"%{kind}{value} = arith.constant {kinds[kind].format(value)}" for kind, value in names)
    return f"func.func @k({parameters}) {attributes} {{\n{constants}\n{body}\nreturn\n}}\n"


def window(name, shape, by_columns=False):
    """Statements that define `%NAME_gm`, a view of all of the matrix that `%NAME_ptr` points to."""
    rows, columns = shape
    strides = f"%c1, %c{rows}" if by_columns else f"%c{columns}, %c1"
    return (
        f"%{name}_all = pto.make_tensor_view %{name}_ptr, shape = [%c{rows}, %c{columns}], strides = [{strides}] "
        f"%{name}_gm = pto.partition_view %{name}_all, offsets = [%c0, %c0], sizes = [%c{rows}, %c{columns}]"
    )


def run_text(folder, text, **keys):
    path = folder / "k.pto"
    path.write_text(text)
    return npusim.run({"kernel": str(path), **keys})


def run_tiles(folder, body, inputs, outputs, spare=None, manual=False, **keys):
    """Load `inputs`, run `body`, store `outputs`. With `manual`, barriers part the three, and nothing else is added."""
    inputs, outputs = ({name: _as_tile(tile) for name, tile in tiles.items()} for tiles in (inputs, outputs))
    ports = {f"{name}_in": tile for name, tile in inputs.items()} | {f"{n}_out": t for n, t in outputs.items()}
    lines = [f"%{name} = pto.alloc_tile : {tile.type}" for name, tile in (outputs | inputs).items()]
    lines += [f"%{name} = pto.alloc_tile : {kind}" for name, kind in (spare or {}).items()]
    lines += [window(name, tile.values.shape, tile.options == ZN) for name, tile in ports.items()]
    lines += [f"pto.tload ins(%{name}_in_gm) outs(%{name})" for name in inputs]
    lines += ["pto.barrier <PIPE_ALL>"] * manual + [body] + ["pto.barrier <PIPE_ALL>"] * manual
    lines += [f"pto.tstore ins(%{name}) outs(%{name}_out_gm)" for name in outputs]
    parameters = ", ".join(f"%{name}_ptr: !pto.ptr<{tile.element}>" for name, tile in ports.items())
    given = {f"{n}_in_ptr": t.values.T.copy() if t.options == ZN else t.values for n, t in inputs.items()}
    text = function(parameters, "\n".join(lines))
    result = run_text(folder, text, inputs=given, sync="manual" if manual else "auto", **keys)
    assert not result.diagnostics, "\n".join(map(str, result.diagnostics))
    for name, tile in outputs.items():
        tolerance = 1e-5 if tile.values.dtype == np.float32 else 0
        np.testing.assert_allclose(result.tensors[f"{name}_out_ptr"], tile.values, rtol=tolerance, atol=tolerance)
    return result


def _as_tile(tile):
    return tile if isinstance(tile, Tile) else Tile(tile)

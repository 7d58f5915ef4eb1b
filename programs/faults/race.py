import npusim as npu


@npu.kernel(sync="manual")
def move(core, x, y, size=1048576, tile=4096):
    a = core.ub.alloc(tile, x.dtype)
    for turn, part in enumerate(core.my_tiles(size, tile)):
        core.copy(a, x[part])  # nothing says that the last tile has left `a`
        core.set_flag("mte2", "mte3", turn % 8)
        core.wait_flag("mte2", "mte3", turn % 8)
        core.copy(y[part], a)


@move.tensors
def tensors(size):
    return {"x": npu.Input((size,), "fp16"), "y": npu.Output((size,), "fp16")}

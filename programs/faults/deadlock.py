import npusim as npu


@npu.kernel(sync="manual")
def move(core, x, y, size=1048576, tile=4096):
    slots = core.ub.ring(2, tile, x.dtype)
    core.set_flag("mte3", "mte2", 0)  # slot 0 starts free, but nothing says so of slot 1
    for part in core.my_tiles(size, tile):
        a = slots.next(part)
        core.wait_flag("mte3", "mte2", slots.slot)
        core.copy(a, x[part])
        core.set_flag("mte2", "mte3", slots.slot)
        core.wait_flag("mte2", "mte3", slots.slot)
        core.copy(y[part], a)
        core.set_flag("mte3", "mte2", slots.slot)
    core.wait_flag("mte3", "mte2", 0)
    core.wait_flag("mte3", "mte2", 1)


@move.tensors
def tensors(size):
    return {"x": npu.Input((size,), "fp16"), "y": npu.Output((size,), "fp16")}

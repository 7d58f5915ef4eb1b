import npusim as npu


@npu.kernel(units="mixed")
def ready(core, tiles=20):
    for _ in range(tiles):
        if core.has_cube:
            core.signal(0, "fix")  # no signal comes back, so the cube core can run far ahead
        else:
            core.wait(0)


@ready.tensors
def tensors():
    return {}

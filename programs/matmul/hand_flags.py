"""An fp16 matmul with every flag placed by hand: double buffers in L1, L0A and L0B, and the unit flag on L0C."""

import numpy as np

import npusim as npu

M, N, K, K0 = 128, 256, 256, 64
KEEP, HAND_OVER = 2, 3


@npu.kernel(units="cube", sync="manual")
def matmul(core, a, b, c):
    a1s, b1s = core.l1.ring(2, (M, K), a.dtype), core.l1.ring(2, (K, N), b.dtype)
    a0s, b0s = core.l0a.ring(2, (M, K0), a.dtype), core.l0b.ring(2, (K0, N), b.dtype)
    sums = core.l0c.ring(1, (M, N), "fp32")
    depths = core.tiles(a.shape[1], K)
    turn = core.index % len(depths)  # cores that share an operand read different parts of it
    depths = depths[turn:] + depths[:turn]
    steps = [(rows, columns, depth) for rows, columns in core.my_tiles(c.shape, (M, N)) for depth in depths]

    def load(rows, columns, depth):
        a1, b1 = a1s.next(rows, depth), b1s.next(depth, columns)
        core.wait_flag("mte1", "mte2", a1s.slot)
        core.copy(a1, a[rows, depth])
        core.copy(b1, b[depth, columns])
        core.set_flag("mte2", "mte1", a1s.slot)
        return a1, b1, a1s.slot

    for slot in (0, 1):  # every buffer starts free
        core.set_flag("mte1", "mte2", slot)
        core.set_flag("m", "mte1", slot)
    coming = load(*steps[0]) if steps else None
    for number, (rows, columns, depth) in enumerate(steps, start=1):
        a1, b1, slot = coming
        coming = load(*steps[number]) if number < len(steps) else None
        total = sums.next(rows, columns)
        core.wait_flag("mte2", "mte1", slot)
        for part in core.tiles(a1.shape[1], K0):
            a0, b0 = a0s.next(rows, part), b0s.next(part, columns)
            core.wait_flag("m", "mte1", a0s.slot)
            core.copy(a0, a1[:, part])
            core.copy(b0, b1[part])
            core.set_flag("mte1", "m", a0s.slot)
            core.wait_flag("mte1", "m", a0s.slot)
            first = depth is depths[0] and part.start == 0
            last = depth is depths[-1] and part.stop == a1.shape[1]
            core.mmad(total, a0, b0, not first, unit_flag=HAND_OVER if last else KEEP)
            if total.size < core.chip.cube.barrier_below * 16 * 16:
                core.barrier("m")
            core.set_flag("m", "mte1", a0s.slot)
        core.set_flag("mte1", "mte2", slot)
        if last:
            core.copy(c[rows, columns], total, unit_flag=HAND_OVER)
    for slot in (0, 1):  # a flag that is left set would outlive the kernel
        core.wait_flag("mte1", "mte2", slot)
        core.wait_flag("m", "mte1", slot)


@matmul.tensors
def tensors(m: int, n: int, k: int):
    return {"a": npu.Input((m, k), "fp16"), "b": npu.Input((k, n), "fp16"), "c": npu.Output((m, n), "fp16")}


@matmul.reference
def reference(a, b):
    return {"c": a.astype(np.float32) @ b.astype(np.float32)}

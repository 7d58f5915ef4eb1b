"""The built-in matmul with a block order, a pipelining policy and an epilogue of one's own."""

import numpy as np

from npusim.kernels.matmul import Epilogue, assemble


def diagonals(shape, tile, cores):
    """Tiles along wrapped diagonals, so that cores which run together share neither rows nor columns."""
    rows, columns = (
        [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(shape, tile, strict=True)
    )
    for shift in range(len(columns)):
        for row, part in enumerate(rows):
            yield [(part, columns[(row + shift) % len(columns)])]


def on_demand(block, tasks):
    """Each step's loads are issued just before its MMADs."""
    for task in tasks:
        for step in block.steps(task):
            for load in step.loads:
                block.load(load)
            block.compute(step)


def leaky_relu(core, dst, src, scratch):
    core.mul(scratch, src, 0.125)
    core.max(dst, src, scratch)


matmul = assemble(order=diagonals, policy=on_demand, epilogue=Epilogue(leaky_relu, lambda c: np.maximum(c, c / 8)))

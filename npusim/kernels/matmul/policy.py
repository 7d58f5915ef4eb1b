"""Pipelining policies: how far the loads into L1 run ahead of the Cube."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import tee

from npusim.kernels.matmul.block import Block
from npusim.kernels.matmul.tile import Feed
from npusim.kernels.matmul.work import Task

Policy = Callable[[Block, Sequence[Task]], None]
"""Emits one core's tasks, through the block."""


def pingpong(block: Block, tasks: Sequence[Task]) -> None:
    """Within a tile, the next K step loads while this one computes. Nothing is prefetched across tiles.

    The order of instructions alone would not ensure that, since the Scalar unit issues far ahead of the Cube.
    """
    for task in tasks:
        block.rewind()
        preload(block, [task])


def preload(block: Block, tasks: Sequence[Task]) -> None:
    """Loads run ahead as far as their buffers and `preload_steps` allow, across tiles and groups."""
    params = block.params
    start = block.core.index if params.shuffle_k else 0
    reach = params.preload_steps if params.preload_steps is not None else float("inf")
    steps, coming = tee(step for task in tasks for step in block.steps(task, start))
    loads = (load for step in coming for load in step.loads)
    load, ahead = next(loads, None), defaultdict[Feed, int](int)
    for step in steps:
        for needed in step.loads:
            ahead[needed.feed] -= 1
        while load and ahead[load.feed] < min(reach, len(load.feed.ring) - 1):
            block.load(load)
            ahead[load.feed] += 1
            load = next(loads, None)
        block.compute(step)

"""Block orders and work lists, against cases worked by hand."""

import numpy as np
import pytest

from npusim import InputError
from npusim.kernels.matmul import plan
from npusim.kernels.matmul.plan import Grid, Swizzle


def corners(order, shape, tile=(1, 1), cores=4):
    return [[(rows.start, columns.start) for rows, columns in share] for share in order(shape, tile, cores)]


def shares(m, n):
    return plan.shares_of(Swizzle(), [m], n, (1, 1), 1)


def test_swizzle_snakes_through_bands():
    expected = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
    assert corners(Swizzle(2, 0), (3, 2)) == [[tile] for tile in expected]
    assert corners(Swizzle(2, 1), (2, 3)) == [[tile[::-1]] for tile in expected]


def test_a_grid_gives_core_i_the_block_at_i_modulo_rows():
    blocks = corners(Grid((2, 2), (2, 2)), (4, 3))
    assert blocks == [
        [(0, 0), (0, 1), (1, 0), (1, 1)],
        [(2, 0), (2, 1), (3, 0), (3, 1)],
        [(0, 2), (1, 2)],
        [(2, 2), (3, 2)],
    ]
    assert corners(Grid((2, 2), (2, 2), "n"), (4, 3))[0] == [(0, 0), (1, 0), (0, 1), (1, 1)]


def test_a_small_grid_goes_down_m_in_rounds_and_leaves_spare_cores_idle():
    assert corners(Grid((1, 2), (1, 1)), (2, 2), cores=3) == [[(0, 0)], [(0, 1)], [], [(1, 0)], [(1, 1)], []]
    with pytest.raises(InputError, match="3 × 2 = 6 cores, but 4 run"):
        corners(Grid((3, 2), (1, 1)), (2, 2))


def test_split_k_gives_the_longer_runs_to_the_first_slices():
    dealt = plan.split_k(shares(2, 1), k=70, step=10, factor=3, cores=6)
    assert [(task.depth.start, task.depth.stop) for (task,) in dealt.tasks] == [(0, 30)] * 2 + [(30, 50)] * 2 + [
        (50, 70)
    ] * 2
    assert [slots for _, slots in dealt.sums] == [[0, 2, 4], [1, 3, 5]]


def test_stream_k_deals_the_last_round_evenly_before_the_last_full_one():
    dealt = plan.stream_k(shares(8, 4), k=5, step=1, cores=20)
    assert len(dealt.sums) == 12
    for *parts, last in dealt.tasks:
        assert last.slot is None
        assert len(parts) <= 2
        assert sum(part.depth.stop - part.depth.start for part in parts) == 3


@pytest.mark.parametrize("seed", range(30))
def test_every_product_is_computed_once(seed):
    m, n, k, step, cores, factor, offset = np.random.default_rng(seed).integers(1, 12, 7).tolist()
    tiles = plan.shares_of(Swizzle(offset, seed % 2), [m], n, (2, 3), cores)
    for dealt in (plan.split_k(tiles, k, step, factor, cores), plan.stream_k(tiles, k, step, cores)):
        covered, tasks = np.zeros((m, n, k)), [task for tasks in dealt.tasks for task in tasks]
        for tile, depth, _ in tasks:
            covered[tile.rows, tile.columns, depth] += 1
        assert (covered == 1).all()
        summed = {slot: tile for tile, slots in dealt.sums for slot in slots}
        assert summed == {task.slot: task.tile for task in tasks if task.slot is not None}

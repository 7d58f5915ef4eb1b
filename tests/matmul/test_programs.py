"""The example programs, and kernels with parts of one's own."""

import numpy as np
import pytest

import npusim as npu
from npusim.files.reading import PROGRAMS
from tests.support.matmuls import run

FOLDER = PROGRAMS / "matmul"


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (300, 270, 600)])
def test_hand_placed_flags_hold_for_ragged_shapes(m, n, k):
    tensors = run({"m": m, "n": n, "k": k}, f"{FOLDER / 'hand_flags.py'}:matmul", cores=2).tensors
    np.testing.assert_allclose(tensors["c"], tensors["a"].astype(float) @ tensors["b"], 1e-3, 1e-3)


def test_own_parts_take_the_place_of_the_built_in_ones():
    params = {"m": 64, "n": 96, "k": 200, "l1_tile": [32, 32, 64], "out_dtype": "fp32"}
    result = run(params, f"{FOLDER / 'own_parts.py'}:matmul", cores=1)
    c = result.tensors["a"].astype(float) @ result.tensors["b"]
    np.testing.assert_allclose(result.tensors["c"], np.where(c > 0, c, c / 8), atol=1e-4)
    cube = next(iter(result.program.launches[0].streams.values()))
    assert [place.offset for place in cube.places if place.tensor.name == "b"][::4] == [0, 64, 64, 128, 128, 0]


def test_an_order_that_leaves_out_a_tile_is_found_out(tmp_path):
    source = (
        "from npusim.kernels.matmul import assemble\nmine = assemble(order=lambda *_: [[(slice(0, 16), slice(0, 16))]])"
    )
    (tmp_path / "mine.py").write_text(source)
    result = npu.run({"kernel": f"{tmp_path / 'mine.py'}:mine", "params": {"m": 32, "n": 16, "k": 16}})
    assert "uninitialised" in [found.kind for found in result.diagnostics]


def test_a_policy_that_loads_too_far_ahead_is_refused(tmp_path):
    source = """
from npusim.kernels.matmul import assemble

def greedy(block, tasks):
    for task in tasks:
        for step in block.steps(task):
            for load in step.loads:
                block.load(load)

mine = assemble(policy=greedy)
"""
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(npu.ProgramError, match="all 2 buffers"):
        npu.run({"kernel": f"{tmp_path / 'mine.py'}:mine", "params": {"m": 16, "n": 16, "k": 4096}})

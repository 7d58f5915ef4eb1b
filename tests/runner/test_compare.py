import numpy as np
import pytest

from npusim import Expect
from npusim.dtypes import TYPES
from npusim.errors import Site
from npusim.runner.compare import compare
from npusim.runner.tensors import CHUNK

NAN, INF = np.nan, np.inf


def verdict(got, expect, dtype="fp16"):
    return compare("y", np.asarray(got, TYPES[dtype].codes), TYPES[dtype], expect, Site("run.yaml", 1))


@pytest.mark.parametrize(
    ("got", "wanted", "passed", "error"),
    [
        (NAN, NAN, True, 0),
        (INF, INF, True, 0),
        (INF, 1e9, False, INF),
        (-0.0, 0.0, True, 0),
        (1, 1.5, True, 0.5),
        (1, 2.5, False, 1.5),
        (INF, -INF, False, INF),
        (NAN, 1, False, INF),
        (1, NAN, False, INF),
        (1, INF, False, INF),
    ],
)
def test_special_values(got, wanted, passed, error):
    check, mismatch = verdict([got], Expect([wanted], atol=0.25, rtol=0.25))
    assert (check.passed, check.max_abs_error, mismatch is None) == (passed, error, passed)


def test_array_tolerances_and_positions_hold_across_chunks():
    got = np.zeros((3, CHUNK - 1))
    got[1:, 5] = 1
    atol = np.array([[0], [1], [0.5]])
    _, mismatch = verdict(got, Expect(np.zeros(got.shape), atol))
    assert "in 1 of the" in mismatch.message
    assert "y[2, 5], which is 1.0 and should be 0.0 ± 0.5" in mismatch.message

"""Models accept what people type, and explain what they cannot accept."""

from typing import Literal

import numpy as np
import pytest

from npusim.errors import InputError, Site
from npusim.files.schema import Count, Model, Size, validate


class Inner(Model):
    depth: Count


class Sample(Model):
    size: Size = 0
    rate: float = 1
    pipes: tuple[Literal["mte2", "v"], ...] = ()
    counts: dict[Literal["l1", "ub"], Count] | None = None
    either: Count | Inner = 1
    inner: Inner | None = None


def build(**data):
    return validate(Sample, data, lambda *path: Site("f.yaml", len(path)))


@pytest.mark.parametrize("spelling", [524288, "524288", "512KB", "512 KiB", "512k", "0.5MB", "5.12e2 kb", "524288 B"])
def test_sizes_are_binary_however_spelt(spelling):
    assert build(size=spelling).size == 512 * 1024


@pytest.mark.parametrize("spelling", [1000, 1e3, "1e3", "1000", " 1000 ", np.int32(1000)])
def test_counts_take_any_spelling_of_a_whole_number(spelling):
    assert build(inner={"depth": spelling}).inner.depth == 1000


def test_names_take_any_letter_case():
    assert build(pipes=["MTE2", "V"], counts={"UB": 1}) == build(pipes=["mte2", "v"], counts={"ub": 1})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"inner": {"dept": 1}}, "f.yaml:2: unknown key 'inner.dept'. Did you mean 'depth'?"),
        ({"inner": {}}, "f.yaml:2: 'inner.depth' is missing"),
        ({"inner": {"depth": 0}}, "f.yaml:2: inner.depth must be more than 0, but is 0"),
        ({"inner": {"depth": 1.5}}, "f.yaml:2: inner.depth must be a whole number, but is 1.5"),
        ({"inner": 3}, "f.yaml:1: inner must be a mapping of keys to values, but is 3"),
        ({"size": "-1KB"}, "f.yaml:1: size must be at least 0, but is -1024"),
        ({"rate": True}, "f.yaml:1: rate must be a number, but is 'true'"),
        ({"rate": float("nan")}, "f.yaml:1: rate must be a finite number, but is nan"),
        ({"pipes": ["v", "mte"]}, "f.yaml:2: pipes.1 cannot be 'mte'. Did you mean 'mte2'?"),
        ({"counts": {"ubb": 1}}, "f.yaml:2: unknown key 'counts.ubb'. Did you mean 'ub'?"),
        ({"counts": {"ub": 1, "UB": 2}}, "f.yaml:1: counts: a name is given twice, in different letter case"),
        ({"either": "x"}, "f.yaml:1: either must be a whole number, but is 'x'"),
    ],
)
def test_one_mistake_gets_one_message(data, message):
    with pytest.raises(InputError) as raised:
        build(**data)
    assert str(raised.value) == f"error: {message}"


@pytest.mark.parametrize("spelling", ["1,024KB", "512 KB/s", "KB", "1.5"])
def test_an_unclear_size_is_refused(spelling):
    with pytest.raises(InputError, match="size"):
        build(size=spelling)

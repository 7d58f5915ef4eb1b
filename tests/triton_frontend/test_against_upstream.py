"""Random kernels, run by upstream's interpreter and then by npusim, from the very same function objects."""

import random
import runpy

import numpy as np
import pytest

from npusim import gpu
from npusim.triton import simulate
from tests.support.mirror import DEVICE, torch

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="Triton's interpreter is off where there is a GPU")

TYPES = ("int8", "uint8", "int16", "int32", "uint32", "int64", "float16", "float32")
ANY = (
    *(f"{{0}} {sign} {{1}}" for sign in "+-*"),
    *(f"({{0}} {sign} {{1}}).to(tl.int32)" for sign in ("<", ">=", "==")),
    "tl.where({0} > {1}, {0}, {2})",
    "tl.maximum({0}, {1})",
    "tl.minimum({0}, 3)",
    "{0} * 2 + 0.5",
    "7 - {0}",
    "tl.abs({0})",
    "{0} + tl.max({1}, 1)[:, None]",
    "{0} - tl.min({1}, 0)[None, :]",
    "{0} + tl.argmax({1}, 1)[:, None]",
    "{0}.to(tl.float32) / 4",
    "tl.trans(tl.reshape({0}, (8, 4)))",
    "tl.flip({0}, 1)",
    "tl.sort({0}.to(tl.int32), 1)",
    "tl.where((i < n) & (j % 3 == 1), {0}, {1})",
    "tl.cumsum({0}.to(tl.int32), 1) + tl.sum({1}.to(tl.int32))",
    *(f"{{0}}.to(tl.int32).to(tl.{name})" for name in TYPES if name != "float16"),
    *(f"{{0}}.to(tl.int32) {sign} ({{1}}.to(tl.int16) | 1)" for sign in ("//", "%", "^", "&")),
    *(f"{{0}}.to(tl.int32).to(tl.{name}) {sign} 3" for name in ("int8", "uint32") for sign in ("<<", ">>")),
)
ADDRESSES = ("i * 8 + j", "i + j * 5", "60 - i * 9 - j", "(i * 8 + j + n) % 32", "j + 0 * i", "i * 16 + j * 2")
MASKS = ("i + j >= 0", "(i < n) & (j < 6)", "(i + j) % 2 == 0", "j >= n")


def random_kernel(rng):
    """Each value is stored with its width, so that a difference in type shows even where the values agree."""
    lines = ["i, j = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]"]
    for name in "ab":
        lines.append(f"v{len(lines)} = tl.load({name} + ({rng.choice(ADDRESSES)}), {rng.choice(MASKS)}, 1)")
    while len(lines) < 8:
        lines.append(f"v{len(lines)} = " + rng.choice(ANY).format(*(f"v{rng.randrange(1, len(lines))}" for _ in "abc")))
    for at in range(1, 8):
        lines.append(f"tl.store(out + {at * 32} + i * 8 + j, v{at}, {rng.choice(MASKS)})")
        lines.append(f"tl.store(out + {at}, v{at}.dtype.primitive_bitwidth + v{at}.dtype.is_floating())")
    return "import triton.language as tl\ndef kernel(a, b, out, n):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore")
def test_a_random_kernel_gives_the_same_values_and_types(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "random_kernel.py"
    path.write_text(random_kernel(rng))
    kernel = interpreter.InterpretedFunction(runpy.run_path(str(path))["kernel"])
    draw = np.random.default_rng(seed).integers
    a, b = (torch.from_numpy((draw(-40, 40, 64) / 4).astype(np.float32)) for _ in "ab")
    a, b = (
        x.to(getattr(torch, name)) if "float" in name else x.int().to(getattr(torch, name))
        for x, name in zip((a, b), rng.choices(TYPES, k=2), strict=True)
    )
    theirs, ours = torch.zeros(8, 32), torch.zeros(8, 32)
    kernel[(1,)](a, b, theirs, 3)
    with simulate() as results:
        kernel[(1,)](a, b, ours, 3)
    assert results[0].diagnostics == []
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), path.read_text())


def on_both(function, *args, **named):
    """What one of the mirror's functions gives in the interpreter and on the simulated chip."""
    theirs = function(*args, **named)
    with simulate() as results:
        ours = function(*args, **named)
    assert results
    assert not any(result.failed for result in results)
    return ours, theirs


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("function", [gpu.quantize_global, gpu.quantize_global_transpose])
def test_the_mirrors_quantizers(function, bits):
    ours, theirs = on_both(function, torch.randn(20, 38, generator=torch.manual_seed(0)).bfloat16(), bits)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(*on_both(gpu.dequantize_global, *ours), rtol=0, atol=0)


def test_the_mirrors_transpose():
    x = torch.arange(2 * 20 * 37).reshape(2, 20, 37).half()
    assert torch.equal(on_both(gpu.transpose, x)[0], x.mT)


@pytest.mark.parametrize(("dtype", "k"), [("float16", 64), ("bfloat16", 37), ("int8", 37)])
def test_the_mirrors_matmul(dtype, k):
    a, b = (torch.randint(-3, 4, shape, generator=torch.manual_seed(0)) for shape in ((20, k), (k, 24)))
    ours, _ = on_both(gpu.matmul, a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype)))
    assert torch.equal(ours.long(), a @ b)

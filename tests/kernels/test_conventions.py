"""The library is written as a user's kernel would be, and each of its parameters is explained."""

import ast
import re

import pytest

from npusim.kernels import KERNELS, builtin
from tests.support.examples import ROOT

SOURCES = sorted((ROOT / "npusim" / "kernels").rglob("*.py"))
HOST_HELPERS = {
    "npusim": {"Kernel"},
    "npusim.isa": {"formats", "mx"},
    "npusim.isa.instruction": {"lacking"},
    "npusim.lang.operands": {"Operand", "Outline", "Random"},
}
ARITHMETIC = re.compile(r"npusim\.(kernels|errors|hardware|files\.schema|isa\.(dtypes|formats|layouts))\b")
PRIVATE = re.compile(r"(core\._\w+|\.(tensor|form|gm_offset))$")
PAGES = "kernels.md", "matmul.md", "quantized-matmul.md", "fused-kernels.md"


def back_doors(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("npusim") and not ARITHMETIC.match(node.module):
            yield from {each.name for each in node.names} - HOST_HELPERS.get(node.module, set())
        if isinstance(node, ast.Attribute) and PRIVATE.search(ast.unparse(node)):
            yield node.attr


def test_kernels_reach_the_simulator_only_through_the_public_language():
    assert set(back_doors("from npusim.timing import simulate\ncore._emit(x.form)")) == {"simulate", "_emit", "form"}
    assert [(path.name, name) for path in SOURCES for name in back_doors(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("name", KERNELS)
def test_every_parameter_is_described_and_in_the_manual(name):
    manual = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in PAGES)
    for parameter, field in builtin(name).model.model_fields.items():
        assert field.description and re.search(f"`{parameter}[`:]", manual), parameter

"""The library is written as a user's kernel would be, and each of its parameters is explained."""

import ast
import re

import pytest

import npusim
from npusim.kernels import KERNELS, builtin
from tests.support.examples import ROOT

LIBRARY = ROOT / "npusim" / "kernels"
SOURCES = sorted(set(LIBRARY.rglob("*.py")) - {LIBRARY / "__init__.py"})  # that is the index, and no kernel
PRIVATE = re.compile(r"(core\._\w+|\.(tensor|form|gm_offset))$")
PAGES = "kernels.md", "matmul.md"


def back_doors(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and re.match(r"npusim(?!\.kernels)", node.module):
            yield from {each.name for each in node.names} - set(npusim.__all__ if node.module == "npusim" else ())
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name.startswith("npusim."))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "npu" and node.attr not in npusim.__all__:
            yield node.attr
        if isinstance(node, ast.Attribute) and PRIVATE.search(ast.unparse(node)):
            yield node.attr


def test_kernels_reach_the_simulator_only_through_the_public_language():
    source = "from npusim.timing import simulate\nimport npusim.isa\ncore._emit(x.form, npu.lang, npu.spans)"
    assert set(back_doors(source)) == {"simulate", "npusim.isa", "_emit", "form", "lang"}
    assert [(path.name, name) for path in SOURCES for name in back_doors(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_is_in_the_manual_and_describes_its_parameters(name):
    assert any(f"`{name}`" in (ROOT / "docs" / page).read_text(encoding="utf-8") for page in PAGES)
    assert [key for key, field in builtin(name).model.model_fields.items() if not field.description] == []

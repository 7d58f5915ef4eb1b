"""What users see: arguments, the run file to fill in, refusals and the lowering."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim.cli import main
from npusim.errors import InputError, NpusimError
from npusim.files.reading import PROGRAMS
from npusim.frontends.pto import job  # noqa: F401  (it fills the table)
from npusim.frontends.pto.arithmetic import OPS
from npusim.frontends.pto.table import RULES
from tests.pto import test_vector_ops
from tests.support.pto import function, run_text

EXAMPLES = PROGRAMS / "pto"
SOFTMAX, MATMUL, MIXED = ((EXAMPLES / f"{name}.pto").read_text() for name in ("softmax", "matmul", "dense_relu"))
TENSORS = [{"name": name} for name in "abc"]


def test_every_op_has_a_fixture():
    sources = [path.read_text() for path in Path(__file__).parent.glob("test_*.py")]
    words = set(re.findall(r"[\w.]+", " ".join([*sources, SOFTMAX, MATMUL, MIXED, *test_vector_ops.CASES])))
    words |= {"func.return", "pto.aic_initialize_pipe", "pto.aiv_initialize_pipe"}
    assert [name for name in RULES if not {name, name.removeprefix("pto.")} & (words | set(OPS))] == []


def test_a_file_with_static_shapes_runs_alone(tmp_path, capsys):
    path = tmp_path / "软 max.PTO"
    path.write_bytes(b"\xef\xbb\xbf" + SOFTMAX.replace("\n", "\r\n").encode())
    assert main(["run", str(path)]) == 0
    assert capsys.readouterr().out.startswith("softmax on ascend910b2, 48 vector cores")
    assert npusim.run(path).cycles == npusim.run(EXAMPLES / "softmax.pto").cycles


def test_otherwise_it_prints_a_run_file_that_works_once_filled_in(tmp_path, capsys):
    assert main(["run", str(EXAMPLES / "matmul.pto")]) == 2
    reason, run_file = capsys.readouterr().err.split("\n\n", 1)
    assert "matmul.pto:13: matmul needs values for its scalar arguments" in reason
    (tmp_path / "run.yaml").write_text(run_file.replace("VALUE", "'128'"))
    assert npusim.run(tmp_path / "run.yaml").tensors["b"].shape == (128, 64)


def test_files_expected_values_and_rounding(tmp_path):
    a, b = (np.random.default_rng(0).integers(-3, 3, (64, 64)) + 1e-5 for _ in range(2))
    np.save(tmp_path / "a.npy", a)
    args = [{"name": "a", "file": tmp_path / "a.npy"}, *TENSORS[1:], 64]
    result = run_text(tmp_path, MATMUL, args=args, inputs={"b": b}, expect={"c": {"file": a @ b, "atol": 0.01}})
    assert result.check.passed
    assert "input 'a' was rounded to nearest even, from float64 to fp16" in result.notes


def test_everything_unknown_is_listed_at_once(tmp_path):
    body = """pto.tfrobnicate ins(%a) outs(%a)
        pto.tadd ins(%a, %a) outs(%a) {fast = true}
        pto.tcvt ins(%a {rmode = #pto<round_mode NEAREST>}) outs(%a)
        %t = pto.alloc_tile : !pto.tile_buf<vec, 8x8xf32, swizzle=2>
        pto.tload ins(%a) outs(%a) left_padding_num = %c1
        pto.tfrobnicate ins(%a) outs(%a)
        pto.tmatmull ins(%a, %a) outs(%a)"""
    with pytest.raises(InputError) as refusal:
        run_text(tmp_path, function("", body))
    assert [str(each).split(". Choose")[0] for each in refusal.value.diagnostics] == [
        "error: k.pto:3: unknown or unsupported op 'pto.tfrobnicate' (also on line 8)",
        "error: k.pto:4: unknown or unsupported attribute 'fast' of pto.tadd",
        "error: k.pto:5: unknown or unsupported rmode 'NEAREST' of pto.tcvt",
        "error: k.pto:6: unknown tile attribute 'swizzle'",
        "error: k.pto:7: unknown or unsupported keyword 'left_padding_num' in pto.tload",
        "error: k.pto:9: unknown or unsupported op 'pto.tmatmull'. Did you mean 'pto.tmatmul'?",
    ]


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        ("", None, "k.pto: the file has no function to launch"),
        (function("", "") * 2, None, "k.pto:6: @k is already defined at k.pto:1"),
        (function("", "") + function("", "").replace("@k", "@j"), None, "2 kernels: k, j. Name one in a run file"),
        (function("", "call @k()", "attributes {pto.entry}"), None, "@k calls itself"),
        (function("", "call @j()"), None, "k.pto:3: @j has no body in this file"),
        (SOFTMAX.replace("(%shares : !rows) outs(%into", "(%share : !rows) outs(%into"), None, "37: %share is not def"),
        (
            SOFTMAX.replace("pto.texp ins(%shares", "pto.texp ins(%c1"),
            None,
            "34: pto.texp needs a tile where it has %c1",
        ),
        (SOFTMAX.replace("pto.texp", "pto.tadd"), None, "34: pto.tadd takes 3 to 4 operands in all, not 2"),
        (SOFTMAX.replace("pto.texp", "pto.trecip"), None, "34: the result .* pto.trecip does not allow"),
        (SOFTMAX, [{"name": "x", "shape": [63, 200]}, {"name": "y"}], r"k.pto:31: bytes .* out of bounds for 'x'"),
        (MATMUL, TENSORS, "takes 4 arguments, but 'args' has 3"),
        (MATMUL, [*TENSORS, 1.5], "%k is a scalar of type index, which cannot be 1.5"),
        (MATMUL, [*TENSORS, "VALUE"], "%k is a scalar of type index, which cannot be 'VALUE'"),
        (MATMUL, [7, *TENSORS[1:], 64], r"%a is a tensor, such as \{name: a, file: a.npy\}, not 7"),
        (MATMUL, [{"name": "a", "dtype": "fp32"}, *TENSORS[1:], 64], "'a' is given as fp32, but %a points to fp16"),
    ],
    ids=lambda value: "" if not isinstance(value, str) or "\n" in value else value[:40],
)
def test_refusals(tmp_path, text, args, message):
    with pytest.raises(NpusimError, match=message):
        run_text(tmp_path, text, args=args)


def test_a_run_file_can_name_one_of_several_kernels(tmp_path):
    (tmp_path / "two.pto").write_text(SOFTMAX + function("", ""))
    assert set(npusim.run({"kernel": f"{tmp_path}/two.pto:softmax", "cores": 2}).tensors) == {"x", "y"}


def test_the_lowering_counts_instructions_by_line(capsys):
    assert main(["run", str(EXAMPLES / "softmax.yaml"), "--lowering", "--json"]) == 0
    reply = json.loads(capsys.readouterr().out)
    lines = {line["op"]: line for line in reply["lowering"]}
    # Eight tiles of 8 × 200 fp32. A repeat covers 64 columns, so each tile takes four strips.
    assert (lines["pto.texp"]["where"], lines["pto.texp"]["runs"]) == ("softmax.pto:34", 8)
    assert lines["pto.texp"]["instructions"] == {"exp": 32}
    assert lines["pto.trowexpanddiv"]["instructions"] == {"barrier": 16, "broadcast": 8, "div": 32}
    assert (
        sum(sum(line["instructions"].values()) + line["automatic"] for line in lines.values()) == reply["instructions"]
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([SOFTMAX, MIXED]), st.randoms(use_true_random=True))
def test_a_kernel_with_a_word_changed_runs_or_is_refused_with_a_place(tmp_path_factory, text, rng):
    words = re.findall(r"[%!@#]?[\w.]+|\s+|.", re.sub(r"//.*", "", text))
    solid = [at for at, word in enumerate(words) if len(word.strip()) > 1]
    at = rng.choice(solid)
    alike = [words[other] for other in solid if words[other][0] == words[at][0]]
    words[at] = rng.choice([*rng.choices(alike, k=4), "", "0", "-1"])
    path = tmp_path_factory.mktemp("k") / "k.pto"
    path.write_text("".join(words))
    try:
        assert npusim.run({"kernel": path, "cores": 1}, timing_only=True).cycles >= 0
    except NpusimError as refusal:
        assert all(each.where for each in refusal.diagnostics)

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.errors import InputError
from npusim.frontends.pto.syntax import MAX_DEPTH, parse, walk
from npusim.frontends.pto.types import parse_type

TEXT = """\
// A comment with a { and a "
!row = !pto.tile_buf<vec, 1x64xf32>
module attributes {"pto.device-spec" = "any", pto.target_arch = "a2a3"} {
  func.func @scale(%x: !pto.ptr<f32>, %n: index) attributes {pto.entry} {
    %c0 = arith.constant 0 : index
    %low = arith.constant -1.5e+00 : f32 loc("model.py":3:4)
    %view = pto.make_tensor_view %x, shape = [%n, %n] strides = [%n, %c0] {layout = #pto.layout<nd>}
        : !pto.tensor_view<?x?xf32>
    %sum:2 = scf.for %i = %c0 to %n step %n iter_args(%a = %c0, %b = %c0) -> (index, index) {
      %t = pto.alloc_tile addr = %c0 : !row
      pto.tcvt ins(%t {rmode = #pto<round_mode RINT>} : !row) outs(%t : !row)
      pto.set_flag[<PIPE_V>, <PIPE_MTE3>, <EVENT_ID0>]
      scf.yield %a, %b : index, index
    }
    %less = arith.cmpi slt, %sum#0, %sum#1 : index
    return
  }
}
"""
PROPERTY = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def outline(text):
    return [
        (op.name, op.results, op.operands, op.clauses, op.attributes, op.words) for op in walk(parse(text, "k.pto"))
    ]


def test_the_parts_of_each_statement_are_sorted_by_kind():
    ops = {op.name: op for op in walk(parse(TEXT, "k.pto"))}
    assert ops["arith.constant"].operands == [-1.5]
    assert ops["pto.make_tensor_view"].clauses == {"shape": ["%n", "%n"], "strides": ["%n", "%c0"]}
    assert ops["scf.for"].results == ["%sum", "%sum#1"]
    assert ops["scf.for"].clauses == {"to": ["%n"], "step": ["%n"], "iter_args": ["%a", "%c0", "%b", "%c0"]}
    assert ops["pto.tcvt"].attributes == {"rmode": "RINT"}
    assert ops["pto.tcvt"].types == ["!pto.tile_buf<vec, 1x64xf32>"] * 2
    assert ops["pto.set_flag"].words == ["PIPE_V", "PIPE_MTE3", "EVENT_ID0"]
    assert (ops["arith.cmpi"].words, ops["arith.cmpi"].operands) == (["slt"], ["%sum", "%sum#1"])


def test_each_statement_has_the_line_on_which_it_starts():
    assert [op.site.line for op in walk(parse(TEXT, "k.pto"))] == [3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 15, 16]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("%n] strides", "%n], strides"),
        ("\n", "\r\n"),
        ("%t {rmode = #pto<round_mode RINT>} : !row) outs(%t : !row)", "%t : !row) outs(%t : !row) {rmode = <RINT>}"),
    ],
)
def test_other_spellings_give_the_same_statements(old, new):
    assert outline(TEXT.replace(old, new)) == outline(TEXT)


def test_the_long_and_short_tile_types_agree():
    long = (
        "loc=ub, dtype=f16, rows=16, cols=32, v_row=?, v_col=8, blayout=col_major, slayout=row_major, pad=3, compact=1"
    )
    short = "vec, 16x32xf16, valid=?x8, blayout=col_major, slayout=row_major, pad=3, compact=1"
    tile = parse_type(f"!pto.tile_buf<{long}>")
    assert tile == parse_type(f"!pto.tile_buf<{short}>")
    assert (tile.space, tile.shape, tile.valid, tile.layout, tile.pad) == ("ub", (16, 32), (None, 8), "nz", "min")


@PROPERTY
@given(st.randoms(use_true_random=True))
def test_white_space_and_comments_change_nothing(rng):
    words = TEXT.partition("\n")[2].replace("vec, 1x", "vec,1x").replace("round_mode RINT", "RINT").split()
    assert outline("".join(word + rng.choice([" ", "\n", "\t ", "\r\n"]) for word in words)) == outline(TEXT)
    assert outline(TEXT.replace("\n", " // pto.tadd }\n", rng.randrange(20))) == outline(TEXT)


def test_a_file_cut_anywhere_says_that_it_ends_too_soon():
    for end in range(TEXT.index("func.func"), TEXT.rindex("}")):
        with pytest.raises(InputError, match=r"k\.pto:\d+: the file ends too soon: the '.' on line \d+ is never"):
            parse(TEXT[:end], "k.pto")


@pytest.mark.parametrize("opener", ["(", "[", "scf.if %c {\n", "{a = "])
def test_deep_nesting_is_refused(opener):
    with pytest.raises(InputError, match=f"brackets nest more than {MAX_DEPTH} deep"):
        parse("module { scf.if " + opener * 100_000, "k.pto")


def test_a_stray_character_is_named_with_its_line():
    with pytest.raises(InputError, match=r"k\.pto:16: unexpected ';' at column 11"):
        parse(TEXT.replace("return", "return;"), "k.pto")


@PROPERTY
@given(st.integers(0, len(TEXT)), st.integers(0, 12), st.text('{}()[]<>%#!@^"=:,.-x0 \n中', max_size=6))
def test_a_damaged_file_parses_or_gets_an_error_with_a_line(start, length, filler):
    text = TEXT[:start] + filler + TEXT[start + length :]
    try:
        lines = [op.site.line for op in walk(parse(text, "k.pto"))]
    except InputError as refusal:
        lines = [int(refusal.diagnostics[0].where[0].removeprefix("k.pto:"))]
    assert lines
    assert all(1 <= line <= text.count("\n") + 1 for line in lines)

import math

import pytest

from npusim.errors import ProgramError
from npusim.frontends.pto.arithmetic import OPS, evaluate
from npusim.frontends.pto.syntax import parse

CASES = {
    "arith.constant true": 1,
    "arith.constant 0xFF800000 : f32": -math.inf,
    "arith.constant 0x3FC0 : bf16": 1.5,
    "arith.constant 0x10 : i32": 16,
    "arith.constant 2049.0 : f16": 2048.0,
    "arith.addi 2147483647, 1 : i32": -(2**31),
    "arith.subi 3, 5 : index": -2,
    "arith.muli 16, 17 : i8": 16,
    "arith.divsi -7, 2 : i32": -3,
    "arith.remsi -7, 2 : i32": -1,
    "arith.floordivsi -7, 2 : i32": -4,
    "arith.ceildivsi 7, 2 : i32": 4,
    "arith.maxsi -1, 2 : i32": 2,
    "arith.minsi -1, 2 : i32": -1,
    "arith.andi 12, 10 : i32": 8,
    "arith.ori 12, 10 : i32": 14,
    "arith.xori 1, 1 : i1": 0,
    "arith.shli 3, 4 : i32": 48,
    "arith.shrsi -8, 1 : i8": -4,
    "arith.shrui -8, 1 : i8": 124,
    "arith.divui -2, 4 : i8": 63,
    "arith.remui -2, 4 : i8": 2,
    "arith.ceildivui -2, 4 : i8": 64,
    "arith.maxui -1, 2 : i8": -1,
    "arith.minui -1, 2 : i8": 2,
    "arith.addf 16777216.0, 1.0 : f32": 16777216.0,
    "arith.subf 1.0, 0.25 : f32": 0.75,
    "arith.mulf 256.0, 256.0 : f16": math.inf,
    "arith.divf -1.0, 0.0 : f32": -math.inf,
    "arith.maximumf 1.0, 2.0 : f32": 2.0,
    "arith.minimumf 1.0, 2.0 : f32": 1.0,
    "arith.negf 1.5 : f32": -1.5,
    "arith.index_cast -1 : i32 to index": -1,
    "arith.index_castui -1 : i8 to index": 255,
    "arith.extsi 1 : i1 to i32": -1,
    "arith.extui -1 : i8 to i32": 255,
    "arith.trunci 384 : i32 to i8": -128,
    "arith.sitofp -3 : i32 to f32": -3.0,
    "arith.uitofp -1 : i8 to f32": 255.0,
    "arith.fptosi -2.75 : f32 to i32": -2,
    "arith.fptoui 2.75 : f32 to i32": 2,
    "arith.extf 0.5 : f16 to f32": 0.5,
    "arith.truncf 257.0 : f32 to bf16": 256.0,
    "builtin.unrealized_conversion_cast -1 : i32 to ui32": 2**32 - 1,
    "arith.cmpi slt, -1, 0 : i32": 1,
    "arith.cmpi ult, -1, 0 : i32": 0,
    "arith.cmpf oge, 2.0, 2.0 : f32": 1,
}


def value_of(text):
    (op,) = parse(f"%r = {text}", "k.pto")
    return evaluate(op, op.operands)


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_hand_worked_values(text, expected):
    value = value_of(text)
    assert (value, type(value)) == (expected, type(expected))


def test_every_op_has_a_case():
    assert {text.split()[0] for text in CASES} == set(OPS)


def test_division_by_zero_is_the_programs_fault():
    with pytest.raises(ProgramError, match=r"k\.pto:1: arith\.remsi divides 4 by zero"):
        value_of("arith.remsi 4, 0 : index")

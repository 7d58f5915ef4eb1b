"""Whole kernels: views, control flow, placement, blocks and synchronisation."""

import numpy as np
import pytest

import npusim
from npusim.errors import InputError, ProgramError
from npusim.files.reading import PROGRAMS
from tests.support.pto import BY_COLUMNS, NZ, ZN, ZZ, function, run_text, run_tiles, tile_type, window

X = np.arange(128, dtype=np.float32).reshape(8, 16)
TILE = tile_type("vec", X.shape, "f32")
XY = "%x_ptr: !pto.ptr<f32>, %y_ptr: !pto.ptr<f32>"
VIEWS = f"{window('x', X.shape)} {window('y', X.shape)}"


def result_of(folder, body, parameters=XY, **keys):
    result = run_text(folder, function(parameters, body), **{"inputs": {"x_ptr": X}} | keys)
    assert not result.diagnostics, "\n".join(map(str, result.diagnostics))
    return result


def example(name, **overrides):
    result = npusim.run(PROGRAMS / "pto" / f"{name}.yaml", overrides=overrides)
    assert not result.diagnostics
    return result, {key: np.float64(values) for key, values in result.tensors.items()}


@pytest.mark.parametrize(("hardware", "blocks"), [("ascend910b2", 4), ("ascend910b2", 100), ("textbook", 3)])
def test_the_vector_example(hardware, blocks):
    result, tensors = example("softmax", hardware=hardware, cores=blocks)
    powers = np.exp(tensors["x"])
    np.testing.assert_allclose(tensors["y"], powers / powers.sum(axis=1, keepdims=True), rtol=1e-5)
    assert "softmax.pto has no flags, so they were placed automatically" in result.summary()


def test_the_matmul_example():
    result, tensors = example("matmul")
    np.testing.assert_allclose(tensors["c"], tensors["a"] @ tensors["b"], atol=1e-4)
    assert tensors["a"].shape == (64, 256)
    assert not result.notes


@pytest.mark.parametrize("blocks", [1, 5, 30])
def test_the_mixed_example(blocks):
    _, tensors = example("dense_relu", cores=blocks)
    np.testing.assert_allclose(tensors["y"], np.maximum(tensors["x"] @ tensors["w"] + tensors["bias"], 0), atol=1e-4)


def test_a_files_own_flags_are_checked(tmp_path):
    lines = (PROGRAMS / "pto" / "matmul.pto").read_text().splitlines()
    text = "\n".join("" if "<PIPE_M>, <PIPE_FIX>" in line else line for line in lines)
    args = [{"name": name} for name in "abc"] + [64]
    race, *_ = run_text(tmp_path, text, args=args).diagnostics
    wanted = [f"k.pto:{n}" for n, line in enumerate(lines, 1) if "tmatmul ins" in line or "tstore" in line]
    assert (race.kind, race.severity, sorted(race.where)) == ("race", "error", wanted)
    assert not run_text(tmp_path, text, args=args, sync="auto").diagnostics


def test_events_name_pipes_by_their_ops(tmp_path):
    body = f"""{VIEWS} %t = pto.alloc_tile : {TILE}
        pto.tload ins(%x_gm) outs(%t)
        pto.record_event[#pto.sync_op_type<TLOAD>, #pto.sync_op_type<TVEC>, #pto.event<EVENT_ID1>]
        pto.wait_event[#pto.sync_op_type<TLOAD>, #pto.sync_op_type<TVEC>, <EVENT_ID1>]
        pto.tneg ins(%t) outs(%t)
        pto.barrier_sync[#pto.sync_op_type<TVEC>]
        pto.tadd ins(%t, %t) outs(%t)
        pto.set_flag[<PIPE_V>, <PIPE_MTE3>, <EVENT_ID0>] pto.wait_flag[<PIPE_V>, <PIPE_MTE3>, <EVENT_ID0>]
        pto.tstore ins(%t) outs(%y_gm)"""
    result = result_of(tmp_path, body)
    np.testing.assert_array_equal(result.tensors["y_ptr"], -2 * X)
    assert result.instructions == 9
    with pytest.raises(ProgramError, match=r"k\.pto:6"):
        result_of(tmp_path, body.replace("#pto.event<EVENT_ID1>", "<EVENT_ID2>"))


@pytest.mark.parametrize("spelling", ["subview", "subset"])
def test_a_subview_shares_its_tiles_bytes(tmp_path, spelling):
    body = f"""%part = pto.{spelling} %a[%c2, %c8] sizes [4, 8] valid [%c3, %c5] : {TILE}
        %rows, %columns = pto.get_validshape %part
        %area = arith.muli %rows, %columns : index
        %value = arith.sitofp %area : index to f32
        pto.texpands ins(%value) outs(%part)"""
    expected = X.copy()
    expected[2:5, 8:13] = 15
    run_tiles(tmp_path, body, {"a": X}, {"a": expected})


def test_reshape_and_bitcast_keep_the_bytes(tmp_path):
    body = f"""%column = pto.treshape %a : {tile_type("vec", (128, 1), "f32", BY_COLUMNS)}
        %bits = pto.bitcast %a : {tile_type("vec", X.shape, "i32")}
        pto.tmov ins(%column) outs(%d) pto.tmov ins(%bits) outs(%e)"""
    run_tiles(tmp_path, body, {"a": X}, {"d": X.reshape(128, 1), "e": X.view(np.int32)})


def test_old_spellings_and_views_of_many_axes(tmp_path):
    old = "!pto.tile_buf<loc=ub, dtype=f32, rows=4, cols=8, v_row=4, v_col=8, blayout=row_major, slayout=none_box>"
    body = f"""%late = pto.addptr %x_ptr, %c4
        %x = pto.make_tensor_view %late, shape = [%c1, %c2, %c4, %c8] strides = [%c128, %c64, %c16, %c1]
        %two = pto.get_tensor_view_dim %x, %c1
        %part = pto.subview %x, offsets = [%c0, %c0, %c1, %c0], sizes = [1, %two, 2, 8]
        {window("y", (4, 8))} %t = pto.alloc_tile : {old}
        pto.tload ins(%part) outs(%t) pto.tstore ins(%t) outs(%y_gm)"""
    np.testing.assert_array_equal(result_of(tmp_path, body).tensors["y_ptr"], X[[1, 2, 5, 6], 4:12])


def test_views_as_arguments_and_atomic_stores(tmp_path):
    view = "!pto.partition_tensor_view<1x8x16xf32>"
    body = f"""%t = pto.alloc_tile : {TILE} pto.tload ins(%x_ptr) outs(%t)
        pto.tstore ins(%t) outs(%y) {{atomicType = #pto<atomic_type atomic_add>}}"""
    result = result_of(tmp_path, body, f"%x_ptr: {view}, %y: {view}", cores=3)
    np.testing.assert_array_equal(result.tensors["y"][0], 3 * X)


def test_control_flow_carries_scalars_and_tiles(tmp_path):
    body = f"""
        %sum = scf.for %n = %c1 to %c8 step %c2 iter_args(%so_far = %c0) -> (index) {{
          %next = arith.addi %so_far, %n : index
          scf.yield %next : index
        }}
        %halved = scf.while (%now = %sum) : (index) -> index {{
          %large = arith.cmpi sgt, %now, %c3 : index
          scf.condition(%large) %now : index
        }} do {{
        ^bb0(%value: index):
          pto.tadds ins(%a, %f1) outs(%a)
          %half = arith.divsi %value, %c2 : index
          scf.yield %half : index
        }}
        %is_two = arith.cmpi eq, %halved, %c2 : index
        %chosen = scf.if %is_two -> ({TILE}) {{ scf.yield %a }} else {{ scf.yield %b }}
        %same = scf.execute_region -> {TILE} {{ %either = arith.select %is_two, %chosen, %b scf.yield %either }}
        %kept = pto.fusion_region {{ pto.yield(%same) }}
        pto.tmov ins(%kept) outs(%d)"""
    run_tiles(tmp_path, body, {"a": X, "b": -X}, {"d": X + 3})  # the sum is 16, which is halved three times


def test_scalars_from_gm_steer_a_kernel(tmp_path):
    body = f"""{VIEWS}
        %count = pto.load_scalar %n[%c1] : !pto.ptr<i32> -> i32
        %t = pto.alloc_tile valid_row = %count valid_col = %c16 : {TILE}
        %rows = pto.partition_view %y_all, offsets = [%c0, %c0], sizes = [%count, %c16]
        pto.tload ins(%x_gm) outs(%t) pto.tstore ins(%t) outs(%rows)
        %first = pto.load_scalar %y_ptr[%c5] : !pto.ptr<f32> -> f32
        pto.store_scalar %first, %y_ptr[%c127] : !pto.ptr<f32>, f32"""
    args = [{"name": "x_ptr"}, {"name": "y", "init": "zeros"}, {"name": "n", "file": [0, 3]}]
    expected = np.where(X < 48, X, 0)
    expected[-1, -1] = 5
    np.testing.assert_array_equal(
        result_of(tmp_path, body, XY + ", %n: !pto.ptr<i32>", args=args).tensors["y"], expected
    )


def test_a_loop_follows_a_bound_that_the_kernel_stored(tmp_path):
    body = """%m = pto.load_scalar %n[%c0] : !pto.ptr<i32> -> i32
        %twice = arith.addi %m, %m : i32
        pto.store_scalar %twice, %n[%c0] : !pto.ptr<i32>, i32
        %stored = pto.load_scalar %n[%c0] : !pto.ptr<i32> -> i32
        %bound = arith.index_cast %stored : i32 to index
        scf.for %i = %c1 to %bound step %c1 { pto.store_scalar %i1, %n[%i] : !pto.ptr<i32>, i32 }
        scf.while () {
            %left = pto.load_scalar %n[%c0] : !pto.ptr<i32> -> i32
            %more = arith.cmpi ugt, %left, %i1 : i32
            scf.condition(%more) %left
        } do { ^bb0(%was: i32):
            %less = arith.subi %was, %i1 : i32
            pto.store_scalar %less, %n[%c0] : !pto.ptr<i32>, i32
            scf.yield
        }"""
    (tmp_path / "k.pto").write_text(function("%n: !pto.ptr<i32>", body))
    run = {"kernel": tmp_path / "k.pto", "args": [{"name": "n", "file": [3] + [0] * 7}]}
    result = npusim.run(run)
    assert (result.tensors["n"].tolist(), result.diagnostics) == ([1] * 6 + [0] * 2, [])
    assert npusim.run(run, timing_only=True).cycles == result.cycles


def test_endless_loops_are_stopped(tmp_path, monkeypatch):
    with pytest.raises(ProgramError, match=r"k\.pto:3: this loop never ends"):
        run_text(tmp_path, function("", "scf.while () { scf.condition(%c1) } do { scf.yield }"))
    monkeypatch.setattr("npusim.frontends.pto.interpreter.MAX_IDLE_STATEMENTS", 100)
    with pytest.raises(InputError, match="without an instruction"):
        run_text(tmp_path, function("", "scf.for %n = %c0 to %c99999999999 step %c1 {}"))


def test_a_multi_buffer_lets_loads_overlap_stores(tmp_path):
    def cycles(slots):
        body = f"""{VIEWS} %ring = pto.alloc_multi_tile : !pto.multi_tile_buf<vec, 1x16xf32, count={slots}>
            scf.for %row = %c0 to %c8 step %c1 {{
              %turn = arith.remui %row, %c{slots} : index
              %t = pto.multi_tile_get %ring[%turn]
              %from = pto.partition_view %x_all, offsets = [%row, %c0], sizes = [%c1, %c16]
              %into = pto.partition_view %y_all, offsets = [%row, %c0], sizes = [%c1, %c16]
              pto.tload ins(%from) outs(%t) pto.tstore ins(%t) outs(%into)
            }}"""
        result = result_of(tmp_path, body, hardware="textbook")
        np.testing.assert_array_equal(result.tensors["y_ptr"], X)
        return result.cycles

    assert (cycles(1), cycles(2)) == (16, 9)  # each row is one cycle to load and one to store


def chain_of_tiles(count, keep_first):
    """Each of these tiles fills 48 KB of UB's 192."""
    big = tile_type("vec", (8, 1536), "f32", "valid=8x16")
    lines = [VIEWS, *(f"%t{n} = pto.alloc_tile : {big}" for n in range(count)), "pto.tload ins(%x_gm) outs(%t0)"]
    lines += ["scf.for %twice = %c0 to %c2 step %c1 {"]
    lines += [f"pto.tadds ins(%t{n - 1}, %f1) outs(%t{n})" for n in range(1, count)]
    lines += [f"pto.tadd ins(%t{count - 1}, %t{n}) outs(%t{count - 1})" for n in range(keep_first)]
    return "\n".join([*lines, f"pto.tstore ins(%t{count - 1}) outs(%y_gm) }}"])


def test_tiles_take_the_place_of_dead_ones(tmp_path):
    body = chain_of_tiles(7, 0).replace("scf.for %twice = %c0 to %c2 step %c1 {", "scf.if %c1 {")
    result = result_of(tmp_path, body)
    np.testing.assert_array_equal(result.tensors["y_ptr"], X + 6)
    assert result.buffers["ub"].used == 2 * 48 * 1024


def test_tiles_that_a_loop_may_carry_stay_apart(tmp_path):
    np.testing.assert_array_equal(result_of(tmp_path, chain_of_tiles(4, 1)).tensors["y_ptr"], 2 * X + 3)
    with pytest.raises(ProgramError, match="UB overflows"):
        result_of(tmp_path, chain_of_tiles(5, 4))


IDENTITIES = "%__pypto_spmd_block_idx: i32, %__pypto_spmd_block_num: i32, %__pypto_spmd_subblock_idx: i32"


def test_pypto_arguments_tell_each_core_who_it_is(tmp_path):
    body = """%lanes = pto.get_subblock_num
        %first = arith.muli %__pypto_spmd_block_idx, %lanes : index
        %mine = arith.addi %first, %__pypto_spmd_subblock_idx : index
        %at = arith.muli %mine, %c16 : index
        pto.store_scalar %__pypto_spmd_block_num, %y[%at]"""
    args = [{"name": "y", "shape": [6, 16], "init": "zeros"}]
    text = function(f"%y: !pto.ptr<i32>, {IDENTITIES}", body)
    assert run_text(tmp_path, text, args=args, cores=3).tensors["y"][:, 0].tolist() == [3] * 6
    assert run_text(tmp_path, text, args=[*args, 1, 9], cores=1).tensors["y"][:, 0].tolist() == [0, 0, 9, 9, 0, 0]
    assert run_text(tmp_path, text, args=[*args, 0, 3, 0]).tensors["y"][:, 0].tolist() == [3] * 6


SQUARE = np.arange(256, dtype=np.float32).reshape(16, 16) % 7
SQUARES = f"{window('x', (16, 16))} {window('y', (16, 16))} {window('z', (16, 16))}"
XYZ = XY + ", %z_ptr: !pto.ptr<f32>"
CUBE_TILES = f"""%l1 = pto.alloc_tile : {tile_type("mat", (16, 16), "f32", NZ)}
    %left = pto.alloc_tile : {tile_type("left", (16, 16), "f32", ZZ)}
    %right = pto.alloc_tile : {tile_type("right", (16, 16), "f32", ZN)}
    %sum = pto.alloc_tile : {tile_type("acc", (16, 16), "f32", NZ)}"""
SQUARE_IT = "pto.tmov ins(%l1) outs(%left) pto.tmov ins(%l1) outs(%right) pto.tmatmul ins(%left, %right) outs(%sum)"
CUBE_PART = f"{CUBE_TILES} pto.tload ins(%x_gm) outs(%l1) {SQUARE_IT} pto.tstore ins(%sum) outs(%z_gm)"
VECTOR_PART = f"""%t = pto.alloc_tile : {tile_type("vec", (16, 16), "f32")}
    pto.tload ins(%z_gm) outs(%t) pto.tneg ins(%t) outs(%t) pto.tstore ins(%t) outs(%y_gm)"""


def test_sections_run_on_their_own_cores(tmp_path):
    barrier = "pto.syncall() mode = #pto.sync_all_mode<hard>, core_type = #pto.sync_core_type<mix>"
    body = f"""{SQUARES} pto.section.cube {{ {CUBE_PART} }} {barrier}
        pto.section.vector {{ %lane = pto.get_subblock_idx scf.if %lane {{ {VECTOR_PART} }} }}"""
    result = run_text(tmp_path, function(XYZ, body), inputs={"x_ptr": SQUARE})
    (warning,) = result.diagnostics
    assert warning.severity == "warning" and "1 of the chip's 24" in warning.message
    np.testing.assert_array_equal(result.tensors["y_ptr"], -SQUARE @ SQUARE)
    unordered = run_text(tmp_path, function(XYZ, body.replace(barrier, "")))
    assert [each.kind for each in unordered.diagnostics] == ["race"]


def test_a_kernel_without_sections_is_parted_and_ordered(tmp_path):
    body = f"{SQUARES} scf.for %again = %c0 to %c20 step %c1 {{ {CUBE_PART} {VECTOR_PART} }}"
    result = result_of(tmp_path, body, XYZ, inputs={"x_ptr": SQUARE})
    np.testing.assert_array_equal(result.tensors["y_ptr"], -SQUARE @ SQUARE)
    assert "has no sections" in result.notes[0]


def both_sides(cube, vector, pipe):
    def side(kind, prefix, body):
        text = function(XYZ, f"{SQUARES} pto.{prefix}_initialize_pipe {pipe} {body}", f"attributes {{{kind}}}")
        return text.replace("@k", f"@k_{prefix}")

    return side("pto.kernel_kind = <cube>", "aic", cube) + side("pto.kernel_kind = <vector>", "aiv", vector)


MY_HALF = """%lane = pto.get_subblock_idx %skip = arith.muli %lane, %c8 : index
    %from = pto.partition_view %x_all, offsets = [{0}], sizes = [{1}]
    %into = pto.partition_view %y_all, offsets = [{0}], sizes = [{1}]"""


@pytest.mark.parametrize(
    ("split", "offsets", "shape", "slots"),
    [
        (1, "%skip, %c0", (8, 16), "gm_slot_buffer = %z_ptr,"),
        (2, "%c0, %skip", (16, 8), "gm_slot_buffer = %z_ptr,"),
        (1, "%skip, %c0", (8, 16), ""),
    ],
)
def test_tiles_go_both_ways_through_a_pipe(tmp_path, split, offsets, shape, slots):
    half = tile_type("vec", shape, "f32")
    cube = f"""{CUBE_TILES.partition(chr(10))[2]} scf.for %again = %c0 to %c20 step %c1 {{
        %l1 = pto.tpop_from_aiv {{split = {split}}} -> {tile_type("mat", (16, 16), "f32", NZ)}
        {SQUARE_IT} pto.tfree_from_aiv {{split = {split}}} pto.tpush_to_aiv(%sum) {{split = {split}}} }}"""
    vector = f"""{MY_HALF.format(offsets, "%c{}, %c{}".format(*shape))} %t = pto.alloc_tile addr = %c8192 : {half}
        scf.for %again = %c0 to %c20 step %c1 {{
          pto.tload ins(%from) outs(%t) pto.tpush_to_aic(%t) {{split = {split}}}
          %back = pto.tpop_from_aic {{split = {split}}} -> {half}
          pto.tstore ins(%back) outs(%into) pto.tfree_from_aic {{split = {split}}}
        }}"""
    pipe = f"{{dir_mask = 3, slot_size = 1024}} ({slots} c2v_consumer_buf = %i0, v2c_consumer_buf = %i0)"
    chip = "ascend910b2" if slots else "ascend950pr"
    result = run_text(tmp_path, both_sides(cube, vector, pipe), inputs={"x_ptr": SQUARE}, hardware=chip)
    assert not result.diagnostics
    np.testing.assert_array_equal(result.tensors["y_ptr"], SQUARE @ SQUARE)


@pytest.mark.parametrize("scaled", ["scalar", "vec"])
def test_whole_tiles_go_scaled_into_the_first_vector_cores_buffer(tmp_path, scaled):
    words = tile_type("{}", (1, 16), "ui64")
    scale = {
        "scalar": "pto.set_quant_scalar(%f2)",
        "vec": f"""%words = pto.alloc_tile : {words.format("mat")} %scales = pto.alloc_tile : {words.format("scaling")}
            {window("w", (1, 16))} pto.tload ins(%w_gm) outs(%words) pto.tmov ins(%words) outs(%scales)
            pto.set_quant_vector(%scales)""",
    }
    loop = "scf.for %again = %c0 to %c5 step %c1"
    cube = f"""{CUBE_TILES} {scale[scaled]} pto.tload ins(%x_gm) outs(%l1)
        {loop} {{ {SQUARE_IT} pto.tpush_to_aiv(%sum) {{split = 0}} }}"""
    square = tile_type("vec", (16, 16), "f32")
    use = "pto.tneg ins(%back) outs(%t)", "pto.tfree_from_aic {split = 0}"
    vector = f"""%t = pto.alloc_tile addr = %c8192 : {square}
        {loop} {{ %back = pto.tpop_from_aic {{split = 0}} -> {square} {" ".join(use)}
            pto.tstore ins(%t) outs(%y_gm) }}"""
    epilogue = f"#pto.acc_push_epilogue<layout = nz2nd, quant = qf322f32_pre_{scaled}, relu = no_relu>"
    pipe = f"{{dir_mask = 1, slot_size = 1024, slot_num = 2, acc_push_epilogue = {epilogue}}} (c2v_consumer_buf = %i0)"
    text = both_sides(cube, vector, pipe).replace(XYZ, XYZ + ", %w_ptr: !pto.ptr<ui64>")
    inputs = {"x_ptr": SQUARE, "w_ptr": np.full((1, 16), np.float32(2).view(np.uint32), np.int64)}
    result = run_text(tmp_path, text, inputs=inputs, hardware="ascend950pr")
    assert not result.diagnostics
    np.testing.assert_array_equal(result.tensors["y_ptr"], -2 * SQUARE @ SQUARE)
    early = run_text(tmp_path, text.replace(" ".join(use), " ".join(use[::-1])), inputs=inputs, hardware="ascend950pr")
    assert {each.kind for each in early.diagnostics} == {"race"}
    with pytest.raises(ProgramError, match="no path between a cube core and a vector core"):
        run_text(tmp_path, text)


def test_views_of_gm_go_both_ways_through_a_pipe(tmp_path):
    whole, half = "!pto.tensor_view<16x16xf32>", "!pto.tensor_view<8x16xf32>"
    cube = f"""{CUBE_TILES} %got = pto.tpop_from_aiv {{split = 1}} -> {whole}
        pto.tload ins(%got) outs(%l1) pto.tfree_from_aiv(%got) {{split = 1}} {SQUARE_IT}
        %slot = pto.talloc_to_aiv {{split = 1}} -> {whole}
        pto.tstore ins(%sum) outs(%slot) pto.tpush_to_aiv(%slot) {{split = 1}}"""
    vector = f"""{MY_HALF.format("%skip, %c0", "%c8, %c16")} %t = pto.alloc_tile : {TILE}
        %slot = pto.talloc_to_aic {{split = 1}} -> {half}
        pto.tload ins(%from) outs(%t) pto.tstore ins(%t) outs(%slot) pto.tpush_to_aic(%slot) {{split = 1}}
        %got = pto.tpop_from_aic {{split = 1}} -> {half}
        pto.tload ins(%got) outs(%t) pto.tfree_from_aic(%got) {{split = 1}} pto.tstore ins(%t) outs(%into)"""
    text = both_sides(cube, vector, "{dir_mask = 3, slot_size = 1024} (gm_slot_tensor = %z_all)")
    result = run_text(tmp_path, text, inputs={"x_ptr": SQUARE})
    assert not result.diagnostics
    np.testing.assert_array_equal(result.tensors["y_ptr"], SQUARE @ SQUARE)

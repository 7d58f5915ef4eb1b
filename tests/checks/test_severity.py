"""A warning must never hide an error of the same kind."""

import pytest

from tests.support import ascendc
from tests.support.checked import run


@pytest.mark.parametrize("ids", [(11, 14), (14, 11)])
def test_each_signal_across_a_barrier_is_judged_by_its_own_id(ids):
    def body(core):
        for id in ids:
            core.signal(id, "mte3", scope="pair")
        core.sync_all()
        for id in ids:
            core.wait(id, scope="pair")

    found = {each.severity: each.message for each in run(body, cores=2).diagnostics}
    assert "14" in found["error"].splitlines()[0] and "11" in found["warning"].splitlines()[0]


@ascendc.needs_compiler
def test_two_blocks_that_store_alike_do_not_excuse_a_third(tmp_path):
    source = """__global__ __aicore__ void k(__gm__ float* y) {
        TPipe pipe; TBuf<> buffer; pipe.InitBuffer(buffer, 32);
        GlobalTensor<float> Y; Y.SetGlobalBuffer(y);
        Duplicate(buffer.Get<float>(), GetBlockIdx() < 2 ? 1.0f : 2.0f, 8);
        PipeBarrier<PIPE_ALL>();
        DataCopy(Y, buffer.Get<float>(), 8);
    }"""
    two, three = (ascendc.run(tmp_path, source, [ascendc.result("y", [8])], cores=cores) for cores in (2, 3))
    assert [each.severity for each in two.diagnostics] == ["warning"]
    assert [(each.kind, each.severity) for each in three.diagnostics] == [("race", "error"), ("race", "warning")]

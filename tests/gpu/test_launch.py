"""What is tuned and compiled afresh, and what is reused."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from npusim import gpu
from tests.support.mirror import needs_gpu, random, same_bits, torch


@pytest.fixture
def launch(monkeypatch):
    """The launch module as on a card, but launching no matmul, and with a clock that reads what the work returns."""
    from npusim.gpu import gemm, launch

    monkeypatch.setattr(gemm, "launch", lambda *args, **options: None)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "check_device", lambda name, tensor: None)
    monkeypatch.setattr(launch, "_winners", {})
    monkeypatch.setattr(launch, "microseconds", lambda work: work())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return launch


def test_the_fastest_tile_that_fits_is_kept(launch):
    tried = []

    def run(tile):
        tried.append(tile)
        if tile == 1:
            raise launch.triton.OutOfResources(2, 1, "shared memory")
        if tile == 0:
            raise launch.PTXASError("too many registers")
        return tile

    for _ in range(2):
        launch.run_fastest(run, [3, 1, 0, 2, 4], torch.device("cuda", 0), "a problem")
    assert tried == [3, 1, 0, 2, 4, 2, 2]


def test_a_graph_is_timed_and_not_the_host(monkeypatch):
    from npusim.gpu import launch

    calls, graph = [], SimpleNamespace(replay=object())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda captured: nullcontext(calls.append("capture")))
    monkeypatch.setattr(launch.triton.testing, "do_bench", lambda timed, return_mode: 0.5 * (timed is graph.replay))
    assert launch.microseconds(lambda: calls.append("work")) == 500
    assert calls == ["work", "capture", "work"]


def test_a_tile_tuned_on_ragged_operands_is_not_reused_on_aligned_ones(launch, monkeypatch):
    # On sm_89, which has 99 KB of shared memory, one tile takes 64 KB at 4097³ and 144 KB at 4096³.
    monkeypatch.setattr(launch, "microseconds", lambda work: 1)

    def tunings_after(side, start=0):
        a = random(start + side * side, torch.float16)[start:].view(side, side)
        gpu.matmul(a, a)
        return len(launch._winners)

    assert [tunings_after(33), tunings_after(35), tunings_after(32), tunings_after(48)] == [1, 1, 2, 2]
    assert tunings_after(32, start=1) == 3


@needs_gpu
def test_code_compiled_for_an_aligned_address_is_not_reused_on_another(monkeypatch):
    from npusim.gpu import launch

    monkeypatch.setattr(launch, "_binaries", {})
    monkeypatch.setattr(launch, "REMEMBERED", 3)
    x = random(2**14 + 1, torch.float16)
    for view in (x[:-1], x[1:], x[:-1]):
        assert same_bits(gpu.quantize_global(view)[0], gpu.quantize_global(view.clone())[0])
        assert len(launch._binaries) <= 3


@needs_gpu
def test_work_goes_to_the_current_stream():
    x = random((256, 256), torch.float16)
    expected = gpu.transpose(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        assert same_bits(gpu.transpose(late.copy_(x)), expected)

from math import prod

import pytest

GUARD, PATTERN = 256, 0xA5


@pytest.fixture
def guard_bytes(monkeypatch):
    """Surrounds every tensor that the mirror allocates with bytes that must still be there afterwards."""
    import torch

    new_empty, arenas = torch.Tensor.new_empty, []

    def guarded(self, shape, **options):
        if "device" in options:  # the interpreter's own bookkeeping
            return new_empty(self, shape, **options)
        dtype = options.get("dtype", self.dtype)
        size = prod([shape] if isinstance(shape, int) else shape) * dtype.itemsize
        arenas.append(torch.full((size + 2 * GUARD,), PATTERN, dtype=torch.uint8, device=self.device))
        return arenas[-1][GUARD : GUARD + size].view(dtype).reshape(shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", guarded)
    yield
    assert arenas
    for arena in arenas:
        assert (arena[:GUARD] == PATTERN).all() and (arena[-GUARD:] == PATTERN).all()

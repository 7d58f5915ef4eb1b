"""Kernels written in Python with `@npu.kernel`: the library's and users' own."""

from npusim.frontends.args import Cores, KernelKeys, Params, TensorEntry


class Keys(KernelKeys):
    params: Params = None
    cores: Cores = None
    tensors: dict[str, TensorEntry] | None = None

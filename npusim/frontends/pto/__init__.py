"""The front end for `.pto` files, the text form of Huawei's virtual tile instruction set."""

from npusim.frontends.args import Args, Cores, KernelKeys


class Keys(KernelKeys):
    cores: Cores = None
    args: Args = None

"""The front end for Ascend C: the kernel is compiled for this machine against a header whose calls report to Python."""

from pydantic import Field

from npusim.frontends.args import Args, Cores, KernelKeys


class Keys(KernelKeys):
    cores: Cores = None
    args: Args = None
    include: list[str] | None = Field(None, description="Folders of headers that an Ascend C kernel includes")
    define: dict[str, str | int | float | bool | None] | None = Field(None, description="Its macros, with their values")

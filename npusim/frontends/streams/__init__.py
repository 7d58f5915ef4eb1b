"""Hand-written instruction streams, and the dump that writes a launch as one."""

from typing import Any, Literal

from pydantic import Field

from npusim.frontends.args import CommonKeys, TensorEntry


class Keys(CommonKeys):
    tensors: dict[str, TensorEntry] | None = None
    streams: dict[str, Any] | None = Field(None, description="Instructions for each core, in place of a kernel")
    rules: Literal["ascendc"] | None = Field(None, description="Check the streams as that language's kernels are")
